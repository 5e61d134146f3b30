"""DeepSpeed under Transformers' `Trainer`."""

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

from tests.ecosystem import tiny, trainers
from tests.ecosystem.deepspeed_jobs import ZERO, start_on_cpu
from tests.ecosystem.trainers import TrainerJob

AUTOMATIC = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"], "auto")


def build(kind, arguments, **options):
    start_on_cpu(dist.get_rank(), dist.get_world_size())
    data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.arange(26)[:, None] + torch.arange(4)]
    arguments = TrainingArguments(**arguments | {"use_cpu": False})
    trainer = kind(tiny.language_model(), arguments, train_dataset=data, **options)
    assert trainer.is_deepspeed_enabled
    return trainer


def job(ranks, tensor_parallel=1):
    config = ZERO | AUTOMATIC
    if tensor_parallel > 1:
        config = ZERO | AUTOMATIC | {"tensor_parallel": {"autotp_size": tensor_parallel}}
        del config["train_batch_size"]
    return TrainerJob(Trainer, build, ranks, {"deepspeed": config}, tensor_parallel=tensor_parallel)


JOBS = {"1 rank": job(1), "2 ranks": job(2), "tensor parallel": job(2, tensor_parallel=2)}


@pytest.fixture(scope="module", params=JOBS)
def plain(request, tmp_path_factory):
    return trainers.run_plain(JOBS[request.param], tmp_path_factory)


class TestJobs(trainers.TrainerTests):
    pass
