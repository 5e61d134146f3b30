"""DeepSpeed under Accelerate, beside the same loop without the ledger."""

from typing import NamedTuple

import pytest
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from torch.utils.data import DataLoader

import ledger
from ledger.integrations.accelerate import prepare
from tests.ecosystem import tiny
from tests.ecosystem.deepspeed_jobs import ZERO, ByEpoch, start_on_cpu
from tests.ecosystem.killing import run_until_killed, wait_to_be_killed
from tests.helpers.framework_oracle import Fed, assert_recorded, before, flat, since
from tests.helpers.ranks import run_ranks

SIZE, BATCH_SIZE = 26, 3
DATA = torch.arange(SIZE)[:, None] + torch.arange(4)  # a row's first token is its index


class Job(NamedTuple):
    ranks: int
    tensor_parallel: int
    saved_at: int
    """A step inside the second epoch."""


JOBS = {
    "1 rank": Job(1, 1, saved_at=6),
    "2 ranks": Job(2, 1, saved_at=4),
    "tensor parallel": Job(2, 2, saved_at=6),
    "tensor and data parallel": Job(4, 2, saved_at=4),
}


def train(rank, job, folder, mode):
    start_on_cpu(rank, job.ranks)
    config = ZERO | {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": 2}
    if job.tensor_parallel > 1:
        config |= {"tensor_parallel": {"autotp_size": job.tensor_parallel}}
    accelerator = Accelerator(gradient_accumulation_steps=2, deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    torch.manual_seed(0)
    model = tiny.language_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    loader = DataLoader(DATA, BATCH_SIZE, sampler=ByEpoch(SIZE))
    if mode == "plain":
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    else:
        loader = prepare(accelerator, ledger.record(loader, folder / "run", accumulate=2, shard="batches"))
        model, optimizer = accelerator.prepare(model, optimizer)
    assert model.train_micro_batch_size_per_gpu() == BATCH_SIZE
    if mode == "resume":
        accelerator.load_state(folder / "checkpoint")

    fed = []
    for _ in range(loader.epoch if mode == "resume" else 0, 3):
        for tokens in loader:
            with accelerator.accumulate(model):
                loss = model(input_ids=tokens, labels=tokens).loss
                fed.append(Fed(model.global_steps, tokens[:, 0].tolist(), loss.item()))
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if mode != "plain":
                loader.log(loss=fed[-1].loss)
            if mode == "die" and accelerator.sync_gradients:
                if model.global_steps == job.saved_at:
                    accelerator.save_state(folder / "checkpoint")
                if model.global_steps == job.saved_at + 1:
                    wait_to_be_killed(folder, rank, fed)
    if mode != "plain":
        loader.close()
    return fed, flat(model)


@pytest.fixture(scope="module", params=JOBS)
def job(request):
    return JOBS[request.param]


@pytest.fixture(scope="module")
def plain(job):
    return run_ranks(job.ranks, train, job, None, "plain")


def assert_recorded_once(job, folder, plain):
    """Ranks that share a batch are one rank of the record."""
    assert set(ledger.open(folder / "run").batches()["rank"].to_pylist()) == set(
        range(job.ranks // job.tensor_parallel)
    )
    for rank, (fed, _) in enumerate(plain):
        assert_recorded(folder / "run", fed, rank // job.tensor_parallel)


def test_it_trains_as_the_plain_loop_does(job, plain, tmp_path):
    assert run_ranks(job.ranks, train, job, tmp_path, "record") == plain
    assert_recorded_once(job, tmp_path, plain)


def test_it_survives_a_kill(job, plain, tmp_path):
    killed = run_until_killed(tmp_path, job.ranks, train, job, tmp_path, "die")
    assert killed == [before(fed, job.saved_at + 1) for fed, _ in plain]
    resumed = run_ranks(job.ranks, train, job, tmp_path, "resume")
    assert resumed == [(since(fed, job.saved_at), weights) for fed, weights in plain]
    assert_recorded_once(job, tmp_path, plain)
