"""On rank 0: reading from the record where each rank's stream stood at a state."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from ledger.errors import Damaged
from ledger.format.states import State
from ledger.order.cursor import Cursor
from ledger.randomness import generators
from ledger.reading.scan.history import History
from ledger.resume import checkpoint
from ledger.resume.load_request import LoadRequest
from ledger.stream.dataset_state.values import has_pointer, only
from ledger.stream.resuming import places
from ledger.stream.resuming.places import WHOLE, HistorySpan, OtherBatch, Place, Target
from ledger.stream.resuming.shapes import other_shape

_LOST = (
    "The state is {where}, and this run's record of rank {rank} {ends}. So nothing shows where that stream stood. "
    "Resume into the run that saved the state, after `ledger recover` if a node's journal is left. Or prepare the "
    "dataset for that epoch, and call loader.start_at(epoch={epoch}, batch={batch}, step={step}) in place of the load."
)


Offers = Sequence[dict[str, Any]]
"""Each process's `rank`, its number of `workers`, and whether its dataset `lasts` from pass to pass."""


class Brief(msgspec.Struct):
    """What rank 0 tells one rank."""

    place: Place
    """If its pass has yet to begin, the target says so, and the rest is of the pass before."""
    change: str | None
    """How the job's shape differs from the saved one."""
    is_within: bool
    """Whether any rank is in the middle of an epoch, or in a later one than another."""
    passes: tuple[int, int]
    """The lowest and the highest that any rank has yet to finish."""
    lost: str | None = None
    """Why this rank's place can be neither found nor checked, if so."""
    is_any_lost: bool = False
    has_keys: bool = False
    """Whether the record names the samples, without which `resume="adapt"` is no remedy."""
    rereads: bool = False
    """Whether any rank has to read a pass again."""
    reread: Place | None = None
    """Between passes: the end of this rank's last one, if the record has lost what that left in the dataset."""


class Briefing:
    """It keeps what it has found, to name the first batch that differs if a stream does not get there again."""

    def __init__(self, load: LoadRequest) -> None:
        self.history: History | None = None
        self._load, self._saved = load, load.saved
        self._targets: dict[int, Target] = {}

    def brief_all(self, offers: Offers) -> list[Any]:
        """A `Brief` for each process, as plain data."""
        self.history = self._load.history()
        try:
            return self._briefs(offers)
        except Damaged:  # the streams are then read again, as for a state from another run
            self.history = None
            return self._briefs(offers)

    def first_other_batch(self, rank: int, checks: Sequence[int]) -> OtherBatch | None:
        span = self._span()
        return span and places.first_other_batch(span, rank, self._targets[rank], checks)

    def _span(self) -> HistorySpan | None:
        saved, cursor = self._saved, self._load.cursor
        assert saved.stream
        return (
            HistorySpan(self.history, saved.stream.since.serial, cursor.step, cursor.serial) if self.history else None
        )

    def _briefs(self, offers: Offers) -> list[Any]:
        saved = self._saved
        assert saved.stream
        cursor, span, ranks = self._load.cursor, self._span(), range(saved.shape.world_size)
        last, workers = places.last_rows(span, cursor, ranks), max(offer["workers"] for offer in offers)
        if saved.stream.own_epochs:
            targets = places.own_targets(last, cursor, checkpoint.cursor_from(saved.stream.since), ranks)
        else:
            targets = _shared_targets(cursor, last, ranks)
        self._targets, found = targets, self._places(span, targets, workers)
        is_between = cursor.phase == "fresh" and not saved.stream.own_epochs
        for rank, noted in (places.saved_at(span, ranks, is_between) if span else {}).items():
            found[rank].saved = noted
        lasts = any(offer["lasts"] for offer in offers)
        rereads = self._lost_ends(span, cursor, last, found, workers) if lasts and not saved.stream.own_epochs else {}
        lost = self._make_up_for_starts(saved, span, last, found, workers)
        change = other_shape(saved, self._load.present) or _other_workers(found, offers)
        numbers = [target.number + target.is_done for target in targets.values()]
        is_within = len(set(numbers)) > 1 or any(target.batches and not target.is_done for target in targets.values())
        is_within |= saved.stream.had_until is not None and saved.stream.had_until >= min(numbers)
        lowest = min(ranks, key=numbers.__getitem__)
        chosen = (found[lowest if change else offer["rank"]] for offer in offers)
        passes = (
            min(numbers),
            max(target.number - (not target.batches and not target.is_done) for target in targets.values()),
        )
        common = Brief(found[lowest], change, is_within, passes, is_any_lost=bool(lost), rereads=bool(rereads))
        common.has_keys = self.history is not None and self.history.has_keys
        briefs = (
            replace(common, place=place, lost=lost.get(offer["rank"]), reread=rereads.get(offer["rank"]))
            for place, offer in zip(chosen, offers, strict=True)
        )
        return [msgspec.to_builtins(brief, str_keys=True) for brief in briefs]

    def _lost_ends(
        self, span: HistorySpan | None, cursor: Cursor, last: dict[int, Any], found: dict[int, Place], workers: int
    ) -> dict[int, Place]:
        """For the ranks whose record lacks what their last pass has left in the dataset: how to read it again."""
        ends, are_cut = dict[int, Target](), set[int]()
        for rank, row in last.items():
            place, end = found[rank], places.counted_on(row, cursor)
            is_over = place.target.is_done or not place.target.batches
            is_last_pass = row["pass"] == place.target.number - (not place.target.is_done)
            if not (is_over and is_last_pass and place.start):
                continue
            if end.batches > row["batch"] + 1:
                ends |= {} if row["ends_pass"] else {rank: end}
            elif _has_unnoted_place(place):
                ends[rank] = replace(end, is_done=False)
                are_cut.add(rank)
        rereads = self._places(span, ends, workers) if ends else {}
        for rank, place in rereads.items():
            place.saved, place.was_stopped = found[rank].saved, last[rank]["ends_pass"]
            # A rank that is alone and has no workers notes its place at any save after a `break`. So its pass ran out.
            place.was_left = rank in are_cut and (bool(workers) or len(found) > 1)
        return rereads

    def _make_up_for_starts(
        self, saved: State, span: HistorySpan | None, last: dict[int, Any], found: dict[int, Place], workers: int
    ) -> dict[int, str]:
        """Where the record lacks a pass's start, the state's own check has to prove the place. Returns the refusal for
        each place that nothing can prove."""
        assert saved.stream
        cursor, refusals = checkpoint.cursor_of(saved), {}
        for rank, place in found.items():
            target = place.target
            place.last_check, place.dataset_epoch = cursor.fingerprint, saved.stream.dataset_epoch
            if place.start is not None or cursor.serial == saved.stream.since.serial:
                continue
            if rank in last and span is not None:
                earlier = Target(last[rank]["epoch"], last[rank]["pass"], WHOLE, True)
                before = self._places(span, {rank: earlier}, workers)[rank]
                place.before = (before.start, before.latest) if before.start else None
            is_under_way = target.batches and not target.is_done
            if (not place.last_check) if is_under_way else _carries(saved, place):
                where = f"at batch {cursor.batch} of epoch {cursor.epoch}, step {cursor.step}"
                ends = f"ends at step {last[rank]['step']}" if rank in last else "has nothing of that history"
                facts = {"epoch": cursor.epoch, "batch": cursor.batch, "step": cursor.step}
                refusals[rank] = _LOST.format(where=where, rank=rank, ends=ends, **facts)
        return refusals

    def _places(self, span: HistorySpan | None, targets: dict[int, Target], workers: int) -> dict[int, Place]:
        if span is None:
            return {rank: Place(target) for rank, target in targets.items()}
        sought = {
            rank: target if target.batches or target.is_done else Target(target.epoch, target.number - 1, WHOLE, True)
            for rank, target in targets.items()
        }
        found = places.find_places(span, sought, workers, self._load.attempt)
        return {rank: replace(place, target=targets[rank]) for rank, place in found.items()}


