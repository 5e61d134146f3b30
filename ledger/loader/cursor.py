"""Counting batches behind something that reads ahead: a prefetcher, a plain loader's workers, a framework."""

import threading
from collections.abc import Iterable, Iterator
from typing import TypeVar

from ledger.errors import LedgerError
from ledger.loader.passes import Pass, Track
from ledger.loader.rules import PassRules

T = TypeVar("T")


class Cursor(PassRules):
    """What a loader drives. `Recorder` and `Replayer` are its two kinds."""

    def manage(self) -> None:
        """For an integration: batches count at `advance`, passes end at `end_pass`, `set_epoch` is ignored."""
        self.managed = self.counts_by_call = self._reads.ends_step = True

    def end_pass(self) -> None:
        """For an integration: the framework's epoch is over. Batches that it did not count are given up."""
        with self._lock:
            head = self._open[0] if self._open else None
            if head is not None and not head.handed and (head.exhausted or self.place.phase == "done"):
                self._end()
                head.abandoned = not head.exhausted
            elif self.place.phase != "fresh":
                if self._live is not None and not self._live.confirmed:
                    self._confirm(self._live)
                self.place, self._resuming = self._after(self.place), False
                self.scribe.end_pass(0)
            self._abandon()

    def track(self, batches: Iterable[T]) -> Iterator[T]:
        self._track = token = Track()
        try:
            for batch in batches:
                if token.lost_batches:
                    raise LedgerError(
                        "A state was loaded, or another pass began, while this batch was read ahead, so it is no "
                        "longer due. Leave the loop, and call track(...) again on a new reader."
                    )
                self._advance()
                token.pulling = False
                yield batch
                token.pulling, self._track = True, token
            with self._lock:
                while self._open and self._open[0].exhausted:
                    if left := sum(not draw.failed for draw in self._open[0].handed):
                        raise LedgerError(
                            f"{left} batch(es) went into what track() was given and never came out, so the "
                            "record may be shifted. It must pass on every batch, in order. To stop early, "
                            "break out of the loop over track()."
                        )
                    self._count_failed(self._open[0])
                    self._end()
        finally:
            if self._track is token:
                self._track = None

    def advance(self) -> None:
        self._advance()
        self.counts_by_call = True

    def _advance(self) -> None:
        with self._lock:
            self._require_open()
            self._counting_thread = threading.get_ident()
            newest = self._open[-1] if self._open else self._live
            if newest is not None and not newest.deferred:
                self._defer(newest)
            while self._open:
                head = self._open[0]
                head.track = self._track
                self._count_failed(head)
                if head.handed:
                    self._receive(head, head.handed[0])
                    head.handed.popleft()
                    return
                if len(self._open) == 1:
                    break
                self._end()
            raise LedgerError(
                "There is no batch to count: every batch that was handed out is counted already. Use track() "
                "or advance(), not both, and once for each batch, on an iterator made after load_state_dict."
            )

    def _count_failed(self, head: Pass) -> None:
        while head.handed and head.handed[0].failed:
            self._receive(head, head.handed[0])
            head.handed.popleft()

    def _defer(self, early: Pass) -> None:
        """Something read ahead before `track` or `advance` was first called. What it took has not arrived."""
        if early.retractable is None or early.follows:
            raise LedgerError(
                "This pass began without track() or advance(), and cannot change to them now. Use them from a "
                "pass's first batch on, and let what reads ahead start when it is iterated over."
            )
        if early.begun:
            self._take_back(early)
        early.handed.extend(draw for draw, _ in early.retractable)
        if early.ended:
            self._open.append(early)
        early.retractable, early.received, early.deferred = [], 0, True
        early.begun = early.ended = early.confirmed = False
