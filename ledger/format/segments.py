"""Naming and listing journal files. `ledger/recording/journal.py` writes them, and `journals.py` reads their frames.

A journal is where a process puts its rows first. It is one stream of frames for each attempt, cut into files called
segments. A frame is known by its offset in the stream, which is the same in every copy. Journals are always on a
local disk, never in the run's `Storage`.
"""

import re
from pathlib import Path
from typing import NamedTuple

from ledger.format import frames
from ledger.format.documents import Count
from ledger.format.storage import list_folder, read_part, unless_gone

_NAME = re.compile(r"a([0-9]{1,9})-p([0-9]{1,9})-([0-9]{15})\.journal")
ID_DIGITS = 16
DAMAGED = ".damaged"


class Segment(NamedTuple):
    """Identifies one file of a journal: whose stream it belongs to, and where in the stream it starts."""

    attempt: int
    process: int
    start: int
    """The offset of its first byte in the stream."""

    @property
    def name(self) -> str:
        return f"a{self.attempt}-p{self.process}-{self.start:015d}.journal"

    def header(self, run_id: str, attempt_id: str) -> bytes:
        return frames.encode(frames.HEADER, 0, self, text=(run_id + attempt_id).encode())


class Chunk(NamedTuple):
    """Bytes of a segment, and where they stand in its file."""

    segment: str
    at: Count
    data: bytes


HEADER_SIZE = len(Segment(0, 0, 0).header("0" * 32, "0" * ID_DIGITS))


def segments_in(folder: Path) -> list[tuple[Segment, Path]]:
    matches = filter(None, map(_NAME.fullmatch, list_folder(folder)))
    return sorted((Segment(*map(int, match.groups())), folder / match.group()) for match in matches)


def read_segment(path: Path, start: int) -> tuple[bytes, bytes]:
    """A segment's header, and its bytes from `start` on. Both are empty if the file is gone."""
    with unless_gone("read", path), open(path, "rb") as file:
        header = file.read(HEADER_SIZE)
        file.seek(start)
        return header, file.read()
    return b"", b""


def run_id_in(path: Path) -> str | None:
    """The run that a segment belongs to. None if its header is not sound."""
    whole = frames.parse(read_part(path, 0, HEADER_SIZE) or b"").frames
    return whole[0].payload[-32 - ID_DIGITS : -ID_DIGITS].decode() if whole and whole[0].end == HEADER_SIZE else None


def set_aside_in(folder: Path) -> list[Path]:
    """The damaged segments that sealing has set aside in a folder."""
    return [folder / name for name in list_folder(folder) if name.endswith(f".journal{DAMAGED}")]


def journal_folder(folder: Path) -> Path | None:
    """Where the segments are, given a run's directory or its journal folder. None if `folder` is no directory."""
    if not folder.is_dir():
        return None
    return folder / "journal" if (folder / "journal").is_dir() else folder
