"""Keys, `fetch`, `explain`, `log` and digests."""

import itertools
import math
import os
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

import ledger
from ledger.writing.samples.digest import digest_of
from tests.loops import Noisy, indices, oracle, plain, refusal, take
from tests.test_resuming import Folder


@pytest.mark.parametrize(
    ("data", "keys", "expected"),
    [
        (Folder("/a", "xyz"), None, ["/a/x.png", "/a/y.png", "/a/z.png"]),
        (Subset(Subset(Folder("/a", "xyz"), [2, 1, 0]), torch.tensor([0, -1])), None, ["/a/z.png", "/a/x.png"]),
        (
            ConcatDataset([Folder("/a", "x"), [5], Subset(Folder("/b", "xy"), [1])]),
            None,
            ["/a/x.png", None, "/b/y.png"],
        ),
        (Subset([0, 1, 2], [2, 0]), ["a", "b", "c"], ["c", "a"]),
        ([0, 1], lambda index: f"doc-{index}", ["doc-0", "doc-1"]),
        ([0, 1], np.array([7, 8]), ["7", "8"]),
        ([0, 1], [Path("é.png"), os.fsdecode(b"\xff.png")], ["é.png", "\\udcff.png"]),
    ],
)
def test_keys_name_the_samples(run, data, keys, expected):
    with ledger.record(DataLoader(data, 2), run, keys=keys) as loader:
        list(loader)
    assert ledger.open(run).samples()["key"].to_pylist() == expected


def test_exclude_and_fetch_take_keys(run):
    with ledger.record(DataLoader(Folder("/a", "xyz"), 3), run, exclude=["/a/y.png"]) as loader:
        assert indices(take(loader)) == [[0, 2]]
        assert loader.fetch(["/a/z.png", Path("/a/y.png")]).tolist() == [2, 1]
        assert "look like '/a/x.png'" in refusal(loader.fetch, ["y.png"])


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


@dataclass
class Box:
    corners: np.ndarray
    label: str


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


def test_log_takes_numbers_and_tensors_as_they_are_now(run):
    with ledger.record(plain(8), run) as loader:
        next(iter(loader))
        changing = torch.tensor([1.0, 2.0, 3.0, 6.0], dtype=torch.float64)
        half = torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True)
        loader.log(each=changing, half=half, count=3, nan=math.nan, self=np.float32(2), column=[[1], [1], [0], [0]])
        changing += 10
        loader.log(count=4)
    rows = {row["name"]: (row["value"], row["values"]) for row in ledger.open(run).metrics().to_pylist()}
    assert math.isnan(rows.pop("nan")[0])
    assert rows == {
        "each": (3, [1, 2, 3, 6]),
        "half": (0.5, None),
        "count": (4, None),
        "self": (2, None),
        "column": (0.5, [1, 1, 0, 0]),
    }


def test_log_refuses_what_it_cannot_place(run):
    with ledger.record(plain(8), run) as loader:
        assert "no current batch" in refusal(loader.log, loss=1)
        batches = itertools.cycle(loader)
        next(batches)
        for bad, cause in (torch.zeros(3), "(3,)"), (torch.zeros(2, 2), "(2, 2)"), ("1", "'1'"), (None, "None"):
            assert cause in refusal(loader.log, fine=1, loss=bad)
        assert "a name for each" in refusal(loader.log, {"loss": 1})
        next(batches), next(batches)
        assert "itertools.cycle" in refusal(loader.log, loss=1)
    assert len(ledger.open(run).metrics()) == 0


def test_a_digest_tells_contents_apart():
    ones = torch.ones(2, 3)
    batches = [
        *(ones, ones.T, ones.double(), ones.bfloat16(), ones * 2, ones[0, 0], ones[:0], ones.numpy(), [ones]),
        *({"a": ones}, {"b": ones}, ["ab", "c"], ["a", "bc"], [[1], 2], [[1, 2]], 1, 1.0, "1", None),
        *(Box(np.zeros(2), "cat"), Box(np.zeros(2), "dog"), np.array([{"a": 1}]), {1, 2}),
    ]
    assert len(set(map(digest_of, batches))) == len(batches)
    assert digest_of({"a": ones.T, "b": 1}) == digest_of({"b": 1, "a": torch.ones(3, 2).to_sparse()})
    assert "cannot hash the object" in refusal(digest_of, [object()])


def test_only_paths_become_keys_unasked(run):
    texts = Folder("/a", "xy")
    texts.samples = [("A sentence.", 0), ("Another, and/or more", 1)]
    for name, data, keys in ("texts", texts, None), ("off", Folder("/a", "xy"), False):
        with ledger.record(DataLoader(data, 2), run / name, keys=keys) as loader:
            list(loader)
        assert "key" not in ledger.open(run / name).samples().column_names


def test_samples_that_are_shuffled_in_place_are_noticed(run):
    data = Folder("/a", "xyz")
    with ledger.record(DataLoader(data, 2), run) as loader:
        list(loader)
        data.samples.reverse()
        assert "was '/a/x.png' when recording began, and now is '/a/z.png'" in refusal(list, loader)
