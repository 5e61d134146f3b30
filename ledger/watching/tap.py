"""Noting what a batch is loaded from, in the process that loads it. This is all of watching that runs in a worker."""

import struct
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from numbers import Number
from typing import Any

import msgspec
import numpy as np
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

from ledger import hooks
from ledger.errors import if_possible, pass_on_if_signalled
from ledger.order.batches import LoadFacts
from ledger.randomness import generators
from ledger.samples import prints
from ledger.samples.collating.dropping import without
from ledger.samples.collating.following import followed
from ledger.samples.collating.matching import RowMatcher
from ledger.samples.held_generators import GeneratorFinder
from ledger.samples.noted_generators import GeneratorNotes, States, set_to
from ledger.samples.noting import Notes
from ledger.samples.parts import parts_of
from ledger.samples.small_digest import small_digest_of
from ledger.watching.process import this

_MOST_IN_ITEM = 8


class Note(msgspec.Struct, gc=False):
    """What loading has shown about one batch."""

    count: int
    """The samples that were asked for."""
    asked: bytes | list[Any] | None
    """Their indices, packed. Or else what the sampler gave, if that is text or a few numbers for each."""
    facts: LoadFacts


class Replayed(msgspec.Struct):
    """Stands for a batch's indices under `--replay`."""

    index: Any
    generators: States
    seed: int | None
    """If `record` has seeded the batch."""


class Tapped:
    """Stands for the `collate_fn` of one iterator. It goes wherever torch loads, and has the fetchers take notes."""

    def __init__(
        self,
        collate: Callable[[Any], Any],
        in_workers: bool,
        key_field: str | None,
        first_states: Sequence[States] = (),
        passes_to_print: int = 0,
    ) -> None:
        self.collate, self.in_workers, self.key_field = collate, in_workers, key_field
        self.passes_to_print = passes_to_print
        self.first_states = first_states
        """Under `--replay`: the generators with which each worker, or else this process, begins a stream."""
        self.note: Note | str | None = None
        """In the training process: that of the batch which has just arrived, or why it has none."""
        hooks.hook_fetchers(_fetch, _open_stream)

    def __call__(self, samples: Any) -> Any:
        return self.collate(samples)

    def __reduce__(self) -> tuple[Any, ...]:  # so a spawned worker gets the hook too
        return Tapped, (self.collate, self.in_workers, self.key_field, self.first_states, self.passes_to_print)


class Parcel:
    """A batch with its note, on the way from a worker."""

    def __init__(self, batch: Any, note: Note | str) -> None:
        self.batch, self.note = batch, note

    def pin_memory(self) -> "Parcel":
        return Parcel(pin_memory(self.batch), self.note)  # type: ignore[no-untyped-call]


def _open_stream(plain: Callable[..., None]) -> Callable[..., None]:
    def __init__(fetcher: Any, dataset: Any, auto_collation: bool, collate_fn: Any, *args: Any, **kwargs: Any) -> None:
        if type(collate_fn) is not Tapped:
            plain(fetcher, dataset, auto_collation, collate_fn, *args, **kwargs)
            return
        (tap := _Tap(collate_fn, dataset, auto_collation, is_stream=True)).before_stream()
        plain(fetcher, dataset, auto_collation, tap, *args, **kwargs)
        tap.after_stream()

    return __init__


