"""Noting where the job's own generators stand as a batch is loaded, and putting them there again for a replay."""

import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from ledger.format.details import GeneratorPlace
from ledger.randomness import places
from ledger.randomness.devices import gpu_generator
from ledger.randomness.generators import GLOBALS
from ledger.randomness.places import TORCH, Reader, Search, State
from ledger.samples.held_generators import FoundGenerator, GeneratorFinder, set_state

States = tuple[tuple[int, State], ...]
"""Each generator's path, and its state."""

_MOST_HELD = 64
_BATCHES_APART, _SECONDS_APART = 256, 30.0
"""How often a whole table is noted. That bounds the search. Time counts only where a model may draw in between."""
_NEAR = 64
"""A generator that has not come to its table within so many from the last was seeded anew, or draws very much."""
_seeded_by: dict[int, set[int]] = {}
"""By the id of a living object, since a dataset need not have a hash."""


def _seeded_paths(dataset: Any, collate: Any) -> set[int]:
    """Those of the generators that loading seeds. A batch may leave one just where it was, even the first of a pass, so
    they are kept for as long as the dataset lives. Of a list, which runs no code, it is `collate_fn` that seeds."""
    for owner in dataset, collate:
        with suppress(TypeError):  # it takes no weak reference
            if id(owner) not in _seeded_by:
                weakref.finalize(owner, _seeded_by.pop, id(owner), None).atexit = False
            return _seeded_by.setdefault(id(owner), set())
    return set()


def _globals() -> list[FoundGenerator]:
    return [(path, generator) for path, generator in enumerate([*GLOBALS, gpu_generator()]) if generator is not None]


def _held(finder: GeneratorFinder, items: Sequence[Any]) -> list[FoundGenerator]:
    held = finder.for_samples(list(items))
    return held.found[:_MOST_HELD] if held else []


class _Chain(msgspec.Struct):
    """The tables of one generator since the last that was noted whole."""

    whole: int | None
    """The first words of that one. None if torch's generator was seeded since, and the seed says where it began."""
    seed: bytes
    latest: bytes
    noted_at: float
    batches: int = 0


class GeneratorNotes:
    """Follows the generators of one process through one pass. Only those that a batch draws from are noted for it."""

    def __init__(self, dataset: Any, collate: Any, is_in_worker: bool) -> None:
        self._dataset, self._collate, self._is_in_worker = dataset, collate, is_in_worker
        self._globals = [(path, places.reader_of(generator)) for path, generator in _globals()]
        self._readers, self._known = self._globals, dict[int, Reader]()
        self._finder: GeneratorFinder | None = None
        self._searches_left = 2
        self._chains: dict[Reader, _Chain] = {}
        self._search: Search | None = None
        self._looks: list[Any] = []
        self._seeded = _seeded_paths(dataset, collate)

    def forget_tables(self) -> None:
        """The job may have given its generators other states."""
        self._chains.clear()

    def before(self, items: Sequence[Any]) -> None:
        if self._searches_left:  # also at the second batch, since a dataset may make its generators at the first
            self._finder = GeneratorFinder(self._dataset, self._collate, will_seed=False)
            self._searches_left -= 1
        if (finder := self._finder) is not None:
            self._readers = self._globals + [(path, self._reader_of(held)) for path, held in _held(finder, items)]
            self._finder = finder if finder.is_split else None
        self._looks = [reader.look() for _, reader in self._readers]

    def _reader_of(self, generator: Any) -> Reader:
        return self._known.get(id(generator)) or self._known.setdefault(id(generator), places.reader_of(generator))

    def have_moved(self) -> bool:
        return any(reader.has_moved(look) for (_, reader), look in zip(self._readers, self._looks, strict=True))

    def after(self) -> tuple[tuple[GeneratorPlace, ...], tuple[bytes, ...]]:
        """The places, and the tables that have to be noted whole."""
        found: tuple[GeneratorPlace, ...] = ()
        tables: list[bytes] = []
        for (path, reader), look in zip(self._readers, self._looks):  # noqa: B905 - this runs for every batch
            if reader.has_moved(look) or path in self._seeded:
                state = reader.state_at(look)
                if reader not in self._chains and self._was_seeded(state, reader):
                    self._seeded.add(path)
                found += (self._place(path, reader, state, tables),)
        return found, tuple(tables)

    def _was_seeded(self, before: State, reader: Reader) -> bool:
        if not before.table:
            return False
        now = reader.state_at(reader.look())
        if before.kind == TORCH:
            return before.rest[:8] != now.rest[:8]
        return not self._leads_to(before.table, places.words_of(now.table))

    def _place(self, path: int, reader: Reader, state: State, tables: list[bytes]) -> GeneratorPlace:
        kind, table, rest = state
        if not table:
            return GeneratorPlace(path, kind, rest)
        chain, words, seed = self._chains.get(reader), places.words_of(table), rest[:8] * (kind == TORCH)
        if chain is None or self._is_due(chain) or not (kind == TORCH or self._leads_to(chain.latest, words)):
            chain = self._chains[reader] = _Chain(words, seed, table, time.monotonic())
            tables.append(table)
        elif seed != chain.seed:
            chain.whole, chain.seed = None, seed
        chain.latest, chain.batches = table, chain.batches + 1
        return GeneratorPlace(path, kind, rest, words, chain.whole)

    def _is_due(self, chain: _Chain) -> bool:
        is_old = not self._is_in_worker and time.monotonic() - chain.noted_at >= _SECONDS_APART
        return is_old or chain.batches >= _BATCHES_APART

    def _leads_to(self, table: bytes, words: int) -> bool:
        self._search = self._search or Search()
        return self._search.find(table, words, _NEAR) is not None


def set_to(states: States, finder: GeneratorFinder, items: Sequence[Any]) -> ExitStack:
    """Inside the block, the generators start from those states. One that was elsewhere goes back there afterwards."""
    undo, generators = ExitStack(), dict(_globals() + _held(finder, items))
    for path, state in states:
        if (generator := generators.get(path)) is not None:
            reader = places.reader_of(generator)
            if (own := reader.state_at(reader.look())) != state and own.kind == state.kind:
                undo.callback(set_state, generator, places.as_argument(own))
                set_state(generator, places.as_argument(state))
    return undo
