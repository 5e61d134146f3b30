"""Getting a Trainer's plain loader, and choosing how to record it."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer

from ledger import LedgerLoader
from ledger.errors import LedgerError, warn
from ledger.format.directory import PathLike
from ledger.integrations._common import (
    replaced,
)
from ledger.loader.framework import has_num_replicas

_meant_for_accelerate: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()


@dataclass(frozen=True)
class Settings:
    """The arguments that `LedgerTrainerMixin` adds."""

    directory: PathLike | None
    replay: PathLike | LedgerLoader[Any] | None
    options: dict[str, Any]
    log_samples: bool


@contextmanager
def unprepared(trainer: Trainer) -> Iterator[None]:
    """The Trainer builds its loader and prepares it in one method, and a prepared one cannot be recorded."""

    def as_it_is(loader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(loader, DataLoader):
            _meant_for_accelerate.add(loader)
        return loader

    with (
        replaced(trainer.accelerator, "prepare", as_it_is),
        replaced(trainer.accelerator, "prepare_data_loader", as_it_is),
    ):
        yield


def options_for(trainer: Trainer, plain: DataLoader[Any], given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `ledger.record`, with those that the user has given."""
    args = trainer.args
    if trainer.get_sp_size() > 1:
        raise LedgerError(
            "Under DeepSpeed's sequence parallelism, each rank trains on a part of several ranks' batches, which "
            "the ledger cannot record. Use context parallelism, or the plain Trainer."
        )
    batches = getattr(plain, "batch_sampler", None)
    sampler = getattr(plain, "sampler", None) if batches is None else batches
    splits_itself = any(kind.__name__ == "BatchRebalanceSampler" for kind in type(sampler).__mro__)
    is_said = splits_itself or has_num_replicas(sampler) or given.keys() & {"shard", "local"}
    if trainer.accelerator.num_processes > 1 and not is_said and plain not in _meant_for_accelerate:
        warn(
            "get_train_dataloader returns a loader that Accelerate has not prepared, so the plain Trainer would "
            "give each rank all of it, and the ledger splits it among them. If that is meant, pass "
            'ledger_options={"shard": True}. If each rank has data of its own, pass {"local": True} and a '
            "ledger_dir for each rank."
        )
    return {
        "accumulate": args.gradient_accumulation_steps,
        "seed": args.seed if args.data_seed is None else args.data_seed,
        "shard": None if has_num_replicas(sampler) else not splits_itself,
    } | given
