"""The plan of a loader that records: its batches come from the user's sampler."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace

from ledger.errors import LedgerError, warn
from ledger.format.states import BatchLayout, Origin, State
from ledger.loader import checkpoint, self_split, shards
from ledger.loader.options import Options
from ledger.loader.plan import Resumption
from ledger.order import seeds
from ledger.order.adapters import named_shard
from ledger.order.batches import BatchInfo, BatchRow, Order, Shard, order_changed
from ledger.order.position import Position, reordered
from ledger.order.sequential import SelfSplitOrder, SequentialOrder
from ledger.recording.recording import Recording, StartupInfo
from ledger.recording.writer import Skip


class SamplerPlan:
    """A `Plan` in which each pass is one epoch of the sampler, and there is always another."""

    first_position = Position()
    pass_count: int | None = None
    steerable = True

    def __init__(self, options: Options) -> None:
        adapter = options.adapter
        self.path: Path | None = options.path
        self.shard_spec = shards.ShardSpec(named_shard(adapter.sampler), options.group, options.local)
        self.keys, self.accumulate, self.sampler = options.keys, options.accumulate, adapter.sampler
        self.seed = adapter.default_seed() if options.seed is None else options.seed
        self.seeds_loading = options.seeding != "off"
        self._options, self._adapter = options, adapter
        self._recording: Recording | None = None

    @property
    def shard(self) -> Shard:
        return shards.locate(*self.shard_spec) if self._recording is None else self._recording.shard

    # Passes and batches.

    def batches(self, start: Position) -> Iterator[BatchInfo]:
        if start.phase == "done":
            return iter(())
        order = self._order(start, self.seed)
        if start.order is not None:
            batches = reordered(order, start.order)[start.offset :]
            return self._seeded(((batch.number, batch) for batch in batches), start.epoch)
        fingerprint = start.fingerprint if start.phase == "under way" else None
        return self._seeded(enumerate(order.batches(start.offset, fingerprint), start.batch), start.epoch)

    def _order(self, position: Position, seed: int) -> Order:
        """The order that the pass at `position` takes its batches from. `set_order` can name another epoch's."""
        wanted = position.order
        epoch = position.epoch if wanted is None or wanted.epoch is None else wanted.epoch
        return self._adapter.order(epoch, self.shard, seed)

    def _seeded(self, numbered: Iterable[tuple[int, BatchInfo]], epoch: int) -> Iterator[BatchInfo]:
        seed, seeding = self.seed, self._options.seeding
        load_seed = seeds.derive(seed, seeds.EPOCH, epoch) if seeding == "sample" else None
        for number, batch in numbered:
            if seeding == "batch":
                load_seed = seeds.derive(seed, seeds.BATCH, epoch, batch.offsets.item(0))
            yield replace(batch, number=number, load_seed=load_seed, per_sample=seeding == "sample")

    def row(self, batch: BatchInfo, position: Position) -> BatchRow:
        rank, world_size = self.shard
        ends_step = batch.last or position.microbatch + 1 >= self.accumulate
        return BatchRow(
            epoch=position.epoch,
            step=position.step,
            rank=rank,
            seed=seeds.derive(self.seed, seeds.MODEL, position.serial, rank) & 0xFFFFFFFF,
            serial=position.serial,
            pass_number=position.passes,
            world_size=world_size,
            ends_step=ends_step,
            ends_pass=batch.last,
            last_in_step=ends_step,
        )

    def next_pass(self, position: Position) -> Position:
        return position.starting(position.epoch + 1)

    def inherited_skips(self, position: Position) -> Iterable[Skip]:
        return ()

    def length(self, position: Position) -> int | None:
        return self._adapter.length(position.epoch, self.shard, self.seed)

    def batches_left(self, start: Position) -> int:
        adapter, shard = self._adapter, self.shard
        if start.order is None:
            each = 1 if adapter.splits_itself(shard) else (adapter.batch_size or 1) * shard.world_size
            if start.offset == start.batch * each and not adapter.excluded.size:  # one shape all through the epoch
                return max(0, (self.length(start) or 0) - start.batch)
            if isinstance(order := self._order(start, self.seed), SequentialOrder):
                return sum(1 for _ in order.batches(start.offset, trial=True))
        return sum(1 for _ in self.batches(start))

    def batches_per_step(self, position: Position) -> int:
        return self.accumulate

    def check_order(self, batches: Sequence[int], position: Position) -> None:
        count = self.length(position)
        if not batches or (count is not None and self._adapter.each_once and max(batches) >= count):
            found = f"batch {max(batches)}" if batches else "no batch"
            raise LedgerError(f"set_order names {found}, and an epoch has {count} batches, numbered from 0.")

    # Start-up.

    def check_job(self, recording: Recording | None) -> None:
        if self._options.local:
            return
        if recording is None:
            shards.require_group()
        elif recording.coordinator.size == 1 and shards.launched_size() > 1:
            raise LedgerError(
                f"This loader began to record as a world of one, and the job now has {shards.launched_size()} "
                "processes. Call init_process_group before its first batch or load, or pass local=True."
            )

    def startup_info(self) -> StartupInfo:
        options, adapter, shard = self._options, self._adapter, self.shard
        adapter.check_shard(shard)
        splits_itself = adapter.splits_itself(shard)
        facts = {
            "dataset_length": adapter.dataset_length,
            "batch_size": adapter.batch_size,
            "drop_last": adapter.drop_last,
            "accumulate": options.accumulate,
            "seeding": options.seeding,
            "digest": options.digest,
            "keys_fingerprint": options.keys and options.keys.fingerprint,
            "subset": options.subset,
        }
        settings = {name.replace("_", " "): value for name, value in facts.items()} | adapter.settings()
        settings |= {"exclude": options.excluded_hash, "shard=": splits_itself}
        facts |= {
            "sampler": str(adapter),
            "each_once": adapter.each_once,
            "keys_given": bool(options.keys and options.keys.given),
            "excluded": adapter.excluded.size,
        }
        columns = {"key": options.keys.values} if options.keys else {}
        if adapter.excluded.size:
            columns["index"] = pa.array(adapter.excluded)
        return StartupInfo(
            shard=shard,
            settings=settings,
            facts=facts,
            seed=options.seed,
            default_seed=adapter.default_seed(),
            probe=lambda seed: adapter.probe(shard, seed),
            splits_itself=splits_itself,
            columns=columns,
        )

    def join(self, recording: Recording) -> None:
        self._recording, self.seed = recording, recording.seed
        if not self._adapter.repeats(recording.shard, recording.seed):
            warn(
                f"{type(self.sampler).__name__} gives another order when it is run again for the same "
                "epoch. The record will be true, but a peek changes the order, and a resume is refused within "
                "an epoch and starts the orders anew between epochs. Let __iter__ leave the sampler unchanged, "
                "and draw from set_epoch's number or from the global generators."
            )

    def check_dataset(self) -> None:
        if (length := len(self._options.dataset)) != self._adapter.dataset_length:
            raise LedgerError(
                f"The dataset had {self._adapter.dataset_length} samples when recording began, and now has "
                f"{length}, so its indices may name other samples. Record the new dataset to another directory."
            )
        if self.keys is not None:
            self.keys.check_unmoved()

    # States.

    def describe(self, position: Position, origin: Origin | None, seed: int) -> State:
        options, adapter, shard, recording = self._options, self._adapter, self.shard, self._recording
        # Before start-up, each rank may have a default seed of its own, and a state must be the same on all.
        seed_is_agreed = recording is not None or options.seed is not None or shards.launched_size() == 1
        batches = self.length(position) if adapter.each_once else recording and recording.batches_per_epoch
        return State(
            origin=origin,
            place=checkpoint.saved_position(position),
            shape=BatchLayout(
                world_size=shard.world_size,
                batch_size=adapter.batch_size,
                drop_last=adapter.drop_last,
                accumulate=self.accumulate,
                splits_itself=adapter.splits_itself(shard),
                excluded=options.excluded_hash,
            ),
            dataset_length=adapter.dataset_length,
            keys=options.keys.fingerprint if options.keys else None,
            subset=options.subset,
            seed=seed if seed_is_agreed else None,
            sampler=str(adapter)[:120],
            steps_per_epoch=-(-batches // self.accumulate) if batches else None,
        )

    def check_state(self, saved: State, present: State) -> None:
        checkpoint.check(saved, present)

    def resumption(self, saved: State, present: State) -> Resumption:
        position = checkpoint.position_of(saved)
        seed = saved.seed if saved.seed is not None else self._recording.seed if self._recording else self.seed
        was, now = ((one.shape.batching(), one.shape.accumulate) for one in (saved, present))
        if position.microbatch and was != now:  # a step is not made of two shapes
            position = replace(position, step=position.step + 1, microbatch=0)
        recent = self._check_epoch_so_far(position, seed) if position.phase == "under way" else []
        warnings = list(checkpoint.changes(saved, present))
        if self._options.seed not in (None, seed):
            warnings.append(f"The state brings the seed {seed}, which takes the place of seed={self._options.seed}.")
        return Resumption(saved, position, seed, recent, warnings)

    def _check_epoch_so_far(self, position: Position, seed: int) -> list[tuple[int, list[int]]]:
        """Raise if the order is not the saved one. Returns the batches that only the record can vouch for."""
        wanted, order = position.order, self._order(position, seed)
        if wanted is None:
            order.check(position.offset, position.fingerprint)
        elif (made := reordered(order, wanted)[0].fingerprint) != position.fingerprint:
            raise order_changed(position.fingerprint, made)
        if not isinstance(order, SelfSplitOrder):
            return []
        numbers = range(position.offset) if wanted is None else set(wanted.batches[: position.offset])
        batches = itertools.islice(order.unfiltered(0, trial=True), max(numbers, default=0) + 1)
        return self_split.recent((number, batch) for number, batch in enumerate(batches) if number in numbers)

    def use_seed(self, seed: int) -> None:
        self.seed = seed
