"""The samplers of pytorch-metric-learning and mmengine."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler
from pytorch_metric_learning.samplers import MPerClassSampler
from torch.utils.data import DataLoader, TensorDataset

import ledger
from tests.ecosystem import harness
from tests.ecosystem.harness import Job
from tests.helpers.loops import refusal
from tests.helpers.ranks import run_ranks

LABELS = torch.arange(96) % 12


def dataset():
    return TensorDataset(torch.arange(96.0), LABELS)


class SeededByEpoch(MPerClassSampler):
    """Gives the same order with and without the ledger."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        np.random.seed(self.epoch)
        return super().__iter__()


def balanced(kind=MPerClassSampler):
    return DataLoader(dataset(), 8, sampler=kind(LABELS, m=4, batch_size=8, length_before_new_iter=96))


def mmengine(kind, batch_size, seed=5, **options):
    data = dataset()
    return DataLoader(data, batch_size, sampler=kind(data, seed=seed), **options)


BALANCED = Job(balanced, ranks=2, options={"shard": "batches"}, make_plain=partial(balanced, SeededByEpoch))
JOBS = {
    "m per class": BALANCED,
    # The batches are large, so that the checkpoint is past the first block of indices that the ledger reads.
    "infinite": Job(partial(mmengine, InfiniteSampler, 700, num_workers=1)),
    "infinite on 2 ranks": Job(partial(mmengine, InfiniteSampler, 700), ranks=2, options={"shard": False}),
    "default on 2 ranks": Job(partial(mmengine, DefaultSampler, 8), ranks=2, options={"shard": False}),
}


@pytest.fixture(params=JOBS)
def job(request):
    return JOBS[request.param]


class TestJobs(harness.JobTests):
    augments = False


def test_each_rank_gets_whole_classes_of_its_own(tmp_path):
    ranks = [seen for seen, _ in run_ranks(2, harness.train, BALANCED, tmp_path, 1)]
    batches = [one.indices for seen in ranks for one in seen]
    assert all(LABELS[batch].unique(return_counts=True)[1].tolist() == [4, 4] for batch in batches)
    assert len(set(map(tuple, batches))) == 2 * harness.STEPS


def test_check_finds_classes_that_are_torn_apart():
    for found in run_ranks(2, harness.findings, replace(BALANCED, options={"shard": True})):
        assert ['shard="batches"' in one for one in found] == [True]


def test_an_infinite_sampler_with_another_seed_is_refused(run):
    with ledger.record(mmengine(InfiniteSampler, 8), run) as loader:
        next(iter(loader))
        state = loader.state_dict()
        assert "keeps one running iterator" in refusal(list, loader.unrecorded())
    with ledger.record(mmengine(InfiniteSampler, 8, seed=6), run) as loader:
        assert "same seed" in refusal(loader.load_state_dict, state)
