"""The recipe of docs/frameworks.md."""

import os

import pytest
import torch

import ledger
from tests.conformance.adapters import deepspeed as deepspeed_adapter
from tests.conformance.job import Regression, Samples
from tests.conformance.suite import Conformance
from tests.ecosystem.cpu_deepspeed import deepspeed
from tests.helpers.framework_oracle import assert_whole_epochs, run_page


class TestDeepSpeed(Conformance):
    adapter = deepspeed_adapter
    needs_process_group = True
    test_with_seeding_off_it_draws_as_the_plain_job_does = None  # the engine's own loader takes no such order


def record_the_engines_loader(rank, run):
    model = Regression()
    options = {"optimizer": torch.optim.Adam(model.parameters()), "config": {"train_batch_size": 4}}
    _, _, loader, _ = deepspeed.initialize(model=model, training_data=Samples(), **options)
    with pytest.raises(ledger.LedgerError, match=r"not a DeepSpeedDataLoader\. Wrap the dataset in a DataLoader"):
        ledger.record(loader, run)


def test_the_loader_of_training_data_is_refused(run, launch):
    launch(1, record_the_engines_loader, run, grouped=True)


def page(rank, folder):
    os.chdir(folder)
    for _ in range(2):
        page = run_page("frameworks.md", "DeepSpeed")
        assert page["engine"].global_steps == page["loader"].step == 6


def test_the_docs_page(tmp_path, launch):
    launch(2, page, tmp_path)
    assert_whole_epochs(tmp_path / "runs/deepspeed", 2, 96)
    # An epoch is 12 batches in 3 steps, so step 4 starts at the 18th batch.
    assert ledger.open(tmp_path / "runs/deepspeed").batches(rank=0)["attempt"].to_pylist() == [0] * 17 + [1] * 7
