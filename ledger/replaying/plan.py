"""The batches of a replay: each pass is a recorded pass."""

import itertools
from collections.abc import Iterator

from ledger.errors import LedgerError
from ledger.order.batches import BatchInfo
from ledger.order.cursor import Cursor
from ledger.plans.plan import Plan
from ledger.replaying.setup import ReplaySetup


class ReplayPlan(Plan):
    """Each batch brings its recorded row and seeds."""

    def __init__(self, setup: ReplaySetup) -> None:
        self._setup, self._recorded = setup, setup.recorded

    def _require_pass(self, start: Cursor) -> None:
        passes = self._recorded.passes
        if start.passes >= len(passes):
            raise LedgerError(
                f"The replay is over: its steps make {len(passes)} pass(es), and this is one more. Loop over "
                "the recorded epochs only, or use `for batch in loader.forever()`, which ends with them."
            )

    def batches(self, start: Cursor) -> Iterator[BatchInfo]:
        self._require_pass(start)
        return self.recorded_batches(start)

    def recorded_batches(self, start: Cursor) -> Iterator[BatchInfo]:
        """The rest of that pass in the record."""
        playing = self._recorded.pass_at(start)
        steps = range(start.step, playing.last_step + 1)
        if start.phase == "done" or not steps:
            return iter(())
        return itertools.islice(
            self._recorded.batches(steps, self._setup.shard, playing.number), start.microbatch, None
        )

    def batches_left(self, start: Cursor) -> int:
        return sum(1 for _ in self.recorded_batches(start))

    def preview(self, cursor: Cursor) -> Iterator[BatchInfo]:
        playing = self._recorded.pass_at(cursor)
        steps = range(playing.first_step, playing.last_step + 1)
        return self._recorded.batches(steps, self._setup.shard, playing.number)

    def length(self, cursor: Cursor, with_exclusions: bool = True) -> int | None:
        self._setup.check_unchanged()
        attempt, ranks = self._setup.playing(cursor)
        return self._setup.dealt_length if attempt.batches_per_epoch is None else attempt.batches_per_epoch * ranks

    def batch_number(self, cursor: Cursor) -> int:
        """The number, in its epoch, of the batch that is played next."""
        coming = next(self.recorded_batches(cursor), None) if cursor.passes < len(self._recorded.passes) else None
        return cursor.batch if coming is None else coming.number

    def has_drawn_at(self, start: Cursor) -> bool:
        """Whether the recorded job's iterator drew from its generators there. Release 0.1.0 never did."""
        is_whole = start.phase == "fresh" and (start.passes > 0 or self.batch_number(start) == 0)
        return is_whole and self._recorded.pass_at(start).attempt.notes_loading
