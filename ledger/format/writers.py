"""The objects under `writers/`, by which a job that records to a bucket says what the run consists of.

A bucket cannot refuse the write of a job that was paused and has lost its lease, and a put that seemed to fail can
arrive at any later time. So an object that readers need is never given other content. Finished files have the names
that they have in a folder, which differ by their checksums. All else is in a log of one job's own, whose entries are
named by their checksums too. The run is what the newest writer's log says.
"""

import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import msgspec
import xxhash

from ledger.errors import Damaged
from ledger.format.storage import RESTORE

T = TypeVar("T")

WRITERS = "writers"
CLAIM, LEAVING, ENTRY = "claim", "leaving", "entry"
HEAD = "head"
"""What format version 2 has in place of entries."""
_OBJECT = re.compile(r"([0-9]{6,})-([0-9a-f]{16})\.(?:([0-9]{10})-)?(?:[0-9a-f]{16}\.)?(claim|leaving|entry|head|part)")


class Writer(NamedTuple):
    """One job that has asked for the lease. Each has a higher generation than all that it found."""

    generation: int
    id: str

    def __str__(self) -> str:
        return f"{self.generation:06d}-{self.id}"

    def object(self, ending: str) -> str:
        return f"{WRITERS}/{self}.{ending}"

    def entry(self, number: int, data: bytes) -> "WritersObject":
        return WritersObject(self, number, self.object(f"{number:010d}-{data[:8].hex()}.{ENTRY}"), ENTRY)


class WritersObject(NamedTuple):
    """What the name of an object under `writers/` says. A log's entries sort in the order in which they apply."""

    writer: Writer
    number: int
    """An entry's place in its log. Two entries have the same if an uploader died while it was sending one."""
    name: str
    kind: str


def objects_among(names: Iterable[str]) -> list[WritersObject]:
    """`names` may have their folder or not. What is no writer's object is left out."""
    matches = filter(None, (_OBJECT.fullmatch(name.removeprefix(f"{WRITERS}/")) for name in names))
    return sorted(
        WritersObject(Writer(int(match[1]), match[2]), int(match[3] or 0), f"{WRITERS}/{match[0]}", match[4])
        for match in matches
    )


def newest_log(objects: Iterable[WritersObject]) -> list[WritersObject]:
    """The entries, or the head, of the newest writer that has any."""
    published = [found for found in objects if found.kind in (ENTRY, HEAD)]
    newest = max((found.writer for found in published), default=None)
    return [found for found in published if found.writer == newest]


def encode(value: object) -> bytes:
    body = zlib.compress(msgspec.msgpack.encode(value), 1)
    return xxhash.xxh3_64_digest(body) + body


def decode(data: bytes, kind: type[T], location: str) -> T:
    try:
        if data[:8] != xxhash.xxh3_64_digest(data[8:]):
            raise ValueError("its checksum is wrong")
        return msgspec.msgpack.decode(zlib.decompress(data[8:]), type=kind)
    except (ValueError, zlib.error, msgspec.MsgspecError) as error:
        raise damaged(location, error) from None


def damaged(location: str, cause: Exception) -> Damaged:
    return Damaged(f"{location} is damaged: {cause}. {RESTORE}")
