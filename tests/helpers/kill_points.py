"""Every point at which a process changes a run's files, and a real SIGKILL at any one of them."""

import builtins
import fcntl
import os
import re
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from ledger.recording.helper import Helper
from ledger.recording.server import Server
from tests.helpers.fault_jobs import die

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT


class Point(NamedTuple):
    """Just before the nth such call, or for a "torn write" in the middle of it."""

    call: str
    place: str
    nth: int

    @property
    def kind(self):
        return f"{self.call} {self.place}"


class Trap:
    """Stands between this process and the system for good, so it is for processes that end soon."""

    def __init__(self, run, fatal=None):
        self.points = []
        self._run, self._fatal = Path(run).resolve(), fatal
        self._counts, self._lock = Counter(), threading.RLock()
        self._paths = {}
        for name in "mkdir", "unlink", "rename", "replace", "fsync", "ftruncate":
            setattr(os, name, self._before(name, getattr(os, name)))
        fcntl.flock = self._before("flock", fcntl.flock)
        os.write = self._tearing(os.write)
        os.open, os.close = self._opening(os.open), self._closing(os.close)
        builtins.open = self._opening_file(builtins.open)
        Helper._start, Helper._end_process = _start_on_threads, _end_threads

    def _reached(self, call, target, last_act=lambda: None):
        path = self._paths.get(target) if isinstance(target, int) else Path(target)
        if path is None or not path.is_relative_to(self._run):
            return
        place = re.sub(r"[^/]*\.(journal|arrow|tmp)$", r"*.\1", str(path.relative_to(self._run)))
        with self._lock:
            self._counts[call, place] += 1
            self.points.append(Point(call, place, self._counts[call, place]))
            if self.points[-1] == self._fatal:
                last_act()
                die()

    def _before(self, name, real):
        def call(target, *args, **options):
            self._reached(name, target)
            return real(target, *args, **options)

        return call

    def _tearing(self, real):
        def write(descriptor, data):
            self._reached("write", descriptor)
            self._reached("torn write", descriptor, lambda: real(descriptor, data[: len(data) // 2]))
            return real(descriptor, data)

        return write

    def _opening(self, real):
        def open_descriptor(path, flags, *args, **options):
            if flags & _WRITES:
                self._reached("open", path)
            descriptor = real(path, flags, *args, **options)
            self._paths[descriptor] = Path(path)
            return descriptor

        return open_descriptor

    def _closing(self, real):
        def close(descriptor):
            self._paths.pop(descriptor, None)
            real(descriptor)

        return close

    def _opening_file(self, real):
        def open_file(path, mode="r", *args, **options):
            if isinstance(path, int) or not set(mode) & set("wax+") or not Path(path).is_relative_to(self._run):
                return real(path, mode, *args, **options)
            return _File(path, mode)

        return open_file


def _start_on_threads(helper):
    """The helper runs inside the trapped process, so that its calls are among the points, and the job dies at them."""
    helper.process = SimpleNamespace(poll=lambda: None, stdin=None, server=Server(helper._settings))
    return helper.process.server.port


def _end_threads(helper):
    if helper.process is not None:
        helper.process.server.stop(60)


class _File:
    """What `open` gives, on the calls that the trap sees."""

    def __init__(self, path, mode):
        flags = {"w": os.O_TRUNC, "a": os.O_APPEND}[mode.rstrip("b")]
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o666)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._descriptor)

    def write(self, data):
        os.write(self._descriptor, data.encode() if isinstance(data, str) else data)

    def flush(self):
        pass

    def fileno(self):
        return self._descriptor


def chosen(points):
    """The points to try. With LEDGER_KILL_POINTS=all, every one.

    Else the first of each kind, every write of an attempt, and a later point of each kind that recurs.
    """
    if os.environ.get("LEDGER_KILL_POINTS") == "all":
        return points
    counts = Counter(point.kind for point in points)
    recurring = {"torn write", "replace", "unlink", "open"}
    return [
        point
        for point in points
        if point.nth == 1
        or point.place.startswith("attempts/")
        or (point.call in recurring and point.nth == counts[point.kind] // 2 + 1)
    ]
