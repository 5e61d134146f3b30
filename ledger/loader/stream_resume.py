"""`load_state_dict` for a stream. All ranks do it together.

Rank 0 reads from the record where each rank's stream stood. Each rank brings its stream there, and checks it on the
way. Only if all succeed is the new attempt written. Otherwise the load is refused, or with `resume="adapt"` the streams
start anew, without the keys that the epoch has had.
"""

import base64
import dataclasses
import sys
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import msgspec
from msgspec.structs import replace

from ledger.errors import Damaged, DataChanged
from ledger.format.attempts import Change
from ledger.format.states import State
from ledger.loader import checkpoint, compatibility, stream_restart
from ledger.loader.branching import Branching, Offers, fingerprint_of
from ledger.loader.plan import Resumption
from ledger.loader.resume import Agreed, noting_changes, settled
from ledger.loader.stream_plan import CANNOT_SPLIT, StreamPlan, Stretch, other_shape, shared_part
from ledger.order.position import Position
from ledger.reading.history import History
from ledger.recording.startup import require_same
from ledger.stream import places
from ledger.stream.catching_up import NOT_REPEATED, CatchUp
from ledger.stream.places import WHOLE, Place, Recorded, Span, Target
from ledger.stream.variables import has_cursor, unfollowed_in

_FIRST_SLICE = 128
_SLICE_SECONDS = 5.0
_QUIET_SECONDS = 3.0
_LEFT_EARLY = (
    "The pass before the state was left early, so the dataset's own state is known only as it was some batches before "
    "that. If it goes on where the last pass stopped, those samples come again. Save before the call of set_epoch. "
    'If uneven="stop" ended that pass, save in the middle of a pass, or turn persistent_workers off.'
)
_UNFOLLOWED = (
    "The pass before the state has changed {}, which the ledger cannot put back. If the next pass goes on from there, "
    "samples come again. In that case, make it a number or a tuple of numbers from the dataset's __init__ on."
)
_UNCHECKED = (
    "This run has no record of rank {rank}'s stream in epoch {epoch}, so it was read again up to batch {batch} "
    "unchecked. The resume is exact only if the stream gives what it gave then."
)


class _Brief(msgspec.Struct):
    """What rank 0 tells one rank."""

    was_peek: bool
    place: Place
    """If its pass has yet to begin, the target says so, and the rest is of the pass before."""
    change: str | None
    """How the job's shape differs from the saved one."""
    is_within: bool
    """Whether any rank is in the middle of an epoch, or in a later one than another."""
    passes: tuple[int, int]
    """The lowest and the highest that any rank has yet to finish."""


