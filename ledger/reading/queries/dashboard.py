"""What a dashboard shows of a history: losses, waits for data, and the samples behind spikes.

A number is for a stretch of steps, and stands at the stretch's last step, where frameworks log their own means.
"""

import time
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Floats, Ints
from ledger.errors import check_int
from ledger.format.tables import METRICS, PACES
from ledger.format.watched import TIMINGS
from ledger.reading.queries.cards import Fill, main_name
from ledger.reading.queries.metrics import metric_names, scan_metrics, without_timings
from ledger.reading.queries.sources import how_to_log, sources_by
from ledger.reading.queries.spike_texts import spike_texts
from ledger.reading.queries.spikes import find_spikes, highest
from ledger.reading.queries.step_numbers import logged_numbers
from ledger.reading.scan.gaps import warn_of_gaps
from ledger.reading.scan.history import History, Selection
from ledger.reading.scan.sources import has_sources
from ledger.reading.text.wording import visible

_POINTS, _MOST_SOURCES, _MOST_SPIKES = 1000, 100, 100
_WAIT = "wait for data/seconds"
_ROWS = pa.schema([("step", pa.int64()), ("name", pa.string()), ("value", pa.float64()), ("text", pa.string())])


class Dashboard(NamedTuple):
    """The table has `step`, `time`, `name`, and a `value` or a `text`. The notes say what it lacks."""

    table: pa.Table
    notes: list[str]


