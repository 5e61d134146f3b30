"""A `Storage` in a bucket."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from ledger.buckets.client import Client, Unavailable
from ledger.buckets.store import Listed
from ledger.buckets.urls import Url
from ledger.errors import LedgerError

T = TypeVar("T")

_REQUESTS_AT_ONCE = 10


@contextmanager
def bucket_errors(action: str, place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LedgerError(
            f"Cannot {action} {place}: {str(error).rstrip('.')}. Check the bucket's name, the credentials and, "
            "for a store of your own, its address."
        ) from error


def may_pass(error: Exception) -> bool:
    """Whether the same request is worth making again later."""
    return isinstance(error.__cause__, Unavailable)


def for_each(request: Callable[[str], T], names: Iterable[str]) -> list[T]:
    """Make a request for each name, several at a time. The first that fails ends it."""
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "ledger-request") as pool:
        try:
            answers = pool.map(request, wanted := list(names))
        except RuntimeError:  # Python starts no pool's threads once the main thread has ended
            answers = map(request, wanted)
        return list(answers)


class BucketStorage:
    """The objects as they are. It has no `append`, and a run in it is read through a `FixedView`."""

    def __init__(self, url: Url, patience_seconds: float | None = None) -> None:
        self.url, self._client = url, Client(url, patience_seconds)

    def locate(self, name: str) -> str:
        return str(self.url / name)

    def listing(self, folder: str, recursive: bool = False) -> dict[str, Listed]:
        """The size and the time of each object, by its name in the run."""
        with bucket_errors("list", self.url / folder):
            return self._client.list(folder, recursive)

    def list(self, folder: str) -> list[str]:
        return sorted(name.rpartition("/")[2] for name in self.listing(folder))

    def read(self, name: str) -> bytes | None:
        with bucket_errors("read", self.url / name):
            return self._client.get(name)

    def read_part(self, name: str, start: int, size: int) -> bytes | None:
        with bucket_errors("read", self.url / name):
            return self._client.get(name, start, size)

    def put(self, name: str, data: bytes | memoryview) -> None:
        with bucket_errors("write", self.url / name):
            self._client.put(name, bytes(data))

    def delete(self, name: str) -> None:
        with bucket_errors("remove", self.url / name):
            self._client.delete(name)
