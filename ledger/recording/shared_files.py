"""A large file that rank 0 makes and every node needs. Each node keeps one copy, in its folder for temporary files."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ledger.errors import LedgerError, disk
from ledger.format.atomic import atomic_file
from ledger.recording import messages
from ledger.recording.messages import SHARED_PREFIX, Download, Endpoint
from ledger.recording.options import OPTIONS
from ledger.recording.waiting import polls

PRIVATE = 0o600
"""The mode of these files, since the folder is every user's."""


def path_of(run_id: str, name: str) -> Path:
    return Path(tempfile.gettempdir(), f"{SHARED_PREFIX}{run_id}-{name}")


def remove(run_id: str, but: Path | None = None) -> None:
    """Also those that a killed job has left. A process that has one mapped keeps it."""
    for path in Path(tempfile.gettempdir()).glob(f"{SHARED_PREFIX}{run_id}-*"):
        if but is None or not path.name.startswith(but.name):
            with suppress(OSError):
                os.unlink(path)


def read_part(asked: Download) -> bytes:
    """In rank 0's helper."""
    with open(Path(tempfile.gettempdir(), asked.name), "rb") as file:
        file.seek(asked.at)
        return file.read(OPTIONS.message_bytes)


def download(endpoint: Endpoint, path: Path, size: int, seconds: float) -> None:
    """The first process of a node to come here does it for them all."""
    with disk("write", path), FileLock(f"{path}.lock"):
        if not path.exists():
            with atomic_file(path, draft_name=f"{path.name}.draft", sync=False) as file:
                os.fchmod(file.fileno(), PRIVATE)
                while file.tell() < size:
                    file.write(_part(endpoint, Download(path.name, file.tell()), seconds))


def _part(endpoint: Endpoint, asked: Download, seconds: float) -> memoryview:
    for _ in polls(seconds):
        with suppress(OSError):
            if part := messages.exchange(endpoint, asked, int, OPTIONS.silence_seconds)[1]:
                return part
    raise LedgerError(f"Rank 0 did not send {asked.name} within {seconds:g} s. LEDGER_TIMEOUT sets the deadline.")
