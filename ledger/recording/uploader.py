"""The process beside rank 0 that holds a URL's lease and uploads the spool. It imports no torch.

If the job is killed, it uploads what is left and gives the lease back. In an outage it goes on trying for a while.
"""

import threading
import time
import uuid
from pathlib import Path
from typing import NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from ledger.buckets.urls import Url
from ledger.errors import LedgerError
from ledger.format import fixed_view
from ledger.format.bucket_storage import BucketStorage
from ledger.format.catalog import Writer
from ledger.format.directory import RunDirectory
from ledger.format.spooled_storage import UPLOADED
from ledger.format.storage import LocalStorage
from ledger.recording import lease
from ledger.recording.collector import trouble_of
from ledger.recording.mirror import Mirror
from ledger.recording.options import OPTIONS, RecordingOptions, use_options


class Holding(NamedTuple):
    """The run that a job records to, and its lease."""

    run_id: str
    writer: Writer

    def spool_in(self, root: Path, url: Url) -> Path:
        """A folder for each job, beside the run's others. A copy of the run has its id, but not its URL."""
        return root / f"{self.run_id}-{xxh3_64_hexdigest(str(url).encode())}" / str(self.writer)


class Away(NamedTuple):
    """The bucket, or the spool's disk, has failed."""

    message: str


class UploadStatus(NamedTuple):
    """How the upload is doing."""

    trouble: str | None
    is_taken_over: bool


class Uploader:
    """Holds the lease and keeps the bucket up to date. Rank 0 calls its public methods through a `Remote`.

    An uploader that takes the place of a dead one is given the `holding`.
    """

    def __init__(self, url: Url, root: Path, options: RecordingOptions, holding: Holding | None) -> None:
        use_options(options)
        self._bucket, self._root = BucketStorage(url), root
        self._holding, self._mirror = holding, None if holding is None else self._mirror_for(holding)
        self._changed = threading.Condition()
        self._asked = self._done = self._tried = 0
        """Calls of `flush`: all, those whose data the bucket has, and those for which an upload has ended."""
        self._trouble: str | None = None
        self._is_closing = self._is_over = self._is_taken_over = False
        self._checked = 0.0
        self._thread = threading.Thread(target=self._run, daemon=True)
        if holding is not None:
            self._thread.start()

    def _mirror_for(self, holding: Holding) -> Mirror:
        return Mirror(self._bucket, holding.spool_in(self._root, self._bucket.url), *holding)

    def attach(self, must_exist: bool) -> Holding | Away:
        """Take the lease, and fill a new spool with what it takes to go on with the run."""
        try:
            return self._attach(must_exist)
        except LedgerError as error:
            if not isinstance(error.__cause__, OSError):
                raise
            return Away(str(error))

    def _attach(self, must_exist: bool) -> Holding:
        if must_exist:
            RunDirectory.open(self._bucket.url)
        writer = lease.take(self._bucket)
        try:
            view = fixed_view.in_bucket(self._bucket)
            found = None if view is None else RunDirectory.find_in(view, self._root)
            if found is None and self._bucket.list("attempts"):
                raise LedgerError(
                    f"{self._bucket.url} holds a run whose ledger.json is missing. Restore it, or use a new URL."
                )
            holding = Holding(found.run_id if found else uuid.uuid4().hex, writer)
            objects = list(filter(fixed_view.is_own_object, view.sizes)) if view else []
            spool = holding.spool_in(self._root, self._bucket.url)
            LocalStorage(spool).put(UPLOADED, msgspec.json.encode(objects))
            if view is not None:
                view.unpack(spool)
        except BaseException:
            lease.withdraw(self._bucket, writer)
            raise
        self._holding, self._checked = holding, time.monotonic()
        self._thread.start()
        return holding

    def standing(self) -> UploadStatus:
        return UploadStatus(self._trouble, self._is_taken_over)

    def flush(self, seconds: float, is_last: bool = False, is_patient: bool = True) -> str | None:
        """Upload now. Returns what has kept it from finishing in time, if anything. The first call publishes the run,
        and the last gives the lease back."""
        assert self._holding is not None
        with self._changed:
            self._mirror = self._mirror or self._mirror_for(self._holding)
            self._asked = asked = self._asked + 1
            self._is_closing |= is_last
            self._changed.notify_all()

            def is_answered() -> bool:
                has_failed = self._tried >= asked and bool(self._trouble)
                return self._done >= asked or self._is_over or (has_failed and not is_patient)

            self._changed.wait_for(is_answered, seconds)
            return None if self._done >= asked else self._trouble or f"It has not finished within {seconds:g} s."

    def leave(self) -> None:
        """The job has closed its loader, or has died."""
        if self._holding is not None and self._mirror is None:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()
            self._thread.join(OPTIONS.lease_seconds)
            lease.withdraw(self._bucket, self._holding.writer)
        elif self._holding is not None and not self._is_over:
            time.sleep(OPTIONS.send_seconds / 2)  # rank 0's helper is ending too
            self.flush(OPTIONS.linger_seconds, is_last=True)

    def _run(self) -> None:
        while not self._is_over:
            began, asked, is_closing = time.monotonic(), self._asked, self._is_closing
            try:
                is_all, trouble = self._upload(is_closing), None
            except Exception as error:
                is_all, trouble = False, trouble_of(error, "The upload")
            with self._changed:
                self._tried, self._done = asked, asked if is_all else self._done
                self._trouble = trouble or (None if is_all else self._trouble)
                self._is_over |= self._is_taken_over or (is_all and is_closing)
                self._changed.notify_all()
                if is_all or trouble or self._mirror is None:
                    pause = OPTIONS.upload_seconds - (time.monotonic() - began)
                    self._changed.wait_for(lambda: self._asked > self._tried or self._is_over, pause)

    def _upload(self, is_closing: bool) -> bool:
        assert self._holding is not None
        writer = self._holding.writer
        if self._mirror is None:  # start-up is still checking the job
            self._bucket.put(writer.object("claim"), b"")
            return False
        if time.monotonic() - self._checked > OPTIONS.lease_seconds / 3:
            self._is_taken_over, self._checked = lease.is_taken_over(self._bucket, writer), time.monotonic()
        if self._is_taken_over:
            raise LedgerError(f"Another job has taken over {self._bucket.url}, since this one was silent for too long.")
        is_all = self._mirror.publish(is_closing)
        if is_closing and lease.is_taken_over(self._bucket, writer):  # then it has all been for nothing
            self._checked = 0.0
            return False
        return is_all
