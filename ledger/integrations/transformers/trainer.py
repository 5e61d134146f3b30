"""`LedgerTrainer`, and the mixin that gives any other subclass of `Trainer` the same."""

import os
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import accelerate  # noqa: F401  (without it, Trainer imports and then fails)
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from ledger import LedgerLoader
from ledger.bisecting.api import Bisection, bisect
from ledger.buckets.urls import url_in
from ledger.errors import LedgerError, check_int
from ledger.format.directory import TRAINERS_FOLDER
from ledger.format.paths import PathLike
from ledger.integrations.transformers.bisecting import checkpoint_before, trials
from ledger.integrations.transformers.options import LedgerArguments, unprepared
from ledger.integrations.transformers.preparing import Prepared, prepare
from ledger.integrations.transformers.progress import KEY, first_step_after, read_checkpoint
from ledger.integrations.transformers.rows import Rows
from ledger.integrations.transformers.training import Training
from ledger.loader.framework import FrameworkDriver, is_watched_run, record_options

if TYPE_CHECKING:
    _Base = Trainer
else:
    _Base = object


class LedgerTrainerMixin(_Base):
    """Makes a subclass of `Trainer` record: `class Recorded(LedgerTrainerMixin, Seq2SeqTrainer)`.

    Args:
        ledger_dir: the directory or URL where the batches are recorded; by default `<output_dir>/ledger`.
        replay: the directory or URL of a run whose batches to train on, or a loader from `ledger.replay`.
        ledger_options: keyword arguments for `ledger.record`, such as `exclude`, `keys` and `digest`.
        log_samples: insist on a loss for each sample: take it from the logits, or raise if there is none.
    """

    # The mixin's own attributes begin with two underscores, so that they cannot clash with another class's.
    __training: Training | None = None
    __prepared: Prepared | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if Trainer in cls.__mro__ and cls.__mro__.index(Trainer) < cls.__mro__.index(LedgerTrainerMixin):
            raise LedgerError(f"{cls.__name__} would record nothing. Put LedgerTrainerMixin first among its bases.")

    def __init__(
        self,
        *args: Any,
        ledger_dir: PathLike | None = None,
        replay: PathLike | LedgerLoader[Any] | None = None,
        ledger_options: Mapping[str, Any] | None = None,
        log_samples: bool = False,
        **kwargs: Any,
    ) -> None:
        if not (replay is None or isinstance(replay, str | os.PathLike) or FrameworkDriver(replay, "replay=").replays):
            raise LedgerError("replay= got a loader that records. Pass its directory, or a loader from ledger.replay.")
        options = _checked(ledger_options, replays=replay is not None)
        self.__settings = LedgerArguments(ledger_dir, replay, options, bool(log_samples))
        for argument in (*args, *kwargs.values()) if ledger_dir is None else ():
            if isinstance(argument, TrainingArguments):  # now, since the Trainer makes the folder at once
                _require_local(argument.output_dir)
        super().__init__(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """The plain loader that `train` records, as it is before Accelerate would split it."""
        loader, prepared = unprepared(self, super().get_train_dataloader, self.__settings), self.__prepared
        if prepared is None or prepared.layout is None or not isinstance(loader.dataset, type(prepared.dataset)):
            return loader
        if prepared.is_order_of(self.train_dataset):
            vars(loader)["dataset"] = Rows(loader.dataset, prepared.layout, self.__settings.notes_rows(prepared.layout))
        elif self.__settings.options.get("exclude") is not None and len(self.__settings.options["exclude"]):
            raise LedgerError(
                "train_dataset has been changed since the trainer has prepared it, so nothing says where the excluded "
                "rows are. Change the dataset before you give it to the trainer."
            )
        return loader

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's trainers have this method, and no public hook between a row and its pack. Training's data is first."""
        plain = super()._prepare_dataset  # type: ignore[misc]
        is_training = any(isinstance(name, str) and name == "train" for name in (*args, *kwargs.values()))
        if self.__prepared is not None or not is_training:
            return plain(dataset, *args, **kwargs)
        self.__prepared = prepare(dataset, lambda rows: plain(rows, *args, **kwargs), self.__settings.naming)
        return self.__prepared.dataset

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> Any:
        resumed = read_checkpoint(self.args, resume_from_checkpoint)
        self.__training = Training(self, self.__settings, resumed, self.__default_directory)
        try:
            with self.__training.running(lambda: self._train_batch_size):
                return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self.__last_losses, self.__training = self.__training.losses_of_step, None

    def bisect(
        self, step: int, checkpoint: str | os.PathLike[str] | None = None, *, threshold: float | None = None
    ) -> Bisection:
        """`ledger.bisect` for the spike at `step` of the run in `ledger_dir`. Call it in place of `train`.

        Each trial trains from `checkpoint`, by default one in `output_dir` from 100 steps or more before. Without any,
        it starts from the model as it is now. It leaves the model as the last trial has trained it.
        """
        settings = self.__settings
        checkpoint = os.fspath(checkpoint) if checkpoint else checkpoint_before(self, check_int("step", step))
        path = settings.directory or self.__default_directory()
        start = first_step_after(read_checkpoint(self.args, checkpoint))
        is_watched, key_of = is_watched_run(path), settings.options.get("key_of")

        def trial(batches: LedgerLoader[Any]) -> float:
            self.__settings = replace(settings, replay=batches, options={}, log_samples=False)
            train()
            return statistics.fmean(float(loss if is_watched else own()) for loss, own in self.__last_losses)

        try:
            self.__settings = replace(settings, replay=path)
            with trials(self, checkpoint) as train:
                plain = self.get_train_dataloader()
                return bisect(trial, plain, path, start=start, step=step, threshold=threshold, key_of=key_of)
        finally:
            self.__settings = settings

    def __default_directory(self) -> str:
        _require_local(self.args.output_dir)
        return os.path.join(self._get_output_dir(getattr(self, "_trial", None)), TRAINERS_FOLDER)

    # The Trainer has no public hook for what it saves, or for the epoch at which it resumes.

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self.__training is not None:
            self.state.stateful_callbacks[KEY] = self.__training.saved()  # type: ignore[call-overload,index]
        super()._save_checkpoint(*args, **kwargs)

    def _load_callback_state(self) -> None:
        self.state.stateful_callbacks.pop(KEY, None)  # type: ignore[union-attr,call-arg,arg-type]
        super()._load_callback_state()

    def set_initial_training_values(
        self, args: TrainingArguments, dataloader: DataLoader[Any]
    ) -> tuple[int, int, int, int, int, Any, int]:
        epochs, per_epoch, *sizes, max_steps = super().set_initial_training_values(args, dataloader)
        if self.__training is not None:
            epochs, max_steps = self.__training.plan(epochs, per_epoch, max_steps)
        return epochs, per_epoch, *sizes, max_steps  # type: ignore[return-value]

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        start = super()._init_training_state(*args, **kwargs)
        if (training := self.__training) is None:
            return start
        self.state.num_train_epochs = training.planned_epochs
        return training.progress.epoch, training.batches_in_epoch


class LedgerTrainer(LedgerTrainerMixin, Trainer):
    """A `Trainer` that records its batches and their losses, and resumes without loading those it has had."""


def _require_local(output_dir: str | None) -> None:
    if (url := url_in(output_dir)) is not None:
        raise LedgerError(
            f"output_dir is {url}, but a Trainer writes only to a disk, and would make a folder named {url.scheme}: "
            "there. Give a local output_dir, and the URL as ledger_dir=."
        )


def _checked(options: Mapping[str, Any] | None, replays: bool) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise LedgerError(f'ledger_options must be a dict, such as {{"exclude": [3]}}, not {options!r:.60}.')
    if unknown := [name for name in options or () if name not in (*record_options(), *["exact"] * replays)]:
        raise LedgerError(
            f"ledger_options has {unknown[0]!r}, which ledger.record does not take. It takes "
            f"{', '.join(record_options())}. The directory is ledger_dir=."
        )
    found = dict(options or {})
    if isinstance(found.get("exclude"), Iterator):  # `train` may record more than once
        found["exclude"] = list(found["exclude"])
    return found
