"""The objects under one URL, through `pyarrow.fs`.

A process that has such a client must not fork: its workers can hang for good. `remote.py` keeps it out of those.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, quote, unquote

import pyarrow as pa
import pyarrow.fs

from ledger.buckets.urls import LOCATING_OPTIONS, Url

_CONNECT_SECONDS = 3.0
_SILENCE_SECONDS = 10.0
_TRIES = 2
_abandoned: list[pa.NativeFile] = []
"""The streams of puts that failed. pyarrow cannot abort one: closing it, or only freeing it, stores the parts that were
sent as the whole object, even over a later put that succeeded. So they are never freed."""


class Client:
    """Lists, gets, puts and deletes objects by their names under a URL. Any failure is an `OSError` without secrets."""

    def __init__(self, url: Url) -> None:
        self._url = url
        with self._errors():
            self._store, self._root = _s3(url) if url.scheme == "s3" else _other(url)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, ImportError, pa.ArrowException) as error:
            raise OSError(self._url.scrubbed(str(error))) from None

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}".rstrip("/")

    def list(self, folder: str, recursive: bool = False) -> dict[str, tuple[int, float]]:
        """By name, the size of each object in the folder, and when it was written by the store's clock."""
        with self._errors():
            found = self._store.get_file_info(pa.fs.FileSelector(self._path(folder), True, recursive))
        start = len(self._root) + 1
        return {one.path[start:]: (one.size, one.mtime_ns / 1e9) for one in found if one.is_file}

    def has_bucket(self) -> bool:
        with self._errors():
            return bool(self._store.get_file_info(self._root.partition("/")[0]).type != pa.fs.FileType.NotFound)

    def get(self, name: str, start: int = 0, size: int | None = None) -> bytes | None:
        """The object's bytes, or None if it is missing. That takes two requests: pyarrow first asks for the size."""
        with self._errors():
            try:
                with self._store.open_input_file(self._path(name)) as file:
                    file.seek(min(start, file.size()))
                    return bytes(file.read(size))
            except FileNotFoundError:
                return None

    def put(self, name: str, data: bytes) -> None:
        """The object appears whole or not at all."""
        with self._errors():
            stream = self._store.open_output_stream(self._path(name), compression=None)
            try:
                stream.write(data)
                stream.close()
            finally:
                if not stream.closed:
                    _abandoned.append(stream)

    def delete(self, name: str) -> None:
        with self._errors():
            try:
                self._store.delete_file(self._path(name))
            except FileNotFoundError:
                return


def _s3(url: Url) -> tuple[Any, str]:
    """The store and the URL's path in it. pyarrow's `from_uri` sets no deadlines, and takes three requests a put."""
    options: dict[str, Any] = dict(parse_qsl(url.query))
    if unknown := options.keys() - LOCATING_OPTIONS:
        raise ValueError(f"it has {len(unknown)} option(s) other than region, scheme and endpoint_override")
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        options.setdefault("endpoint_override", endpoint)
    if "region" not in options:
        named = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
        options["region"] = (named or "us-east-1") if "endpoint_override" in options else _region(url.host, named)
    if url.user:
        options |= {"access_key": unquote(url.user), "secret_key": unquote(url.password)}
    if int(pa.__version__.partition(".")[0]) >= 21:  # older ones lack the option, and take three requests a put
        options["allow_delayed_open"] = True
    store = pa.fs.S3FileSystem(
        **options,
        background_writes=False,
        connect_timeout=_CONNECT_SECONDS,
        request_timeout=_SILENCE_SECONDS,
        retry_strategy=pa.fs.AwsStandardS3RetryStrategy(_TRIES),
    )
    return store, f"{url.host}/{url.prefix}".rstrip("/")


def _region(bucket: str, named: str | None) -> str:
    """Ask AWS where the bucket is, since it need not be in the region that the job's environment has `named`."""
    try:
        return str(pa.fs.resolve_s3_region(bucket))
    except OSError:
        if named is None:
            raise
        return named


def _other(url: Url) -> tuple[Any, str]:
    # Our prefixes are taken letter for letter, while pyarrow refuses a space, decodes %41 and cuts at a #.
    store, root = pa.fs.FileSystem.from_uri(replace(url, prefix=quote(url.prefix)).with_secrets)
    return store, root.strip("/")
