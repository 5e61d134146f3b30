"""Counting the samples that each pass saw, missed, repeated, padded, skipped and excluded."""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ledger.arrays import Ints
from ledger.format.tables import BATCHES, SKIPS, Table
from ledger.reading.gaps import warn_of_gaps
from ledger.reading.history import History
from ledger.reading.index_set import IndexSet
from ledger.reading.samples import Flat

PASS_COLUMNS = ("attempt", "pass", "epoch", "step", "rank", "batch", "indices", "padding", "ends_pass")
_COUNTS = ("seen", "missed", "repeated", "padded", "skipped", "excluded")
SCHEMA = pa.schema(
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
    for rows in pieces:
        if (np.diff(rows["pass"].to_numpy()) < 0).any():
            rows = rows.sort_by("pass")
        columns = {name: rows[name].to_numpy() for name in PASS_COLUMNS if name != "indices"}
        flat, padding = Flat.of(rows["indices"]), columns["padding"]
        values = flat.values[~flat.is_padding(padding)] if padding.any() else flat.values
        offsets = flat.offsets - np.concatenate([[0], np.cumsum(padding)])
        edges = [*np.flatnonzero(np.diff(columns["pass"], prepend=-1)).tolist(), len(rows)]
        for start, end in itertools.pairwise(edges):
            yield PassPiece(
                table,
                (int(columns["pass"][start]), int(columns["epoch"][start])),
                {name: column[start:end] for name, column in columns.items()},
                Flat(values[offsets[start] : offsets[end]], offsets[start : end + 1] - offsets[start]),
            )


def coverage(history: History) -> pa.Table:
    """One row per pass. Seen, skipped, excluded and missed add up to the dataset's length, but for what an
    epoch had had when `start_at` joined it."""
    warn_of_gaps(history)
    key = attrgetter("pass_and_epoch")
    # The merge is stable, so a pass's skips come after all that it received.
    streams = (pass_pieces(table, history.scan(table, columns=PASS_COLUMNS)) for table in (BATCHES, SKIPS))
    passes = itertools.groupby(heapq.merge(*streams, key=key), key)
    rows = [_cover(history, number, epoch, group) for (number, epoch), group in passes]
    return pa.Table.from_pylist(rows, SCHEMA)


def _cover(history: History, number: int, epoch: int, group: Iterable[PassPiece]) -> dict[str, Any]:
    met = IndexSet(history.dataset_length)
    row: dict[str, Any] = {"epoch": epoch, "pass": number, "finished": False, **dict.fromkeys(_COUNTS, 0)}
    attempts: set[int] = set()
    for table, _, columns, indices in group:
        again = len(met.add(indices.values))
        row["seen" if table is BATCHES else "skipped"] += len(indices.values) - again
        row["finished"] |= bool(columns["ends_pass"].any())
        attempts.update(columns["attempt"].tolist())
        if table is BATCHES:
            row["repeated"] += again
            row["padded"] += int(columns["padding"].sum())
            row.setdefault("first_step", int(columns["step"][0]))
            row["last_step"] = int(columns["step"][-1])
    for attempt in map(history.snapshot.attempt, attempts):
        if len(excluded := history.excluded(attempt)):
            row["excluded"] += len(excluded) - len(met.add(excluded))
    joined = history.ancestors[0].attempt.joined
    before = joined.samples if joined and joined.epoch == epoch == number else 0  # its passes count from the epoch
    return row | {"missed": max(0, met.length - met.count - before)}
