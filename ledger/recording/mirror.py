"""Bringing a bucket up to date with a spool. It runs in the uploader's process.

The bucket's log is the truth, and the spool only adds to it. So whatever the spool loses, the run keeps. Each round
publishes all that it finds in one entry, and two rules keep a reader from seeing a hole:

- A journal's frames are published only where they follow what the bucket has of that journal.
- A finished file is published only after exactly the files that its sealer knew of.
"""

import math
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from ledger.buckets.client import Unavailable
from ledger.errors import LedgerError, disk
from ledger.format import fixed_view, frames
from ledger.format.attempts import attempt_file, attempt_id_in
from ledger.format.bucket_storage import BucketStorage
from ledger.format.directory import RunDirectory, marker_for
from ledger.format.entries import Entry, Stretch
from ledger.format.fixed_view import COLUMN_FOLDERS, is_small, newest_attempt
from ledger.format.journals import JournalReader, Spans
from ledger.format.segments import HEADER_SIZE, ID_DIGITS, read_segment, segments_in
from ledger.format.spooled_storage import UPLOADED, SpooledStorage
from ledger.format.storage import MARKER, LocalStorage
from ledger.format.tables import BATCHES, PEEKS, TABLES
from ledger.format.writers import ENTRY, WritersObject, newest_log
from ledger.recording.bucket_log import BucketLog, FrameRange
from ledger.recording.lease import Lease
from ledger.recording.open_segments import OpenSegment, OpenSegments
from ledger.recording.options import OPTIONS
from ledger.recording.uploaded_files import UploadedFiles, files_in, objects_of

_ATTEMPT, _REACH = re.compile(r"[0-9]{6,}\.json"), re.compile(r"[0-9]{6,}\.reach\.json")
_BY_KIND = {table.kind: table for table in TABLES}


