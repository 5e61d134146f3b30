"""TRL's trainers, with `LedgerTrainerMixin`."""

from dataclasses import replace
from functools import partial
from statistics import fmean

import pytest
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import ledger
from tests.ecosystem import tiny, trainers
from tests.ecosystem.killing import run_until_killed
from tests.ecosystem.trainers import TrainerJob
from tests.helpers.ranks import run_ranks


def sft(kind, arguments, size=26, **options):
    data = Dataset.from_dict({"text": [tiny.text(index) for index in range(size)]})
    model, config = tiny.language_model(), SFTConfig(**arguments)
    return kind(model, config, train_dataset=data, processing_class=tiny.tokenizer(), **options)


def streaming_sft(kind, arguments, **options):
    data = Dataset.from_list([{"text": tiny.text(index), "id": f"text {index}"} for index in range(24)])
    stream = data.to_iterable_dataset(num_shards=4).shuffle(seed=1, buffer_size=5)
    model, config = tiny.language_model(), SFTConfig(**arguments)
    return kind(model, config, train_dataset=stream, processing_class=tiny.tokenizer(), **options)


def dpo(kind, arguments, **options):
    rows = [{"prompt": f"{at} ", "chosen": tiny.text(at + 1), "rejected": tiny.text(at + 2)} for at in range(26)]
    models, config = (tiny.language_model(), tiny.language_model()), DPOConfig(**arguments)
    return kind(*models, config, train_dataset=Dataset.from_list(rows), processing_class=tiny.tokenizer(), **options)


def reward_of_completion(completion_ids, **_):
    return [float(sum(tokens)) for tokens in completion_ids]


def reward_of_prompt(prompts, **_):
    return [float(prompt) for prompt in prompts]


def grpo(kind, arguments, reward=reward_of_completion, **options):
    data = Dataset.from_dict({"prompt": [str(index) for index in range(7)]})
    config = GRPOConfig(**arguments, num_generations=4, max_completion_length=3)
    return kind(tiny.language_model(), reward, config, train_dataset=data, processing_class=tiny.tokenizer(), **options)


SFT, DPO, GRPO = TrainerJob(SFTTrainer, sft), TrainerJob(DPOTrainer, dpo), TrainerJob(GRPOTrainer, grpo)
JOBS = {
    "sft": SFT,
    "sft on 2 ranks": replace(SFT, ranks=2),
    "sft, packed, on 2 ranks": TrainerJob(SFTTrainer, partial(sft, size=60), 2, {"packing": True, "max_length": 12}),
    "sft without padding": replace(SFT, arguments={"padding_free": True, "max_length": None}),
    "dpo": DPO,
    "dpo on 2 ranks": replace(DPO, ranks=2),
    "grpo": GRPO,
    "grpo on 2 ranks": replace(GRPO, ranks=2),
}


@pytest.fixture(scope="module", params=JOBS)
def plain(request, tmp_path_factory):
    return trainers.run_plain(JOBS[request.param], tmp_path_factory)


class TestJobs(trainers.TrainerTests):
    pass


def test_sft_on_a_stream_survives_a_kill_in_its_second_epoch(tmp_path, tmp_path_factory):
    job = TrainerJob(SFTTrainer, streaming_sft, 2, {"max_steps": 8}, {"ledger_options": {"key_of": "id"}})
    plain = trainers.run_plain(job, tmp_path_factory)
    run_until_killed(tmp_path, 2, trainers.train_until_killed, job, tmp_path, 5)
    resumed = run_ranks(2, trainers.train, job, tmp_path, True, tmp_path / "checkpoint-4")
    trainers.assert_goes_on(plain.ranks, resumed, 4)


def advantages(rank, job, folder):
    trainer, found = trainers.make_trainer(rank, job, folder, recording=True), []
    compute_loss = trainer.compute_loss

    def note(model, inputs, **more):
        found.extend(inputs["advantages"].tolist())
        return compute_loss(model, inputs, **more)

    trainer.compute_loss = note
    trainer.train()
    return found


def test_grpo_compares_a_completion_only_with_those_of_its_prompt(tmp_path):
    job = TrainerJob(GRPOTrainer, partial(grpo, reward=reward_of_prompt), ranks=2)
    assert run_ranks(2, advantages, job, tmp_path) == [[0] * 24] * 2


@pytest.mark.parametrize("name", ["sft", "sft on 2 ranks", "sft without padding"])
def test_sft_logs_the_loss_of_each_sample(tmp_path, name):
    job = replace(JOBS[name], arguments=JOBS[name].arguments | {"learning_rate": 0}, options={"log_samples": True})
    [outcome, *_] = run_ranks(job.ranks, trainers.train, job, tmp_path, True)
    model = tiny.language_model()
    torch.nn.utils.vector_to_parameters(torch.tensor(outcome.weights), model.parameters())
    rows = [torch.tensor([[*map(int, tiny.text(index).split()), tiny.END]]) for index in range(26)]
    losses = [model(input_ids=row, labels=row).loss.item() for row in rows]

    def batch_loss(indices):
        tokens = [rows[index].numel() - 1 for index in indices]
        return fmean([losses[index] for index in indices], weights=tokens)

    run = ledger.open(tmp_path / "ledger")
    logged = run.metrics("loss", per_sample=True).to_pydict()
    assert logged["index"] == run.samples()["index"].to_pylist()
    assert logged["value"] == pytest.approx([losses[index] for index in logged["index"]], rel=1e-5)
    expected = list(map(batch_loss, run.batches()["indices"].to_pylist()))
    assert run.metrics("batch_loss")["value"].to_pylist() == pytest.approx(expected, rel=1e-5)
