"""Amazon S3 and the stores that speak its protocol, through botocore."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import BinaryIO

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from ledger.buckets.store import NO_ANSWER, Listed, Store
from ledger.buckets.urls import Url

SINGLE_PUT_BYTES = 4 << 30
"""Up to this size an object goes in one request, which leaves nothing behind if it fails. S3 allows 5 GiB."""
PART_BYTES = 128 << 20
_MOST_PARTS = 10_000


class S3Store(Store):
    def __init__(self, url: Url, silence_seconds: float) -> None:
        session, self._bucket = botocore.session.Session(), url.host
        if url.user:
            session.set_credentials(*url.credentials)
        config = Config(
            connect_timeout=silence_seconds,
            read_timeout=silence_seconds,
            retries={"total_max_attempts": 1},
            max_pool_connections=32,
            signature_version=UNSIGNED if session.get_credentials() is None else None,
            # Many stores other than Amazon's refuse the optional checksums, and the ledger's files have their own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        region = url.options.get("region") or os.environ.get("AWS_REGION") or None
        self._client = session.create_client("s3", region, endpoint_url=url.endpoint, config=config)

    def list(self, prefix: str, recursive: bool) -> Iterator[tuple[str, Listed]]:
        depth = {} if recursive else {"Delimiter": "/"}
        for page in self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix, **depth):
            for found in page.get("Contents", ()):
                yield found["Key"], Listed(found["Size"], found["LastModified"].timestamp())

    def get(self, key: str, into: BinaryIO, start: int, size: int | None) -> None:
        part = {} if size is None else {"Range": f"bytes={start}-{start + size - 1}"}
        with closing(self._client.get_object(Bucket=self._bucket, Key=key, **part)["Body"]) as body:
            shutil.copyfileobj(body, into, 1 << 20)

    def put(self, key: str, file: BinaryIO, size: int) -> None:
        if size <= SINGLE_PUT_BYTES:
            self._client.put_object(Bucket=self._bucket, Key=key, Body=file)
            return
        self.abort_uploads(key)  # those of earlier tries, which an outage has kept from being aborted
        upload = {"Bucket": self._bucket, "Key": key}
        upload["UploadId"] = self._client.create_multipart_upload(**upload)["UploadId"]
        try:
            part_bytes, parts = max(PART_BYTES, -(-size // _MOST_PARTS)), []
            for number, _ in enumerate(range(0, size, part_bytes), 1):
                answer = self._client.upload_part(**upload, PartNumber=number, Body=file.read(part_bytes))
                parts.append({"PartNumber": number, "ETag": answer["ETag"]})
            self._client.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
        except BaseException:
            with suppress(exceptions.ClientError, exceptions.BotoCoreError):
                self._client.abort_multipart_upload(**upload)
            raise

    def abort_uploads(self, prefix: str) -> None:
        # S3 keeps and bills the parts for good. But a job may lack the permission for this, and must go on then.
        with suppress(exceptions.ClientError):
            for found in self._client.list_multipart_uploads(Bucket=self._bucket, Prefix=prefix).get("Uploads", ()):
                self._client.abort_multipart_upload(Bucket=self._bucket, Key=found["Key"], UploadId=found["UploadId"])

    def delete(self, key: str) -> None:
        self._client.delete_object(Bucket=self._bucket, Key=key)

    @staticmethod
    def status_of(error: Exception) -> int | None:
        if isinstance(error, exceptions.ClientError):
            is_late = error.response.get("Error", {}).get("Code") == "RequestTimeout"  # S3 gives that as a 400
            return NO_ANSWER if is_late else int(error.response["ResponseMetadata"]["HTTPStatusCode"])
        if isinstance(error, exceptions.SSLError):
            return None
        broken = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
        return NO_ANSWER if isinstance(error, (*broken, exceptions.CredentialRetrievalError)) else None