class Mirror:
    """Publishes one job's spool."""

    def __init__(self, bucket: BucketStorage, spool: Path, run_id: str, lease: Lease) -> None:
        self._bucket, self._log = bucket, BucketLog(bucket, lease)
        self._spool = RunDirectory(spool, run_id, LocalStorage(spool))
        self._private = SpooledStorage(spool, bucket)
        self._files = UploadedFiles(bucket, self._spool)
        self.segments = OpenSegments([self._spool.journal, self._spool.gathered])
        self._small_files: dict[str, tuple[tuple[int, int], bytes]] = {}
        """With the time and the inode that each had when it was read."""
        self._sent: set[str] = set()
        """The objects that this process has put, whether or not an entry names them yet."""
        self._left_over: set[str] = set()
        """The finished files that the last round could not publish."""
        self._earlier_log: list[WritersObject] | None = None
        """That of the job before, until this job's own has taken its place."""
        self._noted = -1
        """How many uploaded files the job has been told of."""
        self._looked_at = -math.inf

    def publish(self, is_last: bool = False) -> None:
        """Returns once the bucket has all that the spool had at the call."""
        log, began = self._log, time.monotonic()
        log.settle()
        if log.is_empty or is_last or began - self._looked_at > OPTIONS.lease_seconds / 3:
            objects, self._looked_at = log.look(), began
        if log.is_empty:
            self._earlier_log = newest_log(objects)
        read = self._add(self._inherit() if log.is_empty else Entry([], {}, [], []))
        if self._earlier_log is not None:
            self._add_late_frames(self._earlier_log)
            self._earlier_log = None
        for found in read:  # a write that was under way at its removal has ended by now
            found.is_read_to_end = began - found.removed_at > OPTIONS.upload_seconds
        if not is_last:  # the spool of a job that has ended may be removed for good
            self._tell_the_job(began)
        log.compact(self._is_sealed)
        if MARKER not in self._sent:  # an older release would take the bucket for no run, or for an empty one
            self._bucket.put(MARKER, marker_for(self._spool.run_id))
            self._sent.add(MARKER)
        log.remove_superfluous()

    def _inherit(self) -> Entry:
        """All that the run has so far. A job's first entry repeats it, so that its log depends on no other."""
        small, view = {MARKER: marker_for(self._spool.run_id)}, fixed_view.in_bucket(self._bucket, must_be_whole=False)
        if view is None or (run := RunDirectory.find_in(view, view.scratch)) is None:
            return Entry([], small, [], [])
        objects, stretches, reader = objects_of(run), [], JournalReader(run)
        for name in (f"{folder}/{file}" for folder in ("attempts", PEEKS.name) for file in view.list(folder)):
            if is_small(name) and (data := view.read(name)) is not None:
                small[name] = data
        self._files.become(set(objects))
        for segment, path in segments_in(run.gathered):
            start = self._files.spans(BATCHES, segment.attempt).reach(segment.process, segment.start)
            if found := reader.read(segment, path, start).frames:
                attempt_id = read_segment(path, path.stat().st_size)[0][-ID_DIGITS:].decode("latin-1")
                stretches.append(Stretch(segment.attempt, attempt_id, segment.process, found))
        return Entry(objects, small, stretches, [])

    def _add(self, inherited: Entry) -> list[OpenSegment]:
        """Publish what is new, together with what is `inherited`. Returns the segments that it has read."""
        log = self._log
        small = log.small | inherited.small
        self._files.become(log.objects | set(inherited.objects))
        # What is read later must explain what is read earlier: the reach, then the rows, then the attempts.
        small |= self._read_small(_REACH)
        waiting = set(files_in(self._spool, (table.name for table in TABLES[::-1]))) - self._files.names
        small |= self._read_attempts(small)
        small |= self._upload_finished_files(waiting, newest_attempt(small))
        stretches, read = self._new_frames(inherited.stretches, small)
        small |= self._read_attempts(small)  # a load gives an attempt its parent just before its first frames
        columns = set(files_in(self._spool, COLUMN_FOLDERS)) - self._files.names
        self._files.become(self._files.names | {name for name in columns if self._upload(name) is not None})
        objects = sorted(self._files.names - log.objects)
        changed = {name: data for name, data in small.items() if log.small.get(name) != data}
        if log.is_empty and newest_log(log.look()) != self._earlier_log:
            raise LedgerError(f"An earlier job is still writing to {self._bucket.url}.") from Unavailable()
        if objects or changed or stretches:
            log.append(objects, changed, stretches, [])
        return read

    def _add_late_frames(self, earlier_log: list[WritersObject]) -> None:
        """Take over the frames of a put by the job before that has arrived just ahead of this job's first entry."""
        earlier_writers, small = {found.writer for found in earlier_log}, self._log.small
        late = [found for found in self._log.look() if found.writer in earlier_writers and found.kind == ENTRY]
        entries = fixed_view.read_entries(self._bucket, set(late) - set(earlier_log)).values()
        stretches = [
            stretch
            for entry in entries
            for stretch in entry.stretches
            if stretch.attempt_id == attempt_id_in(small.get(attempt_file(stretch.attempt), b""))
        ]
        if stretches:
            self._log.append([], {}, stretches, [])

    def _read_small(self, pattern: re.Pattern[str]) -> dict[str, bytes]:
        """Those files of the spool's `attempts/`. One that was read before its removal still counts."""
        for name in map("attempts/{}".format, filter(pattern.fullmatch, self._spool.storage.list("attempts"))):
            with disk("read", path := self._spool.path / name), suppress(FileNotFoundError):
                status = path.stat()
                if self._small_files.get(name, (None,))[0] != (identity := (status.st_mtime_ns, status.st_ino)):
                    self._small_files[name] = identity, path.read_bytes()
        found = self._small_files.items()
        return {name: data for name, (_, data) in found if data and pattern.fullmatch(name.partition("/")[2])}

    def _read_attempts(self, known: dict[str, bytes]) -> dict[str, bytes]:
        """The attempts' files that are sound, and that differ from the `known` ones."""
        changed = {}
        for name, data in self._read_small(_ATTEMPT).items():
            if data != known.get(name) and (attempt_id := attempt_id_in(data)) is not None:
                if attempt_id_in(known.get(name, b"")) not in (None, attempt_id):
                    raise _changed_in_start_up(self._spool.path)
                changed[name] = data
        return changed

    def _upload(self, name: str) -> bytes | None:
        if (data := self._spool.storage.read(name)) is not None and name not in self._sent:
            self._bucket.put(name, data)
            self._sent.add(name)
        return data

    def _upload_finished_files(self, waiting: set[str], last_attempt: int) -> dict[str, bytes]:
        """Upload those that continue the run. Returns the ones that the log is to hold too."""
        uploaded, small, is_held_up = set[str](), dict[str, bytes](), False
        for table, file in self._files.following(waiting):
            if is_held_up := file.attempt > last_attempt:
                break
            if (data := self._upload(name := file.name_in(table))) is None:
                break
            uploaded.add(name)
            small |= {name: data} if table is PEEKS else {}
        self._files.become(self._files.names | uploaded)
        left_over, earlier = set() if is_held_up else waiting - uploaded, self._left_over
        if left_over and self._log.is_empty:
            raise _changed_in_start_up(self._spool.path)
        # One round can miss a file that is just being sealed. If two do, it is lost, and those after it are of no use.
        # Their rows go as frames. Once they are gone, the sealer goes on from the files that the bucket has.
        self._left_over = left_over
        for name in left_over if left_over & earlier else ():
            (self._spool.path / name).unlink(missing_ok=True)
        return small

    def _new_frames(self, inherited: list[Stretch], small: dict[str, bytes]) -> tuple[list[Stretch], list[OpenSegment]]:
        """The frames that no entry and no uploaded file has, and the segments that follow what the bucket has."""

        @cache
        def held(attempt: int) -> Spans:
            return self._log.journaled[attempt].joined(self._files.spans(BATCHES, attempt))

        @cache
        def id_of(attempt: int) -> str:
            return attempt_id_in(small.get(attempt_file(attempt), b"")) or ""

        def take(stretch: Stretch) -> None:
            if not held(stretch.attempt).covers(stretch.process, stretch.start, stretch.end):
                held(stretch.attempt).add(stretch.process, stretch.start - HEADER_SIZE, stretch.end)
                stretches.append(stretch)

        stretches: list[Stretch] = []
        for stretch in inherited:
            take(stretch)
        read = []
        for found in self.segments.look():
            attempt, process, first = segment = found.segment
            start = held(attempt).reach(process, first)
            if start == first > 0 and not held(attempt).covers(process, first - 1, first):
                continue
            start = max(start, first + HEADER_SIZE)
            header, data = self.segments.read(found, start - first)
            if header == segment.header(self._spool.run_id, id_of(attempt)):
                read.append(found)
                if whole := frames.parse(data, start).frames:
                    take(Stretch(attempt, id_of(attempt), process, whole))
        return stretches, read

    def _is_sealed(self, some: FrameRange) -> bool:
        """Batches are sealed last, so their files speak for all tables. A sealing may have no batch, though."""
        return any(
            self._files.spans(table, some.attempt).covers(some.process, some.start, some.end)
            for table in (BATCHES, _BY_KIND.get(some.kind, BATCHES))
        )

    def _tell_the_job(self, caught_up_at: float) -> None:
        """Note in the spool what the bucket has, remove what is no longer needed there, and put back what is."""
        log, spool = self._log, self._spool.storage
        if self._noted != len(log.objects) or not spool.exists(UPLOADED):
            self._private.put(UPLOADED, msgspec.json.encode(log.objects))
            self._noted = len(log.objects)
            for table in set(TABLES) - {PEEKS}:
                # The sealer may need its newest file again, also during an outage.
                for name in [name for name in files_in(self._spool, [table.name]) if name in log.objects][:-1]:
                    (self._spool.path / name).unlink(missing_ok=True)
        # The job puts back its present attempt by itself, since that may have changed.
        for name in log.small.keys() - {attempt_file(newest_attempt(log.small))}:
            if not spool.exists(name):
                self._private.put(name, log.small[name])
        self._private.note_caught_up(caught_up_at)


def _changed_in_start_up(spool: Path) -> LedgerError:
    return LedgerError(
        f"{spool} or the run in the bucket was changed by another program while this job started. The run is as it "
        "was, so launch again."
    )
