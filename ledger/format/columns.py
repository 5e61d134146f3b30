"""Files of one column that attempts share: a dataset's keys, and excluded indices."""

import re

import pyarrow as pa

from ledger.errors import LedgerError
from ledger.format.directory import RunDirectory, write_atomic
from ledger.format.finished import checked_bytes, to_bytes

_FOLDERS = {"key": "keys", "index": "excluded"}


def write_column(directory: RunDirectory, name: str, values: pa.Array) -> str:
    """Write the file unless it is there, and return its place in the run."""
    rows = pa.table({name: values})
    data, checksum = to_bytes(rows.to_batches(max_chunksize=1 << 18), rows.schema)
    place = f"{_FOLDERS[name]}/{checksum}.arrow"
    if not (directory.path / place).exists():
        write_atomic(directory.path / place, data)
    return place


def read_column(directory: RunDirectory, place: str) -> pa.ChunkedArray:
    if not re.fullmatch(r"(keys|excluded)/[0-9a-f]{16}\.arrow", place):
        raise LedgerError(f"An attempt of {directory.path} names {place!r}, which is no file of a ledger.")
    return pa.ipc.open_file(checked_bytes(directory.path / place)).read_all().column(0)
