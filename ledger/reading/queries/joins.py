"""Matching the rows of one table with those of another, such as logged values with the batches that they are for."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Ints
from ledger.errors import LedgerError
from ledger.format.tables import BATCHES, Table
from ledger.reading.numbers.flat import list_lengths
from ledger.reading.queries.samples import sample_source
from ledger.reading.scan.history import History, empty
from ledger.reading.scan.key_values import KEY_VALUES
from ledger.reading.scan.snapshot import ScanTask

BATCH_ID = "attempt", "rank", "serial"
"""The columns that tell a batch from all others."""


class StepCursor:
    """Reads one scan in step with another, so that neither has to be held whole. `pieces` must not be empty."""

    def __init__(self, pieces: Iterator[pa.Table]) -> None:
        self._pieces, self._held = pieces, next(pieces)

    def take(self, leader: pa.Table) -> pa.Table:
        """The rows at the steps that `leader` has. Those before them are passed over for good."""
        steps, found = np.unique(leader["step"].to_numpy()), [self._held[:0]]
        while len(steps):
            own = self._held["step"].to_numpy()
            edge = int(np.searchsorted(own, steps[-1], "right"))
            due, self._held, wanted = self._held[:edge], self._held[edge:], np.isin(own[:edge], steps)
            found.append(due if wanted.all() else due.filter(wanted))
            if len(self._held) or (coming := next(self._pieces, None)) is None:
                break
            self._held = coming
        return pa.concat_tables(found)


def rows_at(history: History, table: Table, steps: Ints, columns: Sequence[str], superseded: bool = False) -> pa.Table:
    """The rows of a few scattered steps, which must be sorted. Only the files that may have one are read."""

    def read(task: ScanTask) -> Iterator[pa.Table]:
        return filter(len, (rows.filter(np.isin(rows["step"].to_numpy(), steps)) for rows in task.read()))

    def narrow(tasks: list[ScanTask]) -> list[ScanTask]:
        return [
            task._replace(read=partial(read, task))
            for task in tasks
            if np.searchsorted(steps, task.first_step) < np.searchsorted(steps, task.last_step, "right")
        ]

    span = range(steps[0], steps[-1] + 1) if len(steps) else range(0)
    pieces = history.scan(table, step=span, columns=columns, superseded=superseded, narrow=narrow)
    return pa.concat_tables([empty(table, columns, superseded), *pieces])


def batches_behind(history: History, metrics: pa.Table) -> pa.Table:
    """Read, for each row of `metrics`, the batch that it was logged for."""
    if not len(metrics):
        return empty(BATCHES, sample_source(history))
    steps, columns = np.unique(metrics["step"].to_numpy()), [*sample_source(history), "serial", "seq"]
    return match_batches(history, metrics, rows_at(history, BATCHES, steps, columns))


def match_batches(history: History, metrics: pa.Table, batches: pa.Table) -> pa.Table:
    """Pick from `batches`, for each row of `metrics`, the one that it was logged for."""
    if all(metrics[name].equals(batches[name]) for name in BATCH_ID):
        return batches
    # A peek has the serial of the batch that took its place, and a lower `seq`.
    newest_first = np.argsort(-batches["seq"].to_numpy(), kind="stable")
    at = pc.index_in(batch_ids(metrics), batch_ids(batches).take(newest_first))
    if at.null_count:
        step = metrics["step"].filter(at.is_null())[0]
        raise LedgerError(f"{history.path} has values at step {step} whose batch it lacks. Run `ledger verify` on it.")
    return batches.take(newest_first[at.to_numpy()])


def check_fit(history: History, metrics: pa.Table, batches: pa.Table) -> None:
    """Raise unless each row has a value for each sample of its batch, and for each key or for none."""
    fits = pc.list_value_length(metrics["values"]).equals(pc.list_value_length(batches["indices"]))
    if KEY_VALUES.name in metrics.column_names and (by_key := list_lengths(metrics[KEY_VALUES.name])).any():
        fits &= "keys" in batches.column_names and (by_key == list_lengths(batches["keys"]))[by_key > 0].all()
    if not fits:
        raise LedgerError(f"{history.path} is damaged: its values do not fit their batches. Restore it from a copy.")


def batch_ids(rows: pa.Table, names: Sequence[str] = BATCH_ID) -> pa.Array:
    """The named columns packed into one binary column, since Arrow's `is_in` and `index_in` compare only one."""
    words = np.column_stack([rows[name].to_numpy() for name in names])
    return pa.Array.from_buffers(pa.binary(8 * len(names)), len(rows), [None, pa.py_buffer(words)])
