"""Writing a history's rows to one Parquet, Arrow or CSV file, piece by piece so that memory stays bounded.

With 1,000 names logged at every batch, `--rows values` as Parquet takes 282 MB for 200,000 rows and 447 MB for a
million. As `.arrow` it takes about 220 MB for both.
"""

import itertools
from collections.abc import Callable, Iterator
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from ledger.errors import LedgerError
from ledger.reading.queries import metrics, sample_values, samples
from ledger.reading.scan.history import History, Selection
from ledger.reading.text.formulas import guarded, guarded_column
from ledger.reading.text.output_files import output_file


class Rows(StrEnum):
    """What one row of the exported file stands for."""

    BATCHES = "batches"
    SAMPLES = "samples"
    VALUES = "values"
    METRICS = "metrics"
    SKIPS = "skips"


def _scan_values(history: History, selection: Selection) -> Iterator[pa.Table]:
    if not (names := metrics.metric_names(history, selection.superseded)):
        raise LedgerError(f"Nothing was logged in {history.path}. Call loader.log(loss=losses), or use --rows samples.")
    return sample_values.scan_samples_with_values(history, selection, names)


_SCANS: dict[Rows, Callable[[History, Selection], Iterator[pa.Table]]] = {
    Rows.BATCHES: samples.scan_batches,
    Rows.SAMPLES: samples.scan_samples,
    Rows.VALUES: _scan_values,
    Rows.METRICS: metrics.scan_metrics,
    Rows.SKIPS: samples.scan_skips,
}
# Every command imports this module, and most would only lose time by importing the writers.
_WRITERS: dict[str, Callable[[BinaryIO, pa.Schema], Any]] = {
    ".parquet": lambda file, schema: import_module("pyarrow.parquet").ParquetWriter(file, schema, compression="zstd"),
    ".arrow": lambda file, schema: pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions(compression="zstd")),
    ".csv": lambda file, schema: import_module("pyarrow.csv").CSVWriter(file, schema),
}
_GROUP_BYTES = 16 << 20
_FOOTER_BYTES = 2 << 10
"""About what Parquet's writer holds for each column of each row group, until it writes the footer."""
_CHUNK_BYTES = 512
"""About what a chunk of a column takes besides its values."""


def export(history: History, path: Path, rows: Rows, selection: Selection) -> int:
    """Write the file in the format that its suffix names, and return the number of rows."""
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise LedgerError(f"{path} names no format. End it in .parquet, .arrow or .csv.")
    pieces = _SCANS[rows](history, selection)
    if suffix == ".csv":
        pieces = map(_for_spreadsheets, pieces)
    first, count = next(pieces), 0
    grouped = _row_groups if suffix == ".parquet" else _grouped
    with output_file(path) as file, _WRITERS[suffix](file, first.schema) as writer:
        for group in grouped(itertools.chain([first], pieces)):
            writer.write_table(group)
            count += len(group)
            del group  # or it would be held while the next one is collected
    return count


def _grouped(pieces: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Fewer and larger pieces, since each costs the writer and the reader some time."""
    held, size = [], 0
    for piece in pieces:
        held.append(piece)
        size += piece.nbytes
        if size >= _GROUP_BYTES:
            yield pa.concat_tables(held).combine_chunks()
            held, size = [], 0
    if held:
        yield pa.concat_tables(held).combine_chunks()


def _row_groups(pieces: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Parquet's row groups. The writer remembers each to the end, so they are as few as memory allows.

    Once the footer outweighs a group, the groups grow with it, which keeps the sum of the two least.
    """
    footer = 0
    for first in pieces:
        group = _RowGroup(first)
        while group.size < max(_GROUP_BYTES, footer) and (piece := next(pieces, None)) is not None:
            group.add(piece)
        yield group.table()
        footer += _FOOTER_BYTES * first.num_columns


class _RowGroup:
    """Collects pieces without their columns of only nulls, so that a name that is seldom logged takes no memory."""

    def __init__(self, first: pa.Table) -> None:
        self.size = self._rows = 0
        self._schema = first.schema
        self._parts: list[list[tuple[int, pa.ChunkedArray]]] = [[] for _ in first.schema]
        """For each column, the parts that have values, each with its first row."""
        self.add(first)

    def add(self, piece: pa.Table) -> None:
        rows = len(piece)
        for parts, column in zip(self._parts, piece.columns, strict=True):
            if column.null_count < rows:
                parts.append((self._rows, column))
                self.size += column.nbytes + _CHUNK_BYTES
        self._rows += rows

    def table(self) -> pa.Table:
        nulls = {kind: pa.nulls(self._rows, kind) for kind in set(self._schema.types)}
        columns = []
        for kind, parts in zip(self._schema.types, self._parts, strict=True):
            chunks, filled = list[pa.Array](), 0
            for start, column in parts:
                chunks += [nulls[kind][filled:start], *column.chunks] if filled < start else column.chunks
                filled = start + len(column)
            columns.append(pa.chunked_array([*chunks, nulls[kind][filled:]], kind))
        return pa.table(columns, schema=self._schema)


def _quoted(lists: pa.ChunkedArray) -> pa.Array:
    """The lists with each key in quotes, since a key may hold commas and brackets itself."""
    whole = lists.combine_chunks()
    escaped = pc.replace_substring_regex(whole.flatten(), r'(["\\])', r"\\\1")
    quoted = pc.binary_join_element_wise('"', escaped, '"', "").fill_null("null")
    ends = pc.cumulative_sum(whole.value_lengths().fill_null(0))
    return pa.ListArray.from_arrays(pa.concat_arrays([pa.array([0], ends.type), ends]), quoted, mask=whole.is_null())


def _for_spreadsheets(rows: pa.Table) -> pa.Table:
    """Lists as bracketed text, and a quote before any text that would be taken for a formula."""
    columns = {}
    for name, column in zip(rows.column_names, rows.columns, strict=True):
        if pa.types.is_list(column.type):
            texts = _quoted(column) if column.type.value_type == pa.string() else column.cast(pa.list_(pa.string()))
            joined = pc.binary_join(texts, ", ")
            column = pc.binary_join_element_wise("[", joined, "]", "")
        elif pa.types.is_string(column.type):
            column = guarded_column(column)
        columns[guarded(name)] = column
    return pa.table(columns)
