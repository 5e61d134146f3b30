"""Rank 0's side of the gather: it keeps the helper running, notes how far the record should reach, and seals last."""

import os
import threading
import time
from collections import deque
from contextlib import suppress

from ledger.buckets.urls import Url
from ledger.errors import LedgerError, warn
from ledger.format.directory import RunDirectory
from ledger.format.reach import write_reach
from ledger.recording.collector import closed_list, segments_of_rank_0
from ledger.recording.drift import Progress
from ledger.recording.early_check import EarlyCheck
from ledger.recording.helper import Helper
from ledger.recording.journal import Journal, SegmentFile
from ledger.recording.lock import LOCK, SEALING_LOCK
from ledger.recording.messages import Endpoint, Receipt, Report, RunAddress, Standing
from ledger.recording.options import OPTIONS
from ledger.recording.schedule import SealingSchedule
from ledger.recording.sealing import Sealer
from ledger.recording.sender import Sender
from ledger.recording.trouble import warn_of_new
from ledger.recording.waiting import name_ranks, polls

_MOST_SILENCES = 3
# At a script's end, ranks that have stood still for this long are taken to wait in a collective for rank 0.
_STILL_SECONDS = 3.0


class Leader(Sender):
    """A sender whose journal is on the helper's disk already. In a job of one process, it starts the helper only once
    there is something to seal."""

    def __init__(
        self,
        helper: Helper,
        size: int,
        directory: RunDirectory,
        journal: Journal,
        progress: Progress,
        checks_early: bool = False,
    ) -> None:
        super().__init__(Endpoint("", 0, helper.token), 0, size, journal, progress)
        self._helper, self._directory = helper, directory
        self._began, self._first_sealing = time.monotonic(), SealingSchedule(size, directory.named is not None)
        self._others: dict[int, Standing] = {}
        self._told: set[str] = set()
        self._reached: deque[tuple[float, tuple[int, int]]] = deque()
        """Where this rank stood at recent moments."""
        self._noted = 0, 0
        self._slowest: tuple[int, int] | None = None
        self._checks_early, self._silences = checks_early, 0
        self._is_waiting = False
        self.seals_at_end = True

    @property
    def _interval(self) -> float:
        return min(OPTIONS.send_seconds, 0.01 + self._size / 10_000 if self._closing else 0.5)

    def _report(self) -> float:
        self._note_reach()
        is_needed = self._size > 1 or self._helper.process is not None
        if is_needed or self._first_sealing.is_due(self._journal.written, self._progress.passes_ended):
            return super()._report()
        return self._interval

    def _note_reach(self) -> None:
        """Write how far the record should reach.

        By now every rank should have sent what this one had a while ago, unless it is known to be slower.
        """
        now, recent = time.monotonic(), self._reached
        is_known = self._size == 1 or now - self._began >= OPTIONS.last_moments_seconds / 2  # all have reported by then
        if is_known and (not recent or now - recent[-1][0] >= OPTIONS.last_moments_seconds / 2):
            recent.append((now, min(self._progress.reached, self._slowest or self._progress.reached)))
            with suppress(OSError):  # for `ledger status` on a host where the lock does not show
                os.utime(self._directory.path / LOCK)
        if recent and now - recent[0][0] >= OPTIONS.last_moments_seconds and not self._closing:
            attempt, steps = recent.popleft()[1]
            with suppress(LedgerError):  # the next note makes up for it
                self._write_reach(attempt, steps - 1)

    def _write_reach(self, attempt: int, steps: int) -> None:
        reach = min((attempt, steps), self._progress.reached)  # rows may have been taken back since
        is_news = (reach > self._noted and reach[1] > 0) or self._progress.reached < self._noted
        # A folder that has been removed is not made again for this.
        if is_news and reach[1] >= 0 and self._directory.storage.exists("attempts"):
            write_reach(self._directory, *reach)
            self._noted = reach

    def _call(self, report: Report, chunks: list[bytes]) -> Receipt:
        directory, age = self._directory, time.monotonic() - self._began
        url = directory.named.with_secrets if isinstance(directory.named, Url) else None
        report.run = RunAddress(str(directory.path), directory.run_id, age, url, self._checks_early)
        report.wants_all = self._closing or self._is_waiting
        with suppress(ConnectionError):  # it has just died, and the next call starts another
            return self._ask(report)
        time.sleep(0.05)
        return self._ask(report)

    def _ask(self, report: Report) -> Receipt:
        try:
            receipt, self._silences = self._helper.call(report, Receipt, OPTIONS.silence_seconds), 0
        except TimeoutError:
            self._silences += 1
            if not self._silences % _MOST_SILENCES:
                self._helper.replace()
            raise
        return receipt

    def _after_report(self, receipt: Receipt, closing: bool) -> float:
        # They are never raised, since only timing decides whether the gather's thread hears of one or `close` does.
        warn_of_new(receipt.problems, self._told)
        self._checks_early &= receipt.checks_early
        self._slowest = receipt.slowest
        self._others = {process: standing for process, standing in receipt.others.items() if process}
        return self._interval

    def _read(self, file: SegmentFile, at: int, length: int) -> bytes | None:
        return b"" if file.path.exists() else None

    def _drop(self, file: SegmentFile, confirmed_at: float) -> None:
        self._forget(file)  # the helper removes it, once it is sealed

    def flush(self, seconds: float) -> None:
        """There is nothing to wait for, since this journal is on rank 0's disk."""

    def _open_ranks(self) -> list[int]:
        others = self._others
        return [process for process in range(1, self._size) if process not in others or not others[process].closed]

    def wait_for_others(self, cancelled: threading.Event) -> None:
        self._is_waiting = True
        while self._open_ranks() and not cancelled.wait(self._interval / 2):
            pass

    def finish(self, seconds: float, patient: bool) -> str | None:
        """Wait for the other ranks to close, and seal the rest. Returns what was left undone, if anything.

        Without `patient`, the job may be failing, and ranks that no longer move are not waited for.
        """
        self._closing = True
        self.wake()
        began, seen, is_stuck = time.monotonic(), None, False
        for _ in polls(seconds):
            if not self._open_ranks():
                break
            if seen != self._others:
                began, seen = time.monotonic(), self._others
            if is_stuck := not patient and time.monotonic() - began > _STILL_SECONDS and self._have_all_caught_up():
                break
        self._stopped = True
        self._helper.stop()
        self._stop()
        self._remove_helpers_lock()
        if self.seals_at_end:
            self._seal_the_rest(is_whole=patient or not self._open_ranks())
        if (late := self._open_ranks()) and not is_stuck:
            return (
                f"Rank 0 has sealed what it was sent, and {name_ranks(late)} did not close the loader "
                f"within {seconds:g} s, so later batches may be in their journals only."
            )
        if not late:
            self._compare_passes()
        return None

    def _remove_helpers_lock(self) -> None:
        """A helper that was slow to end has been killed. On a file system without locks, its lock file then stays."""
        if (process := self._helper.process) is not None and process.poll():
            with suppress(OSError):
                (self._directory.path / SEALING_LOCK).unlink()

    def _have_all_caught_up(self) -> bool:
        reached = [(standing.status.attempt, standing.status.steps) for standing in self._others.values()]
        return len(reached) == self._size - 1 and min(reached) >= self._progress.reached

    def _seal_the_rest(self, is_whole: bool) -> None:
        """Seal all journals. `is_whole` says that the job has ended in order, so that nothing should be missing."""
        attempt, own = self._progress.reached
        reached = [
            own,
            *(standing.status.steps for standing in self._others.values() if standing.status.attempt == attempt),
        ]
        try:
            self._journal.restore_run()
            with Sealer.locked(self._directory) as sealer:
                segments = segments_of_rank_0(self._directory)
                problems = sealer.seal(segments, {path for _, path in segments}).problems
            if is_whole:  # ranks that stop by the clock may be a step apart
                self._write_reach(attempt, max(max(reached) - 1, min(reached) if len(reached) == self._size else 0))
        except LedgerError as error:
            problems = [f"{error} The journals stay, and the next launch or `ledger recover` seals them."]
        with suppress(OSError):
            closed_list(self._directory, self._helper.token).unlink()
        if self._checks_early and (warning := EarlyCheck(self._directory).look(attempt, -1)):
            warn_of_new([warning], self._told)  # the job has ended before the helper could tell
        for problem in problems:
            warn(problem)

    def _compare_passes(self) -> None:
        passes = [
            self._progress.passes_ended,
            *(standing.status.passes_ended for _, standing in sorted(self._others.items())),
        ]
        if self.drift is not None:
            if not self.is_uneven:  # `Recording.close` raises that
                warn(str(self.drift))
        elif max(passes) != min(passes) and not self._progress.own_epochs:
            warn(
                f"Rank {passes.index(max(passes))} made {max(passes)} whole passes over the loader, and rank "
                f"{passes.index(min(passes))} made {min(passes)}. Check the run with `ledger verify`. "
                "For a pass that one rank makes alone, such as an evaluation, use loader.unrecorded()."
            )
