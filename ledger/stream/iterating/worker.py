"""Making a stream's batches as torch does, and saying what each one is. This is all that runs in a worker."""

import itertools
import pickle
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace
from torch.utils.data import IterableDataset, get_worker_info

from ledger.errors import LedgerError, if_possible, pass_on_if_signalled
from ledger.format.bookmarks import Note, Values
from ledger.format.extras import SampleKeys, flattened
from ledger.loading.iterables import Batches
from ledger.order.refilling import places_without
from ledger.randomness import generators
from ledger.samples import prints
from ledger.samples.collating.dropping import collated, without
from ledger.samples.digest import digest_of
from ledger.samples.key_of import KeyFinder, encoded, named, noted_keys, sources_of
from ledger.samples.noting import Notes
from ledger.samples.rows import row_count, with_rows
from ledger.samples.small_digest import small_digest_of
from ledger.stream.dataset_state import snapshots
from ledger.stream.dataset_state.attributes import (
    Attributes,
    SavedAttributes,
    changes_long_collection,
    has_new_long_collection,
    has_state,
)
from ledger.stream.dataset_state.values import has_pointer, without_globals
from ledger.stream.dataset_state.variables import Memory, Variables
from ledger.stream.iterating.closing import has_finally
from ledger.stream.iterating.key_hashes import HadKeys
from ledger.stream.iterating.leaving_out import Exclusions, Sieve

_MOST_PASSED_OVER = 100_000
"""An endless function whose every batch is excluded would otherwise hang the job."""
_CONTENT_SPACING = 16
"""With keys, the content of one batch in so many is hashed, and that of the batch after each snapshot."""


class Piece(msgspec.Struct, gc=False, array_like=True):
    """What a worker says in one of its turns. Its first and last turns have a note and no batch."""

    worker: int
    round: int
    """-1 in its first turn."""
    size: int = 0
    """The batch's samples, or 0 if there is no batch."""
    keys: bytes | None = None
    content: int | None = None
    dropped: tuple[int, ...] = ()
    note: Note | None = None
    error: Exception | None = None
    digest: int | None = None
    prints: tuple[int, ...] = ()
    sources: tuple[str | None, ...] = ()
    keeps_place: bool = False
    """As in a `Note`."""
    undo: Callable[[], bool] | None = None
    """In the training process: puts the dataset back to where it was before this batch, if that can be done."""
    maker: "Maker | None" = None
    """In the training process: what has made it."""
    turn: int = 0
    payload: Any = None
    """These two are filled in by the training process."""
    padding: int = 0
    """How many of its last samples are repeats, which fill up a dispatcher's round or stand for excluded ones."""


class Maker(NamedTuple):
    """A pass without workers, as its reader needs it when it is cut short."""

    stop: Callable[[], bool]
    """Lets go of the dataset's iterator. Returns False if that has stored something, which may be its place."""
    note: Callable[[int], Note]
    """Notes where the dataset stands, given the count of its batches."""
    look: Callable[[], None]
    """Notes which attributes the pass has changed, before something else changes any."""
    pause: Callable[[], None]
    """Notes them as they are, so that a change from here on is the job's."""


class Collation(NamedTuple):
    """How samples become batches."""

    batch_size: int | None
    drop_last: bool
    collate: Callable[[Any], Any]
    key_finder: KeyFinder
    hashes_all: bool
    is_dispatched: bool
    """If the batches go to other ranks, there are no snapshots, and none is taken back."""
    is_inside: bool
    """False for a dataset that may have workers of its own."""
    lasts: bool
    """Whether one copy of the dataset makes pass after pass."""
    instead_of_batch: Callable[[Any, int], list[Any]] | None = None
    """For `show`: what to deliver for each sample, given what `collate` is about to get and the samples' number."""
    source_finder: KeyFinder | None = None


@dataclass(frozen=True)
class Instructions:
    """For the workers' next pass. The default is to start it as the plain loader does."""

    exclusions: Exclusions = ()
    had: HadKeys | None = None
    values: list[Values] = field(default_factory=list)
    """What each worker is to start with."""
    notes: list[Note] = field(default_factory=list)
    """Where each is to go on from."""
    quiet_rounds: int = 0
    """Their batches are only checked, and need not be sent."""


def roots_of(dataset: Any, collate: Any) -> dict[str, Any]:
    return {"dataset": dataset, "iterate": getattr(type(dataset), "__iter__", None), "collate": collate}


