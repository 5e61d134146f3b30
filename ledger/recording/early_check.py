"""Saying at once that ranks have the same batches, while the job can still be stopped."""

from contextlib import suppress

from ledger.errors import LedgerError
from ledger.format.directory import RunDirectory
from ledger.format.storage import LocalStorage
from ledger.reading.auditing.twins import early_warning
from ledger.reading.scan.history import History
from ledger.reading.scan.snapshot import Snapshot

_MOST_LOOKS = 32


class EarlyCheck:
    """For one job, on rank 0's node. It reads only that disk, so a slow bucket does not hold up its caller."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = RunDirectory(directory.path, directory.run_id, LocalStorage(directory.path))
        self._looks_left, self._progress = _MOST_LOOKS, 0

    @property
    def is_over(self) -> bool:
        return not self._looks_left

    def look(self, attempt: int, progress: int) -> str | None:
        """`progress` changes whenever more of the attempt has arrived. A warning is returned only once."""
        if self.is_over or progress == self._progress:
            return None
        self._looks_left, self._progress = self._looks_left - 1, progress
        with suppress(LedgerError):  # `verify` and the gather say what is wrong with the files
            is_over, warning = early_warning(History(Snapshot(self._directory), attempt).without_warnings())
            self._looks_left *= not is_over
            return warning
        return None
