"""What every subclass of Transformers' `Trainer` is put through. The oracle is the same job without the ledger."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback, set_seed

import ledger
from ledger.integrations.transformers import LedgerTrainerMixin
from tests.ecosystem.killing import run_until_killed, wait_to_be_killed
from tests.helpers.framework_oracle import as_launched, flat, rows_of
from tests.helpers.ranks import run_ranks

ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "learning_rate": 0.01,
    "save_steps": 1,
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "disable_tqdm": True,
    "report_to": [],
}


@dataclass(frozen=True)
class TrainerJob:
    """A use of a trainer. It goes to other processes, so its members must be importable."""

    kind: type
    build: Callable
    """`build(kind, arguments, **options)` makes the trainer. `kind` is a subclass of the one above."""
    ranks: int = 1
    arguments: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    """For `LedgerTrainerMixin`."""
    tensor_parallel: int = 1
    """The number of ranks that share each batch."""


class Fed(NamedTuple):
    step: int
    epoch: int
    content: object


class Outcome(NamedTuple):
    fed: list
    weights: list
    recorded: list | None
    """The step and the content of each batch that the record names for this rank."""


def content(batch):
    if isinstance(batch, Mapping):
        return {name: content(value) for name, value in batch.items()}
    return batch.tolist() if isinstance(batch, torch.Tensor) else batch


def make_trainer(rank, job, folder, recording):
    """The trainer's `fed` lists what its `training_step` was given."""

    class Watched(job.kind):
        def training_step(self, model, inputs, num_items_in_batch=None):
            self.fed.append(Fed(self.state.global_step, int(self.state.epoch), content(inputs)))
            return super().training_step(model, inputs, num_items_in_batch)

    class Recorded(LedgerTrainerMixin, Watched):
        pass

    as_launched(rank, job.ranks)
    set_seed(0)
    arguments = ARGUMENTS | {"output_dir": str(folder)} | job.arguments
    trainer = job.build(Recorded, arguments, **job.options) if recording else job.build(Watched, arguments)
    trainer.fed = []
    return trainer


def recorded_batches(rank, job, trainer, folder):
    """Loads the record's indices through the plain trainer's dataset and collator."""
    dist.barrier()
    run, plain = ledger.open(folder / "ledger"), job.kind.get_train_dataloader(trainer)
    assert run.verify() == []
    if isinstance(plain.dataset, torch.utils.data.IterableDataset):  # it has no indices, so the keys name the samples
        samples = {sample["id"]: sample for sample in trainer.train_dataset}
        rows = [row for row in rows_of(folder / "ledger") if row["rank"] == rank]
        return [(row["step"], content(plain.collate_fn([samples[key] for key in row["keys"]]))) for row in rows]
    return [
        (row["step"], content(plain.collate_fn([plain.dataset[index] for index in row["indices"]])))
        for row in run.batches(rank=rank // job.tensor_parallel).to_pylist()
    ]


def train(rank, job, folder, recording, checkpoint=None):
    trainer = make_trainer(rank, job, folder, recording)
    trainer.train(checkpoint and str(checkpoint))
    return Outcome(
        trainer.fed, flat(trainer.model), recorded_batches(rank, job, trainer, folder) if recording else None
    )


def train_until_killed(rank, job, folder, step):
    class Wait(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == step:
                wait_to_be_killed(folder, rank, trainer.fed)

    trainer = make_trainer(rank, job, folder, recording=True)
    trainer.add_callback(Wait)
    trainer.train()


def step_inside(epoch, fed):
    """The epoch's second step, so that a checkpoint saved before it is in mid-epoch."""
    steps = sorted({one.step for one in fed if one.epoch == epoch})
    assert len(steps) >= 3
    return steps[1]


def assert_goes_on(plain, ours, step, recorded_from=0):
    for expected, got in zip(plain, ours, strict=True):
        assert got.fed == [one for one in expected.fed if one.step >= step]
        assert got.weights == expected.weights
        assert got.recorded == [(one.step, one.content) for one in expected.fed if one.step >= recorded_from]


class PlainRun(NamedTuple):
    job: TrainerJob
    folder: Path
    ranks: list


def run_plain(job, folders):
    folder = folders.mktemp("plain")
    return PlainRun(job, folder, run_ranks(job.ranks, train, job, folder, False))


class TrainerTests:
    """A library's file subclasses this, and has a `plain` fixture that gives `run_plain` of each of its jobs."""

    def test_it_trains_as_the_plain_trainer_does(self, plain, tmp_path):
        assert_goes_on(plain.ranks, run_ranks(plain.job.ranks, train, plain.job, tmp_path, True), 0)

    @pytest.mark.parametrize("epoch", [0, 1], ids=["first epoch", "second epoch"])
    def test_it_survives_a_kill(self, plain, tmp_path, epoch):
        job, saved = plain.job, step_inside(epoch, plain.ranks[0].fed)
        killed = run_until_killed(tmp_path, job.ranks, train_until_killed, job, tmp_path, saved + 1)
        assert killed == [[one for one in rank.fed if one.step <= saved] for rank in plain.ranks]
        resumed = run_ranks(job.ranks, train, job, tmp_path, True, tmp_path / f"checkpoint-{saved}")
        assert_goes_on(plain.ranks, resumed, saved)

    def test_it_joins_a_plain_checkpoint(self, plain, tmp_path):
        job, saved = plain.job, step_inside(0, plain.ranks[0].fed)
        joined = run_ranks(job.ranks, train, job, tmp_path, True, plain.folder / f"checkpoint-{saved}")
        assert_goes_on(plain.ranks, joined, saved, recorded_from=saved)
