"""The rules for passes: which event of `passes.py` each call is, and how it moves the position."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from ledger.loader import refusals
from ledger.loader.batch_queue import BatchQueue
from ledger.loader.passes import (
    COMMIT,
    FLOW,
    IN_DOUBT,
    MODE,
    REVERSIBLE,
    Commit,
    CommitEvent,
    Flow,
    FlowEvent,
    Mode,
    ModeEvent,
    Pass,
    PassOrigin,
)
from ledger.order.batches import BatchInfo, BatchRow
from ledger.order.position import BatchOrder, Position

if TYPE_CHECKING:
    from ledger.loader.diagnostics import Diagnostics
    from ledger.loader.epochs import EpochRequests
    from ledger.loader.plan import Plan
    from ledger.loader.readahead import ReadAhead
    from ledger.recording.writer import RowWriter

_MOST_PEEKS = 10
_MOST_PENDING = 4096
_MOST_UNDONE = 256


class PassTracker:
    """Knows where a loader stands. It is the only code that moves the position or changes a `Pass`.

    Each method is one thing that can happen to a loader. A row is written before the position moves, so a write
    that fails moves nothing. The tracker has no lock: `Session` makes one call at a time. Python runs a signal
    handler, which may raise, only at a call or in a loop. So what changes together is assigned with no call between.
    """

    def __init__(
        self,
        plan: "Plan",
        writer: "RowWriter",
        epochs: "EpochRequests",
        readahead: "ReadAhead",
        diagnostics: "Diagnostics",
    ) -> None:
        self.position = plan.first_position
        self.step_start: Position | None = None
        """The position before the first batch of the latest step."""
        self.mode = Mode.DIRECT
        self._plan, self._writer, self._epochs = plan, writer, epochs
        self._readahead, self._diagnostics = readahead, diagnostics
        self._open: deque[Pass] = deque()
        """The passes that are open or drained. There are several if something reads ahead past an epoch's end."""
        self._live: Pass | None = None
        """The pass that the position is in, or was in last."""
        self._received: tuple[BatchInfo, BatchRow] | None = None
        """The batch that the loop has now."""
        self._logged: tuple[object, set[str]] = None, set()
        """What `_received` was at the latest `log`, and the names that were logged for it."""
        self._resuming = False
        """Whether the next pass goes on from the position, instead of starting an epoch."""
        self._empty_rest: Pass | None = None
        """The first pass after a load, if it found that the saved epoch had no batch left."""
        self._peeks_in_a_row = 0

    # Questions.

    @property
    def received(self) -> tuple[BatchInfo, BatchRow] | None:
        return self._received

    def has_logged(self, name: str) -> bool:
        """Whether the batch that the loop has now has a value of that name."""
        return self._logged[0] is self._received and name in self._logged[1]

    def standing(self) -> Position:
        """The position that the user sees, and that a state holds."""
        return self.position if self._epochs.epoch is None else self._epochs.standing(self.position)

    def next_start(self) -> Position:
        """Where the next pass starts, if nothing is taken back."""
        goes_on = self._resuming or self.position.phase == "fresh"
        return self._epochs.apply(self.position if goes_on else self._plan.next_pass(self.position))

    def peek(self) -> Pass | None:
        """The pass that a new one would take back."""
        lone = self._lone_batch()
        if lone is None or not self._epochs.allows_peek(lone.start):
            return None
        # Unlike `log`, an optimizer's step is taken by all ranks, so they can go by it.
        moves_on = self._plan.has_peers and self._epochs.asks_for_other_than(lone.start.epoch)
        return None if moves_on and self._diagnostics.optimizer_has_stepped else lone

    def _lone_batch(self) -> Pass | None:
        live = self._live
        return live if live is not None and live.commit in IN_DOUBT and live.counted == 1 else None

    @property
    def has_passes(self) -> bool:
        return bool(self._open) or self._live is not None

    @property
    def has_trained(self) -> bool:
        """Whether batches were counted since the start or the last load, a peek aside."""
        return self._live is not None and self.peek() is None

    def running_position(self, is_iterating: bool) -> Position | None:
        """Where the pass under way stands. None if there is none, or if the loop has left it."""
        head = self._open[0] if self._open else None
        waits = self._readahead.track is not None or (head is not None and head.pending and head.counted)
        left = head is None or not (is_iterating or waits) or self._readahead.was_left(head.reader)
        return None if head is None or left else self.position_in(head)

    def position_in(self, one: Pass) -> Position:
        return one.start if one.commit is Commit.UNSTARTED else self.position

    def oldest_pending(self) -> tuple[BatchInfo, BatchRow] | None:
        """The batch that the next count is for."""
        for one in self._open:
            for batch in one.pending:
                if not batch.failed:
                    return batch, self._plan.row(batch, self.position_in(self._open[0]))
        return None

    def _never_counted(self) -> Pass | None:
        """The oldest open pass, if batches have left it and nobody has counted any."""
        head = self._open[0] if self._open else None
        return head if head is not None and head.pending and not head.counted else None

    # Applying the tables.

    def change_mode(self, event: ModeEvent) -> None:
        self.mode = MODE[self.mode][event]

    def _flow(self, one: Pass, event: FlowEvent) -> None:
        one.flow = FLOW[one.flow][event]

    def _commit(self, one: Pass, event: CommitEvent) -> None:
        before, one.commit = one.commit, COMMIT[one.commit][event]
        if one.commit not in REVERSIBLE:
            one.undo.clear()
        if before in IN_DOUBT and one.commit in (Commit.CONFIRMED, Commit.SAVED, Commit.FINAL):
            self._diagnostics.pass_confirmed(one)

    # Starting a pass.

    def open(self, after: Pass | None) -> Pass:
        """The first batch of a pass is asked for. `after` is the pass before it in `forever`."""
        readahead, newest = self._readahead, self._open[-1] if self._open else None
        if newest is not None and self._is_read_past(newest, after):
            start, origin = self._start_behind(newest), PassOrigin.CHAINED
        else:
            self._leave_passes()
            start = self.next_start()
            self._diagnostics.check_start(start)
            self._diagnostics.check_first_epoch(is_chosen=self._epochs.epoch is not None)
            origin = PassOrigin.CHAINED if after else PassOrigin.RESUMED if self._resuming else PassOrigin.NEW
        deferred = (
            self.mode is not Mode.DIRECT
            or readahead.in_prefetcher()
            or (newest is not None and readahead.is_background_thread_of(newest.reader))
            or (after is not None and after.deferred)
        )
        queue = BatchQueue(self._plan.batches(start), start, self._plan.accumulate)
        is_chosen = self._epochs.epoch is not None
        self._open.append(Pass(start, origin, deferred, queue, readahead.new_reader(), is_chosen))
        return self._open[-1]

    def _is_read_past(self, one: Pass, after: Pass | None = None) -> bool:
        """Whether the caller has read that pass to its end ahead of the loop, and goes on to the next."""
        drained = one.deferred and one.flow is Flow.DRAINED
        return drained and (one is after or self._readahead.is_prefetcher_of(one.reader))

    def has_batches_on_their_way(self, after: Pass | None) -> bool:
        """Whether a pass that opens now queues behind one whose batches the loop has not all had."""
        return any(one.pending for one in self._open) and self._is_read_past(self._open[-1], after)

    def _start_behind(self, newest: Pass) -> Position:
        """The start of a pass that queues behind one whose batches are not all counted. `_begin` adds the counts."""
        start, order = self._plan.next_pass(replace(newest.start, phase="done")), self.position.next_order
        return replace(
            start if newest.next_epoch is None else start.starting(newest.next_epoch),
            steps_to_skip=newest.queue.steps_left_to_skip,
            order=None if any(one.start.order is order for one in self._open) else order,
            next_order=None,
        )

    def _leave_passes(self) -> None:
        """The loop starts a new pass: settle what the last one was, and refuse if the record could be wrong."""
        never_counted = self._never_counted()
        unaccounted = self._was_never_counted()
        in_doubt = self._batches_in_doubt()
        self._abandon()
        if (peek := self.peek()) is not None:
            self._diagnostics.taking_back(peek, self._peeks_in_a_row)
            self._undo(peek)
            self._commit(peek, CommitEvent.RETRACT)
        elif self._live is not None:
            self._commit(self._live, CommitEvent.CONFIRM)
        if unaccounted:
            raise refusals.never_counted()
        if in_doubt:
            raise refusals.left_uncounted(in_doubt)
        self._diagnostics.new_pass(None if self._live is None else self.position)
        if self._live is not None and self.mode is not Mode.FRAMEWORK and self._epochs.epoch is None:
            self._diagnostics.pass_left(self._live, self.position)
        self._peeks_in_a_row = self._peeks_in_a_row + 1 if peek or never_counted else 0
        if self._peeks_in_a_row >= _MOST_PEEKS - 1:
            self._peeks_in_a_row = 0
            raise refusals.too_many_peeks(_MOST_PEEKS)

    def _was_never_counted(self) -> bool:
        """Whether a whole pass has left the loader, and nobody counted a batch. A framework may do that to look."""
        head = self._never_counted()
        return head is not None and head.flow is Flow.DRAINED and self.mode is not Mode.FRAMEWORK

    def _batches_in_doubt(self) -> int:
        """The pending batches of a drained pass, unless it is certain that they will never arrive.

        After a `break` they do not arrive, and behind a prefetcher that reads on they do. Only the loop's own
        `track`, or a framework, knows which it is.
        """
        newest = self._open[-1] if self._open else None
        if newest is None or newest.flow is not Flow.DRAINED or self.mode is Mode.FRAMEWORK:
            return 0
        unsure = newest.reader.track is None or self._readahead.is_background_thread_of(newest.reader)
        return newest.undelivered if unsure else 0

    def _abandon(self) -> None:
        while self._open:
            one = self._open.popleft()
            self._flow(one, FlowEvent.ABANDON)
            one.queue.release()
            if one.pending:
                self._readahead.lose_batches(one.reader)
        self._received = None

    def _begin(self, one: Pass) -> None:
        """Move the position into the pass."""
        before, start = self.position, one.start
        if one.origin is PassOrigin.CHAINED:  # it was planned before the last pass was counted
            start = replace(
                start,
                step=before.step,
                microbatch=before.microbatch,
                serial=before.serial,
                passes=before.passes,
                batches_skipped=before.batches_skipped,
                steps_to_skip=before.steps_to_skip,
            )
        one.start = replace(start, next_order=None if before.next_order is start.order else before.next_order)
        self._epochs.note_reached(start.epoch)
        one.commit = COMMIT[one.commit][CommitEvent.BEGIN]
        self.position, self._live, self._resuming = one.start, one, False

    def _undo(self, one: Pass) -> None:
        """Take back the pass's rows, and move the position to its start."""
        self._epochs.note_retracted(one.start.epoch)
        self._diagnostics.pass_taken_back()
        self._writer.retract([row for _, row in one.undo])
        self.position = replace(one.start, next_order=self.position.next_order)
        self._resuming, self._live, self._received = one.origin is PassOrigin.RESUMED, None, None

    # Counting batches.

    def deliver(self, one: Pass) -> None:
        """The oldest requested batch leaves the loader. It is counted now, or else waits in `pending`."""
        if one.deferred:
            if len(one.pending) >= _MOST_PENDING:
                raise refusals.never_counted()
            one.queue.move_oldest(one.pending)
        elif one.flow is Flow.OPEN:
            self._count(one, one.queue.requested)
        else:  # another thread or a signal handler came between, while the batch was loading
            raise refusals.out_of_date()

    def _count(self, one: Pass, waiting: deque[BatchInfo]) -> None:
        """The loop receives the oldest of the waiting batches, or goes on without it if it failed to load."""
        if one.commit is Commit.UNSTARTED:
            self._begin(one)
        batch, before = waiting[0], self.position
        if batch.skipped:  # they stay counted if the batch's own row fails
            waiting[0], self.position = replace(batch, skipped=()), self._write_skipped(batch.skipped)
        position, writer = self.position, self._writer
        row = self._plan.row(batch, position)
        self._diagnostics.before_batch(position, batch, row, one.deferred and one.reader.track is None)
        after = position.after(batch, row)
        if not writer.used:
            writer.copy_skips(self._plan.inherited_skips(position))
        if batch.failed:
            writer.skips([(batch, row, position.batches_skipped)])
        else:
            row_id = writer.batch(batch, row)
        self.position, self._received = after, None if batch.failed else (batch, row)
        del waiting[0]
        one.counted += 1
        if not before.microbatch:
            self.step_start = before
        if self._epochs.epoch is not None:
            self._epochs.note_batch(position.epoch)
        self._diagnostics.batch_counted(one, position, self.position)
        if one.commit not in REVERSIBLE:
            return
        if batch.failed or one.counted > _MOST_UNDONE:
            self._commit(one, CommitEvent.FINALIZE)
            return
        one.undo.append((batch, row_id))
        if one.commit in IN_DOUBT and _is_no_peek(one, batch):
            self._commit(one, CommitEvent.CONFIRM)

    def _write_skipped(self, batches: Sequence[BatchInfo]) -> Position:
        """Returns the position after them."""
        position = self.position
        numbered = enumerate(batches, position.batches_skipped)
        self._writer.skips((batch, self._plan.row(batch, position), seq) for seq, batch in numbered)
        return position.after_skipping(batches, self._plan.accumulate)

    def _count_failed(self, one: Pass) -> None:
        while one.pending and one.pending[0].failed:
            self._count(one, one.pending)

    def count_oldest(self) -> None:
        """A batch comes out of `track`, or `advance` is called: the loop has the oldest pending batch."""
        self._readahead.note_count()
        newest = self._open[-1] if self._open else self._live
        if newest is not None and not newest.deferred:
            self._defer(newest)
        while self._open:
            head = self._open[0]
            self._readahead.hand_to_track(head.reader)
            self._count_failed(head)
            if head.pending:
                self._count(head, head.pending)
                return
            if len(self._open) == 1:
                break
            self._end()
        raise refusals.nothing_to_count()

    def _defer(self, early: Pass) -> None:
        """Something read ahead before `track` or `advance` was first called. What it took has not arrived."""
        if CommitEvent.DEFER not in COMMIT[early.commit] or early.origin is PassOrigin.CHAINED:
            raise refusals.too_late_to_track()
        if early.commit is not Commit.UNSTARTED:
            self._undo(early)
        early.pending.extend(batch for batch, _ in early.undo)
        early.counted, early.deferred = 0, True
        self._commit(early, CommitEvent.DEFER)
        if early.flow is Flow.ENDED:
            self._flow(early, FlowEvent.REOPEN)
            self._writer.reopen_pass()
            self._open.append(early)

    # Ending a pass.

    def exhaust(self, one: Pass) -> None:
        """The pass's iterator has no more batches."""
        if one.flow is not Flow.OPEN:
            return
        self._flow(one, FlowEvent.EXHAUST)
        if not one.deferred or self._loop_is_at_end_of(one):
            self._end()

    def _loop_is_at_end_of(self, one: Pass) -> bool:
        # A framework and `track` say so themselves. A thread that reads ahead gets to the end while the loop is
        # still at work on the last batch.
        if self.mode is Mode.FRAMEWORK or self._readahead.track is not None:
            return False
        return len(self._open) == 1 and not one.pending and self._readahead.on_loop_thread()

    def end_track(self) -> None:
        """What `track` reads from has run out."""
        while self._open and (head := self._open[0]).flow is Flow.DRAINED:
            if head.undelivered:
                raise refusals.dropped_by_prefetcher(head.undelivered)
            self._count_failed(head)
            self._end()

    def _end(self) -> None:
        """End the oldest open pass, and move the position to the start of the next."""
        one = self._open[0]
        if one.commit is Commit.UNSTARTED:
            self._begin(one)
        self._epochs.note_reached(self.position.epoch)
        if one.queue.trailing:
            self.position = self._write_skipped(one.queue.trailing)
        elif one.origin is PassOrigin.RESUMED and not one.counted and one.start.phase != "fresh":
            self._empty_rest = one
        self._open.popleft()
        self._flow(one, FlowEvent.END)
        self._writer.end_pass()
        self._diagnostics.ran_dry(self.position)
        self.position, self._received = self._plan.next_pass(replace(self.position, phase="done")), None
        self._commit(one, CommitEvent.CONFIRM)
        self._epochs.note_pass_ended()
        self._diagnostics.pass_ended()

    def end_epoch(self) -> None:
        """The epoch of a framework or of `ledger.zip` is over. Batches that it did not count are given up."""
        head = self._open[0] if self._open else None
        if head is not None and not head.pending and (head.flow is Flow.DRAINED or self.position.phase == "done"):
            self._end()
        elif self.position.phase != "fresh":
            if self._live is not None:
                self._commit(self._live, CommitEvent.CONFIRM)
            self.position, self._resuming = self._plan.next_pass(self.position), False
            self._writer.end_pass()
            self._diagnostics.pass_undone()
        self._abandon()

    def cut_epoch(self) -> None:
        """Such an epoch is shorter than the pass: the oldest pending batch ends it, and its step."""
        self._amend_oldest(last=True)

    def decide_step(self, ends_step: bool) -> None:
        """A framework says whether its optimizer steps after the oldest pending batch."""
        self._amend_oldest(ends_step=ends_step)

    def _amend_oldest(self, **facts: bool) -> None:
        one = next(one for one in self._open if one.undelivered)
        at = next(at for at, batch in enumerate(one.pending) if not batch.failed)
        one.pending[at] = replace(one.pending[at], **facts)

    # The user's other calls.

    def log(self, values: Mapping[str, Any]) -> None:
        if self._received is None:
            raise refusals.nothing_to_log_for()
        logged = self._writer.log(*self._received, values)
        if self._logged[0] is not self._received:
            self._logged = self._received, set()
        self._logged[1].update(values)
        self._keep(CommitEvent.LOG)
        self._diagnostics.logged(logged)

    def save(self) -> None:
        """A state is about to be made."""
        if self._never_counted() and not self._is_counted_by_anyone():
            raise refusals.never_counted()
        self.keep_saved()

    def keep_saved(self) -> None:
        self._keep(CommitEvent.SAVE)

    def _is_counted_by_anyone(self) -> bool:
        return self.mode is Mode.FRAMEWORK or self._readahead.track is not None or self._readahead.has_counted

    def _keep(self, event: CommitEvent) -> None:
        """The loop has worked with what it received, so none of it can be taken back. But other ranks may not have
        made this call, and all must agree on whether a lone batch was a peek."""
        if (live := self._live) is None:
            return
        self._writer.keep()
        if live.commit in IN_DOUBT and self._plan.has_peers:
            if event is CommitEvent.SAVE:
                self._writer.note_doubt([row for _, row in live.undo])
            event = CommitEvent.NOTE
        self._commit(live, event)

    def set_epoch(self, epoch: int) -> None:
        if self._open and self._is_read_past(self._open[-1]):  # the loop has not reached that epoch's end yet
            self._open[-1].next_epoch = epoch
            return
        if (empty := self._empty_rest) is not None and epoch == empty.start.epoch:
            self._return_to(empty)
        restored = self._unfinished_resume()
        if restored is not None and restored.serial and restored.phase != "done" and restored.epoch != epoch:
            raise refusals.would_lose_epoch(restored, epoch)
        if restored is not None and restored.phase == "done" and epoch < restored.epoch:
            self._diagnostics.resumes_in_earlier_epoch(restored, epoch)
        if restored is not None and restored.phase == "done" and epoch > restored.epoch + 1:
            self._diagnostics.resumes_in_later_epoch(restored, epoch)
        self._epochs.set(epoch)

    def _return_to(self, empty: Pass) -> None:
        """The loop chooses the saved epoch, although a pass has found it finished.

        If that pass came without a `set_epoch` of its own, it was a peek, and the loop's own pass is to be empty too.
        Otherwise the loop may be one that repeats its epochs.
        """
        self._empty_rest, position = None, self.position
        if empty is self._live and not empty.is_chosen:
            self._abandon()
            self._writer.reopen_pass()
            self.position = replace(empty.start, steps_to_skip=position.steps_to_skip, next_order=position.next_order)
            self._resuming, self._live = True, None
        elif not empty.start.epochs_back and (position.serial == empty.start.serial or self._lone_batch()):
            self._diagnostics.repeats_saved_epoch(empty.start.epoch)

    def _unfinished_resume(self) -> Position | None:
        """The position of the loaded state, until the loop has gone on from it by more than a peek."""
        lone = self._lone_batch()
        resumed = lone is not None and lone.origin is PassOrigin.RESUMED
        if lone is not None and resumed and lone.start.phase == self.position.phase == "under way":
            # A loop that cuts its epochs short may have had only one batch left to train on.
            return None if self._diagnostics.optimizer_has_stepped else lone.start
        return self.position if self._resuming else None

    def set_order(self, order: BatchOrder) -> None:
        self.position = replace(self.position, next_order=order)

    def skip(self, steps: int) -> None:
        if any(one.pending and self._readahead.was_left(one.reader) for one in self._open):
            self._abandon()
        if any(one.pending for one in self._open):
            raise refusals.cannot_skip_read_ahead()
        running = self._open[-1] if self._open else None
        if running is not None and running.queue.requested and running.queue.requested[0].failed:
            self.deliver(running)
        self.position = replace(self.position, steps_to_skip=self.position.steps_to_skip + steps)
        if running is not None:
            # The start gets them too, so that they hold if this pass turns out to be a peek.
            running.start = replace(running.start, steps_to_skip=running.start.steps_to_skip + steps)
            running.queue.skip_anew(self.position_in(running))

    def restore(self, position: Position) -> None:
        """A state was loaded."""
        self._abandon()
        self._epochs.clear()
        self._diagnostics.pass_undone()
        self.position, self.step_start = position, None
        self._live, self._empty_rest, self._resuming, self._peeks_in_a_row = None, None, True, 0

    def close(self) -> bool:
        """Give up the open passes. Returns whether a whole one was never counted."""
        unaccounted = self._was_never_counted()
        self._abandon()
        return unaccounted


def _is_no_peek(one: Pass, batch: BatchInfo) -> bool:
    # An epoch's only batch is training. The only one left of a resumed epoch may be a peek like any other.
    whole_epoch = batch.last and one.start.phase == "fresh"
    return one.counted > 1 or whole_epoch or one.origin is PassOrigin.CHAINED
