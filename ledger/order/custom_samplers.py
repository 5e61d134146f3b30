"""Any sampler or batch sampler whose order we can learn only by running it."""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler
from xxhash import xxh3_64_hexdigest

from ledger.errors import DataChanged, LedgerError, warn
from ledger.order import own_parts, seeds
from ledger.order.adapters import PassKey, Probe, Resumed, SamplerAdapter
from ledger.order.batches import Shard
from ledger.order.copies import can_copy, counters, detached
from ledger.order.dealing import Dealing
from ledger.order.memory import SamplerMemory, SavedSampler, state_of, stateful_layer
from ledger.order.position import Position
from ledger.order.rounds import RoundsOrder
from ledger.order.sampler_reader import BLOCK, Block, Blocks, SamplerReader, own_generators
from ledger.order.sequential import SelfSplitOrder, SequentialOrder, SharedOrder
from ledger.order.wrapping import layers

# Start-up reads no more than this many indices of a sampler, which may be endless.
_PROBE = 1 << 18


class CustomSampler(SamplerAdapter):
    """Runs the sampler under generators that are seeded for the epoch, and tries things out on copies of it."""

    _carries_state = True
    """False where the ranks' samplers have different states, since one rank's checkpoint resumes them all."""
    _counted: tuple[PassKey, int] | None = None
    _memory: SamplerMemory | None = None
    _examined = _counts_samples = False
    _probed = Probe(None)
    _has_fixed_part: bool | None = None

    def splits_itself(self, shard: Shard) -> bool:
        return shard.world_size > 1 and not self.split

    def _reader(self, key: PassKey) -> SamplerReader:
        # A sampler that splits itself may rely on a generator that its user seeded for each rank.
        own = own_generators(self.sampler) if self.splits_itself(key.shard) else []
        own_seed = own[0].initial_seed() if own else key.seed
        gives_batches, seed = self.batch_size is None, key.seed
        if key.ordering.per_rank and self.splits_itself(key.shard) and self._keeps_its_part(key):
            seed = seeds.derive(seed, seeds.RANK, key.shard.rank)
        return SamplerReader(
            self.sampler, gives_batches, self.dataset_length, key.epoch, seed, own_seed, self.index_of, key.ordering
        )

    def _keeps_its_part(self, key: PassKey) -> bool:
        if self._has_fixed_part is None:
            first = PassKey(0, key.shard, 0)  # the same in every launch
            self._has_fixed_part = can_copy(self.sampler) and own_parts.has_fixed_part(self._reader(first))
        return self._has_fixed_part

    def shuffles_parts_alike(self, key: PassKey) -> bool:
        return self._probed.follows_seed and not key.ordering.per_rank and self._keeps_its_part(key)

    def draws_per_rank(self, key: PassKey, is_alike: Callable[[str], bool]) -> bool:
        probed = self._probed
        if not self.splits_itself(key.shard):
            return False
        if is_alike(own_parts.state_of_generators(self.sampler, key.epoch) if probed.follows_seed else ""):
            return False
        if is_alike(str(probed.start)):  # start-up has warned that all ranks get the same samples
            return False
        if not self._keeps_its_part(key):
            warn(
                f"{type(self.sampler).__name__} picks its samples with global generators that differ from rank to rank "
                "in this job. The ledger seeds them alike, so that the ranks can share one shuffle. If the sampler "
                "counts on a seed for each rank, give it a `generator` of its own, seeded with the rank. If it does "
                "not, seed the ranks alike before ledger.record."
            )
        return True

    def deal(self, dealing: Dealing) -> None:
        super().deal(dealing)
        self._examined, self._counted = self._memory is not None, None

    def memory(self, key: PassKey) -> SamplerMemory | None:
        """None for a sampler whose order depends on the epoch alone."""
        if not self._examined:
            self._examined = True
            if not can_copy(self.sampler) or self._changes_itself(key) or stateful_layer(self.sampler) is not None:
                self._memory = SamplerMemory(self.sampler)
        return self._memory

    def _changes_itself(self, key: PassKey) -> bool:
        reader = replace(self._reader(key), sampler=detached(self.sampler))
        blocks = itertools.takewhile(lambda block: block.start < _PROBE, reader.blocks())
        try:
            first = [block.fingerprint for block in blocks][:1]
            before = counters(reader.sampler)
            again = [block.fingerprint for block in itertools.islice(reader.blocks(), 1)]
            rises = [new - old for old, new in zip(before, counters(reader.sampler), strict=False) if new > old]
            self._counts_samples = max(rises, default=0) > 1
            return first != again or bool(rises)  # a counter may decide the order only in later epochs
        except Exception:  # the pass raises it, at the batch where it belongs
            return False

    def loses_on_break(self) -> bool:
        return self._counts_samples or (self._memory is not None and not self._memory.can_copy)

    def _can_try(self, key: PassKey) -> bool:
        return (memory := self.memory(key)) is None or memory.can_copy

    def _order(self, blocks: Blocks, key: PassKey) -> SequentialOrder:
        shared = RoundsOrder if self.batching.rounds else SharedOrder
        return (SelfSplitOrder if self.splits_itself(key.shard) else shared)(blocks, key.shard, self.batching_for(key))

    def _blocks(self, key: PassKey) -> Blocks:
        reader, memory = self._reader(key), self.memory(key)
        return reader if memory is None else _Remembered(memory, key.number, reader)

    def order(self, key: PassKey) -> SequentialOrder:
        return self._order(self._blocks(key), key)

    def samples_given_once(self, key: PassKey) -> int | None:
        if any(getattr(one, "replacement", None) is True for one in layers(self.sampler)):
            return None
        given, first_repeat = np.zeros(self.dataset_length, bool), None
        last_round = (self.batch_size or 1) * key.shard.world_size
        for block in self._blocks(key).blocks(trial=True):
            is_new = np.zeros(len(block.indices), bool)
            is_new[np.unique(block.indices, return_index=True)[1]] = True
            is_new &= ~given[block.indices]
            given[block.indices] = True
            if first_repeat is None and not is_new.all():
                first_repeat = block.start + int(is_new.argmin())
            if first_repeat is not None and block.start + len(is_new) - first_repeat >= max([last_round, *block.sizes]):
                return None
        return int(np.count_nonzero(given))

    def follow_dataset(self, other: SamplerAdapter) -> SamplerAdapter:
        self._counted = None
        return super().follow_dataset(other)

    def preview(self, key: PassKey) -> SequentialOrder:
        if not self._can_try(key):
            raise LedgerError(
                f"{type(self.sampler).__name__} keeps one running iterator, so a pass beside training would take its "
                "samples away from training. Use a DataLoader of its own over loader.dataset."
            )
        return self._order(replace(self._reader(key), sampler=detached(self.sampler)), key)

    def length(self, key: PassKey) -> int | None:
        try:
            count = len(self.sampler)
        except (TypeError, NotImplementedError):
            return None
        if self.splits_itself(key.shard):
            return self.batching.per_rank(count, 1)
        if self.excluded.size and count < 2**31 and self._can_try(key):
            if self._counted is None or self._counted[0] != key:
                batches = itertools.islice(self.order(key).batches(trial=True), count + 1)  # it may be endless
                self._counted = key, sum(1 for _ in batches)
            if self._counted[1] <= count:
                return self._counted[1]
        return self.batching.per_rank(count, key.shard.world_size)

    def probe(self, key: PassKey) -> Probe:
        length = self.length(key)
        if key.shard.world_size == 1 or not self._can_try(key):
            return Probe(length)
        if not self.splits_itself(key.shard):
            return Probe(length, self._start(key))
        items, start = 0, None
        for block in self._reader(key).blocks(trial=True):
            start = block.fingerprint if start is None else start
            items += len(block.sizes or block.indices)
            if block.start >= _PROBE:
                break
        else:  # counted, since a ragged sampler's length is often an estimate
            length = self.batching.per_rank(items, 1)
        self._probed = Probe(length, start, start != self._start(key._replace(seed=key.seed + 1)))
        return self._probed

    def start(self, key: PassKey, is_alike: Callable[[str], bool]) -> None:
        if stateful_layer(self.sampler) is not None:
            self._carries_state = is_alike(xxh3_64_hexdigest((state_of(self.sampler) or "").encode()))

    def _start(self, key: PassKey) -> int | None:
        return _first_fingerprint(self._reader(key))

    def is_plain_order(self, key: PassKey) -> bool:
        reader = self._reader(key)
        reseeded = replace(reader, seed=reader.seed + 1, own_seed=reader.own_seed + 1)
        return not self._can_try(key) or _first_fingerprint(reader) == _first_fingerprint(reseeded)

    def after_epochs(self, key: PassKey) -> SavedSampler | None:
        if self.memory(key) is None or not key.epoch:
            return None
        if self.length(key._replace(epoch=0)) is None:
            raise LedgerError(
                f"{type(self.sampler).__name__} remembers what it has given, and has no length, so nothing says how "
                f"far {key.epoch} epoch(s) took it. Count all the batches so far as those of epoch 0."
            )
        count = len(self.sampler)  # the bound is for one that goes on past its length
        blocks = (count if self.batch_size is None else count // BLOCK) + 2
        return SavedSampler(key.number, key.epoch, 1, False, None, None, None, ((0, key.epoch, blocks),))

    def is_repeatable(self, key: PassKey) -> bool:
        return self.memory(key) is None or not self._can_try(key) or self._start(key) == self._start(key)

    def save(self, key: PassKey) -> SavedSampler | None:
        if (memory := self.memory(key)) is None:
            return None
        saved = memory.save(key.number)
        if self.splits_itself(key.shard):
            saved = replace(saved, fingerprint=None)
        return saved if self._carries_state else replace(saved, before=None, now=None)

    def resumed(self, description: str, saved: SavedSampler | None, position: Position, key: PassKey) -> Resumed:
        if saved is None or description != self.describe(key.epoch)[: len(description)]:
            return Resumed(self)
        memory = self.memory(key) or SamplerMemory(self.sampler)
        if (found := memory.restored(saved, self._reader(key))) is None:
            message = (
                f"{type(self.sampler).__name__} remembers what it has given, and cannot be brought to where it was "
                f"in epoch {saved.epoch}. Build it as at the job's first launch, with the same seed and any count of "
                "samples at 0, and load the state into a new loader: the ledger passes over what was trained on. "
                "Or give it a state_dict and a load_state_dict that hold what it remembers."
            )
            if position.phase == "under way":
                raise DataChanged(f"This epoch's order is not the one that was saved. {message}")
            return Resumed(self, warnings=[f"The coming epochs' orders are not those of an unbroken run. {message}"])
        trial, (trial_memory, go) = copy.copy(self), found
        vars(trial).update(sampler=trial_memory.sampler, _memory=trial_memory)

        def adopt() -> None:
            go()
            self._memory = memory

        return Resumed(trial, adopt)

    def settings(self) -> dict[str, Any]:
        seed = getattr(self.sampler, "seed", None) if isinstance(self.sampler, DistributedSampler) else None
        return {
            "sampler": type(self.sampler).__name__,
            **({"sampler seed": seed} if type(seed) is int else {}),
        }


def _first_fingerprint(reader: SamplerReader) -> int | None:
    return next((block.fingerprint for block in reader.blocks(trial=True)), None)


class _Remembered:
    """The blocks of one pass of a sampler with a memory. A trial starts no tape, if a copy will do."""

    def __init__(self, memory: SamplerMemory, number: int, reader: SamplerReader) -> None:
        self._memory, self._number, self._reader = memory, number, reader

    def blocks(self, trial: bool = False) -> Iterator[Block]:
        memory, reader = self._memory, self._reader
        if trial and memory.can_copy and memory.find(self._number, reader) is None:
            return reader.blocks(trial=True)
        return memory.tape(self._number, reader).blocks()
