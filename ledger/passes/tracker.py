"""The rules for the user's calls: starting a pass, logging, saving and skipping."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from msgspec.structs import replace

from ledger.order.cursor import Cursor
from ledger.passes import refusals
from ledger.passes.batch_queue import BatchQueue
from ledger.passes.clock import Clock
from ledger.passes.context import Context
from ledger.passes.counting import Counter
from ledger.passes.declared import DeclaredCounts
from ledger.passes.pass_state import Earlier, Flow, Mode, Pass, PassOrigin
from ledger.passes.rhythm import Rhythm
from ledger.passes.side_passes import SidePasses

_MOST_PEEKS = 10


class PassTracker:
    """Each method is one thing that can happen to a loader."""

    def __init__(self, context: Context, counter: Counter, side_passes: SidePasses, declared: DeclaredCounts) -> None:
        self._counter, self._side_passes, self._declared = counter, side_passes, declared
        self._setup, self._plan, self._schedule = context.setup, context.plan, context.schedule
        self._writer, self._rows, self._clock = context.writer, context.rows, context.clock
        self._epochs, self._readahead, self._pace = context.epochs, context.readahead, context.pace
        self._diagnostics = context.diagnostics
        self._peeks_in_a_row = 0

    # Questions.

    @property
    def has_trained(self) -> bool:
        """Whether batches were counted since the start or the last load, a peek aside."""
        return self._counter.live is not None and self._side_passes.peek() is None

    def coming_start(self) -> Cursor:
        """Where a pass would start if it were opened now."""
        peek = self._side_passes.peek()
        return self._counter.next_start() if peek is None else peek.start

    def running_cursor(self) -> Cursor | None:
        """Where the pass under way stands. None if there is none, or if the loop has left it."""
        counter = self._counter
        if not counter.open or self._readahead.was_left((head := counter.open[0]).consumer):
            return None
        is_awaited = self._readahead.track is not None or (head.deferred and head.pending and head.counted)
        return counter.cursor_in(head) if counter.is_iterating or is_awaited else None

    def has_batches_on_their_way(self, after: Pass | None, thread: Hashable) -> bool:
        """Whether a pass that opens now queues behind one whose batches the loop has not all had."""
        return any(pass_.pending for pass_ in self._counter.open) and self.is_read_past(after, thread)

    def is_read_past(self, after: Pass | None, thread: Hashable) -> bool:
        """Whether the caller has read the latest pass to its end ahead of the loop, and goes on to the next."""
        counter = self._counter
        if not counter.open or (newest := counter.open[-1]).flow is not Flow.DRAINED:
            return False
        if newest.deferred:
            return self._declared.is_read_past(newest, after)
        is_over = self._side_passes.is_side_pass(newest) and not (newest.is_endless or self._clock.is_threaded)
        return not is_over and self._clock.is_read_on_by(thread)

    # A pass.

    def open(self, iterator: object, after: Pass | None, thread: Hashable, is_endless: bool = False) -> Pass:
        """The first batch of a pass is asked for. `after` is the pass before it in `forever`, which `is_endless`."""
        counter, earlier = self._counter, None
        self._side_passes.settle()
        newest = counter.open[-1] if counter.open else None
        if newest is not None and self.is_read_past(after, thread):
            start, origin = self._start_behind(newest), PassOrigin.CHAINED
        else:
            self._epochs.turn = None if is_endless else self._epochs.turn
            clock = self._leave_passes(thread, follows_on=after is not None)
            counter.level()
            start = counter.next_start()
            origin = PassOrigin.CHAINED if after else PassOrigin.RESUMED if counter.is_resuming else PassOrigin.NEW
            earlier = None if after else Earlier(counter.cursor, counter.is_resuming, clock, self._writer.seq)
        pass_ = Pass(
            start=start,
            origin=origin,
            deferred=self._declared.defers_next_pass(newest, after),
            queue=BatchQueue(self._plan.batches(start), start, counter.batches_per_step),
            consumer=self._readahead.new_consumer(),
            iterator=weakref.ref(iterator),
            is_chosen=self._epochs.epoch is not None,
            earlier=earlier,
            is_endless=is_endless,
        )
        self._side_passes.note_opened(pass_)
        if origin is PassOrigin.CHAINED and not pass_.deferred:
            self._clock.begin_pass(thread, follows_on=True)
        counter.open.append(pass_)
        return pass_

    def _start_behind(self, newest: Pass) -> Cursor:
        """The start of a pass that queues behind one whose batches are not all counted. The counts are added later."""
        start, order = self._schedule.next_pass(replace(newest.start, phase="done")), self._counter.cursor.next_order
        return replace(
            start if newest.next_epoch is None else start.starting(newest.next_epoch),
            steps_to_skip=newest.queue.steps_left_to_skip,
            order=None if any(pass_.start.order is order for pass_ in self._counter.open) else order,
            next_order=None,
        )

    def _leave_passes(self, thread: Hashable, follows_on: bool) -> Clock:
        """Settle what the last pass was, and refuse a new one if the record could be wrong.

        Returns the clock as it stood between the two.
        """
        counter = self._counter
        never_counted, objection = self._declared.never_counted(), self._declared.objection_to_new_pass()
        was_peek, between = self._side_passes.make_way(), self._clock.copy()
        self._rows.forget_before(between.first_open_turn)
        if counter.mode is Mode.CLOCK and not follows_on:
            self._clock.begin_pass(thread, is_counted=self._readahead.in_prefetcher())
            counter.revise_rows()
        if objection is not None:
            raise objection
        is_stuck = never_counted or (was_peek and not self._clock.expects_work and not between.pass_has_work)
        self._peeks_in_a_row = self._peeks_in_a_row + 1 if is_stuck else 0
        if self._peeks_in_a_row >= _MOST_PEEKS - 1:
            self._peeks_in_a_row = 0
            raise refusals.too_many_peeks(_MOST_PEEKS)
        return between

    def exhaust(self, pass_: Pass, operations: int = 0) -> None:
        """The pass's iterator has no more batches."""
        if pass_.flow is Flow.OPEN and pass_.pending and not pass_.queue.trailing:
            pass_.pending[-1] = pass_.pending[-1].with_late_end()
        if pass_.flow is Flow.OPEN and pass_.deferred:
            self._declared.run_out(pass_)
        elif pass_.flow is Flow.OPEN:
            self._pace.note_end(pass_)
            self._side_passes.run_out(pass_, operations)

    # The batch that the loop has.

    def look(self) -> None:
        """The loop asks about it."""
        counter = self._counter
        self._side_passes.settle()
        if counter.open and not counter.open[-1].deferred and not self._clock.pass_has_work:
            self._clock.look()
            counter.follow_clock()

    def ask(self, operations: int, is_again: bool = False) -> None:
        """The loop logs or looks, once it has trained in this pass."""
        self._clock.ask(operations, is_again)
        self._counter.follow_clock()

    def log(self, values: Mapping[str, Any], operations: int = 0) -> None:
        counter = self._counter
        if not self._clock.pass_has_work:
            self.look()
        if counter.turns:
            self.ask(operations, is_again=any(map(counter.has_logged, values)))
        if counter.received is None:
            raise refusals.nothing_to_log_for()
        self._rows.log(counter.received, values, is_unsure=self._clock.trains and not self._clock.pass_has_work)
        self._side_passes.note_training()
        self._use()

    def save(self, bookmark_at: Callable[[Cursor], bytes | None]) -> None:
        """A state is about to be made. `bookmark_at` gives what the run has to note for it, if anything."""
        self._side_passes.settle()
        self._declared.check_save()
        self._clock.conclude()
        self._counter.revise_rows()
        trained, recent = self._side_passes.trained_cursor(), reversed(self._rows.batches)
        last = next((counted.row for counted in recent if counted.row.serial < trained.serial), None)
        if last is not None and (bookmark := bookmark_at(trained)) is not None:
            self._writer.bookmark(last, bookmark)
        self._counter.level()
        self.keep_saved()
        if last is not None and (start := self._side_passes.start_in_doubt()) is not None:
            self._writer.note_doubt(last, start.step)

    def keep_saved(self) -> None:
        if self._side_passes.trained_cursor().serial == self._counter.cursor.serial:
            self._use()

    def _use(self) -> None:
        """The loop has used what it received. Without gradient work, only that tells it from a peek. But other ranks
        may not have made this call, and all must agree."""
        counter = self._counter
        if (live := counter.live) is None:
            return
        self._writer.keep()
        if live.is_used and live.is_marked and live.counted > 2:
            return
        live.is_used = True
        if live.is_no_peek or not self._setup.has_peers:
            counter.confirm(live)

    # The other calls.

    def skip(self, steps: int) -> None:
        counter = self._counter
        self._side_passes.settle()
        if any(pass_.pending and self._was_left(pass_) for pass_ in counter.open):
            counter.abandon()
        if any(pass_.pending and pass_.deferred for pass_ in counter.open):
            raise refusals.cannot_skip_read_ahead()
        running = counter.open[-1] if counter.open else None
        if running is not None and running.queue.requested and running.queue.requested[0].failed:
            counter.deliver(running)
        counter.amend(steps_to_skip=counter.cursor.steps_to_skip + steps)
        if running is not None:
            # The start gets them too, so that they hold if this pass turns out to be a peek.
            running.start = replace(running.start, steps_to_skip=running.start.steps_to_skip + steps)
            running.queue.skip_anew(counter.cursor_in(running), counter.batches_per_step)

    def _was_left(self, pass_: Pass) -> bool:
        return self._readahead.was_left(pass_.consumer) if pass_.deferred else pass_.is_left

    def restore(self, cursor: Cursor, rhythm: Rhythm | None, thread: Hashable) -> None:
        """A state was loaded."""
        counter = self._counter
        self._forget_passes()
        self._epochs.clear()
        self._clock.start_anew(rhythm, thread)
        counter.move_back(cursor, True)
        counter.step_start, counter.empty_rest, self._peeks_in_a_row = None, None, 0

    def conclude(self) -> None:
        """The job's work is over."""
        self._side_passes.conclude()
        self._clock.end()
        self._counter.revise_rows()

    def close(self) -> bool:
        """Give up the open passes. Returns whether a whole one was never counted."""
        was_never_counted = self._declared.was_never_counted()
        self._forget_passes()
        return was_never_counted

    def _forget_passes(self) -> None:
        self._counter.abandon()
        self._rows.clear()
        self._side_passes.forget()
