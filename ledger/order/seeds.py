"""Seeds are hashes of tuples. Sums would give epoch 1 of seed 0 the seeds of epoch 0 of seed 1."""

import struct

from xxhash import xxh3_64_intdigest

# What a seed is for. Released runs depend on these numbers.
BATCH, EPOCH, SAMPLE, COLLATE, MODEL, SAMPLER, WORKERS, SHUFFLE, FETCH, HELD, HANDOVER, LOADER = range(12)
REPEAT, RANK, SOURCE = range(12, 15)

_TUPLE = struct.Struct("<QQqq")
_WORD = 2**64 - 1


def derive(seed: int, purpose: int, first: int = 0, second: int = 0) -> int:
    """A seed below 2**63."""
    return xxh3_64_intdigest(_TUPLE.pack(seed & _WORD, purpose, first, second)) >> 1
