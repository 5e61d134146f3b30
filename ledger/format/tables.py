"""The schemas of a run's tables, and decoding frames into their rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Ints
from ledger.format import extras, frames

_INT, _INTS, _BOOL = pa.int64(), pa.list_(pa.int64()), pa.bool_()


def _ints(*names: str) -> list[tuple[str, pa.DataType]]:
    return [(name, _INT) for name in names]


@dataclass(frozen=True, eq=False)
class Table:
    """One table's description: the kind of frame that feeds it, its columns, and the columns that it is sorted by."""

    name: str
    """Also the folder of its finished files."""
    kind: int
    schema: pa.Schema
    order: tuple[str, ...]

    @cached_property
    def full_schema(self) -> pa.Schema:
        """With the columns that only some files have. They are read only if they are asked for by name."""
        return pa.schema([*self.schema, *extras.FIELDS]) if self.kind in (frames.BATCH, frames.SKIP) else self.schema

    def with_columns(self, rows: pa.Table, names: Sequence[str]) -> pa.Table:
        """Those of the rows' columns, with nulls for the ones that they lack."""
        for name in names:
            if name not in rows.schema.names:
                rows = rows.append_column(name, pa.nulls(len(rows), self.full_schema.field(name).type))
        return rows.select(names)

    def without_empty_extras(self, rows: pa.Table) -> pa.Table:
        is_used = any(column.null_count < len(rows) for column in rows.columns[len(self.schema) :])
        return rows if is_used else rows.select(self.schema.names)


_WHERE = _ints("attempt", "epoch", "step", "batch", "rank")
_BATCH = [
    *_WHERE,
    ("indices", _INTS),
    *_ints("padding", "seed", "pass", "position", "serial", "seq", "world_size"),
    ("ends_step", _BOOL),
    ("ends_pass", _BOOL),
    *_ints("load_seed", "digest"),
    ("positions", _INTS),
]
_METRIC = [
    *_WHERE,
    ("serial", _INT),
    ("name", pa.string()),
    ("value", pa.float64()),
    ("values", pa.list_(pa.float64())),
]
_PEEK = [*_ints("attempt", *frames.FIELDS[frames.PEEK]), ("kept", _BOOL)]
_DETAILS = [*_ints("attempt", *frames.FIELDS[frames.DETAILS]), ("details", pa.string())]
_BOOKMARK = [*_ints("attempt", *frames.FIELDS[frames.BOOKMARK]), ("bookmark", pa.string())]
_SAVE = [*_ints("attempt", *frames.FIELDS[frames.SAVE]), ("save", pa.string())]
_PACE = [*_ints("attempt", *frames.FIELDS[frames.PACE]), ("closes", _BOOL)]

BATCHES = Table("batches", frames.BATCH, pa.schema(_BATCH), ("step", "rank", "serial"))
METRICS = Table("metrics", frames.METRIC, pa.schema(_METRIC), ("step", "rank", "serial", "name"))
SKIPS = Table("skips", frames.SKIP, pa.schema([*_BATCH, ("failed", _BOOL)]), ("step", "rank", "seq"))
PEEKS = Table("peeks", frames.PEEK, pa.schema(_PEEK), ("step", "rank", "seq"))
DETAILS = Table("details", frames.DETAILS, pa.schema(_DETAILS), ("step", "rank", "seq"))
BOOKMARKS = Table("bookmarks", frames.BOOKMARK, pa.schema(_BOOKMARK), ("step", "rank", "serial"))
SAVES = Table("saves", frames.SAVE, pa.schema(_SAVE), ("step", "rank", "serial"))
PACES = Table("paces", frames.PACE, pa.schema(_PACE), ("step", "rank", "serial"))

# The order of sealing. With batches last, a batch in a finished file has all that qualifies it in one too.
TABLES = (PACES, SAVES, BOOKMARKS, DETAILS, PEEKS, SKIPS, METRICS, BATCHES)


def in_order(table: Table, rows: pa.Table) -> pa.Table:
    """The rows sorted; those that tie stay as they were, which is oldest first."""
    order = pc.sort_indices(rows, [(name, "ascending") for name in table.order])
    return rows if np.array_equal(order, np.arange(len(rows))) else rows.take(order)


