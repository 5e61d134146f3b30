"""Looking at samples without moving the loader."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import ledger
from tests.helpers.loops import Box, Noisy, oracle, plain, refusal


def test_fetch_records_nothing_and_moves_nothing(run):
    with ledger.record(plain(Noisy()), run) as loader:
        batches = iter(loader)
        next(batches)
        state, generator = loader.state_dict(), torch.get_rng_state()
        fetched = loader.fetch(torch.tensor([5, 3, 5]))
        assert fetched[:, 0].tolist() == [5, 3, 5]
        assert torch.equal(fetched, loader.fetch([5, 3, 5]))
        assert torch.equal(generator, torch.get_rng_state())
        assert loader.state_dict() == state
        assert next(batches)[:, 0].tolist() == oracle()[1]
        for bad, cause in ([96], "0 to 95"), ([], "at least one"), (3, "list of"), ([1.5], "1.5"):
            assert cause in refusal(loader.fetch, bad)
    assert len(ledger.open(run).batches()) == 2


Pair = namedtuple("Pair", "left right")


class Rich(list):
    def __getitem__(self, index):
        meta = {"path": "a.png", "size": Pair(3, 4)}
        return {"image": torch.zeros(3, 8), "tokens": [1, 2], "meta": meta, "box": Box(np.zeros(4), "cat")}


def picky(items):
    for item in items:
        item["box"] = {"corners": item["box"].corners}
        del item["meta"]["size"]
    return {**default_collate(items), "mask": torch.ones(len(items), dtype=torch.bool)}


def explained(run, data, collate=None):
    with ledger.record(DataLoader(data, 4, collate_fn=collate), run) as loader:
        return loader.explain(0)


def test_explain_shows_what_collate_dropped_and_added(run):
    found = explained(run, Rich(range(4)), picky)
    assert (found.dropped, found.added) == (["meta.size.left", "meta.size.right", "box.label"], ["mask"])
    assert ("image", "Tensor float32 [3, 8]", "Tensor float32 [1, 3, 8]") in found.fields
    assert ("meta.path", "str", "list of 1 str") in found.fields
    assert ("tokens", "list of 2 int", "list of 2 Tensor int64 [1]") in found.fields
    assert ["box.label", "str", "(dropped", "by", "collate_fn)"] in [line.split() for line in str(found).splitlines()]


@pytest.mark.parametrize(
    ("sample", "collate", "dropped", "added"),
    [
        ((torch.zeros(2), 1, "a"), None, [], []),
        ({"a": 1, "b": (2, 3.0)}, list, [], []),
        ((torch.zeros(2), 1), lambda items: default_collate(items)[:1], ["[1]"], []),
        ({"a": 1, "b": 2}, lambda items: torch.zeros(1), ["a", "b"], [""]),
    ],
)
def test_explain_on_other_containers(run, sample, collate, dropped, added):
    found = explained(run, [sample], collate)
    assert (found.dropped, found.added) == (dropped, added)
