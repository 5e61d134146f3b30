"""One loader's batches through the job's loop. It tells the clock what happens, and keeps the rows in line with that.

Unlike a recorded loader, it has no say in the loop. It only follows, also where several iterators are under way.

Where rank 0 reads for all and deals its batches out, the clock hears of each round of them as one batch.
"""

import itertools
from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from ledger.order.batches import BatchInfo
from ledger.passes.clock import Clock, Turn
from ledger.passes.gradient_events import operations
from ledger.passes.readahead import this_thread
from ledger.passes.traces import Examiner, trace_of
from ledger.watching.guests import MOST_TRACED, Arrival, Role, new_guests, role_of
from ledger.watching.passes import Pass
from ledger.watching.rows import Mark, Row, Rows


class Before(NamedTuple):
    """How a timeline stood before a pass."""

    clock: Clock
    pending: deque[Row]
    mark: Mark
    pass_: Pass | None
    passes: int


class Timeline:
    """The loaders that a job builds anew for each epoch share one."""

    def __init__(self, rows: Rows, maker: Hashable) -> None:
        self.rows, self.clock = rows, Clock(None, maker)
        self.pass_: Pass | None = None
        """The one that has given the latest batch."""
        self.passes = 0
        self.reader = self._maker = maker
        """The thread that has begun that pass."""
        self.worked_on: Row | None = None
        """The batch that the latest backward pass was for, if it was for one of these."""
        self._pending: deque[Row] = deque()
        """The batches that have left the loader, and that the loop has yet to get."""
        self._examiner = Examiner()
        self._guests = new_guests()
        self._before_guest: Mark | None = None
        self._turn_size = 1
        """More than 1 where this rank reads for all. The batches that it deals out at once are one turn of the loop."""
        self._firsts: list[Arrival] = []

    # The loader's events.

    def give(self, pass_: Pass, batch: BatchInfo, payload: Any, values: dict[bytes, Any], may_skip: bool) -> None:
        """`may_skip` says that the job may be passing over any number of batches, to come to its checkpoint's place."""
        has_gradients, is_guest = torch.is_grad_enabled(), pass_ is not self.pass_ and self._is_under_way()
        wants_trace = len(self._guests) < MOST_TRACED if pass_ is not self.pass_ else self.clock.wants_trace
        wants_trace = wants_trace or pass_.given == pass_.ranks_to_deal_to + 1 > 2
        trace = (
            trace_of(payload) if wants_trace or (may_skip and has_gradients and this_thread() is self._maker) else None
        )
        arrival = Arrival(pass_, batch, trace, values, has_gradients, operations(), this_thread())
        if is_guest:
            self._hold(arrival)
            return
        if self._guests:
            self._let_in(self._take_guests(pass_))
        if self._guests and pass_ is not self.pass_:
            self._drop_whole_passes()
        self._feed(arrival)
        if (
            not self.clock.works
            and self._turn_size < pass_.ranks_to_deal_to
            and pass_.given <= 2 * pass_.ranks_to_deal_to
        ):
            self._look_for_dealing(arrival)

    def _look_for_dealing(self, arrival: Arrival) -> None:
        pass_ = arrival.pass_
        self._firsts = [*(self._firsts if pass_.given > 1 else ()), arrival]
        if pass_.has_shown_dealing and pass_.before is not None and len(self._firsts) == pass_.given:
            self._take_back()
            self._turn_size, pass_.newest = pass_.ranks_to_deal_to, None
            while self._firsts:
                self._feed(self._firsts.pop(0))

    def _feed(self, arrival: Arrival) -> None:
        pass_, batch, trace, values, has_gradients, count, thread = arrival
        if pass_ is not self.pass_:
            self._begin(pass_, thread)
        if batch.number % self._turn_size and (last := pass_.newest) is not None:
            turn, last.is_followed = last.turn, True
            turn.is_last = batch.last
            self.rows.revise(turn.number)
        else:
            turn = self.clock.batch(batch.last, has_gradients, count, trace)
        pass_.newest = row = Row(turn, batch, pass_, values)
        self._pending.append(row)
        self.follow_clock()

    def run_out(self, pass_: Pass) -> None:
        if pass_.has_run_out or not pass_.given:
            return
        pass_.has_run_out = True
        self._unwrite_guest()
        if pass_ is self.pass_:
            self._end_pass(pass_)
        else:
            self._let_in_unless_trained(pass_)

    def _end_pass(self, pass_: Pass) -> None:
        assert pass_.newest is not None
        if not pass_.newest.batch.last:
            self.rows.note_last(pass_.newest)
        self.clock.run_out(operations(), is_within_turn=(pass_.newest.batch.number + 1) % self._turn_size > 0)
        if not (self.clock.awaits_work or self.clock.may_be_swallowed) and self._is_side_pass():
            self._take_back()
        self.follow_clock()

    def follow_clock(self) -> None:
        """Write the batches that the loop has by now, and correct what the clock has come to see otherwise."""
        rows, pending, revisions = self.rows, self._pending, self.clock.revisions
        while rows.recent and not rows.recent[-1].turn.is_received:
            pending.extendleft(rows.take_back(rows.mark_before(rows.recent[-1])))
        if revisions.first is not None:
            first, revisions.first = revisions.first, None
            rows.revise(first)
        while pending and pending[0].turn.is_received:
            rows.add(pending.popleft())

    # Passes.

    def _is_side_pass(self) -> bool:
        return self.pass_ is not None and self.pass_.before is not None and self.clock.is_side_pass(is_rest=False)

    def _begin(self, pass_: Pass, thread: Hashable) -> None:
        clock, last = self.clock, self.pass_
        is_over = self._is_side_pass() and not clock.is_threaded
        if last is not None and last.has_run_out and not is_over and clock.is_read_on_by(thread):
            last.before = None  # something reads ahead past its end, and the clock speaks only of the newest pass
            clock.begin_pass(thread, follows_on=True)
        else:
            if self._is_side_pass():
                self._take_back()
            if self.pass_ is not None:
                self.pass_.before = None
            earlier, pending = clock.copy(), self._pending.copy()
            clock.begin_pass(thread)
            self._pending = deque(row for row in pending if clock.is_waiting(row.turn))
            self.follow_clock()
            pass_.before = Before(earlier, pending, self.rows.mark(), self.pass_, self.passes)
        if not (pass_.has_work and pass_.newest is not None):  # else the loop has come back to an epoch of its own
            pass_.number, self.passes = self.passes, self.passes + 1
        self.pass_, self.reader = pass_, thread
        self.rows.is_unsure |= clock.expects_work

    def _take_back(self) -> None:
        """Take back the present pass, and go on with the one before."""
        assert self.pass_ is not None
        before, self.pass_.before = self.pass_.before, None
        assert before is not None
        self.rows.take_back(before.mark)
        self.clock.go_back_to(before.clock)
        self._pending, self.pass_, self.passes = before.pending, before.pass_, before.passes

    # Another iterator, while a pass is under way.

    def _is_under_way(self) -> bool:
        if (present := self.pass_) is None:
            return False
        if present.has_run_out:
            return self.clock.awaits_work and not self.clock.is_threaded and present.has_work
        return not present.is_left and (present.has_work or present.given <= MOST_TRACED)

    def _hold(self, guest: Arrival) -> None:
        """The first is written as the next epoch's, in case it is that and the job dies on it."""
        if guest.pass_.given == 1 and guest.has_gradients and not (self._guests or self.clock.has_fresh_batch):
            guest.pass_.number, self._before_guest = self.passes, self.rows.mark()
            self.rows.add(Row(Turn(-1, False, is_received=True), guest.batch, guest.pass_, guest.values))
        self._guests.append(guest)
        if len(self._guests) > MOST_TRACED:
            self._unwrite_guest()
            self._let_in_unless_trained(guest.pass_)

    def _unwrite_guest(self) -> None:
        if self._before_guest is not None:
            self.rows.take_back(self._before_guest)
            self._before_guest = None

    def _take_guests(self, visitor: Pass) -> list[Arrival]:
        self._unwrite_guest()
        own = [guest for guest in self._guests if guest.pass_ is visitor]
        for guest in own:
            self._guests.remove(guest)
        return own

    def _drop_whole_passes(self) -> None:
        """A new pass begins. One that has come and gone since the last backward pass was a look, whatever it had."""
        for visitor in {guest.pass_ for guest in self._guests if guest.batch.last}:
            self._take_guests(visitor) if self.clock.expects_work else None

    def _let_in_unless_trained(self, visitor: Pass) -> None:
        """No backward pass will tell what they are. For a loader that is not trained on, each pass counts."""
        if not (self.clock.expects_work or (self.pass_ and self.pass_.has_work)):
            self._let_in(self._take_guests(visitor))

    def _let_in(self, guests: list[Arrival]) -> None:
        for guest in guests:
            self._feed(guest)
        if guests and guests[0].pass_.has_run_out:
            self._end_pass(guests[0].pass_)

    def _sort_out_guests(self, losses: Any) -> list[Arrival]:
        """Returns those that are trained on beside the present pass's batch."""
        beside = []
        for visitor in dict.fromkeys(guest.pass_ for guest in self._guests):
            assert self.pass_ is not None
            guests = self._take_guests(visitor)
            role = role_of(guests, self.pass_, self.clock, lambda turns: self._is_in_graph(losses, turns))
            if role is Role.NEXT:
                self._let_in(guests)
            elif role is Role.BESIDE:
                visitor.has_work = True
                beside += guests
        return beside

    def _is_in_graph(self, losses: Any, turns: list[Turn]) -> bool | None:
        traced = [turn for turn in turns if turn.trace is not None]
        evidence = self._examiner.examine(losses, traced, may_wait=True) if traced else None
        return None if evidence is None or not evidence.distinct else bool(evidence.used)

    def _write_beside(self, row: Row, guests: list[Arrival]) -> None:
        """They stand before that batch, so they are in its step wherever that comes to end."""
        later = self.rows.take_back(self.rows.mark_before(row))
        for guest in guests:
            turn = Turn(row.turn.number, False, is_received=True, ends_step=False)
            self.rows.add(Row(turn, replace(guest.batch, last=False), row.pass_, guest.values))
        for other in later:
            self.rows.add(other)

    # The loop's work.

    def backward(self, thread: Hashable, losses: Any, is_alone: bool) -> Row | None:
        """Returns the batch that it is for, if that is one of these."""
        if (pass_ := self.pass_) is None:
            return None
        beside = self._sort_out_guests(losses) if self._guests else None
        clock, pass_ = self.clock, self.pass_ or pass_
        if not pass_.has_run_out and pass_.is_left:
            clock.leave()
        if not pass_.has_work:  # a prefetcher that is gone holds no batch
            clock.note_priming((pass_.is_primed or self._turn_size > 1) and not (pass_.has_run_out and pass_.is_left))
        works = clock.works
        clock.backward(thread, self._examiner.evidence_for(clock, losses, is_alone), is_alone)
        if (row := self._after_work(works, None)) is not None and beside:
            self._write_beside(row, beside)
        return row

    def step(self, thread: Hashable, optimizer: Hashable, is_alone: bool) -> Row | None:
        """Returns the batch that it is for, if that is one of these."""
        if self._guests:
            self._unwrite_guest()
        works = self.clock.works
        self.clock.step(thread, optimizer, is_alone)
        return self._after_work(works, self.worked_on)

    def _after_work(self, works: int, otherwise: Row | None) -> Row | None:
        self.follow_clock()
        self.worked_on = row = otherwise if self.clock.works == works else self.rows.with_turn(self.clock.current)
        if row is not None:
            row.pass_.has_work = True
        return row

    # Where it stands.

    def last_trained(self) -> Row | None:
        """The last batch that the loop has done with. A checkpoint that is saved now has it behind it."""
        self._unwrite_guest()
        self.clock.conclude()
        self.follow_clock()
        if self._is_side_pass() and self.pass_ is not None and self.pass_.before is not None:
            return self.pass_.before.mark.last
        lasts = (row for row in reversed(self.rows.recent) if not row.is_followed)
        return next(itertools.islice(lasts, self.clock.untrained_tail, None), None)

    def end(self) -> None:
        """The loader gives no more batches."""
        self._unwrite_guest()
        for visitor in dict.fromkeys(guest.pass_ for guest in self._guests):
            self._let_in_unless_trained(visitor)
        if self.clock.trains and self._is_side_pass():
            self._take_back()
        self.clock.end()
        self.follow_clock()
        self.rows.flush()
