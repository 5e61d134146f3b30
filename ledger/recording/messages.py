"""The messages that carry a process's journal to rank 0: a JSON head, then journal bytes.

Each process has a mailbox in the store, with one message in it at most. Rank 0 empties the box and
sets the process's receipt to the message's number once the bytes are on its disk.
"""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from ledger.format.documents import Count
from ledger.recording.drift import Status

ERROR = "error"
"""The key under which rank 0 leaves an error for all processes to raise."""
CLOSED = b"goodbye"
"""A process's last message."""


def mailbox(process: int) -> str:
    return f"mailbox/{process}"


def receipt(process: int) -> str:
    return f"receipt/{process}"


class Part(NamedTuple):
    """Says where some of a message's bytes belong: at offset `at` of a segment. `final` marks the segment's last."""

    segment: tuple[Count, Count, Count]
    at: Count
    length: Count
    final: bool


@dataclass
class Head:
    """The start of a message: its number, the sender's status, and the parts whose bytes follow in this order."""

    number: int
    status: Status
    parts: list[Part]


def pack(head: Head, chunks: list[bytes]) -> bytes:
    return b"".join([msgspec.json.encode(head), b"\n", *chunks])


def unpack(message: bytes) -> tuple[Head, memoryview]:
    edge = message.index(b"\n")
    head, body = msgspec.json.decode(message[:edge], type=Head), memoryview(message)[edge + 1 :]
    if sum(part.length for part in head.parts) != len(body):
        raise ValueError("its length is not the one that it states")
    return head, body
