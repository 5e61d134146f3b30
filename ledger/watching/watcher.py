"""The one object in a watched process that hears all its events, and passes each on to the loaders that it concerns."""

import multiprocessing.util
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from ledger.errors import LedgerError
from ledger.losses.taker import LOSS
from ledger.passes import gradient_events
from ledger.passes.clock import MOST_REVISED
from ledger.passes.readahead import this_thread
from ledger.recording.rows import as_recorded
from ledger.recording.values import Value, capture, is_quick_to_capture
from ledger.recording.waiting import wait_for_gpu
from ledger.watching import job, values
from ledger.watching.folder import Folder
from ledger.watching.gradients import Gradients
from ledger.watching.loaders import moments
from ledger.watching.origins import Origins
from ledger.watching.passes import Pass
from ledger.watching.process import Standing, harmless, this
from ledger.watching.replaying import Replay
from ledger.watching.roster import Roster
from ledger.watching.rows import TIME, WAIT, Row, Rows
from ledger.watching.settings import ITERATED, Settings
from ledger.watching.tap import Note, Tapped
from ledger.watching.watched_loader import WatchedLoader
from ledger.watching.weights import Model

_LOSSES, _RATES, _NORMS = (
    [name, *(b"%b_%d" % (name, n) for n in (2, 3, 4))] for name in (b"loss", b"lr", b"grad_norm")
)
"""A batch may have several of each, as in a GAN."""
_IDLE_WORKS = 64
"""A loader whose pass is over is told of so many more backward passes."""
_UNSETTLED_SECONDS, _UNSETTLED_ROWS, _STEPLESS_SECONDS, _STEPLESS_WORKS = 600.0, 100_000, 30.0, 8
_LOCK_SECONDS = 5.0


