"""One job at a time records to a URL.

`pyarrow.fs` has no conditional write. So a job puts a claim, lists the claims, and wins only if its own is alone. It
then renews the lease with each head that it writes. All times are the store's, so the nodes' clocks play no part.
"""

import random
import time
import uuid
from contextlib import suppress

from ledger.errors import LedgerError
from ledger.format import catalog
from ledger.format.bucket_storage import BucketStorage
from ledger.format.catalog import WRITERS, Writer
from ledger.format.fixed_view import read_head
from ledger.recording.options import OPTIONS

# A job that has just been killed can write one more head.
_HEADS_OF_THE_LIVING = 3


def take(bucket: BucketStorage) -> Writer:
    """Take the lease. This waits for a dead job's to run out, and refuses within seconds if the holder is alive."""
    own, heads, end = uuid.uuid4().hex[:16], set[tuple[Writer, float]](), time.monotonic() + 3 * OPTIONS.lease_seconds
    while time.monotonic() < end:
        writer = Writer(max((one.generation + 1 for one, _ in _objects(bucket)), default=0), own)
        bucket.put(writer.object("claim"), b"")
        try:
            if _is_free(bucket, writer, heads):
                return writer
        except BaseException:
            withdraw(bucket, writer)
            raise
        withdraw(bucket, writer)
        if len(heads) >= _HEADS_OF_THE_LIVING:
            break
        time.sleep(OPTIONS.upload_seconds * random.uniform(0.2, 0.6))
    raise LedgerError(
        f"{bucket.url} is in use by another job. Wait for that job to end, or use another URL. If these processes are "
        "ranks of one job, call init_process_group before the first batch."
    )


def _objects(bucket: BucketStorage) -> dict[tuple[Writer, str], float]:
    found = ((catalog.parse_object(name), modified) for name, (_, modified) in bucket.entries(WRITERS).items())
    return {parsed: modified for parsed, modified in found if parsed}


def _is_free(bucket: BucketStorage, writer: Writer, heads: set[tuple[Writer, float]]) -> bool:
    objects = _objects(bucket)
    if (now := objects.pop((writer, "claim"), None)) is None:
        return False
    holder = max((one for one, ending in objects if ending == "head"), default=None)
    if holder is not None and now - objects[holder, "head"] <= OPTIONS.lease_seconds:
        head = read_head(bucket, holder)
        if head is None or not head.is_released:
            heads.add((holder, objects[holder, "head"]))
            return False
    return not any(
        one.generation >= writer.generation
        or (ending == "claim" and one != holder and now - at <= OPTIONS.lease_seconds)
        for (one, ending), at in objects.items()
    )


def withdraw(bucket: BucketStorage, writer: Writer) -> None:
    with suppress(LedgerError):  # it runs out by itself
        bucket.delete(writer.object("claim"))


def is_taken_over(bucket: BucketStorage, writer: Writer) -> bool:
    return (catalog.newest_head(bucket.list(WRITERS)) or writer) > writer


def remove_leftovers(bucket: BucketStorage, writer: Writer, needed: set[str]) -> None:
    """Remove what earlier writers have left, and this one's own objects that its head no longer names."""
    for one, ending in _objects(bucket):
        if one <= writer and one.object(ending) not in needed:
            bucket.delete(one.object(ending))
