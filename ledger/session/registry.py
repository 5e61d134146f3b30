"""The loaders of this process that are open, so that each is closed: by its successor, or at exit.

Nothing here keeps a loader alive. One that the job lets go of closes by itself, in the background.
"""

import atexit
import multiprocessing.util
import os
import sys
import weakref
from functools import cache
from typing import Protocol

from ledger.errors import LedgerError
from ledger.format.directory import Location

CLOSE_SECONDS = 30.0
# After an exception the other ranks are most likely stuck in a collective, and the launcher is waiting.
FAILING_SECONDS = 3.0


class Closable(Protocol):
    """A loader's session, or what is left of one."""

    def close(self, seconds: float, failing: bool = False, patient: bool = True) -> None: ...


# By process too, since a forked child must leave its parent's loaders alone.
_open: weakref.WeakValueDictionary[tuple[int, Location], Closable] = weakref.WeakValueDictionary()
# Replays hold nothing open, and are closed only to say if passes were left.
_replays: weakref.WeakKeyDictionary[Closable, int] = weakref.WeakKeyDictionary()


def watch(replay: Closable) -> None:
    """Have a replay closed at exit."""
    _replays[replay] = os.getpid()


def claim(path: Location, session: Closable) -> None:
    """Register the session for that path, and close this process's earlier loader on it."""
    earlier = _open.get((os.getpid(), path))
    if earlier is not None and earlier is not session:
        earlier.close(CLOSE_SECONDS, failing=True)
    _open[os.getpid(), path] = session
    _close_at_exit_of(os.getpid())


def hand_over(path: Location, remains: Closable) -> None:
    """The path's loader is gone, and its recording has yet to end."""
    _open[os.getpid(), path] = remains


def release(path: Location, session: Closable) -> None:
    if _open.get((os.getpid(), path)) is session:
        del _open[os.getpid(), path]


@cache
def _close_at_exit_of(process: int) -> None:
    """A process that `multiprocessing` has forked skips `atexit`, and runs only such finalizers."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _close_all, exitpriority=100)


@atexit.register
def _close_all() -> None:
    # What was given to sys.exit cannot be seen from here.
    failing = hasattr(sys, "last_value") or isinstance(sys.exception(), Exception)
    sessions = [(session, process) for (process, _), session in list(_open.items())]
    for session, process in [*sessions, *_replays.items()]:
        if process == os.getpid():
            try:
                session.close(FAILING_SECONDS if failing else CLOSE_SECONDS, failing, patient=False)
            except LedgerError as error:
                print(f"ledger: {error}", file=sys.stderr)
