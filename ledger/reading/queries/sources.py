"""Adding up samples and logged values by source, in memory that goes by the size of the answer.

A value that was logged for a whole batch says nothing about one of several sources in it. Such a batch adds to no
source's mean, and leaves the sum of its sources' tokens unknown.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Bools, Floats, Ints
from ledger.errors import LedgerError, check_int
from ledger.format import details
from ledger.format.tables import BATCHES, DETAILS, METRICS
from ledger.format.watched import CLEARED, STEPS, TIMINGS
from ledger.reading.numbers.flat import Flat, list_lengths
from ledger.reading.queries.joins import BATCH_ID, StepCursor, batch_ids, check_fit
from ledger.reading.queries.sample_values import heading
from ledger.reading.scan.gaps import warn_of_gaps
from ledger.reading.scan.history import History, Selection
from ledger.reading.scan.key_values import KEY_VALUES
from ledger.reading.scan.row_keys import key_columns, keys_of_rows
from ledger.reading.scan.sources import Source, SourceCodes, has_sources

TOKENS = "tokens"
"""The logged name that is added up. Of all others, the mean is taken."""
_OURS = "step", "source", "samples", "share", "passes"
_ROW = "attempt", "rank", "seq"
_MOST_ROWS = 10_000_000


class Sums(NamedTuple):
    """Of one logged name. Each array has a row for each source, and a column for each stretch of steps."""

    total: Floats
    weight: Floats
    """How many samples or keys the total is for."""
    mixed: Floats
    """The samples that shared one value with those of another source."""


class BySource(NamedTuple):
    """What each source has given in each stretch of steps, in arrays like those of `Sums`."""

    names: list[str | None]
    starts: Ints | None
    """The first step of each stretch. None if the whole history is one."""
    samples: Floats
    passes: Floats
    """Not a number where a source's length is not known."""
    logged: dict[str, Sums]

    @property
    def mixed(self) -> list[str]:
        """The logged names that the table lacks somewhere, because they were logged for batches of several sources."""
        return [name for name, sums in self.logged.items() if (sums.mixed * _is_unknown(name, sums)).any()]

    @property
    def table(self) -> pa.Table:
        def column(values: Floats, is_null: Bools) -> pa.Array:
            return pa.array(values.T.ravel(), mask=is_null.T.ravel())

        count, stretches = self.samples.shape
        columns = {} if self.starts is None else {"step": pa.array(np.repeat(self.starts, count))}
        columns["source"] = pa.array(self.names, pa.string()).take(np.tile(np.arange(count), stretches))
        columns["samples"] = pa.array(self.samples.T.ravel().astype(np.int64))
        columns["share"] = pa.array((self.samples / np.maximum(1, self.samples.sum(axis=0))).T.ravel())
        columns["passes"] = column(self.passes, np.isnan(self.passes))
        for name, sums in sorted(self.logged.items(), key=lambda entry: (entry[0] != TOKENS, entry[0])):
            if name == TOKENS:
                columns[name] = column(sums.total, _is_unknown(name, sums) & (self.samples > 0))
            else:
                columns[heading(name, _OURS)] = column(sums.total / np.maximum(1, sums.weight), sums.weight == 0)
        return pa.table(columns)


def _is_unknown(name: str, sums: Sums) -> Bools:
    return np.asarray((sums.weight == 0) | ((sums.mixed > 0) & (name == TOKENS)))


def sources(history: History, every: int | None = None) -> BySource:
    if not has_sources(history):
        raise LedgerError(
            f"{history.path} has no sources. Record with source_of=, or make the dataset a ConcatDataset of them, as "
            "for a MixtureSampler."
        )
    every = None if every is None else check_int("every", every, 1)
    warn_of_gaps(history)
    return sources_by(history, every)


