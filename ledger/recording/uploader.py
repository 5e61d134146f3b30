"""The process beside rank 0 that holds a URL's lease and uploads the spool. It imports no torch.

If the job is killed, it uploads what is left, and only then gives the lease back. In an outage it goes on trying for a
while.
"""

import os
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from ledger.buckets.urls import Url
from ledger.errors import LedgerError
from ledger.format import fixed_view
from ledger.format.bucket_storage import BucketStorage, may_pass
from ledger.format.directory import RunDirectory
from ledger.format.spooled_storage import UPLOADED, SpooledStorage
from ledger.format.writers import Writer
from ledger.recording.collector import trouble_of
from ledger.recording.lease import RENEWALS, Lease
from ledger.recording.mirror import Mirror
from ledger.recording.options import OPTIONS, RecordingOptions, use_options
from ledger.recording.uploaded_files import objects_of


class Holding(NamedTuple):
    """The run that a job records to, and its lease."""

    run_id: str
    writer: Writer

    def spool_in(self, root: Path, url: Url) -> Path:
        """A folder for each job, beside the run's others. A copy of the run has its id, but not its URL."""
        return root / f"{self.run_id}-{xxh3_64_hexdigest(str(url).encode())}" / str(self.writer)


class Away(NamedTuple):
    """The run cannot be had just now, and it is worth asking again."""

    message: str


class UploadStatus(NamedTuple):
    """How the upload is doing."""

    trouble: str | None
    is_taken_over: bool


class Uploader:
    """Holds the lease and keeps the bucket up to date. Rank 0 calls its public methods through a `Remote`.

    An uploader that takes the place of a dead one is given the `holding`.
    """

    _lease: Lease
    _mirror: Mirror

    def __init__(self, url: Url, root: Path, options: RecordingOptions, holding: Holding | None) -> None:
        use_options(options)
        self._bucket, self._root = BucketStorage(url, OPTIONS.upload_seconds), root
        self._id, self._job = uuid.uuid4().hex[:16], os.getppid()
        self._changed = threading.Condition()
        self._asked = self._done = self._tried = 0
        """Calls of `flush`: all, those whose data the bucket has, and those for which an upload has ended."""
        self._trouble: str | None = None
        self._may_pass = self._is_holding = self._is_publishing = self._is_closing = False
        self._over = threading.Event()
        if holding is not None:
            self._hold(holding, Lease(self._bucket, holding.writer))
            self._begin_publishing()

    def attach(self, must_exist: bool) -> Holding | Away:
        """Take the lease, and fill a new spool with what it takes to go on with the run."""
        try:
            if must_exist:
                RunDirectory.open(self._bucket.url)
            lease = Lease.take(self._bucket, self._id)
            with _Repeating(lease.renew, OPTIONS.lease_seconds / RENEWALS):
                holding = self._fill_spool(lease)
        except LedgerError as error:
            if not may_pass(error):
                raise
            return Away(str(error))
        self._hold(holding, lease)
        return holding

    def _fill_spool(self, lease: Lease) -> Holding:
        try:
            view = fixed_view.in_bucket(self._bucket, must_be_whole=False)
            found = None if view is None else RunDirectory.find_in(view, self._root)
            if found is None and self._bucket.list("attempts"):
                raise LedgerError(
                    f"{self._bucket.url} holds a run whose ledger.json is missing. Restore it, or use a new URL."
                )
            holding = Holding(found.run_id if found else uuid.uuid4().hex, lease.writer)
            spool = holding.spool_in(self._root, self._bucket.url)
            SpooledStorage(spool, self._bucket).put(UPLOADED, msgspec.json.encode(objects_of(found) if found else []))
            if view is not None:
                view.unpack(spool)
        except BaseException:
            lease.release()
            raise
        return holding

    def _hold(self, holding: Holding, lease: Lease) -> None:
        spool = holding.spool_in(self._root, self._bucket.url)
        self._lease, self._mirror, self._is_holding = lease, Mirror(self._bucket, spool, holding.run_id, lease), True
        _Repeating(self._renew, OPTIONS.lease_seconds / RENEWALS).start()

    def _renew(self) -> None:
        self._lease.renew(is_leaving=self._is_closing or os.getppid() != self._job)

    def _begin_publishing(self) -> None:
        """Until then, start-up is checking the job, and may yet refuse it."""
        self._is_publishing = True
        _Repeating(self._mirror.segments.look, OPTIONS.upload_seconds / 3).start()
        threading.Thread(target=self._run, daemon=True).start()

    def standing(self) -> UploadStatus:
        return UploadStatus(self._trouble, self._over.is_set() and self._lease.is_taken_over)

    def flush(self, seconds: float, is_last: bool, is_patient: bool) -> str | None:
        """Upload now. Returns what has kept it from finishing in time, if anything. The first call publishes the run,
        and the last gives the lease back."""
        with self._changed:
            self._asked = asked = self._asked + 1
            self._is_closing |= is_last
            self._changed.notify_all()
            if not self._is_publishing:
                self._begin_publishing()

            def is_answered() -> bool:
                has_failed = self._tried >= asked and bool(self._trouble)
                return (
                    self._done >= asked or self._over.is_set() or (has_failed and not (is_patient and self._may_pass))
                )

            self._changed.wait_for(is_answered, seconds)
            return None if self._done >= asked else self._trouble or f"It has not finished within {seconds:g} s."

    def leave(self) -> None:
        """The job has closed its loader, or has died."""
        if self._is_publishing and not self._over.is_set():
            with suppress(LedgerError):
                self._mirror.segments.look()  # at once, since whoever has ended the job may be removing its spool
            time.sleep(OPTIONS.send_seconds / 2)  # rank 0's helper is ending too
            self.flush(OPTIONS.linger_seconds, is_last=True, is_patient=True)
        if self._is_holding:
            self._lease.release()

    def _run(self) -> None:
        while not self._over.is_set():
            began, asked, is_closing, failure = time.monotonic(), self._asked, self._is_closing, None
            try:
                self._mirror.publish(is_closing)
                if is_closing:
                    self._lease.release()
            except Exception as error:
                failure = error
            with self._changed:
                self._tried, self._done = asked, self._done if failure else asked
                self._trouble = trouble_of(failure, "The upload") if failure else None
                self._may_pass = failure is not None and may_pass(failure)
                if self._lease.is_taken_over if failure else is_closing:
                    self._over.set()
                self._changed.notify_all()
                pause = OPTIONS.upload_seconds - (time.monotonic() - began)
                self._changed.wait_for(lambda: self._asked > self._tried, pause)


class _Repeating(threading.Thread):
    """Calls a function at intervals, until its `with` block ends if it has one. The upload reports what fails."""

    def __init__(self, call: Callable[[], object], seconds: float) -> None:
        super().__init__(daemon=True)
        self._call, self._seconds, self._ended = call, seconds, threading.Event()

    def run(self) -> None:
        while not self._ended.wait(self._seconds):
            with suppress(LedgerError):
                self._call()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
