"""One job at a time records to a URL.

Not every store has a conditional write. So a job puts a claim, lists the claims, and wins only if its own is alone. It
then renews that claim until the bucket has all of its record, and removes it. The claims' times are the store's, so
the nodes' clocks need not agree.
"""

import itertools
import math
import random
import threading
import time
from collections import defaultdict
from contextlib import suppress

from ledger.buckets.client import Unavailable
from ledger.errors import LedgerError
from ledger.format import writers
from ledger.format.bucket_storage import BucketStorage
from ledger.format.writers import CLAIM, HEAD, LEAVING, WRITERS, Writer, WritersObject
from ledger.recording.options import OPTIONS

RENEWALS = 10
"""How often a lease is renewed within its length."""
# A job that has just been killed can renew its claim once more before it says that it is leaving.
_RENEWALS_OF_THE_LIVING = 3


class _Survey:
    """What is under `writers/` just after a writer has put its claim."""

    def __init__(self, bucket: BucketStorage, writer: Writer) -> None:
        listing = bucket.listing(WRITERS)
        self.others = [found for found in writers.objects_among(listing) if found.writer.id[:-4] != writer.id[:-4]]
        own = listing.get(writer.object(CLAIM))
        self.has_claim, now = own is not None, own.modified if own else -math.inf
        # A job of release 0.2.0 renews its head instead.
        claims = {found: listing[found.name].modified for found in self.others if found.kind in (CLAIM, HEAD)}
        self.fresh = {found.writer: at for found, at in claims.items() if now - at <= OPTIONS.lease_seconds}
        self.has_stale_claim = any(found.kind == CLAIM and found.writer not in self.fresh for found in claims)
        self.leaving = {found.writer for found in self.others if found.kind == LEAVING}


class Lease:
    """A writer's hold on a URL. One thread renews it while another uploads."""

    def __init__(self, bucket: BucketStorage, writer: Writer) -> None:
        self._bucket, self.writer = bucket, writer
        self.is_taken_over = False
        self._lock = threading.Lock()
        self._held_at = self._surveyed_at = -math.inf
        self._has_said_leaving = self._is_released = False

    @classmethod
    def take(cls, bucket: BucketStorage, own_id: str) -> "Lease":
        """This waits for a dead job's lease to run out, and for an ended job's uploader to send what it has left. If
        the holder is still training, it refuses within seconds.

        The last four digits of `own_id` count the tries. So no rival takes those for a holder's renewals, and GCS does
        not refuse them as too many changes of one object.
        """
        began, renewals = time.monotonic(), defaultdict[Writer, set[float]](set)
        tries = itertools.count()
        while True:
            generations = [found.writer.generation for found in writers.objects_among(bucket.list(WRITERS))]
            writer = Writer(max(generations, default=-1) + 1, f"{own_id[:-4]}{next(tries) % 0x10000:04x}")
            lease, tried_at = cls(bucket, writer), time.monotonic()
            try:
                bucket.put(writer.object(CLAIM), b"")
                survey = _Survey(bucket, writer)
            except BaseException:
                lease.release()
                raise
            # After an outage, a claim that has run out may be that of an uploader which is about to come back.
            may_come_back = survey.has_stale_claim and tried_at - began < OPTIONS.lease_seconds / 3
            is_newest = all(found.writer.generation < writer.generation for found in survey.others)
            if survey.has_claim and is_newest and not survey.fresh and not may_come_back:
                lease._held_at = lease._surveyed_at = tried_at
                return lease
            lease.release()
            for holder in survey.fresh.keys() - survey.leaving:
                renewals[holder].add(survey.fresh[holder])
            is_late = time.monotonic() - began > 3 * OPTIONS.lease_seconds
            if is_late and survey.leaving & survey.fresh.keys():
                raise LedgerError(
                    f"The last job on {bucket.url} has ended, and its record is still being uploaded. Launch again "
                    "once that is done."
                ) from Unavailable()
            if is_late or max(map(len, renewals.values()), default=0) >= _RENEWALS_OF_THE_LIVING:
                raise LedgerError(
                    f"{bucket.url} is in use by another job. Wait for that job to end, or use another URL. If these "
                    "processes are ranks of one job, call init_process_group before the first batch."
                )
            time.sleep(OPTIONS.upload_seconds * random.uniform(0.2, 0.6))

    def renew(self, is_leaving: bool = False) -> None:
        """`is_leaving` says that the job has ended, so that the next one waits for the lease and is not refused."""
        with self._lock:
            if self._is_released or self.is_taken_over:
                return
            if is_leaving and not self._has_said_leaving:
                self._bucket.put(self.writer.object(LEAVING), b"")
                self._has_said_leaving = True
            began = time.monotonic()
            self._bucket.put(self.writer.object(CLAIM), b"")
            # The monotonic clock stands still while a machine is suspended, so it also looks now and then.
            if not self._is_held() or began - self._surveyed_at > OPTIONS.lease_seconds / 3:
                survey, self._surveyed_at = _Survey(self._bucket, self.writer), began
                self.is_taken_over = any(found.writer > self.writer for found in writers.newest_log(survey.others))
                # A newer claim loses against a lease that is held, and may have won against one that had run out.
                if not self._is_held() and any(other > self.writer for other in survey.fresh):
                    return
            self._held_at = began

    def _is_held(self) -> bool:
        """The last third of the lease is left for a put to arrive."""
        return not self.is_taken_over and time.monotonic() - self._held_at < OPTIONS.lease_seconds * 2 / 3

    def require(self) -> None:
        """Call this before each write that readers see."""
        if not self._is_held():
            self.renew()
        if self.is_taken_over:
            raise LedgerError(f"Another job has taken over {self._bucket.url}, since this one was silent for too long.")
        if not self._is_held():
            raise LedgerError(f"Another job is asking for {self._bucket.url}.") from Unavailable()

    def check_among(self, objects: list[WritersObject]) -> None:
        """Raise if a listing shows that another job has taken over."""
        self.is_taken_over |= any(found.writer > self.writer for found in writers.newest_log(objects))
        self.require()

    def release(self) -> None:
        with self._lock, suppress(LedgerError):  # a claim that cannot be removed runs out by itself
            if not self._is_released:
                self._is_released = True
                self._bucket.delete(self.writer.object(CLAIM))
                if self._has_said_leaving:
                    self._bucket.delete(self.writer.object(LEAVING))
