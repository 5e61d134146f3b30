"""What a call costs this process, and how repeats become one figure."""

import gc
import re
import resource
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Cost(NamedTuple):
    cpu: float
    """Seconds on all threads, and in child processes that have ended."""
    wall: float
    memory: float
    """Bytes at the peak above the start. It is true of a process's first call only: later ones reuse its pages."""


def measure(action: Callable[[], T]) -> tuple[Cost, T]:
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _memory()
    cpu, wall = _cpu(), time.perf_counter()
    result = action()
    cpu, wall = _cpu() - cpu, time.perf_counter() - wall
    after = _memory()
    # A forked process maps the code of its libraries anew as it runs it. Those pages are shared, not allocated.
    code = after["RssFile"] - before["RssFile"]
    return Cost(cpu, wall, max(resource.getpagesize(), after["VmHWM"] - before["VmRSS"] - code)), result


def _cpu() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _memory() -> dict[str, int]:
    found = re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text())
    return {name: int(kilobytes) * 1024 for name, kilobytes in found}


def interleave(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Each contender once a round, with another one first each time, so that a slow spell hits them alike."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            results[name].append(contenders[name]())
    return results


def typical(costs: Sequence[Cost]) -> Cost:
    return Cost(*(median(values) for values in zip(*costs, strict=True)))


def relative(costs: Sequence[Cost], baseline: Sequence[Cost]) -> Cost:
    """The median of the rounds' ratios."""
    rounds = zip(costs, baseline, strict=True)
    return typical([Cost(a.cpu / b.cpu, a.wall / b.wall, a.memory / b.memory) for a, b in rounds])
