"""The helper: a process beside rank 0 that gathers and seals, so that none of that holds the training process's GIL.

It imports no torch. It ends when its standard input closes, which happens however rank 0 ends. If it dies, rank 0
starts another, and the processes send again what has no receipt.
"""

import os
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from ledger.errors import LedgerError
from ledger.recording import messages, shared_files
from ledger.recording.collector import Collector, trouble_of
from ledger.recording.messages import Announce, Collect, Download, Message, Offer, Receipt, Report
from ledger.recording.options import RecordingOptions, use_options
from ledger.recording.ports import listen

_MOST_THREADS = 32


@dataclass
class Settings:
    """What the helper is started with."""

    token: str
    size: int
    """The job's processes."""
    ports: list[int]
    """To try in turn. 0 stands for any."""
    loopback_only: bool
    options: RecordingOptions


class Server:
    """What the helper answers to each kind of message."""

    def __init__(self, settings: Settings) -> None:
        self._settings, listener = settings, listen(settings.ports, settings.loopback_only)
        self.port: int = listener.getsockname()[1]
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._collector: Collector | None = None
        self._trouble: str | None = None
        """Only rank 0's report can start the collector. If that fails, this tells the others why."""
        self._sealing: threading.Thread | None = None
        self._offers: dict[int, dict[int, str]] = {}
        self._verdicts: dict[int, tuple[Announce, set[int]]] = {}
        """By round, with the processes that have fetched each."""
        threads = min(_MOST_THREADS, settings.size + 1)
        self._service = messages.Service(listener, settings.token, Message, self._answer, threads)

    def _answer(self, message: Message, body: memoryview) -> Any:
        if isinstance(message, Download):
            return shared_files.read_part(message)
        if isinstance(message, Report):
            try:
                collector = self._collector or self._start_collector(message)
                return Receipt(trouble=self._trouble) if collector is None else collector.take(message, body)
            except Exception as error:
                self._trouble = trouble_of(error, "Taking a report")
                return Receipt(trouble=self._trouble)
        with self._lock:
            if isinstance(message, Offer):
                announced, heard = self._verdicts.get(message.round, (None, set()))
                heard.add(message.process)
                if announced is None:
                    self._offers.setdefault(message.round, {})[message.process] = message.outcome
                    return None
                return announced.each[message.process] if announced.each else announced.verdict
            if isinstance(message, Collect):
                offers, others = self._offers.get(message.round, {}), range(1, self._settings.size)
                is_whole = len(offers) == len(others)
                return [offers[other] if is_whole else "" if other in offers else None for other in others]
            return self._announce(message)

    def _announce(self, message: Announce) -> list[int]:
        self._offers.pop(message.round, None)
        self._verdicts.pop(message.round - 2, None)
        return list(self._verdicts.setdefault(message.round, (message, set()))[1])

    def _start_collector(self, report: Report) -> Collector | None:
        with self._lock:
            if self._collector is None and report.run is not None and not self._stopped.is_set():
                self._collector = Collector(report.run, self._settings.size, self._settings.token)
                self._sealing = threading.Thread(target=self._collector.run, args=(self._stopped,), daemon=True)
                self._sealing.start()
        return self._collector

    def stop(self, seconds: float) -> None:
        """A sealing that takes longer is cut off, which loses nothing."""
        self._stopped.set()
        self._service.close()
        with self._lock:  # a report may be starting them just now
            collector, sealing = self._collector, self._sealing
        if collector is not None and sealing is not None:
            sealing.join(seconds)
            if not sealing.is_alive():
                collector.close()


def _tell_rank_0(line: str) -> None:
    with suppress(BrokenPipeError):  # rank 0 has ended already
        os.write(1, f"{line}\n".encode())


def main() -> None:
    """Reads its settings as one line, and answers with one: its port, or what went wrong."""
    parent, line = os.getppid(), sys.stdin.buffer.readline()
    if not line:
        return
    settings = msgspec.json.decode(line, type=Settings)
    use_options(settings.options)
    sys.setswitchinterval(0.0005)  # so that messages are answered during a sealing
    try:
        server = Server(settings)
    except LedgerError as error:
        _tell_rank_0(str(error))
        return
    _tell_rank_0(str(server.port))
    # A process that rank 0 has forked without Python's knowledge would keep the input open.
    reader = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    reader.start()
    while reader.is_alive() and os.getppid() == parent:
        reader.join(0.5)
    server.stop(0.2)
    os._exit(0)
