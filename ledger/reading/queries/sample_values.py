"""Adding to rows of samples a column for each logged name, for `find --values` and `export --rows values`.

A value that was logged for a whole batch stands at each of its samples, and a pack's at each of its keys.
"""

from collections.abc import Container, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.errors import LedgerError
from ledger.format.storage import RESTORE
from ledger.format.tables import BATCHES, METRICS
from ledger.reading.numbers.flat import Flat, starts_group
from ledger.reading.queries.joins import BATCH_ID, StepCursor, batch_ids, rows_at
from ledger.reading.queries.samples import ORIGIN, PLACE, sample_source, traced_sample_rows
from ledger.reading.scan.history import History, Selection, empty
from ledger.reading.scan.key_values import KEY_VALUES, finest_values

_LOGGED = "attempt", "step", "rank", "serial", "name", "value", "values", KEY_VALUES.name
_OURS = {
    *PLACE,
    *ORIGIN,
    "pack",
    "host",
    "device",
    "padding",
    "indices",
    "index",
    "index_now",
    "key",
    "keys",
    "superseded",
}
_MOST_CELLS = 1 << 19
"""How many values, of all names together, a piece of an export holds."""


def heading(name: str, taken: Container[str] = _OURS) -> str:
    """The column for a logged name. One that is taken, such as `step`, becomes `step (logged)`."""
    return f"{name} (logged)" if name.replace(" (logged)", "") in taken else name


def with_values(history: History, samples: pa.Table) -> pa.Table:
    """Add a column for each name logged at these samples' steps. They must be few, and have the columns of `ORIGIN`."""
    steps = np.unique(samples["step"].to_numpy())
    logged = rows_at(history, METRICS, steps, _LOGGED, "superseded" in samples.column_names)
    return _joined(history, samples, logged, sorted(pc.unique(logged["name"]).to_pylist()))


def scan_samples_with_values(history: History, selection: Selection, names: list[str]) -> Iterator[pa.Table]:
    """With a column for each of `names`, in pieces that have fewer rows the more names there are."""
    cursor = StepCursor(history.pieces(METRICS, _LOGGED, selection))
    logged = empty(METRICS, _LOGGED, selection.superseded)
    most_rows = max(1, _MOST_CELLS // len(names))
    for batches in history.pieces(BATCHES, [*sample_source(history), "serial"], selection):
        samples = traced_sample_rows(history, batches)
        for start in range(0, max(1, len(samples)), most_rows):
            some = samples[start : start + most_rows]
            # The cursor gives a step once, and the last piece may have ended within one.
            unfinished = logged.filter(np.isin(logged["step"].to_numpy(), some["step"][:1].to_numpy()))
            logged = pa.concat_tables([unfinished, cursor.take(some)])
            yield _joined(history, some, logged, names).drop_columns(list(ORIGIN))


def _joined(history: History, samples: pa.Table, logged: pa.Table, names: list[str]) -> pa.Table:
    found, nulls = _values_by_name(history, samples, logged), pa.nulls(len(samples), pa.float64())
    columns = [found.get(name, nulls) for name in names]
    return pa.table([*samples.columns, *columns], names=[*samples.column_names, *map(heading, names)])


def _values_by_name(history: History, samples: pa.Table, logged: pa.Table) -> dict[str, pa.Array]:
    """A value or a null for each sample, for each name that any of their batches has."""
    starts = np.flatnonzero(starts_group(samples, BATCH_ID))
    batches, sizes = batch_ids(samples.take(starts)), np.diff(starts, append=len(samples))
    logged = logged.filter(pc.is_in(batch_ids(logged), batches))
    names = pc.unique(logged["name"])
    # The row of `logged` for each name and batch, or -1. Of a name that a batch has twice, the last counts.
    newest = np.full((len(names), len(batches)), -1)
    cells = pc.index_in(logged["name"], names).to_numpy(), pc.index_in(batch_ids(logged), batches).to_numpy()
    np.maximum.at(newest, cells, np.arange(len(logged)))
    # A peek has the id of the batch that took its place, so an id may come twice.
    row = newest[:, np.repeat(pc.index_in(batches, batches).to_numpy(), sizes)]
    # `at` points into the per-sample values followed by the scalars.
    lists = finest_values(logged)
    each, is_scalar = Flat.of(lists), np.append(lists.is_null().to_numpy(), True)[row]
    is_by_key = np.append(logged[KEY_VALUES.name].is_valid().to_numpy(), False)[row]
    place = np.where(is_by_key, samples["key_place"].to_numpy(), samples["place"].to_numpy())
    at = np.where(is_scalar, len(each.values) + row, each.offsets[row] + place)
    if (~is_scalar & (at >= each.offsets[row + 1])).any():
        raise LedgerError(f"{history.path} is damaged: its values do not fit their batches. {RESTORE}")
    values = pa.array(np.concatenate([each.values, logged["value"].to_numpy()]), pa.float64())
    table, length = values.take(pa.array(at.ravel(), mask=row.ravel() < 0)), len(samples)
    return {name: table.slice(number * length, length) for number, name in enumerate(names.to_pylist())}
