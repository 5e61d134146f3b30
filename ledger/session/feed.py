"""What an iterator does with its pass, batch by batch."""

from typing import Any

import torch
from msgspec.structs import replace

from ledger.order.batches import BatchInfo
from ledger.passes import gradient_events, refusals
from ledger.passes.pass_state import Flow, Pass
from ledger.passes.rules import PassRules
from ledger.passes.traces import trace_of
from ledger.session.guard import Guard
from ledger.session.loss_listener import LossListener


class Feed:
    """A `LedgerLoader`'s iterator and a `LedgerSampler`'s both go through this."""

    def __init__(self, rules: PassRules, guard: Guard, losses: LossListener) -> None:
        context, self._losses = rules.context, losses
        self._guard, self._counter = guard, rules.counter
        self._side_passes, self._tracker = rules.side_passes, rules.tracker
        self._setup, self._schedule = context.setup, context.schedule
        self._writer, self._clock = context.writer, context.clock

    def poll(self, pass_: Pass) -> None:
        """Before each batch is loaded: raise what has gone wrong since the last, and write the values that came."""
        if pass_.flow is not Flow.OPEN:
            self._take_up(pass_)
        if (recording := self._writer.recording) is not None:
            if recording.gather.drift is not None:
                recording.raise_drift()
            if self._writer.waiting:
                self._guard.apply(self._writer.write_values)

    def _take_up(self, older: Pass) -> None:
        if older.flow is Flow.SET_ASIDE:
            self._guard.apply(self._side_passes.return_to, older)
        if older.flow is not Flow.OPEN:
            self._guard.require_open()
            raise refusals.out_of_date()

    def deliver(self, pass_: Pass, payload: Any, waited: float) -> None:
        """The oldest requested batch leaves the loader, so many seconds after it was asked for."""
        if not self._clock.is_threaded:  # where a thread reads ahead, the loop does not wait for that
            self._writer.pacer.add_wait(waited, not (pass_.counted or pass_.pending))
        if (taker := self._losses.taker) is not None:
            taker.note(pass_.queue.requested[0], payload)
        hidden = gradient_events.hidden
        if hidden.has_stepped:
            gradient_events.catch_up()
        if hidden.is_replayed and self._clock.rhythm is not None:
            self._guard.apply(self._counter.lose_sight_of_work)
        trace = trace_of(payload) if self._clock.wants_trace and not pass_.deferred else None
        if self._clock.may_fetch_late:
            self._clock.note_fetch(gradient_events.own_operations())
        self._guard.apply(self._counter.deliver, pass_, torch.is_grad_enabled(), gradient_events.operations(), trace)

    def pass_on(self, pass_: Pass) -> None:
        """The oldest requested batch leaves without content: it has failed to load, or something else loads it."""
        self._guard.apply(self._counter.deliver, pass_)

    def exhaust(self, pass_: Pass) -> None:
        """The pass has no more batches."""
        self._guard.apply(self._tracker.exhaust, pass_, gradient_events.operations())

    def step_of(self, pass_: Pass, batch: BatchInfo) -> int:
        """The step that the pass's oldest request would have had."""
        cursor = self._counter.cursor_in(pass_)
        step = cursor.step + (cursor.microbatch + len(pass_.pending)) // self._setup.accumulate
        return self._schedule.row(batch, replace(cursor, step=step)).step
