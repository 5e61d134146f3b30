"""Under a framework: logging a loss for each sample of the batch that the model has."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ledger.errors import LedgerError
from ledger.losses.taker import LOSS, LossTaker
from ledger.passes import gradient_events
from ledger.passes.recent_rows import Counted
from ledger.passes.rules import PassRules
from ledger.recording.waiting import wait_for_gpu
from ledger.session.guard import Guard


class LossListener:
    """A batch's losses wait for the framework's own value of it, so that both go into one row."""

    def __init__(self, rules: PassRules, guard: Guard) -> None:
        self.taker: LossTaker[Counted] | None = None
        self.lengths: Sequence[Sequence[int]] | None = None
        """Those of the rows in the packs that the model has, if the integration knows them."""
        self._guard, self._counter = guard, rules.counter
        self._rows, self._writer = rules.context.rows, rules.context.writer
        self._attempt: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"taker": None}

    def start(self) -> None:
        self.taker = self.taker or LossTaker()
        gradient_events.listen(self)

    def backward(self, losses: Any) -> None:
        """`losses` may also be `Elements`, from an integration."""
        if self.taker is not None and (counted := self._counter.received) is not None and not self._guard.is_closed:
            self.write(but=counted)
            self.taker.take(counted, counted.batch, losses, self.lengths)

    def step(self, optimizer: Any) -> None:
        return

    def write(self, but: Counted | None = None) -> bool:
        """Returns whether nothing is left to write."""
        if self.taker is None or (recording := self._writer.recording) is None:
            return True
        if self._attempt != recording.attempt:  # after a rollback, those batches are another attempt's
            self._attempt = recording.attempt
            self.taker.forget()
        for counted, values in self.taker.results(but):
            with suppress(LedgerError):  # the user has not asked for these
                self._guard.apply(self._rows.add_found, counted, values, LOSS)
        return not self.taker.has_due

    def finish(self) -> None:
        wait_for_gpu(self.write)