class StreamLoading:
    """One process's part in loading a stream's state."""

    def __init__(self, plan: StreamPlan, branching: Branching, read: Callable[[], State], present: State) -> None:
        self._plan, self._branching, self._read, self._present = plan, branching, read, present
        self._history: History | None = None
        self._targets: dict[int, Target] = {}
        """These two are known on rank 0 only."""

    def agree(self) -> Agreed:
        brief = msgspec.convert(self._branching.ask(self._offer, self._brief_all, for_each=True), _Brief, str_keys=True)
        saved = checkpoint.settle_peek(self._read(), brief.was_peek)
        resumption = None
        change = brief.change if brief.is_within else None
        with noting_changes(self._plan):
            if change is not None:
                raise DataChanged(f"{change} {CANNOT_SPLIT}")
            try:
                resumption = self._exact(saved, brief)
            except DataChanged as difference:
                change = str(difference).removesuffix(f" {NOT_REPEATED}")
                raise
        adapted = resumption or self._restarted(saved, brief, change or "")
        return settled(self._branching, lambda: adapted)

    # Where each rank stood.

    def _offer(self) -> dict[str, Any]:
        saved = self._read()
        compatibility.check(saved, self._present)
        self._branching.flush()
        return {"state": fingerprint_of(saved), "rank": self._plan.shard.rank, "workers": self._plan.stream.workers}

    def _span(self, saved: State) -> Span | None:
        assert saved.stream
        position = checkpoint.position_of(saved)
        return Span(self._history, saved.stream.since.serial, position.step, position.serial) if self._history else None

    def _brief_all(self, offers: Offers) -> list[Any]:
        """On rank 0: read from the record where each rank's stream stood, and make each process its `_Brief`."""
        require_same("state", [one["state"] for one in offers])
        self._history = self._branching.history_of(self._read())
        try:
            return self._briefs(offers)
        except Damaged:  # the streams are then read again, as for a state from another run
            self._history = None
            return self._briefs(offers)

    def _briefs(self, offers: Offers) -> list[Any]:
        was_peek = self._branching.was_peek(self._read(), self._history)
        saved = checkpoint.settle_peek(self._read(), was_peek)
        assert saved.stream
        position, span, ranks = checkpoint.position_of(saved), self._span(saved), range(saved.shape.world_size)
        if saved.stream.own_epochs:
            targets = places.own_targets(span, position, checkpoint.position_from(saved.stream.since), ranks)
        else:
            targets = dict.fromkeys(
                ranks, Target(position.epoch, position.passes, position.batch, position.phase == "done")
            )
        self._targets, found = targets, self._places(span, targets, max(one["workers"] for one in offers))
        change = other_shape(saved, self._present) or _other_workers(found, offers)
        numbers = [one.number + one.is_done for one in targets.values()]
        is_within = len(set(numbers)) > 1 or any(one.batches and not one.is_done for one in targets.values())
        is_within |= saved.stream.had_until is not None and saved.stream.had_until >= min(numbers)
        lowest = min(ranks, key=numbers.__getitem__)
        chosen = (found[lowest if change else one["rank"]] for one in offers)
        passes = min(numbers), max(one.number - (not one.batches and not one.is_done) for one in targets.values())
        return [msgspec.to_builtins(_Brief(was_peek, one, change, is_within, passes), str_keys=True) for one in chosen]

    def _places(self, span: Span | None, targets: dict[int, Target], workers: int) -> dict[int, Place]:
        if span is None:
            return {rank: Place(target) for rank, target in targets.items()}
        sought = {
            rank: one if one.batches or one.is_done else Target(one.epoch, one.number - 1, WHOLE, True)
            for rank, one in targets.items()
        }
        found = places.find_places(span, sought, workers, self._branching.attempt)
        return {rank: replace(place, target=targets[rank]) for rank, place in found.items()}

    # The same shape.

    def _exact(self, saved: State, brief: _Brief) -> Resumption:
        """Bring the stream to the saved place. Raises `DataChanged` if its batches are not the record's."""
        plan, place, warnings = self._plan, brief.place, list[str]()
        assert saved.stream
        stretch = self._stretch(checkpoint.position_from(saved.stream.since), saved.stream.had_until, brief)[0]
        is_under_way = bool(place.target.batches) and not place.target.is_done
        catch_up = plan.catch_up(place, stretch, saved.stream.own_epochs) if is_under_way else None
        if brief.is_within:
            self._catch_up_all(catch_up, saved)
        target = catch_up.target if catch_up else place.target
        if catch_up is not None:
            is_unchecked = place.start is None or not place.checks
            facts = {"rank": plan.shard.rank, "epoch": target.epoch, "batch": target.batches}
            warnings = catch_up.warnings + [_UNCHECKED.format(**facts)] * is_unchecked
        elif plan.stream.lasts:
            warnings = _doubts_between_passes(place)
        if saved.shape.excluded and not self._present.shape.excluded:
            warnings.append(stream_restart.DROPPED_EXCLUSIONS)

        def adopt() -> None:
            if catch_up is None:
                self._follow(place, is_same_shape=brief.change is None)
            plan.go_on(saved, stretch, replace(place, target=target), catch_up.adopt() if catch_up else None)

        position = compatibility.on_shape(_at(checkpoint.position_of(saved), target), saved.shape, self._present.shape)
        return Resumption(saved, position, plan.seed_from(saved), (), warnings, adopt)

    def _follow(self, place: Place, is_same_shape: bool) -> None:
        if place.start is None:
            self._plan.stream.start_over(None, {})
        else:
            self._plan.stream.follow(place.start, place.latest, is_same_shape)

    def _catch_up_all(self, catch_up: CatchUp | None, saved: State) -> None:
        """Read all ranks' streams up to their places.

        They do so in slices, so that no rank waits long for another, and an error on one stops them all.
        """
        progress, size = _Progress(), _FIRST_SLICE

        def offer() -> dict[str, Any]:
            if catch_up is None:
                return {"is_over": True, "differs": False, "passed": 0, "due": 0, "from_snapshot": True}
            catch_up.run(size)
            facts = {"is_over": catch_up.is_over, "differs": catch_up.differs, "passed": catch_up.passed}
            return facts | {"due": catch_up.target.batches, "from_snapshot": catch_up.snapshot is not None}

        def decide(offers: Offers) -> tuple[int | None, int]:
            """Which process's stream differs, and the size of the next slice."""
            differing = next((process for process, one in enumerate(offers) if one["differs"]), None)
            return differing, 0 if all(one["is_over"] for one in offers) else progress.next_slice(offers, size)

        with catch_up or nullcontext():
            while size:
                differing, size = self._branching.ask(offer, decide)
                if differing is not None:
                    raise DataChanged(f"{self._explain(catch_up, differing, saved)} {NOT_REPEATED}")

    def _explain(self, catch_up: CatchUp | None, process: int, saved: State) -> str:
        recording = self._plan.recording
        assert recording is not None
        own = catch_up if recording.coordinator.process == process else None

        def look_up(offers: Sequence[Any]) -> Recorded | None:
            (rank, checks), span = offers[process], self._span(saved)
            found = array("q", base64.b64decode(checks))
            return span and places.first_other_batch(span, rank, self._targets[rank], found)

        rank = self._plan.shard.rank
        found = self._branching.ask(lambda: own and (rank, base64.b64encode(own.checks).decode()), look_up)
        how = self._branching.ask(
            lambda: own and f"On rank {rank}, {own.explain(found and Recorded(*found))}.", lambda all_: all_[process]
        )
        return f"The stream does not give what it gave. {how}"

    # Another shape.

    def _stretch(self, since: Position, had_until: int | None, brief: _Brief) -> tuple[Stretch, stream_restart.Survey]:
        if had_until is None or had_until < brief.passes[0]:
            return Stretch(since, had_until), stream_restart.Survey()
        recording = self._plan.recording
        assert recording is not None
        epochs = range(self._first_epoch(brief), self._first_epoch(brief) + had_until - brief.passes[0] + 1)
        had, survey = stream_restart.share_had(
            recording, self._history, since, range(brief.passes[0], had_until + 1), epochs
        )
        return Stretch(since, had_until, had), survey

    def _first_epoch(self, brief: _Brief) -> int:
        return brief.place.target.epoch - brief.place.target.number + brief.passes[0]

    def _restarted(self, saved: State, brief: _Brief, change: str) -> Resumption:
        """Start the epoch again without the keys that it has had, or start the next one if those cannot be told."""
        plan, present, (first, last) = self._plan, self._present, brief.passes
        assert saved.stream
        assert present.stream
        last = max(last, first, saved.stream.had_until or 0)
        position = compatibility.on_shape(checkpoint.position_of(saved), saved.shape, present.shape)
        since = _at(position, Target(self._first_epoch(brief), first, 0, False))
        stretch, survey = self._stretch(since, last, brief)
        if survey.hindrance is not None:
            since = replace(since, epoch=since.epoch + last - first + 1, passes=last + 1)
            stretch = Stretch(since)
        stream = dataclasses.replace(
            present.stream,
            own_epochs=saved.stream.own_epochs,
            since=checkpoint.saved_position(since),
            had_until=stretch.had_until,
        )
        place = checkpoint.saved_position(shared_part(since, since))
        state = dataclasses.replace(present, origin=saved.origin, seed=saved.seed, place=place, stream=stream)
        what = f"{change} {stream_restart.what_follows(since.epoch, survey)}"

        def adopt() -> None:
            self._follow(replace(brief.place, latest=brief.place.latest if survey.hindrance else None), False)
            plan.go_on(state, stretch, brief.place, None)

        noted = Change(what, keeps_indices=True, within_pass=first, ends_pass=survey.hindrance is not None)
        seed = plan.seed_from(saved)
        return Resumption(state, since, seed, (), [what, *survey.doubts], adopt, change=noted, adapted_from=saved)


