"""A loader's stream, from pass to pass: its workers, their seed, and what one pass hands on to the next."""

import copy
import secrets
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace as replace_fields
from torch.utils.data import DataLoader, default_collate

from ledger.errors import LedgerError, warn
from ledger.format.attempts import Attempt
from ledger.format.bookmarks import Bookmark, Cut, Opening, Saved, Values
from ledger.loading.dataset_epoch import DatasetEpoch
from ledger.loading.iterables import USED_UP, Batches, Generated, StatefulBatches
from ledger.loading.worker import WORKER_SETTINGS, WorkerStart, as_it_is
from ledger.order.batches import BatchInfo
from ledger.order.dealing import OwnPart
from ledger.randomness import devices, generators
from ledger.samples.key_of import KeyFinder
from ledger.stream.dataset_state.attributes import Attributes
from ledger.stream.dataset_state.settings import JobsSettings
from ledger.stream.dataset_state.values import (
    AS_AT_FIRST,
    SET,
    as_text,
    counts_of_passes,
    from_text,
    only,
    only_globals,
    without,
    without_globals,
)
from ledger.stream.dataset_state.variables import Memory, Variables
from ledger.stream.iterating.aside import Aside, Later
from ledger.stream.iterating.jobs_generators import JobsGenerators
from ledger.stream.iterating.key_hashes import HadKeys
from ledger.stream.iterating.leaving_out import Exclusions, is_wanted
from ledger.stream.iterating.own_generators import OwnGenerators
from ledger.stream.iterating.reader import Dispatcher, StreamReader
from ledger.stream.iterating.worker import Collation, Instructions, Piece, StreamBatches, roots_of

_LOST_AHEAD = (
    "A pass was left early, after the ledger had read a batch ahead to tell where a step or an epoch ends. If the "
    "dataset goes on where that pass stopped, that batch is lost. Leave a pass only at a step's end, or keep one "
    "iterator, such as that of loader.forever(), and take each stretch of training from it."
)
_ENDED_BY_LOAD = "A load that failed has ended this pass over the stream. Load a state that fits."


