"""Making Lightning's counters agree with the loader's cursor.

Lightning decides when to step, validate and end an epoch by counting batches up to `len(loader)`. It has no
public way to be told that a resumed epoch has another number left, and it takes a checkpoint saved where
`max_steps` stopped it for the end of an epoch. So this module, alone, works on its loops' inner state.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

_STAGES = "ready", "started", "processed", "completed"


def batches_so_far(trainer: Trainer) -> int:
    """The training batches of all epochs before the one that is starting."""
    return trainer.fit_loop.epoch_loop.total_batch_idx


def logged_step(trainer: Trainer) -> int:
    """The step that loggers are given for the batch that is starting. Under manual optimization it counts batches."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


class PlainCheckpoint(NamedTuple):
    """Where a checkpoint stands that was saved without the ledger, as of its last optimizer step."""

    epoch: int
    batch: int
    phase: str
    batches: int | None
    """The total to go back to, if it was saved in the middle of a step."""
    length: float | None = None
    """The batches of each earlier epoch, if it has had any."""


def read_checkpoint(checkpoint: dict[str, Any], accumulation: Callable[[int], int]) -> PlainCheckpoint | None:
    """Where a checkpoint without our entry stands. None if Lightning has saved a recorded loader's state by itself."""
    loop = checkpoint["loops"]["fit_loop"]
    if any("ledger" in state for state in loop["state_dict"].get("combined_loader", ())):
        return None
    epochs, progress = loop["epoch_progress"]["total"], loop["epoch_loop.batch_progress"]
    epoch = max(0, epochs["started"] - 1)
    taken, trained = progress["current"]["ready"], progress["current"]["processed"]
    if progress["is_last_batch"] and trained == taken:
        has_ended = epochs["processed"] > epoch
        return (
            PlainCheckpoint(epoch + 1, 0, "fresh", None) if has_ended else PlainCheckpoint(epoch, trained, "done", None)
        )
    batch = trained - trained % accumulation(epoch)
    batches = None if batch == taken else progress["total"]["ready"] - (taken - batch)
    length = (progress["total"]["ready"] - taken) / epoch if epoch else None
    return PlainCheckpoint(epoch, batch, "under way" if batch else "fresh", batches, length)


def edit_checkpoint(checkpoint: dict[str, Any], epoch: int, phase: str, batches: int | None) -> None:
    """Put the loops in `epoch`, and back to a total of `batches` if a step under way is to be repeated."""
    loop = checkpoint["loops"]["fit_loop"]
    loop["state_dict"].pop("combined_loader", None)  # Lightning loads it for some checkpoints only
    begun = epoch + (phase != "fresh")
    for span in "total", "current":
        loop["epoch_progress"][span] = dict(zip(_STAGES, (begun, begun, epoch, epoch), strict=True))
    progress = loop["epoch_loop.batch_progress"]
    progress["is_last_batch"] = phase == "done"
    if batches is not None:
        progress["total"] = dict.fromkeys(_STAGES, batches)


def skips_end_of_epoch(trainer: Trainer) -> bool:
    """Whether Lightning, resumed after an epoch's last batch, goes straight to the next epoch."""
    return trainer.fit_loop.epoch_loop.restarted_on_train_batch_end


def start_epoch(trainer: Trainer, epoch: int) -> None:
    """Go on as between two epochs of a run that was never interrupted."""
    loop = trainer.fit_loop
    if skips_end_of_epoch(trainer):
        loop.epoch_loop.batch_progress.increment_completed()
        loop.epoch_loop._batches_that_stepped += 1
    for counts in loop.epoch_progress.total, loop.epoch_progress.current:
        for stage in _STAGES:
            setattr(counts, stage, epoch)
    loop.epoch_loop.restarting = False
    loop.epoch_loop.on_iteration_done()
    loop.on_iteration_done()


def move_to_batch(trainer: Trainer, batch: int) -> None:
    """Let the epoch have had this many batches."""
    counts = trainer.fit_loop.epoch_loop.batch_progress.current
    for stage in _STAGES:
        setattr(counts, stage, batch)
    counts.completed -= skips_end_of_epoch(trainer)  # Lightning completes that batch as it restarts


def make_last(trainer: Trainer) -> None:
    """Let the batch that is starting end the epoch, with its step and its validation."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    progress.is_last_batch = True
    if isinstance(total := trainer.num_training_batches, int):
        ahead = total - progress.current.ready
        for stage in _STAGES:
            setattr(progress.current, stage, getattr(progress.current, stage) + ahead)


def ends_epoch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def will_step(trainer: Trainer) -> bool:
    return not trainer.fit_loop._should_accumulate()


def read_again(trainer: Trainer) -> None:
    """Drop the batch that Lightning reads ahead, before any hook, from a loader without a length."""
    if (fetcher := trainer.fit_loop._data_fetcher) is not None and fetcher.length is None:
        default = torch.empty(0).device  # an iterator draws on the default device
        with torch.random.fork_rng([default] if default.type == "cuda" else []):  # the plain job makes no such iterator
            iter(fetcher)


def training_loaders(trainer: Trainer) -> tuple[list[Any], str]:
    """The fit's training loaders, and the mode of the `CombinedLoader` that holds them, such as "min_size"."""
    combined = trainer.fit_loop._combined_loader
    return ([], "") if combined is None else (list(combined.flattened), combined._mode)


def loaders_given_to_fit(trainer: Trainer) -> list[Any]:
    source = trainer.fit_loop._data_source  # noqa: SLF001
    if source.is_module() or source.instance is None:
        return []
    given = source.instance
    return list((given if isinstance(given, CombinedLoader) else CombinedLoader(given)).flattened)


def adds_sampler(trainer: Trainer) -> bool:
    """Whether Lightning gives a plain loader a `DistributedSampler`."""
    connector = trainer._accelerator_connector
    return connector.use_distributed_sampler and connector.is_distributed


def ends_process(trainer: Trainer) -> bool:
    """Whether this is a spawned or forked rank, which lives for one call and may skip `atexit`."""
    return getattr(trainer.strategy, "_start_method", "popen") != "popen"
