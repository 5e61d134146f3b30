"""The other processes' side of the gather: sending a journal to rank 0."""

import time
from typing import Any

import torch.distributed as dist

from ledger.errors import LedgerError
from ledger.recording import messages
from ledger.recording.background import Background
from ledger.recording.coordinator import polls
from ledger.recording.drift import Progress
from ledger.recording.journal import Journal, SegmentFile, remove_segment
from ledger.recording.messages import Head, Part
from ledger.recording.options import OPTIONS


class Sender(Background):
    """Sends the journal's new bytes to rank 0, and removes each segment once rank 0 has confirmed all of it.

    One message is in flight at a time. The backlog waits on disk, so memory stays bounded if rank 0 is slow or gone.
    """

    def __init__(self, store: Any, process: int, journal: Journal, progress: Progress) -> None:
        super().__init__()
        self._store, self._process, self._journal, self._progress = store, process, journal, progress
        self._number = 0
        self._in_flight: list[tuple[SegmentFile, Part]] | None = None
        """The parts of the message whose receipt has not come."""
        self._confirmed: dict[SegmentFile, int] = {}
        """How many bytes of each file are on rank 0's disk."""
        self._passes_ended = 0
        self._due = 0.0
        self._closing = self._lost = False

    def wake(self) -> None:
        self._due = 0.0
        super().wake()

    def run_once(self) -> float:
        try:
            return self._exchange()
        except dist.DistError:
            # Rank 0 is gone. The journal stays, and the next attempt or `ledger recover` gathers it.
            self._lost = self._stopped = True
            return 0.0

    def _exchange(self) -> float:
        receipt, error = self._store.multi_get([messages.receipt(self._process), messages.ERROR])
        if error:
            self.error = LedgerError(error.decode())
        if int(receipt) != self._number:
            return 0.02 if self._closing else 0.1
        if self._in_flight is not None:
            self._confirm(self._in_flight)
            self._in_flight = None
        closing = self._closing
        if (wait := self._due - time.monotonic()) > 0 and not closing:
            return min(wait, OPTIONS.send_seconds)
        if self._send():
            return 0.02 if closing else 0.1
        if closing:
            self._store.set(messages.mailbox(self._process), messages.CLOSED)
            # `set` does not wait, and a store may drop the last request of a client that has closed.
            self._store.check([messages.ERROR])
            self._stopped = True
        return OPTIONS.send_seconds

    def _send(self) -> bool:
        self._due = time.monotonic() + OPTIONS.send_seconds
        status = self._progress.take()
        sending: list[tuple[SegmentFile, Part]] = []
        chunks: list[bytes] = []
        room = OPTIONS.message_bytes
        for file in self._journal.files.copy():
            complete, at = file.complete, self._confirmed.get(file, 0)
            size = file.size
            if length := min(size - at, room):
                chunks.append(file.read(at, length))
            if length or complete:
                sending.append((file, Part(file.segment, at, length, complete and at + length == size)))
            room -= length
            if not room or len(sending) == 1024:
                self._due, status.passes_ended = 0.0, self._passes_ended
                break
        if not (sending or status.marks or status.notes or status.passes_ended != self._passes_ended):
            return False
        self._number, self._in_flight, self._passes_ended = self._number + 1, sending, status.passes_ended
        head = Head(self._number, status, [part for _, part in sending])
        self._store.set(messages.mailbox(self._process), messages.pack(head, chunks))
        return True

    def _confirm(self, received: list[tuple[SegmentFile, Part]]) -> None:
        for file, part in received:
            self._confirmed[file] = part.at + part.length
            if part.final:
                remove_segment(file.path)
                if file in self._journal.files:
                    self._journal.files.remove(file)
                del self._confirmed[file]

    def _behind(self) -> bool:
        return any(self._confirmed.get(file, 0) < file.size for file in self._journal.files.copy())

    def flush(self, seconds: float) -> bool:
        for _ in polls(seconds):
            if self._lost or not self._behind():
                break
            self.wake()
        return not self._behind()

    def finish(self, seconds: float) -> str | None:
        self._closing = True
        self.wake()
        self._thread.join(seconds)
        self.stop(1.0)
        if not self._behind():
            return None
        why = "is gone" if self._lost else f"did not take it within {seconds:g} s"
        return f"Rank {self._process} has batches that only its journal holds, because rank 0 {why}."
