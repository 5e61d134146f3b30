"""A loader's stream, from pass to pass: its workers, their seed, and what one pass hands on to the next."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from ledger.errors import LedgerError, warn
from ledger.format.attempts import Attempt
from ledger.format.bookmarks import Bookmark, Cut, Opening, Values
from ledger.order import devices, generators
from ledger.order.batches import BatchInfo
from ledger.order.dealing import OwnPart
from ledger.samples.dataset_epoch import DatasetEpoch
from ledger.samples.key_of import KeyFinder
from ledger.samples.loading import WORKER_SETTINGS, WorkerStart, as_it_is
from ledger.stream.attributes import Attributes
from ledger.stream.had_keys import HadKeys
from ledger.stream.leaving_out import Exclusions, is_wanted
from ledger.stream.own_generators import OwnGenerators, hash_of
from ledger.stream.reader import Dispatcher, Reader
from ledger.stream.variables import (
    Variables,
    as_text,
    baseline_of,
    counters_in,
    epoch_counters,
    from_text,
    only_globals,
    without_globals,
)
from ledger.stream.worker import Batching, Instructions, Piece, StreamBatches, roots_of

_LOST_AHEAD = (
    "A pass was left early, and the dataset holds an iterator, or stores something as its iterator is closed. If it "
    "goes on where that stopped, the batch that the ledger had read ahead is lost. Keep one iterator, such as that of "
    "loader.forever(), and take each stretch of training from it."
)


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
        self.dispatcher: Dispatcher | None = None
        self.instead_of_batch: Callable[[Any, int], list[Any]] | None = None
        self.key_finder, self._hashes_all, self._is_bare = key_finder, hashes_all, is_bare
        self.epoch = DatasetEpoch.of(self.dataset)
        self._baseline = baseline_of(self._roots())
        self._launch = _hashes()
        self._is_first, self._has_warned = True, False
        self._seeder: str | None = None
        """For the pass whose iterator was made last."""
        self._workers_seeder: str | None = None
        """That which persistent workers were started with."""
        self._inner: tuple[list[Any], DataLoader[Any]] | None = None
        self._reader: Reader | None = None
        self.waiting: Reader | None = None
        """One that a load has brought to its place, until the loop asks for a batch."""
        self._for_workers: list[Values] = []
        self._for_globals: Values = {}
        """What a loaded state brings for the next pass."""

    def read_part(self, own_part: OwnPart | None) -> None:
        """Before the first pass: read the part that a framework makes for this rank, or else the whole."""
        dataset = own_part(self._whole, partial(is_wanted, self.key_finder)) if own_part else self._whole
        if dataset is not self.dataset:
            self.close()
            self.dataset, self.epoch = dataset, DatasetEpoch.of(dataset)
            self._baseline = baseline_of(self._roots())

    def _roots(self) -> dict[str, Any]:
        return roots_of(self.dataset, self.settings["collate_fn"]) | {"generator": self.settings["generator"]}

    def variables(self) -> Variables:
        return Variables(self._roots(), self._baseline)

    @property
    def workers(self) -> int:
        return int(self.settings["num_workers"])

    @property
    def _is_persistent(self) -> bool:
        return bool(self.workers and self.settings["persistent_workers"])

    def set_epoch(self, epoch: int) -> None:
        if callable(set_epoch := getattr(self.dataset, "set_epoch", None)):
            set_epoch(epoch)

    def put_in(self, opening: Opening) -> None:
        """Make the dataset what it was as that pass began."""
        if self.epoch is not None:
            self.epoch.put_in(opening.dataset_epoch)
        self.variables().write(opening.values)
        # That has put each counter which the pass had not changed back to what it was when this loader was made. For
        # a dataset that was used before, it is a later epoch.
        if self.epoch is not None and (self.epoch.now() or 0) != (opening.dataset_epoch or 0):
            self.epoch.put_in(opening.dataset_epoch)
            self.variables().update(opening.values)

    def share_baseline(self, earlier: "Stream") -> None:
        """A dataset that `earlier` has read is no longer as it was at first, and only that one knows how it was."""
        if earlier.dataset is self.dataset:
            self._baseline = earlier._baseline  # noqa: SLF001

    def left_as_found(self) -> ExitStack:
        """Afterwards, undo what reading has done to this process's dataset."""
        attributes, variables, undo = Attributes(self.dataset), self.variables(), ExitStack()
        saved, values = attributes.save(), variables.read(with_globals=False)
        undo.callback(variables.write, values)
        undo.callback(attributes.undo, saved)
        return undo

    def read_as(self, attempt: Attempt, opening: Opening, excluded: list[str]) -> None:
        """For a replay: with the recorded settings and counters, whatever the loader and its dataset were made with."""
        self._baseline = {name: opening.built_with.get(name, first) for name, first in self._baseline.items()}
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
        if self._is_first:
            self._launch, self._is_first = self._launch + _hashes(), False
        generator = self.settings["generator"] or devices.global_generator()
        if self._is_persistent and self._workers_seeder is not None:
            self._seeder = self._workers_seeder
            return
        self._seeder = as_text(generator.get_state())
        if not self._is_bare:
            torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)

    def settle_generators(self) -> None:
        """Leave the global generators as the unbroken job would have them here.

        After a resume that is done only to those that stand as they do in any new launch. The others are the job's:
        it has restored them from its checkpoint, or seeded them for this epoch.
        """
        if self._reader is not None:
            self._reader.hand_back()
        due, self._for_globals = self._for_globals, {}
        generators.load_texts({name: text for name, text in due.items() if _hash(name) in self._launch})

    def begin(self, since: int, had: HadKeys | None, had_before: Cut | None, exclusions: Exclusions = ()) -> Reader:
        if self._seeder is None:
            self.note_iter()
        if self._reader is not None:
            self._reader.close()
            if self._reader.has_lost_batches and not self._has_warned:
                self._has_warned = True
                warn(_LOST_AHEAD)
        seeder, self._seeder = self._seeder or "", None
        values, self._for_workers = self._for_workers, []
        if self._is_persistent and had is not None and self._reader is not None and not values:
            values = _workers_values(self._reader.start, self._reader.latest)  # they are started anew to be given it
        epoch = self.epoch.now() if self.epoch else None
        now, built_with = self.variables().read(), counters_in(self._baseline)
        opening = Opening(self.workers, now, seeder, self._launch, since, epoch, had_before, built_with)
        return self.read(opening, Instructions(exclusions or [(0, self.excluded)], had, values), None)

    # Reading.

    def read(self, opening: Opening, instructions: Instructions, at: Bookmark | None, is_trial: bool = False) -> Reader:
        """A trial has workers of its own, and leaves those of a pass under way alone."""
        in_process = not self.workers
        own = OwnGenerators() if in_process and self.keeps_draws_apart else None
        may_share_memory = in_process and self.settings["collate_fn"] is not default_collate
        turns = self._turns(opening.seeder, instructions, is_trial)
        return Reader(turns, opening, at, own, self.dispatcher, self._hashes_all, may_share_memory)

    def _turns(self, seeder: str, instructions: Instructions, is_trial: bool) -> Iterator[tuple[Any, Piece]]:
        settings = dict(self.settings)
        batching = Batching(
            *(self.batch_size, self.drop_last, settings["collate_fn"], self.key_finder, self._hashes_all),
            is_dispatched=self.dispatcher is not None,
            is_inside=not self._is_bare,
            instead_of_batch=self.instead_of_batch,
        )
        is_seeded_by_torch = settings["worker_init_fn"] is None
        batches = StreamBatches(
            self.dataset, batching, self._baseline, instructions, bool(self.workers), is_seeded_by_torch
        )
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

    def look(self) -> Iterator[BatchInfo]:
        """The batches of a pass that leaves no trace: it has its own workers, or puts the dataset back."""
        other = copy.copy(self)
        other.dispatcher, other.settings = None, self.settings | {"persistent_workers": False}
        seeder = as_text((self.settings["generator"] or devices.global_generator()).get_state())
        opening = Opening(self.workers, {}, seeder, [], 0)
        with nullcontext() if self.workers else self.left_as_found():
            reader = other.read(opening, Instructions([(0, self.excluded)]), None, is_trial=True)
            reader.writes_start = False
            yield from reader.batches(None)

    def adopt(self, reader: Reader) -> None:
        """That is the pass under way."""
        assert reader.start.opening is not None
        self._reader, self._workers_seeder = reader, reader.start.opening.seeder
        self.waiting = None

    def make_way(self) -> None:
        """Without workers, a load needs the very dataset that a pass under way is reading."""
        for reader in filter(None, (self._reader, self.waiting)) if not self.workers else ():
            reader.cut_off(
                LedgerError("A load that failed has ended this pass over the stream. Load a state that fits.")
            )

    def drop_workers(self) -> None:
        self._inner = None

    def _close_readers(self) -> None:
        """At once: workers that are left to the garbage collector take seconds to end."""
        for reader in filter(None, (self._reader, self.waiting)):
            reader.close()
        self._reader = self.waiting = None

    def close(self) -> None:
        self._close_readers()
        self._inner = None
        if self.epoch is not None:
            self.epoch.stop()

    # After a state was loaded.

    def start_over(self, opening: Opening | None, for_globals: Values) -> None:
        """Forget the passes so far. `opening` is that of the state's pass."""
        self._close_readers()
        self._seeder = self._workers_seeder = None
        self._for_workers, self._for_globals = [], for_globals
        if opening is not None:
            self._launch, self._is_first = opening.launch, False

    def follow(self, start: Bookmark, latest: Bookmark | None, is_same_shape: bool) -> None:
        """The next pass is fresh, and takes over from one that has those bookmarks. Another shape takes over only the
        counts of epochs, since any generator may be that of one rank or worker."""
        assert start.opening is not None
        self.drop_workers()
        opening, workers = start.opening, _workers_values(start, latest)
        values = opening.values | (workers[0] if workers and not opening.workers else {})
        self.start_over(*((opening, only_globals(values)) if is_same_shape else (None, {})))
        self.variables().write(without_globals(values) if is_same_shape else epoch_counters(values))
        if self._is_persistent and workers:
            self._workers_seeder = opening.seeder if is_same_shape else None
            self._for_workers = workers if is_same_shape else [epoch_counters(workers[0])] * self.workers


def _workers_values(start: Bookmark, latest: Bookmark | None) -> list[Values]:
    later = latest.workers if latest is not None and latest.workers else start.workers
    return [first.values | last.values for first, last in zip(start.workers, later, strict=False)]


def _hash(name: str) -> str:
    return f"{hash_of(name):x}"


def _hashes() -> list[str]:
    return list(map(_hash, generators.NAMES))
