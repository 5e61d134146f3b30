"""Ranking samples by how far their logged values stood above what was usual at the time.

A sample's score is the sum of those differences, divided by one more than their number. The extra one favours a sample
that was high again and again. It puts a bad document that fills several packs above a sound one in one of them.
"""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Floats, Ints
from ledger.errors import CannotRank, LedgerError, check_int, warn
from ledger.format.tables import BATCHES
from ledger.reading.numbers.flat import Flat
from ledger.reading.numbers.index_set import inside
from ledger.reading.numbers.key_hashes import hashed
from ledger.reading.queries.finding import trace
from ledger.reading.queries.metrics import check_name, scan_sample_values
from ledger.reading.queries.samples import present_indices, sample_source
from ledger.reading.queries.tallies import IndexTally, SparseTally
from ledger.reading.queries.usual import Usual
from ledger.reading.queries.wanted import Wanted
from ledger.reading.scan.gaps import warn_of_gaps
from ledger.reading.scan.history import Filter, History, Selection
from ledger.reading.scan.key_values import finest_values, value_places
from ledger.reading.scan.row_keys import keys_of_rows, numbers_of, warn_of_missing_keys, warn_of_other_data

T = TypeVar("T")

TOP = 50
_NO_KEY = b"\xff"
"""With its index after it, this names a sample for which `key_of=` found nothing. No UTF-8 text has that byte."""
_RANKED_AT_ONCE = 1 << 15


class _Logged(NamedTuple):
    """The values of some whole steps, and the indices or the hashes of the keys that they belong to."""

    values: Floats
    """One for each sample, or for each key where keys have values of their own."""
    numbers: Ints
    sample: Ints | slice
    """Picks the value of each number. A pack's value goes to all its keys."""


def worst(history: History, name: str = "loss", top: int = TOP, epoch: Filter = None) -> pa.Table:
    check_name(name)
    found, spoilt = rank(history, name, check_int("top", top, 1), Selection(epoch=epoch))
    if not len(found) and not spoilt and epoch is not None:
        raise LedgerError(f"{history.path} has no values of {name!r} in that epoch. `ledger summary` lists its epochs.")
    warn_of_gaps(history)
    warn_of_missing_keys(history)
    warn_of_other_data(history)
    if spoilt:
        warn(
            f"{len(spoilt):,} step(s), from step {spoilt[0]} on, have no finite value of {name!r} and are left out. "
            "`ledger spikes` names their batches."
        )
    return found


def rank(history: History, name: str, top: int, selection: Selection) -> tuple[pa.Table, list[int]]:
    """The table of the `top` samples, and the steps that are left out because none of their values is finite."""
    if history.is_stream and not history.records_keys:
        raise CannotRank(
            f"{history.path} is of a stream without keys, so nothing names its samples. Record with key_of=."
        )
    spoilt: list[int] = []
    with np.errstate(all="ignore"):
        pieces = _ahead(_with_usual(history, name, selection, spoilt))
        first = list(itertools.islice(pieces, 1))  # it raises if there is nothing to rank, before all batches are read
        tally = _tally_for(history, selection, top)
        for logged, usual in itertools.chain(first, pieces):
            excess = logged.values - usual
            excess[~np.isfinite(excess)] = np.inf
            tally.add(logged.numbers, logged.values[logged.sample], excess[logged.sample])
        sums = tally.sums()
        rows = _highest(sums.excess, sums.times, top)
        times = sums.times[rows]
        found = {"score": sums.excess[rows] / (times + 1), "times": times.astype(np.int64)}
        found |= {"mean": sums.total[rows] / times, "last": sums.last[rows]}
    return pa.table(_index_and_key(history, selection, tally.numbers(rows)) | found), spoilt


def to_exclude(history: History, found: pa.Table) -> list[int] | pa.ChunkedArray:
    """The samples that `worst` found, as `exclude=` takes them: recorded keys if each has one, and else indices.

    Among indices, a recorded key stands for every index whose sample has held it so far.
    """
    if history.records_keys and not found["key"].null_count:
        return found["key"]
    indices = found["index"].drop_null().to_pylist()
    if history.records_keys:
        indices += _indices_now(_deliveries(history, found["key"])).drop_null().to_pylist()
    return list(dict.fromkeys(indices))


def most_per_step(history: History) -> int:
    """The most samples that a step has, as far as the attempts' settings tell."""
    return max(
        (attempt.world_size * attempt.accumulate * (attempt.batch_size or 1) for attempt, _ in history.ancestors),
        default=1,
    )


def _tally_for(history: History, selection: Selection, top: int) -> IndexTally | SparseTally:
    steps = selection.step if isinstance(selection.step, range) else history.steps
    if not history.records_keys and history.dataset_length <= 4 * len(steps) * most_per_step(history):
        return IndexTally(history.dataset_length)
    return SparseTally(map(_as_numbers, _all_names(history, selection)), top)


def _all_names(history: History, selection: Selection) -> Iterator[Ints | pa.Array]:
    return (_names(history, rows)[0] for rows in history.pieces(BATCHES, sample_source(history), selection))


def _as_numbers(names: Ints | pa.Array) -> Ints:
    return names if isinstance(names, np.ndarray) else hashed(names)


