"""A compact set of dataset indices, for counting the samples that were seen or repeated in a large dataset."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from ledger.arrays import Ints
from ledger.errors import LedgerError

_WINDOW = 1 << 20


class IndexSet:
    """A set of indices below `length`, which are added and looked up an array at a time.

    It keeps sorted arrays, at eight bytes a member, until a bitmap of one bit an index is smaller.
    """

    def __init__(self, length: int) -> None:
        self.length = length
        self.count = 0
        # Sorted runs, each more than twice the size of the next, so that adding stays near linear.
        self._runs: list[Ints] = []
        self._bits: npt.NDArray[np.uint8] | None = None

    def holds(self, indices: Ints) -> npt.NDArray[np.bool_]:
        if self._bits is not None:
            return np.asarray(self._bits[indices >> 3] & _bit(indices) != 0)
        found = np.zeros(len(indices), bool)
        for run in self._runs:
            found |= run.take(np.searchsorted(run, indices), mode="clip") == indices
        return found

    def add(self, indices: Ints) -> Ints:
        """Add the indices, and return each occurrence that was not the first, sorted."""
        ordered = np.sort(inside(indices, self.length))
        again = self.holds(ordered)
        again[1:] |= ordered[1:] == ordered[:-1]
        if len(new := ordered[~again]):
            self.count += len(new)
            self._runs.append(new)
            self._compact()
        return np.asarray(ordered[again])

    def _compact(self) -> None:
        runs = self._runs
        if self._bits is None and self.count * 64 >= self.length:
            self._bits = np.zeros((self.length + 7) // 8, np.uint8)
        while self._bits is not None and runs:
            run = runs.pop()
            # Each bit is new, so adding sets it; numpy has a fast `at` for `add` and none for `or`.
            np.add.at(self._bits, run >> 3, _bit(run))
        while len(runs) > 1 and len(runs[-2]) <= 2 * len(runs[-1]):
            runs[-2:] = [np.concatenate(runs[-2:])]
            runs[-1].sort(kind="stable")

    def listed(self, held: bool) -> Iterator[Ints]:
        """The members, or the indices that are none, in order and in pieces."""
        if held and self._runs:
            members = np.sort(np.concatenate(self._runs))
            yield from np.split(members, range(_WINDOW, len(members), _WINDOW))
        elif self.count or not held:
            for start in range(0, self.length, _WINDOW):
                window = np.arange(start, min(start + _WINDOW, self.length))
                yield window[self.holds(window) == held]


def inside(indices: Ints, length: int) -> Ints:
    if len(indices) and not 0 <= indices.min() <= indices.max() < length:
        raise LedgerError(
            f"The run is damaged: it has indices from {indices.min()} to {indices.max()}, "
            f"and its dataset has {length} samples."
        )
    return indices


def _bit(indices: Ints) -> npt.NDArray[np.uint8]:
    return np.asarray(np.uint8(1) << (indices.astype(np.uint8) & np.uint8(7)))
