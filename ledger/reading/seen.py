"""Counting how often each sample was delivered before a given step."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ledger.arrays import Ints
from ledger.errors import LedgerError, check_int, disk
from ledger.format.tables import BATCHES
from ledger.reading.finding import Wanted, deliveries
from ledger.reading.gaps import warn_of_gaps
from ledger.reading.history import History
from ledger.reading.index_set import IndexSet, inside
from ledger.reading.samples import Flat

# The system refuses an allocation beyond its memory even if little of it is ever touched.
_IN_MEMORY = 1 << 30


@dataclass(frozen=True)
class Totals:
    """The counts before step `stop`. `received` counts deliveries, and the fields after it count distinct samples."""

    stop: int
    dataset_length: int
    received: int
    seen: int
    unseen: int
    more_than_once: int


def steps_before(history: History, stop: int | None) -> range:
    if stop is None:
        return range(history.steps.stop)
    if check_int("stop", stop) > history.steps.stop:
        raise LedgerError(
            f"{history.path} never reached step {stop}: {history.describe_steps()}. "
            f"Give a stop of at most {history.steps.stop}, or another attempt."
        )
    return range(stop)


def _received(history: History, stop: int | None) -> Iterator[Ints]:
    """By their indices in the present dataset; -1 for a sample that it lacks."""
    datasets = history.datasets
    warn_of_gaps(history, None if stop is None else steps_before(history, stop))
    for task in history.tasks(BATCHES, step=steps_before(history, stop), columns=["indices"]):
        for rows in task.read():
            yield datasets.translate(Flat.of(rows["indices"]).values, datasets.of(task.attempt), datasets.present)


def _still_there(history: History, indices: Ints) -> Ints:
    return indices[indices >= 0] if history.datasets.is_renumbered else indices


def counts(history: History, stop: int | None) -> npt.NDArray[np.int32]:
    length = history.dataset_length
    if length <= _IN_MEMORY:
        times = np.zeros(length, np.int32)
    else:
        with disk("count in", tempfile.gettempdir()), tempfile.TemporaryFile() as sparse:
            times = np.asarray(np.memmap(sparse, np.int32, "w+", shape=(length,)))
    for indices in _received(history, stop):
        np.add.at(times, inside(_still_there(history, indices), len(times)), np.int32(1))
    return times


def counts_of(history: History, wanted: Wanted, stop: int | None) -> pa.Table:
    """How often each was received. One that the present dataset lacks has no index."""
    datasets, hits = history.datasets, deliveries(history, wanted, steps_before(history, stop))
    indices, attempts = Flat.of(hits["indices"]).values, hits["attempt"].to_numpy()
    named, found = wanted.under(datasets.present), datasets.translate_each(indices, attempts, datasets.present)
    times = np.bincount(np.searchsorted(named, found[np.isin(found, named)]), minlength=len(named))
    keys = {"key": datasets.keys_of(named, datasets.present)} if datasets.has_keys else {}
    table = pa.table({"index": named, **keys, "times": times})
    if not datasets.is_renumbered:
        return table
    received = Counter(zip(map(datasets.of, attempts.tolist()), indices.tolist(), strict=True))
    gone: Counter[str] = Counter()
    for numbering, by_key in wanted.by_key.items():
        for key in by_key.keys() - wanted.by_key.get(datasets.present, {}).keys():
            gone[key] += sum(received[numbering, index] for index in by_key[key])
    rows = [{"key": key, "times": count} for key, count in sorted(gone.items())]
    return pa.concat_tables([table, pa.Table.from_pylist(rows, table.schema)])


def totals(history: History, stop: int | None) -> Totals:
    length, received = history.dataset_length, 0
    once, twice = IndexSet(length), IndexSet(length)
    for indices in _received(history, stop):
        received += len(indices)
        twice.add(once.add(_still_there(history, indices)))
    return Totals(steps_before(history, stop).stop, length, received, once.count, length - once.count, twice.count)


def listed(history: History, stop: int | None, seen: bool) -> Iterator[Ints]:
    """The indices that were received, or those that were not, in order and in pieces."""
    once = IndexSet(history.dataset_length)
    for indices in _received(history, stop):
        once.add(_still_there(history, indices))
    return once.listed(seen)
