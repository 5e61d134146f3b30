"""Describing a loader's data and its batches for the record, without calling its samplers or loading a sample."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ledger.arrays import Ints
from ledger.errors import if_possible
from ledger.format.sampling import Sampling
from ledger.format.watched import LoaderFacts
from ledger.randomness import generators
from ledger.randomness.devices import to_numpy
from ledger.samplers.intent import sampling_of
from ledger.samplers.wrapping import torch_twin
from ledger.samples.fingerprint import subset_of
from ledger.samples.held_generators import sampling_of_stream
from ledger.samples.keys import Keys, keys_of
from ledger.watching import loaders

_TORCHS = SequentialSampler, RandomSampler, DistributedSampler, SubsetRandomSampler, WeightedRandomSampler
_MOST_PICKS = 1 << 24


def identity_of(value: Any) -> Callable[[Any], bool]:
    """A test for that very object, which does not keep it alive. A list has only its address for that."""
    try:
        reference = weakref.ref(value)
    except TypeError:
        address = id(value)
        return lambda other: id(other) == address
    return lambda other: reference() is other


@dataclass(frozen=True)
class Data:
    """What a loader reads."""

    facts: LoaderFacts
    is_dataset: Callable[[Any], bool]
    is_order: Callable[[Any], bool]
    """Tests for what `order_of` gives."""
    is_root: Callable[[Any], bool]
    sampling: Sampling


def order_of(loader: Any) -> Any:
    """The object that decides the samples' order."""
    return loader.dataset if loaders.is_stream(loader) else loaders.samplers_of(loader)[-1]


def length_of(loader: Any) -> int | None:
    with if_possible():  # a dataset with indices need not have one
        return None if loaders.is_stream(loader) else len(loader.dataset) or None
    return None


def describe(loader: Any) -> tuple[Data, Keys | None]:
    dataset, layers, keys, subset = loader.dataset, loaders.samplers_of(loader), None, None
    if length := length_of(loader):
        with if_possible():  # these look at attributes that may mean something else
            subset, keys = subset_of(dataset), keys_of(dataset, None)
    sizes = (getattr(layer, "__dict__", {}).get("batch_size") for layer in (loader, *layers))
    sampler = "a stream" if loaders.is_stream(loader) else type(layers[-1]).__name__
    facts = LoaderFacts(
        dataset=type(dataset).__name__,
        length=length,
        batch_size=next((size for size in sizes if type(size) is int and size > 0), None),
        drop_last=any(getattr(layer, "__dict__", {}).get("drop_last") is True for layer in (loader, *layers)),
        sampler=f"{sampler} of {len(layers[-1]):,}" if type(layers[-1]) is SubsetRandomSampler else sampler,
        keys_fingerprint=keys.fingerprint if keys else None,
        subset=subset,
    )
    workers = workers if type(workers := getattr(loader, "num_workers", 0)) is int else 0
    is_stream = loaders.is_stream(loader)
    sampling = sampling_of_stream(dataset, workers) if is_stream else sampling_of(layers, dataset, workers)
    if loaders.replaces_shuffler(loader) and sampling.shuffles is False and sampling.each_once:
        sampling = replace(sampling, shuffles=True)
    sampling = replace(sampling, is_one_of_several=loaders.has_others(loader))
    is_root = identity_of(_subsets_in(dataset)[-1])
    return Data(facts, identity_of(dataset), identity_of(order_of(loader)), is_root, sampling), keys


def _subsets_in(dataset: Any) -> list[Any]:
    """The dataset, the one under it if it is a `Subset`, and so on."""
    return [dataset, *_subsets_in(dataset.dataset)] if type(dataset) is Subset else [dataset]


def root_of(dataset: Any) -> tuple[Any, Ints | None] | None:
    """The dataset under all `Subset`s, and the indices in it that they pick. None if those are too many."""
    *subsets, root = _subsets_in(dataset)
    picks = None
    with if_possible():
        for subset in subsets:
            if len(subset.indices) > _MOST_PICKS:
                return None
            indices = to_numpy(subset.indices, np.int64)
            picks = indices if picks is None else indices[picks]
        return root, picks
    return None


