"""Lightning: `Trainer(callbacks=[LedgerCallback()])`."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ledger.errors import LedgerError, warn
from ledger.integrations._common import LossLog, batches_behind, check_accumulation, require_history, whole
from ledger.integrations._extras import extra
from ledger.loader.framework import FrameworkDriver, Position, Start, saved_at

with extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import GradientAccumulationScheduler
    from lightning.pytorch.utilities import CombinedLoader

    from ledger.integrations import _lightning_progress as progress
    from ledger.integrations._lightning_loaders import Intake, TrainingLoaders, is_recorded

__all__ = ["LedgerCallback"]

_KEY = "ledger"


class _StepStart(NamedTuple):
    """Where things stood before the first batch of the latest step. A checkpoint in its middle goes back to there."""

    global_step: int
    batches: int
    positions: dict[int, Position]


class LedgerCallback(Callback):
    """Counts each batch as the module gets it, logs its loss, and keeps the loader's position in every checkpoint."""

    def __init__(self) -> None:
        self._intake = Intake()
        self._training: TrainingLoaders | None = None
        self._saved: dict[str, Any] | None = None
        """Our entry in the checkpoint that was loaded. It is kept until training starts."""
        self._unrecorded: progress.Unrecorded | None = None
        """In its place, where a checkpoint stands that was saved without the ledger."""
        self._epoch = 0
        """Lightning's number for the epoch that the loader's position is in."""
        self._step_start: _StepStart | None = None
        self._in_batch: tuple[int, list[FrameworkDriver]] | None = None
        """`global_step` when the batch under way began, and the loaders that it is from."""
        self._resumes_schedule = self._warned_of_steps = False
        self._losses = LossLog()
        self._validation: dict[int, FrameworkDriver] = {}
        self._saved_validation: dict[int, dict[str, str]] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._intake.start(trainer)

    # Checkpoints.

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._saved is not None:
            checkpoint[_KEY] = self._saved
        elif (training := self._training) is not None:
            back = self._step_start
            if back is not None and trainer.global_step != back.global_step and not training.leader.microbatch:
                back = None
            states = training.states(back and back.positions)
            checkpoint[_KEY] = {
                "loader": states.pop(training.leads),
                "leads": training.leads,
                "others": states,
                "epoch": self._epoch,
                "batches": back and back.batches,
                "validation": self._saved_validation
                | {at: one.state_at_last_step() for at, one in self._validation.items()},
            }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        self._training, self._validation, self._unrecorded = None, {}, None
        self._saved = saved = checkpoint.get(_KEY)
        if "loops" not in checkpoint:
            return
        if saved is not None:
            progress.edit_checkpoint(checkpoint, saved["epoch"], saved_at(saved["loader"]).phase, saved["batches"])
            self._saved_validation = dict(saved["validation"])
        elif at := progress.read_checkpoint(checkpoint, lambda epoch: _accumulation(trainer, epoch)):
            progress.edit_checkpoint(checkpoint, at.epoch, at.phase, at.batches)
            self._unrecorded = at

    # Training.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise LedgerError(
                "A training_step that takes dataloader_iter fetches batches where no callback sees them. "
                "Let it take the batch."
            )
        self._epoch, self._step_start, self._in_batch = trainer.current_epoch, None, None
        training = self._follow(trainer, again=True)
        if self._saved is not None:
            self._resume(trainer, training, self._saved)
        elif (at := self._unrecorded) is not None:
            self._join(trainer, training, at)
        # Lightning has made its iterator before this hook, so it is made again where the loader now stands. A stream at
        # an epoch's start is spared: one start more than in the plain job would move its generators and its epoch.
        was_moved = self._saved is not None or self._unrecorded is not None
        keeps_pass = training.has_stream and training.leader.position.phase == "fresh"
        keeps_pass &= bool(self._epoch) or not was_moved  # Lightning itself starts each later epoch's
        self._saved = self._unrecorded = None
        if trainer.global_step:
            remedy = "Save a checkpoint, and pass it to fit as ckpt_path."
            require_history(training.leader, f"step {trainer.global_step}", remedy)
        training.begin_epoch(self._epoch)
        if not keeps_pass:
            progress.read_again(trainer)

    def _follow(self, trainer: Trainer, again: bool = False) -> TrainingLoaders:
        """The present training loaders. If `train_dataloader()` has made new ones, they go on where the last ones were.

        With `again`, even the same loaders are looked at anew, as a second `fit` needs.
        """
        earlier = self._training
        is_same = earlier is not None and earlier.are_those_of(trainer)
        if earlier is not None and is_same and not again:
            return earlier
        training = TrainingLoaders(trainer, self._intake)
        if earlier is not None and not is_same and trainer.global_step:
            training.follow_accumulation(earlier.leader.accumulate)
            training.restore(earlier.states())
        elif not is_same and trainer.lightning_module.automatic_optimization:
            for driver in training.drivers.values():
                check_accumulation(driver, "accumulate_grad_batches", trainer.accumulate_grad_batches)
        self._training = training
        return training

    def _join(self, trainer: Trainer, training: TrainingLoaders, at: progress.Unrecorded) -> None:
        """From a checkpoint that was saved without the ledger, go on where the plain job stood."""
        step, length = trainer.global_step, training.leader.length_without_exclusions
        is_limited = trainer.num_training_batches != training.leader.length
        length = int(trainer.num_training_batches) if is_limited and length else length
        if trainer.lightning_module.automatic_optimization:
            training.follow_accumulation(_accumulation(trainer, at.epoch))
        else:  # global_step counts the steps of each optimizer
            each = training.leader.accumulate
            step = at.epoch * math.ceil((length or 0) / each) + math.ceil(at.batch / each)
        reloads = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        has_other_length = at.length and length and at.length != length
        if at.batch and has_other_length and not reloads:
            warn(
                f"The checkpoint's epochs had {at.length:g} batches, and now have {length}, so its {at.batch} batches "
                "name another place in the epoch: samples are repeated or missed. Join with the job's own batch size "
                "and ranks; after that they may change."
            )
        training.join(Start(at.epoch, at.batch, step, at.phase == "done"))
        self._move_lightning(trainer, training, at.epoch, training.leader.state_at(None))

    def _resume(self, trainer: Trainer, training: TrainingLoaders, saved: dict[str, Any]) -> None:
        states = {saved.get("leads", 0): saved["loader"], **saved.get("others", {})}
        if _scheduler(trainer) is not None:
            training.follow_accumulation(saved_at(saved["loader"]).accumulate)
        training.restore(states)
        self._move_lightning(trainer, training, saved["epoch"], states[training.leads])

    def _move_lightning(self, trainer: Trainer, training: TrainingLoaders, epoch: int, state: dict[str, str]) -> None:
        """Set Lightning's counters to where the leading loader has been put."""
        at, limit, self._epoch = saved_at(state), trainer.num_training_batches, epoch
        if at.phase == "under way":
            accumulate, self._resumes_schedule = _accumulation(trainer, epoch), True
            behind = batches_behind(training.leader, at, accumulate)
            progress.move_to_batch(trainer, behind if behind < limit else int(limit - 1) // accumulate * accumulate)
        elif training.leader.had_last and not progress.skips_end_of_epoch(trainer):
            progress.move_to_batch(trainer, limit if isinstance(limit, int) else at.batch)
        else:
            training.end_epoch()
            self._epoch += at.phase == "done"
            progress.start_epoch(trainer, self._epoch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        training = self._follow(trainer)
        training.begin_epoch(self._epoch)
        if len(training.drivers) > 1 and training.leader.position.phase == "fresh" and not training.has_stream:
            # A hook may have read from the loaders. Give that up, or the real pass would look like a second round.
            training.end_epoch()
            progress.read_again(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._commit(trainer, is_trained=True)

    def _commit(self, trainer: Trainer, is_trained: bool) -> tuple[int, list[FrameworkDriver]]:
        """Count the batch that is starting, and say whether it ends a step or the epoch. Returns `_in_batch`."""
        training = self._follow(trainer)
        leader = training.leader
        if self._resumes_schedule:  # the scheduler acts only as an epoch starts
            trainer.accumulate_grad_batches, self._resumes_schedule = _accumulation(trainer, self._epoch), False
        if training.upcoming_is_last():
            progress.make_last(trainer)
        ends_epoch = progress.ends_epoch(trainer)
        if trainer.lightning_module.automatic_optimization:
            training.follow_accumulation(trainer.accumulate_grad_batches)
            ends_step = is_trained and progress.will_step(trainer)
            if leader.replays and not ends_epoch:
                leader.check_step(leader.upcoming().ends_step, ends_step, "Accumulate as the recorded run did.")
        else:
            ends_step = is_trained and leader.upcoming().ends_step
        if not leader.microbatch:
            self._step_start = _StepStart(trainer.global_step, progress.batches_so_far(trainer), training.positions())
        self._in_batch = trainer.global_step, training.commit(ends_epoch, ends_step)
        return self._in_batch

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning passes over a batch that is None, with no call of on_train_batch_start.
        is_trained = self._in_batch is not None
        before, drivers = self._in_batch or self._commit(trainer, is_trained=False)
        leader, has_stepped, self._in_batch = drivers[0], trainer.global_step != before, None
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            self._losses.log(drivers, lambda: _batch_loss(trainer, loss))
        if is_trained and not pl_module.automatic_optimization:
            remedy = "With manual optimization, step when trainer.train_dataloader.current.ends_step is true."
            leader.check_step(not leader.microbatch, has_stepped, remedy)
        elif not (leader.microbatch or has_stepped):
            self._note_step_not_taken(
                "The strategy carries its short last step over" if is_trained else "Its last batch is None"
            )

    def _note_step_not_taken(self, cause: str) -> None:
        self._step_start = None
        if not self._warned_of_steps:
            self._warned_of_steps = True
            warn(
                f"Epoch {self._epoch} ends without a step of Lightning's. {cause}. Training is unchanged, but a "
                "ledger's step ends with its epoch, so the ledger's steps gain one on global_step with each such "
                "epoch. Where the two must agree, let every epoch end with a whole step."
            )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        training, was_left, self._in_batch = self._follow(trainer), self._in_batch is not None, None
        stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if was_left or training.leader.had_last or not stopping:  # it also fires where training stops in mid-epoch
            if was_left or training.leader.microbatch:
                self._note_step_not_taken("It was left in the middle of one")
            training.end_epoch()
            self._epoch += 1
            trainer.should_stop |= training.leader.is_over

    # Validation loaders that are recorded too.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for at, loader in enumerate(CombinedLoader(trainer.val_dataloaders).flattened):
            earlier = self._validation.pop(at, None)
            if not is_recorded(trainer, loader):
                continue
            if any(loader is one for one in progress.training_loaders(trainer)[0]):
                raise LedgerError(
                    "The training loader is also a validation loader, whose batches would count as trained on. "
                    "Validate with a plain DataLoader, or with one that records to a directory of its own."
                )
            if earlier is not None and earlier.loader is loader:
                self._validation[at] = earlier
                continue
            self._validation[at] = driver = self._intake.driver_of(trainer, loader)
            state = self._saved_validation.pop(at, None) if earlier is None else earlier.state_at_last_step()
            if state is not None and trainer.state.fn == "fit" and trainer.global_step:
                driver.restore(state)
                driver.end_epoch()  # Lightning starts an interrupted validation again

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (driver := self._validation.get(dataloader_idx)) is not None and not trainer.sanity_checking:
            if batch_idx + 1 == trainer.num_val_batches[dataloader_idx]:
                driver.cut_epoch()
            driver.commit()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for driver in self._validation.values():
            driver.end_epoch()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._stop()
        for driver in self._drivers() if progress.ends_process(trainer) else ():
            driver.loader.close()

    def _drivers(self) -> list[FrameworkDriver]:
        return [*(self._training.drivers if self._training else {}).values(), *self._validation.values()]

    def _stop(self) -> None:
        """Lightning ends a plain loader's workers here. A trainer is freed only by the garbage collector."""
        self._intake.stop()
        for driver in self._drivers():
            driver.stop_workers()


def _batch_loss(trainer: Trainer, returned: Any) -> Any:
    """The loss that `training_step` returned, given what Lightning has made of it."""
    if not trainer.lightning_module.automatic_optimization:
        return returned  # it need not be returned on every rank, so a DTensor's parts cannot be gathered
    # All ranks of a DTensor's mesh come here, since each has run its backward pass.
    return whole(returned) * trainer.accumulate_grad_batches


def _scheduler(trainer: Trainer) -> GradientAccumulationScheduler | None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return next((one for one in callbacks if isinstance(one, GradientAccumulationScheduler)), None)


def _accumulation(trainer: Trainer, epoch: int) -> int:
    scheduler = _scheduler(trainer)
    return trainer.accumulate_grad_batches if scheduler is None else scheduler.get_accumulate_grad_batches(epoch)
