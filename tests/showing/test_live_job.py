"""Looking at samples must not change a job that is training on the same objects. The oracle is the job without it."""

import itertools
import random
import sys

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import ledger
from tests.helpers.pages import Page


class HiddenEpoch(Dataset):
    _epoch = 0

    def set_epoch(self, epoch):
        self._epoch = epoch

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"id": f"k{index}", "x": 100 * self._epoch + index}


class OwnGenerator(IterableDataset):
    def __init__(self):
        self.generator = random.Random(1)

    def __iter__(self):
        for index in range(12):
            yield {"id": f"k{index}", "x": self.generator.randrange(1000)}


class Cursor(IterableDataset):
    def __init__(self):
        self.at = self.rounds = 0

    def state_dict(self):
        return {"at": self.at, "rounds": self.rounds}

    def load_state_dict(self, state):
        vars(self).update(state)

    def __iter__(self):
        while self.at < 12:
            self.at += 1
            yield {"id": f"k{self.at}", "x": 100 * self.rounds + self.at}
        self.at, self.rounds = 0, self.rounds + 1


def shuffled():
    rows = {"id": [f"k{index}" for index in range(12)], "x": list(range(12))}
    return datasets.Dataset.from_dict(rows).to_iterable_dataset(4).shuffle(seed=1, buffer_size=4)


def train(path, data, look=lambda loader: None):
    torch.manual_seed(0)
    received = []
    with ledger.record(DataLoader(data, 2), path, seed=0, key_of="id") as loader:
        for epoch in range(3):
            getattr(data, "set_epoch", lambda _: None)(epoch)
            for batch in loader:
                received.append(batch["x"].tolist())
                if loader.current.step == 8:
                    look(loader)
    return received, loader


def values_in(shown):
    words = Page(shown._repr_html_()).text.split()
    return [int(value) for name, value in itertools.pairwise(words) if name == "x:"]


@pytest.mark.parametrize("step", [1, 7])
@pytest.mark.parametrize("make", [HiddenEpoch, OwnGenerator, Cursor, shuffled])
def test_a_look_from_inside_the_loop(tmp_path, make, step):
    undisturbed, _ = train(tmp_path / "alone", make())
    seen = []
    received, _ = train(
        tmp_path / "run", make(), lambda loader: seen.extend(values_in(ledger.show(loader, tmp_path / "run", step)))
    )
    assert received == undisturbed
    assert seen == received[step]


@pytest.mark.parametrize("make", [HiddenEpoch, OwnGenerator, Cursor, shuffled])
def test_the_loader_that_has_trained_gives_every_epoch_again(run, make):
    received, loader = train(run, make())
    for step in 13, 1, 7:
        assert values_in(ledger.show(loader, run, step)) == received[step]
    assert [batch["x"].tolist() for batch in ledger.replay(loader, run).forever()] == received


def test_one_dataset_serves_a_later_epoch_and_then_the_first(run):
    received, loader = train(run, shuffled())
    assert values_in(ledger.show(loader.dataset, run, 1)) == received[1]
    assert loader.dataset.epoch == 2


def test_code_that_records_as_it_makes_the_data(run, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    line = f"ledger.record(torch.utils.data.DataLoader(range(8), 2), {str(run)!r})"
    (tmp_path / "records_on_import.py").write_text(f"import ledger, torch\nloader = {line}")

    def make():
        return ledger.record(DataLoader(range(8), 2), run)

    received = []
    with make() as loader:
        for batch in loader:
            received += batch.tolist()
            assert len(ledger.show(make, run, step=0)) == 2
            command("show", run, "--step", 0, "--data", "records_on_import:loader")
    assert received == list(range(8))
    assert len(ledger.open(run).attempts) == 1
