"""One call of `Trainer.train`: its loader, and what keeps that in step with the Trainer's counters."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import torch
import transformers.trainer
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

import ledger
from ledger import LedgerLoader
from ledger.errors import LedgerError, warn
from ledger.format.directory import RunDirectory, absolute
from ledger.format.paths import PathLike
from ledger.integrations.common.accelerate_dealing import dealing_of, load_as_accelerate, set_dataset_epoch
from ledger.integrations.common.helpers import LossLog, batches_behind, own_state, replaced, with_all_ranks
from ledger.integrations.transformers.loss import OwnLoss
from ledger.integrations.transformers.options import LedgerArguments, options_for, unprepared, was_prepared
from ledger.integrations.transformers.progress import (
    SavedTraining,
    epochs_on_other_shape,
    first_step_after,
    saved_progress,
)
from ledger.integrations.transformers.rows import Rows
from ledger.integrations.transformers.samples import no_samples, token_losses
from ledger.loader.framework import FrameworkDriver, SavedAt, Start, record_dealt, saved_at


class Training(TrainerCallback):
    """Records one call of `train`, as a callback and by wrapping some of the Trainer's methods.

    It is an object of its own, and no part of the mixin, so that its names cannot clash with a Trainer subclass's.
    """

    driver: FrameworkDriver

    def __init__(
        self,
        trainer: Trainer,
        settings: LedgerArguments,
        resumed: TrainerState | None,
        default_directory: Callable[[], str],
    ) -> None:
        self._trainer, self._settings, self._default_directory = trainer, settings, default_directory
        self._resumed_state = resumed
        self._resumed = None if resumed is None else saved_progress(resumed)
        self._own_loss, self._losses = OwnLoss(trainer), LossLog()
        self.progress = SavedTraining()
        self._batch_size: int | None = None
        """That of the loader, once there is one. `auto_find_batch_size` starts again with a smaller one."""
        self.batches_in_epoch = 0
        """The epoch's batches so far, as the Trainer counts them."""
        self.planned_epochs = 0
        self._length: int | None = None
        """The batches that the Trainer takes in an epoch."""
        self._step_begun = -1
        """`global_step` at the latest batch. While it is still the same, the optimizer has not stepped since."""
        self._epoch_of_step = 0
        """The epoch in which the latest step began. A callback can end an epoch in the middle of one."""
        self._epoch_has_begun, self._is_prepared = False, True
        self.losses_of_step: list[tuple[torch.Tensor, Callable[[], torch.Tensor]]] = []
        """For each batch of the latest step: what its backward pass began with, and what gives its own loss."""

    @contextmanager
    def running(self, batch_size: Callable[[], int]) -> Iterator[None]:
        trainer = self._trainer
        # On the instance, since a subclass need not call its base.
        wrappers: list[tuple[object, str, Callable[..., Any]]] = [
            (trainer, "get_train_dataloader", lambda make: self._open(make, batch_size())),
            (trainer, "get_batch_samples", self._take_batches),
            (trainer, "training_step", self._step),
            (trainer, "get_resumed_dataloader", _skip_unless_recorded)
            if hasattr(Trainer, "get_resumed_dataloader")
            else (transformers.trainer, "skip_first_batches", _skip_unless_recorded),  # before 5.25
        ]
        with ExitStack() as stack:
            stack.push(self._close)
            trainer.add_callback(self)
            stack.callback(trainer.pop_callback, self)
            for owner, name, wrapper in wrappers:
                stack.enter_context(replaced(owner, name, partial(wrapper, getattr(owner, name))))
            yield

    def _close(self, *error: Any) -> None:
        if self._batch_size is None:
            return
        if self.driver.loader is self._settings.replay:  # the user made it, and closes it
            self.driver.reserve_iterator(False)
        else:
            self.driver.loader.__exit__(*error)

    # The loader.

    def _open(self, make: Callable[[], DataLoader[Any]], batch_size: int) -> DataLoader[Any]:
        if self._batch_size == batch_size:
            return self.driver.loader  # a subclass or a callback asks again while training
        trainer, replay = self._trainer, self._settings.replay
        self.progress, self.batches_in_epoch = SavedTraining(), 0
        loader = replay if isinstance(replay, LedgerLoader) else unprepared(trainer, make, self._settings)
        self._is_prepared = loader is replay or was_prepared(loader)
        # Only now, since `make` may change the accelerator's settings.
        dealing = dealing_of(trainer.accelerator, loader, self._is_prepared, own_draws=True)
        # Each rank has all of a loader that Accelerate would not have prepared, unless the user has recorded it.
        dealing = dealing._replace(splits=self._is_prepared or isinstance(loader, LedgerLoader))
        if isinstance(replay, str | os.PathLike):
            loader = self._replayed(loader, replay)
        elif not isinstance(loader, LedgerLoader):
            loader = record_dealt(
                loader, self._directory(), dealing, **options_for(trainer, loader, self._settings.options)
            )
        elif self._settings.options:
            raise LedgerError("ledger_options= is for a loader that the Trainer records. Pass them to ledger.record.")
        self.driver = driver = FrameworkDriver(loader, "The training loader")
        self._batch_size = batch_size
        driver.attach()
        driver.deal(dealing)
        driver.draw_as_plain()
        if self._is_prepared or was_prepared(driver.plain):
            load_as_accelerate(trainer.accelerator, driver)
        driver.reserve_iterator(True)
        driver.declare_accumulation("gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
        return loader

    def _directory(self) -> PathLike:
        return self._settings.directory or self._default_directory()

    def _replayed(self, plain: DataLoader[Any], path: PathLike) -> DataLoader[Any]:
        self.progress.replay_start = start = first_step_after(self._resumed_state)
        in_place = self._settings.directory is None and absolute(self._directory()) == RunDirectory.open(path).location
        into, key_of = None if in_place else self._directory(), self._settings.options.get("key_of")
        exact = self._settings.options.get("exact", True)
        return ledger.replay(plain, path, start=start, into=into, key_of=key_of, exact=exact)

    # Where training starts and ends.

    def plan(self, epochs: int, steps_per_epoch: int, max_steps: int) -> tuple[int, int]:
        """Put the loader at the checkpoint, if any. Returns how many epochs the Trainer may run, and its last step."""
        progress, by_steps = self.progress, self._trainer.args.max_steps > 0
        progress.steps_per_epoch = steps_per_epoch
        if self._resumed is not None:
            self._resume(self._resumed)
        elif self._resumed_state is not None:
            self._join(self._resumed_state)
        if not by_steps:
            max_steps += progress.extra_steps
        elif progress.extra_steps:
            epochs = math.ceil((max_steps - progress.extra_steps) / steps_per_epoch)
        self.planned_epochs, self._length = epochs, self.driver.length
        # `skip` uses up data and no steps, so more epochs may be needed. `on_epoch_end` knows when to stop.
        has_steps_left = by_steps and self.driver.loader.step < max_steps
        return sys.maxsize if has_steps_left else epochs, max_steps

    def _resume(self, saved: SavedTraining) -> None:
        self.driver.restore(own_state(self.driver, saved.loader or {}))
        self.progress.extra_steps = saved.extra_steps
        is_reshaped = self.driver.has_adapted or saved.steps_per_epoch != self.progress.steps_per_epoch
        self._move_trainer(saved.epoch, saved_at(saved.loader or {}), is_reshaped)

    def _move_trainer(self, epoch: int, at: SavedAt, is_reshaped: bool) -> None:
        """Set the counts that the Trainer will start from to where the loader has been put."""
        driver, progress, accumulate = self.driver, self.progress, self._trainer.args.gradient_accumulation_steps
        is_done = at.phase == "done" or driver.had_last  # a change of the data can leave nothing of the epoch
        progress.epoch = epoch + is_done
        if driver.is_stream and driver.has_adapted:  # the epoch is read anew, or the next one starts
            progress.epoch = driver.coming_epoch
        elif at.phase == "under way" and not is_done:
            self.batches_in_epoch = batches_behind(driver, at, accumulate)
        else:
            driver.end_epoch()
        if driver.length is not None and is_reshaped:
            assert self._resumed_state is not None
            at_epoch_end = self._resumed_state.global_step + math.ceil(driver.batches_left() / accumulate)
            progress.extra_steps = at_epoch_end - (progress.epoch + 1) * progress.steps_per_epoch

    def _join(self, state: TrainerState) -> None:
        """From a plain Trainer's checkpoint, go on where that Trainer would, which knows nothing of `exclude=`."""
        driver, accumulate = self.driver, self._trainer.args.gradient_accumulation_steps
        length = driver.length_without_exclusions
        per_epoch = math.ceil(length / accumulate) if length else self.progress.steps_per_epoch
        epoch, steps = divmod(state.global_step, per_epoch)
        is_reshaped = length != driver.length
        if not driver.replays and (ended := epochs_on_other_shape(state, per_epoch)) is not None:
            epoch, steps, is_reshaped = ended, 0, True
        if steps and not (driver.replays or driver.is_stream) and driver.draw(epoch) and epoch:
            warn(
                f"The sampler shuffles with the global generators, and the checkpoint does not say how they stood "
                f"when epoch {epoch} began. As in the plain Trainer, the rest of that epoch has another order, "
                "which repeats some samples and misses others. To avoid that, join between two epochs."
            )
        driver.join(Start(epoch, steps * accumulate, state.global_step))
        at = SavedAt(state.global_step, steps * accumulate, "under way" if steps else "fresh", False, accumulate)
        self._move_trainer(epoch, at, is_reshaped)

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self._epoch_has_begun = False
        self.driver.reserve_iterator(False)  # until the Trainer has made its iterator
        if self._is_prepared or not self.driver.is_stream:
            set_dataset_epoch(self.driver)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        driver, progress = self.driver, self.progress
        if not self.batches_in_epoch and driver.cursor.steps_to_skip:
            control.should_training_stop = False  # the Trainer takes an epoch that is skipped whole for an empty loader
        if driver.had_last or not control.should_training_stop:  # a stop in mid-epoch comes here too
            driver.end_epoch()
            progress.epoch, self.batches_in_epoch = progress.epoch + 1, 0
            # With max_steps, further epochs make up for the data that `skip` has used up.
            made_up = math.ceil(driver.cursor.batches_skipped / (self._length or sys.maxsize)) * (args.max_steps > 0)
            control.should_training_stop |= driver.is_over or progress.epoch >= self.planned_epochs + made_up

    # Batches.

    def _take_batches(self, take: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._epoch_has_begun:
            self._epoch_has_begun = True
            self.driver.reserve_iterator(True)
        return take(*args, **kwargs)

    def _step(
        self,
        training_step: Callable[..., torch.Tensor],
        model: torch.nn.Module,
        inputs: Any,
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> torch.Tensor:
        trainer, driver = self._trainer, self.driver
        self.batches_in_epoch += 1
        # The Trainer ends its epoch at `len(loader)`. The sampler may have more, if its length is an estimate.
        if self.batches_in_epoch == self._length and not driver.replays:
            driver.cut_epoch()
        if not driver.microbatch:
            self._epoch_of_step, self.losses_of_step = self.progress.epoch, []
        self._step_begun = trainer.state.global_step
        driver.follow_accumulation(trainer.args.gradient_accumulation_steps)
        driver.number_upcoming(trainer.state.global_step + 1)
        driver.commit()
        driver.decide_step(trainer.accelerator.sync_gradients)
        step = partial(self._own_loss.step, model, partial(training_step, model, inputs), inputs, num_items_in_batch)
        rows, current, insists = driver.loader.dataset, driver.loader.current, self._settings.log_samples
        if isinstance(rows, Rows) and current is not None:
            driver.describe_packs(rows.lengths_in(current.indices, current.keys) if current.keys else None)
        with ExitStack() as stack:
            if self._own_loss.shifts_labels() and (insists or not trainer.args.torch_compile):
                stack.enter_context(token_losses(model, inputs, driver.give_losses, from_logits=insists))
            loss, own = step()
        own = cache(own)  # it goes by counters of the Trainer's, which move on
        self._losses.log([driver], own)
        self.losses_of_step.append((loss, own))
        if insists:
            driver.loader.log(batch_loss=own())
            if driver.why_no_losses:
                raise no_samples(driver.why_no_losses)
        return loss

    def saved(self) -> dict[str, Any]:
        """What goes into a checkpoint."""
        driver, step = self.driver, self._trainer.state.global_step
        has_stepped = step != self._step_begun
        state = with_all_ranks(driver, driver.state_at_last_step(has_stepped))
        epoch = self.progress.epoch if has_stepped else self._epoch_of_step
        return asdict(replace(self.progress, loader=state, epoch=epoch, global_step=step))


def _skip_unless_recorded(skip: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """A recorded loader's state has put it where the checkpoint was saved."""
    return loader if isinstance(loader, LedgerLoader) else skip(loader, *args, **kwargs)