def dashboard(
    history: History, name: str | None, every: int | None, step_offset: int | None, fill: Fill | None = None
) -> Dashboard:
    every = max(1, -(-len(history.steps) // _POINTS)) if every is None else check_int("every", every, 1)
    step_offset = None if step_offset is None else check_int("step_offset", step_offset)
    if name is None:
        name = main_name(without_timings(history, metric_names(history)))
    warn_of_gaps(history)
    stretches, notes = _Stretches(history.steps, every), list[str]()
    pieces = [_ROWS.empty_table(), *_waits(history, stretches)]
    if has_sources(history):
        pieces += _by_source(history, name, stretches, notes)
    if name is not None:
        pieces += _means(history, name, stretches), _spikes(history, name, fill, notes)
    rows = pa.concat_tables(pieces).sort_by("step")
    steps = rows["step"].to_numpy()
    numbers = logged_numbers(history, steps) if step_offset is None else steps + step_offset
    return Dashboard(rows.set_column(0, "step", [numbers]).add_column(1, "time", [_times(history, steps)]), notes)


class _Stretches(NamedTuple):
    """Each begins at a multiple of `every`."""

    steps: range
    every: int

    def ends(self, steps: Ints) -> Ints:
        return np.asarray(np.minimum(steps - steps % self.every + self.every, self.steps.stop) - 1)

    def sums(self, pieces: Iterable[pa.Table], columns: list[str], by: list[str]) -> pa.Table:
        """The sums of those columns, for each stretch and each value in `by`. There must be a piece."""

        def added(rows: pa.Table) -> pa.Table:
            found = rows.group_by(["step", *by], use_threads=False).aggregate([(name, "sum") for name in columns])
            return found.rename_columns([name.removesuffix("_sum") for name in found.column_names])

        moved = (
            rows.drop_columns("step").append_column("step", [self.ends(rows["step"].to_numpy())]) for rows in pieces
        )
        return added(pa.concat_tables(map(added, moved)))


def _numbers(name: str, steps: npt.ArrayLike, values: npt.ArrayLike) -> pa.Table:
    count = np.size(steps)
    return pa.table([steps, pa.repeat(visible(name), count), values, pa.nulls(count, pa.string())], schema=_ROWS)


def _means(history: History, name: str, stretches: _Stretches) -> pa.Table:
    pieces = scan_metrics(history, Selection(), name, ["step", "name", "value"])
    sums = stretches.sums(
        (rows.append_column("count", [np.ones(len(rows))]) for rows in pieces), ["value", "count"], []
    )
    return _numbers(f"mean/{name}", sums["step"], pc.divide(sums["value"], sums["count"]))


def _by_source(history: History, name: str | None, stretches: _Stretches, notes: list[str]) -> Iterator[pa.Table]:
    found = sources_by(history, stretches.every)
    assert found.starts is not None
    ends, totals, sums = stretches.ends(found.starts), found.samples.sum(axis=0), found.logged.get(name or "")
    if name is not None and name in found.mixed:
        notes.append(how_to_log([name]))
    if len(found.names) > _MOST_SOURCES:
        notes.append(
            f"These are the {_MOST_SOURCES} largest of {len(found.names):,} sources. `ledger sources` has all."
        )
    for at in np.sort(np.argsort(-found.samples.sum(axis=1), kind="stable")[:_MOST_SOURCES]):
        source, known = found.names[at] or "(none)", totals > 0
        yield _numbers(f"share by source/{source}", ends[known], found.samples[at, known] / totals[known])
        if sums is not None:
            known = sums.weight[at] > 0
            yield _numbers(f"{name} by source/{source}", ends[known], sums.total[at, known] / sums.weight[at, known])


def _waits(history: History, stretches: _Stretches) -> Iterator[pa.Table]:
    """The seconds for each step, on the rank that waited longest: the others wait for that one."""
    pieces = _logged_waits(history) if history.is_watched else _noted_waits(history)
    sums = stretches.sums(pieces, ["seconds", "steps"], ["rank"])
    each = sums.append_column("wait", [sums["seconds"].to_numpy() / np.maximum(1, sums["steps"].to_numpy())])
    longest = each.group_by("step", use_threads=False).aggregate([("wait", "max")])
    yield _numbers(_WAIT, longest["step"], longest["wait_max"])


def _logged_waits(history: History) -> Iterator[pa.Table]:
    for rows in history.pieces(METRICS, ["step", "rank", "name", "value"], Selection()):
        waits = rows.filter(pc.equal(rows["name"], TIMINGS[1]))
        sums = waits.group_by(["step", "rank"], use_threads=False).aggregate([("value", "sum")])
        yield (
            sums.select(["step", "rank"])
            .append_column("seconds", sums["value_sum"])
            .append_column("steps", [np.ones(len(sums))])
        )


def _noted_waits(history: History) -> Iterator[pa.Table]:
    for rows in history.pieces(PACES, ["step", "rank", "steps", "waited"], Selection(step=history.steps)):
        measured = rows.filter(rows["waited"].is_valid())
        yield measured.append_column("seconds", [measured["waited"].to_numpy() / 1000])


def _spikes(history: History, name: str, fill: Fill | None, notes: list[str]) -> pa.Table:
    """Each has a name of its own, since TensorBoard keeps only ten texts of one name."""
    spikes = highest(found := find_spikes(history, name), _MOST_SPIKES)
    if len(spikes) < len(found):
        notes.append(f"These are the {len(spikes)} highest of {len(found):,} spikes. `ledger spikes` has all.")
    names = [f"spikes in {visible(name)}/{number:03d}" for number in range(1, len(spikes) + 1)]
    texts = spike_texts(history, spikes, name, fill)
    return pa.table([spikes["step"], names, pa.nulls(len(spikes), pa.float64()), texts], schema=_ROWS)


def _times(history: History, steps: Ints) -> Floats:
    """In seconds since 1970, from the ranks' notes of their pace. Where there are none, it is the attempt's start."""
    times = np.full(len(steps), time.time())
    notes = history.read(PACES, rank=0, columns=["attempt", "step", "time"])
    for attempt, _ in history.ancestors:
        own, since = notes.filter(pc.equal(notes["attempt"], attempt.number)), steps >= attempt.first_step
        if len(own):
            times[since] = np.interp(steps[since], own["step"].to_numpy(), own["time"].to_numpy() / 1000)
        else:
            times[since] = datetime.fromisoformat(attempt.started).timestamp()
    return times
