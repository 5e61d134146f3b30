"""The recipe of docs/ray.md."""

import pytest
from torch.utils.data import DataLoader

import ledger
from tests.conformance.adapters import ray as ray_adapter
from tests.conformance.suite import Conformance
from tests.ecosystem.ray_worker import as_ray_worker, ray
from tests.helpers.framework_oracle import assert_whole_epochs, run_page


class TestRay(Conformance):
    adapter = ray_adapter


def test_the_wrong_order_warns_unless_the_loop_tracks_it(tmp_path):
    prepare, plain = ray.train.torch.prepare_data_loader, DataLoader(range(20), 4)
    with as_ray_worker(0, 1, tmp_path):
        with (
            ledger.record(plain, tmp_path / "wrong") as loader,
            pytest.warns(ledger.LedgerWarning, match="_WrappedDataLoader was put around"),
        ):
            list(prepare(loader))
        with ledger.record(plain, tmp_path / "tracked") as loader:
            held = [(batch.tolist(), loader.current.indices) for batch in loader.track(prepare(loader))]
    assert held == [(batch.tolist(),) * 2 for batch in plain]


def page(rank, folder, epochs):
    with as_ray_worker(rank, 2, folder / "storage"):
        run_page("ray.md")["train_func"]({"ledger_dir": folder / "run", "epochs": epochs})


def test_the_docs_page(tmp_path, launch):
    launch(2, page, tmp_path, 1)
    launch(2, page, tmp_path, 2)
    assert_whole_epochs(tmp_path / "run", 2, 96)
    assert ledger.open(tmp_path / "run").batches(rank=0)["attempt"].to_pylist() == [0] * 10 + [1] * 14
