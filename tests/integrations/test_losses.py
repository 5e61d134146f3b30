"""Whatever loss a framework accepts, the job trains as it does without the ledger."""

import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

import ledger
from ledger.integrations.accelerate import prepare
from ledger.integrations.transformers.samples import token_losses
from tests.helpers.framework_oracle import Fed, assert_recorded, flat
from tests.helpers.lightning_jobs import Module, trainer_with
from tests.helpers.loops import told


def rows(folder=None):
    features = torch.randn(12, 3, generator=torch.Generator().manual_seed(1))
    plain = torch.utils.data.DataLoader([(one, at % 4, at) for at, one in enumerate(features)], 2)
    return plain if folder is None else ledger.record(plain, folder / "run")


class TensorParallel(Module):
    """Its logits are sharded by class, as in Lightning's example."""

    def __init__(self, make_loader, kind):
        super().__init__(make_loader)
        self.net, self.kind = torch.nn.Linear(3, 4), kind

    def configure_model(self):
        parallelize_module(self.net, self.device_mesh["tensor_parallel"], ColwiseParallel(use_local_output=False))

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        with loss_parallel():
            loss = torch.nn.functional.cross_entropy(logits, batch[1]) if self.kind == "Replicate" else logits.sum()
        assert type(loss.placements[0]).__name__ == self.kind
        self.fed.append(Fed(self.global_step, batch[2].tolist(), loss.full_tensor().item()))
        return loss

    def backward(self, *args, **kwargs):
        with loss_parallel():
            super().backward(*args, **kwargs)


def fit_in_parallel(rank, folder, kind):
    results = []
    for place in None, folder:
        module = TensorParallel(lambda place=place: rows(place), kind)
        strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
        trainer = trainer_with(records=bool(place), strategy=strategy, devices=2, max_epochs=1)
        trainer.fit(module)
        results.append((module.fed, module.net.weight.full_tensor().tolist()))
    trainer.train_dataloader.close()
    return results


@pytest.mark.parametrize("kind", ["Replicate", "Partial"])
def test_lightning_logs_the_full_value_of_a_dtensor(launch, tmp_path, kind):
    for plain, recorded in launch(2, fit_in_parallel, tmp_path, kind):
        assert recorded == plain
        assert_recorded(tmp_path / "run", plain[0])


class Manual(Module):
    def __init__(self, returned, logs=False):
        super().__init__()
        self.automatic_optimization, self.returned, self.logs = False, returned, logs

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.net(batch[0]).sum())
        self.optimizers().step()
        if self.logs:
            self.trainer.train_dataloader.log(loss=batch_idx)
        return {"loss": self.returned}


@pytest.mark.parametrize("returned", [torch.ones(3, 3), torch.tensor(1j)], ids=["matrix", "complex"])
def test_a_loss_that_cannot_be_logged_stops_no_job(tmp_path, returned):
    plain, recorded = Manual(returned), Manual(returned, logs=True)
    trainer_with(records=False, max_epochs=1, accumulate_grad_batches=1).fit(plain, rows())
    with told() as said, rows(tmp_path) as loader:
        trainer_with(max_epochs=1, accumulate_grad_batches=1).fit(recorded, loader)
    assert flat(recorded) == flat(plain)
    assert ["loss is left out of the record" in one for one in said] == [True]
    assert ledger.open(tmp_path / "run").metrics("loss")["value"].to_pylist() == list(range(6))


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning_has_a_loss_for_each_sample(launch, tmp_path, ranks):
    for rank, expected in enumerate(launch(ranks, fit_with_losses, tmp_path, ranks)):
        found = ledger.open(tmp_path / "run").metrics("loss", rank=rank)["values"].to_pylist()
        assert [pytest.approx(one) for one in expected] == found


class Classifier(Module):
    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.fed.append(torch.nn.functional.cross_entropy(logits, batch[1], reduction="none").tolist())
        return torch.nn.functional.cross_entropy(logits, batch[1])


def fit_with_losses(rank, folder, ranks):
    module = Classifier(lambda: rows(folder))
    module.net = torch.nn.Linear(3, 4)
    trainer = trainer_with(strategy="ddp" if ranks > 1 else "auto", devices=ranks, max_epochs=8)
    trainer.fit(module)
    trainer.train_dataloader.close()
    return module.fed


def test_accelerate_has_a_loss_for_each_sample_beside_the_one_that_is_logged(tmp_path):
    accelerator, model, expected = Accelerator(cpu=True), torch.nn.Linear(3, 4), []
    with rows(tmp_path) as recorded:
        loader = prepare(accelerator, recorded)
        for _ in loader.epochs(3):
            for features, labels, _ in loader:
                losses = torch.nn.functional.cross_entropy(model(features), labels, reduction="none")
                accelerator.backward(losses.mean())
                loader.log(loss=7)
                expected.append({"value": 7, "values": pytest.approx(losses.tolist())})
    assert ledger.open(tmp_path / "run").metrics("loss").select(["value", "values"]).to_pylist() == expected


class Logits(torch.nn.Module):
    def forward(self, logits):
        return {"logits": logits}


def losses_of_sharded_logits(rank):
    generator, model, found = torch.Generator().manual_seed(0), Logits(), []
    logits, labels = torch.randn(2, 3, 4, generator=generator), torch.randint(4, (2, 3), generator=generator)
    for one in logits, distribute_tensor(logits, init_device_mesh("cpu", (2,)), [Shard(2)]):
        with token_losses(model, {"labels": labels}, lambda losses, *_: found.append(losses.tolist()), True):
            model(one)
    return isinstance(one, DTensor), *found


def test_log_samples_takes_logits_that_are_sharded_over_the_vocabulary(launch):
    for is_sharded, plain, sharded in launch(2, losses_of_sharded_logits):
        assert (is_sharded, sharded) == (True, plain)
