"""Adding to rows of samples a column for each logged name, for `find --values` and `export --rows values`.

A value that was logged for a whole batch stands at each of its samples.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.errors import LedgerError
from ledger.format.storage import RESTORE
from ledger.format.tables import BATCHES, METRICS
from ledger.reading.flat import Flat, starts_group
from ledger.reading.history import History, Selection
from ledger.reading.joins import BATCH_ID, StepCursor, batch_ids, rows_at
from ledger.reading.metrics import metric_names
from ledger.reading.samples import ORIGIN, PLACE, sample_source, traced_sample_rows

_LOGGED = "attempt", "step", "rank", "serial", "name", "value", "values"
_OURS = {*PLACE, *ORIGIN, "host", "device", "padding", "indices", "index", "index_now", "key", "keys", "superseded"}


def heading(name: str) -> str:
    """The column for a logged name. One that is taken, such as `step`, becomes `step (logged)`."""
    return f"{name} (logged)" if name.replace(" (logged)", "") in _OURS else name


def with_values(history: History, samples: pa.Table) -> pa.Table:
    """Add a column for each name logged at these samples' steps. They must be few, and have the columns of `ORIGIN`."""
    steps = np.unique(samples["step"].to_numpy())
    logged = rows_at(history, METRICS, steps, _LOGGED, "superseded" in samples.column_names)
    return _joined(history, samples, logged, sorted(pc.unique(logged["name"]).to_pylist()))


def scan_samples_with_values(history: History, selection: Selection) -> Iterator[pa.Table]:
    if not (names := metric_names(history, selection.superseded)):
        raise LedgerError(f"Nothing was logged in {history.path}. Call loader.log(loss=losses), or use --rows samples.")
    logged = StepCursor(history.pieces(METRICS, _LOGGED, selection))
    for batches in history.pieces(BATCHES, [*sample_source(history), "serial"], selection):
        samples = traced_sample_rows(history, batches)
        yield _joined(history, samples, logged.take(batches), names).drop_columns(list(ORIGIN))


def _joined(history: History, samples: pa.Table, logged: pa.Table, names: list[str]) -> pa.Table:
    starts = np.flatnonzero(starts_group(samples, BATCH_ID))
    batches, sizes = batch_ids(samples.take(starts)), np.diff(starts, append=len(samples))
    place = samples["place"].to_numpy()
    for name in names:
        # Backwards, since a name that was logged twice for one batch counts as it was last.
        rows = logged.take(np.flatnonzero(pc.equal(logged["name"], name).to_numpy())[::-1].copy())
        row = np.repeat(pc.index_in(batches, batch_ids(rows)).fill_null(-1).to_numpy(), sizes)
        # `row` is -1 for a batch without this name. `at` points into the per-sample values followed by the scalars.
        each, is_scalar = Flat.of(rows["values"]), np.append(rows["values"].is_null().to_numpy(), True)[row]
        at = np.where(is_scalar, len(each.values) + row, each.offsets[row] + place)
        if (~is_scalar & (at >= each.offsets[row + 1])).any():
            raise LedgerError(f"{history.path} is damaged: its values do not fit their batches. {RESTORE}")
        values = pa.array(np.concatenate([each.values, rows["value"].to_numpy()]), pa.float64())
        samples = samples.append_column(heading(name), values.take(pa.array(at, mask=row < 0)))
    return samples