def _at(position: Position, target: Target) -> Position:
    position = replace(position, epoch=target.epoch, passes=target.number, offset=target.batches, batch=target.batches)
    return replace(position, phase="done" if target.is_done else "under way" if target.batches else "fresh")


def _doubts_between_passes(place: Place) -> list[str]:
    """What a dataset that goes on from where the pass before stopped would get wrong."""
    notes = place.latest.workers if place.latest else []
    doubts = [_LEFT_EARLY] * any(has_cursor(one.values) and not one.has_ended for one in notes)
    if names := sorted({name for one in notes for name in unfollowed_in(one.values)}):
        doubts.append(_UNFOLLOWED.format(" and ".join(names)))
    return doubts


def _other_workers(found: dict[int, Place], offers: Offers) -> str | None:
    for offer in offers:
        start = found[offer["rank"]].start
        if start is not None and start.opening is not None and start.opening.workers != offer["workers"]:
            return f"The state was saved with num_workers={start.opening.workers}, and this job has {offer['workers']}."
    return None


class _Progress:
    """On rank 0: says how far the ranks are, once it takes a while, and keeps the slices to a few seconds."""

    def __init__(self) -> None:
        self._began = self._sliced = self._said = time.monotonic()

    def next_slice(self, offers: Offers, size: int) -> int:
        now = time.monotonic()
        if now - self._said >= _QUIET_SECONDS:
            self._said = now
            passed, due = (sum(one[name] for one in offers) for name in ("passed", "due"))
            source = "a snapshot" if all(one["from_snapshot"] for one in offers) else "the epoch's start"
            print(
                f"ledger: reading the stream again from {source}: {passed:,} of {due:,} batches "
                f"({passed / max(1, due):.0%}) after {now - self._began:.0f} s",
                file=sys.stderr,
                flush=True,
            )
        seconds, self._sliced = now - self._sliced, now
        return max(1, int(size * min(8.0, _SLICE_SECONDS / max(seconds, 1e-6))))
