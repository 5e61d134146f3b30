"""Reading a run's small files by its directory or its URL."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ledger import LedgerError
from ledger.buckets.remote import Remote
from ledger.buckets.urls import Url

_IDLE_SECONDS = 20.0


def new_client(url: Url, idle_seconds: float | None = None) -> Remote:
    """A `FileClient`. It is in a process of its own, since this one forks workers."""
    return Remote("ledger.train.file_client:FileClient", url, idle_seconds=idle_seconds)


@cache
def client_for(url: Url) -> Remote:
    """The one that start-up shares."""
    return new_client(url, _IDLE_SECONDS)


@contextmanager
def reaching(action: str, place: Url) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LedgerError(
            f"Cannot {action} {place}: {str(error).rstrip('.')}. Check the URL, the credentials and AWS_ENDPOINT_URL."
        ) from error


def read_file(run: str | Path | Url, name: str) -> bytes | None:
    """None if there is no such file."""
    if isinstance(run, Url):
        with reaching("read", run / name):
            data: bytes | None = client_for(run).call("get", name)
        return data
    path = Path(os.path.expanduser(run), name)
    try:
        # Unlike pathlib, this leaves a bad path for `ledger.open` to explain.
        return path.read_bytes() if os.path.isfile(path) else None
    except OSError as error:
        raise LedgerError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
