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


def resolve(history: History, samples: Samples) -> Ints:
    """The indices that these indices and keys stand for, sorted and each once."""
    given: Any = samples.tolist() if hasattr(samples, "tolist") else samples
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        given = [given]
    keys, indices = [], []
    for sample in given:
        if isinstance(sample, str | os.PathLike):
            keys.append(os.fspath(sample))
        else:
            indices.append(check_int("A sample that is not a key (a string)", sample))
    if history.ancestors and indices and max(indices) >= history.dataset_length:
        raise LedgerError(
            f"There is no index {max(indices)}: the dataset of {history.path} has "
            f"{history.dataset_length} samples, numbered from 0."
        )
    found = np.array(indices, np.int64)
    return np.unique(np.concatenate([found, _indices_of(history, keys)]) if keys else found)


def _indices_of(history: History, keys: list[str]) -> Ints:
    if history.keys is None:
        raise LedgerError(
            f"{history.path} has no keys, so {keys[0]!r} names no sample. Give an index, or record with keys=."
        )
    wanted = [key.encode(errors="backslashreplace").decode() for key in keys]
    found = indices_by_key(history.keys, wanted)
    if unknown := [key for key in wanted if key not in found]:
        near = history.keys.filter(pc.match_substring(history.keys, os.path.basename(unknown[0])))
        example = (near if len(near) else history.keys.drop_null())[:1].to_pylist()
        more = f" (nor {len(unknown) - 1} more of those given)" if len(unknown) > 1 else ""
        hint = f" Its keys look like {example[0]!r}." if example else ""
        raise LedgerError(f"{history.path} has no key {unknown[0]!r}{more}.{hint}")
    return np.array([index for key in wanted for index in found[key]], np.int64)


def find(history: History, wanted: Ints, *, step: Filter = None, superseded: bool = False) -> pa.Table:
    """The sample rows of `wanted`, which is sorted."""
    warn_of_gaps(history, step if isinstance(step, range) else None)
    sieve = np.zeros(_SIEVE, bool)
    sieve[wanted % _SIEVE] = True

    def places(values: Ints) -> Ints:
        if len(wanted) == 1:
            return np.flatnonzero(values == wanted[0])
        maybe = np.flatnonzero(sieve[values & (_SIEVE - 1)])
        return np.asarray(maybe[wanted.take(np.searchsorted(wanted, values[maybe]), mode="clip") == values[maybe]])

    def search(task: ScanTask) -> list[pa.Table]:
        """Each hit as a batch of one sample."""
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

    tasks = [
        task
        for task in history.tasks(BATCHES, step=step, columns=SAMPLE_SOURCE, superseded=superseded)
        if len(wanted) and history.has_same_dataset(np.array([task.attempt])).all()
    ]
    pool = ThreadPoolExecutor(min(_THREADS, pa.cpu_count()))
    try:
        pieces = [piece for found in pool.map(search, tasks) for piece in found]
    finally:
        pool.shutdown(cancel_futures=True)
    if not pieces:
        return sample_rows(history, empty(BATCHES, SAMPLE_SOURCE, superseded))
    return sample_rows(history, pa.concat_tables(pieces).sort_by([(name, "ascending") for name in BATCHES.order]))
