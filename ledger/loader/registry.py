"""The loaders of this process that are open, so that each is closed: by its successor, or at exit."""

import atexit
import os
import sys
import weakref
from pathlib import Path

from ledger.errors import LedgerError
from ledger.loader.cursor import Cursor

CLOSE_SECONDS = 30.0
# After an exception the other ranks are most likely stuck in a collective, and the launcher is waiting.
FAILING_SECONDS = 3.0

# By process too, since a forked child must leave its parent's loaders alone.
_open: dict[tuple[int, Path], Cursor] = {}
# Replays hold nothing open, and are closed only to say if passes were left.
_replays: weakref.WeakKeyDictionary[Cursor, int] = weakref.WeakKeyDictionary()


def watch(replay: Cursor) -> None:
    _replays[replay] = os.getpid()


def claim(path: Path, cursor: Cursor) -> None:
    earlier = _open.get((os.getpid(), path))
    if earlier is not None and earlier is not cursor:
        earlier.close(CLOSE_SECONDS, failing=True)
    _open[os.getpid(), path] = cursor


def release(path: Path, cursor: Cursor) -> None:
    if _open.get((os.getpid(), path)) is cursor:
        del _open[os.getpid(), path]


@atexit.register
def _close_all() -> None:
    failing = hasattr(sys, "last_value")
    for cursor, process in [*((one, process) for (process, _), one in _open.items()), *_replays.items()]:
        if process == os.getpid():
            try:
                cursor.close(FAILING_SECONDS if failing else CLOSE_SECONDS, failing)
            except LedgerError as error:
                print(f"ledger: {error}", file=sys.stderr)
