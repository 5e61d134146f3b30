"""Where a run stands. It is the same on every rank, so one rank's copy resumes them all."""

from dataclasses import dataclass, replace
from typing import Literal

from ledger.errors import LedgerError
from ledger.order.batches import BatchInfo, Order

Phase = Literal["fresh", "under way", "done"]


@dataclass(frozen=True)
class BatchOrder:
    """A `set_order` call."""

    batches: tuple[int, ...]
    epoch: int | None


@dataclass(slots=True)
class Position:
    epoch: int = 0
    phase: Phase = "fresh"
    """A pass is done after its last batch, until it ends."""
    position: int = 0
    """In the epoch's global order. Under `set_order`, or if the sampler splits itself, a count of batches."""
    fingerprint: int = 0
    batch: int = 0
    step: int = 0
    micro: int = 0
    """The batches of this step so far."""
    serial: int = 0
    """The batches that each rank has had in the whole history."""
    passes: int = 0
    skips: int = 0
    """The batches that each rank has skipped in the whole history."""
    skip: int = 0
    """The steps still to skip."""
    order: BatchOrder | None = None
    next_order: BatchOrder | None = None

    def copy(self) -> "Position":
        return replace(self)

    def starting(self, epoch: int) -> "Position":
        """The start of the next pass, in `epoch`. A step that a pass left open is closed."""
        if self.phase == "fresh":
            return replace(self, epoch=epoch)
        start = Position(epoch, step=self.step + (self.micro > 0), serial=self.serial, passes=self.passes + 1)
        start.skips, start.skip, start.next_order = self.skips, self.skip, self.next_order
        return start

    def pass_over(self, draw: BatchInfo) -> None:
        self.position, self.fingerprint = draw.end, draw.fingerprint
        self.phase = "done" if draw.last else "under way"
        self.batch += 1

    def count(self, ends_step: bool) -> None:
        self.serial += 1
        if ends_step:
            self.step, self.micro = self.step + 1, 0
        else:
            self.micro += 1


def reordered(order: Order, wanted: BatchOrder) -> list[BatchInfo]:
    """The draws of a `set_order` pass."""
    picked = order.pick(set(wanted.batches))
    if absent := [number for number in wanted.batches if number not in picked]:
        raise LedgerError(f"set_order names batch {absent[0]}, and that epoch ends before it. Leave it out.")
    fingerprint, count = picked[max(picked)].fingerprint, len(wanted.batches)
    return [
        replace(picked[number], batch=number, end=end, fingerprint=fingerprint, last=end == count)
        for end, number in enumerate(wanted.batches, 1)
    ]
