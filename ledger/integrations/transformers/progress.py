"""What a Trainer's checkpoint says about where training stands."""

import os
from dataclasses import dataclass

from transformers import TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from ledger.errors import LedgerError
from ledger.loader.framework import saved_at

KEY = "ledger"


@dataclass
class SavedTraining:
    """Our entry in a Trainer's checkpoint: the loader's state, and the counts that a resume needs.

    The Trainer works out the epoch from the step, which goes wrong after a change of the batch size or the ranks.
    """

    loader: dict[str, str] | None = None
    epoch: int = 0
    steps_per_epoch: int = 0
    extra_steps: int = 0
    """The steps taken beyond those that the present shape would have needed to get as far."""
    replay_start: int = 0
    global_step: int | None = None
    """The step of the checkpoint that it was saved with. None in those of release 0.1.0."""

    def is_of(self, state: TrainerState) -> bool:
        """Whether it is up to date. A plain Trainer that resumes copies the entry, unchanged, into its checkpoints."""
        if self.global_step is not None:
            return self.global_step == state.global_step
        at = saved_at(self.loader or {})
        return at.of_replay or at.step == state.global_step


def saved_progress(state: TrainerState) -> SavedTraining | None:
    """Our entry in a checkpoint's state, or None if the checkpoint is a plain Trainer's."""
    saved = state.stateful_callbacks.get(KEY)  # type: ignore[union-attr]
    return progress if saved and (progress := SavedTraining(**saved)).is_of(state) else None


def first_step_after(state: TrainerState | None) -> int:
    """The step of the record with which training goes on from a checkpoint."""
    if state is None:
        return 0
    if (saved := saved_progress(state)) is None or saved.loader is None:
        return state.global_step
    return saved.replay_start if (at := saved_at(saved.loader)).of_replay else at.step


def read_checkpoint(args: TrainingArguments, checkpoint: str | bool | None) -> TrainerState | None:
    if checkpoint is True:
        checkpoint = get_last_checkpoint(args.output_dir)  # type: ignore[no-untyped-call]
    if not checkpoint:
        return None
    if args.ignore_data_skip:
        raise LedgerError(
            "ignore_data_skip=True starts the interrupted epoch again. Leave it off: the ledger resumes "
            "without loading the batches that it passes over."
        )
    path = os.path.join(str(checkpoint), TRAINER_STATE_NAME)
    try:
        return TrainerState.load_from_json(path)  # type: ignore[no-any-return]
    except (OSError, ValueError) as error:
        raise LedgerError(f"Cannot read {path}: {error}. Resume from a checkpoint that is whole.") from error


def epochs_on_other_shape(state: TrainerState, steps_per_epoch: int) -> int | None:
    """The epochs that a plain Trainer had finished, if they had another number of steps. Otherwise None."""
    epochs = state.global_step / steps_per_epoch
    if state.epoch is None or abs(state.epoch - epochs) < 1 / steps_per_epoch:
        return None
    if state.epoch % 1:
        raise LedgerError(
            f"The checkpoint was saved after {state.epoch:.2f} epochs, and on this shape its steps make {epochs:.2f}, "
            "so samples would be repeated or missed. Join with the job's own batch size and ranks, which may change "
            "after that, or from a checkpoint between two epochs."
        )
    return int(state.epoch)
