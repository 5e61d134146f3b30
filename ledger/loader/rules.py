"""The rules for passes, which recording and replaying share: when a batch counts, and what is a peek."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ledger.errors import LedgerError, warn
from ledger.loader.current import Current, Reads
from ledger.loader.passes import Pass, Track, this_thread
from ledger.loader.scribe import Scribe
from ledger.loader.shards import ShardSpec
from ledger.order import seeds
from ledger.order.batches import BatchInfo, Shard
from ledger.order.position import Position
from ledger.samples.keys import Keys

_PEEKS = 10
_READ_AHEAD = 4096
_RETRACTABLE = 256
NEVER_COUNTED = (
    "Batches were handed out and never counted, so the ledger cannot know what the loop received. Iterate "
    "over track(...), as in `for batch in sampler.track(loader)`, or call advance() for each batch."
)


class PassRules(ABC):
    """Where a loader stands. Only counting a batch, ending a pass and the user's own calls move it."""

    def __init__(self, accumulate: int, seed: int, keys: Keys | None, shard_spec: ShardSpec) -> None:
        self.seed, self.keys, self.shard_spec = seed, keys, shard_spec
        self.place = Position()
        self.current: Current | None = None
        self.accumulate = accumulate
        self.scribe = Scribe()
        self.seeds_loading = False
        self.any_thread = False
        """Lets seeded loading run on another thread, for a model that draws from no global generator."""
        self.counts_by_call = False
        """Whether every batch waits for `advance`."""
        self.managed = False
        self.closed = False
        self.loads = 0
        self._reads = Reads()
        self._lock = threading.RLock()
        self._open: deque[Pass] = deque()
        """The passes not yet ended. There are several if something reads ahead past an epoch's end."""
        self._live: Pass | None = None
        """The pass that `place` is in, or was in last."""
        self._resuming = False
        """Whether the next pass goes on from `place`, instead of starting an epoch."""
        self._track: Track | None = None
        self._counting_thread: int | None = None
        self._peeks = 0

    def __getstate__(self) -> dict[str, Any]:
        if self.scribe.job is not None or self._open or self._live:
            raise LedgerError(
                "A recorded loader cannot be pickled or copied once it has started. Save loader.state_dict()."
            )
        return {**vars(self), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    # What recording and replaying do differently.

    @property
    @abstractmethod
    def shard(self) -> Shard: ...

    @abstractmethod
    def _prepare(self) -> None:
        """Start up, if that is still to do."""

    @abstractmethod
    def _after(self, place: Position) -> Position:
        """The start of the pass after the one that `place` is in."""

    @abstractmethod
    def _plan(self, opening: Position) -> Iterator[BatchInfo]: ...

    @abstractmethod
    def _count(self, draw: BatchInfo) -> tuple[int, ...]:
        """Journal the batch, set `current` and move `place`. Returns what names its row."""

    @abstractmethod
    def has_pass_after(self, ended: Pass | None) -> bool: ...

    @abstractmethod
    def length(self) -> int | None: ...

    @abstractmethod
    def set_epoch(self, epoch: int) -> None: ...

    @abstractmethod
    def skip(self, steps: int) -> None: ...

    @abstractmethod
    def set_order(self, batches: Iterable[int], epoch: int | None) -> None: ...

    @abstractmethod
    def _state(self) -> dict[str, str]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def _count_skipped(self, draws: Sequence[BatchInfo]) -> None:
        place = self.place
        for draw in draws:
            place.pass_over(draw)
        place.skips += len(draws)
        place.skip -= -(-len(draws) // self.accumulate)

    def standing(self) -> Position:
        """The place that a state holds."""
        return self.place

    def _upcoming(self) -> Position:
        return self.place.copy() if self._resuming or self.place.phase == "fresh" else self._after(self.place)

    def _begin(self, started: Pass) -> None:
        self.place, self._live, self._resuming = started.opening.copy(), started, False
        started.begun = True

    def _confirm(self, confirmed: Pass) -> None:
        confirmed.confirmed = True

    def _peeked(self) -> Pass | None:
        live = self._live
        return live if live and live.received == 1 and not live.confirmed and live.retractable else None

    # A pass, as the loader's iterator drives it.

    def open(self, after: Pass | None = None) -> Pass:
        """The first batch of a pass is asked for. `after` is the pass before it in `forever`."""
        with self._lock:
            self._require_open()
            self._prepare()
            newest = self._open[-1] if self._open else None
            if newest and newest.deferred and newest.exhausted and (newest is after or self._reads_on(newest)):
                opening = self._after(_as_done(newest.opening))
                opening.epoch = opening.epoch if newest.next_epoch is None else newest.next_epoch
                opening.skip, opening.next_order = newest.steps_left_to_skip, None
                if all(one.opening.order is not self.place.next_order for one in self._open):
                    opening.order = self.place.next_order
                follows, resumes = True, False
            else:
                self._leave_passes()
                opening, follows, resumes = self._upcoming(), False, self._resuming
            tracked = self._in_track() or bool(newest and _by_its_reader(newest))
            deferred = self.counts_by_call or tracked or bool(after and after.deferred)
            opened = Pass(opening, self._plan(opening), self.accumulate, deferred)
            opened.track, opened.follows, opened.resumes = self._track, follows or after is not None, resumes
            self._open.append(opened)
            return opened

    def _in_track(self) -> bool:
        """Whether the caller is part of what a running `track` reads from, as against the loop's body."""
        track = self._track
        return track is not None and (track.pulling or this_thread() is not track.thread)

    def _reads_on(self, newest: Pass) -> bool:
        """Whether the caller has read that pass to its end for `track`, and goes on past the epoch's end."""
        same = newest.track is self._track and newest.thread is this_thread()
        return newest.exhausted and same and self._in_track()

    def _leave_passes(self) -> None:
        uncounted, newest = self._uncounted(), self._open[-1] if self._open else None
        # After a `break` those batches never arrive; behind what reads on, they do. Only `track` sees which it is.
        unsure = newest is not None and newest.exhausted and (newest.track is None or _by_its_reader(newest))
        left = sum(not draw.failed for draw in newest.handed) if newest and unsure and not self.managed else 0
        self._abandon()
        peek = self._peeked()
        if peek is not None:
            self._take_back(peek)
        elif self._live is not None and not self._live.confirmed:
            self._confirm(self._live)
        if uncounted and uncounted.exhausted and not self.managed:
            raise LedgerError(NEVER_COUNTED)
        if left:
            raise LedgerError(
                f"A new pass starts, and {left} batch(es) from the end of the last were never counted, so the "
                "record could shift. To read ahead past an epoch's end, use forever(), or one track(...) around "
                "all epochs. To leave an epoch early, use track(...). A batch that failed to load counts too."
            )
        if (live := self._live) and live.only_saved and live.received == 1 and self._skips_rest(live):
            warn(
                f"A pass was left after one batch of epoch {live.opening.epoch}, and state_dict was called, so it "
                "is no peek: it counts as a step, and as that epoch. To look at data, use loader.fetch(indices)."
            )
        self._peeks = self._peeks + 1 if peek or uncounted else 0
        if self._peeks >= _PEEKS - 1:
            self._peeks = 0
            raise LedgerError(
                f"This is the {_PEEKS}th pass in a row that starts on the same batch. A pass that is left after "
                "one batch is a peek and is taken back, so a loop over next(iter(loader)) trains on that batch "
                "for ever. Make the iterator once, or use `for batch in loader.forever()`."
            )

    def _skips_rest(self, left: Pass) -> bool:
        """Whether leaving that pass loses batches, in a run whose passes are usually longer."""
        return self.place.phase == "under way" and left.opening.serial > left.opening.passes and not self.managed

    def _abandon(self) -> None:
        for one in self._open:
            one.abandon()
        self._open.clear()
        self.current = None

    def _uncounted(self) -> Pass | None:
        head = self._open[0] if self._open else None
        return head if head and head.deferred and head.handed and not head.received else None

    def _take_back(self, taken: Pass) -> None:
        self.scribe.take_back([row for _, row in taken.retractable or () if row])
        self.scribe.progress.passes_ended -= taken.ended
        next_order = self.place.next_order
        self.place, self._resuming, self._live, self.current = taken.opening.copy(), taken.resumes, None, None
        self.place.next_order = next_order

    def check(self, asking: Pass) -> None:
        """Before each batch is loaded."""
        if asking.abandoned:
            self._require_open()
            raise LedgerError(
                "This iterator is out of date: a newer pass over the loader has started, or a state was loaded. "
                "Make a new one. To look at data in the middle of a pass, use loader.fetch(indices)."
            )
        with self._lock:
            self.scribe.poll()

    def step_of(self, asking: Pass, draw: BatchInfo) -> int:
        """The step that the next batch to be handed out is due for."""
        if draw.recorded is not None:
            return int(draw.recorded.row["step"])
        place = self.place if asking.begun else asking.opening
        return place.step + (place.micro + len(asking.handed)) // self.accumulate

    def worker_seed(self, asking: Pass) -> int:
        return seeds.derive(self.seed, seeds.WORKERS, asking.opening.serial + asking.received, self.shard.rank)

    def hand_out(self, handing: Pass) -> None:
        """The oldest dispatched batch leaves the loader."""
        with self._lock:
            if not handing.deferred:
                self._receive(handing, handing.dispatched[0])
                handing.dispatched.popleft()
            elif len(handing.handed) >= _READ_AHEAD:
                raise LedgerError(NEVER_COUNTED)
            else:
                handing.handed.append(handing.dispatched.popleft())

    def _receive(self, receiving: Pass, draw: BatchInfo) -> None:
        if not receiving.begun:
            self._begin(receiving)
        if draw.skipped:
            self._count_skipped(draw.skipped)
        try:
            row = self._count(draw)
        except BaseException:
            draw.skipped = ()  # they are counted, and the draw may come again
            raise
        receiving.received += 1
        if (retractable := receiving.retractable) is not None:
            retractable.append((draw, row))
            if draw.failed or len(retractable) > _RETRACTABLE:
                receiving.retractable = None
        # An epoch's only batch is training. The only one left of a resumed epoch may be a peek like any other.
        whole = draw.last and receiving.opening.phase == "fresh"
        if not receiving.confirmed and (receiving.received > 1 or whole or draw.failed or receiving.follows):
            self._confirm(receiving)

    def exhaust(self, exhausted: Pass) -> None:
        """The pass has no more batches to hand out."""
        with self._lock:
            if exhausted.error is not None:
                raise exhausted.error
            exhausted.exhausted = True
            # A thread that reads ahead gets here while the loop is still at work on the last batch.
            by_loop = self._counting_thread in (None, threading.get_ident())
            all_counted = len(self._open) == 1 and not exhausted.handed and not exhausted.abandoned
            if not exhausted.deferred or (all_counted and by_loop and not self.managed and not self._track):
                self._end()

    def _end(self) -> None:
        ending = self._open[0]
        if not ending.begun:
            self._begin(ending)
        if ending.trailing:
            self._count_skipped(ending.trailing)
        self._open.popleft()
        ending.ended, self.current = True, None
        self.scribe.end_pass(self.place.step - ending.opening.step if not ending.opening.position else 0)
        self.place = self._after(_as_done(self.place))
        if not ending.confirmed:
            self._confirm(ending)

    # The user's calls.

    def log(self, values: Mapping[str, Any]) -> None:
        self._require_open()
        if self.current is None:
            raise LedgerError(
                "There is no current batch to log for: the pass has not begun, or is over. itertools.cycle "
                "repeats a cache and records nothing, so use loader.forever(); behind something that reads "
                "ahead, use loader.track(...)."
            )
        with self._lock:
            self.scribe.log(self.current, values)
            if self._live is not None:
                self._live.only_saved = False
            self._keep()

    def _keep(self) -> None:
        """The loop has worked with what it received, so none of it can be taken back."""
        if (live := self._live) is not None and live.retractable is not None:
            rows, live.retractable = live.retractable, None
            if not live.confirmed:
                with suppress(LedgerError):  # a full disk must not cost a checkpoint
                    self.scribe.keep([row for _, row in rows if row])
                self._confirm(live)

    def state_dict(self) -> dict[str, str]:
        with self._lock:
            if self._uncounted() and self._counting_thread is None and not (self.managed or self._track):
                raise LedgerError(NEVER_COUNTED)
            if (live := self._live) is not None and not live.confirmed:
                live.only_saved = True
            self._keep()
            self.scribe.flush_soon()
            return self._state()

    def _restore(self, place: Position) -> None:
        self._abandon()
        self.place, self._live, self._resuming, self._peeks = place, None, True, 0
        self.loads += 1

    def close(self, seconds: float, failing: bool = False) -> None:
        with self._lock:
            uncounted = self._uncounted()
            self._abandon()
            self.closed = True
        self.scribe.close(seconds, failing)
        if uncounted and uncounted.exhausted and not (self.managed or failing):
            raise LedgerError(NEVER_COUNTED)

    def _require_open(self) -> None:
        if self.closed:
            raise LedgerError(
                "This loader is closed: by close(), or because another one records to its directory. Make a new one."
            )


def _by_its_reader(tracked: Pass) -> bool:
    """Whether the caller is the thread that read that pass ahead, for a loop on another."""
    thread = this_thread()
    return tracked.track is not None and thread is tracked.thread and thread is not tracked.track.thread


def _as_done(place: Position) -> Position:
    done = place.copy()
    done.phase = "done"
    return done
