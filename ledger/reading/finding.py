"""Finding the steps and ranks at which given samples were delivered, by their indices or keys."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, SupportsIndex

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Ints
from ledger.errors import LedgerError, check_int
from ledger.format.tables import BATCHES
from ledger.reading.datasets import Numbering
from ledger.reading.gaps import warn_of_gaps
from ledger.reading.history import Filter, History, empty
from ledger.reading.key_lookup import indices_by_key
from ledger.reading.samples import PLACE, SAMPLE_SOURCE, Flat, sample_rows
from ledger.reading.snapshot import ScanTask

Sample = SupportsIndex | str | os.PathLike[str]
Samples = Sample | Iterable[Sample]

# Each thread holds one file, so this bounds the memory too.
_THREADS = 4
_SIEVE = 1 << 20


class Wanted:
    """The samples that a user has named. An index is one of the present dataset, and a key may be of any."""

    def __init__(self, history: History, samples: Samples, superseded: bool = False) -> None:
        given: Any = samples.tolist() if hasattr(samples, "tolist") else samples
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            given = [given]
        keys, indices = [], []
        for sample in given:
            if isinstance(sample, str | os.PathLike):
                keys.append(os.fspath(sample).encode(errors="backslashreplace").decode())
            else:
                indices.append(check_int("A sample that is not a key (a string)", sample))
        if history.ancestors and indices and max(indices) >= history.dataset_length:
            raise LedgerError(
                f"There is no index {max(indices)}: the dataset of {history.path} has "
                f"{history.dataset_length} samples, numbered from 0."
            )
        self._datasets = datasets = history.datasets
        self._indices = np.array(indices, np.int64)
        others = map(datasets.of, history.snapshot.with_batches if superseded else ())
        known = ((one, datasets.keys(one)) for one in dict.fromkeys([*datasets.numberings, *others]) if keys)
        self.by_key = {numbering: indices_by_key(some, keys) for numbering, some in known if some is not None}
        """The indices of each key, in each numbering that has it."""
        found = {key for some in self.by_key.values() for key in some}
        if unknown := [key for key in keys if key not in found]:
            raise _unknown(history, unknown)

    def under(self, numbering: Numbering) -> Ints:
        """Their indices in that numbering, sorted and each once."""
        datasets = self._datasets
        keyed = np.array([index for some in self.by_key.get(numbering, {}).values() for index in some], np.int64)
        indices = datasets.translate(self._indices, datasets.present, numbering) if len(self._indices) else keyed
        return np.union1d(indices[indices >= 0], keyed)


def _unknown(history: History, unknown: list[str]) -> LedgerError:
    datasets = history.datasets
    if (keyed := next((one for one in reversed(datasets.numberings) if one.keys_file), None)) is None:
        return LedgerError(
            f"{history.path} has no keys, so {unknown[0]!r} names no sample. Give an index, or record with keys=."
        )
    keys = history.column(keyed.keys_file or "")
    near = keys.filter(pc.match_substring(keys, os.path.basename(unknown[0])))
    example = (near if len(near) else keys.drop_null())[:1].to_pylist()
    more = f" (nor {len(unknown) - 1} more of those given)" if len(unknown) > 1 else ""
    hint = f" Its keys look like {example[0]!r}." if example else ""
    return LedgerError(f"{history.path} has no key {unknown[0]!r}{more}.{hint}")


def find(history: History, wanted: Wanted, *, step: Filter = None, superseded: bool = False) -> pa.Table:
    """Their sample rows."""
    return sample_rows(history, deliveries(history, wanted, step, superseded))


def deliveries(history: History, wanted: Wanted, step: Filter = None, superseded: bool = False) -> pa.Table:
    """Each as a batch of one sample."""
    warn_of_gaps(history, step if isinstance(step, range) else None)
    tasks: dict[Numbering, list[ScanTask]] = {}
    for task in history.tasks(BATCHES, step=step, columns=SAMPLE_SOURCE, superseded=superseded):
        tasks.setdefault(history.datasets.of(task.attempt), []).append(task)
    pieces = [
        piece for numbering, some in tasks.items() for piece in _search(some, wanted.under(numbering), superseded)
    ]
    if not pieces:
        return empty(BATCHES, SAMPLE_SOURCE, superseded)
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
                found.append(hits.append_column("indices", singles).append_column("padding", [padding * 1]))
        return found

    pool = ThreadPoolExecutor(min(_THREADS, pa.cpu_count()))
    try:
        return [piece for found in pool.map(search, tasks) for piece in found]
    finally:
        pool.shutdown(cancel_futures=True)
