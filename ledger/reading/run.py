"""`ledger.open`, and the questions that a run answers."""

import pyarrow as pa

from ledger.format.directory import PathLike, RunDirectory
from ledger.format.tables import BATCHES
from ledger.reading.history import Filter, History
from ledger.reading.snapshot import Snapshot


class Run:
    """A run as it was when it was opened, seen from the history of one attempt."""

    def __init__(self, path: PathLike, attempt: int | None = None) -> None:
        self._history = History(Snapshot(RunDirectory.open(path)), attempt)

    def batches(
        self, epoch: Filter = None, step: Filter = None, rank: Filter = None, superseded: bool = False
    ) -> pa.Table:
        """One row per batch, by step, rank and order of delivery."""
        return self._history.read(BATCHES, epoch=epoch, step=step, rank=rank, superseded=superseded)


def open(path: PathLike, attempt: int | None = None) -> Run:
    """Open a finished, live or crashed run for reading."""
    return Run(path, attempt)