class Watcher:
    """Its methods are called under the process's lock, and only through `harmless`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_listening = self._has_stepped = False
        self._folder = Folder(settings, self._each_second)
        self._roster = Roster(self._folder)
        self.origins = Origins(self._roster)
        self._replay = Replay(settings, self._folder.shard) if settings.replay else None
        self.gradients = Gradients()
        self._awake: list[WatchedLoader] = []
        self._latest: WatchedLoader | None = None
        self._arriving: deque[tuple[Rows, Row, Value]] = deque()
        """Values that are on their way from a GPU."""
        self._first_work_at: dict[WatchedLoader, float] = {}
        """Of the loaders that have had work and are not settled."""
        if multiprocessing.parent_process() is not None:  # such a process skips `atexit`
            multiprocessing.util.Finalize(None, this.stop, exitpriority=-100)

    def note_group(self) -> None:
        with this.lock:
            if job.present_shard() == self._folder.shard:
                self._folder.note_group()
                return
            this.watcher = None  # what it has read so far, it has read as another rank
            self._end(has_failed=False)
            this.started()

    # Batches.

    def open_pass(self, iterator: Any, loader: Any, tapped: Tapped) -> Pass:
        with this.lock:
            if not self._is_listening:
                self._is_listening = True
                self._settings.leave_sign(ITERATED)
                gradient_events.listen(self)
            pass_ = Pass(self._roster.find(loader), iterator, loader, tapped)
            tapped.passes_to_print = pass_.watched.passes_to_print()
            if self._replay is not None:
                pass_.script = self._replay.script_for(pass_, iterator)
            return pass_

    def has_keyed_loader(self, besides: str) -> bool:
        """`besides` is the name of a dataset's class."""
        return any(watched.facts.has_keys and watched.data.facts.dataset != besides for watched in self._roster.all)

    def give(self, pass_: Pass, note: Note, payload: Any, waited: float) -> None:
        if gradient_events.hidden.has_stepped:
            gradient_events.catch_up()
        with this.lock:
            watched = pass_.watched
            if watched.is_retired or watched.folder is not self._folder:
                watched = self._revive(pass_)
            timeline, watched.last_moment = watched.timeline, next(moments)
            pass_.first_moment = pass_.first_moment or watched.last_moment
            if watched is not self._latest:
                self._wake(watched)
            if gradient_events.hidden.is_replayed and timeline.clock.expects_work:
                timeline.clock.forget_work()
            # Where a thread reads ahead, the loop does not wait for that.
            known = {TIME: time.time()}
            if not timeline.clock.is_threaded:
                known[WAIT] = waited
                timeline.rows.pacer.add_wait(waited, not pass_.given)
            watched.idle_works = 0
            if self.gradients.unstepped is not None:
                self.gradients.before_batch()
            batch = pass_.batch_of(note)
            if torch.is_grad_enabled():
                watched.losses.note(batch, payload)
            timeline.give(pass_, batch, payload, known, not self.origins.has_trained and bool(this.loaded))
            if pass_.script is not None:
                pass_.script.check(note)

    def _wake(self, watched: WatchedLoader) -> None:
        self._latest, watched.first_moment = watched, watched.first_moment or watched.last_moment
        if watched not in self._awake:
            self._awake.append(watched)

    def _revive(self, pass_: Pass) -> WatchedLoader:
        """Its loader was thought to be done with, or belongs to the process that this one was forked from."""
        pass_.watched, pass_.newest, pass_.before, pass_.has_work = self._roster.again(pass_.watched), None, None, False
        return pass_.watched

    def run_out(self, pass_: Pass) -> None:
        gradient_events.catch_up()
        with this.lock:
            if not pass_.watched.is_retired and pass_.watched.folder is self._folder:
                pass_.watched.timeline.run_out(pass_)

    # Work.

    def _hearing(self, thread: object) -> Iterator[WatchedLoader]:
        """The work of the thread that has built a loader counts for it, and that of the one that reads it."""
        own = [one for one in self._awake if thread is one.timeline.reader or thread is one.built.thread]
        return iter(own or (self._awake if threading.current_thread() is threading.main_thread() else ()))

    @harmless
    def backward(self, losses: Any) -> None:
        with this.lock:
            if self is not this.watcher:
                return
            thread, loss = this_thread(), values.loss_among(losses)
            if self._arriving:
                self._write_arrived()
            trained = None
            for watched in self._hearing(thread):
                if (row := watched.timeline.backward(thread, losses, watched is self._latest)) is None:
                    self._note_idle(watched)
                    continue
                # Once an optimizer is known, only its step shows training. An evaluation may want gradients too.
                if not (watched.is_trained or (self._has_stepped and watched not in self._first_work_at)):
                    self._note_early_work(watched, row)
                if (rows := watched.timeline.rows).is_unsure and watched.is_trained:
                    rows.keep_all()
                    rows.is_unsure = False
                if watched.is_trained and (trained is None or watched is self._latest):
                    trained = rows, row
                if watched.first_losses is not None:
                    self._place_first_losses(watched, row, loss)
                if loss is not None:
                    self._add_value(rows, row, _LOSSES, loss)
                    watched.losses.take(row, row.batch, losses)
                    self._write_sample_losses(watched)
            self.gradients.backward(trained)

    def _note_idle(self, watched: WatchedLoader) -> None:
        pass_, watched.idle_works = watched.timeline.pass_, watched.idle_works + 1
        if not watched.facts.is_settled and self.origins.has_trained and not watched.timeline.clock.expects_work:
            self._settle(watched, is_trained=False)
        if watched.is_retired or (watched.idle_works > _IDLE_WORKS and (pass_ is None or pass_.is_over)):
            self._awake = [other for other in self._awake if other is not watched]
            self._latest = None if self._latest is watched else self._latest

    def _note_early_work(self, watched: WatchedLoader, row: Row) -> None:
        clock = watched.timeline.clock
        if watched not in self._first_work_at:
            if watched.facts.is_settled and not (clock.trains or clock.was_found):
                return
            self._first_work_at[watched] = time.monotonic()
            has_skipped = watched.begin_training(row)
            watched.timeline.rows.vouch_for(row)
            self._roster.note_first_work(watched)
            if self._replay is not None:
                self._replay.check_first_work(row, has_skipped)
        elif (
            clock.trains
            and clock.works > _STEPLESS_WORKS
            and time.monotonic() - self._first_work_at[watched] > _STEPLESS_SECONDS
        ):
            self._settle(watched, is_trained=True)  # the job's optimizer is none of torch's

    @harmless
    def step(self, optimizer: Any) -> None:
        with this.lock:
            if self is not this.watcher:
                return
            if self.origins.is_in_doubt:  # a scaler has skipped the step, or it was compiled
                self.origins.before_step(optimizer)
            if not self._has_stepped:
                self._note_first_step()
            thread, groups = this_thread(), getattr(optimizer, "param_groups", None)
            trained = None
            for watched in self._hearing(thread):
                timeline = watched.timeline
                if (row := timeline.step(thread, id(optimizer), watched is self._latest)) is None:
                    continue
                if watched.has_new_model(optimizer):
                    watched.is_trained, watched.model, watched.is_later_model = False, None, True
                if not watched.is_trained:
                    self._note_early_work(watched, row)
                    if watched in self._first_work_at and timeline.clock.pass_has_step:
                        watched.model = watched.model or Model(optimizer)
                        if timeline.clock.trains or timeline.clock.was_found:
                            self._settle(watched, is_trained=True)
                if watched.is_trained and (trained is None or watched is self._latest):
                    trained = timeline.rows, row
                # An optimizer that wraps another, as Lookahead does, has that one's groups.
                if groups and row.group != id(groups[0]) and (rate := groups[0].get("lr")) is not None:
                    row.group = id(groups[0])
                    self._add_value(timeline.rows, row, _RATES, rate)
            self.gradients.step(optimizer, trained)

    def _note_first_step(self) -> None:
        self._has_stepped = True
        for watched in list(self._first_work_at):
            if watched is not self._latest and (pass_ := watched.timeline.pass_) is not None and pass_.is_over:
                self._settle(watched, is_trained=False)

    def before_step(self, optimizer: Any) -> None:
        with this.lock:
            if not gradient_events.is_captured():
                self.origins.before_step(optimizer)

    def _settle(self, watched: WatchedLoader, is_trained: bool) -> None:
        self._first_work_at.pop(watched, None)
        if is_trained and not self.origins.has_trained and this.loaded:
            watched.drop_skipped()
        self._roster.settle(watched, is_trained, self.origins.first_weights, self.origins.marked())
        if is_trained:
            self.origins.note_trained(watched)

    def _settle_as_it_seems(self, watched: WatchedLoader) -> None:
        clock = watched.timeline.clock
        self._settle(watched, is_trained=watched in self._first_work_at and (clock.trains or clock.pass_has_work))

    def before_save(self) -> Standing:
        gradient_events.catch_up()
        for watched in list(self._first_work_at):
            self._settle_as_it_seems(watched)
        return self.origins.standing()

    # Values.

    def note_norm(self, norm: torch.Tensor) -> None:
        with this.lock:
            for watched in () if gradient_events.is_captured() else self._hearing(this_thread()):
                if (row := watched.timeline.worked_on) is not None:
                    self._add_value(watched.timeline.rows, row, _NORMS, norm)

    def _place_first_losses(self, watched: WatchedLoader, row: Row, loss: torch.Tensor | None) -> None:
        """A loop may take all of a step's batches at once. If no graph has shown that, only its second step does."""
        losses, rows = watched.first_losses or [], watched.timeline.rows
        if not watched.is_trained and loss is not None and len(losses) < MOST_REVISED:
            watched.first_losses = [*losses, loss.detach().clone()]
            return
        step, watched.first_losses = row.written.step if row.written else 0, None
        own = [other for other in rows.recent if other.turn.is_trained and other.written and other.written.step < step]
        if len(own) == len(losses) and any(_LOSSES[0] not in other.values for other in own):
            self._arriving = deque(entry for entry in self._arriving if entry[2].name not in _LOSSES)
            for other, its_loss in zip(own, losses, strict=True):
                rows.withdraw(other, _LOSSES)
                self._add_value(rows, other, _LOSSES, its_loss)

    def _add_value(self, rows: Rows, row: Row, names: list[bytes], value: Any) -> None:
        for name in names:
            if name not in row.values:
                break
        else:
            return
        if type(value) is float or (type(value) is torch.Tensor and value.is_cpu and value.is_floating_point()):
            rows.add_value(row, name, value.item() if isinstance(value, torch.Tensor) else value)
        elif is_quick_to_capture(value):
            with suppress(LedgerError):
                if (captured := capture(name.decode(), value, 0)).size == 1:
                    row.values[name] = None
                    self._arriving.append((rows, row, captured))
                    self._write_arrived()

    def _write_sample_losses(self, watched: WatchedLoader) -> None:
        """They join the batch's own loss, which has left a GPU before them."""
        for row, found in watched.losses.results():
            self._write_arrived()
            for name, value in found.items():
                if name == LOSS and type(total := row.values.get(value.name)) is float:
                    value = value._replace(total=capture(name, total, 0))
                watched.timeline.rows.add_value(row, value.name, as_recorded(row.batch, value))

    def _write_arrived(self) -> None:
        """Only the training thread asks the GPU. Another could do so while that captures a graph, which is an error."""
        while self._arriving and self._arriving[0][2].ready():
            rows, row, value = self._arriving.popleft()
            rows.add_value(row, value.name, memoryview(value.to_bytes()).cast("d")[0])

    def _write_all_arrived(self) -> bool:
        """Returns whether nothing is left."""
        self._write_arrived()
        for watched in self._awake:
            self._write_sample_losses(watched)
        return not (self._arriving or any(watched.losses.has_due for watched in self._awake))

    # Time, and the end.

    def _each_second(self) -> None:
        self.gradients.write_steps()
        for watched in list(self._roster.all):
            rows = watched.timeline.rows
            is_old = time.monotonic() - watched.opened_at > _UNSETTLED_SECONDS or rows.serial > _UNSETTLED_ROWS
            if is_old and rows.serial and not (watched.facts.is_settled or watched in self._first_work_at):
                self._settle(watched, is_trained=False)
            rows.flush()

    def close(self, has_failed: bool) -> None:
        is_locked = this.lock.acquire(timeout=_LOCK_SECONDS)  # a thread that reads ahead may have been left in there
        try:
            self._end(has_failed)
        finally:
            if is_locked:
                this.lock.release()
        if not has_failed:
            self._folder.hand_over()

    def _end(self, has_failed: bool) -> None:
        try:
            if not has_failed:
                self._conclude()
        finally:
            for watched in self._roster.all:
                watched.is_retired = True
            self._folder.close(has_failed)

    def _conclude(self) -> None:
        if gradient_events.hidden.has_stepped:
            for watched in self._awake:
                watched.timeline.step(this_thread(), id(gradient_events.hidden), watched is self._latest)
        self.gradients.write_steps()
        wait_for_gpu(self._write_all_arrived)
        for watched in sorted(self._roster.all, key=lambda watched: watched not in self._first_work_at):
            if not (watched.facts.is_settled or watched.is_retired):
                self._settle_as_it_seems(watched)
        for watched in self._roster.all:
            if not watched.is_retired:
                watched.retire()