def _fetch(plain: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def fetch(fetcher: Any, index: Any) -> Any:
        if type(tap := fetcher.collate_fn) is not _Tap:
            if type(tap) is not Tapped:
                return plain(fetcher, index)
            tap = fetcher.collate_fn = _Tap(tap, fetcher.dataset, fetcher.auto_collation, is_stream=False)
        if type(index) is Replayed:
            with tap.as_recorded(index):
                return fetch(fetcher, index.index)
        tap.before(index)
        with tap.notes:
            batch = plain(fetcher, index)
        return tap.after(batch)

    return fetch


class _Tap:
    """One fetcher's `collate_fn`. The job's own errors pass through it, and its own become the batch's note."""

    def __init__(self, tapped: Tapped, dataset: Any, is_batched: bool, is_stream: bool) -> None:
        self._tapped, self._collate, self._dataset, self._is_batched = tapped, tapped.collate, dataset, is_batched
        self._is_stream, workers = is_stream, info.num_workers if (info := get_worker_info()) else 0
        self._to_print = prints.share_of(workers) if tapped.passes_to_print > 0 else 0
        tapped.passes_to_print -= 1
        self._generators: GeneratorNotes | None = None
        self._loads = this.loads
        self._matcher, self._note = RowMatcher(), Note(0, None, LoadFacts())
        self._failure: str | None = None
        self._prints: tuple[int, ...] = ()
        self._keys: Any = None
        self.notes = Notes([])
        self._with_epoch: Any = None
        self._has_drawn = False
        """Whether a stream's `__iter__` has. The first batch then counts from before that call."""

    def _prepare(self) -> GeneratorNotes:
        if self._is_stream or self._tapped.key_field:
            from ledger.samples import key_of  # it imports pyarrow, which a spawned worker should not have to

            self._keys, self._finder = key_of, key_of.KeyFinder(self._tapped.key_field or key_of.DEFAULT_FIELD)
        self._with_epoch = next((part for part in parts_of(self._dataset) if hasattr(type(part), "set_epoch")), None)
        self._generators = GeneratorNotes(self._dataset, self._collate, self._tapped.in_workers)
        return self._generators

    def before_stream(self) -> None:
        """Its `__iter__` is about to be called, and may shuffle."""
        states, self._tapped.first_states = self._tapped.first_states, ()
        if (worker := info.id if (info := get_worker_info()) else 0) < len(states):
            set_to(states[worker], GeneratorFinder(self._dataset, self._collate, will_seed=False), ()).pop_all()
        self.before(None)

    def after_stream(self) -> None:
        with if_possible():
            self._has_drawn = self._generators is not None and self._generators.have_moved()

    def before(self, index: Any) -> None:
        self.notes.calls.clear()  # those of a batch that has failed
        try:
            notes = self._generators or self._prepare()
            if self._loads != this.loads:
                self._loads = this.loads
                notes.forget_tables()
            items = [] if self._is_stream else index if type(index) is list else _items_in(index, self._is_batched)
            self._note = Note(len(items), None if self._is_stream else _asked(items), LoadFacts())
            if self._with_epoch is not None and type(epoch := getattr(self._with_epoch, "epoch", None)) is int:
                self._note.facts.dataset_epoch = epoch or None
            if not self._has_drawn:
                notes.before(items if type(self._note.asked) is bytes else ())
            self._has_drawn = False
        except Exception as error:
            pass_on_if_signalled(error)
            self._failure = f"{type(error).__name__}: {error}."

    def __call__(self, samples: Any) -> Any:
        note = self._note
        if self._is_stream:
            note.count = len(samples) if self._is_batched else 1
        if self._to_print > 0:
            self._print(samples)
        if self._collate is default_collate and self._keys is None:
            return default_collate(samples)
        is_list = self._is_batched and type(samples) is list and len(samples) == note.count
        keys = self._keys_of(samples, is_list)
        batch = self._followed(samples) if is_list and self._collate is not default_collate else self._collate(samples)
        if keys is not None:
            with if_possible():
                note.facts.keys = self._keys.encoded(without(keys, note.facts.dropped))
        return batch

    def _print(self, samples: Any) -> None:
        """Before `collate_fn`, which may change them."""
        note, each = self._note, samples if self._is_batched else [samples]
        self._to_print -= max(1, note.count)
        if type(each) is list and len(each) == note.count:
            indices = memoryview(note.asked).cast("q") if isinstance(note.asked, bytes) else ()
            self._prints = prints.prints_of(each, indices)

    def _keys_of(self, samples: Any, is_list: bool) -> Any:
        with if_possible():  # the samples of a loader for validation may lack that field
            if self._keys is not None:
                keys = self._finder.of_samples(samples) if is_list else self._finder.of_batch(samples)
                self._note.count = len(keys) if self._is_stream else self._note.count
                return keys if len(keys) == self._note.count else None
        return None

    def _followed(self, samples: list[Any]) -> Any:
        made: list[Any] = []

        def collate(given: list[Any]) -> Any:
            made.append(None)
            made.append(self._collate(given))
            return made[1]

        try:
            batch, facts = followed(collate, samples, self._matcher)
        except Exception as error:
            pass_on_if_signalled(error)
            if len(made) == 1:  # the job's own function has raised it
                raise
            return made[1] if made else self._collate(samples)
        facts.dataset_epoch, self._note.facts = self._note.facts.dataset_epoch, facts
        return batch

    def after(self, batch: Any) -> Any:
        note, facts = self._note, self._note.facts
        try:
            if self._generators is not None:
                facts.places, facts.tables = self._generators.after()
            facts.digest = small_digest_of(batch)
            if self.notes.calls:
                self._take_noted(batch)
            if self._prints:
                facts.prints, self._prints = self._prints * (len(self._prints) == note.count), ()
            if batch is None:
                facts.dropped, facts.is_none, facts.keys = tuple(range(note.count)), True, None
        except Exception as error:
            pass_on_if_signalled(error)
            self._failure = f"{type(error).__name__}: {error}."
        if self._tapped.in_workers:
            return Parcel(batch, self._failure or note)
        self._tapped.note = self._failure or note
        return batch

    def _take_noted(self, batch: Any) -> None:
        """Only their number shows which calls of `ledger.note` are for which sample."""
        from ledger.samples import key_of, rows

        note, notes, self.notes = self._note, self.notes, Notes([])
        is_whole = self._is_stream and not self._is_batched
        with if_possible():
            keys = key_of.noted_keys(notes, rows.row_count(batch) if is_whole else note.count)
            note.count = len(keys) or 1 if is_whole else note.count
            if len(keys) == note.count:
                note.facts.keys = key_of.encoded(without(keys, note.facts.dropped))

    def as_recorded(self, replayed: Replayed) -> ExitStack:
        """Inside the block, the generators stand where they stood for the recorded batch."""
        items = _items_in(replayed.index, self._is_batched)
        finder = GeneratorFinder(self._dataset, self._collate, will_seed=False)
        if self._is_stream and (self._tapped.in_workers or self._has_drawn):
            # They run on from the first batch. Once a worker has run out, the tasks no longer match the batches.
            if not (self._note.count or self._has_drawn):
                set_to(replayed.generators, finder, ()).pop_all()
            return ExitStack()
        if replayed.seed is None:
            return set_to(replayed.generators, finder, items)
        undo = generators.kept()
        generators.seed_all(replayed.seed)
        if (held := finder.for_samples(items)) is not None:
            held.seed(replayed.seed)
        return undo


def _items_in(index: Any, is_batched: bool) -> list[Any]:
    """What the dataset is asked for. An object that is not known is left alone: to iterate over it could use it up."""
    if hasattr(type(index), "tolist"):  # an array of torch, numpy or pandas
        index = index.tolist()
    if isinstance(index, slice) and all(type(edge) is int for edge in (index.start, index.stop)):
        index = range(index.start, index.stop, index.step or 1)
    return (
        list(index)
        if isinstance(index, list | range) or (is_batched and isinstance(index, tuple | set | deque))
        else [index]
    )


@lru_cache(maxsize=64)
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"<{count}q").pack


def _asked(items: list[Any]) -> bytes | list[Any] | None:
    """Anything else may be a sample's content, as where the sampler gives the samples themselves."""
    try:
        return _packer(len(items))(*items)
    except (struct.error, TypeError):
        pass
    if all(isinstance(item, str) and len(item) <= 1024 and len(item.split()) == 1 for item in items):
        return list(map(str, items))
    if all(type(item) in (tuple, list) and 0 < len(item) <= _MOST_IN_ITEM for item in items):
        plain = [type(item)(part.item() if isinstance(part, np.generic) else part for part in item) for item in items]
        return plain if all(isinstance(part, Number | None) for item in plain for part in item) else None
    return None
