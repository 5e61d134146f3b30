"""Reading the values that `log` was given, with one row for each batch or for each sample."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Bools, Ints
from ledger.errors import CannotRank, LedgerError
from ledger.format.tables import BATCHES, METRICS, Table
from ledger.reading.flat import Flat
from ledger.reading.history import History, Selection, empty
from ledger.reading.samples import PLACE, placed_sample_rows, sample_source

METRIC_COLUMNS = ("attempt", *PLACE, "name", "value", "values")
_IDENTITY = "attempt", "rank", "serial"


def metric_names(history: History, superseded: bool = False) -> list[str]:
    pieces = (rows for task in history.tasks(METRICS, columns=["name"], superseded=superseded) for rows in task.read())
    return sorted({name for rows in pieces for name in pc.unique(rows["name"]).to_pylist()})


def scan_metrics(
    history: History, selection: Selection, name: str | None = None, columns: Sequence[str] = METRIC_COLUMNS
) -> Iterator[pa.Table]:
    if name is not None and not (isinstance(name, str) and name.encode(errors="replace").decode() == name):
        raise LedgerError(f"name must be the name of a logged value, such as 'loss', not {name!r}.")
    found = 0
    for rows in history.pieces(METRICS, columns, selection):
        if name is not None and not pc.all(is_named := pc.equal(rows["name"], name)).as_py():
            rows = rows.filter(is_named)
        found += len(rows)
        yield rows
    if name is not None and not found and name not in (names := metric_names(history)):
        logged = f"It has {', '.join(map(repr, names))}." if names else "Call loader.log(loss=loss) in the loop."
        raise LedgerError(f"{history.path} has no logged value named {name!r}. {logged}")


def scan_sample_metrics(history: History, selection: Selection, name: str | None = None) -> Iterator[pa.Table]:
    """One row for each value that was logged for a single sample."""
    for rows, batches in scan_sample_values(history, selection, name):
        values = Flat.of(rows["values"])
        samples, sample = placed_sample_rows(history, batches)
        samples = samples.append_column("name", rows["name"].take(values.rows()[sample]))
        yield samples.append_column("value", pa.array(values.values[sample], pa.float64()))


def scan_sample_values(history: History, selection: Selection, name: str | None) -> Iterator[tuple[pa.Table, pa.Table]]:
    """In pieces of whole steps: the rows that have a value for each sample, and the batch behind each of them."""
    columns, scalars, per_sample = [*sample_source(history), "serial", "seq"], 0, 0
    batches, names = StepCursor(history.pieces(BATCHES, columns, selection)), set[str]()
    for rows in scan_metrics(history, selection, name, [*METRIC_COLUMNS, "serial"]):
        scalars += rows["values"].null_count
        names.update(pc.unique(rows["name"].filter(rows["values"].is_valid())).to_pylist())
        if rows["values"].null_count:
            rows = rows.filter(_may_be_per_sample(history, rows, names))
        behind = _behind(history, rows, batches.take(rows))
        if rows["values"].null_count:
            rows, behind = _with_single_values(rows, behind)
        per_sample += len(rows)
        check_fit(history, rows, behind)
        yield rows, behind
    if scalars and not per_sample:
        logged = name or "loss"
        raise CannotRank(
            f"{history.path} has one value per batch there, none per sample. Log a tensor with one value per sample, "
            f"as in loader.log({logged}=losses) with a loss of reduction='none'. For steps that are trained already, "
            "log it while you loop over ledger.replay(loader, path, into=OTHER), and ask OTHER."
        )


def _may_be_per_sample(history: History, rows: pa.Table, names: set[str]) -> Bools:
    """`names` have had a value for each sample. A loop that squeezes such values logs a scalar for a batch of one."""
    attempts = rows["attempt"].to_numpy()
    alone = [number for number in np.unique(attempts).tolist() if history.snapshot.attempt(number).batch_size == 1]
    return np.asarray(np.isin(attempts, alone) | pc.is_in(rows["name"], pa.array(names, pa.string())).to_numpy())


def _with_single_values(rows: pa.Table, batches: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Where a batch has one sample, its value is that of the sample. Other values of whole batches are left out."""
    singles = pa.ListArray.from_arrays(np.arange(len(rows) + 1, dtype=np.int32), rows["value"].to_numpy())
    is_single = pc.and_(rows["values"].is_null(), pc.equal(pc.list_value_length(batches["indices"]), 1))
    values = pc.if_else(is_single, singles, rows["values"])
    rows = rows.set_column(rows.column_names.index("values"), "values", values)
    return rows.filter(values.is_valid()), batches.filter(values.is_valid())


class StepCursor:
    """Follows one scan through the steps of another, holding no more than it must. Each gives at least one piece."""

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


def check_fit(history: History, metrics: pa.Table, batches: pa.Table) -> None:
    """Raise unless each row has a value for each sample of its batch."""
    if not pc.list_value_length(metrics["values"]).equals(pc.list_value_length(batches["indices"])):
        raise LedgerError(f"{history.path} is damaged: its values do not fit their batches. Restore it from a copy.")


def batches_behind(history: History, metrics: pa.Table, superseded: bool = False) -> pa.Table:
    """For each row of `metrics`, the batch that it was logged for."""
    if not len(metrics):
        return empty(BATCHES, sample_source(history), superseded)
    steps = np.unique(metrics["step"].to_numpy())
    return _behind(
        history, metrics, rows_at(history, BATCHES, steps, [*sample_source(history), "serial", "seq"], superseded)
    )


def rows_at(history: History, table: Table, steps: Ints, columns: Sequence[str], superseded: bool = False) -> pa.Table:
    """The rows of a few steps, which are sorted. Only the files that may have one are read."""
    span, pieces = range(steps[0], steps[-1] + 1) if len(steps) else range(0), [empty(table, columns, superseded)]
    for task in history.tasks(table, step=span, columns=columns, superseded=superseded):
        if np.searchsorted(steps, task.first_step) < np.searchsorted(steps, task.last_step, "right"):
            for rows in task.read():
                pieces.append(rows.select(pieces[0].column_names).filter(np.isin(rows["step"].to_numpy(), steps)))
    return pa.concat_tables(pieces)


def _behind(history: History, metrics: pa.Table, batches: pa.Table) -> pa.Table:
    if all(metrics[name].equals(batches[name]) for name in _IDENTITY):
        return batches
    # A peek has the serial of the batch that took its place, and a lower `seq`.
    newest_first = np.argsort(-batches["seq"].to_numpy(), kind="stable")
    at = pc.index_in(batch_ids(metrics), batch_ids(batches).take(newest_first))
    if at.null_count:
        step = metrics["step"].filter(at.is_null())[0]
        raise LedgerError(f"{history.path} has values at step {step} whose batch it lacks. Run `ledger verify` on it.")
    return batches.take(newest_first[at.to_numpy()])


def batch_ids(rows: pa.Table, names: Sequence[str] = _IDENTITY) -> pa.Array:
    """What tells each row's batch from all others, as one column."""
    words = np.column_stack([rows[name].to_numpy() for name in names])
    return pa.Array.from_buffers(pa.binary(8 * len(names)), len(rows), [None, pa.py_buffer(words)])