def _shared_targets(cursor: Cursor, last: dict[int, Any], ranks: range) -> dict[int, Target]:
    """Where the ranks stand if all make the same passes. One may have saved as it ran dry, before the others did."""
    ends = [places.counted_on(row, cursor) for row in last.values() if row["serial"] + 1 == cursor.serial]
    is_ahead = cursor.phase == "fresh" and len({end.is_done for end in ends}) > 1
    if is_ahead and all(end.number == cursor.passes - 1 for end in ends):
        end = ends[0]
        cursor = replace(cursor, phase="under way", epoch=end.epoch, passes=end.number, batch=end.batches)
    return {rank: _shared_target(cursor, last.get(rank)) for rank in ranks}


def _shared_target(cursor: Cursor, last: dict[str, Any] | None) -> Target:
    """A rank may have run dry sooner than the one that saved the state, or later."""
    is_done, batches = cursor.phase == "done", cursor.batch
    if batches and last is not None and last["pass"] == cursor.passes:
        if last["ends_pass"]:
            is_done, batches = True, last["batch"] + 1
        elif last["batch"] + 1 == batches:
            is_done = False
    return Target(cursor.epoch, cursor.passes, batches, is_done)


def _carries(saved: State, place: Place) -> bool:
    """Whether the stream is known to hand something on from pass to pass."""
    assert saved.stream
    noted = [note.values for bookmark in place.before or () if bookmark for note in bookmark.workers]
    is_lasting = (
        place.before is not None and place.before[0].opening is not None and not place.before[0].opening.workers
    )
    return saved.stream.carries or (is_lasting and any(only(values, "state ", "order ") for values in noted))


def _has_unnoted_place(place: Place) -> bool:
    """Whether a pass that is over has left the dataset at a place which neither its notes nor the state's have.

    Workers cannot be asked for a note as a pass is cut short. Without any, the rank notes its place if it saves too.
    """
    assert place.opening is not None
    has_workers = bool(place.opening.workers)
    if not has_workers and place.saved is not None:
        return False
    if place.latest is None:
        return has_workers
    cut = [note for note in place.latest.workers if not note.has_ended]
    has_drawn = has_workers and any(only(note.values, "generator ", *generators.NAMES) for note in cut)
    return has_drawn or any(note.keeps_place or has_pointer(note.values) for note in cut)


def _other_workers(found: dict[int, Place], offers: Offers) -> str | None:
    for offer in offers:
        opening = found[offer["rank"]].opening
        if opening is not None and opening.workers != offer["workers"]:
            return f"The state was saved with num_workers={opening.workers}, and this job has {offer['workers']}."
    return None
