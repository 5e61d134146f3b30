"""The one reading of all of a history's indices. Its memory goes by the dataset's length, and not by the run's."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from ledger.arrays import Bools, Ints
from ledger.format.attempts import Attempt
from ledger.format.tables import BATCHES
from ledger.reading.auditing.evidence import Evidence
from ledger.reading.auditing.outline import Epoch, Part, by_part, ranks_of
from ledger.reading.numbers.flat import Flat
from ledger.reading.numbers.index_set import IndexSet

_COLUMNS = "attempt", "pass", "step", "rank", "batch", "seq", "indices", "padding", "digest"
_OPENING_SAMPLES, _OPENING_BATCHES = 64, 8


@dataclass
class PassedOver:
    """Neighbouring batches of one rank that were taken and not trained on."""

    part: Part
    rank: int
    batches: range
    steps: range
    samples: int


@dataclass
class Reach:
    """All that some epochs on one dataset have had together."""

    met: IndexSet
    epochs: list[Epoch]
    idle: int = 0
    """How many of the last have added nothing."""


@dataclass
class Counts:
    """What is not a field of a `Part`."""

    passed_over: list[PassedOver] = field(default_factory=list)
    reach: Reach | None = None
    """For the history's present dataset."""


class _Counter:
    def __init__(self, evidence: Evidence) -> None:
        self.counts, self._evidence = Counts(), evidence
        self._parts = {part.key: part for part in evidence.parts}
        self._waiting = deque(evidence.epochs)
        self._sets: dict[Part, IndexSet] = {}
        self._open_runs: dict[tuple[Part, int], PassedOver] = {}

    def take(self, rows: pa.Table) -> None:
        flat, is_passed_over = Flat.of(rows["indices"]), self._evidence.untrained.among(rows)
        rank, batch, step, padding = (rows[name].to_numpy() for name in ("rank", "batch", "step", "padding"))
        sizes, digests = np.diff(flat.offsets) - padding, rows["digest"].fill_null(-1).to_numpy()
        values, ends = flat.without(padding), np.cumsum(sizes)
        for key, at in by_part(rows):
            part, own = self._parts[key], np.arange(len(rows))[at]
            if followers := self._evidence.followers(part.attempt):
                own = own[~np.isin(rank[own], followers)]
            for row in own[is_passed_over[own]].tolist():
                self._pass_over(part, int(rank[row]), int(batch[row]), int(step[row]), int(sizes[row]))
            if not len(own := own[~is_passed_over[own]]):
                continue
            ranks = ranks_of(part.attempt) if not part.samples or len(part.opening) < _OPENING_SAMPLES else ()
            if not part.samples:
                part.round = int((sizes + padding)[own].max()) * (len(ranks) - len(followers))
            part.samples += int(sizes[own].sum())
            firsts = own[rank[own] == ranks[0]][:_OPENING_SAMPLES] if ranks else own[:0]
            if part.attempt.stream is not None:
                part.opening = (*part.opening, *digests[firsts].tolist())[:_OPENING_BATCHES]
                continue
            opening = _of_rows(values, ends, sizes, firsts)[:_OPENING_SAMPLES]
            part.opening = (*part.opening, *opening.tolist())[:_OPENING_SAMPLES]
            indices = _of_rows(values, ends, sizes, own)
            if not self._evidence.has_one_dataset(part.attempt):
                indices = indices + np.repeat(self._starts(part.attempt)[rank[own]], sizes[own])
            self._set_of(part).add(indices)
        while self._waiting and self._waiting[0][-1].last_step <= step[-1]:
            self._close(self._waiting.popleft())

    def _starts(self, attempt: Attempt) -> Ints:
        """Where each rank has a dataset of its own, they count as one, in the order of their ranks."""
        lengths = np.array(attempt.parts or [attempt.dataset_length] * attempt.world_size)
        is_counted: Bools = np.isin(np.arange(len(lengths)), ranks_of(attempt))
        is_counted[self._evidence.followers(attempt)] = False
        return np.append(0, np.cumsum(lengths * is_counted))

    def _set_of(self, part: Part) -> IndexSet:
        if part not in self._sets:
            is_one = self._evidence.has_one_dataset(part.attempt)
            self._sets[part] = IndexSet(part.attempt.dataset_length if is_one else int(self._starts(part.attempt)[-1]))
        return self._sets[part]

    def _pass_over(self, part: Part, rank: int, batch: int, step: int, size: int) -> None:
        if (run := self._open_runs.get((part, rank))) is None or run.batches.stop != batch:
            run = self._open_runs[part, rank] = PassedOver(part, rank, range(batch, batch), range(step, step), 0)
            self.counts.passed_over.append(run)
        run.batches, run.steps = range(run.batches.start, batch + 1), range(run.steps.start, step + 1)
        run.samples += size

    def _close(self, epoch: Epoch) -> None:
        if epoch[0].attempt.stream is not None:
            return
        met: IndexSet | None = None
        for part in epoch:
            own = self._set_of(part)
            del self._sets[part]
            part.repeats = own.added - own.count
            if met is None or met.length != own.length:
                met = own
            else:
                part.had_before = own.count - _join(met, own)
            part.missed = met.length - met.count
        assert met is not None
        reach, datasets = self.counts.reach, self._evidence.history.datasets
        numbering = datasets.of(epoch[0].attempt.number)
        if (
            reach is None
            or reach.met.length != met.length
            or datasets.of(reach.epochs[0][0].attempt.number) != numbering
        ):
            self.counts.reach = Reach(met, [epoch])
        else:
            reach.epochs.append(epoch)
            reach.idle = 0 if _join(reach.met, met) else reach.idle + 1


def _of_rows(values: Ints, ends: Ints, sizes: Ints, rows: Ints) -> Ints:
    if not len(rows):
        return values[:0]
    if rows[-1] - rows[0] == len(rows) - 1:
        return values[ends[rows[0]] - sizes[rows[0]] : ends[rows[-1]]]
    counts = sizes[rows]
    return np.asarray(values[np.arange(counts.sum()) + np.repeat(ends[rows] - np.cumsum(counts), counts)])


def _join(into: IndexSet, other: IndexSet) -> int:
    """Returns how many indices were new."""
    if (before := into.count) < into.length:
        for piece in other.listed(True):
            into.add(piece)
    return into.count - before


def count(evidence: Evidence) -> Counts:
    counter = _Counter(evidence)
    for rows in evidence.history.scan(BATCHES, columns=_COLUMNS):
        counter.take(rows)
    return counter.counts
