"""Google Cloud Storage, through google-cloud-storage."""

from collections.abc import Iterator
from typing import BinaryIO

import requests
from google.api_core.exceptions import GoogleAPICallError
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import TransportError
from google.cloud.storage import Client

from ledger.buckets.store import NO_ANSWER, Listed, Store
from ledger.buckets.urls import Url


class GcsStore(Store):
    def __init__(self, url: Url, silence_seconds: float) -> None:
        credentials = AnonymousCredentials() if url.user == "anonymous" else None
        client = Client(None, credentials, client_options={"api_endpoint": url.endpoint})
        self._bucket, self._once = client.bucket(url.host), {"timeout": silence_seconds, "retry": None}

    def list(self, prefix: str, recursive: bool) -> Iterator[tuple[str, Listed]]:
        for blob in self._bucket.list_blobs(prefix=prefix, delimiter=None if recursive else "/", **self._once):
            yield blob.name, Listed(blob.size, blob.updated.timestamp())

    def get(self, key: str, into: BinaryIO, start: int, size: int | None) -> None:
        part = {} if size is None else {"start": start, "end": start + size - 1}
        self._bucket.blob(key).download_to_file(into, **part, **self._once)

    def put(self, key: str, file: BinaryIO, size: int) -> None:
        self._bucket.blob(key).upload_from_file(file, size=size, **self._once)

    def delete(self, key: str) -> None:
        self._bucket.delete_blob(key, **self._once)

    @staticmethod
    def status_of(error: Exception) -> int | None:
        if isinstance(error, GoogleAPICallError):
            return None if error.code is None else int(error.code)
        if isinstance(error, requests.exceptions.SSLError):
            return None
        return NO_ANSWER if isinstance(error, requests.RequestException | TransportError) else None
