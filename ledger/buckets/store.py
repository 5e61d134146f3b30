"""What `Client` needs from a kind of store. `s3.py`, `gcs.py` and `azure.py` each do it with the maker's library."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from ledger.buckets.urls import Url

NO_ANSWER = 503
"""The status that stands for a connection that failed or fell silent."""


class Listed(NamedTuple):
    """An object's size, and when it was written by the store's clock."""

    size: int
    modified: float


class Store(ABC):
    """The objects of one bucket, by their whole keys. Each request is tried once, and raises the library's errors."""

    @abstractmethod
    def __init__(self, url: Url, silence_seconds: float) -> None:
        """A request fails once the store has been silent for `silence_seconds`."""

    @abstractmethod
    def list(self, prefix: str, recursive: bool) -> Iterator[tuple[str, Listed]]: ...

    @abstractmethod
    def get(self, key: str, into: BinaryIO, start: int, size: int | None) -> None: ...

    @abstractmethod
    def put(self, key: str, file: BinaryIO, size: int) -> None:
        """The object must appear whole or not at all, even if this process is killed."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    def abort_uploads(self, prefix: str) -> None:  # noqa: B027 (most stores do it by themselves, after a week)
        """Discard the parts of the unfinished uploads whose keys begin so."""

    @staticmethod
    @abstractmethod
    def status_of(error: Exception) -> int | None:
        """The HTTP status behind one of the library's errors, or `NO_ANSWER`. None if no request was the cause."""
