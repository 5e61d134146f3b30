"""Samplers that split themselves and draw from the global generators. They are of two kinds.

One has a fixed part of the data on each rank, and only shuffles that. Where the job's generators differ among the
ranks, it needs a seed for each: with one seed, a step would be made of samples from the same place in each part. The
other shuffles all the data and takes its share of that, and loses samples unless all ranks have the same seed.
"""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest

from ledger.arrays import Ints
from ledger.order import generators
from ledger.order.batches import NO_INDICES
from ledger.order.sampler_reader import SamplerReader, draw_as_plain

_MOST_READ = 1 << 22
_LEAST_KEPT = 0.9
"""A batch sampler may drop a few samples of its part. A share of a new shuffle keeps about half at most."""


def state_of_generators(sampler: Any, epoch: int) -> str:
    """A hash of the global generators that the sampler draws from, as the job has them now."""
    saved = generators.save_rng()
    try:
        return xxh3_64_hexdigest(repr(draw_as_plain(sampler, epoch)).encode())
    finally:
        generators.restore_rng(saved)


def has_fixed_part(reader: SamplerReader) -> bool:
    """Whether this rank gets the same samples under other seeds."""
    part = _samples(reader)
    others = (_samples(replace(reader, seed=reader.seed + turn)) for turn in (1, 2))
    return all(np.isin(part, other, assume_unique=True).sum() >= _LEAST_KEPT * part.size for other in others)


def _samples(reader: SamplerReader) -> Ints:
    most = min(reader.dataset_length, _MOST_READ)
    blocks = itertools.takewhile(lambda block: block.start < most, reader.blocks(trial=True))
    return np.unique(np.concatenate([NO_INDICES, *(block.indices for block in blocks)])[:most])