def _with_usual(
    history: History, name: str, selection: Selection, spoilt: list[int]
) -> Iterator[tuple[_Logged, Floats]]:
    """Pieces of values, each with the usual level of every value. Steps without a finite value go into `spoilt`."""
    usual, waiting, levels = None, list[_Logged](), np.empty(0)

    def release(more: Floats) -> Iterator[tuple[_Logged, Floats]]:
        nonlocal levels
        levels = np.concatenate([levels, more])
        while waiting and (count := len(waiting[0].values)) <= len(levels):
            yield waiting.pop(0), levels[:count]
            levels = levels[count:]

    for rows, batches in scan_sample_values(history, selection, name):
        flat, step = Flat.of(finest_values(rows)), rows["step"].to_numpy()
        if not (finite := np.isfinite(flat.values)).all():
            # Where nothing is finite the weights are spoilt, which says nothing about the samples.
            is_sound = np.isin(step, step[flat.rows()[finite]])
            spoilt += np.unique(step[~is_sound]).tolist()
            rows, batches, step = rows.filter(is_sound), batches.filter(is_sound), step[is_sound]
            flat = Flat.of(finest_values(rows))
        if len(values := np.asarray(flat.values, np.float64)):
            usual = usual or Usual(int(flat.offsets[np.searchsorted(step, step[0], "right")]))
            names, sample = _names(history, batches, rows)
            waiting.append(_Logged(values, _as_numbers(names), sample))
            yield from release(usual.take(_made_finite(values)))
    if usual is not None:
        yield from release(usual.take(np.empty(0), is_last=True))


def _made_finite(values: Floats) -> Floats:
    """A finite neighbour stands in for each value that is not."""
    if (finite := np.isfinite(values)).all():
        return values
    return np.asarray(values[finite][np.maximum(np.cumsum(finite) - 1, 0)])


def _names(history: History, batches: pa.Table, logged: pa.Table | None = None) -> tuple[Ints | pa.Array, Ints | slice]:
    """The recorded keys, or else the indices in the present dataset, and the place of each one's value in `logged`.

    A sample that has neither is left out.
    """
    indices = present_indices(history, batches)
    if not history.records_keys:
        sample = np.flatnonzero(indices >= 0) if history.datasets.is_renumbered else slice(None)
        return inside(indices[sample], history.dataset_length), sample
    keys, sample = keys_of_rows(history, batches)
    if keys.null_count and not history.counts_keys:
        numbers = pa.array(indices[sample], mask=indices[sample] < 0).cast(pa.string()).cast(pa.binary())
        keys = pc.coalesce(keys.cast(pa.binary()), pc.binary_join_element_wise(_NO_KEY, numbers, b""))
    places = sample if logged is None else value_places(logged, sample)
    return keys.drop_null(), places[np.asarray(keys.is_valid())]


def _ahead(items: Iterable[T]) -> Iterator[T]:
    """Each item is made on another thread while the one before it is used."""
    source = iter(items)
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, source, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, source, None)
            yield item


def _highest(excess: Floats, times: Floats, top: int) -> Ints:
    """The rows with the highest scores, in that order. Of those that tie, the earlier comes first."""
    best, scores = np.empty(0, np.int64), np.empty(0)
    for start in range(0, len(times), _RANKED_AT_ONCE):
        part = slice(start, start + _RANKED_AT_ONCE)
        new = excess[part] / (times[part] + 1)
        may_enter = times[part] > 0
        if len(best) == top:
            may_enter &= ~(new <= scores[-1])  # unlike `>`, this lets a NaN in
        rows = np.flatnonzero(may_enter)
        best = np.append(best, start + rows)
        scores = np.append(scores, np.where(np.isnan(new[rows]), np.inf, new[rows]))
        if len(rows):
            order = np.argsort(-scores, kind="stable")[:top]
            best, scores = best[order], scores[order]
    return best


def _index_and_key(history: History, selection: Selection, numbers: Ints) -> dict[str, pa.Array]:
    """The columns `index` and `key`. A recorded key gets the index of its last delivery, a row its number."""
    if not history.records_keys:
        return {"index": pa.array(numbers), "key": history.datasets.keys_of(numbers, history.datasets.present)}
    texts = _with_hashes(_all_names(history, selection), numbers)
    keys = pa.array([None if text.startswith(_NO_KEY) else text.decode() for text in texts], pa.string())
    if history.is_packed:
        return {"index": numbers_of(keys), "key": keys}
    indices = {text: int(text[1:]) for text in texts if text.startswith(_NO_KEY)}
    if not history.is_stream:
        found = _deliveries(history, keys)
        delivered = found["key"].cast(pa.binary()).to_pylist()
        indices |= zip(delivered, _indices_now(found).to_pylist(), strict=True)
    return {"index": pa.array(map(indices.get, texts), pa.int64()), "key": keys}


def _with_hashes(names: Iterator[pa.Array], hashes: Ints) -> list[bytes]:
    """The name that has each of the hashes."""
    found: dict[int, bytes] = {}
    while len(found) < len(hashes):
        at = np.flatnonzero(np.isin(numbers := hashed(some := next(names)), hashes))
        found |= zip(numbers[at].tolist(), some.take(at).cast(pa.binary()).to_pylist(), strict=True)
    return [found[number] for number in hashes.tolist()]


def _deliveries(history: History, keys: pa.Array | pa.ChunkedArray) -> pa.Table:
    return trace(history, Wanted(history, keys.drop_null().to_pylist()))


def _indices_now(samples: pa.Table) -> pa.ChunkedArray:
    return samples["index_now" if "index_now" in samples.column_names else "index"]