def sources_by(history: History, every: int | None) -> BySource:
    """`sources`, for a caller that has checked its arguments."""
    tally, ignored = _Tally(history, every), [*TIMINGS, STEPS, CLEARED] * history.is_watched
    for batches, recorded, logged in _pieces(history):
        samples = _Samples(batches, tally, recorded)
        tally.add(None, 0, samples.cells[samples.is_real], 1.0)
        row = pc.index_in(batch_ids(logged), batch_ids(batches))
        logged = logged.append_column("row", row).filter(row.is_valid())
        for name in set(pc.unique(logged["name"]).to_pylist()).difference(ignored):
            own = logged.filter(pc.equal(logged["name"], name))
            _add_scalars(tally, name, own.filter(own["values"].is_null()), samples)
            _add_per_sample(history, tally, name, own.filter(own["values"].is_valid()), samples)
    return tally.merged()


def _pieces(history: History) -> Iterator[tuple[pa.Table, pa.ChunkedArray | None, pa.Table]]:
    """Some batches, the sources that `source_of=` has recorded for each, and what was logged at their steps."""
    by_key = [KEY_VALUES.name] * history.records_keys
    values = StepCursor(history.pieces(METRICS, [*BATCH_ID, "step", "name", "value", "values", *by_key], Selection()))
    is_recorded = any(attempt.source_of for attempt, _ in history.ancestors)
    more = StepCursor(history.pieces(DETAILS, [*_ROW, "step", "details"], Selection())) if is_recorded else None
    for batches in history.scan(
        BATCHES, columns=[*_ROW, "serial", "step", "indices", "padding", *key_columns(history)]
    ):
        recorded = None
        if more is not None:
            rows = more.take(batches)
            texts = rows["details"].take(pc.index_in(batch_ids(batches, _ROW), batch_ids(rows, _ROW))).fill_null("{}")
            lists = [details.decode(text).sources for text in texts.to_pylist()]
            recorded = pa.chunked_array([lists], pa.list_(pa.string()))
        yield batches, recorded, values.take(batches)