def _are_torchs(layers: list[Any]) -> bool:
    """Whether all are torch's own samplers, whose length is safe to ask for."""
    *outer, inner = layers
    return torch_twin(type(inner)) in _TORCHS and all(torch_twin(type(layer)) is BatchSampler for layer in outer)


def keeps_in_range(loader: Any) -> bool:
    """Whether its sampler is known to give only indices that the dataset has."""
    layers = loaders.samplers_of(loader)
    source = getattr(layers[-1], "data_source", getattr(layers[-1], "dataset", None)) if _are_torchs(layers) else None
    return source is loader.dataset


def batches_in_pass(loader: Any) -> int | None:
    layers = loaders.samplers_of(loader)
    if _are_torchs(layers) or _accelerates_shard(layers) is not None:
        with if_possible():  # Accelerate may be told to skip more batches than there are
            return len(layers[0])
    return loaders.built(loader).length


def _accelerates_shard(layers: list[Any]) -> Any:
    """Accelerate's layer that takes this rank's batches, if it is around torch's own samplers."""
    names = [type(layer).__name__ for layer in layers]
    if names[:-2] not in (["BatchSamplerShard"], ["SkipBatchSampler", "BatchSamplerShard"]):
        return None
    is_known = _are_torchs(layers[-2:]) or names[-2:] == ["BatchSampler", "SeedableRandomSampler"]
    return layers[-3] if is_known else None


def batches_in_round(loader: Any) -> int | None:
    """For a loader that keeps one iterator and its workers for all epochs, by repeating its batch sampler for ever."""
    outer, *inner = loaders.samplers_of(loader)
    if not inner or hasattr(outer, "__len__") or torch_twin(type(inner[0])) is not BatchSampler:
        return None
    with if_possible(), generators.kept():  # such a loader asks for that length itself
        return len(inner[0]) or None
    return None


def padding_in_pass(loader: Any, repeats: bool) -> int:
    """How many of this rank's last samples a `DistributedSampler` or Accelerate repeats to even out the ranks."""
    *outer, inner = loaders.samplers_of(loader)[repeats:]
    shard = _accelerates_shard([*outer, inner])
    if shard is not None and shard.even_batches and not shard.drop_last:
        ranks, later = shard.num_processes, shard.num_processes - 1 - shard.process_index
        share = shard.batch_size // (ranks if shard.split_batches else 1)
        return int(np.clip(-len(inner) % (share * ranks) - later * share, 0, share))
    if not (_are_torchs([*outer, inner]) and isinstance(inner, DistributedSampler)):
        return 0
    is_cut_off = any(layer.drop_last and len(inner) % layer.batch_size for layer in outer)
    return int(not is_cut_off and (len(inner) - 1) * inner.num_replicas + inner.rank >= len(inner.dataset))  # type: ignore[arg-type]


def epoch_of(samplers: list[Any]) -> int | None:
    """What the job has given to `set_epoch`, of a sampler that keeps it as torch's does."""
    epochs = (
        getattr(sampler, "__dict__", {}).get("epoch") for sampler in samplers if hasattr(type(sampler), "set_epoch")
    )
    return next((int(epoch) for epoch in epochs if isinstance(epoch, int | np.integer) and epoch >= 0), None)


def index_column(items: list[Any], length: int) -> int | None:
    """Of items such as `(height, width, index)`: which part is the index. It differs more than any other."""
    if not all(isinstance(item, tuple | list) for item in items):
        return None
    columns = dict(enumerate(zip(*items, strict=False)))
    fitting = [at for at, column in columns.items() if all(type(part) is int and 0 <= part < length for part in column)]
    most = max((len(set(columns[at])) for at in fitting), default=0)
    likeliest = [at for at in fitting if len(set(columns[at])) == most]
    return likeliest[0] if len(likeliest) == 1 else None


def are_indices(packed: Any, length: int) -> bool:
    """Otherwise they are names, as for a dataset that goes by the ids of a table."""
    return all(-length <= number < length for number in memoryview(packed).cast("q"))


def as_objects(items: list[Any] | Ints) -> np.ndarray:
    return np.fromiter(items.tolist() if isinstance(items, np.ndarray) else items, object)


def proxy_of(value: Any) -> Any:
    with suppress(TypeError):
        return weakref.proxy(value)
    return value
