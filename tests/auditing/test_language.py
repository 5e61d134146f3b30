"""Sound jobs on several ranks whose samples or keys repeat by design, and one that is not sound."""

import itertools
import warnings

import pytest
import torch

import ledger
from tests.language.test_mixtures import plain


def mixing(rank, path, weights, state):
    with warnings.catch_warnings(), ledger.record(plain(weights, 4, num_samples=48), path, resume="adapt") as loader:
        warnings.simplefilter("ignore", ledger.LedgerWarning)
        if state:
            loader.load_state_dict(state)
        list(itertools.islice(loader.forever(), 20))
        return loader.state_dict()


def test_small_sources_repeat_on_all_ranks(crews, run):
    state = None
    for ranks, weights in (2, {"math": 1}), (1, {"math": 9, "code": 1}), (2, {"code": 1, "math": 0, "books": 1}):
        state = crews(ranks, mixing, run, weights, state)[0]
    assert ledger.open(run).audit().to_pylist() == ledger.open(run).verify() == []


def reading(rank, path, way):
    generator = torch.Generator().manual_seed(0 if way == "one seed" else rank)

    def batches():
        for step in range(60):
            in_turn = (2 * step + rank) * 32 + torch.arange(0, 32, 8)
            starts = in_turn if way == "in turn" else torch.randint(5000, (4,), generator=generator)
            ledger.note(starts // 192)
            yield starts[:, None] + torch.arange(8)

    with warnings.catch_warnings(), ledger.record(batches, path) as loader:
        warnings.simplefilter("ignore", ledger.LedgerWarning)
        list(loader)


@pytest.mark.parametrize(("way", "kinds"), [("in turn", []), ("at random", []), ("one seed", ["same-batches"])])
def test_ranks_that_read_windows_of_the_same_documents(crews, run, way, kinds):
    crews(2, reading, run, way)
    assert ledger.open(run).audit()["kind"].to_pylist() == kinds
    assert ledger.open(run).verify() == []
