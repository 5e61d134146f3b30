"""The steps of a replay, which are those of the record."""

from collections.abc import Iterable

from ledger.order.batches import BatchInfo, BatchRow
from ledger.order.cursor import Cursor
from ledger.plans.schedule import Schedule
from ledger.recording.writer import Skip
from ledger.replaying.plan import ReplayPlan
from ledger.replaying.setup import ReplaySetup


class ReplaySchedule(Schedule):
    """It ends with the last recorded pass."""

    def __init__(self, setup: ReplaySetup, plan: ReplayPlan) -> None:
        self._setup, self._plan, self._recorded = setup, plan, setup.recorded
        first = self._recorded.passes[0]
        self.first_cursor = Cursor(first.epoch, step=first.first_step, serial=first.first_serial)
        self.pass_count = len(self._recorded.passes)

    def row(self, batch: BatchInfo, cursor: Cursor) -> BatchRow:
        assert batch.recorded is not None
        return batch.recorded.row

    def batch_number(self, cursor: Cursor) -> int:
        return self._plan.batch_number(cursor)

    def batches_per_step(self, cursor: Cursor) -> int:
        attempt, ranks = self._setup.playing(cursor)
        return attempt.accumulate * ranks

    def next_pass(self, cursor: Cursor) -> Cursor:
        passes, number = self._recorded.passes, cursor.passes + 1
        if number < len(passes):
            epoch, step = passes[number].epoch, passes[number].first_step
        else:
            epoch, step = passes[-1].epoch + 1, self._recorded.steps.stop
        return Cursor(epoch, step=step, serial=cursor.serial, passes=number)

    def inherited_skips(self, cursor: Cursor) -> Iterable[Skip]:
        """Each attempt of `into` gets the record's skips, so that what was passed over is no gap there."""
        for batch, row, seq in self._recorded.skips(self._setup.shard):
            # A parent passes on its failed batches, and none of its skips, since `batches_skipped` stays 0.
            if not batch.failed or row.serial >= cursor.serial:
                yield batch, row, seq
