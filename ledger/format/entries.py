"""The entries of a writer's log. Each adds to the run in a bucket: finished files, small files and journal frames.

Every frame is uploaded twice, first in an entry and later in a finished file. To keep the first from costing more than
the second, an entry stores its frames without their envelopes, and with like bytes side by side.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ledger.format import frames, writers
from ledger.format.documents import Count
from ledger.format.segments import HEADER_SIZE, Chunk, Segment

_WORD = 8


class Stretch(NamedTuple):
    """Frames that follow one another in a process's journal."""

    attempt: int
    attempt_id: str
    process: int
    frames: list[frames.Frame]

    @property
    def start(self) -> int:
        return self.frames[0].offset

    @property
    def end(self) -> int:
        return self.frames[-1].end


class Entry(NamedTuple):
    objects: list[str]
    """Files that are now in the bucket, as objects of their own."""
    small: dict[str, bytes]
    """Files that every reader needs, and that would take requests of their own. A later entry's replace these."""
    stretches: list[Stretch]
    needs: list[tuple[int, int]]
    """The first and last numbers of each range of earlier entries that still belong to the log."""


class _Columns(NamedTuple):
    """The frames of one kind, taken apart by `frames.split`."""

    fields: bytes
    numbers: bytes
    texts: list[bytes]


class _Stored(NamedTuple):
    objects: list[str]
    small: dict[str, bytes]
    stretches: list[tuple[Count, str, Count, Count, bytes]]
    """The attempt, its id, the process, the first frame's offset, and the kind of each frame."""
    columns: dict[int, _Columns]
    needs: list[tuple[Count, Count]]


def encode(entry: Entry) -> bytes:
    parts: dict[int, list[tuple[bytes, bytes, bytes]]] = defaultdict(list)
    stretches = []
    for stretch in entry.stretches:
        for _, payload in stretch.frames:
            parts[payload[0]].append(frames.split(payload))
        kinds = bytes(payload[0] for _, payload in stretch.frames)
        stretches.append((stretch.attempt, stretch.attempt_id, stretch.process, stretch.start, kinds))
    columns = {}
    for kind, of_kind in parts.items():
        fields, numbers, texts = zip(*of_kind, strict=True)
        columns[kind] = _Columns(_by_place(fields, frames.FIXED_SIZE[kind]), _by_place(numbers, _WORD), list(texts))
    return writers.encode(_Stored(entry.objects, entry.small, stretches, columns, entry.needs))


def decode(data: bytes, location: str) -> Entry:
    stored, stretches = writers.decode(data, _Stored, location), []
    try:
        payloads = {kind: _payloads(kind, columns) for kind, columns in stored.columns.items()}
        for attempt, attempt_id, process, offset, kinds in stored.stretches:
            found = []
            for kind in kinds:
                found.append(frame := frames.Frame(offset, next(payloads[kind])))
                offset = frame.end
            stretches += [Stretch(attempt, attempt_id, process, found)] * bool(found)
    except (KeyError, ValueError, StopIteration, struct.error) as error:
        raise writers.damaged(location, error) from None
    return Entry(stored.objects, stored.small, stretches, stored.needs)


def _payloads(kind: int, columns: _Columns) -> Iterator[bytes]:
    width = frames.FIXED_SIZE[kind]
    fields, numbers, at = _by_record(columns.fields, width), _by_record(columns.numbers, _WORD), 0
    for start, text in zip(range(0, len(fields), width), columns.texts, strict=True):
        payload, at = frames.join(fields[start : start + width], numbers, at, text)
        yield payload


def _by_place(records: Iterable[bytes], width: int) -> bytes:
    """The first byte of every record, then every second byte, and so on. That compresses far better."""
    data = b"".join(records)
    return b"".join(data[place::width] for place in range(width))


def _by_record(data: bytes, width: int) -> bytes:
    records, count = bytearray(len(data)), len(data) // width
    for place in range(width):
        records[place::width] = data[place * count : (place + 1) * count]
    return bytes(records)


def as_segments(stretches: Iterable[Stretch], run_id: str) -> Iterator[Chunk]:
    """Journal files with each of those frames once, at its own offset. A new file begins wherever bytes are missing."""
    streams: dict[tuple[int, str, int], dict[int, frames.Frame]] = defaultdict(dict)
    for stretch in stretches:
        streams[stretch[:3]].update((frame.offset, frame) for frame in stretch.frames)
    for (attempt, attempt_id, process), found in streams.items():
        files: dict[Segment, list[bytes]] = {}
        end = -1
        for offset, frame in sorted(found.items()):
            if offset != end:
                segment = Segment(attempt, process, offset - HEADER_SIZE)
                files[segment] = [segment.header(run_id, attempt_id)]
            files[segment].append(frames.enclose(frame.payload))
            end = frame.end
        yield from (Chunk(segment.name, 0, b"".join(parts)) for segment, parts in files.items())
