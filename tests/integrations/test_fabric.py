"""The recipe of docs/frameworks.md. `tests/conformance/` holds it against plain Fabric under DDP."""

import os

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler, Sampler

import ledger
from tests.conformance.job import Regression, Samples
from tests.helpers import framework_oracle as oracle


class Rotating(Sampler):
    """It reads its epoch for each index, and is longer than what the ledger reads ahead."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 10_000

    def __iter__(self):
        return ((index + self.epoch) % len(self) for index in range(len(self)))


def set_up(loader):
    return Fabric(accelerator="cpu").setup_dataloaders(loader)


def rotating():
    return DataLoader(range(10_000), 50, sampler=Rotating())


def shuffled():
    return DataLoader(range(20), 4, sampler=DistributedSampler(range(20), 1, 0))


def epochs_of(loader, count):
    return [batch.tolist() for _ in range(count) for batch in loader]


def state_after(loader, steps):
    with loader:
        for _ in loader.forever():
            if loader.step == steps:
                return loader.state_dict()


@pytest.mark.parametrize("steps", [210, 400], ids=["in an epoch", "after its last batch"])
def test_fabrics_count_of_epochs_does_not_reach_the_sampler_after_a_resume(run, steps):
    plain = epochs_of(set_up(rotating()), 3)
    state = state_after(ledger.record(set_up(rotating()), run), steps)
    with ledger.record(set_up(rotating()), run) as loader:
        loader.load_state_dict(state)
        assert epochs_of(loader, 3 - loader.epoch) == plain[steps:]
    with ledger.replay(set_up(rotating()), run) as again:
        assert epochs_of(again, 3) == plain


@pytest.mark.parametrize("steps", [3, 7, 10], ids=["in the first epoch", "in a later one", "after its last batch"])
def test_fabrics_wrapper_around_the_recorded_loader_resumes_under_epochs(run, steps):
    state = state_after(ledger.record(shuffled(), run), steps)
    with ledger.record(shuffled(), run) as loader:
        loader.load_state_dict(state)
        wrapper = set_up(loader)
        rest = [batch.tolist() for _ in loader.epochs(4) for batch in wrapper]
    assert rest == epochs_of(set_up(shuffled()), 4)[steps:]
    oracle.assert_whole_epochs(run, 4, 20)


def test_without_epochs_that_wrapper_loses_no_epoch_in_silence(run):
    state = state_after(ledger.record(shuffled(), run), 7)
    with ledger.record(shuffled(), run) as loader:
        loader.load_state_dict(state)
        with pytest.raises(ledger.LedgerError, match=r"epoch 1 at batch 2, and set_epoch\(0\).*loader\.epochs"):
            epochs_of(set_up(loader), 1)


def split_among_ranks(model, mesh):
    return parallelize_module(model, mesh["tensor_parallel"], {"net.0": ColwiseParallel(), "net.2": RowwiseParallel()})


def tensor_parallel(rank, folder, recorded, resumes=False):
    strategy = ModelParallelStrategy(split_among_ranks, data_parallel_size=1, tensor_parallel_size=2)
    fabric = Fabric(accelerator="cpu", devices=2, strategy=strategy)
    fabric.launch()
    fabric.seed_everything(3, verbose=False)
    model = fabric.setup(Regression())
    optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters(), 0.05))
    loader = fabric.setup_dataloaders(DataLoader(Samples(), 8, shuffle=True))
    if recorded:
        loader = ledger.record(loader, folder / "run")
    parts, fed = {"model": model, "optimizer": optimizer}, []
    if resumes:
        loader.load_state_dict(fabric.load(folder / "sharded", parts)["data"])
    for _ in range(loader.epoch if recorded else 0, 3):
        for batch in loader:
            fabric.backward(loss := model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            fed.append((batch["index"].tolist(), loss.item()))
            if recorded and loader.step == 7:
                fabric.save(folder / "sharded", parts | {"data": loader})
    if recorded:
        loader.close()
    return fed


def test_tensor_parallel_ranks_share_their_batches_and_resume_from_a_sharded_checkpoint(tmp_path, launch):
    plain = launch(2, tensor_parallel, tmp_path, False)[0]
    assert launch(2, tensor_parallel, tmp_path, True) == [plain] * 2
    assert launch(2, tensor_parallel, tmp_path, True, True) == [plain[7:]] * 2
    run = ledger.open(tmp_path / "run")
    assert run.batches()["indices"].to_pylist() == [indices for indices, _ in plain]
    assert run.verify() == []


def page(rank, folder):
    os.chdir(folder)
    for _ in range(2):
        oracle.run_page("frameworks.md", "Fabric")


def test_the_docs_page(tmp_path, launch):
    launch(1, page, tmp_path)
    oracle.assert_whole_epochs(tmp_path / "runs/fabric", 2, 96)
    assert ledger.open(tmp_path / "runs/fabric").batches()["attempt"].to_pylist() == [0] * 45 + [1] * 3
