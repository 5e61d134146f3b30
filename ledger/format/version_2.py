"""Reading a run that was written to a bucket in format version 2. Its writer kept a head, and parts that it names."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import msgspec

from ledger.format import writers
from ledger.format.segments import Chunk

T = TypeVar("T")


class _Catalog(msgspec.Struct):
    objects: list[str]
    small: dict[str, bytes]


class _Head(msgspec.Struct):
    catalog: str
    journals: str | None
    chunks: list[Chunk]
    small: dict[str, bytes]


class Contents(NamedTuple):
    """A run in a bucket: its files that are objects, its small files, and the bytes of its journals."""

    objects: list[str]
    small: dict[str, bytes]
    chunks: list[Chunk]


def named_by_head(name: str, read: Callable[[str], bytes | None], locate: Callable[[str], str]) -> Contents:
    """It raises `FileNotFoundError` if an object is gone."""

    def fetch(name: str, kind: type[T]) -> T:
        if not writers.objects_among([name]) or (data := read(name)) is None:
            raise FileNotFoundError
        return writers.decode(data, kind, locate(name))

    head = fetch(name, _Head)
    catalog, earlier = fetch(head.catalog, _Catalog), fetch(head.journals, list[Chunk]) if head.journals else []
    return Contents(catalog.objects, catalog.small | head.small, earlier + head.chunks)
