"""All the runs that one sampler of the user's has had, and which of them a pass gets."""

import itertools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from xxhash import xxh3_64_intdigest

from ledger.samplers.epochs import has_epochs
from ledger.samplers.running.memory import SamplerMemory
from ledger.samplers.running.own_state import state_of
from ledger.samplers.running.reader import Draws, EpochSettings, SamplerReader
from ledger.samplers.running.run import SamplerRun

# A prefetcher can be a pass ahead of the loop, and a state between two passes needs the earlier one.
_PASSES_KEPT = 3
Stretches = tuple[tuple[int, int, int | None], ...]
"""Runs of a sampler: the first epoch, how many epochs, and what was drawn in each, or None for all. It stays short,
since most jobs treat every epoch alike."""


@dataclass(eq=False)
class KeptRun:
    """A run, and what it was for."""

    run: SamplerRun
    number: int | None
    """Of its pass. None if it was a look, or another run has taken its place."""
    before: str | None
    """The sampler's own state before the run."""
    begun: int | None = None
    """A hash of that state after the run's first index or batch."""
    is_read: bool = False
    """Whether a pass has begun with it."""
    is_restored: bool = False


class SamplerRuns:
    """Starts every run of one sampler, and keeps those of its latest passes."""

    def __init__(self, sampler: Any, dataset: Any) -> None:
        self.sampler, self.memory = sampler, SamplerMemory(sampler, dataset)
        self.entries: list[KeptRun] = []
        self.earlier: Stretches = ()
        """The runs before those."""
        self.told: int | None = None
        """The epoch that the sampler was given last."""
        self._unclosed: list[SamplerRun] = []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "entries": [], "_unclosed": []}

    def has_run(self, number: int) -> bool:
        return any(entry.number == number for entry in self.entries)

    def for_new_pass(self, number: int, settings: EpochSettings) -> SamplerRun:
        """A pass begins. It takes over an earlier run for it only if another would change the order to come."""
        entry = self.find(number, settings)
        if entry is None or not self._is_still_due(entry):
            entry = self.add(number, settings)
        entry.is_read, entry.is_restored = True, False
        return entry.run

    def _is_still_due(self, entry: KeptRun) -> bool:
        if entry.run.reader.settings.shuffling.own_draws:  # as without the ledger, each pass draws anew
            return not entry.is_read
        return self.memory.remembers and entry.run.is_whole and self.memory.is_as_left()

    def start(self, number: int | None, settings: EpochSettings, draws: Draws | None = None) -> SamplerRun:
        return self.add(number, settings, draws).run

    def again(self, run: SamplerRun) -> SamplerRun:
        return self.start(None, run.reader.settings, run.reader.draws)

    def find(self, number: int, settings: EpochSettings) -> KeptRun | None:
        found = next((entry for entry in self.entries if entry.number == number), None)
        return found if found is not None and _fits(found.run.reader, settings) else None

    def add(self, number: int | None, settings: EpochSettings, draws: Draws | None = None) -> KeptRun:
        self.look_at_unsized()
        for entry in self.entries:
            if number is not None and entry.number is not None and not 0 < number - entry.number < _PASSES_KEPT:
                entry.number = None
            if not entry.run.readers and (number is not None or entry.number is None):
                self._retire(entry)
        while self.entries and self.entries[0].number is None and not self.entries[0].run.readers:
            self.earlier = with_run(self.earlier, self.entries.pop(0).run)
        entry = KeptRun(SamplerRun(SamplerReader(self.sampler, settings, draws), self), number, state_of(self.sampler))
        self.entries.append(entry)
        if entry.before is not None:
            entry.run.reader.after_first = partial(_note_begun, weakref.ref(entry), self.sampler)
        self._tell_epoch(entry.run.reader)
        return entry

    def _tell_epoch(self, reader: SamplerReader) -> None:
        """If the job's generators decide, it is not told what the job has told it, since that may draw."""
        epoch = reader.settings.shuffling.told(reader.settings.epoch)
        self.memory.look()
        if has_epochs(self.sampler) and not (reader.is_live and self.told == epoch):
            reader.tell_epoch()
            self.told = epoch
            self.memory.remember_all_but_numbers()

    def _retire(self, entry: KeptRun) -> None:
        if not self.memory.has_iterator:
            entry.run.close()
        elif not entry.run.has_ended and entry.run not in self._unclosed:
            self._unclosed.append(entry.run)  # closing it would also close a running iterator that it yields from
        if entry.number is None or not self.memory.remembers:
            entry.run.forget_blocks()

    def watching(self, run: SamplerRun, count: int) -> AbstractContextManager[object]:
        return self.memory.watching(run, count)

    def look_at_unsized(self) -> None:
        """A sampler without a length may shuffle in place at any time, as an endless one does when it starts over."""
        run = self.entries[-1].run if self.entries and not self.memory.remembers else None
        if run is not None and run.draws_made and not run.has_ended and run.length is None:
            self.memory.remember_all_but_numbers()

    def forget_unread(self) -> None:
        """A load begins. What an earlier one has run need not hold, unless the sampler cannot run it again."""
        for entry in () if self.memory.remembers else self.entries:
            entry.is_restored = False

    def repeat(self, runs: Stretches, settings: EpochSettings, draw: Callable[[SamplerRun, int | None], None]) -> None:
        """Run the sampler through those. The runs that it has had in this process stand for the first of them."""
        made = itertools.chain([None] * sum(count for _, count, _ in self.earlier), list(self.entries))
        for epoch, drawn in ((epoch, drawn) for first, count, drawn in runs for epoch in range(first, first + count)):
            if (entry := next(made, False)) is not None:
                run = entry.run if isinstance(entry, KeptRun) else self.start(None, replace(settings, epoch=epoch), {})
                draw(run, drawn)
                if not run.draws_made and not run.has_ended:
                    run.reader.begin()


def _note_begun(reference: "weakref.ref[KeptRun]", sampler: Any) -> None:
    if (entry := reference()) is not None:
        entry.begun = xxh3_64_intdigest((state_of(sampler) or "").encode()) >> 1


def _fits(reader: SamplerReader, wanted: EpochSettings) -> bool:
    """Whether it gives the order that is wanted."""
    has, shuffling = reader.settings, wanted.shuffling
    if not shuffling.own_draws:
        return has == wanted
    same = replace(has, seed=wanted.seed, own_seed=wanted.own_seed)
    same = replace(same, shuffling=replace(has.shuffling, generators=shuffling.generators))
    return same == wanted and shuffling.generators.items() <= reader.draws.items()


def with_run(runs: Stretches, run: SamplerRun) -> Stretches:
    epoch, drawn = run.reader.settings.epoch, None if run.has_ended else run.drawn
    if runs and (last := runs[-1])[2] == drawn and last[0] + last[1] == epoch:
        return *runs[:-1], (last[0], last[1] + 1, drawn)
    return *runs, (epoch, 1, drawn)
