"""A time counts only if the answer was right."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch

Ints = npt.NDArray[np.int64]


class WrongAnswer(Exception):
    pass


def expect(what: str, found: Any, wanted: Any) -> None:
    if not np.array_equal(found, wanted):
        raise WrongAnswer(f"{what}: expected {wanted!r:.200}, and got {found!r:.200}")


def torch_order(samples: int, epoch: int = 0) -> Ints:
    """The global order of a `DistributedSampler` with seed 0, made without the ledger."""
    return torch.randperm(samples, generator=torch.Generator().manual_seed(epoch)).numpy()


def indices_in(batches: pa.Table) -> Ints:
    indices: Ints = batches["indices"].combine_chunks().flatten().to_numpy()
    return indices
