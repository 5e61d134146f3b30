"""Lightning: `Trainer(callbacks=[LedgerCallback()])`."""

import inspect
from collections.abc import Mapping
from typing import Any

from ledger import LedgerLoader
from ledger.errors import LedgerError
from ledger.integrations._common import batches_behind, check_accumulation, require_history
from ledger.integrations._extras import extra
from ledger.loader.framework import FrameworkDriver, saved_at

with extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.utilities import CombinedLoader

    from ledger.integrations import _lightning_progress as progress

__all__ = ["LedgerCallback"]

_KEY = "ledger"
_NOT_TRAINED = (
    "A batch was loaded and never reached training_step: it was None, or on_train_batch_start returned -1. The "
    "record cannot show that. Use exclude= for bad samples, and limit_train_batches for shorter epochs."
)


class LedgerCallback(Callback):
    """Counts each batch as the module gets it, logs its loss, and keeps the loader's position in every checkpoint."""

    def __init__(self) -> None:
        self._driver: FrameworkDriver | None = None
        self._saved: dict[str, Any] | None = None
        """From a checkpoint, until training starts."""
        self._epoch = 0
        """Lightning's number for the epoch that the loader's position is in."""
        self._step_start = (-1, 0)
        """`global_step`, and the batches so far, when the current step began."""
        self._step_before: int | None = None
        """`global_step` when the batch under way began."""
        self._validation: dict[int, FrameworkDriver] = {}
        self._saved_validation: dict[int, dict[str, str]] = {}

    # Checkpoints.

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._saved is not None:
            checkpoint[_KEY] = self._saved
        elif self._driver is not None:
            stepped = trainer.global_step != self._step_start[0]
            checkpoint[_KEY] = {
                "loader": self._driver.state_at_last_step(stepped),
                "epoch": self._epoch,
                "batches": None if stepped and not self._driver.microbatch else self._step_start[1],
                "validation": self._saved_validation
                | {at: one.state_at_last_step() for at, one in self._validation.items()},
            }

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        self._driver, self._validation = None, {}
        self._saved = saved = checkpoint.get(_KEY)
        if saved is not None and "loops" in checkpoint:
            progress.edit_checkpoint(checkpoint, saved["epoch"], saved_at(saved["loader"]).phase, saved["batches"])
            self._saved_validation = dict(saved["validation"])

    # Training.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if "dataloader_iter" in inspect.signature(pl_module.training_step).parameters:
            raise LedgerError(
                "A training_step that takes dataloader_iter fetches batches where no callback sees them. "
                "Let it take the batch."
            )
        self._epoch, self._step_start, self._step_before = trainer.current_epoch, (-1, 0), None
        driver = self._adopt(trainer)
        if self._saved is not None:
            self._resume(trainer, driver, self._saved)
            self._saved = None
        if trainer.global_step:
            remedy = "Resume from a checkpoint saved with LedgerCallback, or load the weights alone for a new run."
            require_history(driver, f"step {trainer.global_step}", remedy)
        progress.read_again(trainer)

    def _adopt(self, trainer: Trainer) -> FrameworkDriver:
        """Follow the training loader. One that `train_dataloader()` made anew goes on where the last one was."""
        earlier = self._driver
        if earlier is not None and earlier.loader is trainer.train_dataloader:
            return earlier
        driver = FrameworkDriver(trainer.train_dataloader, "With LedgerCallback, the training data")
        driver.attach()
        if trainer.lightning_module.automatic_optimization:
            check_accumulation(driver, "accumulate_grad_batches", trainer.accumulate_grad_batches)
        if earlier is not None and trainer.global_step:
            driver.restore(earlier.state_at_last_step())
        self._driver = driver
        return driver

    def _resume(self, trainer: Trainer, driver: FrameworkDriver, saved: dict[str, Any]) -> None:
        driver.restore(saved["loader"])
        at, limit, self._epoch = saved_at(saved["loader"]), trainer.num_training_batches, saved["epoch"]
        if at.phase == "under way":
            accumulate = trainer.accumulate_grad_batches
            behind = batches_behind(driver, at, accumulate)
            progress.move_to_batch(trainer, behind if behind < limit else int(limit - 1) // accumulate * accumulate)
        elif driver.had_last and not progress.skips_end_of_epoch(trainer):
            progress.move_to_batch(trainer, limit if isinstance(limit, int) else at.batch)
        else:
            driver.end_epoch()
            self._epoch += at.phase == "done"
            progress.start_epoch(trainer, self._epoch)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._adopt(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        driver = self._adopt(trainer)
        if driver.upcoming().ends_epoch:
            progress.make_last(trainer)
        elif progress.ends_epoch(trainer):
            driver.cut_epoch()
        if pl_module.automatic_optimization:
            remedy = "Keep accumulate_grad_batches the same all through the run."
            driver.check_step(driver.upcoming().ends_step, progress.will_step(trainer), remedy)
        if not driver.microbatch:
            self._step_start = trainer.global_step, progress.batches_so_far(trainer)
        self._step_before = trainer.global_step
        driver.commit()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        driver, before, self._step_before = self._adopt(trainer), self._step_before, None
        if before is None:
            raise LedgerError(_NOT_TRAINED)
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if loss is not None:  # Lightning has divided it by the accumulation
            driver.loader.log(loss=loss * trainer.accumulate_grad_batches)
        if not pl_module.automatic_optimization:
            remedy = "With manual optimization, step when trainer.train_dataloader.current.ends_step is true."
            driver.check_step(not driver.microbatch, trainer.global_step != before, remedy)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._step_before is not None:
            raise LedgerError(_NOT_TRAINED)
        driver = self._adopt(trainer)
        stopping = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if driver.had_last or not stopping:  # this hook also fires where training stops in the middle of an epoch
            driver.end_epoch()
            self._epoch += 1
            trainer.should_stop |= driver.is_over

    # Validation loaders that are recorded too.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for at, loader in enumerate(CombinedLoader(trainer.val_dataloaders).flattened):
            earlier = self._validation.pop(at, None)
            if not isinstance(loader, LedgerLoader):
                continue
            if loader is trainer.train_dataloader:
                raise LedgerError(
                    "The training loader is also a validation loader, whose batches would count as trained on. "
                    "Validate with a plain DataLoader, or with one that records to a directory of its own."
                )
            if earlier is not None and earlier.loader is loader:
                self._validation[at] = earlier
                continue
            self._validation[at] = driver = FrameworkDriver(loader, "A validation loader")
            driver.attach()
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

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if progress.ends_process(trainer):
            for driver in filter(None, [self._driver, *self._validation.values()]):
                driver.loader.close()
