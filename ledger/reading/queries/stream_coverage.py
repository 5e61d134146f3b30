"""Counting what each pass over a stream had. Its ranks may be in different passes at one step."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.format.tables import BATCHES, SKIPS
from ledger.reading.numbers.flat import Flat
from ledger.reading.numbers.index_set import IndexSet
from ledger.reading.numbers.key_hashes import hash_set, hashed
from ledger.reading.scan.history import History
from ledger.reading.scan.row_keys import has_packs, key_columns, keys_of_rows


@dataclass
class _Outline:
    """Where one pass is in the history."""

    steps: list[int] = field(default_factory=list)
    """The first and the last at which it delivered a batch. Empty if it has only skips."""
    has_skips: bool = False
    ended: dict[tuple[int, int], bool] = field(default_factory=lambda: defaultdict(bool))
    """For each attempt and rank that it has, whether they came to its end."""


@dataclass
class _Tally:
    """The keys of one pass so far. A sample without a key counts as a new one."""

    met: IndexSet = field(default_factory=hash_set)
    total: int = 0
    """The keys and the samples without one, counting each repeat."""
    padded: int = 0
    is_packed: bool = False

    def meet(self, history: History, rows: pa.Table) -> None:
        is_padding = Flat.of(rows["indices"]).is_padding(rows["padding"].to_numpy())
        self.padded += int(is_padding.sum())
        if history.records_keys:
            keys, sample = keys_of_rows(history, rows)
            is_padding, self.is_packed = is_padding[sample], self.is_packed or has_packs(rows)
            self.met.add(hashed(keys.filter(~is_padding)))
        self.total += int(np.count_nonzero(~is_padding))

    @property
    def repeated(self) -> int:
        return self.met.added - self.met.count

    @property
    def distinct(self) -> int:
        return self.total - self.repeated


def stream_passes(history: History) -> Iterator[dict[str, Any]]:
    """The rows of `coverage`, in no particular order. Only the passes that are under way hold their keys."""
    outlines = _outlines(history)
    columns = ["attempt", "pass", "epoch", "step", "indices", "padding", *key_columns(history)]
    latest = {rank: number for number, epoch in sorted(outlines) for _, rank in outlines[number, epoch].ended}
    tallies: dict[tuple[int, int], _Tally] = defaultdict(_Tally)

    def finish(number: int, epoch: int) -> dict[str, Any]:
        outline, tally = outlines.pop((number, epoch)), tallies.pop((number, epoch), None) or _Tally()
        skips = history.scan(SKIPS, epoch=range(epoch, epoch + 1), columns=columns) if outline.has_skips else ()
        seen, repeated, padded = tally.distinct, tally.repeated, tally.padded
        for rows in skips:
            tally.meet(history, rows.filter(pc.equal(rows["pass"], number)))
        skipped, before = tally.distinct - seen, tally.met.count
        for file in filter(None, {history.snapshot.attempt(attempt).excluded_file for attempt, _ in outline.ended}):
            tally.met.add(hashed(history.column(file)))
        return {
            "epoch": epoch,
            "pass": number,
            "first_step": min(outline.steps, default=None),
            "last_step": max(outline.steps, default=None),
            "seen": seen,
            "repeated": repeated if history.records_keys and not tally.is_packed else None,
            "padded": padded,
            "skipped": skipped,
            "excluded": tally.met.count - before,
            "finished": _is_finished(history, number, outline, latest),
        }

    for rows in history.scan(BATCHES, columns=columns):
        reached = rows["step"][-1].as_py()
        for which, some in _by_pass(rows):
            tallies[which].meet(history, some)
            if max(outlines[which].steps) <= reached:
                yield finish(*which)
    yield from itertools.starmap(finish, list(outlines))


def _by_pass(rows: pa.Table) -> Iterator[tuple[tuple[int, int], pa.Table]]:
    number, epoch = rows["pass"].to_numpy(), rows["epoch"].to_numpy()
    if (np.diff(order := np.lexsort((epoch, number))) < 0).any():
        rows, number, epoch = rows.take(order), number[order], epoch[order]
    edges = np.flatnonzero(np.diff(number) | np.diff(epoch)) + 1
    for start, end in itertools.pairwise([0, *edges.tolist(), len(rows)]):
        yield (int(number[start]), int(epoch[start])), rows[start:end]


def _outlines(history: History) -> dict[tuple[int, int], _Outline]:
    outlines: dict[tuple[int, int], _Outline] = defaultdict(_Outline)
    names = ["pass", "epoch", "attempt", "rank"]
    for table in BATCHES, SKIPS:
        for rows in history.scan(table, columns=[*names, "step", "ends_pass"]):
            parts = rows.group_by(names).aggregate([("step", "min"), ("step", "max"), ("ends_pass", "any")])
            for part in parts.to_pylist():
                outline = outlines[part["pass"], part["epoch"]]
                outline.ended[part["attempt"], part["rank"]] |= part["ends_pass_any"]
                outline.has_skips |= table is SKIPS
                if table is BATCHES:
                    outline.steps = [min([part["step_min"], *outline.steps]), max([part["step_max"], *outline.steps])]
    return outlines


def _is_finished(history: History, number: int, outline: _Outline, latest: dict[int, int]) -> bool:
    """Whether every rank came to the end of the pass. `latest` has the last pass of each rank.

    `resume="adapt"` starts a pass anew, so only the attempts since the last change count.
    """
    if any(
        attempt.change and attempt.change.within_pass == number and attempt.change.ends_pass
        for attempt, _ in history.ancestors
    ):
        return True
    last = history.snapshot.attempt(max(attempt for attempt, _ in outline.ended))
    since = max(
        (attempt.number for attempt, _ in history.ancestors if attempt.change and attempt.number <= last.number),
        default=0,
    )
    ended: dict[int, bool] = defaultdict(bool)
    for (attempt, rank), has_ended in outline.ended.items():
        if attempt >= since:
            ended[rank] |= has_ended
    ranks = (last.replay_of and last.replay_of.ranks) or range(last.world_size)
    # A rank for which the pass had nothing has gone on to a later one.
    return all(ended.get(rank, latest.get(rank, -1) > number) for rank in ranks)
