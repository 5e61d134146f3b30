"""`LedgerTrainer.bisect` names a planted row, and writes nothing."""

import datasets
import pytest
from transformers import Trainer

import ledger
from ledger.integrations.transformers import LedgerTrainer
from tests.helpers.transformers_jobs import AtStep, build, saving
from tests.helpers.watched_jobs import Watch

BAD = 197
ROWS = [{"input_ids": [1, 2, 3, 4, 5, 6] if at != BAD else [9, 20, 11, 7, 25, 13]} for at in range(240)]


def trainer_in(folder, kind=LedgerTrainer, ledger_dir=None, **arguments):
    parts = {"train_dataset": datasets.Dataset.from_list(ROWS)} | ({"ledger_dir": ledger_dir} if ledger_dir else {})
    usual = {"num_train_epochs": 1, "learning_rate": 0.1, "train_sampling_strategy": "sequential"}
    return build(folder, kind, trainer=parts, **usual | arguments)


def train(rank, folder, kind, arguments):
    (trainer := trainer_in(folder, kind, **arguments)).train()
    return trainer.fed


def bisect(rank, folder, run, step, arguments):
    trainer = trainer_in(folder, ledger_dir=run, **arguments)
    trainer.add_callback(AtStep(step, lambda control: (folder / "written by a callback").touch()))
    return trainer.bisect(step), trainer.fed


@pytest.mark.parametrize(("ranks", "is_watched", "start"), [(1, False, 0), (2, False, 20), (1, True, 20), (2, True, 0)])
def test_it_finds_the_row_from_a_checkpoint_or_from_the_start(launch, tmp_path, ranks, is_watched, start):
    folder, run = tmp_path / "output", tmp_path / "run" if is_watched else None
    arguments = saving(20) if start else {}
    trained = Watch(launch)(run, ranks, train, folder, Trainer if is_watched else LedgerTrainer, arguments)
    step = ledger.open(run or folder).find(BAD)["step"][0].as_py()
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    results = launch(ranks, bisect, folder, run, step, arguments | {"save_total_limit": 1})
    for (found, fed), recorded in zip(results, trained, strict=True):
        assert (found.verdict, found.samples) == ("samples", [BAD])
        first_trial = [one for one in recorded if start <= one.step <= step]
        assert fed[: len(first_trial)] == first_trial
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == files


def test_a_model_that_takes_its_own_mean(tmp_path):
    trainers = [trainer_in(tmp_path), trainer_in(tmp_path)]
    for trainer in trainers:
        trainer.model_accepts_loss_kwargs = False
    trainers[0].train()
    assert trainers[1].bisect(BAD // 4).samples == [BAD]


def test_a_trained_model_cannot_stand_for_the_start(tmp_path):
    trainer = trainer_in(tmp_path)
    trainer.train()
    with pytest.raises(ledger.LedgerError, match="Call bisect on a new trainer"):
        trainer.bisect(BAD // 4)
