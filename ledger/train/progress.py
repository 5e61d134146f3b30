"""What the trainer prints."""

import hashlib
import time
from typing import Any

import torch
import torch.distributed as dist

import ledger
from ledger.train.config import Config
from ledger.train.console import say
from ledger.train.launch import Launch

SECONDS_BETWEEN_LINES = 2.0


class ProgressLog:
    """Prints rank 0's loss, but only now and then, since reading it waits for the GPU.

    From step `each_batch_from` on, every rank prints every batch's loss. A replay is run to look at those.
    """

    def __init__(self, each_batch_from: int | None) -> None:
        self._each_batch_from = each_batch_from
        self._epoch = -1
        self._shown = 0.0

    def show(self, loader: ledger.LedgerLoader[Any], losses: torch.Tensor) -> None:
        current = loader.current
        assert current is not None
        asked = self._each_batch_from is not None and current.step >= self._each_batch_from
        due = current.epoch != self._epoch or time.monotonic() - self._shown > SECONDS_BETWEEN_LINES
        if asked or (due and dist.get_rank() == 0):
            self._epoch, self._shown = current.epoch, time.monotonic()
            where = f"step {current.step}  epoch {current.epoch}  batch {current.batch}  rank {current.rank}"
            say(f"{where}  loss {losses.mean().item():.4f}", every_rank=True)


def say_origin(config: Config, launch: Launch) -> None:
    """Where this launch begins, and which of the settings that shape the weights are new there."""
    doing = f"replaying {config.replay}" if config.replay else "resuming" if launch.checkpoint else "training"
    say(f"{doing} from step {launch.step}")
    keys = ["data", "model", "optimizer", "loss"]
    if not config.replay:
        keys += ["batch_size", "accumulate", "exclude"]
    before = launch.checkpoint["settings"] if launch.checkpoint else launch.settings
    for key in keys:
        if before[key] != launch.settings[key]:
            say(f"{key} was {before[key]}, and is now {launch.settings[key]}")


def weights_hash(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for value in model.state_dict().values():
        if isinstance(value, torch.Tensor):
            digest.update(value.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()
