"""`DistributedSampler`'s order for a large dataset: its start by arithmetic, while torch makes the table.

The order's fingerprint is a hash of its first 8,192 indices. A state of release 0.1.0 has a hash of places all over the
table, which a load accepts too.
"""

import sys
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from ledger.arrays import Ints
from ledger.errors import LedgerError
from ledger.order.forward_shuffle import SIZE_LIMIT, first_places
from ledger.order.permutations import Permutation, Randperm, Shuffled, positions_in, torch_table
from ledger.samplers import background

# `SIZES` and `_HASHED` decide the fingerprint, and so are part of the format.
SIZES = range(2**22, SIZE_LIMIT)
"""A smaller table takes less time than start-up."""
_HASHED = 8192

_OPENING = 65_536
"""Lookups below this start no table. So a peek costs none, and workers are mostly forked before there is one."""
_SHARE = 32
"""Arithmetic gives at most this part of the order, which bounds its memory at about a byte for each sample."""
_KNOWN_TORCH = (2, 6), (2, 16)
"""The first and the last version that are known to shuffle forward right up to `SIZE_LIMIT`."""
_TRIAL = 20_000, 2**63 + 2**33 + 12345
"""A size at which torch starts no OpenMP threads, and a seed that shows which of its bits count."""


def randperm(size: int, seed: int) -> Permutation:
    return LargeRandperm(size, seed) if size in SIZES else Randperm(size, seed)


class _Trust:
    """Up to which size our arithmetic is taken for the installed torch's.

    A small trial cannot show at which size torch changes its method. So a version that we do not know is trusted
    only as far as one of its tables has borne it out, which is from the second epoch on.
    """

    def __init__(self) -> None:
        size, seed = _TRIAL
        self._fits = np.array_equal(first_places(size, seed, size), torch_table(size, seed))
        is_known = _KNOWN_TORCH[0] <= _major_and_minor(torch.__version__) <= _KNOWN_TORCH[1]
        self._largest = SIZE_LIMIT - 1 if is_known else size

    def covers(self, size: int) -> bool:
        return self._fits and size <= self._largest

    def learn(self, size: int, fits: bool) -> None:
        self._fits, self._largest = self._fits and fits, max(size, self._largest)


def _major_and_minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())


@cache
def _trust() -> _Trust:
    return _Trust()


class LargeRandperm(Permutation):
    """Gives what `Randperm` gives. A lookup waits for the table only if it lies beyond the order's start."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self._seed = size, seed
        self._start: Shuffled = np.empty(0, np.int32)
        """All that arithmetic has given, until the table has confirmed it."""
        self._call: background.BackgroundCall[Shuffled] | None = None
        self._table: Shuffled | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LargeRandperm, (self.size, self._seed)

    def at(self, positions: Ints) -> Ints:
        source = self._table if self._table is not None else self._reaching(int(positions.max(initial=0)) + 1)
        return source[positions].astype(np.int64)

    def positions_of(self, indices: Ints) -> Ints:
        return positions_in(self._whole(), indices)

    def fingerprint(self) -> int:
        return self._hash(np.arange(_HASHED))

    def _reaching(self, count: int) -> Shuffled:
        """At least the first `count` indices."""
        call, start, most = self._call, self._start, max(_OPENING, self.size // _SHARE)
        if (call is not None and call.has_ended) or count > most or not _trust().covers(self.size):
            return self._whole()
        if count > start.size:
            start = self._start = first_places(self.size, self._seed, min(most, max(count, 2 * start.size)))
        # The table of an epoch that was left cannot be stopped, so this one's is put off until that has ended.
        if count > _OPENING and not background.running():
            self._begun()
        return start

    def _begun(self) -> background.BackgroundCall[Shuffled]:
        """Also a table that is needed at once gets a thread: after a fork, OpenMP hangs on the one that forked."""
        if (call := self._call) is None or call.is_lost:
            call = self._call = background.BackgroundCall(partial(_tried_table, self.size, self._seed, _trust()))
        return call

    def _whole(self) -> Shuffled:
        if self._table is not None:
            return self._table
        try:
            table = self._begun().result()
        except Exception:
            self._call = None  # so that a new pass tries again
            raise
        start = self._start
        if not np.array_equal(table[: start.size], start):
            _trust().learn(self.size, fits=False)
            raise LedgerError(_other_shuffle(self.size))
        self._table, self._start = table, table[:0]
        return table


def _tried_table(size: int, seed: int, trust: _Trust) -> Shuffled:
    """It prints a mismatch, since the loop may have left the epoch and never ask for the table."""
    table, was_trusted = torch_table(size, seed), trust.covers(size)
    fits = np.array_equal(table[:_OPENING], first_places(size, seed, _OPENING))
    trust.learn(size, fits)
    if was_trusted and not fits:
        print(f"ledger: {_other_shuffle(size)}", file=sys.stderr)
    return table


def _other_shuffle(size: int) -> str:
    return (
        f"This build of torch {torch.__version__} shuffles {size} samples in another way than its release does, so "
        "this epoch did not begin in the sampler's order. The record has the samples that were given. Start the "
        "epoch again with a released build of torch, or with ledger.ShuffleSampler."
    )
