"""Reading from a loader's settings what it is meant to give, without calling its samplers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    ConcatDataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ledger.errors import if_possible
from ledger.format.sampling import Sampling
from ledger.order.mixture_sampler import MixtureSampler
from ledger.samplers.wrapping import torch_twin

_MOST_SOURCES = 1024


def sampling_of(layers: Sequence[Any], dataset: Any, workers: int) -> Sampling:
    """`layers` are the outermost sampler, the one inside it, and so on."""
    settings = [getattr(layer, "__dict__", {}) for layer in layers]
    sizes = (some.get("num_replicas") for some in settings)
    replicas = next((size for size in sizes if type(size) is int and size > 0), None)
    if isinstance(sampler := layers[-1], MixtureSampler):
        mixture = sampler.mixture
        return Sampling(
            True, False, True, replicas, workers, _sources(sampler.dataset), mixture.names, mixture.schedule
        )
    shuffles, each_once, chooses, sources = None, None, False, tuple[tuple[str, int], ...]()
    with if_possible():
        shuffles, each_once, chooses = _promises(layers[-1], settings[-1], dataset)
        if isinstance(dataset, ConcatDataset) and len(dataset.datasets) <= _MOST_SOURCES:
            sources = _sources(dataset)
    return Sampling(shuffles, each_once, chooses, replicas, workers, sources)


def _sources(dataset: Any) -> tuple[tuple[str, int], ...]:
    lengths = np.diff([0, *dataset.cumulative_sizes]).tolist()
    return tuple(zip((type(part).__name__ for part in dataset.datasets), lengths, strict=True))


def _promises(sampler: Any, settings: dict[str, Any], dataset: Any) -> tuple[bool | None, bool | None, bool]:
    """The first three fields of a `Sampling`. A subclass of torch's samplers may give anything."""
    kind = torch_twin(type(sampler))
    if kind is SequentialSampler:
        return False, True, False
    if kind is DistributedSampler:
        return bool(sampler.shuffle), True, False
    if kind is RandomSampler:
        is_whole = sampler.num_samples == len(sampler.data_source)
        return True, False if sampler.replacement else is_whole or None, False
    if kind is WeightedRandomSampler:
        return True, False if sampler.replacement else None, len(sampler.weights) == len(dataset)
    if kind is SubsetRandomSampler:
        return True, None, True
    if isinstance(sampler, list | tuple | range | np.ndarray | torch.Tensor):
        return False, None, True
    shuffles = settings.get("shuffle", True if isinstance(sampler, RandomSampler) else None)
    # A framework splits a user's sampler by giving it to a distributed one as a dataset, which hides what it chooses.
    is_wrapper = isinstance(sampler, DistributedSampler) and settings.get("dataset") is not dataset
    return shuffles if type(shuffles) is bool else None, None, is_wrapper
