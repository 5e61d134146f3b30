"""Each integration takes `resume="adapt"`, and its epochs end where the new data does."""

import datasets
import pytest
from accelerate import Accelerator
from torch.utils.data import DataLoader, Subset

import ledger
from ledger.integrations.accelerate import prepare
from tests.helpers import lightning_jobs, transformers_jobs
from tests.helpers.changing_data import assert_each_once
from tests.helpers.framework_oracle import SIZE, Noisy
from tests.helpers.transformers_jobs import ROWS, saving

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

OLD = list(range(18))
CHANGES = {"grown": list(range(SIZE)), "replaced": list(range(SIZE - 1, 7, -1)), "shrunk": [16, 17]}


def adapting(rows):
    return {"keys": [f"row {row}" for row in rows], "resume": "adapt"}


def recorded(folder, rows, **options):
    return ledger.record(
        DataLoader(Subset(Noisy(), rows), 2, shuffle=True), folder / "run", seed=0, **adapting(rows) | options
    )


def assert_epochs(path, fed, *last_datasets):
    """`fed` is each batch's rows."""
    run = ledger.open(path)
    samples = run.samples().to_pylist()
    assert run.verify() == []
    assert [row["key"] for row in samples] == [f"row {row}" for rows in fed for row in rows]
    assert {row["epoch"] for row in samples} == set(range(len(last_datasets)))
    for epoch, rows in enumerate(last_datasets):
        assert_each_once([row["key"] for row in samples if row["epoch"] == epoch], adapting(rows)["keys"])


@pytest.mark.parametrize("new", CHANGES.values(), ids=CHANGES)
def test_transformers(tmp_path, new):
    def train(rows, **settings):
        parts = {"train_dataset": datasets.Dataset.from_list(ROWS).select(rows), "ledger_options": adapting(rows)}
        return transformers_jobs.train(tmp_path, trainer=parts, **saving(1), **settings)

    first = train(OLD)
    with pytest.warns(ledger.LedgerWarning, match="The dataset"):
        second = train(new, resume=tmp_path / "checkpoint-9")
    fed = [one.indices for one in first.fed if one.step < 9] + [one.indices for one in second.fed]
    assert_epochs(tmp_path, fed, OLD, new, new)
    assert second.state.global_step == second.state.max_steps == ledger.open(tmp_path).steps.stop
    if second.state.global_step > 10:
        assert train(new, resume=tmp_path / "checkpoint-10").fed == [one for one in second.fed if one.step >= 10]


@pytest.mark.parametrize("new", CHANGES.values(), ids=CHANGES)
def test_lightning(tmp_path, new):
    first = lightning_jobs.fit(
        recorded(tmp_path, OLD, accumulate=2), lightning_jobs.saver(tmp_path, every_n_train_steps=9)
    )
    with pytest.warns(ledger.LedgerWarning, match="The dataset"):
        second = lightning_jobs.fit(recorded(tmp_path, new, accumulate=2), resume=tmp_path / "step=9.ckpt")
    fed = [one for one in first.fed if one.step < 9] + second.fed
    assert_epochs(tmp_path / "run", [one.indices for one in fed], OLD, new, new)
    assert ledger.open(tmp_path / "run").batches()["step"].to_pylist() == [one.step for one in fed]


def test_lightning_with_a_loader_that_it_reloads_each_epoch(tmp_path):
    cuts = [OLD, *CHANGES.values()]

    def fit(*callbacks, resume=None):
        module = lightning_jobs.Module(lambda: recorded(tmp_path, cuts[module.current_epoch], accumulate=2))
        trainer = lightning_jobs.trainer_with(
            *callbacks, max_epochs=4, reload_dataloaders_every_n_epochs=1, limit_val_batches=0
        )
        with pytest.warns(ledger.LedgerWarning, match="The new data starts with epoch"):
            trainer.fit(module, ckpt_path=resume)
        trainer.train_dataloader.close()
        return module

    whole = fit(
        lightning_jobs.saver(tmp_path, every_n_train_steps=1),
        lightning_jobs.saver(tmp_path / "epochs", save_on_train_epoch_end=True),
    )
    for checkpoint, step in (tmp_path, 7), (tmp_path, 12), (tmp_path / "epochs", 12):
        lightning_jobs.assert_goes_on(whole, fit(resume=checkpoint / f"step={step}.ckpt"), step)
        assert_epochs(tmp_path / "run", [one.indices for one in whole.fed], *cuts)


@pytest.mark.parametrize("new", CHANGES.values(), ids=CHANGES)
def test_accelerate(tmp_path, new):
    fed, accelerator = [], Accelerator(cpu=True)
    with prepare(accelerator, recorded(tmp_path, OLD)) as loader:
        fed += [batch[2].tolist() for _, batch in zip(range(13), loader.forever(), strict=False)]
        accelerator.save_state(tmp_path / "checkpoint")
    with prepare(accelerator, recorded(tmp_path, new)) as loader:
        with pytest.warns(ledger.LedgerWarning, match="The dataset"):
            accelerator.load_state(tmp_path / "checkpoint")
        fed += [batch[2].tolist() for _ in range(loader.epoch, 3) for batch in loader]
    assert_epochs(tmp_path / "run", fed, OLD, new, new)
