"""Noticing what is probably a mistake in the user's loop. Nothing here moves the loader."""

from collections.abc import Iterable

from ledger.errors import LedgerError, warn
from ledger.loader.current import EndsStepUse
from ledger.loader.passes import IN_DOUBT, Commit, Pass
from ledger.loader.plan import Plan
from ledger.loader.refusals import FIRST_EPOCH, OWN_EPOCHS
from ledger.loader.witness import Witness
from ledger.order.batches import BatchInfo, BatchRow
from ledger.order.epochs import guess_epoch
from ledger.order.position import Position
from ledger.recording.values import Value
from ledger.recording.writer import RowWriter
from ledger.samples.habits import REORDERS

_MARK_EVERY = 16
LEFT_EARLY = "A pass was left early"


class Diagnostics:
    """Is told by the tracker what happens, and warns.

    Most checks are about how the loop steers its data. They are off for a plan that cannot be steered.
    """

    def __init__(self, plan: Plan, writer: RowWriter) -> None:
        self.ends_step_use = EndsStepUse()
        self._plan, self._writer = plan, writer
        self._loaded_state = self._warned_of_restart = self._warned_of_break = self._warned_of_peek = False
        self._short_step = False
        """Whether the last batch ended a step that had fewer than `accumulate` batches."""
        self._checks_short_steps = plan.steerable
        self._earlier_epoch = None if plan.sampler is None else guess_epoch(plan.sampler)
        """What the sampler seems to have been told before `record`, until the first pass."""
        self._witness = Witness()
        self._watches = plan.steerable
        self._saved_at: Position | None = None
        """The position in the latest state."""
        self._habits: set[str] = set()
        self._is_reordered = False
        """Whether `collate_fn` reorders the samples, and that has yet to be said."""
        self._witnessed = -1
        """The serial of the batch that the witness last heard of. A batch whose row failed comes again."""

    def note_habits(self, habits: Iterable[str]) -> None:
        """Every worker reports them anew."""
        for habit in habits:
            if habit not in self._habits:
                self._habits.add(habit)
                if habit == REORDERS:
                    self._is_reordered = True
                else:
                    warn(habit)

    def logged(self, values: Iterable[Value]) -> None:
        if self._is_reordered and any(one.size > 1 for one in values):
            self._is_reordered = False
            warn(REORDERS)

    def trust_steps(self) -> None:
        """A framework drives the loader, and its integration checks the optimizer's steps itself."""
        self._checks_short_steps = self._watches = False
        self._earlier_epoch = None
        self.pass_undone()

    def pass_undone(self) -> None:
        """The pass was rolled back, or ended by someone who knows what was trained."""
        self._witnessed = -1
        self._witness.forget_pass()

    def pass_taken_back(self) -> None:
        """Its batches never reached the loop's training."""
        self._witness.withdraw_suspicions()
        self.pass_undone()

    @property
    def optimizer_has_stepped(self) -> bool:
        return self._witness.has_stepped

    def taking_back(self, peek: Pass, peeks_before: int) -> None:
        """Warn if the batch that is taken back as a peek was probably trained on.

        That is so if the loop logged or saved after it, and an optimizer stepped or the same has happened before. In
        the rest of a resumed epoch the step is enough, since a loop that cuts its epochs may have one batch left.
        """
        has_stepped, is_rest = self._witness.has_stepped, peek.start.phase == "under way"
        seems_trained = (has_stepped or peeks_before) if peek.commit is Commit.NOTED else (has_stepped and is_rest)
        if seems_trained and not self._warned_of_peek:
            self._warned_of_peek = True
            warn(
                f"A pass was left after one batch of epoch {peek.start.epoch}, so it is taken for a peek, and the next "
                "pass gives that batch again. On several ranks, log and state_dict do not change that. If it was "
                "training, call set_epoch with the next epoch, or take the batches from one loader.forever()."
            )

    def state_saved(self, position: Position, is_iterating: bool) -> None:
        self._saved_at = position
        self._witness.saved(is_iterating)

    def state_loaded(self, joined: bool) -> None:
        if joined and (recording := self._writer.recording) is not None and recording.had_history:
            warn(
                f"{self._plan.path} has a history, and joining the job anew supersedes it. To go on with it, resume "
                "from a checkpoint that has the loader's state."
            )
        self._loaded_state, self._short_step = True, False

    def resumes_in_earlier_epoch(self, restored: Position, epoch: int) -> None:
        """That may be meant. Or the loop repeats a call that the unbroken job made some passes before."""
        warn(
            f"The state was saved at the end of epoch {restored.epoch}, and set_epoch({epoch}) goes back to an earlier "
            f"one, so the coming batches may not be those of an unbroken run. {OWN_EPOCHS}"
        )

    def resumes_in_later_epoch(self, restored: Position, epoch: int) -> None:
        """That may be meant. Or the loop adds an offset to `loader.epoch`, which has that offset already."""
        warn(
            f"The state was saved at the end of epoch {restored.epoch}, and set_epoch({epoch}) passes over the next "
            f"one, so the coming batches may not be those of an unbroken run. {FIRST_EPOCH}"
        )

    def repeats_saved_epoch(self, epoch: int) -> None:
        warn(
            f"The state was saved at the end of epoch {epoch}, the first pass after the load found no batch left, and "
            f"set_epoch({epoch}) now starts that whole epoch again. If that pass was only a look at the data, or a "
            "prefetcher's start, read loader.epoch after it."
        )

    def check_start(self, start: Position) -> None:
        """Refuse a later epoch in a run with a history, if no state says which history it goes on from."""
        if start.epoch and not start.serial and self._supersedes_history():
            raise LedgerError(
                f"{self._plan.path} has a history, and this job starts at epoch {start.epoch} without a "
                "state, so nothing says which batches its weights have seen. Save loader.state_dict() with "
                "the checkpoint and load it, or record to a new directory."
            )

    def check_first_epoch(self, is_chosen: bool) -> None:
        """Warn if the loader starts at epoch 0 by default, and its sampler seems to stand in another."""
        earlier, self._earlier_epoch = self._earlier_epoch, None
        if earlier is not None and not is_chosen and not self._loaded_state:
            name, epoch = earlier
            warn(
                f"The sampler has {name}={epoch}, and the ledger starts it at epoch 0. To start at another epoch, call "
                "set_epoch after ledger.record. If epoch 0 is right, set_epoch(0) says so."
            )

    def before_batch(self, position: Position, batch: BatchInfo, row: BatchRow, by_advance: bool) -> None:
        if self._watches and position.serial != self._witnessed:
            self._witnessed = position.serial
            is_empty = batch.failed or (batch.dropped != () and len(batch.dropped) == len(batch.indices))
            self._witness.batch(row.epoch, row.ends_step, is_empty, by_advance)
        if position.serial == 1:  # so the first batch was no peek
            self._warn_of_restart()

    def batch_counted(self, one: Pass, before: Position, after: Position) -> None:
        self._short_step = not after.microbatch and before.microbatch + 1 < self._plan.accumulate
        if not after.serial % _MARK_EVERY and one.commit not in IN_DOUBT:
            self._mark(after.serial, after, after.offset)
        if self._plan.ranks_share == "length":
            self._writer.note_count(after.passes, after.epoch, after.batch + (after.phase != "done"), False)

    def ran_dry(self, position: Position) -> None:
        if self._plan.ranks_share == "length":
            self._writer.note_count(position.passes, position.epoch, position.batch, True)

    def pass_confirmed(self, one: Pass) -> None:
        wanted = one.start.order
        order = hash((*wanted.batches, wanted.epoch or 0)) if wanted else 0
        self._mark(0, one.start, (order ^ (one.queue.fingerprint or 0)) % 2**32)

    def pass_left(self, one: Pass, position: Position) -> None:
        """The loop goes on to the next epoch by itself, with that pass standing at `position`."""
        if position.phase == "under way" and self._plan.loses_on_break() and not self._warned_of_break:
            self._warned_of_break = True
            warn(
                f"{LEFT_EARLY}, and the sampler goes on from where it was read to. The ledger reads it a few thousand "
                "indices ahead, so the next pass passes over those. "
                "Keep one iterator, such as that of loader.forever(), and take each stretch of training from it."
            )
        passes_are_longer = one.start.serial > one.start.passes
        if one.commit is Commit.SAVED and one.counted == 1 and position.phase == "under way" and passes_are_longer:
            warn(
                f"A pass was left after one batch of epoch {one.start.epoch}, and state_dict was called, so it "
                "is no peek: it counts as a step, and as that epoch. To look at data, use loader.fetch(indices)."
            )

    def new_pass(self, left_at: Position | None) -> None:
        """The loop starts a pass. The last one, if it counts, stands at `left_at`."""
        if left_at is not None and left_at.phase == "under way" and left_at == self._saved_at:
            self._witness.cut_after_save()
        self._witness.pass_left()

    def pass_ended(self) -> None:
        self._warn_of_restart()
        self._witness.pass_ended()
        short, self._short_step = self._short_step and not self._witness.stepped_last, False
        if short and self._checks_short_steps and not self.ends_step_use.seen:
            self._checks_short_steps = False  # once is enough
            self._witness.note_steps_warning()
            warn(
                f"The epoch's last step had fewer than accumulate={self._plan.accumulate} batches, and the loop "
                "never read current.ends_step, so its optimizer steps may not be the ledger's. Step on ends_step."
            )

    def stop(self) -> None:
        self._witness.close()

    def closed(self, position: Position) -> None:
        self._witness.settle()
        count = self._plan.pass_count
        if count is not None and (left := count - position.passes - (position.phase == "done")) > 0:
            warn(
                f"The replay was closed at step {position.step}, with {left} of its {count} "
                "pass(es) not played to the end. Each loop over it is one pass; loader.forever() plays them all."
            )

    def _supersedes_history(self) -> bool:
        """Whether this job starts afresh in a run that has batches already."""
        recording = self._writer.recording
        return self._plan.steerable and not self._loaded_state and recording is not None and recording.had_history

    def _warn_of_restart(self) -> None:
        if not self._warned_of_restart and self._supersedes_history():
            self._warned_of_restart = True
            warn(
                f"{self._plan.path} has a history, and this job loaded no state, so it starts again at step 0 "
                "and supersedes it. To resume, call load_state_dict; to keep both, use a new directory."
            )

    def _mark(self, serial: int, position: Position, order: int) -> None:
        """Let rank 0 compare where the ranks stand."""
        if self._plan.ranks_share == "order":
            self._writer.mark(position.passes, serial, position.epoch, position.step, order)
