"""Writing, copying and removing journal files. `ledger/format/segments.py` names and lists them."""

import os
import shutil
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ledger.errors import LedgerError, disk, disk_error
from ledger.format.atomic import atomic_file, sync_folder
from ledger.format.directory import RunDirectory
from ledger.format.segments import DAMAGED, Segment, segments_in
from ledger.format.storage import read_part, unless_gone
from ledger.recording.options import OPTIONS
from ledger.recording.trouble import warn_from_thread

# Without this flag, Windows changes line ends.
_BINARY = getattr(os, "O_BINARY", 0)


@dataclass(eq=False)
class SegmentFile:
    """A segment on this process's disk, and how much of it is written.

    The training thread changes it while the gather's thread reads it. A reader takes `complete` first and `size`
    second, so that the size of a complete segment is final.
    """

    segment: Segment
    path: Path
    size: int = 0
    complete: bool = False

    def read(self, at: int, length: int) -> bytes | None:
        """Those bytes, or None if the file is gone."""
        data = read_part(self.path, at, length)
        if data is not None and len(data) != length:
            raise LedgerError(f"{self.path} was cut short by another program.")
        return data


class Journal:
    """Appends one process's frames to its segment files, and starts a new file when one is full.

    Nothing is buffered: the kernel has a frame before `append` returns, so it survives `kill -9`. It is not synced,
    so a power loss can take the last frames.
    """

    def __init__(self, directory: RunDirectory, process: int, attempt: int, attempt_id: str) -> None:
        self.files: deque[SegmentFile] = deque()
        """The segments that are not safe on rank 0 yet. The gather takes them out."""
        self.written = 0
        self._directory = directory
        self._next, self._attempt_id = Segment(attempt, process, 0), attempt_id
        self._file: SegmentFile | None = None
        self._descriptor = -1
        self._may_be_gone = False

    def append(self, frames: bytes) -> None:
        file = self._file
        try:
            if self._may_be_gone:
                self._restore()
            if file is None or file.size >= OPTIONS.segment_bytes:
                file = self._rotate()
            if not file.size:
                frames = file.segment.header(self._directory.run_id, self._attempt_id) + frames
            done = os.write(self._descriptor, frames)
            while done < len(frames):
                done += os.write(self._descriptor, frames[done:])
            file.size += done
        except BaseException as error:
            self._truncate()
            if isinstance(error, OSError):
                raise disk_error("write the journal in", self._directory.journal, error) from error
            raise
        self.written += done

    def _rotate(self) -> SegmentFile:
        self.close()
        self._directory.journal.mkdir(parents=True, exist_ok=True)
        path = self._directory.journal / self._next.name
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND | _BINARY, 0o666)
        self._file = SegmentFile(self._next, path)
        self.files.append(self._file)
        return self._file

    def look_for_loss(self) -> None:
        """From any thread: notice if the open segment has been removed, as by a purge of scratch space."""
        if (file := self._file) is not None and not os.path.exists(file.path):
            self._may_be_gone = True

    def _restore(self) -> None:
        """Write the open segment again if it has been removed. Its bytes are still there while it is open."""
        if (file := self._file) is not None and not os.path.exists(file.path):
            file.path.parent.mkdir(parents=True, exist_ok=True)
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            with open(self._descriptor, "rb", closefd=False) as old, atomic_file(file.path, sync=False) as new:
                shutil.copyfileobj(old, new)
            gone, self._descriptor = self._descriptor, os.open(file.path, os.O_RDWR | os.O_APPEND | _BINARY)
            os.close(gone)
            warn_from_thread(
                f"{file.path} was removed by another program, and has been written again. If other files of the run "
                "went with it, `ledger verify` names the gap."
            )
        self._may_be_gone = False

    def _truncate(self) -> None:
        """Drop what a failed write left, so that the next frame does not follow half of one."""
        if self._file is None:
            return
        try:
            os.ftruncate(self._descriptor, self._file.size)
        except OSError:
            if not self._file.size:  # its name comes again, so the gather must not take it for complete
                self.files.remove(self._file)
                self._file = replace(self._file)
            self.close()  # half a frame at a segment's end is harmless

    def adopt_leftovers(self) -> None:
        """Take on the segments that a dead job left in this directory, so that they are sent to rank 0 too."""
        for segment, path in segments_in(self._directory.journal):
            self.files.append(SegmentFile(segment, path, path.stat().st_size, complete=True))

    def begin(self, attempt: int, attempt_id: str) -> None:
        """Start the stream of another attempt."""
        self.close()
        self._next, self._attempt_id = Segment(attempt, self._next.process, 0), attempt_id

    def close(self) -> None:
        if (file := self._file) is not None:
            with suppress(OSError):  # the gather then says that it is missing
                self._restore()
            self._file = None
            self._next = file.segment._replace(start=file.segment.start + file.size)
            file.complete = True
            os.close(self._descriptor)


def write_copy(path: Path, at: int, data: memoryview, final: bool) -> int:
    """Write received bytes at offset `at` of rank 0's copy of a segment. `final` says that they are its last.

    Returns where they end. If the copy has lost bytes before `at`, nothing is written, and it returns its size.
    """
    with disk("write", path):
        # Not truncated: an earlier attempt may have copied these same bytes, and more, already.
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | _BINARY, 0o666)
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | _BINARY, 0o666)
        try:
            if (size := os.lseek(descriptor, 0, os.SEEK_END)) < at:
                return size
            if size > at:
                os.lseek(descriptor, at, os.SEEK_SET)
            done = 0
            while done < len(data):
                done += os.write(descriptor, data[done:])
            if final:  # on the receipt, the sender removes its own copy
                os.fsync(descriptor)
                sync_folder(path.parent)
        finally:
            os.close(descriptor)
    return at + len(data)


def remove_segment(path: Path, damaged: bool = False) -> None:
    """Remove a segment whose frames are safe elsewhere. A damaged one is set aside, for `verify` to name."""
    with unless_gone("remove", path):
        if damaged:
            os.replace(path, f"{path}{DAMAGED}")
        else:
            os.unlink(path)
