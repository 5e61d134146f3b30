"""Counting a batch: its row is written, and the cursor moves past it."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from msgspec.structs import replace

from ledger.order.batches import BatchInfo, BatchRow
from ledger.order.cursor import Cursor
from ledger.passes import refusals
from ledger.passes.clock import MOST_AHEAD, Evidence, Turn
from ledger.passes.context import Context
from ledger.passes.pass_state import Flow, Mode, Pass, PassOrigin
from ledger.passes.recent_rows import LARGE_BATCH, Counted, with_verdict


class Counter:
    """Knows where a loader stands, and keeps that in line with the clock.

    A row is written before the cursor moves, so a write that fails moves nothing. There is no lock here: `Guard`
    makes one call at a time. Python runs a signal handler, which may raise, only at a call or in a loop. So what
    changes together is assigned with no call between.
    """

    def __init__(self, context: Context) -> None:
        self.cursor = context.schedule.first_cursor
        self.step_start: Cursor | None = None
        """The cursor before the first batch of the latest step."""
        self.is_resuming = False
        """Whether the next pass goes on from the cursor, instead of starting an epoch."""
        self.mode = Mode.CLOCK
        self.open: deque[Pass] = deque()
        """The passes that are open or drained. There are several if something reads ahead past an epoch's end."""
        self.turns: deque[Turn] = deque()
        """The clock's for the batches that have left the loader and are not counted yet."""
        self.live: Pass | None = None
        """The pass that the cursor is in, or was in last."""
        self.received: Counted | None = None
        """The batch that the loop has now."""
        self.empty_rest: Pass | None = None
        """The first pass after a load, if it found that the saved epoch had no batch left."""
        self._setup, self._schedule, self._writer = context.setup, context.schedule, context.writer
        self._clock, self._rows, self._epochs = context.clock, context.rows, context.epochs
        self._readahead, self._diagnostics, self._pace = context.readahead, context.diagnostics, context.pace

    # Questions.

    @property
    def follows_optimizer(self) -> bool:
        return self.mode is Mode.CLOCK and not (self._setup.declares_steps or self._clock.counts_batches)

    @property
    def batches_per_step(self) -> int:
        return self._clock.batches_per_step if self.follows_optimizer else self._setup.accumulate

    @property
    def newest(self) -> Pass | None:
        return self.open[-1] if self.open else self.live

    @property
    def is_iterating(self) -> bool:
        """Whether the loop still holds the iterator of the latest pass."""
        return (newest := self.newest) is not None and not newest.is_left

    def standing(self) -> Cursor:
        """The cursor that the user sees."""
        return self.cursor if self._epochs.epoch is None else self._epochs.standing(self.cursor)

    def next_start(self) -> Cursor:
        """Where the next pass starts, if nothing is taken back."""
        goes_on = self.is_resuming or self.cursor.phase == "fresh"
        return self._epochs.apply(self.cursor if goes_on else self._schedule.next_pass(self.cursor))

    def cursor_in(self, pass_: Pass) -> Cursor:
        return self.cursor if pass_.has_begun else pass_.start

    def oldest_pending(self) -> tuple[BatchInfo, BatchRow] | None:
        """The batch that the next count is for."""
        for pass_ in self.open:
            for batch in pass_.pending:
                if not batch.failed:
                    return batch, self._schedule.row(batch, self.cursor_in(self.open[0]))
        return None

    def has_logged(self, name: str) -> bool:
        """Whether the batch that the loop has now has a value of that name."""
        return self.received is not None and name in (self.received.values or ())

    # Moving on.

    def deliver(self, pass_: Pass, has_gradients: bool = True, operations: int = 0, trace: Any = None) -> None:
        """The oldest requested batch leaves the loader. It is counted now, or else waits in `pending`."""
        requested, turns = pass_.queue.requested, self.turns
        if pass_.deferred:
            if len(pass_.pending) >= MOST_AHEAD:
                raise refusals.never_counted()
            pass_.queue.move_oldest(pass_.pending)
            return
        if pass_.flow is not Flow.OPEN:  # another thread or a signal handler came between, while the batch was loading
            raise refusals.out_of_date()
        # A batch whose row could not be written comes again, and has its turn already.
        if not (requested[0].failed or (turns and len(turns) > sum(other.undelivered for other in self.open))):
            turns += (self._clock.batch(requested[0].last, has_gradients, operations, trace),)
            self._pace.note_batch(pass_)
        if self._clock.revisions.first is not None or len(turns) > 1 or self.open[0] is not pass_:
            self.follow_clock()
        if self.open[0] is pass_ and not pass_.pending and (requested[0].failed or turns[0].is_received):
            self.count(pass_, requested)
        else:
            pass_.queue.move_oldest(pass_.pending)

    def count(self, pass_: Pass, waiting: deque[BatchInfo]) -> None:
        """The loop receives the oldest of the waiting batches, or goes on without it if it failed to load."""
        if not pass_.has_begun:
            self._begin(pass_)
        batch, before = waiting[0], self.cursor
        if batch.skipped:  # they stay counted if the batch's own row fails
            waiting[0], self.cursor = replace(batch, skipped=()), self._write_skipped(batch.skipped)
            batch = waiting[0]
        cursor, writer, turns, follows_optimizer = self.cursor, self._writer, self.turns, self.follows_optimizer
        row, turn = self._schedule.row(batch, cursor), turns[0] if turns and not batch.failed else None
        if turn is not None:
            row = with_verdict(row, turn, follows_optimizer)
        elif follows_optimizer and self._clock.has_optimizer:
            row = replace(row, ends_step=False, last_in_step=False)
        after = cursor.after(batch, row)
        if follows_optimizer and after.microbatch:  # only the optimizer ends such a step, and no epoch's end does
            after = replace(after, microbatch=0)
        if not writer.used:
            writer.copy_skips(self._schedule.inherited_skips(cursor))
        if batch.failed:
            self._rows.clear()  # its row cannot be written anew, and so those before it stand too
            writer.skips([(batch, row, cursor.batches_skipped)])
            counted, pass_.is_used, pass_.earlier = None, True, None
        else:
            counted = Counted(batch, row, writer.batch(batch, row), turn, pass_, cursor)
            self._rows.batches += (counted,)
        self.cursor, self.received = after, counted
        del waiting[0]
        if turn is not None:
            del turns[0]
        pass_.counted += 1
        if batch.indices.size > LARGE_BATCH:
            self._rows.bound_memory(batch.indices.size)
        if not before.microbatch:
            self.step_start = before
        if self._epochs.epoch is not None:
            self._epochs.note_batch(cursor.epoch)
        if not pass_.is_marked and _is_no_peek(pass_, batch):
            self.confirm(pass_)
        if pass_.is_marked or not pass_.is_no_peek:
            self._diagnostics.batch_counted(after, pass_.is_marked)

    def _write_skipped(self, batches: Sequence[BatchInfo]) -> Cursor:
        """Returns the cursor after them."""
        cursor = self.cursor
        numbered = enumerate(batches, cursor.batches_skipped)
        self._writer.skips((batch, self._schedule.row(batch, cursor), seq) for seq, batch in numbered)
        return cursor.after_skipping(batches, self.batches_per_step)

    def _begin(self, pass_: Pass) -> None:
        """Move the cursor into the pass."""
        before, start = self.cursor, pass_.start
        if pass_.origin is PassOrigin.CHAINED:  # it was planned before the last pass was counted
            start = replace(
                start,
                step=before.step,
                microbatch=before.microbatch,
                serial=before.serial,
                passes=before.passes,
                batches_skipped=before.batches_skipped,
                steps_to_skip=before.steps_to_skip,
            )
        pass_.start = replace(start, next_order=None if before.next_order is start.order else before.next_order)
        self._epochs.note_reached(start.epoch)
        self.cursor, self.live, self.is_resuming, pass_.has_begun = pass_.start, pass_, False, True

    def confirm(self, pass_: Pass) -> None:
        """The pass is no peek."""
        pass_.is_no_peek, clock = True, self._clock
        if clock.pass_has_work or pass_.deferred or pass_.start.passes or (pass_.is_used and pass_.counted > 1):
            self._diagnostics.warn_of_restart()
        # One rank may make a side pass alone, so rank 0 is not asked to compare those.
        may_be_side_pass = clock.expects_work and not (clock.pass_has_work or pass_.deferred or pass_.earlier is None)
        if not (pass_.is_marked or may_be_side_pass):
            pass_.is_marked = True
            self._diagnostics.pass_confirmed(pass_)

    def keep(self, pass_: Pass) -> None:
        """The pass stays in the history, whatever happens."""
        pass_.earlier = None
        self.confirm(pass_)
        self._rows.keep_values()

    def end(self) -> None:
        """End the oldest open pass, and move the cursor to the start of the next."""
        pass_ = self.open[0]
        if not pass_.has_begun:
            self._begin(pass_)
        if pass_.deferred and self.mode is Mode.CLOCK:
            self._clock.run_out()
            self.revise_rows()
        self._epochs.note_reached(self.cursor.epoch)
        if pass_.queue.trailing:
            self.cursor = self._write_skipped(pass_.queue.trailing)
        elif pass_.counted:
            self._rows.note_late_end(pass_)
        elif pass_.origin is PassOrigin.RESUMED and pass_.start.phase != "fresh":
            self.empty_rest = pass_
        self.open.popleft()
        pass_.flow = Flow.ENDED
        pass_.queue.release()
        self._writer.end_pass()
        self._diagnostics.ran_dry(self.cursor)
        self.cursor, self.received = self._schedule.next_pass(replace(self.cursor, phase="done")), None
        self.level()
        self.confirm(pass_)
        self._epochs.note_pass_ended()

    def end_epoch(self) -> None:
        """The epoch of a framework or of `ledger.zip` is over. Batches that it did not count are given up."""
        head = self.open[0] if self.open else None
        if head is not None and not head.pending and (head.flow is Flow.DRAINED or self.cursor.phase == "done"):
            self.end()
        elif self.cursor.phase != "fresh":
            if self.live is not None:
                self.keep(self.live)
            self.cursor, self.is_resuming = self._schedule.next_pass(self.cursor), False
            self._writer.end_pass()
        self.abandon()

    def abandon(self) -> None:
        """Give up the open passes, with their pending batches."""
        while self.open:
            pass_ = self.open.popleft()
            pass_.flow = Flow.ABANDONED
            pass_.queue.release()
            if pass_.pending:
                self._readahead.lose_batches(pass_.consumer)
        self.turns.clear()
        self.received = None

    def level(self) -> None:
        """Between two passes, take on the counts of a rank whose pass was longer."""
        self.cursor = self._schedule.level(self.cursor)

    def amend(self, **changes: Any) -> None:
        """Change what the cursor holds for later, such as the steps to skip."""
        self.cursor = replace(self.cursor, **changes)

    # Moving back.

    def move_back(self, cursor: Cursor, is_resuming: bool) -> None:
        """Stand there, before any pass."""
        self.cursor, self.is_resuming, self.live = cursor, is_resuming, None

    def reopen(self, ended: Pass) -> None:
        """It was something that reads ahead, and not the loop, that reached the pass's end."""
        ended.flow = Flow.DRAINED
        self._writer.reopen_pass()
        self.open.appendleft(ended)

    def uncount(self) -> None:
        """The latest batch that was counted has only gone to something that reads ahead."""
        counted = self._rows.take_back_last(heir=self._rows.with_turn(self._clock.current))
        pass_, now = counted.pass_, self.cursor
        if pass_.flow is Flow.ENDED:
            self.reopen(pass_)
        for later in self.open:
            if later is not pass_ and later.start.serial > counted.row.serial:
                later.has_begun, later.origin, later.earlier = False, PassOrigin.CHAINED, None
        pass_.pending.appendleft(counted.batch)
        pass_.counted -= 1
        if counted.turn is not None:
            self.turns.appendleft(counted.turn)
        self.cursor = replace(counted.before, steps_to_skip=now.steps_to_skip, next_order=now.next_order)
        self.live, self.received = pass_, None

    # Following the clock.

    def backward(self, thread: Hashable, evidence: Evidence | None, operations: int = 0) -> None:
        self._clock.backward(thread, evidence, self._pace.is_latest, operations)
        self.follow_work()

    def step(self, thread: Hashable, optimizer: Hashable) -> None:
        self._clock.step(thread, optimizer, self._pace.is_latest)
        self.follow_work()
        if self._clock.counts_batches and not self._setup.declares_steps:
            self._diagnostics.warn_of_own_count()

    def follow_work(self) -> None:
        self.follow_clock()
        live, clock = self.live, self._clock
        if live is None or not clock.pass_has_work or (live.is_marked and clock.trains):
            return
        if clock.pass_has_step and not live.is_no_peek:
            self._writer.keep()
        if clock.pass_has_step or live.is_no_peek:
            self.confirm(live)

    def follow_clock(self) -> None:
        """Count the batches that the loop has by now, and correct what the clock has come to see otherwise."""
        clock, recent, turns = self._clock, self._rows.batches, self.turns
        while recent and (turn := recent[-1].turn) is not None and not turn.is_received:
            self.uncount()
        if clock.revisions.first is not None:
            self.revise_rows()
        while self.open and not (head := self.open[0]).deferred:
            if head.pending and (head.pending[0].failed or (turns and turns[0].is_received)):
                self.count(head, head.pending)
            elif head.flow is Flow.DRAINED and not head.pending and self._has_loop_left(head):
                self.end()
            else:
                break
        if (turn := clock.current) is not None and (self.received is None or self.received.turn is not turn):
            self.received = self._rows.with_turn(turn) or self.received

    def _has_loop_left(self, drained: Pass) -> bool:
        if drained is self.open[-1]:
            return not self._clock.awaits_work
        return bool(self.turns) and self.turns[0].is_received

    def revise_rows(self) -> None:
        if (first := self._clock.revisions.first) is not None:
            shift = self._rows.revise(first, self.follows_optimizer)
            self.cursor, self._clock.revisions.first = replace(self.cursor, step=self.cursor.step + shift), None
            for pass_ in self.open:
                if not pass_.has_begun:
                    pass_.start = replace(pass_.start, step=pass_.start.step + shift)

    def lose_sight_of_work(self) -> None:
        """The loop's work calls no hook from now on, so the loader goes on like one without gradient work."""
        self._clock.forget_work()
        self.follow_clock()


def _is_no_peek(pass_: Pass, batch: BatchInfo) -> bool:
    # An epoch's only batch is training. The only one left of a resumed epoch may be a peek like any other.
    whole_epoch = batch.last and pass_.start.phase == "fresh"
    return pass_.counted > 1 or whole_epoch or batch.failed or pass_.origin is PassOrigin.CHAINED
