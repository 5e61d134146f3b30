"""Choosing the adapter for the user's sampler."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils.data import BatchSampler

from ledger.arrays import Ints
from ledger.errors import LedgerError
from ledger.samplers.adapter import SamplerAdapter, ShardArgument
from ledger.samplers.builtin import BuiltinSampler, is_builtin
from ledger.samplers.custom import CustomSampler
from ledger.samplers.mixture import MixtureAdapter, is_mixture
from ledger.samplers.wrapping import named_shard, torch_twin


def is_torch_batch_sampler(sampler: Any) -> bool:
    return torch_twin(type(sampler)) is BatchSampler


def adapt_sampler(
    sampler: Any,
    dataset: Any,
    batch_size: int | None,
    drop_last: bool,
    split: ShardArgument,
    excluded: Ints,
    index_of: Callable[[Any], int] | None = None,
) -> SamplerAdapter:
    """`batch_size=None` says that `sampler` gives batches."""
    if split not in (None, True, False, "batches"):
        raise LedgerError(f'shard must be True, "batches", False or None, not {split!r}.')
    if split and (named := named_shard(sampler)) and named.world_size > 1:
        raise LedgerError(
            f"shard={split!r} would split a sampler that has num_replicas={named.world_size} and splits itself. "
            "Leave shard= out."
        )
    if batch_size is None and is_torch_batch_sampler(sampler):
        sampler, batch_size, drop_last = sampler.sampler, sampler.batch_size, sampler.drop_last
        split = "batches" if split else split
    dataset_length = len(dataset)
    if batch_size is not None and index_of is None and is_builtin(sampler, dataset_length):
        return BuiltinSampler(sampler, dataset, dataset_length, batch_size, drop_last, split, excluded)
    if batch_size is not None and index_of is None and is_mixture(sampler, dataset_length):
        return MixtureAdapter(sampler, dataset, dataset_length, batch_size, drop_last, split, excluded)
    is_used_up = hasattr(sampler, "__next__") and type(sampler).__module__ in ("builtins", "itertools")
    if is_used_up or not isinstance(sampler, Iterable):
        raise LedgerError(
            f"The sampler, a {type(sampler).__name__}, cannot be run again, so it could not be resumed. "
            "Pass an object whose __iter__ starts the order anew."
        )
    return CustomSampler(sampler, dataset, dataset_length, batch_size, drop_last, split, excluded, index_of)
