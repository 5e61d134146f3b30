"""A watched loader's place in the run: its name, its journals, and what each of those goes on from."""

import itertools
import time
import weakref
from dataclasses import replace
from typing import Any

from ledger.format.loose import JournalFacts
from ledger.format.watched import Checkpoint, Counts, Save, is_trained
from ledger.losses.taker import LossTaker
from ledger.recording.backlog import Backlog
from ledger.samples.key_of import DEFAULT_FIELD
from ledger.samples.keys import Keys
from ledger.samples.prints import PRINTED_PASSES
from ledger.watching import describing
from ledger.watching.describing import Data
from ledger.watching.folder import Folder
from ledger.watching.loaders import Built, moments
from ledger.watching.process import this
from ledger.watching.rows import Mark, Row, Rows
from ledger.watching.tap import Note
from ledger.watching.timeline import Timeline
from ledger.watching.weights import Model

_MOST_PASSED_OVER = 32
_MOST_PRINTED = 16
"""The passes with prints, for a loader that gets a new dataset again and again."""


class WatchedLoader:
    """A journal is opened by its first row. Its facts are settled once the job's first step has shown what it is."""

    def __init__(self, folder: Folder, name: str, data: Data, keys: Keys | None, built: Built) -> None:
        self.data, self.built, self.keys = data, built, keys
        self.facts = JournalFacts(name, data.facts, Counts(), sampling=data.sampling)
        self.length = data.facts.length
        """None if its samples have no indices."""
        self.column: int | None = None
        """Where the index stands, if the sampler gives more than that."""
        self.timeline = Timeline(Rows(folder.shard, self._write), built.thread)
        self.is_trained = self.is_retired = False
        self.is_later_model = False
        """Whether it trains another model than the loader did that it follows."""
        self.first_moment, self.last_moment = 0, next(moments)
        """Those of its first batch, and of its latest batch or build."""
        self.opened_at = time.monotonic()
        self.idle_works = 0
        """The backward passes since its latest batch that were not for it."""
        self.model: Model | None = None
        self.losses: LossTaker[Row] = LossTaker()
        self.first_losses: list[Any] | None = []
        """Those of its first step, until the second begins."""
        self._optimizers = weakref.WeakSet[Any]()
        self._stepped_on = built
        self._passes_to_print, self._printed = PRINTED_PASSES, 0
        self.journal: int | None = None
        self.folder, self._is_kind_known = folder, False
        self._backlog: Backlog | None = None

    def take_over(self, data: Data, keys: Keys | None, built: Built) -> None:
        """The job has built it again."""
        if not self.data.is_dataset(built.loader().dataset) and self._printed < _MOST_PRINTED:  # type: ignore[union-attr]
            self._passes_to_print = PRINTED_PASSES
        self.data, self.keys, self.built = replace(data, facts=self.data.facts), keys, built
        self.last_moment = next(moments)

    def passes_to_print(self) -> int:
        """For a new iterator, which makes several passes if its workers persist."""
        left = self._passes_to_print
        self._passes_to_print, self._printed = max(0, left - 1), self._printed + bool(left)
        return left

    def note_kind(self, note: Note) -> None:
        """The first batch shows what the sampler gives, and whether the samples have keys."""
        if self._is_kind_known:
            return
        self._is_kind_known, field = True, this.settings and this.settings.key_of
        if self.length is not None and not isinstance(note.asked, bytes):
            self.column = describing.index_column(note.asked, self.length) if note.asked else None
            self.length = None if self.column is None else self.length
        elif self.length is not None and not describing.are_indices(note.asked, self.length):
            self.length = None
        if self.length is None:
            field = field if note.facts.keys and field else DEFAULT_FIELD if note.asked is None else None
        self.facts = replace(
            self.facts,
            facts=replace(self.facts.facts, length=self.length),
            key_field=field if note.facts.keys or self.length is None else None,
            has_keys=note.facts.keys is not None,
            keys_file=self.folder.keep_column("key", self.keys.values) if self.keys and self.length else None,
        )

    def _write(self, frames: bytes) -> None:
        (self._backlog or self._open()).write(frames)

    def _open(self) -> Backlog:
        pass_, rows = self.timeline.pass_, self.timeline.rows
        number, epoch = (pass_.number, pass_.sampler_epoch) if pass_ else (0, None)
        loaded = self.facts.loaded if self.facts.follows else tuple(this.loaded)
        first = (
            self.facts.first
            if self.facts.is_rollback and any(self.facts.first)
            else Counts(number, rows.step, rows.serial, number)
        )
        self.facts = replace(self.facts, first=first, sampler_epoch=epoch, loaded=loaded)
        self.journal, self._backlog = self.folder.open_journal(self.facts)
        return self._backlog

    def describe(self, **changes: Any) -> None:
        self.facts = replace(self.facts, **changes)
        if self.journal is not None:
            self.folder.describe_journal(self.journal, self.facts)

    def close_journal(self) -> None:
        self.timeline.rows.close()
        if self.journal is not None:
            self.describe(is_settled=True)
            self.folder.close_journal(self.journal)
        self.journal = self._backlog = None

    def retire(self) -> None:
        self.timeline.end()
        self.close_journal()
        self.is_retired, self.keys = True, None

    def following(self) -> tuple[int, Counts] | None:
        """For a loader that takes this one's place, which ends with that."""
        self.timeline.end()
        journal, rows, passes = self.journal, self.timeline.rows, self.timeline.passes
        self.retire()
        return None if journal is None else (journal, Counts(passes, rows.step, rows.serial, passes))

    def has_stepped(self, optimizer: Any) -> bool:
        return optimizer in self._optimizers

    def has_new_model(self, optimizer: Any) -> bool:
        """For each step. Whether it is the first on a loader that was built again, and for other weights."""
        is_first, self._stepped_on = self._stepped_on is not self.built, self.built
        if optimizer in self._optimizers:
            return False
        self._optimizers.add(optimizer)
        return is_first and self.is_trained and self.model is not None and not self.model.is_part_of(Model(optimizer))

    def begin_training(self, row: Row) -> bool:
        """Its first work is for that batch. The passes before were looks at the data, and a job that has
        loaded a checkpoint may have passed over many batches to come to its place. Returns whether it has."""
        timeline, rows, self.first_moment = self.timeline, self.timeline.rows, row.pass_.first_moment
        own = [other for other in rows.recent if other.pass_.number == row.pass_.number]
        first = max((at + 1 for at, other in enumerate(own[: own.index(row)]) if not other.turn.is_trained), default=0)
        is_skipping = first > _MOST_PASSED_OVER or bool(this.loaded and timeline.clock.was_found)
        kept = own[first:] if is_skipping else own
        if self.facts.is_settled:  # as a loader that is not trained on, which it stays up to here
            rows.take_back(rows.mark_before(kept[0]))
            self.close_journal()
            self.facts = replace(self.facts, is_settled=False, follows=None, is_rollback=False)
        elif len(kept) == rows.serial:
            return first > 0
        else:
            rows.take_back(Mark(0, 0, None))
        self._begin_with(kept)
        return first > 0

    def drop_skipped(self) -> None:
        """At a relaunch's first step. No graph has shown them to be passed over, and no backward pass was for them."""
        rows = self.timeline.rows
        kept = list(itertools.dropwhile(lambda row: not row.turn.is_trained, rows.recent))
        if (
            0 < self.timeline.clock.works <= sum(not row.is_followed for row in kept)
            and len(kept) < len(rows.recent)
            and len({row.pass_ for row in rows.recent}) == 1
        ):
            rows.take_back(Mark(0, 0, None))
            self._begin_with(kept)

    def _begin_with(self, kept: list[Row]) -> None:
        timeline, rows = self.timeline, self.timeline.rows
        rows.recent.clear()
        rows.step = rows.serial = 0
        timeline.passes = 1
        for other in kept:
            other.pass_.number, other.pass_.before = 0, None
            rows.add(other)
        if timeline.pass_ is not None:
            timeline.pass_.number = 0
        self.describe(sampler_epoch=kept[0].pass_.sampler_epoch)

    def roll_back(
        self, last: Row | None, loaded: tuple[Checkpoint, ...], weights: str | None, is_new_model: bool
    ) -> None:
        """The job has loaded those checkpoints after that batch. What has come since goes into a new journal."""
        rows, journal = self.timeline.rows, self.journal
        if journal is None:
            self.facts = replace(self.facts, loaded=loaded, weights=weights, needs_same_weights=is_new_model)
            return
        since = last.counts_after.serial if self.is_trained and last is not None and last.written else rows.serial
        moved = [row for row in rows.recent if row.written is not None and row.written.serial >= since]
        if moved:
            rows.take_back(rows.mark_before(moved[0]))
        self.close_journal()
        rows.recent.clear()
        first = Counts(moved[0].pass_.number, rows.step, rows.serial, moved[0].pass_.number) if moved else Counts()
        self.facts = replace(
            self.facts,
            first=first,
            loaded=loaded,
            weights=weights,
            follows=(journal, first),
            is_rollback=True,
            needs_same_weights=is_new_model,
        )
        for row in moved:
            rows.add(row)

    def note_save(
        self, last: Row | None, checkpoint: Checkpoint, weights: str | None, loaded: tuple[Checkpoint, ...] = ()
    ) -> None:
        """It was saved after that batch, or before the journal's first. `loaded` is as in a `Save`."""
        if self.journal is None:
            return
        if last is None or last.written is None:
            counts, save = self.facts.first, Save(checkpoint, weights, False, self.facts.sampler_epoch)
        else:
            counts = self.timeline.rows.counts_behind(last)
            save = Save(checkpoint, weights, last.batch.last, last.pass_.sampler_epoch)
        self.timeline.rows.note_save(counts, replace(save, loaded=loaded))

    @property
    def is_named_as_trained(self) -> bool:
        return is_trained(self.facts.loader)
