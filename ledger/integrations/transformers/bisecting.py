"""What turns `Trainer.train` into a trial of `ledger.bisect`: it starts alike each time, and writes nothing."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import Trainer, set_seed
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from ledger.errors import LedgerError

_STEPS_SEARCHED = 100
_OFF = {"eval_on_start": False, "load_best_model_at_end": False, "push_to_hub": False, "save_total_limit": None}


def checkpoint_before(trainer: Trainer, step: int) -> str | None:
    """The newest that leaves enough steps to search, or else the oldest that does not have that step in it."""
    folders = Path(trainer.args.output_dir or ".").glob(f"{PREFIX_CHECKPOINT_DIR}-*")
    saved = {int(number): folder for folder in folders if (number := folder.name.rpartition("-")[2]).isdecimal()}
    if not (earlier := [number for number in saved if number <= step]):
        return None
    return str(saved[max((number for number in earlier if number <= step - _STEPS_SEARCHED), default=min(earlier))])


@contextmanager
def trials(trainer: Trainer, checkpoint: str | None) -> Iterator[Callable[[], Any]]:
    """Gives what trains once. No callback runs, since those are what logs, evaluates and saves."""
    starts_as_it_is = checkpoint is None and trainer.model_init is None
    if starts_as_it_is and trainer.state.global_step:
        raise LedgerError(
            "No checkpoint is from before that step, and this trainer's model has been trained. Call bisect on a new "
            "trainer, whose model is as it was at the start."
        )
    handler, args, callbacks = trainer.callback_handler, trainer.args, trainer.callback_handler.callbacks
    own = {name: getattr(trainer, name) for name in ("optimizer", "lr_scheduler")}
    parts: list[Any] = [*filter(None, own.values()), *[trainer.model] * starts_as_it_is]
    states = [copy.deepcopy(part.state_dict()) for part in parts]

    def train() -> None:
        vars(trainer).update(own)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(copy.deepcopy(state))
        set_seed(args.seed)
        trainer.train(checkpoint)

    trainer.args = copy.copy(args)
    vars(trainer.args).update(_OFF)
    handler.callbacks = []
    try:
        yield train
    finally:
        trainer.args, handler.callbacks = args, callbacks
