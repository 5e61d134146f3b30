"""An error from the user's code reaches the loop with the type that it has in the plain loader."""

import threading
from dataclasses import dataclass
from functools import partial

import pytest
from torch.utils.data import DataLoader, IterableDataset

import ledger


@dataclass(frozen=True)
class Frozen(Exception):
    why: str


class Unpicklable(Exception):
    def __init__(self, why):
        super().__init__(why)
        self.lock = threading.Lock()


class NeedsTwo(Exception):
    def __init__(self, why, *, where):
        super().__init__(why, where)


class Failing:
    """Serves as a dataset, a sampler or a `collate_fn`."""

    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 3:
            raise self.error("a bad sample")
        return index

    def __iter__(self):
        return (self[index] for index in range(8))

    def __call__(self, samples):
        return [self[sample] for sample in samples]


class Stream(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source)


class Subclass(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


LOADERS = {
    "dataset": lambda failing: DataLoader(failing, 2),
    "dataset in a worker": lambda failing: DataLoader(failing, 2, num_workers=1),
    "collate_fn": lambda failing: DataLoader(range(8), 2, collate_fn=failing),
    "sampler": lambda failing: DataLoader(range(8), 2, sampler=failing),
    "dataset of a subclass": lambda failing: Subclass(failing, 2),
    "sampler of a subclass": lambda failing: Subclass(range(8), 2, sampler=failing),
    "stream": lambda failing: DataLoader(Stream(failing), 2),
    "stream in a worker": lambda failing: DataLoader(Stream(failing), 2, num_workers=1),
}


@pytest.mark.parametrize("error", [Frozen, Unpicklable])
@pytest.mark.parametrize("place", LOADERS)
def test_an_error_keeps_its_type(run, place, error):
    with pytest.raises(error, match="a bad sample"):
        list(LOADERS[place](Failing(error)))
    with pytest.raises(error, match="a bad sample"), ledger.record(LOADERS[place](Failing(error)), run) as loader:
        list(loader)


def test_one_that_a_worker_cannot_send_is_a_runtime_error_as_with_torch(run):
    source = LOADERS["stream in a worker"](Failing(partial(NeedsTwo, where=3)))
    with pytest.raises(RuntimeError, match="NeedsTwo"):
        list(source)
    with pytest.raises(RuntimeError, match="NeedsTwo"), ledger.record(source, run) as loader:
        list(loader)
