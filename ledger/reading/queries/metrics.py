"""Reading the values that `log` was given, with one row for each batch or for each sample."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Bools, Floats
from ledger.errors import CannotRank, LedgerError
from ledger.format.tables import BATCHES, METRICS
from ledger.format.watched import TIMINGS
from ledger.reading.numbers.flat import Flat, as_singletons
from ledger.reading.queries.joins import StepCursor, check_fit, match_batches
from ledger.reading.queries.samples import PLACE, placed_sample_rows, sample_source
from ledger.reading.scan.history import History, Selection
from ledger.reading.scan.key_values import KEY_VALUES, values_of_keys

METRIC_COLUMNS = ("attempt", *PLACE, "name", "value", "values")


def check_name(name: object) -> None:
    """Raise unless it is a text that a logged value can have as its name."""
    if not (isinstance(name, str) and name.encode(errors="replace").decode() == name):
        raise LedgerError(f"name must be the name of a logged value, such as 'loss', not {name!r}.")


def badness(values: Floats) -> Floats:
    """The values for sorting from best to worst. One that is not finite is worse than all that are."""
    return np.where(np.isfinite(values), values, np.inf)


def metric_names(history: History, superseded: bool = False) -> list[str]:
    pieces = (rows for task in history.tasks(METRICS, columns=["name"], superseded=superseded) for rows in task.read())
    return sorted({name for rows in pieces for name in pc.unique(rows["name"]).to_pylist()})


def without_timings(history: History, names: Sequence[str]) -> list[str]:
    """A watched job has a time and a wait for each batch, which say nothing about its samples."""
    return [name for name in names if not (history.is_watched and name in TIMINGS)]


def scan_metrics(
    history: History, selection: Selection, name: str | None = None, columns: Sequence[str] = METRIC_COLUMNS
) -> Iterator[pa.Table]:
    """One row for each batch and name, in pieces. It is an error if `name` was never logged in the history."""
    if name is not None:
        check_name(name)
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
    """One row for each value that was logged for a single sample, or for each key of a pack."""
    for rows, batches in scan_sample_values(history, selection, name):
        samples, sample = placed_sample_rows(history, batches)
        samples = samples.append_column("name", rows["name"].take(Flat.of(rows["values"]).rows()[sample]))
        yield samples.append_column("value", pa.array(values_of_keys(rows, sample)))


def scan_sample_values(history: History, selection: Selection, name: str | None) -> Iterator[tuple[pa.Table, pa.Table]]:
    """In pieces of whole steps: the rows that have a value for each sample, and the batch behind each of them."""
    columns, scalars, per_sample = [*sample_source(history), "serial", "seq"], 0, 0
    batches, names = StepCursor(history.pieces(BATCHES, columns, selection)), set[str]()
    for rows in scan_metrics(history, selection, name, [*METRIC_COLUMNS, "serial", KEY_VALUES.name]):
        scalars += rows["values"].null_count
        names.update(pc.unique(rows["name"].filter(rows["values"].is_valid())).to_pylist())
        if rows["values"].null_count:
            rows = rows.filter(_may_be_per_sample(history, rows, names))
        behind = match_batches(history, rows, batches.take(rows))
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
    """Which rows may hold a value for each sample, even if they hold a scalar.

    A loop that squeezes its losses logs a scalar for a batch of one. So a row stays if its attempt has a batch size of
    one, or if its name is among `names`, which have had a value for each sample in other batches.
    """
    attempts = rows["attempt"].to_numpy()
    alone = [number for number in np.unique(attempts).tolist() if history.snapshot.attempt(number).batch_size == 1]
    return np.asarray(np.isin(attempts, alone) | pc.is_in(rows["name"], pa.array(names, pa.string())).to_numpy())


def _with_single_values(rows: pa.Table, batches: pa.Table) -> tuple[pa.Table, pa.Table]:
    """Where a batch has one sample, its value is that of the sample. Other values of whole batches are left out."""
    singles = as_singletons(rows["value"].to_numpy())
    is_single = pc.and_(rows["values"].is_null(), pc.equal(pc.list_value_length(batches["indices"]), 1))
    values = pc.if_else(is_single, singles, rows["values"])
    rows = rows.set_column(rows.column_names.index("values"), "values", values)
    return rows.filter(values.is_valid()), batches.filter(values.is_valid())
