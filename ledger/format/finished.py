"""Finished files: the compressed Arrow files that hold a table's rows for good, and the manifest that lists them.

A finished file is written once and never changed. Its name gives its attempt, epochs and steps, so a query opens only
the files that it needs. The name ends in the checksum of all its bytes.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from ledger.errors import Damaged
from ledger.format.directory import RunDirectory
from ledger.format.journals import Spans
from ledger.format.storage import MANIFEST, RESTORE, Storage, read_required
from ledger.format.tables import TABLES, Table

# A query for one step decompresses one record batch, of about this size.
_RECORD_BATCH_BYTES = 1 << 20
_NAME = re.compile(r"([0-9]{6,})-a([0-9]+)-e([0-9]+)-([0-9]+)-s([0-9]+)-([0-9]+)-[0-9a-f]{16}\.arrow")


def to_bytes(parts: Sequence[pa.RecordBatch], schema: pa.Schema) -> tuple[memoryview, str]:
    """A compressed Arrow IPC file and its checksum."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 1), use_threads=False)
    with pa.ipc.new_file(sink, schema, options=options) as writer:
        for part in parts:
            writer.write_batch(part)
    data = memoryview(sink.getvalue())
    return data, xxhash.xxh3_64_hexdigest(data)


def checked_bytes(storage: Storage, name: str) -> pa.Buffer:
    """The file's bytes if they match its name. Arrow reads most flipped bits as data, or crashes on them."""
    data = read_required(storage, name)
    expected, found = name.removesuffix(".arrow")[-16:], xxhash.xxh3_64_hexdigest(data)
    if found != expected:
        raise Damaged(f"{storage.locate(name)} is damaged: its checksum is {found}, not {expected}. {RESTORE}")
    return pa.py_buffer(data)


@dataclass(frozen=True)
class _Contents:
    """What a finished file says about itself, as JSON in its schema's metadata."""

    run_id: str
    steps: list[tuple[int, int]]
    """The first and last step of each record batch."""
    spans: dict[int, list[tuple[int, int]]]
    """What this file and the earlier ones of its table and attempt hold of the journals."""
    follows: int | None = None
    """The `fingerprint` of the run's files of all tables when this one was written. Its spans count on those."""


class FinishedFile(NamedTuple):
    """What a finished file's name says about it. `number` counts the files of its table from 0."""

    number: int
    attempt: int
    first_epoch: int
    last_epoch: int
    first_step: int
    last_step: int
    name: str

    def name_in(self, table: Table) -> str:
        """Its name in the run's storage and in the manifest."""
        return f"{table.name}/{self.name}"


def parse_name(name: str) -> FinishedFile | None:
    match = _NAME.fullmatch(name)
    return FinishedFile._make([*map(int, match.groups()), name]) if match else None


def _describe(data: pa.Buffer, location: str) -> tuple[pa.Schema, _Contents]:
    try:
        schema = pa.ipc.open_file(data).schema
        return schema, msgspec.json.decode((schema.metadata or {})[b"ledger"], type=_Contents)
    except (pa.ArrowException, KeyError, msgspec.MsgspecError):
        raise Damaged(f"{location} is not a file that a ledger wrote. Move it out of the run.") from None


def run_id_in(storage: Storage) -> str | None:
    """The run that the first sound finished file belongs to."""
    for name in (f"{table.name}/{file}" for table in TABLES for file in storage.list(table.name) if parse_name(file)):
        with suppress(Damaged):
            return _describe(checked_bytes(storage, name), name)[1].run_id
    return None