@dataclass
class StreamBatches(IterableDataset[tuple[Any, Piece]]):
    """A dataset whose items are whole batches, each with its `Piece`."""

    dataset: Any
    batching: Collation
    memory: Memory
    instructions: Instructions
    in_worker: bool
    is_seeded_by_torch: bool
    """Whether its global generators follow from the seed that torch gives it, and need no note."""
    passes_to_print: int = 0

    def __iter__(self) -> Iterator[tuple[Any, Piece]]:
        instructions, notes_globals = self.instructions, self.in_worker and not self.is_seeded_by_torch
        self.instructions = Instructions([(0, k) for _, k in instructions.exclusions[-1:]])
        self.is_seeded_by_torch = False
        return _WorkersPass(self, instructions).turns(notes_globals or bool(instructions.values))


class _WorkersPass:
    """One worker's part in one pass."""

    def __init__(self, batches: StreamBatches, instructions: Instructions) -> None:
        info = get_worker_info() if batches.in_worker else None
        self._worker, self._workers = (info.id, info.num_workers) if info else (0, 1)
        self._source, self._batching, self._instructions = batches, batches.batching, instructions
        self._dataset, self._sieve = batches.dataset, Sieve(instructions.exclusions, instructions.had)
        self._samples: Iterator[Any] | None = None
        self._first: list[Any] = []
        """The first sample, if it had to be taken early."""
        self._to_print = prints.share_of(self._workers) if batches.passes_to_print > 0 else 0
        batches.passes_to_print -= 1
        self._has_run_out, self._passed_over = False, 0
        self._spacing = 0 if batches.batching.is_dispatched else snapshots.LEAST_SPACING
        self._can_hash, self._is_past_undoing, self._keeps_place = True, False, False
        self._forget_snapshot: Callable[[], None] = lambda: None
        self._by_load: dict[str, tuple[str, str | None]] = {}

    def turns(self, notes_globals: bool) -> Iterator[tuple[Any, Piece]]:
        worker, instructions, source = self._worker, self._instructions, self._source
        note = instructions.notes[worker] if instructions.notes else Note()
        roots = roots_of(self._dataset, self._batching.collate)
        variables = self._variables = Variables(roots, source.memory, source.in_worker)
        if instructions.values:
            variables.write(instructions.values[worker])
            variables.lend(instructions.values[worker])
            variables.load_states(instructions.values[worker])
        at_start: Values = {}
        if source.in_worker:  # the training process notes its own
            at_start = variables.read(notes_globals) | (variables.states() if source.memory.has_read else {})
        source.memory.has_read = True
        variables.begin()
        yield None, Piece(worker, -1, note=Note(values=at_start))
        if instructions.notes:
            self._variables.update(note.values)
            self._sieve.go_on_from(note)
            self._has_run_out, self._keeps_place = note.has_ended, note.keeps_place
        count = note.batches
        attributes = None if source.in_worker or self._batching.is_dispatched else Attributes(self._dataset)
        saved = attributes.save() if attributes else []
        maker = None
        if attributes is not None:
            maker = Maker(partial(self._stop, attributes), self._last_note, variables.look, variables.pause)
        try:
            while made := self._turn(count, note.state):
                count += 1
                if attributes is not None:
                    before, saved = saved, attributes.save()
                    self._is_past_undoing |= count > 1 and changes_long_collection(before, saved)
                    self._keeps_place = self._keeps_place or has_new_long_collection(before, saved)
                    made[1].undo = partial(self._undo, attributes, before, saved)
                    made[1].maker = maker
                if count <= note.batches + 2 and self._batching.lasts and not self._keeps_place:
                    self._keeps_place = self._may_keep_place(attributes or Attributes(self._dataset))
                    made[1].note = self._plain_note(count) if self._keeps_place and count == 2 else None
                if count == 1 or (self._spacing and not count % self._spacing):
                    made[1].note = self._note(count)
                made[1].keeps_place = self._keeps_place
                if not source.in_worker:
                    variables.pause()
                yield (None, made[1]) if count <= instructions.quiet_rounds else made
                variables.go_on()
        finally:
            self._samples = None
            self._forget_snapshot()
            self._forget_load()
        yield None, Piece(worker, count, note=self._last_note(count))

    def _forget_load(self) -> None:
        forget, self._source.memory.forget_load = self._source.memory.forget_load, None
        if forget is not None:
            forget()

    def _may_keep_place(self, attributes: Attributes) -> bool:
        """In the training process `_undo` puts a pointer back. A worker is too far ahead for that."""
        if self._has_lasting_iterator(attributes) or has_finally(self._samples):
            return True
        return self._source.in_worker and has_pointer(self._variables.changes())

    def _has_lasting_iterator(self, attributes: Attributes) -> bool:
        is_own_iterator = self._samples is self._dataset and not has_state(self._dataset)
        return is_own_iterator or attributes.hold_iterator or isinstance(self._dataset, Batches)

    def _undo(self, attributes: Attributes, before: SavedAttributes, after: SavedAttributes) -> bool:
        """Returns False if the next pass will not have that batch's samples."""
        if self._is_past_undoing or self._has_lasting_iterator(attributes):
            return False
        self._variables.look()
        attributes.undo(before, after)
        self._variables.pause()
        return True

    def _stop(self, attributes: Attributes) -> bool:
        """A generator's `finally` runs here, as it does when the plain loader's iterator is dropped."""
        self._variables.go_on()
        before, self._samples = attributes.save(), None
        self._variables.look()
        return not attributes.have_changed(before)

    def _start(self) -> Iterator[Any]:
        """A state from a pass's end may mean that nothing is left of that pass. The next one then starts afresh."""
        dataset: Iterable[Any] = self._dataset
        if self._source.memory.forget_load is None:
            return iter(dataset)
        restore, drawn = self._variables.keep(), generators.kept()
        samples = iter(dataset)
        try:
            self._first = [next(samples)]
        except StopIteration:
            restore()
            drawn.close()
            self._forget_load()
            return iter(dataset)
        return samples

    def _start_at(self, state: str) -> Iterator[Any]:
        """Many datasets keep a loaded state, and would start every later pass from it. So what the load alone has
        changed is left out of the notes, and taken back at the pass's end."""
        attributes, unloaded = Attributes(self._dataset), self._variables.changes()
        before = attributes.save()
        samples = snapshots.start_at(self._dataset, state)
        self._forget_snapshot = partial(attributes.undo, before, attributes.save())
        loaded = without_globals(self._variables.changes())
        self._by_load = {
            name: (text, unloaded.get(name)) for name, text in loaded.items() if text != unloaded.get(name)
        }
        return samples

    def _plain_note(self, count: int) -> Note:
        values: dict[str, str | None] = {**self._variables.changes()}
        values |= {name: was for name, (loaded, was) in self._by_load.items() if values.get(name) == loaded}
        kept = {name: text for name, text in values.items() if text is not None}
        return Note(count, kept, met=self._sieve.met, asks=self._sieve.asks, keeps_place=self._keeps_place)

    def _last_note(self, count: int) -> Note:
        note = self._plain_note(count)
        return replace(note, values=note.values | self._variables.states(), has_ended=True)

    def _note(self, count: int) -> Note | None:
        if count == 1:
            return self._plain_note(count)
        if self._has_run_out or self._samples is None:  # the dataset may have reset itself
            return None
        if (state := snapshots.take(self._dataset, self._samples)) is None:
            self._spacing = 0
            return None
        note = replace(self._plain_note(count), state=state, came=self._sieve.came())
        size = len(state) + len(note.came) + sum(map(len, note.values.values()))
        self._spacing = snapshots.spacing_for(size + self._variables.weight // 8)
        return note

    def _turn(self, count: int, state: str | None) -> tuple[Any, Piece] | None:
        """As with torch, a batch that fails is lost, and the next turn asks the same iterator again."""
        samples: list[Any] = []
        try:
            with self._sieve.take_turn(count * self._workers + self._worker), Notes(samples) as notes:
                if self._samples is None and not self._has_run_out:
                    self._has_run_out = True
                    self._samples = self._start() if state is None else self._start_at(state)
                    self._has_run_out = False
                return None if self._has_run_out else self._batch(count, notes)
        except StopIteration:
            return None
        except Exception as error:
            sent = _for_sending(error, self._worker) if self._source.in_worker else error
            return None, Piece(self._worker, count, min(len(samples) + 1, self._batching.batch_size or 1), error=sent)

    def _batch(self, count: int, notes: Notes) -> tuple[Any, Piece] | None:
        assert self._samples is not None
        samples, (size, drop_last, collate, _, hashes_all, *_) = notes.samples, self._batching
        # Only `next` may be called, as torch does: a dataset that is its own iterator starts over at each `iter`.
        coming: Iterator[Any] = map(next, itertools.repeat(self._samples))
        if self._first:
            coming = itertools.chain([self._first.pop()], coming)
        wanted = coming if self._sieve.is_idle else filter(partial(self._is_wanted, notes), coming)
        samples.extend(itertools.islice(wanted, size or 1))
        self._has_run_out = len(samples) < (size or 1)
        if not samples or (drop_last and self._has_run_out):
            return None
        keys = self._keys_of_samples(samples, notes) if size else self._keys_of_batch(samples[0], notes)
        padding = 0
        if not (size or self._sieve.is_idle) and (unwanted := self._sieve.rows_to_replace(keys)):
            places, padding = places_without(unwanted, len(keys), 0, 0) or ([], 0)
            samples[0], keys = with_rows(samples[0], len(keys), places), [keys[place] for place in places]
        given, instead = samples if size else samples[0], self._batching.instead_of_batch
        finder = self._batching.source_finder
        sources = () if finder is None else sources_of(finder, given, len(keys), bool(size))
        each = instead(given, len(keys)) if instead else None
        printed = prints.prints_of(samples) if self._to_print > 0 and len(samples) == len(keys) else ()
        self._to_print -= len(keys)
        batch, dropped = collated(collate, given, len(keys), bool(size))
        text = encoded(without(keys, dropped))
        is_hashed = hashes_all or text is None or not count % min(self._spacing or _CONTENT_SPACING, _CONTENT_SPACING)
        piece = Piece(self._worker, count, len(keys), text, self._hash(batch) if is_hashed else None, dropped)
        piece.digest, piece.prints = piece.content if hashes_all else small_digest_of(batch), printed
        piece.sources, piece.padding = sources, padding
        return batch if each is None else without(each, dropped), piece

    def _keys_of_samples(self, samples: list[Any], notes: Notes) -> SampleKeys:
        return noted_keys(notes, len(samples)) if notes.calls else self._batching.key_finder.of_samples(samples)

    def _keys_of_batch(self, batch: Any, notes: Notes) -> SampleKeys:
        """Without keys, what a dataset gives is one sample, and what any other iterable gives has one in each row."""
        if notes.calls:
            return list(map(named, notes.of_batch(row_count(batch)))) or [None]
        keys = self._batching.key_finder.of_batch(batch)
        return [None] * (row_count(batch) or 1) if keys == [None] and isinstance(self._dataset, Batches) else keys

    def _is_wanted(self, notes: Notes, sample: Any) -> bool:
        place, batching = len(notes.samples), self._batching
        if not batching.batch_size:
            keys = self._keys_of_batch(sample, notes)
        else:
            keys = [named(notes.of_sample(place)) if notes.calls else batching.key_finder.of_sample(sample)]
        if not (is_wanted := self._are_wanted(sample, keys)):
            notes.forget(place)
        self._passed_over = 0 if is_wanted else self._passed_over + isinstance(self._dataset, Batches)
        if self._passed_over > _MOST_PASSED_OVER and self._instructions.had is None:
            raise LedgerError(f"exclude has left out {_MOST_PASSED_OVER:,} batches in a row. Leave some samples in.")
        return is_wanted

    def _are_wanted(self, sample: Any, keys: SampleKeys) -> bool:
        batching = self._batching
        if not batching.batch_size and self._instructions.had is None and any(keys):
            unwanted = self._sieve.rows_to_replace(keys)
            if len(unwanted) == len(keys) > 1:
                return False
            if not self._sieve.asks and len(keys) > 1 and with_rows(sample, len(keys), []) is not None:
                return True  # `_batch` replaces those rows
            if isinstance(self._dataset, Batches) and not self._sieve.asks:
                return not unwanted
        if len(keys) == 1 and not isinstance(keys[0], list):
            if keys[0] is None and sample is not None and not self._sieve.asks and batching.is_inside:
                raise LedgerError(
                    "Some keys are to be left out, and a sample has none. Pass key_of=, or let the dataset pass over "
                    "each sample for which ledger.unseen(key) is false."
                )
            return self._sieve.keeps_sample(keys[0])
        return self._sieve.keeps_pack(flattened(keys), batching.is_inside)

    def _hash(self, batch: Any) -> int | None:
        try:
            return digest_of(batch) if self._can_hash else None
        except Exception as error:  # a batch may hold anything, and only digest=True promises a hash
            pass_on_if_signalled(error)
            if self._batching.hashes_all:
                raise
            self._can_hash = False
            return None


class _ByText(Exception):
    """Made with a type and a text. It is unpickled as `type(text)`, which is how torch sends every error."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.args[0], self.args[1:]


def _for_sending(error: Exception, worker: int) -> Exception:
    """With its traceback as text. If it does not survive pickling, it keeps its type wherever torch's would."""
    text = f"In DataLoader worker process {worker}:\n{''.join(traceback.format_exception(error))}"
    with if_possible():
        sent: Exception = pickle.loads(pickle.dumps(error))
        sent.add_note(text)
        return sent
    with if_possible():
        pickle.loads(pickle.dumps(sent := _ByText(type(error), text)))
        return sent
    return RuntimeError(text)
