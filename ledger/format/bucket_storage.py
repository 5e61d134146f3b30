"""A `Storage` in a bucket."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ledger.buckets.remote import Bucket
from ledger.buckets.urls import Url
from ledger.errors import LedgerError


@contextmanager
def bucket_errors(action: str, place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LedgerError(
            f"Cannot {action} {place}: {str(error).rstrip('.')}. Check the bucket's name, the credentials and, "
            "for a store of your own, AWS_ENDPOINT_URL."
        ) from error


class BucketStorage:
    """The objects as they are. It has no `append`, and a run in it is read through a `FixedView`."""

    def __init__(self, url: Url) -> None:
        self.url, self._bucket = url, Bucket(url)

    def _call(self, action: str, method: str, name: str, *arguments: Any) -> Any:
        with bucket_errors(action, self.url / name):
            return self._bucket.call(method, name, *arguments)

    def locate(self, name: str) -> str:
        return str(self.url / name)

    def entries(self, folder: str, recursive: bool = False) -> dict[str, tuple[int, float]]:
        """The size and the time of each object, by its name in the run."""
        return dict(self._call("list", "list", folder, recursive))

    def require_bucket(self) -> None:
        with bucket_errors("reach", self.url):
            if not self._bucket.call("has_bucket"):
                raise OSError("there is no such bucket")

    def list(self, folder: str) -> list[str]:
        return sorted(name.rpartition("/")[2] for name in self.entries(folder))

    def read(self, name: str) -> bytes | None:
        data: bytes | None = self._call("read", "get", name)
        return data

    def read_part(self, name: str, start: int, size: int) -> bytes | None:
        data: bytes | None = self._call("read", "get", name, start, size)
        return data

    def put(self, name: str, data: bytes | memoryview) -> None:
        self._call("write", "put", name, bytes(data))

    def delete(self, name: str) -> None:
        self._call("remove", "delete", name)

    def close(self) -> None:
        self._bucket.close()
