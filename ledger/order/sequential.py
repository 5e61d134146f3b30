"""The order of a sampler that can only be read from its start: split by us, or by itself."""

import itertools
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from ledger.errors import LedgerError
from ledger.order.batches import NONE, BatchInfo, Ints, Order, Shard, order_changed
from ledger.order.sampler_reader import Block, SamplerReader


class SequentialOrder(Order):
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

    def draws(self, start: int = 0, fingerprint: int | None = None, trial: bool = False) -> Iterator[BatchInfo]:
        rounds = self._rounds(start, fingerprint, trial)
        draw = next(rounds, None)
        while draw is not None:
            following = next(rounds, None)
            draw.last = following is None
            yield draw
            draw = following

    def pick(self, numbers: Collection[int]) -> dict[int, BatchInfo]:
        draws = itertools.islice(self.draws(trial=True), max(numbers) + 1)
        return {number: draw for number, draw in enumerate(draws) if number in numbers}

    def _groups(self, blocks: Iterable[Block], size: int | None, start: int, leave_out: Ints) -> Iterator[BatchInfo]:
        """The stream from `start` on, in groups of `size` or else in its own batches."""
        indices = positions = NONE
        for block in blocks:
            places = block.start + np.arange(len(block.indices))
            keep = (places >= start) & ~np.isin(block.indices, leave_out)
            indices = np.concatenate([indices, block.indices[keep]])
            positions = np.concatenate([positions, places[keep]])
            if size is None:
                edges = np.cumsum(keep)[np.cumsum(block.sizes) - 1].tolist()
            else:
                edges = list(range(size, len(indices) + 1, size))
            for low, high in itertools.pairwise([0, *edges]):
                if high > low:
                    end = int(positions[high - 1]) + 1
                    yield BatchInfo(indices[low:high], positions[low:high], 0, end, block.fingerprint)
            if edges:
                indices, positions = indices[edges[-1] :], positions[edges[-1] :]
        if indices.size:
            yield BatchInfo(indices, positions, 0, int(positions[-1]) + 1, block.fingerprint)


class SharedOrder(SequentialOrder):
    """Every rank runs the sampler alike and takes its share. What does not go round is padded."""

    def check(self, position: int, fingerprint: int) -> None:
        for block in self._checked(self._reader.blocks(trial=True), position, fingerprint):
            if block.start + len(block.indices) >= position:
                break

    @staticmethod
    def _checked(blocks: Iterator[Block], position: int, fingerprint: int | None) -> Iterator[Block]:
        for block in blocks:
            if fingerprint is not None and block.start + len(block.indices) >= position:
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
            kept = 0  # padding comes from the stream's start, so enough of that is held on to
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
                    yield BatchInfo(dealt[rank].indices, dealt[rank].positions, 0, end, seen)
                else:
                    again = padding(rank - len(dealt))
                    yield BatchInfo(again, end + rank + world_size * np.arange(len(again)), len(again), end, seen)
            return
        for group in self._groups(blocks(), self._batch_size * world_size, start, self._excluded):
            count = len(group.indices)
            each = -(-count // world_size)
            if self._drop_last and each < self._batch_size:
                return
            group.indices, group.positions = (
                group.indices[rank::world_size],
                group.positions[rank::world_size],
            )
            if len(group.indices) < each:
                number = (rank - count) % world_size
                group.indices = np.append(group.indices, padding(number))
                group.positions, group.padding = np.append(group.positions, group.end + number), 1
            yield group

    def _units(self, blocks: list[Block]) -> Iterator[BatchInfo]:
        """What is dealt out: single samples, or whole batches."""
        return self._groups(blocks, None if self._batch_size is None else 1, 0, self._excluded)


class SelfSplitOrder(SequentialOrder):
    """Each rank has a stream of its own. All that they have in common is how many batches they took,
    so that stands in for the position, and a resume checks each stream against the record."""

    def check(self, position: int, fingerprint: int) -> None:
        if position and next(self.unfiltered(position - 1, trial=True), None) is None:
            raise LedgerError(
                f"The state was saved after {position} batches of its epoch, and the sampler now gives fewer. "
                "Resume with the sampler that saved the state, or from a state saved between epochs."
            )

    def unfiltered(self, start: int, trial: bool) -> Iterator[BatchInfo]:
        rank, world_size = self._shard
        groups = self._groups(self._reader.blocks(trial), self._batch_size, 0, NONE)
        for count, group in itertools.islice(enumerate(groups, 1), start, None):
            if self._drop_last and len(group.indices) != self._batch_size:
                return
            yield BatchInfo(group.indices, group.positions * world_size + rank, 0, count, 0)

    def _rounds(self, start: int, fingerprint: int | None, trial: bool) -> Iterator[BatchInfo]:
        for draw in self.unfiltered(start, trial):
            # Excluded samples leave their batches shorter. Fewer batches on one rank would hang the job.
            if self._excluded.size and not (keep := ~np.isin(draw.indices, self._excluded)).all():
                if keep.any():
                    draw.indices, draw.positions = draw.indices[keep], draw.positions[keep]
                else:
                    spare = np.setdiff1d(np.arange(self._excluded.size + 1), self._excluded)[:1]
                    draw.indices, draw.positions, draw.padding = spare, draw.positions[:1], 1
            yield draw
