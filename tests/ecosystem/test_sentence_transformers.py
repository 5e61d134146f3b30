"""sentence-transformers' trainer, whose batch samplers choose what is trained together."""

from functools import partial

import pytest
from datasets import Dataset, DatasetDict
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from tests.ecosystem import tiny, trainers
from tests.ecosystem.trainers import TrainerJob


def pairs(indices=range(26)):
    return Dataset.from_list([{"anchor": tiny.text(at), "positive": tiny.text(at + 1) + " 0"} for at in indices])


def pairs_with_duplicates():
    """Most share an anchor, and a batch takes one of those, so there are more batches than the sampler's length."""
    return Dataset.from_list([{"anchor": tiny.text(max(at, 19)), "positive": tiny.text(at) + " 0"} for at in range(26)])


def two_datasets():
    return DatasetDict(small=pairs(range(10)), large=pairs(range(10, 28)))


def build(data, kind, arguments, **options):
    model = SentenceTransformer(modules=[StaticEmbedding(tiny.tokenizer(), embedding_dim=8)], device="cpu")
    arguments = SentenceTransformerTrainingArguments(**arguments)
    return kind(model, arguments, train_dataset=data(), loss=MultipleNegativesRankingLoss(model), **options)


USES = {
    "default sampler": (pairs, {}),
    "no duplicates": (pairs_with_duplicates, {"batch_sampler": "no_duplicates"}),
    "two datasets": (two_datasets, {}),
}
JOBS = {
    name + suffix: TrainerJob(SentenceTransformerTrainer, partial(build, data), ranks, arguments)
    for name, (data, arguments) in USES.items()
    for ranks, suffix in [(1, ""), (2, " on 2 ranks")]
}


@pytest.fixture(scope="module", params=JOBS)
def plain(request, tmp_path_factory):
    return trainers.run_plain(JOBS[request.param], tmp_path_factory)


class TestJobs(trainers.TrainerTests):
    pass
