"""The lock file that keeps two jobs from recording to the same directory at once."""

import os
from pathlib import Path

from filelock import FileLock, Timeout

from ledger.errors import LedgerError, disk

LOCK = "ledger.lock"


def try_lock(path: Path, wait: float = 0.0) -> FileLock | None:
    """The directory's lock, or None if another process has it. The system frees it when its holder dies."""
    with disk("write to", path):
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / LOCK, thread_local=False)
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            return None
    return lock


def take_lock(path: Path) -> FileLock:
    # The wait covers a job that is just dying, and ranks that look at the lock at the same moment.
    """The directory's lock. It is an error if another job has it."""
    lock = try_lock(path, wait=2.0)
    if lock is None:
        raise LedgerError(
            f"{path} is in use by another job. Wait for that job to end, or use another directory. "
            "If these processes are ranks of one job, call init_process_group before the first batch."
        )
    return lock


def check_free(path: Path) -> None:
    """Raise if another job has the directory's lock. Unlike `take_lock`, it creates no directory."""
    if os.path.exists(path / LOCK):
        take_lock(path).release()
