"""Encoding and parsing frames, the records of a journal: one for each batch, metric, skip and peek.

A frame has a length and a checksum, so the parser can tell a frame that a crash cut short from a damaged one.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

HEADER, BATCH, METRIC, SKIP, PEEK, DETAILS, BOOKMARK, SAVE, PACE = range(9)

_BATCH_FIELDS = (
    *("epoch", "step", "batch", "rank", "padding", "seed", "pass"),
    *("position", "serial", "seq", "world_size", "load_seed", "digest"),
)
FIELDS: dict[int, tuple[str, ...]] = {
    HEADER: ("attempt", "process", "start"),
    BATCH: _BATCH_FIELDS,
    METRIC: ("epoch", "step", "batch", "rank", "serial"),
    SKIP: _BATCH_FIELDS,
    PEEK: ("epoch", "step", "rank", "seq"),
    DETAILS: ("epoch", "step", "rank", "serial", "seq"),
    BOOKMARK: ("epoch", "step", "rank", "serial", "pass", "batch", "starts"),
    SAVE: ("epoch", "step", "rank", "serial", "pass"),
    PACE: ("epoch", "step", "rank", "serial", "steps", "time", "elapsed", "waited", "waited_at_starts"),
}
WITHOUT_VALUES = HEADER, PEEK, PACE

# Flags of a batch or a skip.
ENDS_STEP, ENDS_PASS, SEEDED, HAS_POSITIONS, HAS_DIGEST, FAILED, HAS_DROPPED = 1, 2, 4, 8, 16, 32, 64
HAS_EXTRAS = 128
# The flags of a metric, and that of a peek.
PER_SAMPLE = KEPT = 1
WITHDRAWN = 2
"""Says that a metric no longer has the value that an earlier frame gave it."""
HAS_TOTAL = 4
"""With `PER_SAMPLE`: the first number is the batch's own value, in place of the samples' mean."""
# The flags of a note on the pace.
CLOSES, HAS_WAIT = 1, 2

# The length stands twice, so that a damaged length is not taken for a frame that a crash cut short.
_ENVELOPE = struct.Struct("<IIQ")
ENVELOPE_SIZE = _ENVELOPE.size
LENGTH_MASK = 0xA5A5A5A5
# Kind, flags, bytes of text, number of 8-byte values; then the fields, the text and the values.
_SHAPE = struct.Struct("<BBHI")
_FIXED = {kind: struct.Struct(f"{_SHAPE.format}{len(names)}q") for kind, names in FIELDS.items()}
BATCH_LAYOUT, METRIC_LAYOUT = _FIXED[BATCH], _FIXED[METRIC]
FIXED_SIZE = {kind: layout.size for kind, layout in _FIXED.items()}


class Frame(NamedTuple):
    """A frame that passed its checks: where it starts in the journal's stream, and its bytes without the envelope."""

    offset: int
    payload: bytes

    @property
    def end(self) -> int:
        return self.offset + ENVELOPE_SIZE + len(self.payload)


class Parsed(NamedTuple):
    """The frames that `parse` found, and why it stopped."""

    frames: list[Frame]
    end: int
    """The offset after the last whole frame."""
    damaged: bool
    """Whether what follows is something else than a frame cut short."""


def encode(kind: int, flags: int, fields: Sequence[int], values: bytes = b"", text: bytes = b"") -> bytes:
    return enclose(_FIXED[kind].pack(kind, flags, len(text), len(values) >> 3, *fields) + text + values)


def as_values(text: bytes) -> bytes:
    """JSON, filled up with spaces to whole values."""
    return text + b" " * (-len(text) % 8)


def as_extras(text: bytes) -> bytes:
    """JSON as the last values of a batch. The very last says how many the others are."""
    return as_values(text) + ((len(text) + 7) >> 3).to_bytes(8, "little")


def extras_start(payload: bytes) -> int:
    """Where they begin in a batch's payload, or else its length."""
    if not payload[1] & HAS_EXTRAS:
        return len(payload)
    return len(payload) - 8 - 8 * int.from_bytes(payload[-8:], "little")


def split(payload: bytes) -> tuple[bytes, bytes, bytes]:
    """A payload's fixed fields, its values that are numbers, and all of it that is text."""
    kind, _, text, _ = _SHAPE.unpack_from(payload)
    fixed = FIXED_SIZE[kind]
    start = fixed + text
    end = extras_start(payload) if kind in (BATCH, SKIP) else len(payload) if kind == METRIC else start
    return payload[:fixed], payload[start:end], payload[fixed:start] + payload[end:]


def join(fields: bytes, numbers: bytes, at: int, texts: bytes) -> tuple[bytes, int]:
    """Undo `split`, with the numbers that begin at `at`. Returns the payload, and where its numbers end."""
    _, _, text, count = _SHAPE.unpack_from(fields)
    end = at + text + 8 * count - len(texts)
    return fields + texts[:text] + numbers[at:end] + texts[text:], end


def enclose(payload: bytes) -> bytes:
    length = len(payload)
    return _ENVELOPE.pack(length, length ^ LENGTH_MASK, xxh3_64_intdigest(payload)) + payload


def parse(data: bytes, offset: int = 0) -> Parsed:
    """The whole frames at the start of `data`, which stands at `offset` in its journal."""
    frames: list[Frame] = []
    at, size = 0, len(data)
    while at + _ENVELOPE.size <= size:
        length, again, checksum = _ENVELOPE.unpack_from(data, at)
        body = at + _ENVELOPE.size
        if length ^ LENGTH_MASK != again:
            # After a power loss, a file can end in zeros that were never written.
            return Parsed(frames, offset + at, data.count(0, at) != size - at)
        if body + length > size:
            break
        payload = data[body : body + length]
        if xxh3_64_intdigest(payload) != checksum or not _well_formed(payload):
            return Parsed(frames, offset + at, True)
        frames.append(Frame(offset + at, payload))
        at = body + length
    return Parsed(frames, offset + at, False)


def _well_formed(payload: bytes) -> bool:
    """`ledger/format/frame_scan.py` asks the same of many at once."""
    if len(payload) < _SHAPE.size:
        return False
    kind, flags, text, count = _SHAPE.unpack_from(payload)
    fixed = FIXED_SIZE.get(kind)
    if fixed is None or len(payload) != fixed + text + 8 * count:
        return False
    if not payload[_SHAPE.size + 7 : fixed : 8].isascii():  # the sign bit of each field
        return False
    if kind in (BATCH, SKIP):
        if flags & HAS_EXTRAS:
            count = (extras_start(payload) - fixed) >> 3
        has_samples = count > 0 or (not count and flags & HAS_DROPPED)
        return bool(has_samples and not text and not (flags & HAS_POSITIONS and count & 1))
    return not count if kind in WITHOUT_VALUES else bool(count)
