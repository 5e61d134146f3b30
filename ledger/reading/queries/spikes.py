"""Finding the steps where a logged value jumped or was not finite.

A step's value is that of its worst batch. It is compared with the median of the steps just before it, which
follows a falling loss, in units of how much such comparisons scatter nearby. Positive values are compared as
ratios, since a loss's noise shrinks with the loss and has a long upper tail.
"""

import math
from collections.abc import Iterator
from numbers import Real

import numpy as np
import numpy.typing as npt
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from ledger.arrays import Bools, Floats
from ledger.errors import LedgerError
from ledger.reading.numbers.flat import Flat, group_starts
from ledger.reading.queries.joins import batches_behind, check_fit
from ledger.reading.queries.metrics import METRIC_COLUMNS, badness, check_name, scan_metrics
from ledger.reading.queries.samples import PLACE, by_rows, index_now
from ledger.reading.scan.history import History, Selection
from ledger.reading.scan.key_values import KEY_VALUES, finest_values, values_of_keys
from ledger.reading.scan.row_keys import keys_of_rows

THRESHOLD = 5.0
_RECENT = 15
"""Steps that make the baseline."""
_BLOCK = 256
"""Steps that are judged together, against the scatter in their block and the one before."""
_FEWEST = 8
"""With fewer steps than this, the scatter is not known, and nothing counts as a jump."""
_LEAST_SCATTER = 0.01
"""Relative to the value, so that a nearly constant one does not jump by its rounding."""
_MAD_TO_SIGMA = 1.4826
_COLUMNS = (*METRIC_COLUMNS, "serial", KEY_VALUES.name)


def find_spikes(history: History, name: str, threshold: float = THRESHOLD) -> pa.Table:
    """The spikes, with the attempt, serial and per-sample values of each one's batch."""
    if isinstance(threshold, bool) or not isinstance(threshold, Real) or not threshold > 0:
        raise LedgerError(f"threshold must be a number above 0, not {threshold!r}.")
    check_name(name)
    jumps, failures = _Jumps(threshold), _Failures()
    for rows in scan_metrics(history, Selection(), name, _COLUMNS):
        worst = _worst_of_each_step(rows)
        finite = np.isfinite(worst["value"].to_numpy())
        jumps.take(worst.filter(finite))
        failures.take(worst, finite, rows)
    found = pa.concat_tables([*jumps.finish(), *failures.finish()]).sort_by("step")
    return _with_worst_sample(history, found)


def spikes(history: History, name: str, threshold: float = THRESHOLD) -> pa.Table:
    return find_spikes(history, name, threshold).drop_columns(["attempt", "serial", "values"])


def highest(found: pa.Table, most: int) -> pa.Table:
    """Those with the highest scores, in the order of their steps."""
    return found.sort_by([("score", "descending")])[:most].sort_by("step")


def _worst_of_each_step(rows: pa.Table) -> pa.Table:
    step = rows["step"].to_numpy()
    # Of several that are not finite, the first to be received may have caused the others.
    order = np.lexsort((rows["serial"].to_numpy(), -badness(rows["value"].to_numpy()), step))
    return rows.take(order[group_starts(step)])


def _spike_rows(rows: pa.Table, last_step: npt.ArrayLike, baseline: Floats | None, score: Floats) -> pa.Table:
    rows = rows.append_column("last_step", pa.array(last_step, pa.int64()))
    usual = pa.nulls(len(rows), pa.float64()) if baseline is None else pa.array(baseline)
    return rows.append_column("baseline", usual).append_column("score", pa.array(score))


