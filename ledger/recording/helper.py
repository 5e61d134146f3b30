"""Starting, restarting and ending rank 0's helper process. `server.py` is what runs in it."""

import errno
import subprocess
import sys
import threading
import uuid
from contextlib import suppress
from typing import TypeVar

import msgspec

from ledger.children import close_input, start_child
from ledger.errors import LedgerError
from ledger.recording import messages
from ledger.recording.messages import Announce, Endpoint, Message
from ledger.recording.options import OPTIONS
from ledger.recording.ports import LOOPBACK, ports_from
from ledger.recording.server import Settings

T = TypeVar("T")

_START_SECONDS = 30.0
_STARTS_TRIED = 8


class Helper:
    """Rank 0's handle on its helper. The process starts at the first call, and anew whenever it has died."""

    def __init__(self, size: int, loopback_only: bool, first_port: int = 0) -> None:
        self._settings = Settings(uuid.uuid4().hex, size, ports_from(first_port), loopback_only, OPTIONS)
        self.token = self._settings.token
        self.process: subprocess.Popen[bytes] | None = None
        self._lock, self._stopped = threading.RLock(), False
        self._endpoint = Endpoint(LOOPBACK, 0, self.token)
        self._announced: Announce | None = None

    def endpoint(self) -> Endpoint:
        with self._lock:
            if self._stopped:
                raise ConnectionRefusedError("the helper has been stopped")
            if self.process is None or self.process.poll() is not None:
                port = self._start()
                if self._settings.size > 1:  # the others know this port
                    self._settings.ports = [port]
                self._endpoint = Endpoint(LOOPBACK, port, self.token)
                if self._announced is not None:
                    with suppress(OSError):  # if this one has died too, the next is told
                        messages.call(self._endpoint, self._announced, list[int], _START_SECONDS)
            return self._endpoint

    def call(self, message: Message, answer: type[T], seconds: float) -> T:
        return messages.call(self.endpoint(), message, answer, seconds)

    def announce(self, message: Announce, seconds: float) -> list[int]:
        """Give the helper a verdict. Returns the processes that have asked for it.

        An answer can be lost on its way, and then they ask again. So every later helper is given the verdict too.
        """
        self._announced = message
        return self.call(message, list[int], seconds)

    def _start(self) -> int:
        for _ in range(_STARTS_TRIED):  # what kills a helper can also kill one that is starting
            if (line := self._launch()) or self._stopped:
                break
        if not line.isdecimal():
            self._end_process()
            raise LedgerError(line or f"Rank 0's helper, {sys.executable}, ended as it started.")
        return int(line)

    def _launch(self) -> str:
        """Start the process. Returns its one line: its port, or what went wrong."""
        self._end_process()
        try:
            self.process = process = start_child("ledger.recording.server")
            assert process.stdin is not None
            assert process.stdout is not None
            watchdog = threading.Timer(_START_SECONDS, process.kill)
            watchdog.daemon = True
            watchdog.start()
            try:
                with process.stdout, suppress(BrokenPipeError):
                    process.stdin.write(msgspec.json.encode(self._settings) + b"\n")
                    return process.stdout.readline().decode(errors="replace").strip()
                return ""
            finally:
                watchdog.cancel()
        except OSError as error:
            remedy = " Raise the limit on open files, with ulimit -n." * (error.errno == errno.EMFILE)
            raise LedgerError(f"Rank 0 cannot start its helper, {sys.executable}: {error.strerror}.{remedy}") from error

    def stop(self) -> None:
        self._stopped = True
        is_locked = self._lock.acquire(timeout=1.0)  # the gather's thread may be waiting for one that is starting
        try:
            self._end_process()
        finally:
            if is_locked:
                self._lock.release()

    def replace(self) -> None:
        """End one that no longer answers. The next call starts another."""
        with self._lock:
            self._end_process()

    def _end_process(self) -> None:
        if (process := self.process) is not None:
            close_input(process)
            with suppress(subprocess.TimeoutExpired):
                process.wait(1.0)
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # it may be stuck in a file system
                process.wait(5.0)
