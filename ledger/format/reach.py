"""The file that says how far an attempt's record should reach, so that a missing tail can be told from the job's end.

Rank 0 writes it every few seconds, for the steps that are no longer the job's last moments, and at `close`.
"""

from dataclasses import dataclass

from ledger.format import documents
from ledger.format.directory import RunDirectory
from ledger.format.documents import Count

_REMEDY = "Restore it from a copy of the run, or remove it: it holds no batches."


@dataclass(frozen=True)
class _Reach:
    """The file's fields."""

    steps: Count
    """Every rank should have all the steps before this one."""


def _file_name(attempt: int) -> str:
    return f"attempts/{attempt:06d}.reach.json"


def read_reach(directory: RunDirectory, attempt: int) -> int:
    """The number of steps that every rank should have, or 0 if nothing is known."""
    name = _file_name(attempt)
    data = directory.storage.read(name)
    return 0 if data is None else documents.decode(data, _Reach, directory.storage.locate(name), _REMEDY).steps


def write_reach(directory: RunDirectory, attempt: int, steps: int) -> None:
    directory.storage.put(_file_name(attempt), documents.encode(_Reach(steps)) + b"\n")
