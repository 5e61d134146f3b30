"""One load of a state, for a stream.

Rank 0 reads from the record where each rank's stream stood. Each rank brings its stream there, and checks it on the
way. Otherwise the streams start anew, without the keys that the epoch has had, if they cannot repeat their order or
`resume="adapt"` allows it.
"""

import dataclasses
from contextlib import closing
from typing import Any

import msgspec
from msgspec.structs import replace

from ledger.errors import DataChanged, LedgerError
from ledger.format.attempts import Change
from ledger.format.states import SavedStream
from ledger.order.cursor import Cursor
from ledger.resume import checkpoint, compatibility
from ledger.resume.load_request import LoadRequest, refusing_changes
from ledger.resume.resumer import Resumption
from ledger.stream.plan import StreamPlan
from ledger.stream.resuming import keys_so_far
from ledger.stream.resuming.briefs import Brief, Briefing
from ledger.stream.resuming.catching_up import NOT_REPEATED
from ledger.stream.resuming.in_slices import OrderVaries, catch_up_all
from ledger.stream.resuming.places import Place, Target
from ledger.stream.resuming.shapes import CANNOT_SPLIT, shared_part
from ledger.stream.setup import ShapePeriod, StreamSetup

_OTHER_CONTENT = (
    "The stream gives the samples that it gave, with other content. It draws from a generator that the ledger cannot "
    "restore, such as one that is made without a seed, or a transform has changed. No sample is lost or repeated."
)
_VARIES = "The stream gives another order each time that it is read, so it goes on by its keys."
_DROPPED_EXCLUSIONS = (
    "The state was saved with exclude=, and this loader excludes nothing. Unless that is meant, pass the earlier keys "
    "to exclude= too."
)


