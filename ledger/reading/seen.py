"""Counting how often each sample was delivered before a given step."""

import tempfile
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
    tables = []
    for numbering, named in wanted.named.items():
        if len(named) or numbering == datasets.present:
            found = datasets.translate_each(indices, attempts, numbering)
            times = np.bincount(np.searchsorted(named, found[np.isin(found, named)]), minlength=len(named))
            keys = {"key": datasets.keys_of(named, numbering)} if datasets.has_keys else {}
            index = pa.array(named, mask=np.full(len(named), numbering != datasets.present))
            tables.append(pa.table({"index": index, **keys, "times": times}))
    return pa.concat_tables(tables)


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
