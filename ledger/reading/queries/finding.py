"""Finding the steps and ranks at which given samples were delivered, by their indices or keys."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Ints
from ledger.format.tables import BATCHES, in_order
from ledger.reading.numbers.flat import Flat, as_singletons, is_among, list_lengths, starts_group
from ledger.reading.queries.joins import BATCH_ID
from ledger.reading.queries.sample_values import with_values
from ledger.reading.queries.samples import ORIGIN, PLACE, SAMPLE_SOURCE, loaded_index, sample_source, traced_sample_rows
from ledger.reading.queries.wanted import Wanted
from ledger.reading.scan.datasets import Numbering
from ledger.reading.scan.gaps import warn_of_gaps
from ledger.reading.scan.history import Filter, History, empty
from ledger.reading.scan.row_keys import warn_of_missing_keys, warn_of_other_data
from ledger.reading.scan.snapshot import ScanTask

# Each thread holds one file, so this bounds the memory too.
_THREADS = 4
_SIEVE = 1 << 20
"""The size of a table that rules out most indices by their low bits, before the slower exact comparison."""


def find_and_count(
    history: History, wanted: Wanted, step: Filter = None, superseded: bool = False, values: bool = False
) -> tuple[pa.Table, pa.Table]:
    """The sample rows of the wanted samples, and a table of each `key` that was asked for and the `times` it came.

    The second table is empty unless the run has recorded keys.
    """
    found = trace(history, wanted, step, superseded)
    if wanted.keys:
        warn_of_missing_keys(history, step.stop if isinstance(step, range) else None)
    times = _times(sorted(set(wanted.keys.values())), found["name"])
    found = found.drop_columns("name")
    return (with_values(history, found) if values else found).drop_columns(list(ORIGIN)), times


def trace(history: History, wanted: Wanted, step: Filter = None, superseded: bool = False) -> pa.Table:
    """The wanted samples' rows, with the columns of `ORIGIN` and the `name` that the user gave for a recorded key."""
    if not history.records_keys:
        singles = deliveries(history, wanted, step, superseded)
        found = traced_sample_rows(history, singles)
        found = found.drop_columns("place").append_column("place", singles["place"])
        return found.append_column("name", pa.nulls(len(found), pa.string()))
    columns = [*sample_source(history), "serial"]
    tasks = _tasks(history, wanted, step, columns, superseded)
    search = _KeySearch(history, wanted, {history.datasets.of(task.attempt) for task in tasks})
    nothing = search.among(empty(BATCHES, columns, superseded), history.datasets.present)
    return in_order(BATCHES, pa.concat_tables([nothing, *_on_threads(search, tasks)]))


def never_received(history: History) -> str:
    """The most that the record can say of a sample that it lacks."""
    return "Not received in the steps that have keys" if history.steps_without_keys else "Never received"


def _tasks(history: History, wanted: Wanted, step: Filter, columns: Sequence[str], superseded: bool) -> list[ScanTask]:
    warn_of_gaps(history, step if isinstance(step, range) else None)
    warn_of_other_data(history, step if isinstance(step, range) else None)
    narrow = history.index.narrowed(wanted.numbers(history, superseded))
    return history.tasks(BATCHES, step=step, columns=columns, superseded=superseded, narrow=narrow)


def _times(names: list[str], found: pa.Array | pa.ChunkedArray) -> pa.Table:
    keys = pa.array(names, pa.string())
    times = np.bincount(pc.index_in(found.drop_null(), keys).to_numpy(), minlength=len(keys))
    return pa.table({"key": keys, "times": times})


