"""Datasets, training loops and the oracle that the core's tests share."""

import itertools
import random
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ledger


class Noisy(Dataset):
    """A sample is its index and a draw from each global generator."""

    def __init__(self, size=96):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()).item(), random.random(), np.random.randn()], dtype=torch.float64)


class Watched(list):
    """The numbers up to `size`. It notes what is read, and fails on `broken`."""

    def __init__(self, size=96, broken=(), error=OSError):
        super().__init__(range(size))
        self.read, self.broken, self.error = [], broken, error

    def __getitem__(self, index):
        self.read.append(index)
        if index in self.broken:
            raise self.error(f"cannot read {index}")
        return index


@dataclass
class Box:
    corners: np.ndarray
    label: str


class Folder(list):
    def __init__(self, root, names):
        super().__init__(range(len(names)))
        self.samples = [(f"{root}/{name}.png", 0) for name in names]


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@contextmanager
def told():
    """The texts of the ledger's warnings in the block, as they come."""
    said = []

    def hear(message, category, *_):
        if category is ledger.LedgerWarning:
            said.append(str(message))

    with warnings.catch_warnings():
        warnings.simplefilter("always", ledger.LedgerWarning)
        warnings.showwarning = hear
        yield said


def seat():
    return (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)


def plain(data=96, batch_size=4, *, at=None, seed=0, drop_samples=False, kind=DistributedSampler, **options):
    data = list(range(data)) if isinstance(data, int) else data
    sampler = kind(data, *(at or seat()), seed=seed, drop_last=drop_samples)
    return DataLoader(data, batch_size, sampler=sampler, **options)


def oracle(epochs=1, *args, **options):
    """The batches of torch's own loader, with `set_epoch` called each epoch."""
    loader, batches = plain(*args, **options), []
    for epoch in range(epochs) if isinstance(epochs, int) else epochs:
        loader.sampler.set_epoch(epoch)
        batches += [batch.tolist() for batch in loader]
    return batches


class Got(NamedTuple):
    epoch: int
    step: int
    batch: int
    rank: int
    indices: list
    padding: int
    seed: int
    ends_step: bool
    content: list


def got(loader, batch):
    now = loader.current
    return Got(*(getattr(now, name) for name in Got._fields[:-1]), batch.tolist())


def take(loader, count=None):
    """The next `count` batches, or those of one pass."""
    batches = loader if count is None else itertools.islice(loader.forever(), count)
    return [got(loader, batch) for batch in batches]


def indices(batches):
    return [batch.indices for batch in batches]


def samples(*ranks):
    """The samples that the ranks received, without padding, in the global order."""
    found = []
    for together in zip(*ranks, strict=True):
        real = [one.indices[: len(one.indices) - one.padding] for one in together]
        found += [index for column in itertools.zip_longest(*real) for index in column if index is not None]
    return found


def recorded(path, rank=None, **options):
    rows = ledger.open(path, **options).batches(rank=rank).to_pylist()
    return [tuple(row[name] for name in Got._fields[:-1]) for row in rows]


def as_rows(batches):
    return [tuple(batch[:-1]) for batch in batches]


def refusal(function, *args, **kwargs):
    """The message of the LedgerError that the call raises."""
    with pytest.raises(ledger.LedgerError) as caught:
        function(*args, **kwargs)
    return str(caught.value)


@contextmanager
def new_step_count_expected():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "An epoch had")
        yield


def train(rank, path, count=None, state=None, *, make=plain, loader=None, **options):
    """One launch: resume, take `count` batches or the rest of the epoch, and save."""
    with ledger.record(make(**(loader or {})), path, **{"seed": 7, **options}) as recording:
        if state is not None:
            with new_step_count_expected():
                recording.load_state_dict(state)
        return take(recording, count), recording.state_dict()


def refused(rank, function, *args, **kwargs):
    return refusal(function, rank, *args, **kwargs)


def launch(crews, processes, *args, **options):
    """`train` on real ranks: each rank's batches, and the state, which must be the same on all."""
    batches, states = zip(*crews(processes, train, *args, **options), strict=True)
    assert all(state == states[0] for state in states)
    return list(batches), states[0]
