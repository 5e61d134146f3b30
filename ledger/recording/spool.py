"""Recording to a bucket, as the training processes see it.

A job records to a local folder, its spool, just as it would to a run's directory. Rank 0 has an uploader beside it.
"""

import os
import shlex
import shutil
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ledger.buckets.remote import Remote
from ledger.buckets.spools import given_spool_root
from ledger.buckets.urls import Url
from ledger.errors import LedgerError, warn
from ledger.format.attempts import attempt_numbers, read_attempt
from ledger.format.bucket_storage import bucket_errors
from ledger.format.directory import Location, RunDirectory
from ledger.format.paths import expanded
from ledger.format.segments import segments_in
from ledger.format.spooled_storage import read_uploaded
from ledger.format.storage import LocalStorage, list_folder
from ledger.format.tables import TABLES
from ledger.recording.collector import directory_at
from ledger.recording.lock import try_lock
from ledger.recording.options import OPTIONS
from ledger.recording.trouble import Trouble, warn_from_thread
from ledger.recording.uploader import Away, Holding, UploadStatus
from ledger.recording.waiting import deadline_seconds

_SLACK_SECONDS = 30.0
_QUIET_SECONDS = 5.0
_STARTING = "starting"
"""A file that is in rank 0's spool until the bucket has the job's attempt."""


def spool_root() -> Path:
    return expanded(given_spool_root(), "LEDGER_SPOOL")


class Upload:
    """Rank 0's handle on its uploader. Nothing that fails there is raised once training has begun."""

    def __init__(self, url: Url, must_exist: bool = False) -> None:
        """Start the uploader, and take the lease."""
        self._url, root = url, spool_root()
        self.remote = Remote("ledger.recording.uploader:Uploader", url, root, OPTIONS, None)
        # Start-up waits out an outage for as long as the other ranks wait for it.
        self._patience = 0.8 * deadline_seconds()
        try:
            self.holding = self._attach(must_exist)
            self.spool = self.holding.spool_in(root, url)
            self.directory = directory_at(self.spool, self.holding.run_id, url)
            self.directory.storage.put(_STARTING, b"")
        except BaseException:
            self.remote.close()
            raise
        self._trouble = Trouble(
            f"Training goes on, and the record is kept in {self.spool} until the bucket takes it.",
            f"The upload to {url} has caught up.",
        )
        self._stopped = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="ledger-upload", daemon=True)

    def _attach(self, must_exist: bool) -> Holding:
        began, has_warned = time.monotonic(), False
        while True:
            with bucket_errors("reach", self._url):
                seconds = 3 * OPTIONS.lease_seconds + self._patience + _SLACK_SECONDS
                found: Holding | Away = self.remote.call("attach", must_exist, seconds=seconds)
            if isinstance(found, Holding):
                return found
            if (waited := time.monotonic() - began) >= self._patience:
                raise LedgerError(found.message)
            if waited >= _QUIET_SECONDS and not has_warned:
                warn_from_thread(f"{found.message} Start-up goes on trying for up to {self._patience:g} s.")
                has_warned = True

    def publish(self, taken: Iterable[Path] = ()) -> None:
        """Start-up has written its attempt, and has `taken` in earlier spools. It raises if the bucket refuses that."""
        url, root, *_ = self.remote.arguments
        self.remote.arguments = url, root, OPTIONS, self.holding
        if trouble := self.flush(self._patience, is_patient=True):
            raise LedgerError(trouble)
        (self.spool / _STARTING).unlink(missing_ok=True)
        self._watcher.start()
        for earlier in taken:
            remove(earlier)

    def flush(self, seconds: float, is_last: bool = False, is_patient: bool = False) -> str | None:
        """Returns why the bucket lacks something, if it does. With `is_patient` it waits for an outage to end."""
        try:
            trouble: str | None = self.remote.call(
                "flush", seconds, is_last, is_patient, seconds=seconds + _SLACK_SECONDS
            )
        except (OSError, LedgerError) as error:
            return f"The uploader has failed: {error}."
        return trouble

    def _watch(self) -> None:
        """Pass the uploader's trouble on as warnings. Each question also starts the uploader anew if it has died."""
        while not self._stopped.wait(OPTIONS.upload_seconds / 2):
            try:
                standing: UploadStatus = self.remote.call("standing")
            except (OSError, LedgerError) as error:
                standing = UploadStatus(f"The uploader has failed: {error}.", False)
            if standing.is_taken_over:
                warn_from_thread(f"{standing.trouble} Training goes on, and its record stays in {self.spool}.")
                return
            if standing.trouble:
                self._trouble.note(standing.trouble)
            else:
                self._trouble.clear()

    def close(self, seconds: float) -> str | None:
        """Returns what the user has to know, if the bucket lacks something. Otherwise the spool is removed."""
        self._stopped.set()
        is_published = self._watcher.ident is not None
        if is_published:
            self._watcher.join(_SLACK_SECONDS)
        trouble = self.flush(seconds, is_last=True, is_patient=True) if is_published else None
        self.remote.close(0.0 if trouble else _QUIET_SECONDS)
        if trouble is not None:
            return (
                f"{self._url} lacks the end of the record. {trouble} It is in {self.spool}. The next launch on this "
                f"node uploads it, and so does {_recover_command(self._url, self.spool)}."
            )
        self._trouble.clear()
        if not is_published or not _segments(self.spool):  # those are a late rank's
            remove(self.spool)
        return None