class _KeySearch:
    """Searches a run with recorded keys. A quick test picks the batches, and `among` picks their samples."""

    def __init__(self, history: History, wanted: Wanted, numberings: set[Numbering]) -> None:
        self._history = history
        self._keys, self._names = (pa.array(list(some), pa.string()) for some in (wanted.keys, wanted.keys.values()))
        numberings = {*numberings, history.datasets.present}
        self._indices = {numbering: wanted.under(numbering, with_keys=False) for numbering in numberings}
        self._likely = {numbering: wanted.under(numbering) for numbering in numberings}

    def __call__(self, task: ScanTask) -> list[pa.Table]:
        numbering, found = self._history.datasets.of(task.attempt), []
        for rows in task.read():
            keys, flat = rows["keys"], Flat.of(rows["indices"])
            ends = np.cumsum(list_lengths(keys))
            by_key = np.searchsorted(ends, np.flatnonzero(pc.is_in(pc.list_flatten(keys), self._keys)), "right")
            by_index = np.searchsorted(
                flat.offsets, np.flatnonzero(np.isin(flat.values, self._likely[numbering])), "right"
            )
            if len(at := np.union1d(by_key, by_index - 1)):
                found.append(self.among(rows.take(at), numbering))
        return found

    def among(self, batches: pa.Table, numbering: Numbering) -> pa.Table:
        """The wanted samples of these batches, as `trace` gives them."""
        rows = traced_sample_rows(self._history, batches)
        indices, keys = rows[loaded_index(self._history)].to_numpy(), rows["key"].combine_chunks()
        name = self._names.take(pc.index_in(keys, self._keys))
        hit = np.asarray(name.is_valid()) | np.isin(indices, self._indices[numbering])
        if len(self._keys) and (listed := self._history.datasets.key_list(numbering)) is not None:
            # The name that keys= gives an index finds it too. The exception is a dataset that returned another of its
            # samples for that index, which shows as a recorded key that is also among the dataset's keys.
            replaced = pc.is_in(keys, pa.array(list(listed.holders(keys.drop_null().to_pylist())), pa.string()))
            asked = self._names.take(pc.index_in(self._history.datasets.keys_of(indices, numbering), self._keys))
            also = np.asarray(asked.is_valid()) & ~np.asarray(replaced)
            is_first = starts_group(rows, (*BATCH_ID, "place"))  # a pack has several rows, and counts once
            name, hit = pc.coalesce(name, pc.if_else(also & is_first, asked, None)), hit | also
        return rows.append_column("name", name).filter(hit)


def deliveries(history: History, wanted: Wanted, step: Filter = None, superseded: bool = False) -> pa.Table:
    """Search by index. Each hit is a row like that of a batch of one sample, with its `place` in the real batch."""
    tasks: dict[Numbering, list[ScanTask]] = {}
    for task in _tasks(history, wanted, step, SAMPLE_SOURCE, superseded):
        tasks.setdefault(history.datasets.of(task.attempt), []).append(task)
    indices = {numbering: wanted.under(numbering, with_keys=not history.records_keys) for numbering in tasks}
    pieces = [piece for numbering, some in tasks.items() for piece in _search(some, indices[numbering], superseded)]
    if not pieces:
        return empty(BATCHES, [*SAMPLE_SOURCE, "serial"], superseded).append_column("place", pa.array([], pa.int64()))
    return in_order(BATCHES, pa.concat_tables(pieces))


def _search(tasks: list[ScanTask], wanted: Ints, superseded: bool) -> list[pa.Table]:
    if not len(wanted):
        return []
    sieve = np.zeros(_SIEVE, bool)
    sieve[wanted % _SIEVE] = True

    def places(values: Ints) -> Ints:
        if len(wanted) == 1:
            return np.flatnonzero(values == wanted[0])
        maybe = np.flatnonzero(sieve[values & (_SIEVE - 1)])
        return maybe[is_among(values[maybe], wanted)]

    def search(task: ScanTask) -> list[pa.Table]:
        found = []
        for rows in task.read():
            flat = Flat.of(rows["indices"])
            if len(at := places(flat.values)):
                row = np.searchsorted(flat.offsets, at, "right") - 1
                padding = at >= flat.offsets[row + 1] - rows["padding"].to_numpy()[row]
                hits = rows.select(["attempt", *PLACE, "serial", *["superseded"] * superseded]).take(row)
                singles = as_singletons(flat.values[at])
                hits = hits.append_column("place", [at - flat.offsets[row]])
                found.append(hits.append_column("indices", singles).append_column("padding", [padding * 1]))
        return found

    return _on_threads(search, tasks)


def _on_threads(search: Callable[[ScanTask], list[pa.Table]], tasks: list[ScanTask]) -> list[pa.Table]:
    with ThreadPoolExecutor(min(_THREADS, pa.cpu_count())) as pool:
        return [piece for found in pool.map(search, tasks) for piece in found]
