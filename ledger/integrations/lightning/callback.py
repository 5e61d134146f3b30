"""The callback that follows a Lightning `Trainer`, and the state that it adds to a checkpoint."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.utilities import CombinedLoader
from torch.optim import Optimizer

from ledger.errors import LedgerError
from ledger.integrations.common.helpers import LossLog, batches_behind, require_history, whole
from ledger.integrations.lightning import progress
from ledger.integrations.lightning.loaders import Intake, TrainingLoaders, is_recorded
from ledger.loader.framework import Cursor, FrameworkDriver, Start, saved_at

_KEY = "ledger"


class _StepStart(NamedTuple):
    """Where things stood before the first batch of the step under way. A checkpoint goes back to there."""

    epoch: int
    batches: int
    positions: dict[int, Cursor]


class _Batch:
    """The batch under way: the loaders that it is from, and whether an optimizer has stepped on it."""

    def __init__(self, trainer: Trainer, drivers: list[FrameworkDriver]) -> None:
        self.drivers, self._global_step, self._was_heard = drivers, trainer.global_step, False
        optimizers = [
            optimizer for optimizer in trainer.optimizers if isinstance(optimizer, Optimizer) and optimizer.param_groups
        ]
        is_manual = not trainer.lightning_module.automatic_optimization
        self.is_by_hand = is_manual and not optimizers
        """Whether the module changes its weights in a way of its own, so that only `accumulate=` tells the steps."""
        # `global_step` misses the steps of `self.optimizers(use_pl_optimizer=False)`.
        self._hooks = [optimizer.register_step_post_hook(self._hear) for optimizer in optimizers if is_manual]

    def _hear(self, *step: Any) -> None:
        self._was_heard = True

    def has_stepped(self, trainer: Trainer) -> bool:
        return self._was_heard or trainer.global_step != self._global_step

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()


class LedgerCallback(Callback):
    """Counts each batch as the module gets it, logs its loss, and keeps the loader's state in every checkpoint."""

    def __init__(self) -> None:
        self._intake = Intake()
        self._training: TrainingLoaders | None = None
        self._saved: dict[str, Any] | None = None
        """Our entry in the checkpoint that was loaded. It is kept until training starts."""
        self._unrecorded: progress.PlainCheckpoint | None = None
        """In its place, where a checkpoint stands that was saved without the ledger."""
        self._epoch = 0
        """Lightning's number for the epoch that the loader's cursor is in."""
        self._step_start: _StepStart | None = None
        self._batch: _Batch | None = None
        self._resumes_schedule = False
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
            if self._batch is not None and self._batch.has_stepped(trainer):
                self._decide_step(trainer, training, self._batch)
            back = self._step_start
            states = training.states(back and back.positions)
            checkpoint[_KEY] = {
                "loader": states.pop(training.leads),
                "leads": training.leads,
                "others": states,
                "epoch": self._epoch if back is None else back.epoch,
                "batches": back and back.batches,
                "validation": self._saved_validation
                | {at: validation.state_at_last_step() for at, validation in self._validation.items()},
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
        self._epoch, self._step_start, self._batch = trainer.current_epoch, None, None
        training = self._follow(trainer, again=True)
        if self._saved is not None:
            self._resume(trainer, training, self._saved)
        elif (at := self._unrecorded) is not None:
            self._join(trainer, training, at)
        # Lightning has made its iterator before this hook, so it is made again where the loader now stands. A stream at
        # an epoch's start is spared: one start more than in the plain job would move its generators and its epoch.
        was_moved = self._saved is not None or self._unrecorded is not None
        keeps_pass = training.has_stream and training.leader.cursor.phase == "fresh"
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
        self._training = training
        return training

    def _join(self, trainer: Trainer, training: TrainingLoaders, at: progress.PlainCheckpoint) -> None:
        """From a checkpoint that was saved without the ledger, go on where the plain job stood."""
        step, length = trainer.global_step, training.leader.length_without_exclusions
        is_limited = trainer.num_training_batches != training.leader.length
        length = int(trainer.num_training_batches) if is_limited and length else length
        if trainer.lightning_module.automatic_optimization:
            training.follow_accumulation(_accumulation(trainer, at.epoch))
        elif len(trainer.optimizers) > 1 or not step:  # global_step counts the steps of each optimizer
            each = training.leader.accumulate
            step = at.epoch * math.ceil((length or 0) / each) + math.ceil(at.batch / each)
        reloads = trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        has_other_length = at.length and length and at.length != length
        if at.batch and has_other_length and not reloads:
            raise LedgerError(
                f"The checkpoint's epochs had {at.length:g} batches, and now have {length}, so its {at.batch} batches "
                "would name another place in the epoch. Join with the job's own batch size and ranks, which may change "
                "after that, or from a checkpoint between two epochs."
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
        if len(training.drivers) > 1 and training.leader.cursor.phase == "fresh" and not training.has_stream:
            # A hook may have read from the loaders. Give that up, or the real pass would look like a second round.
            training.end_epoch()
            progress.read_again(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        training = self._follow(trainer)
        self._batch = self._commit(trainer, training)
        if pl_module.automatic_optimization:  # so that `current.ends_step` is right in training_step
            training.decide_step(self._batch.drivers, progress.will_step(trainer))

    def _commit(self, trainer: Trainer, training: TrainingLoaders) -> _Batch:
        """Count the batch that is starting."""
        if self._resumes_schedule:  # the scheduler acts only as an epoch starts
            trainer.accumulate_grad_batches, self._resumes_schedule = _accumulation(trainer, self._epoch), False
        if training.upcoming_is_last():
            progress.make_last(trainer)
        if trainer.lightning_module.automatic_optimization:
            training.follow_accumulation(trainer.accumulate_grad_batches)
        if self._step_start is None:
            self._step_start = _StepStart(self._epoch, progress.batches_so_far(trainer), training.positions())
        for driver in training.drivers.values():
            driver.number_upcoming(progress.logged_step(trainer), not trainer.lightning_module.automatic_optimization)
        return _Batch(trainer, training.commit(progress.ends_epoch(trainer)))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        training = self._follow(trainer)
        # Lightning passes over a batch that is None, with no call of on_train_batch_start.
        drivers = self._end_batch(trainer, training, self._batch or self._commit(trainer, training))
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:
            self._losses.log(drivers, lambda: _batch_loss(trainer, loss))

    def _end_batch(self, trainer: Trainer, training: TrainingLoaders, batch: _Batch) -> list[FrameworkDriver]:
        self._batch = None
        batch.close()
        self._decide_step(trainer, training, batch)
        if trainer.lightning_module.automatic_optimization and progress.ends_epoch(trainer):
            training.restart_step()  # the next epoch begins with zero_grad
            self._step_start = None
        return batch.drivers

    def _decide_step(self, trainer: Trainer, training: TrainingLoaders, batch: _Batch) -> None:
        if not batch.is_by_hand:
            training.decide_step(batch.drivers, batch.has_stepped(trainer))
        if not training.leader.microbatch:
            self._step_start = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        training, left = self._follow(trainer), self._batch
        if left is not None:  # the module's on_train_batch_start has returned -1
            self._end_batch(trainer, training, left)
        stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if left or training.leader.had_last or not stopping:  # it also fires where training stops in mid-epoch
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
        if self._batch is not None:
            self._batch.close()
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
    return next((callback for callback in callbacks if isinstance(callback, GradientAccumulationScheduler)), None)


def _accumulation(trainer: Trainer, epoch: int) -> int:
    scheduler = _scheduler(trainer)
    return trainer.accumulate_grad_batches if scheduler is None else scheduler.get_accumulate_grad_batches(epoch)
