"""Each process's side of the gather: a thread that reports its journal to rank 0's helper."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ledger.errors import LedgerError
from ledger.recording import messages
from ledger.recording.drift import UNEVEN, Progress
from ledger.recording.journal import Journal, SegmentFile, remove_segment
from ledger.recording.messages import Endpoint, Part, Receipt, Report
from ledger.recording.options import OPTIONS
from ledger.recording.trouble import Trouble, warn_from_thread
from ledger.recording.waiting import polls

_MOST_PARTS = 1024


class Sender:
    """Sends the journal's new bytes, and removes each segment once rank 0 has confirmed all of it.

    The backlog waits on disk, so memory stays bounded if rank 0 is slow or gone. Nothing that fails here is raised: it
    warns, and is tried again.
    """

    def __init__(self, endpoint: Endpoint, process: int, size: int, journal: Journal, progress: Progress) -> None:
        self.drift: LedgerError | None = None
        """Proof that the ranks have drifted apart, for the training thread to raise."""
        self.chore: Callable[[], bool] | None = None
        """Called on the thread before each report, and again soon until it returns True."""
        self._endpoint, self._process, self._size = endpoint, process, size
        self._journal, self._progress = journal, progress
        self._confirmed: dict[SegmentFile, int] = {}
        """How many bytes of each file are on rank 0's disk."""
        self._spare: deque[tuple[float, Path]] = deque()
        """Segments that rank 0 has, with the time since when. They stay until its bucket has them too: if rank 0's
        disk is lost before, the later segments would follow a hole."""
        self._trouble = Trouble(
            f"Training goes on: the batches of rank {process} are in its journal, and the gather keeps trying.",
            f"The gather has caught up with rank {process}.",
        )
        self._passes_sent = 0
        self._refused_since: float | None = None
        self._closing = self._stopped = False
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ledger-gather", daemon=True)

    @property
    def is_uneven(self) -> bool:
        return str(self.drift).startswith(UNEVEN)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def _run(self) -> None:
        while not self._stopped:
            self._wake.clear()
            pause = self.run_once()
            self._wake.wait(0 if self._stopped else pause)
        self._close_files()

    @property
    def _interval(self) -> float:
        return OPTIONS.send_seconds * max(1.0, self._size / OPTIONS.reports_per_interval)

    def run_once(self) -> float:
        """Do what is due, and return the seconds until the next call."""
        try:
            self._do_chore()
            self._journal.look_for_loss()
            pause = self._report()
        except OSError as error:
            is_refused = isinstance(error, ConnectionRefusedError)
            self._refused_since = (self._refused_since or time.monotonic()) if is_refused else None
            cause = f"Rank {self._process} cannot reach rank 0's helper: {error.strerror or error}."
            # With nothing to send, it may just be that rank 0 has finished first.
            pause = self._failed(cause) if self._is_behind() or self._closing or not self._process else self._interval
        except Exception as error:
            pause = self._failed(str(error) if isinstance(error, LedgerError) else f"The gather failed: {error!r}.")
        return min(pause, 0.02) if self.chore else pause

    def _do_chore(self) -> None:
        chore, is_over = self.chore, True
        with suppress(LedgerError):  # the training thread meets the same at its next write
            is_over = chore is None or chore()
        if is_over and self.chore is chore:
            self.chore = None

    def _failed(self, cause: str) -> float:
        if not self._closing:  # `finish` has its own say
            self._trouble.note(cause)
        return min(self._interval, 0.1) if self._closing else self._interval

    def _report(self) -> float:
        # The status first, so that the parts hold all of the passes that it says have ended.
        closing, status = self._closing, self._progress.take()
        try:
            parts, chunks, is_all = self._unconfirmed()
            self._passes_sent = status.passes_ended = status.passes_ended if is_all else self._passes_sent
            receipt = self._call(Report(self._process, status, list(parts.values()), closing and is_all), chunks)
        except BaseException:
            self._progress.put_back(status)
            raise
        self._refused_since = None
        if receipt.drift:
            self.drift = LedgerError(receipt.drift)
        if receipt.held is None:
            self._progress.put_back(status)
            return self._failed(receipt.trouble) if receipt.trouble else min(self._interval, 0.1 + self._size / 2000)
        for (file, part), held in zip(parts.items(), receipt.held, strict=True):
            self._confirmed[file] = held
            is_all &= held == part.at + part.length
            if part.final and held == part.at + part.length:
                self._drop(file, receipt.upload[0] if receipt.upload else 0.0)
        self._remove_spare(receipt.upload[1] if receipt.upload and not (closing and is_all) else math.inf)
        if receipt.trouble:
            self._failed(receipt.trouble)
        elif is_all:
            self._trouble.clear()
        return self._after_report(receipt, closing) if is_all else 0.0

    def _after_report(self, receipt: Receipt, closing: bool) -> float:
        self._stopped |= closing
        return self._interval

    def _call(self, report: Report, chunks: list[bytes]) -> Receipt:
        body = b"".join(chunks)
        with suppress(ConnectionError):  # one reset is no trouble
            return messages.call(self._endpoint, report, Receipt, OPTIONS.silence_seconds, body)
        return messages.call(self._endpoint, report, Receipt, OPTIONS.silence_seconds, body)

    def _unconfirmed(self) -> tuple[dict[SegmentFile, Part], list[bytes], bool]:
        """The parts of the next report, their bytes, and whether that is all there is."""
        parts: dict[SegmentFile, Part] = {}
        chunks: list[bytes] = []
        room = OPTIONS.message_bytes
        for file in self._journal.files.copy():
            if not room or len(parts) == _MOST_PARTS:
                return parts, chunks, False
            complete, at = file.complete, self._confirmed.get(file, 0)
            size = file.size
            length = min(size - at, room)
            if complete:
                with suppress(OSError):
                    file.restore(self._journal.directory)
            if (data := self._read(file, at, length)) is None:
                if complete:
                    warn_from_thread(f"{file.path} was removed by another program. `ledger verify` names any gap.")
                    self._forget(file)
            elif length or complete:
                parts[file] = Part(file.segment, at, length, complete and at + length == size)
                chunks.append(data)
                room -= length
                if at + length < size:
                    return parts, chunks, False
        return parts, chunks, True

    def _read(self, file: SegmentFile, at: int, length: int) -> bytes | None:
        return file.read(at, length) if length else b""

    def _drop(self, file: SegmentFile, confirmed_at: float) -> None:
        self._spare.append((confirmed_at, file.path))
        self._forget(file)

    def _remove_spare(self, confirmed_before: float) -> None:
        done = []
        while self._spare and self._spare[0][0] < confirmed_before:
            done.append(self._spare.popleft()[1])
        for path in reversed(done):  # so that what a kill leaves of them follows what the bucket has
            remove_segment(path)

    def _forget(self, file: SegmentFile) -> None:
        self._confirmed.pop(file, None)
        file.close()
        with suppress(ValueError):
            self._journal.files.remove(file)

    def _is_behind(self) -> bool:
        return any(self._confirmed.get(file, 0) < file.size for file in self._journal.files.copy())

    def _is_refused(self) -> bool:
        """Whether nothing has listened for longer than a helper takes to be started anew."""
        return self._refused_since is not None and time.monotonic() - self._refused_since > OPTIONS.gone_seconds

    def flush(self, seconds: float) -> None:
        """Wait until rank 0's disk has all that this process has journaled."""
        for _ in polls(seconds):
            if self._is_refused() or not self._is_behind():
                break
            self.wake()

    def finish(self, seconds: float, patient: bool) -> str | None:
        """End the gather. Returns what was left undone at the deadline, if anything."""
        self._closing = True
        self.wake()
        any(self._stopped or self._is_refused() for _ in polls(seconds))
        self._stop()
        if not self._is_behind():
            return None
        why = "is gone" if self._refused_since else f"did not take it within {seconds:g} s"
        return f"Rank {self._process} has batches that only its journal holds, because rank 0 {why}."

    def _stop(self) -> None:
        self._stopped = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join(0.2)
        if not self._thread.is_alive():
            self._close_files()

    def _close_files(self) -> None:
        for file in self._journal.files.copy():
            if file.complete:
                file.close()
