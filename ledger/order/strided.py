"""A permutation split among ranks as `DistributedSampler` splits it, from any position on."""

import itertools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from ledger.arrays import Ints
from ledger.order.batches import NO_INDICES, BatchInfo, Order, Pacing, Shard, order_changed
from ledger.order.blocks import BLOCK, OrderBlock
from ledger.order.permutations import Permutation

_CHUNK = 8192
_FIRST_SPAN = 65_536


class Split(NamedTuple):
    """How an epoch's samples are divided into each rank's batches."""

    shard: Shard
    batch_size: int
    drop_samples: bool
    """The sampler's `drop_last`: cut the tail that does not go round, instead of padding it."""
    drop_batch: bool
    """The loader's `drop_last`."""
    whole: bool = False
    """Whether each rank in turn takes a whole batch, and the last round is filled up or dropped."""

    def samples(self, left: int) -> int:
        """How many of `left` samples each rank's batches hold."""
        world_size = self.shard.world_size
        if self.whole:
            each = world_size * self.batch_size
            return (left // each if self.drop_batch else -(-left // each)) * self.batch_size
        each = left // world_size if self.drop_samples else -(-left // world_size)
        return each - each % self.batch_size if self.drop_batch else each

    def batches(self, left: int) -> int:
        return -(-self.samples(left) // self.batch_size)


class PermutationBlocks:
    """A permutation read from its start, for an order that has to be walked."""

    has_ended = True

    def __init__(self, permutation: Permutation) -> None:
        self._permutation, self._fingerprint = permutation, permutation.fingerprint()
        self.length = permutation.size

    def blocks(self, start: int = 0, step: int = BLOCK) -> Iterator[OrderBlock]:
        for low in range(start, self.length, _CHUNK):
            indices = self._permutation.at(np.arange(low, min(self.length, low + _CHUNK)))
            yield OrderBlock(low, indices, [], np.broadcast_to(np.int64(self._fingerprint), indices.size + 1))

    def fingerprint_at(self, position: int) -> int | None:
        return self._fingerprint if position <= self.length else None

    def position_of(self, batch: int) -> int:
        return batch


class StridedOrder(Order):
    """Rank `r` of `n` takes every `n`th sample, or every `n`th batch, from the `r`th on.

    It counts in slots: the positions that remain once those of the excluded indices are taken out.
    """

    def __init__(self, permutation: Permutation, split: Split, excluded: Ints = NO_INDICES) -> None:
        self._permutation, self._split = permutation, split
        size = permutation.size
        self._holes = permutation.positions_of(excluded) if excluded.size and size else NO_INDICES
        self._slots_before_holes = self._holes - np.arange(self._holes.size)
        self._slots = size - self._holes.size
        self._fingerprint = permutation.fingerprint()

    def check(self, position: int, fingerprint: int) -> None:
        if fingerprint != self._fingerprint:
            raise order_changed(fingerprint, self._fingerprint)

    def batches(
        self, start: int = 0, fingerprint: int | None = None, pacing: Pacing | None = None
    ) -> Iterator[BatchInfo]:
        if fingerprint is not None:
            self.check(start, fingerprint)
        first = self.samples_before(start)
        count = self._split.batches(self._slots - first)
        # On many ranks a chunk reaches far into the order, where a lookup may have to wait. So the first are shorter.
        batch, samples = 0, max(1, _FIRST_SPAN // self._split.shard.world_size)
        while batch < count:
            samples = min(samples, _CHUNK, self._permutation.span // self._split.shard.world_size)
            stop = min(count, batch + max(1, samples // self._split.batch_size))
            yield from self._chunk(first, batch, stop)
            batch, samples = stop, 2 * samples

    def fingerprint_at(self, position: int) -> int | None:
        return self._fingerprint if self._split.batches(self._slots - self.samples_before(position)) else None

    def samples_before(self, position: int) -> int:
        return min(self._slots, position - int(np.searchsorted(self._holes, position)))

    def pick(self, numbers: Collection[int]) -> dict[int, BatchInfo]:
        count = self._split.batches(self._slots)
        return {number: self._chunk(0, number, number + 1)[0] for number in numbers if number < count}

    def distant_batches(self, position: int) -> Iterator[BatchInfo]:
        each, rounds = self._split.batch_size * self._split.shard.world_size, self._split.batches(self._slots)
        start = (position // each + rounds // 2) % max(1, rounds) * each
        return itertools.islice(itertools.chain(self.batches(start), self.batches()), rounds)

    def _positions(self, slots: Ints) -> Ints:
        if not self._holes.size:
            return slots
        return slots + np.searchsorted(self._slots_before_holes, slots, "right")

    def _chunk(self, first: int, start: int, stop: int) -> list[BatchInfo]:
        """Batches `start` to `stop` of the split that begins at slot `first`."""
        (rank, world_size), size = self._split.shard, self._split.batch_size
        samples = self._split.samples(self._slots - first)
        own = np.arange(start * size, min(stop * size, samples))
        if self._split.whole:
            slots = first + (rank + world_size * (own // size)) * size + own % size
        else:
            slots = first + rank + world_size * own
        positions = lookup = self._positions(slots)
        # Only the last batch has padding. It is taken from the order's start, at positions past its end.
        padding = int(np.count_nonzero(slots[-size:] >= self._slots))
        if padding:
            lookup = self._positions(slots % self._slots)
        indices = self._permutation.at(lookup)
        after = np.minimum(first + world_size * size * np.arange(start + 1, stop + 1), self._slots)
        ends = (self._positions(after - 1) + 1).tolist()
        fingerprint = self._fingerprint
        found = [
            BatchInfo(indices[at : at + size], positions[at : at + size], 0, end, fingerprint)
            for at, end in zip(range(0, len(slots), size), ends, strict=True)
        ]
        found[-1] = replace(found[-1], padding=padding, last=stop * size >= samples)
        return found