class _Tally:
    """Sums by cell, which is a source in a stretch of steps. The arrays grow as sources appear."""

    def __init__(self, history: History, every: int | None) -> None:
        self.codes, steps = SourceCodes(history), history.steps
        self._every, self._first = every, steps.start - steps.start % (every or 1)
        self._starts = None if every is None else range(self._first, steps.stop if steps else 0, every)
        self._stretches = 1 if self._starts is None else len(self._starts)
        self._sums: dict[tuple[str | None, int], Floats] = {}
        """By logged name and field of `Sums`. The samples are under None."""

    def cells(self, codes: Ints, steps: Ints, sizes: Ints) -> Ints:
        if self._every is None:
            return codes
        if (rows := len(self.codes.codes) * self._stretches) > _MOST_ROWS:
            raise LedgerError(f"That would be {rows:,} rows, and the most is {_MOST_ROWS:,}. Give a larger `every`.")
        return codes * self._stretches + np.repeat((steps - self._first) // self._every, sizes)

    def add(self, name: str | None, field: int, cells: Ints, values: Floats | float) -> None:
        with np.errstate(all="ignore"):
            np.add.at(self._array(name, field), cells, values)

    def _array(self, name: str | None, field: int) -> Floats:
        held, size = self._sums.get((name, field), np.zeros(0)), len(self.codes.codes) * self._stretches
        self._sums[name, field] = held = held if len(held) == size else np.pad(held, (0, size - len(held)))
        return held

    def merged(self) -> BySource:
        """With one row for each name. Those that the data declares keep its order, and the others are sorted."""
        found: list[Source] = list(self.codes.codes)
        declared = [source.name for source in found if source.length is not None]
        others = sorted({source.name for source in found}, key=lambda name: (name is None, name))
        places = {name: at for at, name in enumerate(dict.fromkeys(declared + others))}

        def by_name(name: str | None, field: int, lengths: Floats | None = None) -> Floats:
            by_code = self._array(name, field).reshape(len(found), self._stretches)
            merged = np.zeros((len(places), self._stretches))
            with np.errstate(all="ignore"):
                at = np.array([places[source.name] for source in found], np.int64)
                np.add.at(merged, at, by_code if lengths is None else by_code / lengths[:, None])
            return merged

        passes = by_name(None, 0, np.array([source.length or np.nan for source in found], np.float64))
        names = sorted({name for name, _ in self._sums if name is not None})
        logged = {name: Sums(*(by_name(name, field) for field in range(len(Sums._fields)))) for name in names}
        starts = None if self._starts is None else np.array(self._starts, np.int64)
        return BySource(list(places), starts, by_name(None, 0), passes, logged)


_TOTAL, _WEIGHT, _MIXED = range(len(Sums._fields))


class _Samples:
    """The cell of each sample of some batches."""

    def __init__(self, batches: pa.Table, tally: _Tally, recorded: pa.ChunkedArray | None) -> None:
        self.batches, self.flat, padding = batches, Flat.of(batches["indices"]), batches["padding"].to_numpy()
        self.sizes = np.diff(self.flat.offsets)
        self.real_sizes, self.is_real = self.sizes - padding, ~self.flat.is_padding(padding)
        codes = tally.codes.of(batches["attempt"].to_numpy(), self.flat, recorded)
        self.cells = tally.cells(codes, batches["step"].to_numpy(), self.sizes)

    @cached_property
    def is_of_one_source(self) -> Bools:
        """For each batch. Padding counts, since it has a part in the batch's value."""
        found, starts = np.zeros(len(self.sizes), bool), self.flat.offsets[:-1][self.sizes > 0]
        found[self.sizes > 0] = np.minimum.reduceat(self.cells, starts) == np.maximum.reduceat(self.cells, starts)
        return found

    def places(self, rows: Ints) -> Ints | slice:
        """Those of the samples of these batches, which are sorted and distinct."""
        if len(rows) == len(self.sizes):
            return slice(None)
        sizes = self.sizes[rows]
        return np.asarray(np.arange(sizes.sum()) + np.repeat(self.flat.offsets[rows + 1] - np.cumsum(sizes), sizes))


def _add_scalars(tally: _Tally, name: str, logged: pa.Table, samples: _Samples) -> None:
    if not len(logged):
        return
    rows, values = logged["row"].to_numpy(), logged["value"].to_numpy()
    is_pure = samples.is_of_one_source[rows]
    at = samples.places(rows[~is_pure])
    tally.add(name, _MIXED, samples.cells[at][samples.is_real[at]], 1.0)
    counts = is_pure & (samples.real_sizes[rows] > 0)
    cells, sizes = samples.cells[samples.flat.offsets[rows[counts]]], samples.real_sizes[rows[counts]] * 1.0
    tally.add(name, _TOTAL, cells, values[counts] if name == TOKENS else values[counts] * sizes)
    tally.add(name, _WEIGHT, cells, sizes)


def _add_per_sample(history: History, tally: _Tally, name: str, logged: pa.Table, samples: _Samples) -> None:
    """A pack whose keys have values of their own counts for as many values."""
    if not len(logged):
        return
    rows = logged["row"].to_numpy()
    batches = samples.batches if len(rows) == len(samples.sizes) else samples.batches.take(rows)
    at = samples.places(rows)
    check_fit(history, logged, batches)
    values, is_real = np.asarray(Flat.of(logged["values"]).values, np.float64), samples.is_real[at]
    counts = np.ones(len(values))
    if history.records_keys and (by_key := list_lengths(logged[KEY_VALUES.name]) > 0).any():
        counts[np.repeat(by_key, samples.sizes[rows])] = np.bincount(
            keys_of_rows(history, batches.filter(by_key)).sample
        )
    real = slice(None) if is_real.all() else is_real
    tally.add(name, _TOTAL, samples.cells[at][real], (values * counts)[real])
    tally.add(name, _WEIGHT, samples.cells[at][real], counts[real])


def how_to_log(names: list[str]) -> str:
    example = "loss=losses) with a loss of reduction='none'" if "loss" in names else f"{names[0]}=values)"
    return (
        f"Batches of several sources had only one value of {', '.join(names[:10])}, so no source is given it. To have "
        f"it by source, log a value for each sample, as in loader.log({example}."
    )


def readable(table: pa.Table) -> list[dict[str, Any]]:
    """The rows for people: shares in percent, and all digits of the tokens."""
    rows: list[dict[str, Any]] = table.to_pylist()
    for row in rows:
        row["share"] = f"{100 * row['share']:.3g}%"
        row["source"] = "(none)" if row["source"] is None else row["source"]
        if (tokens := row.get(TOKENS)) is not None and tokens.is_integer():
            row[TOKENS] = int(tokens)
    return rows
