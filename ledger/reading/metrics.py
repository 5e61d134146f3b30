"""Reading the values that `log` was given, with one row for each batch or for each sample."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.errors import LedgerError
from ledger.format.tables import BATCHES, METRICS
from ledger.reading.flat import Flat
from ledger.reading.history import History, Selection, empty
from ledger.reading.samples import PLACE, placed_sample_rows, sample_source

METRIC_COLUMNS = ("attempt", *PLACE, "name", "value", "values")


def metric_names(history: History) -> list[str]:
    pieces = (rows for task in history.tasks(METRICS, columns=["name"]) for rows in task.read())
    return sorted({name for rows in pieces for name in pc.unique(rows["name"]).to_pylist()})


def scan_metrics(
    history: History, selection: Selection, name: str | None = None, columns: Sequence[str] = METRIC_COLUMNS
) -> Iterator[pa.Table]:
    if name is not None and not (isinstance(name, str) and name.encode(errors="replace").decode() == name):
        raise LedgerError(f"name must be the name of a logged value, such as 'loss', not {name!r}.")
    found = 0
    for rows in history.pieces(METRICS, columns, selection):
        rows = rows if name is None else rows.filter(pc.equal(rows["name"], name))
        found += len(rows)
        yield rows
    if name is not None and not found and name not in (names := metric_names(history)):
        logged = f"It has {', '.join(map(repr, names))}." if names else "Call loader.log(loss=loss) in the loop."
        raise LedgerError(f"{history.path} has no logged value named {name!r}. {logged}")


def scan_sample_metrics(history: History, selection: Selection, name: str | None = None) -> Iterator[pa.Table]:
    """One row for each value that was logged for a single sample."""
    scalars = per_sample = 0
    for rows in scan_metrics(history, selection, name, [*METRIC_COLUMNS, "serial"]):
        scalars += rows["values"].null_count
        rows = rows.filter(rows["values"].is_valid())
        per_sample += len(rows)
        values = Flat.of(rows["values"])
        batches = batches_behind(history, rows, selection.superseded)
        check_fit(history, rows, batches)
        samples, sample = placed_sample_rows(history, batches)
        samples = samples.append_column("name", rows["name"].take(values.rows()[sample]))
        yield samples.append_column("value", pa.array(values.values[sample], pa.float64()))
    if scalars and not per_sample:
        raise LedgerError(
            f"{history.path} has one value per batch there, none per sample. "
            "Log a tensor with one value per sample, such as a loss with reduction='none'."
        )


def check_fit(history: History, metrics: pa.Table, batches: pa.Table) -> None:
    """Raise unless each row has a value for each sample of its batch."""
    if not pc.list_value_length(metrics["values"]).equals(pc.list_value_length(batches["indices"])):
        raise LedgerError(f"{history.path} is damaged: its values do not fit their batches. Restore it from a copy.")


def batches_behind(history: History, metrics: pa.Table, superseded: bool = False) -> pa.Table:
    """For each row of `metrics`, the batch that it was logged for."""
    if not len(metrics):
        return empty(BATCHES, sample_source(history), superseded)
    steps, wanted = np.unique(metrics["step"].to_numpy()), _identity(metrics)
    span, pieces = range(steps[0], steps[-1] + 1), []
    for task in history.tasks(BATCHES, step=span, columns=sample_source(history), superseded=superseded):
        if ((steps >= task.first_step) & (steps <= task.last_step)).any():
            pieces += [rows.filter(np.isin(rows["step"].to_numpy(), steps)) for rows in task.read()]
    if pieces:
        # A peek has the serial of the batch that took its place, and a lower `seq`.
        batches = pa.concat_tables(pieces).sort_by([("seq", "descending")])
        at = pc.index_in(wanted, _identity(batches).combine_chunks())
        if not at.null_count:
            return batches.take(at)
    raise LedgerError(
        f"{history.path} has values between steps {steps[0]} and {steps[-1]} whose batches it lacks. "
        "Run `ledger verify` on it."
    )


def _identity(rows: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(*(rows[name].cast(pa.string()) for name in ("attempt", "rank", "serial")), " ")
