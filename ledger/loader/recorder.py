"""The cursor of a loader that records: its order comes from the sampler, and goes to the journal."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from ledger.errors import LedgerError, check_int, warn
from ledger.format import frames
from ledger.format.directory import RunDirectory
from ledger.loader import registry, resume, scribe, shards
from ledger.loader.checkpoint import BatchLayout, Origin, State, pack, warn_of_changes
from ledger.loader.current import Current
from ledger.loader.cursor import Cursor
from ledger.loader.options import Options
from ledger.loader.passes import Pass
from ledger.order import epochs, seeds
from ledger.order.adapters import named_shard
from ledger.order.batches import BatchInfo, Order, Shard
from ledger.order.position import BatchOrder, Position, reordered
from ledger.recording.drift import Mark
from ledger.recording.lock import check_free
from ledger.recording.recording import Recording, StartupInfo, refuse_together

_MARK_EVERY = 16


def start_recording(make_options: Callable[[], Options], local: bool) -> "Recorder":
    try:
        options = make_options()
    except LedgerError as error:
        if not local and shards.grouped():
            refuse_together(error)
        raise
    recorder = Recorder(options)
    registry.claim(options.path, recorder)
    try:
        if local or shards.grouped():
            recorder.join()
        else:  # a group may still come, so start-up waits for the first batch or load
            RunDirectory.find(options.path)
            check_free(options.path)
    except BaseException:
        recorder.close(0.0)
        raise
    return recorder


class Recorder(Cursor):
    def __init__(self, options: Options) -> None:
        seed = options.source.default_seed() if options.seed is None else options.seed
        shard_spec = shards.ShardSpec(named_shard(options.source.sampler), options.group, options.local)
        super().__init__(options.accumulate, seed, options.keys, shard_spec)
        self.options = options
        self.seeds_loading = options.seeding != "off"
        self._shard = Shard(0, 1)
        self._origin: Origin | None = None
        self._goes_on_from_state = self._warned_of_restart = self._short_step = False
        self._chosen = epochs.listen(options.source.sampler, self)
        """The epoch that the user has set for the next pass."""
        self._chosen_since_batch = self._nothing_before = True

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        epochs.listen(self.options.source.sampler, self)

    # Start-up.

    @property
    def shard(self) -> Shard:
        return shards.locate(*self.shard_spec) if self.scribe.job is None else self._shard

    def join(self) -> Recording:
        options = self.options
        if (job := self.scribe.job) is None:
            if not options.local:
                shards.require_group()
            registry.claim(options.path, self)
            job = Recording(options.path, options.local or not shards.grouped(), self._info)
            self.scribe.start(job)
            self.seed, self._shard = job.seed, job.shard
            if not options.source.repeats(job.shard, job.seed):
                warn(
                    f"{type(options.source.sampler).__name__} gives another order when it is run again for the same "
                    "epoch. The record will be true, but a peek changes the order, and a resume is refused within "
                    "an epoch and starts the orders anew between epochs. Let __iter__ leave the sampler unchanged, "
                    "and draw from set_epoch's number or from the global generators."
                )
        elif not options.local and job.coordinator.size == 1 and shards.launched_size() > 1:
            raise LedgerError(
                f"This loader began to record as a world of one, and the job now has {shards.launched_size()} "
                "processes. Call init_process_group before its first batch or load, or pass local=True."
            )
        return job

    def _info(self) -> StartupInfo:
        options, source, shard = self.options, self.options.source, self.shard
        source.check_shard(shard)
        facts = {
            "dataset_length": source.dataset_length,
            "batch_size": source.batch_size,
            "drop_last": source.drop_last,
            "accumulate": options.accumulate,
            "seeding": options.seeding,
            "digest": options.digest,
            "keys_fingerprint": options.keys and options.keys.fingerprint,
            "subset": options.subset,
        }
        settings = {name.replace("_", " "): value for name, value in facts.items()} | source.settings()
        settings |= {"exclude": options.excluded_hash, "shard=": source.splits_itself(shard)}
        facts |= {
            "sampler": str(source),
            "each_once": source.each_once,
            "keys_given": bool(options.keys and options.keys.given),
            "excluded": source.excluded.size,
        }
        columns = {"key": options.keys.values} if options.keys else {}
        if source.excluded.size:
            columns["index"] = pa.array(source.excluded)
        splits_itself = source.splits_itself(shard)
        return StartupInfo(
            shard,
            settings,
            facts,
            options.seed,
            source.default_seed(),
            lambda seed: source.probe(shard, seed),
            splits_itself,
            columns,
        )

    def _prepare(self) -> None:
        self.join().raise_error()
        if (length := len(self.options.dataset)) != self.options.source.dataset_length:
            raise LedgerError(
                f"The dataset had {self.options.source.dataset_length} samples when recording began, and now has "
                f"{length}, so its indices may name other samples. Record the new dataset to another directory."
            )
        if self.keys is not None:
            self.keys.check_unmoved()

    # Epochs.

    def length(self) -> int | None:
        return self.options.source.length(self.place.epoch, self.shard, self.seed)

    def set_epoch(self, epoch: int) -> None:
        if self.managed:
            return
        epoch = check_int("The epoch", epoch)
        with self._lock:
            if self._open and self._reads_on(self._open[-1]):  # the loop has not reached that epoch's end yet
                self._open[-1].next_epoch = epoch
                return
            peek = super()._peeked()
            restored = self.place if self._resuming else None
            if peek is not None and peek.resumes and peek.opening.phase == self.place.phase == "under way":
                restored = peek.opening
            if restored and epoch != restored.epoch and restored.phase != "done" and restored.serial:
                lost = "the rest of that epoch" if restored.phase == "under way" else "that epoch"
                raise LedgerError(
                    f"The state resumes epoch {restored.epoch} at batch {restored.batch}, and set_epoch({epoch}) "
                    f"would lose {lost}. Loop over range(loader.epoch, ...). A loop that cuts its epochs short "
                    "calls set_epoch with the next epoch before it saves."
                )
            self._chosen, self._chosen_since_batch = epoch, True

    def _peeked(self) -> Pass | None:
        peek = super()._peeked()
        if peek is None or self._chosen in (None, peek.opening.epoch):
            return peek
        return peek if self._nothing_before and not peek.opening.serial else None

    def _take_back(self, taken: Pass) -> None:
        self._nothing_before &= self._chosen in (None, taken.opening.epoch)
        super()._take_back(taken)

    def _skips_rest(self, left: Pass) -> bool:
        return self._chosen is None and super()._skips_rest(left)

    def standing(self) -> Position:
        if self._chosen not in (None, self.place.epoch) and self._chosen_since_batch:
            return self.place.starting(self._chosen or 0)
        return self.place

    def _after(self, place: Position) -> Position:
        return place.starting(place.epoch + 1)

    def _upcoming(self) -> Position:
        opening = super()._upcoming()
        if self._chosen is not None and self._chosen != opening.epoch:
            opening = opening.starting(self._chosen)
        if opening.phase == "fresh" and opening.next_order:
            opening.order, opening.next_order = opening.next_order, None
        if opening.epoch and not opening.serial and not self._goes_on_from_state and self.join().had_history:
            raise LedgerError(
                f"{self.options.path} has a history, and this job starts at epoch {opening.epoch} without a "
                "state, so nothing says which batches its weights have seen. Save loader.state_dict() with "
                "the checkpoint and load it, or record to a new directory."
            )
        return opening

    def has_pass_after(self, ended: Pass | None) -> bool:
        if ended and not (ended.received or ended.handed or ended.trailing) and ended.opening.phase == "fresh":
            raise LedgerError("An epoch has no batches, so forever() would never give one. Lower the batch size.")
        return True

    # Batches.

    def order(self, epoch: int, seed: int | None = None) -> Order:
        return self.options.source.order(epoch, self.shard, self.seed if seed is None else seed)

    def _plan(self, opening: Position) -> Iterator[BatchInfo]:
        if opening.phase == "done":
            return iter(())
        if (wanted := opening.order) is None:
            fingerprint = opening.fingerprint if opening.phase == "under way" else None
            draws = self.order(opening.epoch).draws(opening.position, fingerprint)
            return self._seeded(draws, opening.epoch, opening.batch)
        order = self.order(opening.epoch if wanted.epoch is None else wanted.epoch)
        return self._seeded(reordered(order, wanted)[opening.position :], opening.epoch, None)

    def _seeded(self, draws: Iterable[BatchInfo], epoch: int, first_batch: int | None) -> Iterator[BatchInfo]:
        seed, seeding = self.seed, self.options.seeding
        of_epoch = seeds.derive(seed, seeds.EPOCH, epoch)
        for batch, draw in zip(itertools.count(first_batch or 0), draws):
            if first_batch is not None:
                draw.batch = batch
            if seeding == "batch":
                draw.load_seed = seeds.derive(seed, seeds.BATCH, epoch, draw.positions.item(0))
            elif seeding == "sample":
                draw.load_seed, draw.per_sample = of_epoch, True
            yield draw

    def _begin(self, started: Pass) -> None:
        before, opening = self.place, started.opening
        if started.follows:  # planned before the last pass was counted
            opening.step, opening.serial, opening.passes = before.step, before.serial, before.passes
            opening.skips, opening.skip = before.skips, before.skip
        opening.next_order = None if before.next_order is opening.order else before.next_order
        if self._chosen == opening.epoch:
            self._chosen = None
        super()._begin(started)

    def _current(self, draw: BatchInfo, ends_step: bool) -> Current:
        place, rank = self.place, self._shard.rank
        seed = seeds.derive(self.seed, seeds.MODEL, place.serial, rank) & 0xFFFFFFFF
        return Current(draw, place.epoch, place.step, rank, seed, place.serial, ends_step, self._reads)

    def _count(self, draw: BatchInfo) -> tuple[int, ...]:
        place = self.place
        if place.serial == 1:  # so the first batch was no peek
            self._warn_of_restart()
        ends_step = draw.last or place.micro + 1 >= self.accumulate
        current = self._current(draw, ends_step)
        flags = frames.ENDS_STEP * ends_step | frames.ENDS_PASS * draw.last
        row: tuple[int, ...] = ()
        if draw.failed:
            self._write_skips([draw], flags | frames.FAILED)
            self.current = None
        else:
            row = self.scribe.batch(draw, current, place.passes, self._shard.world_size, flags)
            self.current = current
        self._short_step = place.micro + 1 < self.accumulate and ends_step
        place.pass_over(draw)
        place.count(ends_step)
        if not place.serial % _MARK_EVERY and self._live and self._live.confirmed:
            self._mark(place.serial, place, place.position)
        if self._chosen is not None:
            self._chosen, self._chosen_since_batch = (
                None if self._chosen == place.epoch else self._chosen,
                False,
            )
        return row

    def _write_skips(self, draws: Sequence[BatchInfo], flags: int) -> None:
        place, size = self.place, self._shard.world_size
        self.scribe.append(
            [
                scribe.encode(
                    frames.SKIP,
                    draw,
                    self._current(draw, False),
                    place.passes,
                    seq,
                    size,
                    flags | frames.ENDS_PASS * draw.last,
                )
                for seq, draw in enumerate(draws, place.skips)
            ]
        )
        self.scribe.used = True

    def _count_skipped(self, draws: Sequence[BatchInfo]) -> None:
        self._write_skips(draws, 0)
        super()._count_skipped(draws)

    def _confirm(self, confirmed: Pass) -> None:
        super()._confirm(confirmed)
        opening = confirmed.opening
        order = hash((*opening.order.batches, opening.order.epoch or 0)) if opening.order else 0
        self._mark(0, opening, (order ^ (confirmed.fingerprint or 0)) % 2**32)

    def _mark(self, serial: int, place: Position, order: int) -> None:
        if (job := self.scribe.job) is not None:
            job.progress.marks.append(Mark(job.attempt, place.passes, serial, place.epoch, place.step, order))

    def _warn_of_restart(self) -> None:
        if self.join().had_history and not (self._goes_on_from_state or self._warned_of_restart):
            self._warned_of_restart = True
            warn(
                f"{self.options.path} has a history, and this job loaded no state, so it starts again at step 0 "
                "and supersedes it. To resume, call load_state_dict; to keep both, use a new directory."
            )

    def _end(self) -> None:
        if self._chosen == self.place.epoch and self._open[0].begun:
            self._chosen = None
        super()._end()
        self._chosen_since_batch = True
        self._warn_of_restart()
        short, self._short_step = self._short_step, False
        if short and not self._reads.ends_step:
            self._reads.ends_step = True  # once is enough
            warn(
                f"The epoch's last step had fewer than accumulate={self.accumulate} batches, and the loop never "
                "read current.ends_step, so its optimizer steps may not be the ledger's. Step on ends_step."
            )

    # Changes of course.

    def skip(self, steps: int) -> None:
        steps = check_int("steps", steps)
        with self._lock:
            self._require_open()
            if any(one.handed and one.track not in (None, self._track) for one in self._open):
                self._abandon()  # the loop has left that track
            if any(one.handed for one in self._open):
                raise LedgerError(
                    "Batches that were read ahead are on their way to the loop and cannot be called back. "
                    "Call skip before the pass starts, such as right after load_state_dict."
                )
            running = self._open[-1] if self._open else None
            if running is not None and running.dispatched and running.dispatched[0].failed:
                self.hand_out(running)
            self.place.skip += steps
            if running is not None:
                running.opening.skip += steps  # holds if this pass turns out to be a peek
                running.skip_anew(self.place if running.begun else running.opening)

    def set_order(self, batches: Iterable[int], epoch: int | None) -> None:
        if not isinstance(batches, Iterable):
            raise LedgerError(f"set_order needs a list of batch numbers, not {batches!r:.60}.")
        numbers = tuple(check_int("A batch number", number) for number in batches)
        epoch = None if epoch is None else check_int("epoch", epoch)
        count = self.length()
        if not numbers or (count is not None and self.options.source.each_once and max(numbers) >= count):
            found = f"batch {max(numbers)}" if numbers else "no batch"
            raise LedgerError(f"set_order names {found}, and an epoch has {count} batches, numbered from 0.")
        with self._lock:
            self._require_open()
            self.place.next_order = BatchOrder(numbers, epoch)

    # States.

    def describe(self) -> State:
        options, source, shard, job = self.options, self.options.source, self.shard, self.scribe.job
        origin = self._origin
        if job is not None and self.scribe.used:
            origin = Origin(job.directory.run_id, job.attempt, job.attempt_id)
        agreed = job is not None or options.seed is not None or shards.launched_size() == 1
        batches = self.length() if source.each_once else job and job.batches_per_epoch
        return State(
            origin=origin,
            place=self.standing(),
            shape=BatchLayout(
                shard.world_size,
                source.batch_size,
                source.drop_last,
                self.accumulate,
                source.splits_itself(shard),
                options.excluded_hash,
            ),
            dataset_length=source.dataset_length,
            keys=options.keys.fingerprint if options.keys else None,
            subset=options.subset,
            seed=self.seed if agreed else None,
            sampler=str(source)[:120],
            steps_per_epoch=-(-batches // self.accumulate) if batches else None,
        )

    def _state(self) -> dict[str, str]:
        return pack(self.describe())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            self._require_open()
            if self.scribe.job is None and not shards.grouped():
                resume.read(state, self.describe())  # a state that is refused must not leave a new run behind
            job = self.join()
            present = self.describe()
            resumed = resume.agree(job, state, present, self.order, self.scribe.used)
            self.scribe.enter(*resumed.attempt)
            self.seed, self._origin, self._goes_on_from_state = resumed.seed, resumed.state.origin, True
            self._chosen, self._short_step = None, False
            self._restore(resumed.place)
        warn_of_changes(resumed.state, present)
        if self.options.seed not in (None, self.seed):
            warn(f"The state brings the seed {self.seed}, which takes the place of seed={self.options.seed}.")
        if resumed.unchecked:
            warn(resume.UNCHECKED)

    def close(self, seconds: float, failing: bool = False) -> None:
        epochs.stop_listening(self.options.source.sampler, self)
        registry.release(self.options.path, self)
        super().close(seconds, failing)
