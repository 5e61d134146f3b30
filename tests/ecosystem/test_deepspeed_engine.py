"""The recipe of docs/frameworks.md."""

import itertools
import os

import torch
from torch.utils.data import TensorDataset

import ledger
from tests.conformance.adapters import deepspeed as deepspeed_adapter
from tests.conformance.job import Regression
from tests.conformance.suite import Conformance
from tests.ecosystem.cpu_deepspeed import deepspeed
from tests.helpers.framework_oracle import assert_whole_epochs, run_page


class TestDeepSpeed(Conformance):
    adapter = deepspeed_adapter
    needs_process_group = True
    test_with_seeding_off_it_draws_as_the_plain_job_does = None  # the engine's own loader takes no such order


def engines_loader():
    model = Regression()
    options = {"optimizer": torch.optim.Adam(model.parameters()), "config": {"train_batch_size": 4}}
    return deepspeed.initialize(model=model, training_data=TensorDataset(torch.arange(24)), **options)[2]


def record_the_engines_loader(rank, run):
    plain, received = engines_loader(), []
    due = [batch.tolist() for _ in range(2) for (batch,) in plain]
    with ledger.record(engines_loader(), run) as loader:
        received += [batch.tolist() for (batch,) in itertools.islice(loader, 2)]
        state = loader.state_dict()
    with ledger.record(engines_loader(), run) as loader:
        loader.load_state_dict(state)
        received += [batch.tolist() for _ in loader.epochs(2) for (batch,) in loader]
    assert received == due


def test_the_loader_of_training_data_is_recorded_and_resumed_as_a_stream(run, launch):
    launch(2, record_the_engines_loader, run, grouped=True)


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
