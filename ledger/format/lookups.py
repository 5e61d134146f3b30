"""The files of `ledger index`. Each answers "which blocks of rows may hold this sample?" with a few small reads.

A lookup holds a copy of some rows, cut into small blocks, and then as many pages of entries. An entry pairs a 32-bit
code of a sample with the number of a block that has it. The code's first bits choose the page. Two samples may share a
code, so a reader still searches the blocks that it is given.

The file has a header, a table of where each piece begins, and the pieces: the blocks, the pages, and last the blocks'
tags. A piece's checksum depends on its number, so it also shows damage to the table.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from ledger.arrays import Ints
from ledger.errors import LedgerError
from ledger.format.bucket_storage import BucketStorage
from ledger.format.directory import RunDirectory
from ledger.format.fixed_view import FixedView, Source
from ledger.format.storage import LocalStorage

FOLDER = "index"
REBUILD = "Run `ledger index` to build it again."
_NAME = re.compile(r"v1-([\w.]+)-([0-9]{1,12})-([0-9a-f]{16})\.lookup")
"""The layout's version, what is looked up, and the size and checksum of the header that the file begins with."""
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)

Words = npt.NDArray[np.uint64]
Span = tuple[int, int | None]
"""The rows of a file that is spread over several lookups: from the first up to the second, or to the end."""


class LookupGone(LedgerError):
    """`ledger index` has replaced the file since it was listed."""


@dataclass(frozen=True)
class _Header:
    """What a lookup says about itself."""

    run_id: str
    sources: list[str]
    """The files of the run whose rows it has."""
    span: Span
    schema: bytes
    blocks: int
    size: int
    """The bytes of all the pieces."""


def home_of(directory: RunDirectory) -> Source:
    """Where a run's lookups are. A writer's log does not list them, since no job writes them."""
    storage = directory.storage
    if isinstance(storage, FixedView):
        return storage.source
    return storage if isinstance(storage, BucketStorage) else LocalStorage(directory.path)


def lookup_names(directory: RunDirectory) -> dict[str, str]:
    """Each lookup's file name, with what is looked up in it."""
    return {name: match[1] for name in home_of(directory).list(FOLDER) if (match := _NAME.fullmatch(name))}


def _codes(numbers: Ints) -> Words:
    return np.asarray(numbers.view(np.uint64) * _ODD >> _HALF)


def _page_bits(blocks: int) -> int:
    """The bits of a code that choose its page. In an entry, the block's number takes their place."""
    return (blocks - 1).bit_length()


class LookupWriter:
    """Collects blocks in memory, at about twelve bytes an entry, and writes them as one lookup."""

    def __init__(self, directory: RunDirectory, subject: str, schema: pa.Schema) -> None:
        self._directory, self._subject, self._schema = directory, subject, schema
        self._pieces: list[bytes] = []
        self._tags: list[int] = []
        self._words = bytearray()
        self._codec = pa.Codec("zstd", 1)

    @property
    def entries(self) -> int:
        return len(self._words) // 8

    def add(self, rows: pa.RecordBatch, numbers: Ints, tag: int) -> None:
        """`numbers` are what the block is to be found by: indices, or hashes of keys."""
        self._words += (_codes(numbers) << _HALF | np.uint64(len(self._tags))).data
        data = rows.serialize()
        self._append(len(data).to_bytes(8, "little") + self._codec.compress(data, asbytes=True))
        self._tags.append(tag)

    def _append(self, piece: bytes) -> None:
        self._pieces.append(xxhash.xxh3_64_digest(piece, len(self._pieces)) + piece)

    def write(self, sources: list[str], span: Span = (0, None)) -> str:
        """Returns the file's name. There must be at least one block."""
        self._append_pages()
        self._append(np.array(self._tags, "<i8").tobytes())
        edges, schema = np.cumsum([0, *map(len, self._pieces)], dtype="<i8"), self._schema.serialize().to_pybytes()
        header = msgspec.msgpack.encode(
            _Header(self._directory.run_id, sources, span, schema, len(self._tags), int(edges[-1]))
        )
        name = f"v1-{self._subject}-{len(header)}-{xxhash.xxh3_64_hexdigest(header)}.lookup"
        home_of(self._directory).put(f"{FOLDER}/{name}", b"".join([header, edges.tobytes(), *self._pieces]))
        return name

    def _append_pages(self) -> None:
        words, bits = np.frombuffer(self._words, np.uint64), _page_bits(len(self._tags))
        self._words = bytearray()
        words.sort()
        starts = np.array([page << 64 - bits for page in range(1, 1 << bits)], np.uint64)
        for page in np.split(words, np.searchsorted(words, starts)):
            self._append((page >> _HALF << np.uint64(bits) | page).astype("<u4").tobytes())


