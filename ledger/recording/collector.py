"""The helper's side of the gather: it copies the other processes' journals to rank 0's disk, and seals them all."""

import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ledger.buckets.urls import Url, url_in
from ledger.errors import LedgerError, disk
from ledger.format.bucket_storage import BucketStorage
from ledger.format.directory import RunDirectory
from ledger.format.segments import Segment, segments_in
from ledger.format.spooled_storage import SpooledStorage
from ledger.format.storage import LocalStorage
from ledger.recording.drift import Drift, Status
from ledger.recording.journal import write_copy
from ledger.recording.messages import Receipt, Report, RunAddress, Standing
from ledger.recording.options import OPTIONS
from ledger.recording.schedule import SealingSchedule

if TYPE_CHECKING:
    from ledger.recording.early_check import EarlyCheck
    from ledger.recording.sealing import Sealer


def directory_at(path: Path, run_id: str, url: Url | None) -> RunDirectory:
    """With a `url`, the path is that run's spool."""
    storage = LocalStorage(path) if url is None else SpooledStorage(path, BucketStorage(url))
    return RunDirectory(path, run_id, storage, url)


def closed_list(directory: RunDirectory, token: str) -> Path:
    """The file in which a job's helpers note who has closed. Those processes will not tell a new helper."""
    return directory.journal / f"closed-{token}"


def segments_of_rank_0(directory: RunDirectory) -> list[tuple[Segment, Path]]:
    """Rank 0's own segments, and its copies. On a shared disk the other processes' own lie beside them."""
    return [entry for entry in segments_in(directory.journal) if not entry[0].process] + segments_in(directory.gathered)


def trouble_of(error: Exception, work: str) -> str:
    """What the ranks are told. Our own errors name their cause already."""
    return str(error) if isinstance(error, LedgerError) else f"{work} failed: {error!r}."


class Collector:
    """Takes reports on several threads, and seals on another. All that it must not lose is on disk."""

    def __init__(self, run: RunAddress, size: int, token: str) -> None:
        url = url_in(run.url)
        self._directory = directory = directory_at(Path(run.path), run.run_id, url)
        self._size, self._closed_list = size, closed_list(directory, token)
        self._lock = threading.Lock()
        self._drift, self._schedule = Drift(), SealingSchedule(size, url is not None, run.age)
        self._segments = {path: (segment, False) for segment, path in segments_of_rank_0(directory)}
        """Those that are not removed yet, and whether each is complete."""
        self._standings: dict[int, Standing] = {}
        self._heard: dict[int, float] = {}
        self._written = 0
        self._caught_up_at = None if url is None else 0.0
        self._trouble: str | None = None
        self._problems: list[str] = []
        self._sealer: Sealer | None = None
        self._checks_early = run.checks_early
        self._early_check: EarlyCheck | None = None
        with suppress(OSError):
            for line in self._closed_list.read_bytes().split():
                with suppress(msgspec.MsgspecError):  # a helper died in the middle of it
                    process, status = msgspec.json.decode(line, type=tuple[int, Status])
                    self._standings[process] = Standing(status, True)

    def take(self, report: Report, body: memoryview) -> Receipt:
        """Write a report's bytes to rank 0's disk, and note where its process stands."""
        process, held, found = report.process, [], {}
        folder = self._directory.gathered if process else self._directory.journal
        try:
            for part in report.parts:
                segment, end = Segment(*part.segment), part.at + part.length
                path = folder / segment.name
                held.append(
                    write_copy(self._directory, path, part.at, body[: part.length], part.final) if process else end
                )
                if held[-1] == end:
                    found[path] = segment, part.final
                body = body[part.length :]
            status = replace(report.status, marks=[], counts=[], left_out=[])
            closed = report.closed and len(found) == len(report.parts)
            if closed and process:
                with disk("write", self._closed_list):
                    self._directory.make_folder(self._closed_list.parent)
                    with open(self._closed_list, "ab") as file:
                        file.write(b"\n" + msgspec.json.encode((process, status)))
        except LedgerError as error:
            return Receipt(trouble=str(error), drift=self._drift.finding)
        with self._lock:
            self._segments |= found
            self._written += sum(part.length for part in report.parts)
            self._standings[process] = Standing(status, closed)
            self._heard[process] = now = time.monotonic()
            self._drift.update(process, report.status)
            if process:
                upload = None if self._caught_up_at is None else (now, self._caught_up_at)
                return Receipt(held, drift=self._drift.finding, upload=upload)
            others = self._standings.copy() if report.wants_all else {}
            problems = self._problems + self._drift.doubts
            drift, slowest = self._drift.finding, self._slowest(now)
            return Receipt(held, self._trouble, drift, problems, others, slowest, checks_early=self._checks_early)

    def _slowest(self, now: float) -> tuple[int, int]:
        since = now - OPTIONS.last_moments_seconds / 2
        recent = (self._standings[process].status for process, heard in self._heard.items() if heard >= since)
        return min((status.attempt, status.steps) for status in recent)

    def run(self, stopped: threading.Event) -> None:
        while not stopped.wait(min(0.2, OPTIONS.send_seconds)):
            if isinstance(storage := self._directory.storage, SpooledStorage):
                self._caught_up_at = storage.caught_up_at()
            try:
                self.seal_if_due()
                self._check_early()
                self._trouble = None
            except Exception as error:
                self._trouble = trouble_of(error, "Sealing")
                time.sleep(min(1.0, 10 * OPTIONS.send_seconds))

    def _check_early(self) -> None:
        """A look reads every process's journal, so it waits until each has the two steps that it takes to tell."""
        if not self._checks_early or len(self._standings) < self._size:
            return
        with self._lock:
            attempt, steps = min((one.status.attempt, one.status.steps) for one in self._standings.values())
        if steps < 2:
            return
        if self._early_check is None:
            from ledger.recording.early_check import EarlyCheck  # it needs pyarrow, as sealing does

            self._early_check = EarlyCheck(self._directory)
        warning = self._early_check.look(attempt, steps)
        with self._lock:
            if warning:
                self._problems.append(warning)
            self._checks_early = not self._early_check.is_over

    def seal_if_due(self) -> None:
        with self._lock:
            ended = [standing.status.passes_ended for standing in self._standings.values()]
            written, passes = self._written, min(ended) if len(ended) == self._size else 0
            if not self._schedule.is_due(written, passes):
                return
            segments = self._segments.copy()
        if self._sealer is None:
            # Only now, since importing pyarrow would hold up the job's start.
            from ledger.recording.sealing import Sealer

            self._sealer = Sealer.locked(self._directory)
        complete = {path for path, (_, is_complete) in segments.items() if is_complete}
        sealed = self._sealer.seal([(segment, path) for path, (segment, _) in segments.items()], complete)
        with self._lock:
            for path in complete:
                self._segments.pop(path, None)
            self._problems = list(dict.fromkeys(self._problems + sealed.problems))
            self._schedule.note_sealed(written, passes)

    def close(self) -> None:
        if self._sealer is not None:
            self._sealer.release()
