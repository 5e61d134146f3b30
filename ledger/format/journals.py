"""Reading the frames of journals, and knowing which of them are in finished files already."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ledger.arrays import Ints
from ledger.errors import LedgerError
from ledger.format import frame_scan, frames
from ledger.format.attempts import read_attempt
from ledger.format.directory import RunDirectory
from ledger.format.segments import HEADER_SIZE, ID_DIGITS, Segment, read_segment


@dataclass
class Spans:
    """The byte ranges of each process's stream that are in finished files already, so that no frame counts twice."""

    by_process: dict[int, list[tuple[int, int]]] = field(default_factory=dict)

    def reach(self, process: int, offset: int) -> int:
        """The first offset from `offset` on that is not held."""
        for start, end in self.by_process.get(process, ()):
            if start <= offset < end:
                return end
        return offset

    def after(self, process: int, offset: int) -> list[tuple[int, int]]:
        """The ranges that reach past `offset`."""
        return [span for span in self.by_process.get(process, ()) if span[1] > offset]

    def covers(self, process: int, start: int, end: int) -> bool:
        return self.reach(process, start) >= end

    def joined(self, other: "Spans") -> "Spans":
        """A copy that also holds the other's ranges."""
        both = Spans(dict(self.by_process))
        for process, spans in other.by_process.items():
            for start, end in spans:
                both.add(process, start, end)
        return both

    def holds(self, processes: Ints, offsets: Ints) -> npt.NDArray[np.bool_]:
        """Which of the frames at those places are held. `processes` is sorted."""
        held = np.zeros(len(offsets), bool)
        for process, spans in self.by_process.items():
            own = slice(processes.searchsorted(process), processes.searchsorted(process, "right"))
            for start, end in spans:
                held[own] |= (offsets[own] >= start) & (offsets[own] < end)
        return held

    def add(self, process: int, start: int, end: int) -> None:
        apart = []
        for span in self.by_process.get(process, ()):
            if span[1] < start or span[0] > end:
                apart.append(span)
            else:
                start, end = min(start, span[0]), max(end, span[1])
        self.by_process[process] = sorted([*apart, (start, end)])


class SegmentContent(NamedTuple):
    """The sound frames of a segment, the offset in the stream after the last, and a message if damage follows."""

    frames: list[frames.Frame]
    end: int
    problem: str | None


class JournalReader:
    """Reads the frames of segments, after checking that each segment belongs to this run and to its attempt."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._attempt_ids: dict[int, str | None] = {}

    def _attempt_id(self, attempt: int) -> str | None:
        """The attempt's random id. A copy of the run that was trained on has the same numbers, but other ids."""
        if attempt not in self._attempt_ids:
            try:
                self._attempt_ids[attempt] = read_attempt(self._directory, attempt).id
            except LedgerError:
                self._attempt_ids[attempt] = None
        return self._attempt_ids[attempt]

    def read(self, segment: Segment, path: Path, offset: int) -> SegmentContent:
        """The whole frames from the stream's `offset` on. A segment that is gone was sealed meanwhile."""
        data, offset, problem = self._bytes_from(segment, path, offset)
        parsed = frames.parse(data, offset)
        return SegmentContent(parsed.frames, parsed.end, problem or _damage(segment, path, parsed))

    def scan(self, segment: Segment, path: Path, offset: int) -> tuple[frame_scan.Scanned, str | None]:
        """What `read` finds, with arrays that describe the frames."""
        data, offset, problem = self._bytes_from(segment, path, offset)
        found = frame_scan.scan(data, offset)
        return found, problem or _damage(segment, path, found)

    def _bytes_from(self, segment: Segment, path: Path, offset: int) -> tuple[bytes, int, str | None]:
        """The bytes, where they start in the stream, and what is wrong with the header."""
        run_id, size = self._directory.run_id, HEADER_SIZE
        offset = max(offset, segment.start + size)
        found, data = read_segment(path, offset - segment.start)
        header = segment.header(run_id, self._attempt_id(segment.attempt) or found[-ID_DIGITS:].decode("latin-1"))
        if found != header:
            unwritten = len(found) < size or not any(found + data)
            problem = f"{path} is damaged, or is a journal of another run, or of a copy that went its own way."
            return b"", segment.start, None if unwritten else problem
        return data, offset, None


def _damage(segment: Segment, path: Path, found: frames.Parsed | frame_scan.Scanned) -> str | None:
    return f"{path} is damaged from byte {found.end - segment.start} on." if found.damaged else None
