"""The recipe of docs/frameworks.md."""

import pytest
import torch
from torch.utils.data import DataLoader

import ledger
from tests.conformance.adapters import ray as ray_adapter
from tests.conformance.suite import Conformance
from tests.ecosystem.ray_worker import as_ray_worker, ray
from tests.helpers.framework_oracle import assert_whole_epochs, run_page


class TestRay(Conformance):
    adapter = ray_adapter


@pytest.mark.parametrize("is_tracked", [False, True])
def test_rays_wrapper_around_the_recorded_loader_reads_ahead_and_loses_nothing(tmp_path, is_tracked):
    plain, fed = DataLoader(torch.rand(20, 3), 4), []
    optimizer = torch.optim.SGD([weight := torch.nn.Parameter(torch.ones(3))], 0.1)

    def train(state=None, stop=None):
        with as_ray_worker(0, 1, tmp_path), ledger.record(plain, tmp_path / "run") as loader:
            if state:
                loader.load_state_dict(state)
            wrapper = ray.train.torch.prepare_data_loader(loader)
            for _ in loader.epochs(2):
                for batch in loader.track(wrapper) if is_tracked else wrapper:
                    (batch * weight).sum().backward()
                    optimizer.step()
                    fed.append(batch.tolist())
                    if len(fed) == stop:
                        return loader.state_dict()

    train(train(stop=7))
    assert fed == [batch.tolist() for batch in plain] * 2
    assert_whole_epochs(tmp_path / "run", 2, 20)


def page(rank, folder, epochs):
    with as_ray_worker(rank, 2, folder / "storage"):
        run_page("frameworks.md", "Ray Train")["train_func"]({"ledger_dir": folder / "run", "epochs": epochs})


def test_the_docs_page(tmp_path, launch):
    launch(2, page, tmp_path, 1)
    launch(2, page, tmp_path, 2)
    assert_whole_epochs(tmp_path / "run", 2, 96)
    assert ledger.open(tmp_path / "run").batches(rank=0)["attempt"].to_pylist() == [0] * 10 + [1] * 14
