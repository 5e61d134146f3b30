"""Adding up logged values by sample, in memory that goes by the number of distinct samples."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ledger.arrays import Floats, Ints
from ledger.reading.numbers.index_set import IndexSet

_AT_ONCE = 1 << 12
"""Values are added so many at a time, so that their rows stay in the processor's cache between numpy's calls."""


class Sums(NamedTuple):
    """For each sample: the sums of its values and of their excess over the usual, their number, and the last."""

    excess: Floats
    total: Floats
    times: Floats
    last: Floats


class IndexTally:
    """Keeps a row of `Sums` for every index of the dataset. That is fastest if the run has seen many of them."""

    def __init__(self, length: int) -> None:
        # Aligned, so that no row lies in two lines of the cache.
        cells = np.zeros(4 * length + 4)
        self._rows = cells[-cells.ctypes.data // 8 % 4 :][: 4 * length].reshape(length, 4)

    def add(self, indices: Ints, values: Floats, excess: Floats) -> None:
        # As complex numbers, two sums take one call.
        cells, sums = self._rows.reshape(-1), np.empty(len(values), complex)
        sums.real, sums.imag = excess, values
        for start in range(0, len(indices), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            first = indices[part] * 4
            cells.take(first)  # fetches the rows from memory, and unlike `at` lets other threads run meanwhile
            np.add.at(cells.view(complex), first >> 1, sums[part])
            np.add.at(cells, first + 2, 1.0)
            cells[first + 3] = values[part]

    def sums(self) -> Sums:
        return Sums(*self._rows.T)

    def numbers(self, rows: Ints) -> Ints:
        return rows


class SparseTally:
    """For numbers from a vast range: indices of a huge dataset, or hashes of keys.

    It keeps a row of `Sums` for each number that comes again. One that comes once has its final sums at once, so only
    the `top` highest of those are kept.
    """

    def __init__(self, numbers: Iterable[Ints], top: int) -> None:
        """`numbers` has all that will be added, and may have more."""
        met = IndexSet(2**63 - 1, repeats=True)
        for some in numbers:
            met.add(some)
        self._repeated = np.concatenate([*met.repeats(), [met.length]])  # the last is beyond all, for the search
        self._again, self._top, self._added = IndexTally(len(self._repeated)), top, 0
        self._firsts = np.full(len(self._repeated), met.length)
        """How many values had been added before each one's first."""
        self._once = _Once(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0), np.empty(0))
        self._numbers = self._once.numbers

    def add(self, numbers: Ints, values: Floats, excess: Floats) -> None:
        at, turns = self._repeated.searchsorted(numbers), self._added + np.arange(len(numbers))
        is_again, self._added = self._repeated[at] == numbers, self._added + len(numbers)
        self._again.add(at[is_again], values[is_again], excess[is_again])
        np.minimum.at(self._firsts, at[is_again], turns[is_again])
        is_new = ~is_again if len(self._once.excess) < self._top else ~is_again & (excess > self._once.excess[-1])
        new = numbers, turns, values, excess
        both = _Once(*(np.append(held, some[is_new]) for held, some in zip(self._once, new, strict=True)))
        highest = np.argsort(-both.excess, kind="stable")[: self._top]
        self._once = _Once._make(column[highest] for column in both)

    def sums(self) -> Sums:
        """In the order in which the numbers first came."""
        once, order = self._once, np.argsort(np.append(self._firsts, self._once.turns))
        self._numbers = np.append(self._repeated, once.numbers)[order]
        singles = Sums(once.excess, once.values, np.ones(len(once.values)), once.values)
        return Sums(*(np.append(*pair)[order] for pair in zip(self._again.sums(), singles, strict=True)))

    def numbers(self, rows: Ints) -> Ints:
        """Those of some rows of the latest `sums`."""
        return self._numbers[rows]


class _Once(NamedTuple):
    """Values whose number has no other, highest first."""

    numbers: Ints
    turns: Ints
    values: Floats
    excess: Floats
