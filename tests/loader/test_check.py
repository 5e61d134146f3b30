"""`ledger.check` finds what is the user's to fix, and passes what is healthy."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler, random_split

import ledger
from tests.helpers.loops import Noisy, plain, refusal, seat
from tests.loader import test_dealing_and_items as items
from tests.loader import test_samplers_with_memory as memory
from tests.loader import test_subclasses as subclasses
from tests.samples import test_datasets as datasets


class Drawing(list):
    def __init__(self, draw):
        super().__init__(range(40))
        self.draw = draw

    def __getitem__(self, index):
        return index + self.draw()


def balanced():
    return DataLoader(torch.arange(64) // 2, 8, sampler=items.Neighbours(64))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (plain, {}),
        (lambda: plain(3), {"accumulate": 1}),
        (lambda: plain(at=(8, 5)), {"accumulate": 3, "exclude": [1]}),
        (plain, {"exclude": np.array([1, 2])}),
        (plain, {"exclude": iter(range(50))}),
        (plain, {"exclude": None}),
        (lambda: DataLoader(Noisy(), 4, shuffle=True, num_workers=1), {"digest": True}),
        (lambda: DataLoader(range(50), 4, shuffle=True, generator=torch.Generator().manual_seed(1)), {}),
        (lambda: DataLoader(range(50), 4, sampler=WeightedRandomSampler([1.0] * 50, 50)), {"shard": True}),
        (lambda: datasets.augmented(30), {"seeding": "sample"}),
        (lambda: datasets.holed(30, range(0, 30, 2)), {}),
        (lambda: memory.loader_of(memory.Endless), {}),
        (lambda: memory.loader_of(memory.CountingWithState), {}),
        (lambda: memory.loader_of(memory.OwnGenerator), {}),
        (lambda: subclasses.make(subclasses.Prefetcher), {}),
        (items.scaled, {"index_of": items.first}),
        (balanced, {"shard": "batches"}),
    ],
)
def test_a_healthy_set_up_passes(make, options, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    before = torch.get_rng_state(), random.getstate()
    result = ledger.check(make, **options)
    assert (result.findings, bool(result)) == ([], True)
    assert "agree" in capsys.readouterr().out
    assert not list(tmp_path.glob("*/run"))
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()


@pytest.mark.parametrize(
    ("make", "options", "remedy"),
    [
        (lambda: plain(Drawing(lambda: np.random.default_rng().random())), {}, "let transforms draw"),
        (lambda: plain(Drawing(itertools.count().__next__)), {}, "a count of calls"),
        (lambda: plain(Noisy()), {"seeding": "off"}, 'seeding="batch"'),
        (lambda: plain(random.Random().sample(range(40), 40)), {}, "unseeded shuffle"),
        (
            lambda: plain(random_split(range(40), [30, 10], torch.Generator().manual_seed(next(SEEDS)))[0]),
            {},
            "Seed what",
        ),
        (lambda: memory.loader_of(memory.OwnGenerator, seed=None), {}, "with the same seed"),
        (items.scaled, {}, "index_of="),
        (lambda: subclasses.make(subclasses.Twice), {}, "LedgerSampler"),
        (balanced, {"shard": True}, 'shard="batches"'),
        (lambda: plain(3, drop_last=True), {}, "Lower the batch size"),
    ],
)
def test_a_fault_is_found_and_printed_with_its_remedy(make, options, remedy, capsys):
    result = ledger.check(make, **options)
    assert not result
    assert remedy in " ".join(result.findings)
    assert remedy in capsys.readouterr().out


SEEDS = itertools.count()


def check_alone(rank):
    return rank == 0 or (bool(ledger.check(plain)) and seat() == (2, 1))


def test_one_rank_may_check_alone(crews):
    assert crews(2, check_alone) == [True, True]


def test_bad_arguments_are_refused():
    assert "needs a function" in refusal(ledger.check, plain())
    assert "acumulate" in refusal(ledger.check, plain, acumulate=2)
