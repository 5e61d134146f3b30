"""Journal files. A process's journal is one stream of frames per attempt, cut into segments."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ledger.errors import disk
from ledger.format import frames
from ledger.format.directory import names_in

_NAME = re.compile(r"a([0-9]{1,9})-p([0-9]{1,9})-([0-9]{15})\.journal")
DAMAGED = ".damaged"


class Segment(NamedTuple):
    attempt: int
    process: int
    start: int
    """The offset of its first byte in the stream."""

    @property
    def name(self) -> str:
        return f"a{self.attempt}-p{self.process}-{self.start:015d}.journal"

    def header(self, run_id: str) -> bytes:
        return frames.encode(frames.HEADER, 0, self, text=run_id.encode())


def segments_in(folder: Path) -> list[tuple[Segment, Path]]:
    matches = filter(None, map(_NAME.fullmatch, names_in(folder)))
    return sorted((Segment(*map(int, match.groups())), folder / match.group()) for match in matches)


@dataclass
class Spans:
    """The stretches of each process's stream that finished files hold."""

    by_process: dict[int, list[tuple[int, int]]] = field(default_factory=dict)

    def reach(self, process: int, offset: int) -> int:
        """The first offset from `offset` on that is not held."""
        for start, end in self.by_process.get(process, ()):
            if start <= offset < end:
                return end
        return offset

    def add(self, process: int, start: int, end: int) -> None:
        apart = []
        for span in self.by_process.get(process, ()):
            if span[1] < start or span[0] > end:
                apart.append(span)
            else:
                start, end = min(start, span[0]), max(end, span[1])
        self.by_process[process] = sorted([*apart, (start, end)])

    def copy(self) -> "Spans":
        return Spans(dict(self.by_process))


class Content(NamedTuple):
    frames: list[frames.Frame]
    end: int
    problem: str | None


def read_segment(segment: Segment, path: Path, run_id: str, offset: int) -> Content:
    """The whole frames from the stream's `offset` on. A segment that is gone was sealed meanwhile."""
    header = segment.header(run_id)
    offset = max(offset, segment.start + len(header))
    with disk("read", path):
        try:
            with open(path, "rb") as file:
                found = file.read(len(header))
                file.seek(offset - segment.start)
                data = file.read()
        except FileNotFoundError:
            found = data = b""
    if found != header:
        unwritten = header.startswith(found) or not any(found + data)
        problem = None if unwritten else f"{path} is damaged, or is a journal of another run."
        return Content([], segment.start, problem)
    parsed = frames.parse(data, offset)
    problem = f"{path} is damaged from byte {parsed.end - segment.start} on." if parsed.damaged else None
    return Content(parsed.frames, parsed.end, problem)