class Stream:
    """Starts passes over the dataset. A fresh one takes from the generators just what the plain loader would."""

    def __init__(
        self, plain: DataLoader[Any], settings: dict[str, Any], key_finder: KeyFinder, hashes_all: bool, is_bare: bool
    ) -> None:
        """`is_bare` says that the job loops over the dataset itself, and that `plain` only stands for that."""
        self.dataset: Any = plain.dataset
        self._whole = plain.dataset
        self.batch_size, self.drop_last = plain.batch_size, plain.drop_last
        self.settings = settings
        """The loader's, as they are now."""
        self.excluded: frozenset[str] = frozenset()
        self.keeps_draws_apart = True
        self.passes_to_print = 0
        self.dispatcher: Dispatcher | None = None
        self.source_finder: KeyFinder | None = None
        self.instead_of_batch: Callable[[Any, int], list[Any]] | None = None
        self.key_finder, self._hashes_all, self._is_bare = key_finder, hashes_all, is_bare
        self.epoch = DatasetEpoch.of(self.dataset)
        self._memory = Memory.of(self._roots())
        self._memory.has_read = isinstance(self.dataset, StatefulBatches)  # only its state leads back to its start
        self._generators, self._has_warned = JobsGenerators(), False
        self._seeder: str | None = None
        """For the pass whose iterator was made last."""
        self._workers_seeder: str | None = None
        """That which persistent workers were started with."""
        self._inner: tuple[list[Any], DataLoader[Any]] | None = None
        self._reader: StreamReader | None = None
        self.waiting: StreamReader | None = None
        """One that a load has brought to its place, until the loop asks for a batch."""
        self._for_workers: list[Values] = []
        """What a loaded state brings for the next pass."""
        self._jobs_settings = JobsSettings()
        self._aside: Aside | None = None
        self._later: Later = {}

    def read_part(self, own_part: OwnPart | None) -> None:
        """Before the first pass: read the part that a framework makes for this rank, or else the whole."""
        dataset = own_part(self._whole, partial(is_wanted, self.key_finder)) if own_part else self._whole
        if dataset is not self.dataset:
            self.close()
            self.dataset, self.epoch = dataset, DatasetEpoch.of(dataset)
            self._memory = Memory.of(self._roots())

    def _roots(self) -> dict[str, Any]:
        return roots_of(self.dataset, self.settings["collate_fn"]) | {"generator": self.settings["generator"]}

    def variables(self) -> Variables:
        return Variables(self._roots(), self._memory)

    @property
    def workers(self) -> int:
        return int(self.settings["num_workers"])

    @property
    def _is_persistent(self) -> bool:
        return bool(self.workers and self.settings["persistent_workers"])

    def set_epoch(self, epoch: int) -> None:
        source = self.dataset.source if isinstance(self.dataset, Batches) else self.dataset
        if callable(set_epoch := getattr(source, "set_epoch", None)):
            set_epoch(epoch)

    @property
    def can_start_again(self) -> bool:
        return not isinstance(self.dataset, Batches) or self.dataset.can_start_again

    @property
    def can_be_looked_at(self) -> bool:
        return not isinstance(self.dataset, Batches) or self.dataset.can_be_looked_at

    @property
    def is_ahead(self) -> bool:
        """Whether a batch has been read that the loop has not asked for."""
        return (reader := self.waiting or self._reader) is not None and reader.is_ahead

    def sent_before(self, batches: int) -> str | None:
        """For a state: what a generator has been sent by then, if anything, and if that is plain data."""
        values = self.dataset.sent.values if isinstance(self.dataset, Generated) else {}
        with suppress(TypeError):
            return as_text(sent) if (sent := {at: value for at, value in values.items() if at < batches}) else None
        return None

    def send_again(self, sent: str | None) -> None:
        if isinstance(self.dataset, Generated):
            self.dataset.sent.values = from_text(sent) if sent else {}

    def require_unused(self) -> None:
        if isinstance(self.dataset, Batches) and self.dataset.is_used:
            raise LedgerError(USED_UP)

    @property
    def carries(self) -> bool:
        """Whether a pass, or the job between two, has changed anything that the next one finds."""
        if self._jobs_settings.stepped and self.epoch is None:
            return True
        if not self.lasts:
            return False
        values = self._reader.workers_values() if self._reader else self._for_workers
        return bool(self._memory.own) or any(
            only(of_worker, "state ", "order ", "whole ", "generator ") for of_worker in values
        )

    def put_in(self, opening: Opening, with_states: bool = True) -> Callable[[], None]:
        """Make the dataset what it was as that pass began. Returns what gives the job its own settings back."""
        if self.epoch is not None:
            self.epoch.put_in(opening.dataset_epoch)
        variables = self.variables()
        give_back = variables.lend(opening.values)
        variables.write(opening.values)
        # That has put each number which the opening lacks back to what it was when this loader was made. For a dataset
        # that was used before, it is a later epoch.
        if self.epoch is not None and (self.epoch.now() or 0) != (opening.dataset_epoch or 0):
            self.epoch.put_in(opening.dataset_epoch)
            variables.update(opening.values)
        if with_states:
            variables.load_states(opening.values)
            if isinstance(self.dataset, StatefulBatches) and self._memory.forget_load is None:
                self._memory.forget_load = lambda: None  # it stands at that state, which may be the end of a pass
        return give_back

    def forget_load(self) -> None:
        self._memory.forget_load = None

    def share_baseline(self, earlier: "Stream") -> None:
        """A dataset that `earlier` has read is no longer as it was at first, and only that one knows how it was."""
        if earlier.dataset is self.dataset:
            self._memory = earlier._memory  # noqa: SLF001

    def keep(self) -> Callable[[], None]:
        """Returns what makes this process's dataset again what it is now, as often as it is called."""
        restore_variables, attributes = self.variables().keep(), Attributes(self.dataset)
        saved = attributes.save()

        def restore() -> None:
            attributes.undo(saved)
            restore_variables()

        return restore

    def left_as_found(self) -> ExitStack:
        """Afterwards, undo what reading has done to this process's dataset."""
        if self._reader is not None:
            self._reader.look()
        undo = ExitStack()
        undo.callback(self._look_away, self._reader)
        undo.callback(setattr, self._memory, "forget_load", self._memory.forget_load)
        undo.callback(self.keep())
        return undo

    @staticmethod
    def _look_away(reader: StreamReader | None) -> None:
        if reader is not None and reader.is_open:
            reader.come_back()

    def read_as(self, attempt: Attempt, opening: Opening, excluded: list[str]) -> None:
        """For a replay: with the recorded settings and numbers, whatever the loader and its dataset were made with."""
        self._memory.take_numbers(opening.built_with)
        self.batch_size, self.drop_last, self._hashes_all = attempt.batch_size, attempt.drop_last, attempt.digest
        self.excluded = frozenset(excluded)
        self.settings = self.settings | {"num_workers": opening.workers, "persistent_workers": False}

    @property
    def lasts(self) -> bool:
        """Whether one copy of the dataset makes pass after pass."""
        return self._is_persistent or not self.workers

    # A fresh pass.

    def note_iter(self) -> None:
        """The job makes an iterator for a fresh pass. Torch draws the workers' seed here, even if there are none."""
        self.settle_generators()
        self._generators.note_iter()
        generator = self.settings["generator"] or devices.global_generator()
        if self._is_persistent and self._workers_seeder is not None:
            self._seeder = self._workers_seeder
            return
        self._seeder = as_text(generator.get_state())
        if not self._is_bare:
            torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)

    def settle_generators(self) -> None:
        """Leave the global generators as the unbroken job would have them here."""
        if self._reader is not None:
            self._reader.hand_back()
        self._generators.restore_all()

    def begin(
        self, since: int, had: HadKeys | None, had_before: Cut | None, exclusions: Exclusions = ()
    ) -> StreamReader:
        if self._seeder is None:
            self.note_iter()
        before = self._reader or (self._aside and self._aside.reader)
        if before is not None and before.has_lost_batches and not before.is_open and not self._has_warned:
            self._has_warned = True
            warn(_LOST_AHEAD)
        seeder, self._seeder = self._seeder or "", None
        values, self._for_workers = self._for_workers, []
        if self._is_persistent and before is not None and not values and (had is not None or self._inner is None):
            values = before.workers_values()  # they are started anew, and go on as the earlier ones would
        self.settle_settings(is_saved_epoch=had is not None)
        epoch, variables = self.epoch.now() if self.epoch else None, self.variables()
        self._take_later(variables)
        now = variables.read() | (variables.states() if self._memory.has_read and not self.workers else {})
        if self._workers_seeder is None:  # on another shape, they start with the job's present settings
            values = [of_worker | only(now, SET) for of_worker in values]
        numbers, stepped = self._memory.numbers, self._jobs_settings.note_start(now)
        opening = Opening(
            self.workers, now, seeder, self._generators.launch, since, epoch, had_before, numbers, stepped
        )
        return self.read(opening, Instructions(exclusions or [(0, self.excluded)], had, values), None)

    # What the job sets in the dataset.

    def take_over_settings(self, opening: Opening, saved: Saved | None, is_within: bool, is_same_shape: bool) -> None:
        """At a load. `is_within` says that the loop is about to enter that opening's epoch once more."""
        numbers = None if is_same_shape else self._memory.numbers
        self._jobs_settings.take_over(self.variables(), opening, saved, is_within, numbers)

    def settle_settings(self, is_saved_epoch: bool) -> None:
        """At a pass's first batch. After a load, the loop has had its turn to set them by then."""
        unset = self._jobs_settings.settle(self.variables, is_saved_epoch)
        if unset and self.epoch is None:  # or else they may be what its `set_epoch` sets
            warn(
                f"The job had set {' and '.join(unset)} when the state was saved, and this launch has not set it. A "
                "resume puts back only what changes from pass to pass. If the stream depends on it, set it again "
                "before the first batch."
            )

    def note_end(self, reader: StreamReader) -> None:
        """That pass has run out, or the loop has left it."""
        if reader is self._reader:
            self._jobs_settings.note_end(self.variables())

    # A side pass within a pass.

    @property
    def is_being_read(self) -> bool:
        return self._reader is not None and self._reader.is_open

    def step_aside(self) -> None:
        """A pass is about to open. If an older one is open, it can go on afterwards as if there had been none."""
        if (older := self._reader) is None or not older.is_open:
            return
        older.look()
        restore, own = self.keep(), self._own_attributes()
        older.step_aside()
        self._aside = Aside(older, restore, own, self._own_attributes(), dict(self._later), self._inner)
        self._reader = self._inner = None

    def return_to(self, reader: StreamReader) -> bool:
        """The loop asks that pass for a batch. Returns whether it had stepped aside."""
        if (aside := self._aside) is None or aside.reader is not reader:
            return False
        if self._reader is not None:
            self._reader.close()
        self._later, self._aside, self._reader, self._inner = self._changed_beside(aside), None, reader, aside.inner
        if not self.workers:
            aside.restore()
        reader.come_back()
        return True

    def _own_attributes(self) -> Values:
        return {} if self.workers else only(self.variables().read(with_globals=False), "state ", "order ")

    def _changed_beside(self, aside: Aside) -> Later:
        return aside.changed_by(self._reader, self._own_attributes(), self._memory.numbers)

    def _take_later(self, variables: Variables) -> None:
        """Where the pass itself has changed one again, such as its pointer, that stands."""
        later, self._later = self._later, {}
        now = self._own_attributes() if later else {}
        variables.update({name: text for name, (was, text) in later.items() if now.get(name, AS_AT_FIRST) == was})

    # A state.

    def at_save(self, is_between_passes: bool, is_side_pass: bool) -> Saved | None:
        """What a resume needs besides the passes' notes, if anything. `is_side_pass` is said of the latest pass."""
        if (reader := self._reader) is None:
            return None
        aside = self._aside if self._aside and self._aside.reader.is_open and not is_between_passes else None
        later = self._changed_beside(aside) if aside and is_side_pass else dict(self._later)
        workers: list[Values] = []
        if (
            self.lasts
            and (is_side_pass or not reader.has_ended)
            and (is_between_passes or not (aside or reader.is_open))
        ):
            reader.look()
            variables = self.variables()
            workers = reader.workers_values() if self.workers else [variables.read(False) | variables.states()]
        untouched = reader.untouched_generators()
        drawn = [name for name in self._generators.drawn_in_pass() if name not in untouched]
        texts = generators.as_texts(drawn if self.keeps_draws_apart else ())
        texts |= reader.generators_to_hand_back() if is_between_passes else {}
        workers = workers if any(workers) else []
        settings = self._jobs_settings.since_end(self.variables()) if is_between_passes else {}
        noted = texts, workers, later, settings
        return Saved(is_between_passes, *noted) if any(noted) else None

    # Reading.

    def read(
        self,
        opening: Opening,
        instructions: Instructions,
        at: Bookmark | None,
        is_trial: bool = False,
        reading: int | None = None,
    ) -> StreamReader:
        """A trial has workers of its own, and leaves those of a pass under way alone."""
        in_process = not self.workers
        own = OwnGenerators() if in_process and self.keeps_draws_apart else None
        may_share_memory = in_process and self.settings["collate_fn"] is not default_collate
        turns = self._turns(opening.seeder, instructions, is_trial)
        reading = 1 + secrets.randbits(48) if reading is None else reading
        return StreamReader(turns, opening, at, own, self.dispatcher, may_share_memory, reading)

    def _turns(self, seeder: str, instructions: Instructions, is_trial: bool) -> Iterator[tuple[Any, Piece]]:
        settings = dict(self.settings)
        batching = Collation(
            *(self.batch_size, self.drop_last, settings["collate_fn"], self.key_finder, self._hashes_all),
            is_dispatched=self.dispatcher is not None,
            is_inside=not self._is_bare,
            lasts=self.lasts,
            instead_of_batch=self.instead_of_batch,
            source_finder=self.source_finder,
        )
        is_seeded_by_torch = settings["worker_init_fn"] is None
        batches = StreamBatches(
            self.dataset, batching, self._memory, instructions, bool(self.workers), is_seeded_by_torch
        )
        batches.passes_to_print, self.passes_to_print = self.passes_to_print, self.passes_to_print - 1
        if not (self.workers or settings["pin_memory"]):
            yield from batches
            return
        needed = [*settings.values(), self.excluded]
        is_usual = instructions == replace(Instructions(), exclusions=[(0, self.excluded)]) and not is_trial
        if self._inner is not None and self._inner[0] == needed and is_usual:
            yield from self._inner[1]
            return
        inner: DataLoader[Any] = DataLoader(
            batches,
            batch_size=None,
            collate_fn=as_it_is,
            pin_memory=settings["pin_memory"],
            worker_init_fn=WorkerStart(self.dataset, settings["worker_init_fn"]),
            generator=devices.generator_at(from_text(seeder)) if self.workers else devices.new_generator(),
            **{name: settings[name] for name in WORKER_SETTINGS if self.workers},
        )
        self._inner = (needed, inner) if self._is_persistent else None
        yield from devices.start_loading(inner)

    def look(self) -> Generator[BatchInfo, None, None]:
        """The batches of a pass that leaves no trace: it has its own workers, or puts the dataset back."""
        if not self.can_be_looked_at:
            raise LedgerError(
                "A pass beside training would take this iterable's batches away from training. Make a second one."
            )
        other = copy.copy(self)
        other.dispatcher, other.settings = None, self.settings | {"persistent_workers": False}
        seeder = as_text((self.settings["generator"] or devices.global_generator()).get_state())
        opening = Opening(self.workers, {}, seeder, [], 0)
        with nullcontext() if self.workers else self.left_as_found():
            reader = other.read(opening, Instructions([(0, self.excluded)]), None, is_trial=True)
            reader.writes_start = False
            yield from reader.batches(None, lambda _: False)

    def adopt(self, reader: StreamReader) -> None:
        """That is the pass under way."""
        self._reader, self._workers_seeder = reader, reader.opening.seeder
        self.waiting = None
        self._generators.note_pass()

    def make_way(self) -> None:
        """Without workers, a load needs the very dataset that a pass under way is reading."""
        for reader in filter(None, (self._reader, self.waiting)) if not self.workers else ():
            reader.cut_off(LedgerError(_ENDED_BY_LOAD))

    def forget_aside(self) -> None:
        """A load ends the pass that a newer one has set aside."""
        if (aside := self._aside) is not None:
            self._aside = None
            aside.reader.cut_off(LedgerError(_ENDED_BY_LOAD))

    def drop_workers(self) -> None:
        self._inner = None

    def _close_readers(self) -> None:
        """At once: workers that are left to the garbage collector take seconds to end."""
        for reader in filter(None, (self._reader, self.waiting)):
            reader.close()
        self._reader = self.waiting = None

    def close(self) -> None:
        self._close_readers()
        self.forget_aside()
        self._inner = None
        if self.epoch is not None:
            self.epoch.stop()

    # After a state was loaded.

    def start_over(self, opening: Opening | None, for_globals: Values, saved: Saved | None = None) -> None:
        """Forget the passes so far. `opening` is that of the state's pass."""
        self._close_readers()
        self._seeder = self._workers_seeder = None
        self._for_workers, self._later = [], dict(saved.later) if saved else {}
        self._generators.take_over(opening, for_globals, saved.generators if saved else {})

    def follow_workers(self, reader: StreamReader, saved: Saved | None) -> None:
        """The next pass is fresh, and has the persistent workers that have just made that one again."""
        inner = self._inner
        self.follow(reader.start, reader.latest, True, saved)
        self._inner, self._for_workers = inner, []

    def follow(self, start: Bookmark, latest: Bookmark | None, is_same_shape: bool, saved: Saved | None = None) -> None:
        """The next pass is fresh, and takes over from one that has those bookmarks. Another shape takes over only the
        counts of passes, since any generator or pointer may be that of one rank or worker."""
        assert start.opening is not None
        self.drop_workers()
        opening, workers, variables = start.opening, _workers_values(start, latest), self.variables()
        saved = saved if is_same_shape else None
        if saved is not None and saved.workers:
            workers = [only_globals(then) | now for then, now in zip(workers, saved.workers, strict=False)]
            opening = replace_fields(
                opening, values=opening.values if opening.workers else only(opening.values, SET, *generators.NAMES)
            )
        values = opening.values
        if workers and not opening.workers:
            values = (without(values, "whole ") if latest else values) | workers[0]
        launched_with = {} if self._generators.has_begun else variables.read(with_globals=False)
        self.start_over(opening if is_same_shape else None, only_globals(values) if is_same_shape else {}, saved)
        self._generators.restore_drawn()  # at once, since the loop may seed them for its next epoch
        counts = partial(counts_of_passes, built_with=opening.built_with, now_built_with=self._memory.numbers)
        epoch = self.epoch.now() if self.epoch else None
        taken_over = without_globals(values) if is_same_shape else counts(values)
        variables.write(taken_over)
        if is_same_shape:
            variables.load_states(values)
        if self.epoch is not None:  # a call of the job's stands, and otherwise the last one does
            self.epoch.put_in(opening.dataset_epoch if epoch is None else epoch)
            if epoch is None:
                variables.update(taken_over)
        if self._is_persistent and workers:
            self._workers_seeder = opening.seeder if is_same_shape else None
            kept = [of_worker | only(launched_with, SET) for of_worker in workers]
            self._for_workers = kept if is_same_shape else [counts(workers[0])] * self.workers


def _workers_values(start: Bookmark, latest: Bookmark | None) -> list[Values]:
    """A `state_dict` from the pass's start is out of date by its first batch."""
    if latest is None or not latest.workers:
        return [note.values for note in start.workers]
    return [
        without(first.values, "whole ") | last.values
        for first, last in zip(start.workers, latest.workers, strict=False)
    ]