class Lookup:
    """One such file. Each piece is checked as it is read."""

    def __init__(self, directory: RunDirectory, name: str) -> None:
        self.name, self._home = name, home_of(directory)
        match = _NAME.fullmatch(name)
        assert match is not None
        self._table_start = int(match[2])
        data = self._read(0, self._table_start)
        if xxhash.xxh3_64_hexdigest(data) != match[3]:
            raise self._unusable("is damaged")
        header = msgspec.msgpack.decode(data, type=_Header)
        if header.run_id != directory.run_id:
            raise self._unusable("belongs to another run")
        self.sources, self.span, self.blocks = header.sources, header.span, header.blocks
        self._header, self._bits = header, _page_bits(header.blocks)
        self._piece_count = header.blocks + (1 << self._bits) + 1
        self._pieces_start = self._table_start + 8 * (self._piece_count + 1)
        self.size = self._pieces_start + header.size

    @cached_property
    def schema(self) -> pa.Schema:
        return pa.ipc.read_schema(pa.py_buffer(self._header.schema))

    @cached_property
    def tags(self) -> Ints:
        """A number for each block, which says where its rows are from."""
        return np.frombuffer(next(self._pieces(self._piece_count - 1, self._piece_count)), "<i8")

    def _unusable(self, why: str) -> LedgerError:
        return LedgerError(f"{self._home.locate(f'{FOLDER}/{self.name}')} {why}. {REBUILD}")

    def _read(self, start: int, size: int) -> bytes:
        if (data := self._home.read_part(f"{FOLDER}/{self.name}", start, size)) is None:
            raise LookupGone(self.name)
        return data

    def _pieces(self, first: int, stop: int) -> Iterator[memoryview]:
        table = self._read(self._table_start + 8 * first, 8 * (stop - first + 1))
        edges = [int.from_bytes(table[at : at + 8], "little") for at in range(0, 8 * (stop - first + 1), 8)]
        if not edges[0] < edges[-1] <= self._header.size:
            raise self._unusable("is damaged")
        data = memoryview(self._read(self._pieces_start + edges[0], edges[-1] - edges[0]))
        for at in range(stop - first):
            piece = data[edges[at] - edges[0] : edges[at + 1] - edges[0]]
            if piece[:8] != xxhash.xxh3_64_digest(piece[8:], first + at):
                raise self._unusable("is damaged")
            yield piece[8:]

    def blocks_with(self, numbers: Ints) -> list[int]:
        """The numbers of the blocks that may hold those samples, in order. None that holds one is missing."""
        found, bits, last_block = set(), self._bits, (1 << self._bits) - 1
        for code in _codes(numbers).tolist():
            at, lowest = self.blocks + (code >> 32 - bits), code << bits & 0xFFFFFFFF
            entries = np.frombuffer(next(self._pieces(at, at + 1)), "<u4")
            found.update(entries[entries | last_block == lowest | last_block].tolist())
        return sorted({entry & last_block for entry in found})

    def block(self, number: int) -> pa.RecordBatch:
        piece = next(self._pieces(number, number + 1))
        data = pa.Codec("zstd").decompress(piece[8:], int.from_bytes(piece[:8], "little"))
        return pa.ipc.read_record_batch(data, self.schema)

    def check(self) -> None:
        """Read all of it."""
        count, at_once = self._piece_count, 1024
        for first in range(0, count, at_once):
            list(self._pieces(first, min(first + at_once, count)))
