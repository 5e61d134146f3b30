"""Sending a node's loose journals to the leading agent, and taking them there."""

import os
import shutil
import socket
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from ledger.errors import LedgerError
from ledger.format import loose
from ledger.format.directory import Location, RunDirectory
from ledger.format.loose import NO_ATTEMPT, NO_RUN, PROCESS_FILE, Address, LooseProcess, ProcessFacts
from ledger.format.segments import Segment
from ledger.format.storage import LocalStorage
from ledger.recording import messages
from ledger.recording.agent import knowledge
from ledger.recording.agent.knowledge import Knowledge
from ledger.recording.drift import Progress
from ledger.recording.journal import Journal, SegmentFile, write_copy
from ledger.recording.messages import Endpoint, Part, Receipt, Report
from ledger.recording.options import OPTIONS
from ledger.recording.ports import LOOPBACK, listen
from ledger.recording.sender import Sender

_THREADS = 8
_CONNECT_SECONDS = 3.0


class _Forward(msgspec.Struct, tag=True):
    """A process's file, and its new journal bytes. The answer is a `Receipt`."""

    process: ProcessFacts
    parts: list[Part]


class _Exchange(msgspec.Struct, tag=True):
    """What a node knows of the run, or the version of the lead's that it has. The answer is a newer one, or None."""

    known: Knowledge | None
    version: float


def _folder_as_run(path: Path) -> RunDirectory:
    return RunDirectory(path, NO_RUN, LocalStorage(path))


def _endpoint_at(address: Address) -> Endpoint | None:
    """By the first of its hosts at which something listens."""
    for host in [LOOPBACK] * (address.hosts[-1] == socket.gethostname()) + address.hosts:
        with suppress(OSError):
            socket.create_connection((host, address.port), _CONNECT_SECONDS).close()
            return Endpoint(host, address.port, address.token)
    return None


def _exchange(endpoint: Endpoint, known: Knowledge | None, version: float) -> tuple[float, Knowledge] | None:
    answer = tuple[float, Knowledge] | None
    return messages.call(endpoint, _Exchange(known, version), answer, OPTIONS.silence_seconds)  # type: ignore[arg-type]


class _Forwarder(Sender):
    """The sender of a journal that another process writes."""

    def __init__(self, endpoint: Endpoint, process: LooseProcess) -> None:
        self._facts = facts = process.facts
        journal = Journal(_folder_as_run(process.path), 0, 0, NO_ATTEMPT)
        super().__init__(endpoint, facts.rank, facts.world_size, journal, Progress())

    def forward(self, process: LooseProcess) -> bool:
        """Send what is new. Returns whether the process has ended, and the lead has all of it."""
        self._facts, self._closing = process.facts, process.facts.has_ended
        files, segments = {file.path: file for file in self._journal.files}, process.segments()
        last_starts = {segment.attempt: segment.start for segment, _ in segments}
        for segment, path in segments:
            if path not in files:
                self._journal.files.append(files.setdefault(path, SegmentFile(segment, path)))
            with suppress(FileNotFoundError):
                files[path].size = os.path.getsize(path)
            files[path].complete = self._closing or segment.start < last_starts[segment.attempt]
        while not self.run_once():
            pass
        return self._stopped

    def _call(self, report: Report, chunks: list[bytes]) -> Receipt:
        message = _Forward(replace(self._facts, has_ended=report.closed), report.parts)
        return messages.call(self._endpoint, message, Receipt, OPTIONS.silence_seconds, b"".join(chunks))


class Line:
    """The connection to one launch's leading agent. It also carries what earlier launches have left on this node."""

    def __init__(self, address: Address, location: Location) -> None:
        self.address, self._location = address, location
        self.endpoint: Endpoint | None = None
        self.unsent: list[LooseProcess] = []
        self._forwarders: dict[str, _Forwarder] = {}
        self._version: float | None = None

    def forward(self, processes: list[LooseProcess]) -> None:
        self.unsent, self.endpoint = list(processes), self.endpoint or _endpoint_at(self.address)
        if self.endpoint is None or not self._compare(self.endpoint):
            return
        for process in processes:
            if process.facts.id not in self._forwarders:
                self._forwarders[process.facts.id] = _Forwarder(self.endpoint, process)
            if self._forwarders[process.facts.id].forward(process):
                shutil.rmtree(process.path, ignore_errors=True)
                self.unsent.remove(process)

    def _compare(self, endpoint: Endpoint) -> bool:
        """It comes first, since a lead that is new to the run waits only for the journals."""
        if isinstance(path := self._location, Path):
            try:
                own = knowledge.knowledge_in(path) if self._version is None else None
                answer = _exchange(endpoint, own, self._version or 0.0)
            except OSError:
                self._version = None  # another agent may take its place
                return False
            if answer is not None:
                knowledge.keep(path, answer[1])
            self._version = answer[0] if answer else self._version or 0.0
        return True


class Receiver:
    """Listens for the other nodes' agents, and copies what they send into this node's folder."""

    def __init__(self, folder: Path, address: Address) -> None:
        self.known: list[Knowledge] = []
        """What those nodes have of the run."""
        self._knowledge: tuple[float, Knowledge] | None = None
        self._folder, self.port = folder, address.port
        self._written: dict[str, ProcessFacts] = {}
        listener = listen([address.port], False)
        self._service = messages.Service(listener, address.token, _Forward | _Exchange, self._answer, _THREADS)

    def offer(self, known: Knowledge) -> None:
        if self._knowledge is None or self._knowledge[1] is not known:
            self._knowledge = time.time(), known

    def _answer(self, message: _Forward | _Exchange, body: memoryview) -> object:
        if isinstance(message, _Exchange):
            self.known += filter(None, [message.known])
            return self._knowledge if self._knowledge and self._knowledge[0] != message.version else None
        try:
            return Receipt(self._take(message, body))
        except LedgerError as error:
            return Receipt(trouble=str(error))

    def _take(self, message: _Forward, body: memoryview) -> list[int]:
        """The file describes a journal before its bytes are there, and says only after them that they are all."""
        facts, held = replace(message.process, is_copy=True, address=None), []
        directory = _folder_as_run(self._folder / facts.id)
        self._describe(directory.path, replace(facts, has_ended=False))
        for part in message.parts:
            path = directory.journal / Segment(*part.segment).name
            held.append(write_copy(directory, path, part.at, body[: part.length], part.final))
            body = body[part.length :]
            if held[-1] < part.at + part.length:  # a later segment would say that this one is complete
                return held + [0] * (len(message.parts) - len(held))
        self._describe(directory.path, facts)
        return held

    def _describe(self, path: Path, facts: ProcessFacts) -> None:
        if self._written.get(facts.id) == facts and os.path.exists(path / PROCESS_FILE):
            os.utime(path / PROCESS_FILE)
        else:
            loose.write_process(path, facts)
            self._written[facts.id] = facts

    def close(self) -> None:
        self._service.close()
