"""The journals in a spool, as the uploader reads them.

It keeps each segment open from when it first sees it. So it can read a segment to its end even if the file is removed,
whether by the sealer or by another program.
"""

import math
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from ledger.errors import disk
from ledger.format.segments import HEADER_SIZE, Segment, read_segment, segments_in

_SPARE_DESCRIPTORS = 128
_MOST_REMOVED = 256
"""So many removed segments stay open, beyond one for each that is there. That bounds the disk used in an outage."""


@dataclass(eq=False)
class OpenSegment:
    segment: Segment
    path: Path
    file: BinaryIO | None
    """None if the process has no descriptor to spare."""
    removed_at: float = math.inf
    is_read_to_end: bool = False
    """Whether the bucket has all that it had when it was read after its removal."""


class OpenSegments:
    """One thread looks for new segments, while another reads them and waits for the bucket."""

    def __init__(self, folders: list[Path]) -> None:
        import resource  # `record` has to import where there is none

        self._folders, self._lock = folders, threading.Lock()
        self._segments: dict[tuple[Path, int], OpenSegment] = {}
        """By path and inode, oldest first. A segment that is written again after its removal is another file."""
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._most_open = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS

    def look(self) -> list[OpenSegment]:
        """All the segments, in the order of their journals."""
        with self._lock:
            present = set()
            for segment, path in [found for folder in self._folders for found in segments_in(folder)]:
                with disk("read", path), suppress(FileNotFoundError):
                    if (identity := (path, path.stat().st_ino)) not in self._segments:
                        file = open(path, "rb", 0) if len(self._segments) < self._most_open else None  # noqa: SIM115
                        self._segments[identity] = OpenSegment(segment, path, file)
                    present.add(identity)
            removed = [identity for identity in self._segments if identity not in present]
            too_many = len(removed) - len(present) - _MOST_REMOVED
            for place, identity in enumerate(removed):
                found = self._segments[identity]
                found.removed_at = min(found.removed_at, time.monotonic())
                if found.file is None or found.is_read_to_end or place < too_many:
                    del self._segments[identity]
                    if found.file is not None:
                        found.file.close()
            return sorted(self._segments.values(), key=lambda found: found.segment)

    def read(self, found: OpenSegment, start: int) -> tuple[bytes, bytes]:
        """The segment's header, and its bytes from `start` on."""
        with self._lock, disk("read", found.path):
            if found.file is None or found.file.closed:
                return read_segment(found.path, start)
            found.file.seek(start)
            return os.pread(found.file.fileno(), HEADER_SIZE, 0), found.file.read()