class _Jumps:
    """Finds spikes among finite values. It judges blocks of a fixed size, so the files' sizes do not matter."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._waiting: list[pa.Table] = []
        self._values: Floats = np.empty(0)
        self._baselines: Floats = np.empty(0)
        self._found: list[pa.Table] = []

    def take(self, rows: pa.Table) -> None:
        rows = pa.concat_tables([*self._waiting, rows])
        whole = len(rows) - len(rows) % _BLOCK
        self._waiting = [rows[whole:].combine_chunks()]
        self._judge(rows[:whole])

    def finish(self) -> list[pa.Table]:
        self._judge(self._waiting.pop())
        return self._found

    def _judge(self, rows: pa.Table) -> None:
        values = rows["value"].to_numpy()
        baselines, scores = np.empty(len(rows)), np.empty(len(rows))
        for start in range(0, len(rows), _BLOCK):
            block = slice(start, start + _BLOCK)
            baselines[block], scores[block] = self._score(values[block])
        at = np.flatnonzero((scores > self._threshold) & (values > baselines))
        self._found.append(_spike_rows(rows.take(at), rows["step"].to_numpy()[at], baselines[at], scores[at]))

    def _score(self, values: Floats) -> tuple[Floats, Floats]:
        baselines = _recent_medians(self._values[-_RECENT:], values)
        context, usual = np.concatenate([self._values, values]), np.concatenate([self._baselines, baselines])
        self._values, self._baselines = values.copy(), baselines
        if len(context) < _FEWEST:
            return baselines, np.zeros(len(values))
        with np.errstate(all="ignore"):
            if min(context.min(), usual.min()) > 0:
                rise, least = np.log(context) - np.log(usual), _LEAST_SCATTER
            else:
                rise, least = context - usual, _LEAST_SCATTER * _typical_size(context)
            rise -= np.median(rise)
            # Scatter that is measured on few steps can be far too small by chance.
            scatter = _MAD_TO_SIGMA * np.median(np.abs(rise)) * (1 + _FEWEST / len(context))
            return baselines, rise[-len(values) :] / max(scatter, least)


def _typical_size(values: Floats) -> float:
    sizes = np.abs(values[values != 0])
    return float(np.median(sizes)) if len(sizes) else math.inf


def _recent_medians(before: Floats, values: Floats) -> Floats:
    """For each value, the median of those just before it. The run's first value stands for itself."""
    series = np.concatenate([before, values])
    early = [np.median(series[: max(1, at)]) for at in range(len(before), min(_RECENT, len(series)))]
    if len(series) <= _RECENT:
        return np.array(early)
    return np.concatenate([early, np.sort(sliding_window_view(series[:-1], _RECENT))[:, _RECENT // 2]])


class _Failures:
    """Finds values that are not finite. Steps in a row without any finite value count as one spike."""

    def __init__(self) -> None:
        self._failing = False
        self._starts: list[pa.Table] = []
        self._last_steps: list[int] = []

    def take(self, worst: pa.Table, finite: Bools, rows: pa.Table) -> None:
        """`worst` has the worst of `rows` for each step, and `finite` says which of those are finite."""
        if finite.all():
            if len(finite):
                self._failing = False
            return
        step, each = worst["step"].to_numpy(), Flat.of(finest_values(rows))
        has_finite = np.isfinite(rows["value"].to_numpy())
        has_finite[each.rows()[np.isfinite(each.values)]] = True
        follows = np.concatenate([[self._failing], ~finite[:-1]])
        goes_on = follows & ~np.isin(step, rows["step"].to_numpy()[has_finite])
        for at in np.flatnonzero(~finite).tolist():
            if not goes_on[at]:
                self._last_steps.append(0)
            self._last_steps[-1] = int(step[at])
        self._starts.append(worst.filter(~finite & ~goes_on))
        self._failing = not finite[-1]

    def finish(self) -> Iterator[pa.Table]:
        if self._starts:
            rows = pa.concat_tables(self._starts)
            yield _spike_rows(rows, self._last_steps, None, np.full(len(rows), np.inf))


def _with_worst_sample(history: History, found: pa.Table) -> pa.Table:
    per_sample = found["values"].is_valid()
    logged = found.filter(per_sample)
    batches = batches_behind(history, logged)
    check_fit(history, logged, batches)
    flat = Flat.of(batches["indices"])
    index, sample, value = np.full(len(found), -1), np.full(len(found), -1), np.zeros(len(found))
    for row, start, each in zip(
        np.flatnonzero(per_sample.to_numpy()), flat.offsets[:-1], logged["values"], strict=True
    ):
        at = int(np.argmax(badness(each.values.to_numpy())))
        index[row], sample[row], value[row] = flat.values[start + at], start + at, each[at].as_py()
    table = found.select(["attempt", "serial", "values", *PLACE, "value", "baseline", "score", "last_step"])
    table = table.append_column("index", pa.array(index, mask=index < 0))
    names = {}
    if history.has_keys:
        keys, worst = keys_of_rows(history, batches), pa.array(sample, mask=sample < 0)
        worst_first = np.lexsort((-badness(values_of_keys(logged, keys.sample)), keys.sample))
        keys = keys._replace(keys=keys.keys.take(worst_first))
        names = {"key": keys.keys.take(keys.firsts()).take(worst)}
        names |= {"keys": keys.by_sample().take(worst)} if history.records_keys else {}
    for name, column in (names | index_now(history, index, found["attempt"].to_numpy())).items():
        table = table.append_column(name, column)
    return by_rows(history, table).append_column("sample_value", pa.array(value, mask=index < 0))
