"""Counting how often each recorded key was delivered. A document counts once for each pack that it is in."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.errors import LedgerError
from ledger.format.tables import BATCHES
from ledger.reading.scan.history import History
from ledger.reading.scan.row_keys import all_keys, key_columns, warn_of_missing_keys

_COUNTS = pa.schema([("key", pa.large_string()), ("times", pa.int64())])


def batches_in(history: History, steps: range) -> Iterator[pa.Table]:
    """In any order, with their indices, and their keys where those are what is counted."""
    columns = ["indices"]
    if history.counts_keys:
        warn_of_missing_keys(history, steps.stop)
        columns += key_columns(history)
    return (rows for task in history.tasks(BATCHES, step=steps, columns=columns) for rows in task.read())


def require_keys(history: History) -> None:
    if not history.records_keys:
        raise LedgerError(
            f"{history.path} is of a stream without keys, so nothing tells its samples apart. Record with key_of=."
        )


def counts(history: History, steps: range) -> pa.Table:
    """Each `key` that came in those steps and the `times` that it did, sorted by key."""
    require_keys(history)
    held, waiting = [_COUNTS.empty_table()], 0
    for rows in batches_in(history, steps):
        found = pc.value_counts(all_keys(history, rows).drop_null())
        held.append(pa.table([found.field("values"), found.field("counts")], _COUNTS.names).cast(_COUNTS))
        if (waiting := waiting + len(found)) > len(held[0]):  # so that memory goes by the distinct keys
            held, waiting = [_added_up(held)], 0
    table = _added_up(held).sort_by("key")
    keys = [pa.concat_arrays([part["key"]]).cast(pa.string()) for part in table.to_batches(1 << 16)]
    return table.set_column(0, "key", pa.chunked_array(keys, pa.string()))


def _added_up(tables: list[pa.Table]) -> pa.Table:
    # Arrow's own `group_by` is many times slower on large strings.
    rows = pa.concat_tables(tables)
    coded = pc.dictionary_encode(rows["key"].combine_chunks())
    times = np.bincount(coded.indices.to_numpy(), rows["times"].to_numpy()).astype(np.int64)
    return pa.table([coded.dictionary, times], schema=_COUNTS)
