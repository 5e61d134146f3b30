"""One iteration over a loader: the queues that its batches go through before they count.

planned -> dispatched (to be loaded) -> handed out (of the loader) -> counted (received by the loop)
"""

import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ledger.errors import LedgerError
from ledger.order.batches import BatchInfo
from ledger.order.position import Position

_local = threading.local()


def this_thread() -> object:
    """A token that, unlike an id, no later thread has. `current_thread` would register one of TensorFlow's
    threads as a dummy, and a worker forked from that fails as it exits."""
    return vars(_local).setdefault("token", object())


@dataclass(eq=False)
class Track:
    """One loop over `track(...)`."""

    thread: object = field(default_factory=this_thread)
    pulling: bool = True
    """Whether it is waiting for a batch, so that what its thread does is done by what reads ahead."""
    lost_batches: bool = False


class Pass:
    def __init__(self, opening: Position, draws: Iterator[BatchInfo], accumulate: int, deferred: bool) -> None:
        self.opening = opening
        self.deferred = deferred
        """Whether a batch counts at `advance`, and not as it is handed out."""
        self.track: Track | None = None
        self.thread = this_thread()
        self.next_epoch: int | None = None
        """What the one who reads ahead has set for the pass that follows."""
        self.fingerprint: int | None = None
        """That of its first draw."""
        self.follows = False
        """Whether it was started by the end of the pass before it, and not by the loop."""
        self.dispatched: deque[BatchInfo] = deque()
        self.handed: deque[BatchInfo] = deque()
        self.trailing: list[BatchInfo] = []
        """The skipped draws after the last batch."""
        self.generation = 0
        """Goes up when what was dispatched is called back, and has to be dispatched again."""
        self.error: Exception | None = None
        """What the sampler raised. It is due once the batches before it are out."""
        self.exhausted = self.abandoned = False
        self.resumes = self.begun = self.ended = False
        self.confirmed = False
        """Whether it is known to be no peek."""
        self.only_saved = False
        """Whether nothing but a `state_dict` call says so."""
        self.received = 0
        self.retractable: list[tuple[BatchInfo, tuple[int, ...]]] | None = []
        """What was counted and its journal rows, for as long as it could be taken back."""
        self._draws, self._accumulate = draws, accumulate
        self._decided: deque[BatchInfo] = deque()
        self._undecided: deque[BatchInfo] = deque()
        self._plan_skip(opening)

    def dispatch(self) -> Iterator[BatchInfo]:
        while True:
            try:
                draw = self._decided.popleft() if self._decided else self._decide()
            except Exception as error:
                self.error = error
                return
            except BaseException:
                self.error = LedgerError("The sampler was interrupted. Load a state, or start a new pass.")
                raise
            if draw is None:
                return
            self.dispatched.append(draw)
            yield draw

    def _decide(self) -> BatchInfo | None:
        while draw := self._undecided.popleft() if self._undecided else next(self._draws, None):
            if self.fingerprint is None:
                self.fingerprint = draw.fingerprint
            if self._before_skip:
                self._before_skip -= 1
            elif self._to_skip:
                self._to_skip -= 1
                self.trailing.append(draw)
                continue
            if self.trailing:
                draw.skipped, self.trailing = self.trailing, []
            return draw
        return None

    def abandon(self) -> None:
        self.abandoned = True
        if self.handed and self.track is not None:
            self.track.lost_batches = True
        self._draws = iter(())  # they hold the epoch's permutation

    def call_back(self) -> None:
        self._decided.extendleft(reversed(self.dispatched))
        self.dispatched.clear()
        self.generation += 1

    def skip_anew(self, place: Position) -> None:
        """Decide again which of the batches that the loop has not had are skipped."""
        self.call_back()
        ahead = [one for draw in self._decided for one in (*draw.skipped, draw)] + self.trailing
        for draw in ahead:
            draw.skipped = ()
        self._undecided.extendleft(reversed(ahead))
        self._decided.clear()
        self.trailing = []
        self._plan_skip(place)

    def _plan_skip(self, place: Position) -> None:
        self._to_skip = place.skip * self._accumulate
        self._before_skip = -place.micro % self._accumulate if place.skip else 0

    @property
    def steps_left_to_skip(self) -> int:
        return self._to_skip // self._accumulate
