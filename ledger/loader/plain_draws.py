"""Drawing from the global generators what the plain loader would draw.

A model on the CPU, or a mixup, draws from the same ones. Without this, a job under a framework would have the plain
job's batches and still end with other weights.
"""

from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler

from ledger.order import generators
from ledger.order.copies import CannotCopy, detached
from ledger.order.epochs import tell_epoch
from ledger.order.wrapping import layers, named_shard


def draw_for_workers(loader: DataLoader[Any], is_first_pass: bool) -> None:
    """Draw the workers' seed, as torch does for each iterator that it makes, even if there are no workers."""
    if loader.generator is None and (is_first_pass or not (loader.persistent_workers and loader.num_workers)):
        torch.empty((), dtype=torch.int64).random_()


def draw_for_sampler(sampler: Any, epoch: int) -> dict[str, str]:
    """Draw what the sampler would, by starting a copy of it. Returns the earlier states of the generators used."""
    if isinstance(layers(sampler)[-1], RandomSampler) or named_shard(sampler) is not None:
        return {}
    before = generators.as_texts()
    with suppress(CannotCopy):
        copy = detached(sampler)
        tell_epoch(copy, epoch, every_layer=True)
        next(iter(copy), None)
    after = generators.as_texts()
    return {name: state for name, state in before.items() if state != after.get(name)}
