"""The order of a sampler that can only be read from its start: split by us, or by itself."""

import itertools
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator

import numpy as np
from msgspec.structs import replace

from ledger.arrays import Ints
from ledger.errors import LedgerError
from ledger.order.batches import NO_INDICES, BatchInfo, Order, Shard, order_changed
from ledger.order.sampler_reader import Block, SamplerReader


class SequentialOrder(Order):
    """Gets to an offset by running the sampler from the epoch's start. A `trial` runs a copy of the sampler."""

    def __init__(
        self,
        reader: SamplerReader,
        shard: Shard,
        batch_size: int | None,
        drop_last: bool,
        excluded: Ints,
    ) -> None:
        self._reader, self._shard, self._excluded = reader, shard, excluded
        self._batch_size, self._drop_last = batch_size, drop_last

    @abstractmethod
    def _rounds(self, start: int, fingerprint: int | None, trial: bool) -> Iterator[BatchInfo]: ...

    def batches(self, start: int = 0, fingerprint: int | None = None, trial: bool = False) -> Iterator[BatchInfo]:
        rounds = self._rounds(start, fingerprint, trial)
        batch = next(rounds, None)
        while batch is not None:
            following = next(rounds, None)
            yield replace(batch, last=True) if following is None else batch
            batch = following

    def pick(self, numbers: Collection[int]) -> dict[int, BatchInfo]:
        batches = itertools.islice(self.batches(trial=True), max(numbers) + 1)
        return {number: batch for number, batch in enumerate(batches) if number in numbers}

    def _groups(self, blocks: Iterable[Block], size: int | None, start: int, leave_out: Ints) -> Iterator[BatchInfo]:
        """The order from `start` on, in groups of `size` or else in its own batches."""
        indices = offsets = NO_INDICES
        for block in blocks:
            block_offsets = block.start + np.arange(len(block.indices))
            keep = (block_offsets >= start) & ~np.isin(block.indices, leave_out)
            indices = np.concatenate([indices, block.indices[keep]])
            offsets = np.concatenate([offsets, block_offsets[keep]])
            if size is None:
                edges = np.cumsum(keep)[np.cumsum(block.sizes) - 1].tolist()
            else:
                edges = list(range(size, len(indices) + 1, size))
            for low, high in itertools.pairwise([0, *edges]):
                if high > low:
                    end = int(offsets[high - 1]) + 1
                    yield BatchInfo(indices[low:high], offsets[low:high], 0, end, block.fingerprint)
            if edges:
                indices, offsets = indices[edges[-1] :], offsets[edges[-1] :]
        if indices.size:
            yield BatchInfo(indices, offsets, 0, int(offsets[-1]) + 1, block.fingerprint)


class SharedOrder(SequentialOrder):
    """Every rank runs the sampler alike and takes its share. What does not go round is padded."""

    def check(self, offset: int, fingerprint: int) -> None:
        for block in self._checked(self._reader.blocks(trial=True), offset, fingerprint):
            if block.start + len(block.indices) >= offset:
                break

    @staticmethod
    def _checked(blocks: Iterator[Block], offset: int, fingerprint: int | None) -> Iterator[Block]:
        for block in blocks:
            if fingerprint is not None and block.start + len(block.indices) >= offset:
                if block.fingerprint != fingerprint:
                    raise order_changed(fingerprint, block.fingerprint)
                fingerprint = None
            yield block
        if fingerprint is not None:
            raise order_changed(fingerprint, None)

    def _rounds(self, start: int, fingerprint: int | None, trial: bool) -> Iterator[BatchInfo]:
        rank, world_size = self._shard
        opening: list[Block] = []

        def blocks() -> Iterator[Block]:
            kept = 0  # padding comes from the order's start, so enough of that is held on to
            for block in self._checked(self._reader.blocks(trial), start, fingerprint):
                if kept < world_size:
                    opening.append(block)
                    kept += sum(1 for _ in itertools.islice(self._units([block]), world_size))
                yield block

        def padding(number: int) -> Ints:
            units = list(itertools.islice(self._units(opening), world_size))
            return units[number % len(units)].indices

        if self._batch_size is None:
            batches = self._groups(blocks(), None, start, self._excluded)
            while dealt := list(itertools.islice(batches, world_size)):
                end, seen = dealt[-1].end, dealt[-1].fingerprint
                if rank < len(dealt):
                    yield BatchInfo(dealt[rank].indices, dealt[rank].offsets, 0, end, seen)
                else:
                    again = padding(rank - len(dealt))
                    yield BatchInfo(again, end + rank + world_size * np.arange(len(again)), len(again), end, seen)
            return
        for group in self._groups(blocks(), self._batch_size * world_size, start, self._excluded):
            count = len(group.indices)
            each = -(-count // world_size)
            if self._drop_last and each < self._batch_size:
                return
            indices, offsets = group.indices[rank::world_size], group.offsets[rank::world_size]
            if short := each - len(indices):
                number = (rank - count) % world_size
                indices, offsets = np.append(indices, padding(number)), np.append(offsets, group.end + number)
            yield replace(group, indices=indices, offsets=offsets, padding=short)

    def _units(self, blocks: list[Block]) -> Iterator[BatchInfo]:
        """What is dealt out: single samples, or whole batches."""
        return self._groups(blocks, None if self._batch_size is None else 1, 0, self._excluded)


class SelfSplitOrder(SequentialOrder):
    """Each rank has an order of its own. All that they have in common is how many batches they took,
    so that stands in for the offset, and a resume checks each order against the record."""

    def check(self, offset: int, fingerprint: int) -> None:
        if offset and next(self.unfiltered(offset - 1, trial=True), None) is None:
            raise LedgerError(
                f"The state was saved after {offset} batches of its epoch, and the sampler now gives fewer. "
                "Resume with the sampler that saved the state, or from a state saved between epochs."
            )

    def unfiltered(self, start: int, trial: bool) -> Iterator[BatchInfo]:
        rank, world_size = self._shard
        groups = self._groups(self._reader.blocks(trial), self._batch_size, 0, NO_INDICES)
        for count, group in itertools.islice(enumerate(groups, 1), start, None):
            if self._drop_last and len(group.indices) != self._batch_size:
                return
            yield BatchInfo(group.indices, group.offsets * world_size + rank, 0, count, 0)

    def _rounds(self, start: int, fingerprint: int | None, trial: bool) -> Iterator[BatchInfo]:
        for batch in self.unfiltered(start, trial):
            # Excluded samples leave their batches shorter. Fewer batches on one rank would hang the job.
            if self._excluded.size and not (keep := ~np.isin(batch.indices, self._excluded)).all():
                if keep.any():
                    batch = replace(batch, indices=batch.indices[keep], offsets=batch.offsets[keep])
                else:
                    spare = np.setdiff1d(np.arange(self._excluded.size + 1), self._excluded)[:1]
                    batch = replace(batch, indices=spare, offsets=batch.offsets[:1], padding=1)
            yield batch
