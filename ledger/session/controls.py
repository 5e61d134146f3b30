"""The user's questions about where a loader stands, and the calls that steer it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from ledger.errors import LedgerError, check_int
from ledger.loading.load_errors import of_both_kinds
from ledger.order.batches import BatchInfo
from ledger.order.cursor import ChosenBatches, Cursor
from ledger.passes import gradient_events, refusals
from ledger.passes.pass_state import Mode, Pass
from ledger.passes.readahead import this_thread
from ledger.passes.rules import PassRules
from ledger.session.current import Current
from ledger.session.guard import Guard
from ledger.session.loss_listener import LossListener


class Controls:
    """Each checks its arguments, and applies the rules for passes under the lock."""

    def __init__(self, rules: PassRules, guard: Guard, losses: LossListener) -> None:
        self._losses = losses
        context = rules.context
        self._guard, self._counter = guard, rules.counter
        self._tracker, self._epoch_choice = rules.tracker, rules.epoch_choice
        self._setup, self._plan, self._schedule = context.setup, context.plan, context.schedule
        self._clock, self._epochs = context.clock, context.epochs

    # Questions.

    @property
    def current(self) -> Current | None:
        counter = self._counter
        if counter.mode is Mode.CLOCK and not (self._clock.pass_has_work or self._guard.is_within_change):
            self._guard.apply(self._tracker.look)
        elif counter.turns and self._clock.fetches_late and not self._guard.is_within_change:
            self._guard.apply(self._tracker.ask, gradient_events.own_operations())
        if (received := counter.received) is None:
            return None
        # A loop that steps where it is told to must not be told what the clock has guessed from its steps.
        ends_step = counter.follows_optimizer or received.row.optimizer_steps
        return Current(received.batch, received.row, ends_step, self._setup.keys, self._clock.read_step)

    @property
    def received_batch(self) -> BatchInfo | None:
        return None if (received := self._counter.received) is None else received.batch

    @property
    def cursor(self) -> Cursor:
        return self._guard.moment().cursor

    @property
    def step(self) -> int:
        self._clock.read_step()
        return self.cursor.step

    @property
    def batch(self) -> int:
        self._guard.settle()
        return self._schedule.batch_number(self._tracker.running_cursor() or self.coming_start())

    @property
    def is_under_framework(self) -> bool:
        return self._counter.mode is Mode.FRAMEWORK

    @property
    def turn(self) -> int | None:
        """The epoch that the loop has from `epochs`, while its body runs."""
        return self._epochs.turn

    def length(self) -> int:
        if (length := self._plan.length(self._counter.cursor)) is None:
            raise of_both_kinds(TypeError(), "The sampler or the stream has no length, so the loader has none.")
        return length

    def coming_start(self) -> Cursor:
        """Where a pass would start if it were opened now."""
        return self._tracker.coming_start()

    def has_pass_after(self, ended: Pass | None) -> bool:
        """Whether `forever` goes on after that pass, or has a pass to start with."""
        if self._schedule.pass_count is not None:
            return (self.coming_start().passes if ended is None else ended.start.passes + 1) < self._schedule.pass_count
        if ended and not (
            ended.counted or ended.pending or ended.queue.trailing or self._schedule.may_be_empty(ended.start)
        ):
            raise refusals.empty_epoch()
        return True

    @property
    def is_look_past_replay(self) -> bool:
        """Whether a pass that starts now is a job's last evaluation, in a replay that has no pass left to play."""
        is_evaluation = self._clock.trains and not torch.is_grad_enabled()
        return is_evaluation and self._setup.is_replay and not self.has_pass_after(None)

    # Calls.

    def log(self, values: Mapping[str, Any]) -> None:
        self._guard.require_open()
        self._guard.apply(self._tracker.log, values, gradient_events.own_operations())
        if self._losses.taker is not None and "loss" in values:
            self._losses.write()

    def skip(self, steps: int) -> None:
        if not self._setup.is_replay:
            steps = check_int("steps", steps)
            self._guard.require_open()
            self._guard.apply(self._tracker.skip, steps)

    def set_order(self, batches: Iterable[int], epoch: int | None) -> None:
        if self._setup.is_replay:
            return
        if not isinstance(batches, Iterable):
            raise LedgerError(f"set_order needs a list of batch numbers, not {batches!r:.60}.")
        numbers = tuple(check_int("A batch number", number) for number in batches)
        order = ChosenBatches(numbers, None if epoch is None else check_int("epoch", epoch))
        self._plan.check_batch_numbers(numbers, self._counter.cursor)
        self._guard.require_open()
        self._guard.apply(lambda: self._counter.amend(next_order=order))

    @property
    def _chooses_epochs(self) -> bool:
        return not (self._setup.is_replay or self.is_under_framework)

    def set_epoch(self, epoch: int) -> None:
        if self._chooses_epochs:
            self._guard.apply(self._epoch_choice.set_epoch, check_int("The epoch", epoch), this_thread())

    def epochs(
        self, start: int, stop: int, set_epoch: Callable[[int], None], loads: Callable[[], int]
    ) -> Iterator[int]:
        """`set_epoch` is the loader's own, which also tells a stream or a subclass. `loads` counts the loads."""
        choice, is_steered = self._epoch_choice, self._chooses_epochs
        self._guard.apply(choice.begin_epochs)
        shift = start if self.is_under_framework else 0  # a framework numbers the loader's epochs itself, from 0
        epoch = max(start, shift + self.coming_start().epoch)
        while epoch < stop and self.has_pass_after(None):
            loads_before = loads()
            set_epoch(epoch - shift)
            if is_steered:
                self._guard.apply(choice.begin_turn, epoch)
            try:
                yield epoch
            finally:
                if is_steered:
                    self._guard.apply(choice.end_turn)
            has_rolled_back = loads() != loads_before  # the loop then goes on from that state
            if is_steered and not has_rolled_back:
                self._guard.apply(choice.choose_next_epoch, epoch + 1)
            epoch = max(start if has_rolled_back else epoch + 1, shift + self.coming_start().epoch)
