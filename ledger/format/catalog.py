"""How a job that records to a bucket says what the run consists of.

A bucket cannot refuse the write of a job that was paused and has lost its lease. So no job changes an object that
another reads. Finished files have the names that they have in a folder, which differ by their checksums. All else is
under `writers/`, in objects of the job's own, and the run is what the newest writer's head names.
"""

import re
import zlib
from typing import NamedTuple, TypeVar

import msgspec
import xxhash

from ledger.errors import LedgerError
from ledger.format.documents import Count

T = TypeVar("T")

WRITERS = "writers"
_OBJECT = re.compile(r"([0-9]{6,})-([0-9a-f]{16})\.(claim|head|[0-9a-f]{16}\.part)")


class Writer(NamedTuple):
    """One job that has asked for the lease. Each has a higher generation than all that it found."""

    generation: int
    id: str

    def __str__(self) -> str:
        return f"{self.generation:06d}-{self.id}"

    def object(self, ending: str) -> str:
        return f"{WRITERS}/{self}.{ending}"


def parse_object(name: str) -> tuple[Writer, str] | None:
    """Whose it is, and its name's ending."""
    match = _OBJECT.fullmatch(name.removeprefix(f"{WRITERS}/"))
    return (Writer(int(match[1]), match[2]), match[3]) if match else None


def newest_head(names: list[str]) -> Writer | None:
    return max((found[0] for name in names if (found := parse_object(name)) and found[1] == "head"), default=None)


class Chunk(NamedTuple):
    """Bytes of a journal's segment, which are in no finished file yet."""

    segment: str
    at: Count
    data: bytes


class Catalog(msgspec.Struct, frozen=True):
    """The run's files. It is written anew when they change."""

    objects: list[str]
    """The files that are objects of their own."""
    small: dict[str, bytes]
    """The files that every reader needs, and that would take requests of their own."""


class Head(msgspec.Struct, frozen=True):
    """It is written every few seconds, which also renews the lease."""

    catalog: str
    journals: str | None
    """These two name parts, which are never changed. The second has the chunks that have built up."""
    chunks: list[Chunk]
    """Those since."""
    small: dict[str, bytes]
    """The files that change often."""
    is_released: bool


def encode(value: object) -> bytes:
    body = zlib.compress(msgspec.msgpack.encode(value), 1)
    return xxhash.xxh3_64_digest(body) + body


def decode(data: bytes, kind: type[T], location: str) -> T:
    try:
        if data[:8] != xxhash.xxh3_64_digest(data[8:]):
            raise ValueError("its checksum is wrong")
        return msgspec.msgpack.decode(zlib.decompress(data[8:]), type=kind)
    except (ValueError, zlib.error, msgspec.MsgspecError) as error:
        raise LedgerError(f"{location} is damaged: {error}. Restore it from a copy of the run.") from None
