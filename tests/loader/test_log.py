"""What `log` takes, and what it refuses."""

import itertools
import math

import numpy as np
import torch

import ledger
from tests.helpers.loops import plain, refusal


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
