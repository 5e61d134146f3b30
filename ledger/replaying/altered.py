"""A replay in which some batches are not the recorded ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ledger.order.batches import BatchInfo
from ledger.order.cursor import Cursor
from ledger.plans.plan import Plan

Alter = Callable[[BatchInfo], BatchInfo]


@dataclass
class AlteredPlan(Plan):
    """Passes each batch of a replay's plan through `alter`."""

    plan: Plan
    alter: Alter

    def batches(self, start: Cursor) -> Iterator[BatchInfo]:
        return (self.alter(batch) for batch in self.plan.batches(start))

    def batches_left(self, start: Cursor) -> int:
        return self.plan.batches_left(start)

    def preview(self, cursor: Cursor) -> Iterator[BatchInfo]:
        return self.plan.preview(cursor)

    def length(self, cursor: Cursor, with_exclusions: bool = True) -> int | None:
        return self.plan.length(cursor, with_exclusions)