class OpenFile:
    """A finished file in memory, ready to be read. Opening checks its checksum, and that it belongs to this run."""

    def __init__(self, directory: RunDirectory, table: Table, file: FinishedFile) -> None:
        name = file.name_in(table)
        location = directory.storage.locate(name)
        self._data, self._table = checked_bytes(directory.storage, name), table
        schema, contents = _describe(self._data, location)
        if contents.run_id != directory.run_id:
            raise Damaged(
                f"{location} belongs to run {contents.run_id}, and this is run {directory.run_id}. "
                "Move it out of the run."
            )
        self._steps, self._names = contents.steps, schema.names
        self.spans, self.follows = Spans(contents.spans), contents.follows

    def read(self, first: int, last: int, columns: Sequence[str]) -> Iterator[pa.Table]:
        """The record batches that hold any step from `first` to `last`."""
        fields = [at for at, name in enumerate(self._names) if name in columns]
        names = [name for name in self._table.full_schema.names if name in columns]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        reader = pa.ipc.open_file(self._data, options=options)
        for at, (low, high) in enumerate(self._steps):
            if low <= last and high >= first:
                rows = pa.Table.from_batches([reader.get_batch(at).replace_schema_metadata()])
                yield rows if len(names) == len(fields) else self._table.with_columns(rows, names)


def write_finished(
    directory: RunDirectory, table: Table, number: int, rows: pa.Table, spans: Spans, follows: int
) -> FinishedFile:
    """Write `rows`, which are of one attempt and sorted by step."""
    rows = table.without_empty_extras(rows)
    (whole,) = rows.combine_chunks().to_batches()
    count = min(len(rows), -(-whole.nbytes // _RECORD_BATCH_BYTES))
    edges = list(itertools.pairwise(np.linspace(0, len(rows), count + 1).astype(int).tolist()))
    step = rows["step"].to_numpy()
    steps = [(int(step[start]), int(step[end - 1])) for start, end in edges]
    contents = msgspec.json.encode(_Contents(directory.run_id, steps, spans.by_process, follows))
    data, checksum = to_bytes(
        [whole[start:end] for start, end in edges], rows.schema.with_metadata({"ledger": contents})
    )
    epochs = pc.min_max(rows["epoch"]).as_py()
    facts = number, rows["attempt"][0].as_py(), epochs["min"], epochs["max"], steps[0][0], steps[-1][1]
    file = FinishedFile(*facts, "{:06d}-a{}-e{}-{}-s{}-{}-".format(*facts) + f"{checksum}.arrow")
    directory.storage.put(file.name_in(table), data)
    return file


def read_manifest(directory: RunDirectory) -> list[str]:
    """The files that should be there. It tells a missing file from one that was never written."""
    return (directory.storage.read(MANIFEST) or b"").decode(errors="replace").split()


def add_to_manifest(directory: RunDirectory, entries: Sequence[str]) -> None:
    # Each entry opens its own line, so one that a crash cut short spoils no other.
    directory.storage.append(MANIFEST, "".join(f"\n{entry}" for entry in entries).encode())


def finished_files(directory: RunDirectory, table: Table, manifest: Sequence[str]) -> list[FinishedFile]:
    """The table's files, oldest first, with those that the manifest lists and that are missing."""
    prefix = f"{table.name}/"
    names = {entry.removeprefix(prefix) for entry in manifest if entry.startswith(prefix)}
    for _ in range(2):  # a listing that runs beside the writer can see a file and not the one before it
        present = set(directory.storage.list(table.name))
        by_number = {
            file.number: file for name in (*sorted(names - present), *sorted(present)) if (file := parse_name(name))
        }
        if len(by_number) == max(by_number, default=-1) + 1:
            break
    return sorted(by_number.values())


def all_finished_files(directory: RunDirectory) -> dict[Table, list[FinishedFile]]:
    """Batches are listed first. They are sealed last, so what qualifies a listed batch is listed too."""
    manifest = read_manifest(directory)
    return {table: finished_files(directory, table, manifest) for table in TABLES[::-1]}


def names_of(files: Mapping[Table, Sequence[FinishedFile]]) -> list[str]:
    return [file.name_in(table) for table, of_table in files.items() for file in of_table]


def fingerprint(names: Iterable[str], of_others: int = 0) -> int:
    """A hash of a set of files, whatever their order. `of_others` is that of the set's other files."""
    return sum(map(xxhash.xxh3_64_intdigest, map(str.encode, names)), of_others) % 2**63


def sealed_spans(directory: RunDirectory, table: Table, files: Sequence[FinishedFile], attempt: int) -> Spans:
    newest = next((file for file in reversed(files) if file.attempt == attempt), None)
    return OpenFile(directory, table, newest).spans if newest else Spans()
