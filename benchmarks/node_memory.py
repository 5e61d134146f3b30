"""The memory of a whole job on one node: its ranks, their workers and the helper."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import psutil

from benchmarks.processes import alone

T = TypeVar("T")

_SECONDS = 0.05


def peak_during(job: Callable[[], T]) -> tuple[int, T]:
    """The most bytes that the processes under this one take beyond what they took before, and the job's result."""
    alone(int)  # the server that forks them belongs to the baseline
    before, has_ended = _proportional_size(), threading.Event()

    def watch() -> int:
        peak = before + 1
        while not has_ended.wait(_SECONDS):
            peak = max(peak, _proportional_size())
        return peak

    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(watch)
        try:
            result = job()
        finally:
            has_ended.set()
    return peak.result() - before, result


def _proportional_size() -> int:
    """A page that several processes share counts once, and so does a page of a mapped file."""
    total = 0
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has ended
            total += process.memory_full_info().pss
    return total
