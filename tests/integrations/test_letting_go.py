"""A finished trial under a framework leaves no more behind than with the plain loader."""

import weakref
from contextlib import suppress

import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

import ledger
from ledger.integrations.accelerate import prepare
from ledger.integrations.lightning import LedgerCallback
from tests.helpers.fault_jobs import wait_until
from tests.loader.test_letting_go import WORKERS, Data, Stream, nothing_left, resources


def test_accelerate_frees_the_dataset_and_the_workers_at_once(run):
    list(DataLoader(range(2), num_workers=1))  # the first worker leaves descriptors of torch's own
    with nothing_left():
        accelerator = Accelerator(cpu=True)
        loader = prepare(accelerator, ledger.record(DataLoader(data := Data(), 4, **WORKERS), run))
        dataset = weakref.ref(data)
        assert len(list(loader)) == 6
        del accelerator, data, loader
        assert dataset() is None


class Pruned(Exception):
    pass


class Model(LightningModule):
    def __init__(self, is_pruned):
        super().__init__()
        self.weight, self.is_pruned = torch.nn.Parameter(torch.ones(())), is_pruned

    def training_step(self, batch, number):
        if self.is_pruned and number == 3:
            raise Pruned
        return (self.weight * batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


@pytest.mark.parametrize("is_pruned", [False, True])
@pytest.mark.parametrize("kind", [Data, Stream])
def test_lightning_ends_the_workers_with_the_fit(run, kind, is_pruned):
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer, before = Trainer(max_epochs=1, accelerator="cpu", callbacks=[LedgerCallback()], **quiet), resources()[0]
    with ledger.record(DataLoader(kind(), 4, **WORKERS), run) as loader:
        with suppress(Pruned):
            trainer.fit(Model(is_pruned), loader)
        wait_until(lambda: resources()[0] <= before, 3)
