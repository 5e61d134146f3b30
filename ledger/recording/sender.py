"""Sending a process's journal to rank 0. The backlog waits on disk, so memory stays bounded."""

import time
from typing import Any

import torch.distributed as dist

from ledger.errors import LedgerError
from ledger.recording import messages
from ledger.recording.background import Background
from ledger.recording.coordinator import polls
from ledger.recording.drift import Progress
from ledger.recording.journal import Journal, Piece, remove_segment
from ledger.recording.messages import Head, Part
from ledger.recording.options import OPTIONS


class Sender(Background):
    def __init__(self, store: Any, process: int, journal: Journal, progress: Progress) -> None:
        super().__init__()
        self._store, self._process, self._journal, self._progress = store, process, journal, progress
        self._number = 0
        self._on_the_way: list[tuple[Piece, Part]] | None = None
        self._safe: dict[Piece, int] = {}
        self._passes_ended = 0
        self._due = 0.0
        self._leaving = self._lost = False

    def wake(self) -> None:
        self._due = 0.0
        super().wake()

    def turn(self) -> float:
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
            return 0.02 if self._leaving else 0.1
        if self._on_the_way is not None:
            self._confirm(self._on_the_way)
            self._on_the_way = None
        leaving = self._leaving
        if (wait := self._due - time.monotonic()) > 0 and not leaving:
            return min(wait, OPTIONS.send_seconds)
        if self._send():
            return 0.02 if leaving else 0.1
        if leaving:
            self._store.set(messages.mailbox(self._process), messages.GOODBYE)
            self._store.check(
                [messages.ERROR]
            )  # `set` does not wait, and a store may drop a closed client's last words
            self._stopped = True
        return OPTIONS.send_seconds

    def _send(self) -> bool:
        self._due = time.monotonic() + OPTIONS.send_seconds
        status = self._progress.take()
        sending: list[tuple[Piece, Part]] = []
        chunks: list[bytes] = []
        room = OPTIONS.message_bytes
        for piece in self._journal.pieces.copy():
            complete, at = piece.complete, self._safe.get(piece, 0)
            size = piece.size
            if length := min(size - at, room):
                chunks.append(piece.read(at, length))
            if length or complete:
                sending.append((piece, Part(piece.segment, at, length, complete and at + length == size)))
            room -= length
            if not room or len(sending) == 1024:
                self._due, status.passes_ended = 0.0, self._passes_ended
                break
        if not (sending or status.marks or status.notes or status.passes_ended != self._passes_ended):
            return False
        self._number, self._on_the_way, self._passes_ended = self._number + 1, sending, status.passes_ended
        head = Head(self._number, status, [part for _, part in sending])
        self._store.set(messages.mailbox(self._process), messages.pack(head, chunks))
        return True

    def _confirm(self, received: list[tuple[Piece, Part]]) -> None:
        for piece, part in received:
            self._safe[piece] = part.at + part.length
            if part.final:
                remove_segment(piece.path)
                if piece in self._journal.pieces:
                    self._journal.pieces.remove(piece)
                del self._safe[piece]

    def _behind(self) -> bool:
        return any(self._safe.get(piece, 0) < piece.size for piece in self._journal.pieces.copy())

    def flush(self, seconds: float) -> bool:
        for _ in polls(seconds):
            if self._lost or not self._behind():
                break
            self.wake()
        return not self._behind()

    def finish(self, seconds: float) -> str | None:
        self._leaving = True
        self.wake()
        self._thread.join(seconds)
        self.stop(1.0)
        if not self._behind():
            return None
        why = "is gone" if self._lost else f"did not take it within {seconds:g} s"
        return f"Rank {self._process} has batches that only its journal holds, because rank 0 {why}."
