"""Noticing that ranks are no longer in the same epoch, without making any of them wait.

Each process keeps its `Progress`, and sends it to rank 0 as a `Status` along with its journal. There, `Drift` compares
the marks. No clock is used: a rank that is a whole pass ahead may just be faster.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_KEPT = 1024
_REMEDY = (
    "Their shards no longer add up to one epoch. Every rank must make the same passes and the same calls of "
    "set_epoch, set_order and skip. For a pass that one rank makes alone before any training, "
    "use loader.unrecorded(). With shard=True, the sampler must give the same order on every rank; if each has its "
    "own, pass shard=False."
)
UNEVEN = "The ranks' streams differ in length"


class Milestone(NamedTuple):
    """A point that must be the same on all ranks: a pass's start if `serial` is 0, else after that many batches."""

    attempt: int
    starts: int
    """The calls of `epochs` so far. Each may have taken passes back."""
    number: int
    serial: int
    epoch: int
    order: int
    """A hash of the pass's order at its start, and later the position."""


class PassCount(NamedTuple):
    """What a rank knows of the length of its pass over a stream."""

    attempt: int
    number: int
    epoch: int
    batches: int
    """It has at least so many."""
    has_ended: bool


class LeftOut(NamedTuple):
    """A rank has read its stream to the end, in a pass that leaves out what the epoch had had."""

    attempt: int
    epoch: int
    met: int
    """How often it came to such a key."""
    had: int
    ranks: int
    readers: int
    """How many of this rank's workers may each have come to all of them. 0 if the ledger left them out itself."""


@dataclass
class Status:
    """Where a process stands, and its marks since its last status."""

    marks: list[Milestone] = field(default_factory=list)
    passes_ended: int = 0
    attempt: int = 0
    steps: int = 0
    """The step that follows the last one that its loop has received whole, or 0."""
    counts: list[PassCount] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    own_epochs: bool = False
    must_be_even: bool = False
    """Whether the job has asked for an error if the ranks' streams differ in length."""


class Progress:
    """What waits to go to rank 0. The training thread adds to it, and the sender's thread takes it."""

    def __init__(self) -> None:
        self.marks: deque[Milestone] = deque(maxlen=_KEPT)
        self.passes_ended = 0
        self.reached = 0, 0
        """The attempt and the steps of a `Status`."""
        self.count: PassCount | None = None
        self.ends: deque[PassCount] = deque(maxlen=_KEPT)
        self.left_out: deque[LeftOut] = deque()
        self.own_epochs = self.must_be_even = False

    def take(self) -> Status:
        queues: list[deque[Any]] = [self.marks, self.ends, self.left_out]
        marks, counts, left_out = ([some.popleft() for _ in range(len(some))] for some in queues)
        counts += filter(None, [self.count])
        return Status(marks, self.passes_ended, *self.reached, counts, left_out, self.own_epochs, self.must_be_even)

    def put_back(self, status: Status) -> None:
        self.marks.extend(status.marks)
        self.ends.extend(count for count in status.counts if count.has_ended)
        self.left_out.extend(status.left_out)


class Drift:
    """Sets `finding` to a message once two ranks have different marks at the same point."""

    def __init__(self) -> None:
        self.finding: str | None = None
        self._marks: dict[tuple[int, int, int, int], tuple[int, Milestone]] = {}
        self._extremes: dict[tuple[int, int, bool], tuple[int, PassCount]] = {}
        """For each pass over a stream: the shortest that has ended, and the longest."""
        self._left_out: dict[tuple[int, int], dict[int, LeftOut]] = {}
        self.doubts: list[str] = []
        self._has_told_lengths = False

    def update(self, process: int, status: Status) -> None:
        for mark in status.marks:
            other, first = self._marks.setdefault(mark[:4], (process, mark))
            if first != mark and self.finding is None:
                how = f"rank {other} {_describe(first)}, and rank {process} {_describe(mark)}"
                self.finding = f"The ranks' epochs have drifted apart: {how}. {_REMEDY}"
        for count in status.counts:
            self._compare_lengths(process, count, status.must_be_even)
        for report in status.left_out:
            all_ = self._left_out.setdefault(report[:2], {})
            if all_.setdefault(process, report) is report and len(all_) == report.ranks:
                self.doubts += doubts_of_left_out(list(all_.values()))
        for kept in self._marks, self._extremes:
            while len(kept) > 4 * _KEPT:
                del kept[next(iter(kept))]  # type: ignore[arg-type]

    def _compare_lengths(self, process: int, count: PassCount, must_be_even: bool) -> None:
        extremes, shortest, longest = self._extremes, (*count[:2], True), (*count[:2], False)
        if count.has_ended and count.batches <= extremes.get(shortest, (0, count))[1].batches:
            extremes[shortest] = process, count
        if count.batches >= extremes.get(longest, (0, count))[1].batches:
            extremes[longest] = process, count
        if shortest in extremes and self.finding is None and not self._has_told_lengths:
            (dry, short), (other, long) = extremes[shortest], extremes[longest]
            if long.batches > short.batches:
                self._has_told_lengths = True
                how = f"ran dry after {short.batches} batches" if short.batches else "has no batch"
                message = (
                    f"{UNEVEN}: in epoch {short.epoch}, rank {dry} {how}, and rank {other} has more. Under "
                    "DistributedDataParallel's join, that is as it should be. Otherwise the ranks that go on wait for "
                    'that one for good: give each rank data, and pass uneven="stop" to end each pass with the first '
                    "rank that runs dry, or loop over loader.forever(), in which each rank has its own epochs."
                )
                if must_be_even:
                    self.finding = message
                else:
                    self.doubts.append(message)


def doubts_of_left_out(all_: list[LeftOut]) -> list[str]:
    """Warn unless the streams came to each key that the epoch had had exactly once.

    A dataset that asks `unseen` before it splits itself comes to each key on every rank, or in every worker.
    """
    first, met = all_[0], sum(report.met for report in all_)
    readers = max(report.readers for report in all_)
    if met in {first.had * times for times in ((1, readers, first.ranks, readers * first.ranks) if readers else (1,))}:
        return []
    return [
        f"Epoch {first.epoch} had had {first.had:,} keys when its streams were started anew, and they came to such a "
        f"key {met:,} times. If the stream goes round until it has a fixed length, as with with_epoch, it has made "
        "up for them with repeats. Otherwise the data has changed or was read only in part, or its keys are not unique "
        "and other samples were left out in their place. Then give each sample a key of its own."
    ]


def _describe(mark: Milestone) -> str:
    where = f"in epoch {mark.epoch}"
    if mark.serial:
        return f"was at position {mark.order} {where}"
    return f"began pass {mark.number} {where}, with the order {mark.order:08x}"
