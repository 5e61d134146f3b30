"""The cursor of a loader that replays: its order comes from a run's files."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from ledger.errors import LedgerError, warn
from ledger.format import frames
from ledger.format.attempts import Attempt, Replayed
from ledger.format.tables import SKIPS
from ledger.loader import registry, resume, scribe, shards
from ledger.loader.checkpoint import BatchLayout, DatasetFingerprint, Origin, State, check_dataset, pack
from ledger.loader.current import Current
from ledger.loader.cursor import Cursor
from ledger.loader.passes import Pass
from ledger.loader.recorded_steps import RecordedSteps, draws_of
from ledger.order.batches import BatchInfo, Shard
from ledger.order.position import Position
from ledger.recording.recording import Recording, StartupInfo
from ledger.recording.startup import require_same
from ledger.samples.keys import Keys, subset_of

_COPIED_FACTS = (
    *("world_size", "batch_size", "drop_last", "accumulate", "batches_per_epoch", "sampler", "each_once"),
    *("seed", "seeding", "digest", "dataset_length", "keys_fingerprint", "keys_given", "subset", "excluded"),
)


class Replayer(Cursor):
    """`place.passes` counts the passes played, and `place.micro` this process's batches of the step."""

    def __init__(
        self,
        script: RecordedSteps,
        dataset: Any,
        keys: Keys | None,
        into: Path | None,
        shard_spec: shards.ShardSpec,
    ) -> None:
        self._first = first = script.passes[0].attempt
        super().__init__(first.accumulate, first.seed, keys, shard_spec)
        subset = subset_of(dataset)
        for attempt in script.attempts.values():
            # Keys that were given to `record` say nothing about the paths found in a dataset.
            comparable = keys is not None and (keys.given or not attempt.keys_given)
            present = keys.fingerprint if keys and comparable else None
            recorded = DatasetFingerprint(attempt.dataset_length, attempt.keys_fingerprint, attempt.subset)
            check_dataset(recorded, DatasetFingerprint(len(dataset), present, subset))
        if into == script.path:
            raise LedgerError(f"into= is the run that is replayed, {into}. Give the replay a directory of its own.")
        self.script, self._into = script, into
        self.seeds_loading = any(attempt.seeding != "off" for attempt in script.attempts.values())
        self.place = Position(script.passes[0].epoch, step=script.passes[0].first_step, serial=script.first_serial)
        self._origin: Origin | None = None
        self._skips_due = True
        script.check_world(self.shard.world_size)
        registry.watch(self)
        if into is not None:
            registry.claim(into, self)
            if shards.grouped():
                self._prepare()

    @property
    def shard(self) -> Shard:
        """This process's place in the replaying job. A sampler left over from a larger one has no say."""
        if self.scribe.job is not None:
            return self.scribe.job.shard
        named, group, local = self.shard_spec
        fits = named and shards.grouped() and shards.launched_size() % named.world_size == 0
        return shards.locate(named if fits and group is None and not local else None, group, local)

    def _prepare(self) -> None:
        local = self.shard_spec.local
        if not local and (self.script.ranks is None or self._into is not None):
            shards.require_group()
        self.script.check_world(self.shard.world_size)
        if self._into is not None and self.scribe.job is None:
            job = Recording(self._into, local or not shards.grouped(), self._info)
            self.scribe.start(job)
            mine = (self.script.ranks or ()) if job.owns_shard else ()
            job.coordinator.gather_and_decide("start-up", lambda: mine, lambda offers: self._name_ranks(job, offers))

    def _info(self) -> StartupInfo:
        script, first = self.script, self._first
        facts = {name: getattr(first, name) for name in _COPIED_FACTS}
        facts |= {"first_step": script.steps.start, "first_serial": script.first_serial}
        columns = {} if script.history.keys is None else {"key": script.history.keys}
        if first.excluded:
            columns["index"] = pa.array(script.history.excluded(first))
        settings = {"replay": self._name(), "use of ranks=": script.ranks is not None}
        return StartupInfo(self.shard, settings, facts, None, first.seed, lambda _: (None, None), False, columns)

    def _name_ranks(self, job: Recording, offers: list[Sequence[int]]) -> None:
        ranks = sorted(rank for offer in offers for rank in offer)
        if len(set(ranks)) != len(ranks):
            raise LedgerError(f"into= would record a rank twice: the processes play {offers}. Give each its own.")
        history = self.script.history
        played = Replayed(history.snapshot.directory.run_id, history.attempt or 0, tuple(ranks) or None)
        job.write_branch(False, None, replay_of=played)

    def _name(self) -> str:
        history, steps = self.script.history, self.script.steps
        run_id = history.snapshot.directory.run_id
        return f"steps {steps.start} to {steps[-1]} of attempt {history.attempt} of run {run_id}"

    def playing(self) -> tuple[Attempt, int]:
        """The attempt behind the present pass, and how many of its ranks this process plays."""
        passes, ranks = self.script.passes, self.script.ranks
        attempt = passes[min(self.place.passes, len(passes) - 1)].attempt
        return attempt, len(ranks) if ranks else max(1, attempt.world_size // self.shard.world_size)

    def length(self) -> int | None:
        """That of the whole recorded epoch, times the ranks that this process plays."""
        attempt, share = self.playing()
        return attempt.batches_per_epoch and attempt.batches_per_epoch * share

    def _after(self, place: Position) -> Position:
        passes, number = self.script.passes, place.passes + 1
        if number < len(passes):
            return Position(passes[number].epoch, step=passes[number].first_step, serial=place.serial, passes=number)
        return Position(passes[-1].epoch + 1, step=self.script.steps.stop, serial=place.serial, passes=number)

    def has_pass_after(self, ended: Pass | None) -> bool:
        if ended is not None:
            return ended.opening.passes + 1 < len(self.script.passes)
        return (self.place.passes if self._peeked() else self._upcoming().passes) < len(self.script.passes)

    def _plan(self, opening: Position) -> Iterator[BatchInfo]:
        passes = self.script.passes
        if opening.passes >= len(passes):
            raise LedgerError(
                f"The replay is over: its steps make {len(passes)} pass(es), and this is one more. Loop over "
                "the recorded epochs only, or use `for batch in loader.forever()`, which ends with them."
            )
        if opening.phase == "done" or opening.step > passes[opening.passes].last_step:
            return iter(())
        draws = self.script.draws(range(opening.step, passes[opening.passes].last_step + 1), self.shard)
        return itertools.islice(draws, opening.micro, None)

    def _current(self, draw: BatchInfo) -> Current:
        row, closes_step = draw.recorded
        ends_step = closes_step and row["ends_step"]
        return Current(draw, row["epoch"], row["step"], row["rank"], row["seed"], row["serial"], ends_step, self._reads)

    def _count(self, draw: BatchInfo) -> tuple[int, ...]:
        (row, closes_step), place, current = draw.recorded, self.place, self._current(draw)
        if self._skips_due and self.scribe.job is not None:
            self._copy_skips()
        name: tuple[int, ...] = ()
        if draw.failed:
            self.scribe.append([self._skip_frame(draw, place.skips, frames.FAILED)])
        else:
            flags = frames.ENDS_STEP * row["ends_step"] | frames.ENDS_PASS * row["ends_pass"]
            name = self.scribe.batch(draw, current, row["pass"], row["world_size"], flags)
        self.current = None if draw.failed else current
        place.step, place.serial = row["step"], row["serial"]
        place.pass_over(draw)
        place.count(closes_step)
        return name

    def _copy_skips(self) -> None:
        """Into each attempt of `into`, so that what the record passed over is no gap there."""
        for rows in self.script.rows(SKIPS, self.script.steps, self.shard):
            for draw in draws_of(rows):
                row = draw.recorded.row
                # A parent passes on its failed batches, and none of its skips, since `place.skips` stays 0.
                if not row["failed"] or row["serial"] >= self.place.serial:
                    self.scribe.append([self._skip_frame(draw, row["seq"], frames.FAILED * row["failed"])])
        self._skips_due = False

    def _skip_frame(self, draw: BatchInfo, seq: int, flags: int) -> bytes:
        row = draw.recorded.row
        flags |= frames.ENDS_PASS * row["ends_pass"]
        return scribe.encode(frames.SKIP, draw, self._current(draw), row["pass"], seq, row["world_size"], flags)

    def set_epoch(self, epoch: int) -> None:
        """The record decides."""

    def skip(self, steps: int) -> None:
        """The record has the skips that were made, so the loop that made them replays as it is."""

    def set_order(self, batches: Iterable[int], epoch: int | None) -> None:
        """The record has the order that was set."""

    def _describe(self) -> State:
        job, origin = self.scribe.job, self._origin
        if job is not None and self.scribe.used:
            origin = Origin(job.directory.run_id, job.attempt, job.attempt_id)
        first = self._first
        return State(
            origin=origin,
            place=replace(self.place, position=0),
            shape=BatchLayout(self.shard.world_size, first.batch_size, first.drop_last, first.accumulate, False, None),
            dataset_length=first.dataset_length,
            replay=self._name(),
        )

    def _state(self) -> dict[str, str]:
        return pack(self._describe())

    def _read(self, mapping: Mapping[str, Any]) -> State:
        state = resume.read(mapping, self._describe())
        saved, present = state.shape.world_size, self.shard.world_size
        in_turn = len(self.script.ranks) > 1 if self.script.ranks else max(self.script.world_sizes) > present
        if state.place.micro and (saved != present or (in_turn and self._into is not None)):
            raise LedgerError(
                f"The state was saved on {saved} process(es) in the middle of step {state.place.step}, and this "
                f"replay on {present} cannot take that step up there. Save a replay when current.ends_step is true."
            )
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._lock:
            self._require_open()
            if self._into is None or not shards.grouped():
                self._read(state)
            self._prepare()
            if (job := self.scribe.job) is not None:

                def decide(offers: list[tuple[str, bool]]) -> tuple[int, str]:
                    require_same("state", [one for one, _ in offers])
                    saved = self._read(state)
                    facts = {"first_step": saved.place.step, "first_serial": saved.place.serial}
                    return job.write_branch(any(used for _, used in offers), resume.parent_of(job, saved), **facts)

                def offer() -> tuple[str, bool]:
                    return resume.fingerprint(self._read(state)), self.scribe.used

                self.scribe.enter(*job.coordinator.gather_and_decide("load_state_dict", offer, decide))
            loaded = self._read(state)
            self._origin, self._skips_due = loaded.origin, True
            self._restore(loaded.place)

    def close(self, seconds: float, failing: bool = False) -> None:
        left = len(self.script.passes) - self.place.passes - (self.place.phase == "done")
        warn_now = left > 0 and not (self.closed or failing)
        if self._into is not None:
            registry.release(self._into, self)
        super().close(seconds, failing)
        if warn_now:
            warn(
                f"The replay was closed at step {self.place.step}, with {left} of its {len(self.script.passes)} "
                "pass(es) not played to the end. Each loop over it is one pass; loader.forever() plays them all."
            )
