"""Reading batches and skips with the columns that users see, and expanding batches into one row per sample."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ledger.arrays import Ints
from ledger.format.tables import BATCHES, SKIPS
from ledger.reading.history import History, Selection

PLACE = ("epoch", "step", "batch", "rank")
BATCH_COLUMNS = ("attempt", *PLACE, "indices", "padding", "seed", "pass", "position", "ends_step")
SKIP_COLUMNS = ("attempt", *PLACE, "indices", "padding", "failed")
SAMPLE_SOURCE = ("attempt", *PLACE, "indices", "padding")
"""The columns of a batch that `sample_rows` needs."""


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


def unpadded(rows: pa.Table) -> Ints:
    """The indices of these batches without their padding."""
    flat, padding = Flat.of(rows["indices"]), rows["padding"].to_numpy()
    return flat.values[~flat.is_padding(padding)] if padding.any() else flat.values


def names_of(history: History, indices: Ints, attempts: Ints) -> dict[str, pa.Array]:
    """In a run with keys: each sample's `key`, and `index_now` if indices have changed on the way."""
    datasets = history.datasets
    names = {"key": datasets.keys_then(indices, attempts)}
    if datasets.is_renumbered:
        now = datasets.translate_each(indices, attempts, datasets.present)
        names["index_now"] = pa.array(now, mask=now < 0)
    return names


def sample_rows(history: History, batches: pa.Table) -> pa.Table:
    flat = Flat.of(batches["indices"])
    row = flat.rows()
    columns = {name: batches[name].to_numpy()[row] for name in PLACE}
    columns |= {"index": flat.values, "padding": flat.is_padding(batches["padding"].to_numpy())}
    if history.datasets.has_keys:
        columns |= names_of(history, flat.values, batches["attempt"].to_numpy()[row])
    if "superseded" in batches.column_names:
        columns["superseded"] = batches["superseded"].take(row)
    return pa.table(columns)


def scan_batches(history: History, selection: Selection) -> Iterator[pa.Table]:
    return history.pieces(BATCHES, BATCH_COLUMNS, selection)


def scan_skips(history: History, selection: Selection) -> Iterator[pa.Table]:
    return history.pieces(SKIPS, SKIP_COLUMNS, selection)


def scan_samples(history: History, selection: Selection) -> Iterator[pa.Table]:
    return (sample_rows(history, rows) for rows in history.pieces(BATCHES, SAMPLE_SOURCE, selection))
