"""Transformers: `LedgerTrainer` in place of `Trainer`."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader

import ledger
from ledger import LedgerLoader
from ledger.errors import LedgerError
from ledger.format.directory import PathLike, absolute
from ledger.integrations._common import batches_behind, check_accumulation, set_dataset_epoch
from ledger.integrations._extras import extra
from ledger.loader.framework import FrameworkDriver, has_num_replicas, saved_at

with extra("transformers"):
    import accelerate  # noqa: F401  (without it, Trainer imports and then fails)
    from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
    from transformers.trainer import TRAINER_STATE_NAME
    from transformers.trainer_pt_utils import BatchRebalanceSampler
    from transformers.trainer_utils import get_last_checkpoint

    from ledger.integrations._transformers_loss import OwnLoss

__all__ = ["LedgerTrainer", "LedgerTrainerMixin"]

_KEY = "ledger"

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


@dataclass
class _Progress:
    """What a checkpoint holds. The Trainer derives the epoch from the step, which fails on another shape."""

    loader: dict[str, str] | None = None
    epoch: int = 0
    steps_per_epoch: int = 0
    extra_steps: int = 0
    """The steps taken beyond those that the present shape would have needed to get as far."""
    replay_start: int = 0


class _Training(TrainerCallback):
    """One call of `train`."""

    driver: FrameworkDriver

    def __init__(self, resumed: _Progress | None, own_loss: OwnLoss) -> None:
        self.resumed, self.own_loss = resumed, own_loss
        self.progress = _Progress()
        self.batch_size: int | None = None
        """That of the loader, once there is one. `auto_find_batch_size` starts again with a smaller one."""
        self.batches_behind = 0
        self.step_begun = -1

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        set_dataset_epoch(self.driver)

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.driver.had_last or not control.should_training_stop:  # a stop in mid-epoch comes here too
            self.driver.end_epoch()
            self.progress.epoch += 1
            control.should_training_stop |= self.driver.is_over


class LedgerTrainerMixin(_Base):
    """Makes a subclass of `Trainer` record: `class Recorded(LedgerTrainerMixin, Seq2SeqTrainer)`.

    Args:
        ledger_dir: where the batches are recorded; by default `<output_dir>/ledger`.
        replay: the directory of a run whose batches to train on, or a loader from `ledger.replay`.
    """

    _training: _Training | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__ and cls.__mro__.index(Trainer) < cls.__mro__.index(LedgerTrainerMixin):
            raise LedgerError(f"{cls.__name__} would record nothing. Put LedgerTrainerMixin first among its bases.")

    def __init__(
        self,
        *args: Any,
        ledger_dir: PathLike | None = None,
        replay: PathLike | LedgerLoader[Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if not (replay is None or isinstance(replay, str | os.PathLike) or FrameworkDriver(replay, "replay=").replays):
            raise LedgerError("replay= got a loader that records. Pass its directory, or a loader from ledger.replay.")
        super().__init__(*args, **kwargs)
        self._ledger_dir, self._replay = ledger_dir, replay

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The plain loader that `train` records, as it is before Accelerate would split it."""
        with self._unprepared():
            return super().get_train_dataloader()

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        training = self._training = _Training(self._read_progress(resume_from_checkpoint), OwnLoss(self))
        self.add_callback(training)
        try:
            # Wrapped on the instance, so that a subclass may override either without calling its base.
            with (
                _replaced(self, "get_train_dataloader", partial(self._open, training, self.get_train_dataloader)),
                _replaced(self, "training_step", partial(self._step, training, self.training_step)),
            ):
                output = super().train(resume_from_checkpoint, *args, **kwargs)
        except BaseException as error:
            if self._owns_loader(training):
                training.driver.loader.__exit__(type(error), error, None)
            raise
        finally:
            self._training = None
            self.pop_callback(training)
        if self._owns_loader(training):
            training.driver.loader.close()
        return output

    def _owns_loader(self, training: _Training) -> bool:
        return training.batch_size is not None and training.driver.loader is not self._replay

    # The loader.

    @contextmanager
    def _unprepared(self) -> Iterator[None]:
        # The Trainer builds its loader and prepares it in one method, and a prepared one cannot be recorded.
        with (
            _replaced(self.accelerator, "prepare", _as_it_is),
            _replaced(self.accelerator, "prepare_data_loader", _as_it_is),
        ):
            yield

    def _open(self, training: _Training, make: Callable[[], DataLoader[Any]]) -> DataLoader[Any]:
        if training.batch_size == self._train_batch_size:
            return training.driver.loader  # a subclass or a callback asks again while training
        training.progress = _Progress()
        for setting in "split_batches", "dispatch_batches":
            if getattr(self.accelerator, setting):
                raise LedgerError(f"{setting}=True divides batches that the ledger has already split. Leave it off.")
        if isinstance(self._replay, LedgerLoader):
            loader: DataLoader[Any] = self._replay
        else:
            with self._unprepared():
                loader = make()
            if self._replay is not None:
                loader = self._replayed(training, loader, self._replay)
            elif not isinstance(loader, LedgerLoader):
                loader = self._recorded(loader)
        training.driver = driver = FrameworkDriver(loader, "The training loader")
        training.batch_size = self._train_batch_size
        driver.attach()
        check_accumulation(driver, "gradient_accumulation_steps", self.args.gradient_accumulation_steps)
        return loader

    def _directory(self) -> PathLike:
        return self._ledger_dir or os.path.join(self._get_output_dir(getattr(self, "_trial", None)), "ledger")

    def _recorded(self, plain: DataLoader[Any]) -> DataLoader[Any]:
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise LedgerError(
                "Under tensor, context or sequence parallelism, the ledger needs the data-parallel group. Override "
                "get_train_dataloader to return ledger.record(super().get_train_dataloader(), ..., group=...)."
            )
        args, batches = self.args, getattr(plain, "batch_sampler", None)
        sampler = getattr(plain, "sampler", None) if batches is None else batches
        return ledger.record(
            plain,
            self._directory(),
            accumulate=args.gradient_accumulation_steps,
            seed=args.seed if args.data_seed is None else args.data_seed,
            shard=None if has_num_replicas(sampler) else not isinstance(sampler, BatchRebalanceSampler),
        )

    def _replayed(self, training: _Training, plain: DataLoader[Any], path: PathLike) -> DataLoader[Any]:
        resumed, start = training.resumed, 0
        if resumed is not None and resumed.loader is not None:
            start = resumed.replay_start if saved_at(resumed.loader).of_replay else saved_at(resumed.loader).step
        training.progress.replay_start = start
        in_place = self._ledger_dir is None and absolute(self._directory()) == absolute(path)
        return ledger.replay(plain, path, start=start, into=None if in_place else self._directory())

    def _step(
        self,
        training: _Training,
        training_step: Callable[..., torch.Tensor],
        model: torch.nn.Module,
        inputs: Any,
        num_items_in_batch: torch.Tensor | int | None = None,
    ) -> torch.Tensor:
        driver, steps = training.driver, self.accelerator.sync_gradients
        driver.check_step(
            driver.upcoming().ends_step, steps, "Give the sampler a __len__ that is its number of batches."
        )
        training.step_begun = self.state.global_step
        driver.commit()
        loss, own = training.own_loss.step(partial(training_step, model, inputs), inputs, num_items_in_batch)
        driver.loader.log(loss=own)
        return loss

    # Checkpoints. The Trainer has no public hook for what it saves, or for the epoch at which it resumes.

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if (training := self._training) is not None:
            training.progress.loader = training.driver.state_at_last_step(
                stepped=self.state.global_step != training.step_begun
            )
            self.state.stateful_callbacks[_KEY] = asdict(training.progress)  # type: ignore[call-overload,index]
        super()._save_checkpoint(*args, **kwargs)

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(_KEY, None)  # type: ignore[union-attr,call-arg,arg-type]
        super()._load_callback_state()

    def _read_progress(self, checkpoint: str | bool | None) -> _Progress | None:
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        if not checkpoint:
            return None
        if self.args.ignore_data_skip:
            raise LedgerError(
                "ignore_data_skip=True starts the interrupted epoch again. Leave it off: the ledger resumes "
                "without loading the batches that it passes over."
            )
        path = os.path.join(str(checkpoint), TRAINER_STATE_NAME)
        try:
            state = TrainerState.load_from_json(path)
        except (OSError, ValueError) as error:
            raise LedgerError(f"Cannot read {path}: {error}. Resume from a checkpoint that is whole.") from error
        saved = state.stateful_callbacks.get(_KEY)
        if saved is None:
            raise LedgerError(
                f"{checkpoint} has no ledger state, so nothing says which batches its weights have seen. Resume "
                "from a checkpoint of a LedgerTrainer, or load the weights alone for a new run."
            )
        return _Progress(**saved)

    def set_initial_training_values(
        self, args: TrainingArguments, dataloader: DataLoader[Any]
    ) -> tuple[int, int, int, int, int, Any, int]:
        epochs, per_epoch, *sizes, max_steps = super().set_initial_training_values(args, dataloader)
        if (training := self._training) is not None:
            progress = training.progress
            progress.steps_per_epoch = per_epoch
            if training.resumed is not None:
                self._resume(training, training.resumed)
            if args.max_steps <= 0:
                max_steps += progress.extra_steps
            elif progress.extra_steps:
                epochs = math.ceil((max_steps - progress.extra_steps) / per_epoch)
        return epochs, per_epoch, *sizes, max_steps  # type: ignore[return-value]

    def _resume(self, training: _Training, saved: _Progress) -> None:
        driver, progress, state = training.driver, training.progress, saved.loader or {}
        driver.restore(state)
        at, accumulate = saved_at(state), self.args.gradient_accumulation_steps
        progress.epoch, progress.extra_steps = saved.epoch + (at.phase == "done"), saved.extra_steps
        if at.phase == "under way":
            training.batches_behind = batches_behind(driver, at, accumulate)
        else:
            driver.end_epoch()
        if driver.length is not None and saved.steps_per_epoch != progress.steps_per_epoch:
            at_epoch_end = at.step + math.ceil(driver.batches_left() / accumulate)
            progress.extra_steps = at_epoch_end - (progress.epoch + 1) * progress.steps_per_epoch

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        start = super()._init_training_state(*args, **kwargs)
        training = self._training
        return start if training is None else (training.progress.epoch, training.batches_behind)

    def get_resumed_dataloader(self, dataloader: DataLoader[Any], num_batches: int) -> DataLoader[Any]:
        """The loader as it is: its state has put it where the checkpoint was saved."""
        return dataloader


class LedgerTrainer(LedgerTrainerMixin, Trainer):
    """A `Trainer` that records its batches and their losses, and resumes without loading those it has had."""


def _as_it_is(loader: Any, *args: Any, **kwargs: Any) -> Any:
    return loader


@contextmanager
def _replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        if earlier is None:
            delattr(owner, name)
        else:
            setattr(owner, name, earlier)
