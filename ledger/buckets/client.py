"""The objects under one URL, in whichever store that is."""

import importlib
import io
import os
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from ledger.buckets.store import Listed, Store
from ledger.buckets.urls import Url
from ledger.errors import LedgerError

T = TypeVar("T")

PATIENCE_SECONDS = 30.0
SILENCE_SECONDS = 10.0
# Each module is imported only when it is needed. The last two need the extra of their name.
_STORES = {"s3": ("s3", "S3Store"), "gs": ("gcs", "GcsStore"), "abfs": ("azure", "AzureStore")}
_PASSING = {408, 429, 500, 502, 503, 504}
_NOT_FOUND, _PAST_THE_END = 404, 416


class Unavailable(OSError):
    """The store is down, busy or out of reach, which may well pass."""


class _NotThere(OSError):
    """The bucket, the object or the bytes that were asked for do not exist."""

    status: int


class Client:
    """Lists, gets, puts and deletes objects by their names under a URL. Any failure is an `OSError` without secrets.

    While the store is unavailable, a call tries again for `patience_seconds`. Several threads may share a client.
    """

    def __init__(self, url: Url, patience_seconds: float | None = None, silence_seconds: float | None = None) -> None:
        self._url = url
        self._patience_seconds = PATIENCE_SECONDS if patience_seconds is None else patience_seconds
        self._silence_seconds = silence_seconds or SILENCE_SECONDS
        self._stores: dict[int, Store] = {}
        """By process, since a forked worker must not use its parent's connections."""
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._url, self._patience_seconds, self._silence_seconds)

    def _call(self, request: Callable[[Store], T]) -> T:
        kind, began = _kind_of_store(self._url), time.monotonic()
        while True:
            try:
                with self._lock:
                    if (store := self._stores.get(os.getpid())) is None:
                        store = self._stores[os.getpid()] = kind(self._url, self._silence_seconds)
                return request(store)
            except Exception as error:
                status, cause = kind.status_of(error), self._url.scrubbed(" ".join(str(error).split()) or repr(error))
            # These are raised outside the handler, so that no traceback shows the library's own words.
            if status is not None and status in (_NOT_FOUND, _PAST_THE_END):
                missing = _NotThere(cause)
                missing.status = status
                raise missing
            if status not in _PASSING:
                self._stores.clear()  # the next call looks for credentials again
                raise OSError(cause)
            if (waited := time.monotonic() - began) >= self._patience_seconds:
                raise Unavailable(cause)
            time.sleep(random.SystemRandom().uniform(0.5, 1) * min(0.1 + waited / 2, 3.0))

    def _key(self, name: str) -> str:
        return f"{self._url.prefix}/{name}".lstrip("/")

    def list(self, folder: str, recursive: bool = False) -> dict[str, Listed]:
        """The objects in a folder, by their names under the URL."""
        prefix, start = self._key(f"{folder}/".lstrip("/")), len(self._key(""))
        try:
            found = self._call(lambda store: [*store.list(prefix, recursive)])
        except _NotThere:
            raise OSError("there is no such bucket") from None
        return {key[start:]: listed for key, listed in found if not key.endswith("/")}

    def get(self, name: str, start: int = 0, size: int | None = None) -> bytes | None:
        """The object's bytes, or up to `size` of them from `start` on. None if it is missing."""
        if size == 0:
            return b""
        try:
            self._get(name, buffer := io.BytesIO(), start, size)
        except _NotThere as error:
            return b"" if error.status == _PAST_THE_END else None
        return buffer.getvalue()

    def download(self, name: str, path: Path) -> None:
        with open(path, "wb") as file:
            self._get(name, file, 0, None)

    def _get(self, name: str, into: BinaryIO, start: int, size: int | None) -> None:
        def request(store: Store) -> None:
            into.truncate(into.seek(0))
            store.get(self._key(name), into, start, size)

        self._call(request)

    def put(self, name: str, data: bytes) -> None:
        """The object appears whole or not at all. It can appear after the call has failed."""
        self._put(name, io.BytesIO(data))

    def upload(self, path: Path, name: str) -> None:
        with open(path, "rb") as file:
            self._put(name, file)

    def _put(self, name: str, file: BinaryIO) -> None:
        def request(store: Store) -> None:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            store.put(self._key(name), file, size)

        self._call(request)

    def abort_uploads(self, start_of_names: str) -> None:
        """Discard what killed processes have sent of the large objects whose names begin so."""
        self._call(lambda store: store.abort_uploads(self._key(start_of_names)))

    def delete(self, name: str) -> None:
        with suppress(_NotThere):
            self._call(lambda store: store.delete(self._key(name)))


def _kind_of_store(url: Url) -> type[Store]:
    module, name = _STORES[url.scheme.replace("abfss", "abfs")]
    try:
        kind: type[Store] = getattr(importlib.import_module(f"ledger.buckets.{module}"), name)
    except ImportError as error:
        raise LedgerError(
            f"A run at {url} needs a library that is missing: {error}. In your clone of index-ledger, run "
            f"pip install '.[{module}]'."
        ) from None
    return kind
