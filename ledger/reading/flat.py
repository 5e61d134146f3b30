"""A column of lists as numpy arrays."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ledger.arrays import Ints


class Flat(NamedTuple):
    """A column of lists as two numpy arrays, so that all the values can be worked on at once."""

    values: Ints
    offsets: Ints
    """Where each row starts in `values`, and where the last one ends."""

    @classmethod
    def of(cls, lists: pa.ChunkedArray) -> "Flat":
        whole = lists.chunk(0) if lists.num_chunks == 1 else lists.combine_chunks()
        if not len(whole):
            return cls(np.empty(0, np.int64), np.zeros(1, np.int64))
        offsets = whole.offsets.to_numpy().astype(np.int64)
        return cls(whole.values.to_numpy()[offsets[0] : offsets[-1]], offsets - offsets[0])

    def rows(self) -> Ints:
        """The row of each value."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    def is_padding(self, padding: Ints) -> npt.NDArray[np.bool_]:
        if not padding.any():
            return np.zeros(len(self.values), bool)
        return np.arange(len(self.values)) >= np.repeat(self.offsets[1:] - padding, np.diff(self.offsets))
