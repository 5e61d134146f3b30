"""What the record says about a spike: how high it is, and which samples came before it."""

import math

import numpy as np
import pyarrow as pa

from ledger.arrays import Floats
from ledger.errors import CannotRank, LedgerError
from ledger.reading.queries.metrics import badness, scan_metrics
from ledger.reading.queries.sample_values import heading, scan_samples_with_values
from ledger.reading.scan.history import History, Selection

Name = int | str
"""A sample's recorded key, or else its index."""

_USUAL_STEPS, _SCATTERS, _LEAST_RISE = 30, 3, 0.15


def threshold_of(history: History, name: str, start: int, step: int) -> float:
    """The value above which a trial has the spike: clearly above the usual ones, and at most halfway to the spike's."""
    steps = range(max(history.steps.start, start - _USUAL_STEPS), step + 1)
    rows = pa.concat_tables(scan_metrics(history, Selection(step=steps), name, ["step", "name", "value"]))
    found, at = np.unique(rows["step"].to_numpy(), return_inverse=True)
    means = badness(np.bincount(at, rows["value"].to_numpy()) / np.bincount(at))
    if not len(found) or found[-1] != step or not len(earlier := means[:-1][np.isfinite(means[:-1])]):
        raise LedgerError(f"{history.path} has no {name!r} at step {step} and before it. Pass threshold=.")
    # The steps just before may be on the spike's way up.
    usual = min(float(np.median(earlier[-_USUAL_STEPS:])), float(np.median(earlier)))
    if not means[-1] > usual:
        raise LedgerError(
            f"Step {step} is no spike: its {name} is {means[-1]:.4g}, and {usual:.4g} is usual. `ledger spikes` lists "
            "the steps that are. To judge by another value, pass threshold=."
        )
    scatter = float(np.median(np.abs(np.diff(earlier)))) if len(earlier) > 1 else 0.0
    return usual + min((float(means[-1]) - usual) / 2, max(_SCATTERS * scatter, _LEAST_RISE * abs(usual)))


def rows_of(history: History, name: str, steps: range) -> pa.Table:
    """One for each sample or key of those steps, with its value of `name`, or a null."""
    if history.is_stream and not history.records_keys:
        raise CannotRank(f"{history.path} is of a stream without keys, so nothing names its samples. Use key_of=.")
    return pa.concat_tables(scan_samples_with_values(history, Selection(step=steps), [name]))


def ranked(history: History, name: str, rows: pa.Table) -> list[Name]:
    """By how far a sample's value stood above that of its step, then by the value, and then the latest first."""
    step, values = rows["step"].to_numpy(), rows[heading(name)].fill_null(0).to_numpy()
    values = np.minimum(badness(values), np.finfo(np.float32).max)
    order = np.lexsort([-step, -values, _step_medians(step, values) - values])
    indices = rows["index"].take(order).to_pylist()
    keys = rows["key"].take(order).to_pylist() if history.records_keys else [None] * len(order)
    return list(dict.fromkeys(index if key is None else key for index, key in zip(indices, keys, strict=True)))


def packs_of(history: History, rows: pa.Table) -> list[list[Name]]:
    """The keys of each sample that has several."""
    if not history.records_keys:
        return []
    keys = rows.group_by(["step", "rank", "batch", "index"]).aggregate([("key", "list")])["key_list"]
    return [pack for pack in keys.to_pylist() if len(pack) > 1]


def _step_medians(step: np.ndarray, values: Floats) -> Floats:
    parts = np.split(values, np.flatnonzero(np.diff(step)) + 1)
    return np.repeat([np.median(part) if len(part) else math.nan for part in parts], list(map(len, parts)))
