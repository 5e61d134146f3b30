"""Drawing from the global generators what the plain loader would draw.

A model on the CPU, or a mixup, draws from the same ones. Without this, a job under a framework would have the plain
job's batches and still end with other weights.
"""

from typing import Any

import torch
from torch.utils.data import DataLoader, RandomSampler

from ledger.order.sampler_reader import draw_as_plain
from ledger.order.wrapping import layers, named_shard


def draw_for_workers(loader: DataLoader[Any], is_first_pass: bool) -> None:
    """Draw the workers' seed, as torch does for each iterator that it makes, even if there are no workers."""
    if loader.generator is None and (is_first_pass or not (loader.persistent_workers and loader.num_workers)):
        torch.empty((), dtype=torch.int64).random_()


def draw_for_sampler(sampler: Any, epoch: int) -> dict[str, str]:
    """Draw for a sampler whose order the framework leaves to the global generators. Returns their earlier states."""
    if isinstance(layers(sampler)[-1], RandomSampler) or named_shard(sampler) is not None:
        return {}
    return draw_as_plain(sampler, epoch)
