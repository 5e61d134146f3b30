"""Rank 0's side of the gather: it copies the other processes' journals to its disk, and seals them with its own."""

import time
from typing import Any

import msgspec
import pyarrow as pa

from ledger.errors import LedgerError, warn
from ledger.format.directory import RunDirectory
from ledger.format.journals import Segment
from ledger.recording import messages
from ledger.recording.background import Background
from ledger.recording.coordinator import name_ranks, polls
from ledger.recording.drift import Drift, Progress, Status
from ledger.recording.journal import Journal, write_copy
from ledger.recording.options import OPTIONS
from ledger.recording.sealing import Sealer

_MAILBOXES_PER_CALL = 32


class Collector(Background):
    """Empties the processes' mailboxes, checks that the ranks stay together, and decides when to seal.

    It seals when all ranks have ended an epoch, when enough journal has built up, and at `finish`.
    """

    def __init__(self, store: Any, size: int, directory: RunDirectory, journal: Journal, progress: Progress) -> None:
        super().__init__()
        self._store, self._directory, self._journal, self._progress = store, directory, journal, progress
        self._active = list(range(1, size))
        """The other processes that have not closed their loader yet."""
        self._sealer, self._drift = Sealer(directory), Drift()
        self._copies: dict[Segment, bool] = {}
        """The segments in `gathered/`, and whether each is complete."""
        self._passes_ended = [0] * size
        self._gathered = self._sealed_bytes = self._sealed_passes = 0
        self._sealed_at = time.monotonic()
        self._closing_until = 0.0
        self._problems: list[str] = []
        # pyarrow imports pandas, if it is there, on first use. On the gather's thread that could be just as
        # the loader forks a worker, which would inherit the import's lock and hang.
        pa.array([0])
        for process in self._active:
            store.multi_set([messages.mailbox(process), messages.receipt(process)], ["", "0"])
        if self._active:
            store.set(messages.ERROR, "")
            store.get(messages.ERROR)  # `set` does not wait for the store, and the senders need these keys

    def run_once(self) -> float:
        self._update_status(0, self._progress.take())
        self._collect()
        unsealed = self._gathered + self._journal.written - self._sealed_bytes
        epoch_ended = min(self._passes_ended) > self._sealed_passes
        elapsed = time.monotonic() - self._sealed_at
        tiny = unsealed < OPTIONS.tiny_epoch_bytes and elapsed < OPTIONS.tiny_epoch_seconds
        if unsealed >= OPTIONS.file_bytes * 3 // 4 or (epoch_ended and not tiny):
            self._seal(everything=False)
        if not self._active:
            return 0.5
        return 0.01 if time.monotonic() < self._closing_until else 0.1

    def _update_status(self, process: int, status: Status) -> None:
        self._passes_ended[process] = status.passes_ended
        if len(self._passes_ended) > 1:
            known = self._drift.finding
            self._drift.update(process, status)
            if finding := self._drift.finding:
                self.error = LedgerError(finding)
                if not known:
                    self._store.set(messages.ERROR, finding)

    def _collect(self) -> None:
        active = self._active.copy()
        for at in range(0, len(active), _MAILBOXES_PER_CALL):
            group = active[at : at + _MAILBOXES_PER_CALL]
            receipts: dict[str, str] = {}
            try:
                mailboxes = self._store.multi_get([messages.mailbox(process) for process in group])
                for process, message in zip(group, mailboxes, strict=True):
                    if message == messages.CLOSED:
                        self._active.remove(process)
                    elif message:
                        number = self._receive(process, message)
                        receipts |= {messages.mailbox(process): "", messages.receipt(process): str(number)}
            finally:
                if receipts:
                    self._store.multi_set(list(receipts), list(receipts.values()))

    def _receive(self, process: int, message: bytes) -> int:
        try:
            head, body = messages.unpack(message)
        except (ValueError, msgspec.MsgspecError) as error:
            raise LedgerError(f"Rank {process} sent a message that cannot be read: {error}.") from None
        for part in head.parts:
            segment = Segment(*part.segment)
            write_copy(self._directory.gathered / segment.name, part.at, body[: part.length], part.final)
            self._copies[segment] = part.final
            self._gathered += part.length
            body = body[part.length :]
        self._update_status(process, head.status)
        return head.number

    def _seal(self, everything: bool) -> None:
        written, passes = self._gathered + self._journal.written, min(self._passes_ended)
        own = [(file, file.complete) for file in self._journal.files.copy()]
        found = [(file.segment, file.path, complete) for file, complete in own]
        found += [(one, self._directory.gathered / one.name, done) for one, done in self._copies.items()]
        complete = {path for _, path, done in found if done or everything}
        report = self._sealer.seal([(segment, path) for segment, path, _ in found], complete)
        for file, done in own:
            if done and file in self._journal.files:
                self._journal.files.remove(file)
        self._copies = {segment: done for segment, done in self._copies.items() if not done}
        self._sealed_bytes, self._sealed_passes, self._sealed_at = written, passes, time.monotonic()
        self._problems = list(dict.fromkeys(self._problems + report.problems))

    def flush(self, seconds: float) -> bool:
        return True

    def finish(self, seconds: float) -> str | None:
        self._closing_until = time.monotonic() + seconds
        self.wake()
        any(not self._active for _ in polls(seconds))
        self.stop(None)
        self._store = None
        self._seal(everything=True)
        for problem in self._problems:
            warn(problem)
        if self._active:
            return (
                f"Rank 0 has sealed what it was sent, and {name_ranks(self._active)} did not close the loader "
                f"within {seconds:g} s, so later batches may be in their journals only."
            )
        self._passes_ended[0] = self._progress.passes_ended
        if self._drift.finding:
            warn(self._drift.finding)
        elif max(self._passes_ended) != min(self._passes_ended):
            most, fewest = (pick(self._passes_ended) for pick in (max, min))
            warn(
                f"Rank {self._passes_ended.index(most)} made {most} whole passes over the loader, and rank "
                f"{self._passes_ended.index(fewest)} made {fewest}. Check the run with `ledger verify`. "
                "For a pass that one rank makes alone, such as an evaluation, use another loader."
            )
        return None
