"""Azure Blob Storage, through azure-storage-blob.

pyarrow's client is not safe here: it begins a put by replacing the blob with an empty one.
"""

import logging
import os
from collections.abc import Iterator
from typing import BinaryIO

from azure.core import exceptions
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobProperties, ContainerClient

from ledger.buckets.store import NO_ANSWER, Listed, Store
from ledger.buckets.urls import Url

_BLOCK_BYTES = 64 << 20
"""A blob has at most 50,000 blocks, so this allows for 3 TiB."""
# The library logs each request at the level INFO, which is on in many training scripts.
_requests_log = logging.getLogger("ledger.azure")
_requests_log.setLevel(logging.WARNING)


class AzureStore(Store):
    def __init__(self, url: Url, silence_seconds: float) -> None:
        container, _, host = url.host.partition("@")
        credential: object = url.signature or os.environ.get("AZURE_STORAGE_SAS_TOKEN")
        if not credential and (key := os.environ.get("AZURE_STORAGE_KEY")):
            credential = {"account_name": host.partition(".")[0], "account_key": key}
        self._container = ContainerClient(
            url.endpoint
            or os.environ.get("AZURE_STORAGE_SERVICE_ENDPOINT")
            or f"https://{host.replace('.dfs.', '.blob.', 1)}",
            container,
            credential or DefaultAzureCredential(),
            connection_timeout=silence_seconds,
            read_timeout=silence_seconds,
            retry_total=0,
            max_block_size=_BLOCK_BYTES,
            logger=_requests_log,
        )

    def list(self, prefix: str, recursive: bool) -> Iterator[tuple[str, Listed]]:
        for blob in (self._container.list_blobs if recursive else self._container.walk_blobs)(prefix):
            if isinstance(blob, BlobProperties):
                yield blob.name, Listed(blob.size, blob.last_modified.timestamp())

    def get(self, key: str, into: BinaryIO, start: int, size: int | None) -> None:
        self._container.download_blob(key, None if size is None else start, size).readinto(into)

    def put(self, key: str, file: BinaryIO, size: int) -> None:
        self._container.upload_blob(key, file, length=size, overwrite=True)

    def delete(self, key: str) -> None:
        self._container.delete_blob(key)

    @staticmethod
    def status_of(error: Exception) -> int | None:
        broken = exceptions.ServiceRequestError, exceptions.ServiceResponseError, exceptions.IncompleteReadError
        if isinstance(error, broken):
            return NO_ANSWER
        return error.status_code if isinstance(error, exceptions.HttpResponseError) else None
