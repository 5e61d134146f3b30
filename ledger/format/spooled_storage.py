"""A job's own view of a run in a bucket. It writes to a local folder, the spool, which another process uploads."""

from contextlib import suppress
from pathlib import Path

import msgspec

from ledger.buckets.spools import make_private
from ledger.errors import disk
from ledger.format.atomic import atomic_file
from ledger.format.bucket_storage import BucketStorage
from ledger.format.storage import MANIFEST, LocalStorage

UPLOADED = "uploaded.json"
"""The files that the run in the bucket has as objects of their own. Those need not be in the spool any longer."""
CAUGHT_UP = "caught-up"
"""A reading of this node's monotonic clock. The bucket has all that was in the spool by then."""


def read_uploaded(spool: Path) -> set[str]:
    return msgspec.json.decode(LocalStorage(spool).read(UPLOADED) or b"[]", type=set[str])


class SpooledStorage(LocalStorage):
    """Only reading an older file needs the bucket, which training and sealing never do.

    It keeps no manifest. The list of uploaded files does that work, and a file that is lost before its upload has
    never been part of the run.
    """

    def __init__(self, spool: Path, bucket: BucketStorage) -> None:
        super().__init__(spool)
        self.bucket, self._spool = bucket, spool

    def make_folder(self, folder: Path) -> None:
        make_private(self._spool.parent)
        super().make_folder(folder)

    def exists(self, name: str) -> bool:
        return super().exists(name) or name in read_uploaded(self._spool)

    def read(self, name: str) -> bytes | None:
        data = None if name == MANIFEST else super().read(name)
        if data is None and name.endswith(".arrow") and name in read_uploaded(self._spool):
            return self.bucket.read(name)
        return data

    def list(self, folder: str) -> list[str]:
        names = super().list(folder)  # first, since a file leaves the spool only once it is noted as uploaded
        places = (name.rpartition("/") for name in read_uploaded(self._spool))
        return sorted({*names, *(name for inside, _, name in places if inside == folder)})

    def append(self, name: str, data: bytes) -> None:
        assert name == MANIFEST

    def note_caught_up(self, moment: float) -> None:
        with disk("write", path := self._spool / CAUGHT_UP):
            self.make_folder(self._spool)
            with atomic_file(path, draft_name=f".{CAUGHT_UP}", sync=False) as file:
                file.write(repr(moment).encode())

    def caught_up_at(self) -> float:
        with suppress(OSError, ValueError):
            return float((self._spool / CAUGHT_UP).read_bytes())
        return 0.0
