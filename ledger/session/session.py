"""The life of one loader, from start-up to `close`."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ledger.errors import LedgerError, LedgerWarning
from ledger.passes import gradient_events, refusals
from ledger.passes.pass_state import Pass
from ledger.passes.readahead import this_thread
from ledger.passes.rules import make_rules
from ledger.plans.plan import Plan
from ledger.plans.schedule import Schedule
from ledger.plans.setup import Setup
from ledger.recording.recording import Recording
from ledger.recording.trouble import warn_from_thread
from ledger.recording.writer import RowWriter
from ledger.resume.resumer import Resumer
from ledger.samplers.epochs import SamplerEpochs
from ledger.session import registry
from ledger.session.abandoned import Abandoned
from ledger.session.controls import Controls
from ledger.session.feed import Feed
from ledger.session.guard import Guard
from ledger.session.loss_listener import LossListener
from ledger.session.standby import Standby
from ledger.session.states import States
from ledger.session.tracking import Tracking
from ledger.session.work_listener import WorkListener


class DataKind(NamedTuple):
    """All that is particular to a kind of data, apart from loading it."""

    setup: Setup
    plan: Plan
    schedule: Schedule
    resumer: Resumer


class Session:
    """Makes the parts of a `LedgerLoader` or a `LedgerSampler`. Whatever drives one takes the parts that it needs.

    It also keeps the session itself, since the recording ends when nothing does. No part refers back to it.
    """

    def __init__(self, kind: DataKind) -> None:
        self._process: int | None = None
        """The one that has started up."""
        self.setup, self.plan, self.schedule, resumer = kind
        self.writer = RowWriter(self.setup.raises_on_write_error)
        self.on_close: list[Callable[[], None]] = []
        chosen = None
        if self.setup.sampler is not None:
            sampler_epochs = SamplerEpochs(self.setup.sampler, self)
            chosen = sampler_epochs.chosen
            self.on_close.append(sampler_epochs.stop)
        self.rules = rules = make_rules(self.setup, self.plan, self.schedule, self.writer, chosen)
        self.guard = guard = Guard(rules, resumer)
        self.losses = losses = LossListener(rules, guard)
        self.controls, self.feed = Controls(rules, guard, losses), Feed(rules, guard, losses)
        self.tracking = Tracking(rules, guard)
        self.states = States(rules, guard, resumer)
        self.standby = Standby(self.setup.path, rules.counter, self.writer)
        self._listener = WorkListener(rules, guard)
        self._counter, self._tracker, self._diagnostics = rules.counter, rules.tracker, rules.context.diagnostics

    def __getstate__(self) -> dict[str, Any]:
        if self.writer.recording is not None or self._counter.newest is not None:
            raise LedgerError(
                "A recorded loader cannot be pickled or copied once it has started. Save loader.state_dict()."
            )
        return vars(self)

    def hear_epoch(self, epoch: int) -> None:
        """The job is calling `set_epoch` on its own sampler."""
        self.controls.set_epoch(epoch)
        self.setup.hear_epoch(epoch)

    def start(self) -> Recording | None:
        """Start up with the other ranks, if the loader records and has not done so yet."""
        setup = self.setup
        setup.check_job(self.writer.recording)
        if setup.path is not None and self.writer.recording is None:
            registry.claim(setup.path, self)
            recording = Recording(setup.path, setup.is_alone, setup.startup_info)
            self._process = os.getpid()
            self.writer.start(recording)
            setup.start(recording)
        return self.writer.recording

    def open(self, iterator: object, after: Pass | None = None, is_endless: bool = False) -> Pass:
        """The first batch of a pass is asked for. `after` is the pass before it in `forever`, which `is_endless`."""
        gradient_events.catch_up()
        return self.guard.apply(self._open, iterator, after, is_endless)

    def _open(self, iterator: object, after: Pass | None, is_endless: bool) -> Pass:
        self.guard.require_open()
        if (recording := self.start()) is not None:
            recording.raise_drift()
            self.states.follow_dataset(after)
        self.setup.check_unchanged()
        self._listener.note_pass()
        return self._tracker.open(iterator, after, this_thread(), is_endless)

    def close(self, seconds: float, failing: bool = False, patient: bool = True) -> None:
        """End the recording, waiting up to `seconds` for the other ranks.

        `failing` says that an error is on its way up already, so no other is raised. Without `patient`, that is not
        known, as at the interpreter's exit, and ranks that stand still are not waited for.
        """
        for stop in self.losses.finish, *self.on_close, self.setup.close, self.standby.release:
            stop()
        if self.setup.path is not None:
            registry.release(self.setup.path, self)
        was_open, self.guard.is_closed = not self.guard.is_closed, True
        never_counted = self.guard.apply(self._close_passes)
        self.writer.close(seconds, failing, patient)  # outside the lock, since it waits for other ranks
        if never_counted and not failing:
            raise refusals.never_counted()
        if was_open and not failing:
            self._diagnostics.closed(self._counter.cursor, self.schedule.pass_count)

    def _close_passes(self) -> bool:
        with suppress(LedgerError):  # the writer raises it again if the journal still takes nothing
            self._tracker.conclude()
        return self._tracker.close()

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:  # modules may be empty by then
        """The job has let go of the loader. This can interrupt any code, so it leaves the user's objects alone."""
        if self._process != getpid() or self.guard.is_closed:
            return
        recording, path = self.writer.recording, self.setup.path
        assert recording is not None
        assert path is not None
        self.guard.is_closed, remains = True, Abandoned(self.writer, recording)
        try:
            self.setup.close()
            if self.guard.apply(self._close_passes):
                raise refusals.never_counted()
            self._diagnostics.closed(self._counter.cursor, self.schedule.pass_count)
        except (LedgerError, LedgerWarning) as error:
            warn_from_thread(str(error))
        finally:
            registry.hand_over(path, remains)
            remains.start()
