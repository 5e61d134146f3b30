"""`MixtureSampler`: the parts of a `ConcatDataset`, mixed by weights."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import ConcatDataset, DistributedSampler

from ledger.errors import LedgerError, check_int
from ledger.order.batches import Shard
from ledger.order.mixture import ENDLESS, Mixture, MixtureEpoch, Schedule, Weights
from ledger.order.strided import Split, StridedOrder

_FORMS = 'weights must be a dict such as {"web": 3, "code": 1}, or a list of (from_sample, dict)'
_PIECE = 1024
"""The fewest indices that are worked out at once."""


class MixtureSampler(DistributedSampler[int]):
    """Mixes the parts of a `ConcatDataset`, and keeps to the weights over every stretch of its order.

    Each source is shuffled, gives all its samples before any comes again, and is then shuffled anew. The order is split
    as by `DistributedSampler`, and is computed without a table.

    Args:
        weights: a name and a weight for each part, in the parts' order. Or a list of `(from_sample, weights)`.
        num_samples: the samples of an epoch, on all ranks together. Each epoch goes on where the one before has ended.
            Without it, the sampler never ends.
    """

    def __init__(
        self,
        dataset: ConcatDataset[Any],
        weights: Mapping[str, float] | Sequence[tuple[int, Mapping[str, float]]],
        num_samples: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(dataset, ConcatDataset):
            raise LedgerError(f"MixtureSampler needs a ConcatDataset of its sources, not a {type(dataset).__name__}.")
        if not isinstance(seed, int | np.integer):
            raise LedgerError(f"seed must be a whole number, not {seed!r}.")
        self.epoch_size = ENDLESS if num_samples is None else check_int("num_samples", num_samples, 1)
        if num_samples is not None and self.epoch_size >= ENDLESS:
            raise LedgerError(f"num_samples must be below {ENDLESS:,}. Leave it out for a sampler that never ends.")
        lengths = np.diff([0, *dataset.cumulative_sizes]).tolist()
        names, schedule = _checked(weights, lengths)
        self.mixture = Mixture(names, lengths, schedule, int(seed))
        is_alone = not (dist.is_available() and dist.is_initialized()) and os.environ.get("WORLD_SIZE", "1") == "1"
        if is_alone and num_replicas is None and rank is None:
            num_replicas, rank = 1, 0
        try:
            super().__init__(dataset, num_replicas, rank, True, int(seed))
        except (ValueError, TypeError) as error:
            raise LedgerError(
                f"MixtureSampler needs a process group, or a rank below num_replicas; got rank={rank} and "
                f"num_replicas={num_replicas} ({error})"
            ) from None
        self.num_samples = -(-self.epoch_size // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas

    def __len__(self) -> int:
        if self.epoch_size == ENDLESS:
            raise TypeError("This MixtureSampler never ends. Give it num_samples, or count steps instead of epochs.")
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        epoch = MixtureEpoch(self.mixture, self.epoch * self.epoch_size, self.epoch_size)
        order = StridedOrder(epoch, Split(Shard(self.rank, self.num_replicas), _PIECE, False, False))
        return (index for batch in order.batches() for index in batch.indices.tolist())


def _checked(given: Any, lengths: list[int]) -> tuple[list[str], Schedule]:
    """The sources' names, and their weights."""
    entries = [(0, given)] if isinstance(given, Mapping) else given
    if not (isinstance(entries, Sequence) and entries and all(map(_is_entry, entries))):
        raise LedgerError(f"{_FORMS}, not {given!r:.60}.")
    starts = [check_int("from_sample", start) for start, _ in entries]
    if starts[0] or starts != sorted(set(starts)):
        raise LedgerError(f"The weights must begin from sample 0, and each entry later than the last: {starts!r:.80}.")
    names = list(entries[0][1])
    if len(names) != len(lengths):
        raise LedgerError(
            f"weights has {len(names)} name(s), and the dataset has {len(lengths)} part(s). Name each part, in their "
            "order. A weight of 0 leaves one out."
        )
    for name, length in zip(names, lengths, strict=True):
        if not isinstance(name, str):
            raise LedgerError(f"A source's name must be text, not {name!r:.60}.")
        if not length:
            raise LedgerError(f"The source {name!r} has no samples. Take it out of the dataset and the weights.")
    return names, tuple((start, _weights(names, some, start)) for start, (_, some) in zip(starts, entries, strict=True))


def _is_entry(entry: Any) -> bool:
    return isinstance(entry, Sequence) and len(entry) == 2 and isinstance(entry[1], Mapping)


def _weights(names: list[str], given: Mapping[str, Any], start: int) -> Weights:
    where = f" from sample {start:,}" if start else ""
    if other := set(names).symmetric_difference(given):
        raise LedgerError(
            f"The weights{where} differ from the first in the name {min(other, key=str)!r}. Name every source in each "
            "entry. A weight of 0 leaves one out."
        )
    found = []
    for name in names:
        try:
            weight = math.nan if isinstance(given[name], str | bytes) else float(given[name])
        except (TypeError, ValueError, OverflowError):
            weight = math.nan
        if not 0 <= weight < math.inf:
            raise LedgerError(f"The weight of {name!r}{where} is {given[name]!r:.60}. Give a finite number from 0 on.")
        found.append(weight)
    if not any(found):
        raise LedgerError(f"All weights{where} are 0. Give at least one source a weight above 0.")
    return tuple(found)