class StreamStateLoad:
    """One process's part in it."""

    _brief: Brief

    def __init__(self, load: LoadRequest, setup: StreamSetup, plan: StreamPlan) -> None:
        self._load, self._saved = load, load.saved
        self._setup, self._plan, self._stream = setup, plan, setup.stream
        self._briefing = Briefing(load)

    @property
    def _saved_stream(self) -> SavedStream:
        """Only after `_offer`, which refuses any other kind of state."""
        assert self._saved.stream
        return self._saved.stream

    def exact(self) -> Resumption:
        told = self._load.ask(self._offer, self._briefing.brief_all, for_each=True)
        self._brief = brief = msgspec.convert(told, Brief, str_keys=True)
        with refusing_changes(self._setup):
            if brief.change is not None and brief.is_within:
                raise DataChanged(f"{brief.change} {CANNOT_SPLIT}")
            try:
                return self._at_saved_place()
            except DataChanged as change:
                if self._setup.adapts:
                    raise
                if isinstance(change, OrderVaries):
                    period, survey = self._new_period()
                    if not (survey.hindrance or survey.gap or survey.has_packs):
                        return self._restarted(_VARIES, period, survey)._replace(adapted_from=self._saved)
                raise change if brief.has_keys else LedgerError(str(change)) from None

    def adapted(self, change: DataChanged) -> Resumption:
        what, (period, survey) = str(change).removesuffix(f" {NOT_REPEATED}"), self._new_period()
        what, since = what.removesuffix(f" {CANNOT_SPLIT}"), period.since
        assert period.had_until is not None
        if refusal := keys_so_far.refusal(survey, since.epoch + period.had_until - since.passes + 1, since.step):
            raise LedgerError(f"{what} {refusal}")
        return self._restarted(what, period, survey)

    def _offer(self) -> dict[str, Any]:
        compatibility.check(self._saved, self._load.present)
        self._stream.require_unused()
        self._stream.send_again(self._saved_stream.sent or None)
        self._load.flush()
        return {"rank": self._setup.shard.rank, "workers": self._stream.workers, "lasts": self._stream.lasts}

    # The same shape.

    def _at_saved_place(self) -> Resumption:
        """Raises `DataChanged` if a stream's batches are not the record's."""
        plan, brief, saved, present = self._plan, self._brief, self._saved, self._load.present
        place = self._unless_lost(brief.place, brief.lost) if brief.is_any_lost else brief.place
        period, _ = self._period(checkpoint.cursor_from(self._saved_stream.since), self._saved_stream.had_until)
        is_same_shape, is_under_way = brief.change is None, bool(place.target.batches) and not place.target.is_done
        catch_up = plan.catch_up(place, period, self._saved_stream.own_epochs) if is_under_way else None
        reread = plan.catch_up(brief.reread, period, False) if brief.reread and is_same_shape else None
        if brief.is_within or brief.rereads:
            try:
                catch_up_all(self._load, self._briefing, self._setup.shard.rank, catch_up or reread)
            except OrderVaries:
                if brief.is_within:
                    raise
                reread = None  # no epoch of this stream has an order to keep to
        target = catch_up.target if catch_up else place.target
        warnings = [_OTHER_CONTENT] if catch_up is not None and catch_up.has_other_content else []
        if saved.shape.excluded and not present.shape.excluded:
            warnings.append(_DROPPED_EXCLUSIONS)

        def adopt() -> None:
            if reread is not None:
                reread.leave()
            elif catch_up is None:
                self._follow(place, is_same_shape)
            plan.go_on(saved, period, replace(place, target=target), catch_up.adopt() if catch_up else None)
            self._take_over_settings(place, is_same_shape)

        cursor = compatibility.on_shape(_at(self._load.cursor, target), saved.shape, present.shape)
        return Resumption(saved, cursor, self._setup.seed_from(saved), warnings, adopt)

    def _unless_lost(self, place: Place, refusal: str | None) -> Place:
        """A rank that has no data has no record either, and needs none."""

        def offer() -> str | None:
            if not refusal or self._load.present.shape.world_size == 1 or not self._stream.can_be_looked_at:
                return refusal
            with closing(self._stream.look()) as batches:
                return refusal if next(batches, None) else None

        if first := self._load.ask(offer, lambda refusals: next(filter(None, refusals), None)):
            raise (DataChanged if self._setup.adapts and place.target.batches else LedgerError)(first)
        return replace(place, target=replace(place.target, is_done=bool(place.target.batches))) if refusal else place

    def _take_over_settings(self, place: Place, is_same_shape: bool) -> None:
        if place.opening is not None:
            is_within = bool(place.target.batches) or place.target.is_done
            self._stream.take_over_settings(place.opening, place.saved, is_within, is_same_shape)

    def _follow(self, place: Place, is_same_shape: bool) -> None:
        if place.start is None and place.before is not None:
            self._stream.follow(*place.before, is_same_shape)
        elif place.start is None:
            self._stream.start_over(None, {})
        else:
            self._stream.follow(place.start, place.latest, is_same_shape, place.saved)

    # Starting the epoch again, without the keys that it has had.

    @property
    def _first_epoch(self) -> int:
        """That of the lowest pass which any rank has yet to finish."""
        target = self._brief.place.target
        return target.epoch - target.number + self._brief.passes[0]

    def _period(self, since: Cursor, had_until: int | None) -> tuple[ShapePeriod, keys_so_far.KeysFound]:
        if had_until is None or had_until < (first := self._brief.passes[0]):
            return ShapePeriod(since, had_until), keys_so_far.KeysFound()
        passes = range(first, had_until + 1)
        epochs = range(self._first_epoch, self._first_epoch + len(passes))
        keys, survey = keys_so_far.share_had(self._load, self._briefing.history, since, passes, epochs)
        return ShapePeriod(since, had_until, keys), survey

    def _new_period(self) -> tuple[ShapePeriod, keys_so_far.KeysFound]:
        load, (first, last) = self._load, self._brief.passes
        cursor = compatibility.on_shape(load.cursor, self._saved.shape, load.present.shape)
        since = _at(cursor, Target(self._first_epoch, first, 0, False))
        return self._period(since, max(last, first, self._saved_stream.had_until or 0))

    def _restarted(self, change: str, period: ShapePeriod, survey: keys_so_far.KeysFound) -> Resumption:
        present, place, since = self._load.present.stream, self._brief.place, period.since
        assert present
        own_epochs, saved_since = self._saved_stream.own_epochs, checkpoint.saved_cursor(since)
        stream = dataclasses.replace(present, own_epochs=own_epochs, since=saved_since, had_until=period.had_until)
        state = self._load.adapted_state(shared_part(since, since), stream=stream)

        def adopt() -> None:
            self._follow(replace(place, latest=None), False)
            self._plan.go_on(state, period, place, None)
            self._take_over_settings(place, is_same_shape=False)

        what = f"{change} {keys_so_far.what_follows(since.epoch, survey)}"
        noted = Change(what, keeps_indices=True, within_pass=since.passes, ends_pass=False)
        return Resumption(state, since, self._setup.seed_from(state), [what], adopt, change=noted)


def _at(cursor: Cursor, target: Target) -> Cursor:
    cursor = replace(cursor, epoch=target.epoch, passes=target.number, position=target.batches, batch=target.batches)
    cursor = cursor if target.batches else replace(cursor, fingerprint=0)
    return replace(cursor, phase="done" if target.is_done else "under way" if target.batches else "fresh")
