"""A job's own view of a run in a bucket. It writes to a local folder, the spool, which another process uploads."""

from pathlib import Path

import msgspec

from ledger.format.bucket_storage import BucketStorage
from ledger.format.storage import LocalStorage

UPLOADED = "uploaded.json"
"""The files that the bucket has as objects of their own. Those need not be in the spool any longer."""


def read_uploaded(spool: Path) -> set[str]:
    return msgspec.json.decode(LocalStorage(spool).read(UPLOADED) or b"[]", type=set[str])


class SpooledStorage(LocalStorage):
    """Only reading an older file needs the bucket, which training and sealing never do."""

    def __init__(self, spool: Path, bucket: BucketStorage) -> None:
        super().__init__(spool)
        self.bucket, self._spool = bucket, spool

    def exists(self, name: str) -> bool:
        return super().exists(name) or name in read_uploaded(self._spool)

    def read(self, name: str) -> bytes | None:
        data = super().read(name)
        if data is None and name.endswith(".arrow") and name in read_uploaded(self._spool):
            return self.bucket.read(name)
        return data

    def list(self, folder: str) -> list[str]:
        names = super().list(folder)  # first, since a file leaves the spool only once it is noted as uploaded
        places = (name.rpartition("/") for name in read_uploaded(self._spool))
        return sorted({*names, *(name for inside, _, name in places if inside == folder)})
