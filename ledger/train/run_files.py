"""Reading and writing the trainer's own files in a run, with errors that say what to do."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO

from ledger import LedgerError
from ledger.buckets.client import Client
from ledger.buckets.urls import Url

_PATIENCE_SECONDS = 240.0


@cache
def client_for(url: Url) -> Client:
    """A client that all of start-up shares. It waits out an outage, as the ledger's own start-up does."""
    return Client(url, _PATIENCE_SECONDS)


@contextmanager
def reaching(action: str, place: Url) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LedgerError(
            f"Cannot {action} {place}: {str(error).rstrip('.')}. Check the URL, the credentials and the server."
        ) from error


def read_file(run: str | Path | Url, name: str) -> bytes | None:
    """A small file of the run in that directory or at that URL, or None if there is no such file."""
    if isinstance(run, Url):
        with reaching("read", run / name):
            return client_for(run).get(name)
    path = Path(os.path.expanduser(run), name)
    try:
        # Unlike pathlib, this leaves a bad path for `ledger.open` to explain.
        return path.read_bytes() if os.path.isfile(path) else None
    except OSError as error:
        raise LedgerError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        # A path that cannot be a run's has no checkpoints, and the ledger says what is wrong with it.
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            return []
        raise LedgerError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error


# The trainer shows how to use the public API, so it does not borrow the package's own atomic writer.
def write_atomic(path: Path, write: Callable[[BinaryIO], object], draft_name: str = ".draft") -> None:
    # One name for all drafts, so that the next save replaces what a killed job left.
    draft = path.with_name(draft_name)
    with changing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@contextmanager
def changing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as a RuntimeError
        raise LedgerError(
            f"Cannot write {path}: {error}. Check the permissions and the free space, then launch again."
        ) from error
