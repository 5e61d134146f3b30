"""Noticing that ranks are no longer in the same epoch, without making any of them wait.

Each process keeps its `Progress`, and sends it to rank 0 as a `Status` along with its journal. There, `Drift`
compares them.
"""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_TICK = 0.1
_IN_A_ROW = 10
_KEPT = 1024
_REMEDY = (
    "Their shards no longer add up to one epoch. Every rank must make the same passes and the same calls of "
    "set_epoch, set_order and skip. For a pass that one rank makes alone, such as an evaluation, "
    "use loader.unrecorded()."
)


class Mark(NamedTuple):
    """A point that must be the same on all ranks: a pass's start if `serial` is 0, else after that many batches."""

    attempt: int
    number: int
    serial: int
    epoch: int
    step: int
    order: int
    """A hash of the pass's order at its start, and later the position."""


class Note(NamedTuple):
    """A rank's step at a tick of the wall clock, taken at its first batch after the tick, to compare ranks in time."""

    tick: int
    attempt: int
    step: int


@dataclass
class Status:
    """What a rank has done since its last status."""

    marks: list[Mark] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    passes_ended: int = 0
    steps_per_pass: int = 0


class Progress:
    """The marks and notes that wait to go to rank 0. The training thread adds them; the gather's thread takes them."""

    def __init__(self) -> None:
        self.marks: deque[Mark] = deque(maxlen=_KEPT)
        self.passes_ended = self.steps_per_pass = 0
        self._notes: deque[Note] = deque(maxlen=_KEPT)
        self._next_tick = 0.0

    def note(self, attempt: int, step: int) -> None:
        if (now := time.time()) >= self._next_tick:
            tick = int(now / _TICK)
            self._next_tick = (tick + 1) * _TICK
            self._notes.append(Note(tick, attempt, step))

    def take(self) -> Status:
        marks = [self.marks.popleft() for _ in range(len(self.marks))]
        notes = [self._notes.popleft() for _ in range(len(self._notes))]
        return Status(marks, notes, self.passes_ended, self.steps_per_pass)


@dataclass
class _Peer:
    """How one other process has compared with rank 0 so far."""

    waiting: deque[Note] = field(default_factory=lambda: deque(maxlen=_KEPT))
    steps: tuple[int, int] = (0, 0)
    passes_ahead: int = 0
    in_a_row: int = 0


class Drift:
    """Compares the ranks' statuses on rank 0, and sets `finding` to a message once they have drifted apart.

    Marks that differ between two ranks prove it. A rank that made one whole pass more is harder to tell from one that
    is merely faster: it is reported once it has stayed ahead by exactly that, step for step, several times in a row.
    """

    def __init__(self) -> None:
        self.finding: str | None = None
        self._marks: dict[tuple[int, int, int], tuple[int, Mark]] = {}
        self._rank_0_steps: dict[int, Note] = {}
        """Rank 0's step at each recent tick."""
        self._newest_tick = 0
        self._peers: dict[int, _Peer] = defaultdict(_Peer)
        self._steps_per_pass = 0

    def update(self, process: int, status: Status) -> None:
        self._steps_per_pass = status.steps_per_pass or self._steps_per_pass
        for mark in status.marks:
            other, first = self._marks.setdefault(mark[:3], (process, mark))
            if first != mark:
                self._report(f"rank {other} {_describe(first)}, and rank {process} {_describe(mark)}")
        if process == 0:
            self._keep_rank_0_steps(status.notes)
        else:
            peer = self._peers[process]
            peer.waiting.extend(status.notes)
            while peer.waiting and peer.waiting[0].tick <= self._newest_tick:
                self._compare(process, peer, peer.waiting.popleft())
        for recent in self._marks, self._rank_0_steps:
            while len(recent) > 4 * _KEPT:
                del recent[next(iter(recent))]  # type: ignore[arg-type]

    def _keep_rank_0_steps(self, notes: Sequence[Note]) -> None:
        for note in notes:
            ticks = range(max(self._newest_tick + 1, note.tick - _KEPT), note.tick + 1)
            self._rank_0_steps.update(dict.fromkeys(ticks, note))
            self._newest_tick = note.tick

    def _compare(self, process: int, peer: _Peer, note: Note) -> None:
        first = self._rank_0_steps.get(note.tick)
        if first is None or first.attempt != note.attempt or not self._steps_per_pass:
            return
        moved = min(first.step - peer.steps[0], note.step - peer.steps[1])
        if moved == 0:
            return
        lead = first.step - note.step
        passes = round(lead / self._steps_per_pass)
        # Ranks in lockstep are a step apart at most, plus what they do in the time by which clocks differ.
        slack = 1 + min(moved // 8, self._steps_per_pass // 20)
        in_lockstep = passes != 0 and abs(lead) > 2 * slack >= 2 * abs(lead - passes * self._steps_per_pass)
        peer.in_a_row = peer.in_a_row + 1 if in_lockstep and passes == peer.passes_ahead else 0
        peer.steps, peer.passes_ahead = (first.step, note.step), passes
        if peer.in_a_row >= _IN_A_ROW:
            self._report(
                f"rank 0 is at step {first.step} while rank {process} is at step {note.step}, and they move "
                f"together, so rank {0 if passes > 0 else process} has made {abs(passes)} more pass(es)"
            )

    def _report(self, how: str) -> None:
        self.finding = self.finding or f"The ranks' epochs have drifted apart: {how}. {_REMEDY}"


def _describe(mark: Mark) -> str:
    where = f"in epoch {mark.epoch} at step {mark.step}"
    if mark.serial:
        return f"was at position {mark.order} {where}"
    return f"began pass {mark.number} {where}, with the order {mark.order:08x}"
