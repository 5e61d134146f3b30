"""What the trainer does for an `IterableDataset`. Its samples are `(input, target)` or `(input, target, key)`."""

import random
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import default_collate

import ledger


def key_of(sample: Any) -> Any:
    return sample[2] if _has_key(sample) else None


def collate_without_keys(samples: list[Any]) -> Any:
    """Packed sequences have lists of keys, which differ in length and would not collate."""
    return default_collate([sample[:2] if _has_key(sample) else sample for sample in samples])


def begin_epoch(loader: ledger.LedgerLoader[Any], seed: int) -> None:
    """The ledger does not seed a stream. Without this, all ranks would draw the same augmentation."""
    loader.set_epoch(loader.epoch)
    drawn = int(np.random.SeedSequence([seed, loader.epoch, dist.get_rank()]).generate_state(1)[0])
    random.seed(drawn)
    np.random.seed(drawn)
    torch.manual_seed(drawn)


def _has_key(sample: Any) -> bool:
    return isinstance(sample, tuple | list) and len(sample) == 3
