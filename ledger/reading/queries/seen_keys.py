"""Counting how often each recorded key was delivered. A document counts once for each pack that it is in."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.errors import LedgerError
from ledger.format.tables import BATCHES
from ledger.reading.numbers.key_hashes import hash_set, hashed
from ledger.reading.scan.history import History
from ledger.reading.scan.row_keys import all_keys, has_packs, key_columns, warn_of_missing_keys

_COUNTS = pa.schema([("key", pa.large_string()), ("times", pa.int64())])


def _pieces(history: History, steps: range) -> Iterator[pa.Table]:
    warn_of_missing_keys(history, steps.stop)
    tasks = history.tasks(BATCHES, step=steps, columns=["indices", *key_columns(history)])
    return (rows for task in tasks for rows in task.read())


def require_keys(history: History) -> None:
    if not history.records_keys:
        raise LedgerError(
            f"{history.path} is of a stream without keys, so nothing tells its samples apart. Record with key_of=."
        )


def counts(history: History, steps: range) -> pa.Table:
    """Each `key` that came in those steps and the `times` that it did, sorted by key."""
    require_keys(history)
    held, waiting = [_COUNTS.empty_table()], 0
    for rows in _pieces(history, steps):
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


def totals(history: History, steps: range) -> tuple[int, int | None, int | None]:
    """The samples received, the distinct keys, and those that came again, as far as keys tell."""
    received, is_packed, met = 0, False, hash_set(repeats=True)
    for rows in _pieces(history, steps):
        received += len(pc.list_flatten(rows["indices"]))
        if history.records_keys:
            met.add(hashed(all_keys(history, rows)))
            is_packed |= has_packs(rows)
    if not history.records_keys:
        return received, None, None
    return received, met.count, None if is_packed else met.more_than_once
