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
from ledger.reading.numbers.flat import Flat
from ledger.reading.numbers.index_set import IndexSet, inside
from ledger.reading.numbers.key_hashes import hash_set, hashed
from ledger.reading.queries import seen_keys
from ledger.reading.queries.finding import deliveries, find_and_count
from ledger.reading.queries.samples import present_indices
from ledger.reading.queries.wanted import Wanted
from ledger.reading.scan.gaps import warn_of_gaps
from ledger.reading.scan.history import History
from ledger.reading.scan.row_keys import all_keys, has_packs, steps_without_keys, warn_of_other_data

# A longer dataset is counted in a sparse file, since the system refuses an allocation beyond its memory even if little
# of it is ever touched.
_IN_MEMORY = 1 << 30


@dataclass(frozen=True)
class Totals:
    """The counts before step `stop`. `received` counts deliveries, and the fields after it count distinct samples.

    In a stream, and for packed rows, they count keys, and are None where the keys do not tell.
    """

    stop: int
    dataset_length: int | None
    received: int
    seen: int | None
    unseen: int | None
    more_than_once: int | None


def _steps_before(history: History, stop: int | None) -> range:
    if stop is None:
        return range(history.steps.stop)
    if check_int("stop", stop) > history.steps.stop:
        raise LedgerError(
            f"{history.path} never reached step {stop}: {history.describe_steps()}. "
            f"Give a stop of at most {history.steps.stop}, or another attempt."
        )
    return range(stop)


def _counted_steps(history: History, stop: int | None) -> range:
    warn_of_gaps(history, None if stop is None else _steps_before(history, stop))
    warn_of_other_data(history, steps := _steps_before(history, stop))
    return steps


def _still_there(history: History, batches: pa.Table) -> Ints:
    indices = present_indices(history, batches)
    return indices[indices >= 0] if history.datasets.is_renumbered else indices


def _received(history: History, stop: int | None) -> Iterator[Ints]:
    return (_still_there(history, rows) for rows in seen_keys.batches_in(history, _counted_steps(history, stop)))


def counts(history: History, stop: int | None) -> npt.NDArray[np.int32] | pa.Table:
    if history.counts_keys:
        return seen_keys.counts(history, _counted_steps(history, stop))
    length = history.dataset_length
    if length <= _IN_MEMORY:
        times = np.zeros(length, np.int32)
    else:
        with disk("count in", tempfile.gettempdir()), tempfile.TemporaryFile() as sparse:
            times = np.asarray(np.memmap(sparse, np.int32, "w+", shape=(length,)))
    for indices in _received(history, stop):
        np.add.at(times, inside(indices, len(times)), np.int32(1))
    return times


def counts_of(history: History, wanted: Wanted, stop: int | None) -> pa.Table:
    """How often each wanted sample was received. The index is null for a recorded key, and for a sample now gone."""
    if history.is_stream:
        seen_keys.require_keys(history)
    if not history.records_keys:
        return _counts_by_index(history, wanted, stop)
    by_key = find_and_count(history, wanted, _steps_before(history, stop))[1]
    if steps_without_keys(history, stop):
        times = by_key["times"]  # a key that did not come where there are keys may have come where there are none
        by_key = by_key.set_column(1, "times", pa.array(times.to_numpy(), mask=times.to_numpy() == 0))
    if history.counts_keys:
        return by_key
    tables = [_counts_by_index(history, wanted, stop), by_key]
    return pa.concat_tables(tables, promote_options="default").select(["index", "key", "times"])


def _counts_by_index(history: History, wanted: Wanted, stop: int | None) -> pa.Table:
    datasets, hits = history.datasets, deliveries(history, wanted, _steps_before(history, stop))
    indices, attempts = Flat.of(hits["indices"]).values, hits["attempt"].to_numpy()
    named = wanted.under(datasets.present, with_keys=not history.records_keys)
    found = datasets.translate_each(indices, attempts, datasets.present)
    times = np.bincount(np.searchsorted(named, found[np.isin(found, named)]), minlength=len(named))
    keys = {"key": datasets.keys_of(named, datasets.present)} if datasets.has_keys and not history.records_keys else {}
    table = pa.table({"index": named, **keys, "times": times})
    if not datasets.is_renumbered or history.records_keys:
        return table
    came = Counter(zip(map(datasets.of, attempts.tolist()), indices.tolist(), strict=True))
    gone: Counter[str] = Counter()
    for numbering, by_key in wanted.by_key.items():
        for key in by_key.keys() - wanted.by_key.get(datasets.present, {}).keys():
            gone[key] += sum(came[numbering, index] for index in by_key[key])
    rows = [{"key": key, "times": count} for key, count in sorted(gone.items())]
    return pa.concat_tables([table, pa.Table.from_pylist(rows, table.schema)])


class Tally:
    """Adds up batches into `Totals`. `met` has their indices in the present dataset, or the hashes of their keys."""

    def __init__(self, history: History) -> None:
        self._history, self._received, self._has_packs = history, 0, False
        self.met = hash_set(repeats=True) if history.counts_keys else IndexSet(history.dataset_length, repeats=True)

    def add(self, batches: pa.Table) -> None:
        self._received += len(Flat.of(batches["indices"]).values)
        if not self._history.counts_keys:
            self.met.add(_still_there(self._history, batches))
        elif self._history.records_keys:
            self.met.add(hashed(all_keys(self._history, batches)))
            self._has_packs |= has_packs(batches)

    def totals(self, stop: int) -> Totals:
        met = self.met
        if not self._history.counts_keys:
            return Totals(stop, met.length, self._received, met.count, met.length - met.count, met.more_than_once)
        if not self._history.records_keys:
            return Totals(stop, None, self._received, None, None, None)
        return Totals(stop, None, self._received, met.count, None, None if self._has_packs else met.more_than_once)


def totals(history: History, stop: int | None) -> Totals:
    tally, steps = Tally(history), _counted_steps(history, stop)
    for batches in seen_keys.batches_in(history, steps):
        tally.add(batches)
    return tally.totals(steps.stop)


def listed_keys(history: History, stop: int | None, seen: bool) -> pa.ChunkedArray:
    """The keys that were delivered, sorted."""
    if not seen:
        raise LedgerError(
            f"{history.path} is of {'packed rows' if history.is_packed else 'a stream'}, and the record has only the "
            "keys that came. To get the others, take those of `--list seen` from your own list of the data."
        )
    return seen_keys.counts(history, _counted_steps(history, stop))["key"]


def listed(history: History, stop: int | None, seen: bool) -> Iterator[Ints]:
    """The indices that were received, or those that were not, in order and in pieces."""
    once = IndexSet(history.dataset_length)
    for indices in _received(history, stop):
        once.add(indices)
    return once.listed(seen)