def decode(table: Table, attempt: int, payloads: Sequence[bytes], only: Collection[str] | None = None) -> pa.Table:
    """Rows from well-formed payloads of the table's kind, of which there is at least one.

    With `only`, the costly columns are left out unless it names them.
    """
    wanted = set(table.full_schema.names if only is None else only)
    fixed = frames.FIXED_SIZE[table.kind]
    words = np.frombuffer(b"".join([payload[:fixed] for payload in payloads]), "<i8").reshape(len(payloads), -1)
    flags, text, counts = words[:, 0] >> 8 & 0xFF, words[:, 0] >> 16 & 0xFFFF, words[:, 0] >> 32
    columns = {name: words[:, at] for at, name in enumerate(frames.FIELDS[table.kind], 1)}
    keys = [columns[name] for name in reversed(table.order) if name in columns]
    # Sorting the frames is cheaper than sorting the rows, whose lists would be copied once more.
    order = np.lexsort(keys)
    flags, text, counts = flags[order], text[order], counts[order]
    payloads = [payloads[at] for at in order.tolist()]
    found = {name: column[order] for name, column in columns.items()}
    found["attempt"] = np.full(len(payloads), attempt)
    if table is PEEKS:
        found["kept"] = flags & frames.KEPT != 0
    elif table is PACES:
        found["closes"] = flags & frames.CLOSES != 0
        found["waited"] = pa.array(found["waited"], mask=flags & frames.HAS_WAIT == 0)
    elif table in (DETAILS, BOOKMARKS, SAVES):
        texts = [payload[fixed:].decode(errors="replace").rstrip() for payload in payloads]
        found[table.schema.names[-1]] = pa.array(texts)
    elif table is METRICS:
        if "name" in wanted:
            found["name"] = _names(
                [payload[fixed : fixed + size] for payload, size in zip(payloads, text.tolist(), strict=True)]
            )
        if wanted & {"value", "values"}:
            found |= _metric_values(payloads, flags, text + fixed, counts)
    else:
        with_extras = not wanted <= set(table.schema.names)
        with_lists = bool(wanted & {"indices", "positions"})
        if (with_extras or with_lists) and (flags & frames.HAS_EXTRAS).any():
            split = [(payload, frames.extras_start(payload)) for payload in payloads]
            if with_extras:
                found |= extras.columns([payload[start:-8] for payload, start in split])
            payloads = [payload[:start] for payload, start in split]
            counts = (np.array([start for _, start in split]) - fixed) >> 3
        if with_lists:
            found |= _batch_lists(payloads, flags, counts)
        for name, flag in ("ends_step", frames.ENDS_STEP), ("ends_pass", frames.ENDS_PASS), ("failed", frames.FAILED):
            found[name] = flags & flag != 0
        for name, flag in ("load_seed", frames.SEEDED), ("digest", frames.HAS_DIGEST):
            found[name] = pa.array(found[name], mask=flags & flag == 0)
    schema = pa.schema([field for field in table.full_schema if field.name in found])
    return pa.table({name: found[name] for name in schema.names}, schema=schema)


def _lists(values: npt.NDArray[np.generic], counts: Ints, present: npt.NDArray[np.bool_] | None) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values, mask=None if present is None else pa.array(~present))


def _batch_lists(payloads: Sequence[bytes], flags: Ints, counts: Ints) -> dict[str, pa.Array]:
    fixed = frames.FIXED_SIZE[frames.BATCH]
    values = np.frombuffer(b"".join([payload[fixed:] for payload in payloads]), "<i8")
    placed = flags & frames.HAS_POSITIONS != 0
    sizes = np.where(placed, counts // 2, counts)
    positions = values[:0]
    if placed.any():
        halves = np.column_stack([sizes, counts - sizes]).ravel()
        is_position = np.repeat(np.tile([False, True], len(sizes)), halves)
        values, positions = values[~is_position], values[is_position]
    return {"indices": _lists(values, sizes, None), "positions": _lists(positions, counts - sizes, placed)}


def _names(texts: list[bytes]) -> pa.Array:
    """Few of them differ, so each is decoded once."""
    coded = pa.array(texts, pa.binary()).dictionary_encode()
    return pa.array([text.decode(errors="replace") for text in coded.dictionary.to_pylist()]).take(coded.indices)


def _metric_values(payloads: Sequence[bytes], flags: Ints, starts: Ints, counts: Ints) -> dict[str, pa.Array]:
    split = zip(payloads, starts.tolist(), strict=True)
    values = np.frombuffer(b"".join([payload[start:] for payload, start in split]), "<f8")
    each = flags & frames.PER_SAMPLE != 0
    firsts, has_total = np.cumsum(counts) - counts, each & (flags & frames.HAS_TOTAL != 0)
    with np.errstate(all="ignore"):
        means = np.where(has_total, values[firsts], np.add.reduceat(values, firsts) / counts)
    is_listed = np.repeat(each, counts)
    is_listed[firsts[has_total]] = False
    return {
        "value": pa.array(means, mask=flags & frames.WITHDRAWN != 0),
        "values": _lists(values[is_listed], counts * each - has_total, each),
    }