def _recover_command(run: Location, spool: Path) -> str:
    return f"`ledger recover {run.for_shell if isinstance(run, Url) else run} {shlex.quote(str(spool))}`"


def _segments(spool: Path) -> list[Path]:
    return [path for folder in ("journal", "journal/gathered") for _, path in segments_in(spool / folder)]


def _sendable_segments(spool: Path) -> list[Path]:
    """Those that follow what the bucket has. Rank 0's own, and its copies, may follow files that it never sent."""
    if not _unsent_files(spool):
        return _segments(spool)
    return [path for segment, path in segments_in(spool / "journal") if segment.process]


def _unsent_files(spool: Path) -> set[str]:
    names = {f"{table.name}/{name}" for table in TABLES for name in list_folder(spool / table.name)}
    return {name for name in names if name.endswith(".arrow")} - read_uploaded(spool)


def remove(spool: Path) -> None:
    shutil.rmtree(spool, ignore_errors=True)
    with suppress(OSError):
        spool.parent.rmdir()


def never_started(spool: Path) -> bool:
    """Whether the spool's job died in start-up. It then has no batches, and its attempt's number may be taken."""
    return (spool / _STARTING).exists()


def earlier_spools(spool: Path) -> list[Path]:
    """The spools that ended jobs of the same run have left on this node. Those that never started are removed."""
    found, generation = [], spool.name.partition("-")[0]  # it comes again if a job has published nothing
    for name in list_folder(spool.parent):
        is_earlier = name != spool.name and name.partition("-")[0] <= generation
        if is_earlier and (lock := try_lock(spool.parent / name)) is not None:
            lock.release()
            if never_started(spool.parent / name):
                remove(spool.parent / name)
            else:
                found.append(spool.parent / name)
    return found


def take_journals(directory: RunDirectory) -> None:
    """On another node than rank 0's: move the earlier spools' journals into this one, from where they are sent."""
    known = {read_attempt(directory, number).id for number in attempt_numbers(directory.storage)}
    for earlier in earlier_spools(directory.path):
        other = RunDirectory(earlier, directory.run_id, LocalStorage(earlier))
        try:
            is_known = known.issuperset(read_attempt(other, number).id for number in attempt_numbers(other.storage))
            for path in _sendable_segments(earlier) if is_known else ():
                directory.make_folder(directory.journal)
                os.replace(path, directory.journal / path.name)
        except (OSError, LedgerError):
            is_known = False
        if (is_known or not _segments(earlier)) and not _unsent_files(earlier):
            remove(earlier)
        else:
            warn(
                f"{earlier} holds batches that {directory.location} lacks. Once this job has ended, add them with "
                f"{_recover_command(directory.location, earlier)}, or remove that folder."
            )
