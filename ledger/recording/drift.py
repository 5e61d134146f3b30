"""Noticing that ranks are no longer in the same epoch, without making any of them wait.

Each process keeps its `Progress`, and sends it to rank 0 as a `Status` along with its journal. There, `Drift` compares
the marks. No clock is used: a rank that is a whole pass ahead may just be faster.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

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


@dataclass
class Status:
    """Where a process stands, and its marks since its last status."""

    marks: list[Mark] = field(default_factory=list)
    passes_ended: int = 0
    attempt: int = 0
    steps: int = 0
    """The step that follows the last one that its loop has received whole, or 0."""


class Progress:
    """What waits to go to rank 0. The training thread adds to it, and the sender's thread takes it."""

    def __init__(self) -> None:
        self.marks: deque[Mark] = deque(maxlen=_KEPT)
        self.passes_ended = 0
        self.reached = 0, 0
        """The attempt and the steps of a `Status`."""

    def take(self) -> Status:
        return Status([self.marks.popleft() for _ in range(len(self.marks))], self.passes_ended, *self.reached)

    def put_back(self, status: Status) -> None:
        self.marks.extend(status.marks)


class Drift:
    """Sets `finding` to a message once two ranks have different marks at the same point."""

    def __init__(self) -> None:
        self.finding: str | None = None
        self._marks: dict[tuple[int, int, int], tuple[int, Mark]] = {}

    def update(self, process: int, status: Status) -> None:
        for mark in status.marks:
            other, first = self._marks.setdefault(mark[:3], (process, mark))
            if first != mark and self.finding is None:
                how = f"rank {other} {_describe(first)}, and rank {process} {_describe(mark)}"
                self.finding = f"The ranks' epochs have drifted apart: {how}. {_REMEDY}"
        while len(self._marks) > 4 * _KEPT:
            del self._marks[next(iter(self._marks))]


def _describe(mark: Mark) -> str:
    where = f"in epoch {mark.epoch} at step {mark.step}"
    if mark.serial:
        return f"was at position {mark.order} {where}"
    return f"began pass {mark.number} {where}, with the order {mark.order:08x}"
