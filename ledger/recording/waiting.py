"""Waiting for other ranks with a deadline, and naming those that do not come."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from ledger.errors import LedgerError

_GPU_SECONDS = 5.0


def setting(name: str, default: float, highest: float) -> float:
    """A number from the environment."""
    try:
        value = float(os.environ.get(name) or default)
    except ValueError:
        value = -1.0
    if not 0 <= value <= highest:
        raise LedgerError(f"{name} must be a number from 0 to {highest:.0f}, not {os.environ[name]!r}.")
    return value


def deadline_seconds() -> float:
    return setting("LEDGER_TIMEOUT", 300, 1e6)


def polls(seconds: float, least_pause: float = 0.001) -> Iterator[None]:
    """Yield now, and again at growing intervals until the time is up. Unlike a store's wait, Ctrl-C ends it."""
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        yield
        if waited >= seconds:
            return
        time.sleep(least_pause + min(waited / 10, 0.1))


def wait_for_gpu(write_arrived: Callable[[], bool]) -> None:
    """At a job's end: call that until it says that nothing is left on the GPU, which may be what has ended the job."""
    with suppress(RuntimeError):
        any(write_arrived() for _ in polls(_GPU_SECONDS))


def name_ranks(ranks: Iterable[int]) -> str:
    names = [str(rank) for rank in ranks]
    more = f" and {len(names) - 16} more" if len(names) > 16 else ""
    return f"rank{'s' * (len(names) > 1)} {', '.join(names[:16])}{more}"
