"""Counting the samples that each pass saw, missed, repeated, padded, skipped and excluded."""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from ledger.arrays import Ints
from ledger.format.attempts import Attempt
from ledger.format.tables import BATCHES, SKIPS, Table
from ledger.reading.numbers.flat import Flat, group_starts
from ledger.reading.numbers.index_set import IndexSet
from ledger.reading.queries.stream_coverage import stream_passes
from ledger.reading.scan.details import LeftOut, left_out
from ledger.reading.scan.gaps import warn_of_gaps
from ledger.reading.scan.history import History

PASS_COLUMNS = ("attempt", "pass", "epoch", "step", "rank", "batch", "indices", "padding", "ends_pass")
_COUNTS = ("seen", "missed", "repeated", "padded", "skipped", "excluded")
_SCHEMA = pa.schema(
    [
        *((name, pa.int64()) for name in ("epoch", "pass", "first_step", "last_step", *_COUNTS)),
        ("finished", pa.bool_()),
    ]
)


class PassPiece(NamedTuple):
    """Some batches of one pass, as numpy arrays: slicing those is what keeps tiny epochs cheap."""

    table: Table
    pass_and_epoch: tuple[int, int]
    columns: dict[str, Ints]
    indices: Flat
    """Without padding."""


def pass_pieces(table: Table, pieces: Iterable[pa.Table]) -> Iterator[PassPiece]:
    """Cut a scan of `PASS_COLUMNS` wherever the pass changes."""
    for rows in pieces:
        if (np.diff(rows["pass"].to_numpy()) < 0).any():
            rows = rows.sort_by("pass")
        columns = {name: rows[name].to_numpy() for name in PASS_COLUMNS if name != "indices"}
        flat, padding = Flat.of(rows["indices"]), columns["padding"]
        values = flat.without(padding)
        offsets = flat.offsets - np.concatenate([[0], np.cumsum(padding)])
        edges = [*group_starts(columns["pass"]).tolist(), len(rows)]
        for start, end in itertools.pairwise(edges):
            yield PassPiece(
                table,
                (int(columns["pass"][start]), int(columns["epoch"][start])),
                {name: column[start:end] for name, column in columns.items()},
                Flat(values[offsets[start] : offsets[end]], offsets[start : end + 1] - offsets[start]),
            )


class PassDatasets:
    """Says which dataset a pass is counted against. If `resume="adapt"` changed it during the pass, it is the last."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._changes = {attempt.change.within_pass: attempt for attempt, _ in history.ancestors if attempt.change}

    def attempt_of(self, number: int, first: PassPiece) -> Attempt:
        """An attempt that had the dataset of the pass with that number. `first` is any piece of the pass."""
        return self._changes.get(number) or self._history.snapshot.attempt(int(first.columns["attempt"][0]))

    def indices(self, piece: PassPiece, attempt: Attempt) -> Ints:
        """The piece's samples by their index in that attempt's dataset; -1 for those that it lacks."""
        if not (attempt.parts or self._history.datasets.is_renumbered):
            return piece.indices.values
        row = piece.indices.rows()
        return self.placed(piece.indices.values, piece.columns["attempt"][row], piece.columns["rank"][row], attempt)

    def placed(self, indices: Ints, attempts: Ints, ranks: Ints, attempt: Attempt) -> Ints:
        """The same for indices that each come with their own attempt and rank."""
        if attempt.parts:  # they count as one dataset, in the order of their ranks
            return cast(Ints, indices + np.cumsum([0, *attempt.parts])[np.minimum(ranks, len(attempt.parts) - 1)])
        datasets = self._history.datasets
        found = datasets.translate_each(indices, attempts, datasets.of(attempt.number))
        return np.where(found < attempt.dataset_length, found, -1)  # that dataset may have grown since


def coverage(history: History) -> pa.Table:
    """One row per pass, in which seen, skipped, excluded and missed add up to the length of the dataset.

    There are two exceptions. The samples that came before `start_at` joined an epoch are in none of the counts. And a
    stream has no length, so nothing says what it missed.
    """
    warn_of_gaps(history)
    if history.is_stream:
        return pa.Table.from_pylist(sorted(stream_passes(history), key=itemgetter("pass", "epoch")), _SCHEMA)
    key, datasets = attrgetter("pass_and_epoch"), PassDatasets(history)
    # The merge is stable, so a pass's skips come after all that it received.
    streams = (pass_pieces(table, history.scan(table, columns=PASS_COLUMNS)) for table in (BATCHES, SKIPS))
    passes = itertools.groupby(heapq.merge(*streams, key=key), key)
    drawn = left_out(history)
    rows = [_cover(history, datasets, drawn, number, epoch, group) for (number, epoch), group in passes]
    return pa.Table.from_pylist(rows, _SCHEMA)


def _cover(
    history: History, datasets: PassDatasets, drawn: LeftOut, number: int, epoch: int, group: Iterator[PassPiece]
) -> dict[str, Any]:
    """The row of one pass. The received, skipped and excluded indices go into one set in turn, so each counts once."""
    first = next(group)
    last = datasets.attempt_of(number, first)
    met, change = IndexSet(sum(last.parts) or last.dataset_length), last.change
    is_ended = change is not None and change.within_pass == number and change.ends_pass
    row: dict[str, Any] = {"epoch": epoch, "pass": number, "finished": is_ended, **dict.fromkeys(_COUNTS, 0)}
    attempts = {last.number}
    for table, pieces in itertools.groupby(itertools.chain([first], group), attrgetter("table")):
        for piece in pieces:
            columns, indices = piece.columns, datasets.indices(piece, last)
            met.add(indices[indices >= 0] if history.datasets.is_renumbered else indices)
            row["finished"] |= bool(columns["ends_pass"].any())
            attempts.update(columns["attempt"].tolist())
            if table is BATCHES:
                row["padded"] += int(columns["padding"].sum())
                row.setdefault("first_step", int(columns["step"][0]))
                row["last_step"] = int(columns["step"][-1])
        if table is BATCHES:
            row["seen"], row["repeated"] = met.count, met.added - met.count
    row["skipped"] = met.count - row["seen"]
    for attempt in attempts:
        numberings = history.datasets.of(attempt), history.datasets.of(last.number)
        excluded = history.datasets.translate(history.excluded(history.snapshot.attempt(attempt)), *numberings)
        for start in np.cumsum([0, *last.parts[:-1]]).tolist():
            met.add(start + excluded[(excluded >= 0) & (start + excluded < met.length)])
    if len(drawn.indices) and "first_step" in row:
        own = drawn.within(range(row["first_step"], row["last_step"] + 1), epoch)
        excluded = datasets.placed(own.indices, own.attempt, own.rank, last)
        met.add(excluded[excluded >= 0])
    row["excluded"] = met.count - row["seen"] - row["skipped"]
    joined = history.ancestors[0].attempt.joined
    # A job that has joined numbers its passes from the epoch that it joined.
    before = joined.samples if joined and joined.epoch == epoch == number else 0
    return row | {"missed": max(0, met.length - met.count - before)}
