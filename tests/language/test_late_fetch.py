"""A loop that fetches its next batch before `backward` logs for the batch that it works on, wherever it logs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import ledger


def forward(model, batch, recomputes):
    rows = batch.float()[:, None].requires_grad_()
    for block in model:
        rows = checkpoint(block, rows, use_reentrant=recomputes == "reentrant") if recomputes else block(rows)
    return rows.square().mean()


@pytest.mark.parametrize("place", ["before the fetch", "after the fetch", "after backward", "after the step"])
@pytest.mark.parametrize(
    ("every", "accumulate", "recomputes"), [(1, 1, False), (3, 2, False), (3, 1, True), (1, 1, "reentrant")]
)
@pytest.mark.parametrize("is_late", [True, False], ids=["late", "early"])
def test_values_and_current_are_of_the_batch_in_training(run, place, every, accumulate, recomputes, is_late):
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Tanh()) for _ in range(9)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    with ledger.record(DataLoader(torch.arange(40), 2), run) as loader:

        def log(here):
            if here == place and number % every == every - 1:
                loader.log(own=batch + 0 * loss)
                assert loader.current.indices == batch.tolist()

        batches = iter(loader)
        coming = next(batches)
        for number in range(18):
            batch = coming
            coming = coming if is_late else next(batches)
            loss = forward(model, batch, recomputes)
            if is_late or number:  # until a first backward pass, nothing tells an early fetch from a batch passed over
                log("before the fetch")
            coming = next(batches) if is_late else coming
            if number:
                log("after the fetch")
            loss.backward()
            log("after backward")
            if number % accumulate == accumulate - 1:
                optimizer.step()
                optimizer.zero_grad()
            log("after the step")
    logged = ledger.open(run).metrics("own", per_sample=True)
    assert logged["index"].to_pylist() == logged["value"].to_pylist()
    assert len(logged) >= 12
    assert ledger.open(run).batches()["step"].to_pylist()[:18] == [number // accumulate for number in range(18)]
