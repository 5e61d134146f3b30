"""Finding the steps and ranks at which given samples were delivered, by their indices or keys."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Ints
from ledger.errors import LedgerError, check_int
from ledger.format.tables import BATCHES
from ledger.reading.datasets import Numbering
from ledger.reading.flat import Flat
from ledger.reading.gaps import warn_of_gaps
from ledger.reading.history import Filter, History, empty
from ledger.reading.index_files import digits_or_key
from ledger.reading.key_hashes import hashed
from ledger.reading.sample_values import with_values
from ledger.reading.samples import ORIGIN, PLACE, SAMPLE_SOURCE, sample_source, traced_sample_rows
from ledger.reading.snapshot import ScanTask

Sample = SupportsIndex | str | os.PathLike[str]
Samples = Sample | Iterable[Sample]

# Each thread holds one file, so this bounds the memory too.
_THREADS = 4
_SIEVE = 1 << 20


class Wanted:
    """The samples that a user has named. An index is one of the present dataset, and a key may be of any.

    In a stream with keys, a number stands for the key with those digits.
    """

    def __init__(self, history: History, samples: Samples, superseded: bool = False) -> None:
        self.samples = [_key_or_index(history, sample) for sample in as_list(history, samples)]
        keys = [sample for sample in self.samples if isinstance(sample, str)]
        indices = [sample for sample in self.samples if not isinstance(sample, str)]
        if history.ancestors and not history.is_stream and indices and max(indices) >= history.dataset_length:
            raise LedgerError(
                f"There is no index {max(indices)}: the dataset of {history.path} has "
                f"{history.dataset_length} samples, numbered from 0."
            )
        self._datasets = datasets = history.datasets
        self._indices = np.array(indices, np.int64)
        others = map(datasets.of, history.snapshot.with_batches if superseded else ())
        known = ((one, datasets.key_list(one)) for one in dict.fromkeys([*datasets.numberings, *others]) if keys)
        self.by_key = {numbering: some.indices_by_key(keys) for numbering, some in known if some is not None}
        """The indices of each key, in each numbering that has it."""
        found = {key for some in self.by_key.values() for key in some}
        self.keys: dict[str, str] = {}
        """If rows hold their keys: those to look for, each with the name that the user gave for it."""
        if history.records_keys:
            for numbering, by_key in self.by_key.items():
                firsts = np.array([some[0] for some in by_key.values()], np.int64)
                self.keys |= zip(datasets.keys_of(firsts, numbering).to_pylist(), by_key, strict=True)
            self.keys |= zip(keys, keys, strict=True)
        elif unknown := [key for key in keys if key not in found]:
            raise _unknown(history, unknown)

    def under(self, numbering: Numbering, with_keys: bool = True) -> Ints:
        """Their indices in that numbering, sorted and each once."""
        datasets, by_key = self._datasets, self.by_key.get(numbering, {}) if with_keys else {}
        keyed = np.array([index for some in by_key.values() for index in some], np.int64)
        indices = datasets.translate(self._indices, datasets.present, numbering) if len(self._indices) else keyed
        return np.union1d(indices[indices >= 0], keyed)

    def numbers(self, history: History, superseded: bool) -> Ints:
        """All that a lookup may know them by: their indices in any attempt, and the hashes of their keys."""
        attempts = history.snapshot.with_batches if superseded else history.cuts
        indices = map(self.under, {self._datasets.of(attempt) for attempt in attempts})
        return np.unique(np.concatenate([hashed(pa.array(list(self.keys), pa.string())), *indices]))


def as_list(history: History, samples: Samples) -> list[Any]:
    """A table of samples, such as that of `worst`, names them by their recorded keys or else by their indices."""
    if isinstance(samples, pa.Table) and "index" in samples.column_names:
        rows, by_key = samples.to_pylist(), history.records_keys or history.datasets.is_renumbered
        return list(
            dict.fromkeys(row["key"] if by_key and row.get("key") is not None else row["index"] for row in rows)
        )
    given: Any = samples
    if isinstance(given, pa.Array | pa.ChunkedArray):
        return list(given.to_pylist())
    given = given.tolist() if hasattr(given, "tolist") else given
    return [given] if isinstance(given, str | bytes) or not isinstance(given, Iterable) else list(given)


def _key_or_index(history: History, sample: Any) -> str | int:
    if isinstance(sample, str | os.PathLike):
        return str(os.fspath(sample)).encode(errors="backslashreplace").decode()
    return digits_or_key(sample) if history.goes_by_keys else check_int("A sample that is not a key (a string)", sample)


def _unknown(history: History, unknown: list[str]) -> LedgerError:
    datasets = history.datasets
    if (keyed := next((one for one in reversed(datasets.numberings) if one.keys_file), None)) is None:
        remedy = "Record with key_of=." if history.is_stream else "Give an index, or record with keys=."
        return LedgerError(f"{history.path} has no keys, so {unknown[0]!r} names no sample. {remedy}")
    keys = history.column(keyed.keys_file or "")
    near = keys.filter(pc.match_substring(keys, os.path.basename(unknown[0])))
    example = (near if len(near) else keys.drop_null())[:1].to_pylist()
    more = f" (nor {len(unknown) - 1} more of those given)" if len(unknown) > 1 else ""
    hint = f" Its keys look like {example[0]!r}." if example else ""
    return LedgerError(f"{history.path} has no key {unknown[0]!r}{more}.{hint}")


def find(history: History, wanted: Wanted, *, superseded: bool = False, values: bool = False) -> pa.Table:
    """Their sample rows."""
    return find_and_count(history, wanted, None, superseded, values)[0]


def find_and_count(
    history: History, wanted: Wanted, step: Filter = None, superseded: bool = False, values: bool = False
) -> tuple[pa.Table, pa.Table]:
    """Also, if rows hold their keys, each `key` that was asked for and the `times` that it came."""
    found = trace(history, wanted, step, superseded)
    times = _times(sorted(set(wanted.keys.values())), found["name"])
    found = found.drop_columns("name")
    return (with_values(history, found) if values else found).drop_columns(list(ORIGIN)), times


def trace(history: History, wanted: Wanted, step: Filter = None, superseded: bool = False) -> pa.Table:
    """Their sample rows with the columns of `ORIGIN`, and with the `name` that the user gave for a recorded key."""
    if not history.records_keys:
        singles = deliveries(history, wanted, step, superseded)
        found = traced_sample_rows(history, singles)
        found = found.drop_columns("place").append_column("place", singles["place"])
        return found.append_column("name", pa.nulls(len(found), pa.string()))
    columns = [*sample_source(history), "serial"]
    tasks = _tasks(history, wanted, step, columns, superseded)
    search = _KeySearch(history, wanted, {history.datasets.of(task.attempt) for task in tasks})
    nothing = search.among(empty(BATCHES, columns, superseded), history.datasets.present)
    found = pa.concat_tables([nothing, *_on_threads(search, tasks)])
    return found.sort_by([(name, "ascending") for name in BATCHES.order])


def _tasks(history: History, wanted: Wanted, step: Filter, columns: Sequence[str], superseded: bool) -> list[ScanTask]:
    warn_of_gaps(history, step if isinstance(step, range) else None)
    narrow = history.index.narrowed(wanted.numbers(history, superseded))
    return history.tasks(BATCHES, step=step, columns=columns, superseded=superseded, narrow=narrow)


def _times(names: list[str], found: pa.Array | pa.ChunkedArray) -> pa.Table:
    keys = pa.array(names, pa.string())
    times = np.bincount(pc.index_in(found.drop_null(), keys).to_numpy(), minlength=len(keys))
    return pa.table({"key": keys, "times": times})


class _KeySearch:
    """Searches rows that hold their keys. A hit is a row as `trace` gives it."""

    def __init__(self, history: History, wanted: Wanted, numberings: set[Numbering]) -> None:
        self._history = history
        self._keys, self._names = (pa.array(list(some), pa.string()) for some in (wanted.keys, wanted.keys.values()))
        numberings = {*numberings, history.datasets.present}
        self._indices = {one: wanted.under(one, with_keys=False) for one in numberings}
        self._likely = {one: wanted.under(one) for one in numberings}

    def __call__(self, task: ScanTask) -> list[pa.Table]:
        numbering, found = self._history.datasets.of(task.attempt), []
        for rows in task.read():
            keys, flat = rows["keys"], Flat.of(rows["indices"])
            ends = np.cumsum(pc.list_value_length(keys).fill_null(0).to_numpy())
            by_key = np.searchsorted(ends, np.flatnonzero(pc.is_in(pc.list_flatten(keys), self._keys)), "right")
            by_index = np.searchsorted(
                flat.offsets, np.flatnonzero(np.isin(flat.values, self._likely[numbering])), "right"
            )
            if len(at := np.union1d(by_key, by_index - 1)):
                found.append(self.among(rows.take(at), numbering))
        return found

    def among(self, batches: pa.Table, numbering: Numbering) -> pa.Table:
        rows = traced_sample_rows(self._history, batches)
        indices, keys = rows["index"].to_numpy(), rows["key"].combine_chunks()
        name = self._names.take(pc.index_in(keys, self._keys))
        hit = np.asarray(name.is_valid()) | np.isin(indices, self._indices[numbering])
        if len(self._keys) and (listed := self._history.datasets.key_list(numbering)) is not None:
            # What keys= calls an index finds it too, unless the dataset gave another of its samples in its place.
            replaced = pc.is_in(keys, pa.array(list(listed.holders(keys.drop_null().to_pylist())), pa.string()))
            asked = self._names.take(pc.index_in(self._history.datasets.keys_of(indices, numbering), self._keys))
            also = np.asarray(asked.is_valid()) & ~np.asarray(replaced)
            is_first = np.any([np.diff(rows[one].to_numpy(), prepend=-1) for one in ("rank", *ORIGIN)], axis=0)
            name, hit = pc.coalesce(name, pc.if_else(also & is_first, asked, None)), hit | also
        return rows.append_column("name", name).filter(hit)


def deliveries(history: History, wanted: Wanted, step: Filter = None, superseded: bool = False) -> pa.Table:
    """Each as a batch of one sample, with its `place` in the real one."""
    tasks: dict[Numbering, list[ScanTask]] = {}
    for task in _tasks(history, wanted, step, SAMPLE_SOURCE, superseded):
        tasks.setdefault(history.datasets.of(task.attempt), []).append(task)
    indices = {numbering: wanted.under(numbering, with_keys=not history.records_keys) for numbering in tasks}
    pieces = [piece for numbering, some in tasks.items() for piece in _search(some, indices[numbering], superseded)]
    if not pieces:
        return empty(BATCHES, [*SAMPLE_SOURCE, "serial"], superseded).append_column("place", pa.array([], pa.int64()))
    return pa.concat_tables(pieces).sort_by([(name, "ascending") for name in BATCHES.order])


def _search(tasks: list[ScanTask], wanted: Ints, superseded: bool) -> list[pa.Table]:
    if not len(wanted):
        return []
    sieve = np.zeros(_SIEVE, bool)
    sieve[wanted % _SIEVE] = True

    def places(values: Ints) -> Ints:
        if len(wanted) == 1:
            return np.flatnonzero(values == wanted[0])
        maybe = np.flatnonzero(sieve[values & (_SIEVE - 1)])
        return np.asarray(maybe[wanted.take(np.searchsorted(wanted, values[maybe]), mode="clip") == values[maybe]])

    def search(task: ScanTask) -> list[pa.Table]:
        found = []
        for rows in task.read():
            flat = Flat.of(rows["indices"])
            if len(at := places(flat.values)):
                row = np.searchsorted(flat.offsets, at, "right") - 1
                padding = at >= flat.offsets[row + 1] - rows["padding"].to_numpy()[row]
                hits = rows.select(["attempt", *PLACE, "serial", *["superseded"] * superseded]).take(row)
                singles = pa.ListArray.from_arrays(np.arange(len(at) + 1, dtype=np.int32), flat.values[at])
                hits = hits.append_column("place", [at - flat.offsets[row]])
                found.append(hits.append_column("indices", singles).append_column("padding", [padding * 1]))
        return found

    return _on_threads(search, tasks)


def _on_threads(search: Callable[[ScanTask], list[pa.Table]], tasks: list[ScanTask]) -> list[pa.Table]:
    pool = ThreadPoolExecutor(min(_THREADS, pa.cpu_count()))
    try:
        return [piece for found in pool.map(search, tasks) for piece in found]
    finally:
        pool.shutdown(cancel_futures=True)
