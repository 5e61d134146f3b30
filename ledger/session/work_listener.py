"""Telling a loader's clock of the loop's gradient work."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from ledger.errors import LedgerError
from ledger.passes import gradient_events
from ledger.passes.pass_state import Mode
from ledger.passes.readahead import this_thread
from ledger.passes.rules import PassRules
from ledger.passes.traces import Examiner
from ledger.session.guard import Guard


class WorkListener:
    """It raises nothing, which would end the job in the middle of its step. The next batch raises the same error."""

    def __init__(self, rules: PassRules, guard: Guard) -> None:
        self._guard, self._counter, self._side_passes = guard, rules.counter, rules.side_passes
        self._clock, self._readahead = rules.context.clock, rules.context.readahead
        self._own_thread = self._reading_thread = this_thread()
        """The work of the thread that made the loader counts, and that of the one that iterates."""
        self._examiner, self._pace = Examiner(), rules.context.pace

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _own_thread=this_thread())

    def note_pass(self) -> None:
        """This thread opens a pass."""
        if self._counter.mode is Mode.CLOCK:
            gradient_events.listen(self)
        self._reading_thread = this_thread()

    def backward(self, losses: Any) -> None:
        self._hear(self._note_backward, losses)

    def step(self, optimizer: Any) -> None:
        self._hear(self._counter.step, id(optimizer))

    def _hear(self, note: Callable[[Hashable, Any], None], event: Any) -> None:
        thread = this_thread()
        is_ours = thread is self._reading_thread or thread is self._own_thread or self._readahead.is_tracking_thread()
        if is_ours and self._counter.mode is Mode.CLOCK and not self._guard.is_closed:
            with suppress(LedgerError):
                self._guard.apply(note, thread, event)

    def _note_backward(self, thread: Hashable, losses: Any) -> None:
        self._side_passes.settle()
        evidence = self._examiner.evidence_for(self._clock, losses, self._pace.is_latest)
        self._counter.backward(thread, evidence, gradient_events.own_operations())
