"""timm's `create_loader`, on a folder of images."""

from functools import partial

import pytest
import torch
from timm.data import FastCollateMixup, ImageDataset, create_loader

import ledger
from tests.ecosystem import harness
from tests.ecosystem.harness import Job
from tests.helpers.ranks import run_ranks


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the ranks start here too
    harness.write_pictures(tmp_path / "images")


def loader(batch_size=8, mixup=False, **options):
    usual = {"re_prob": 0.9, "re_mode": "pixel", "auto_augment": "rand-m9-n2", "num_workers": 0, "distributed": True}
    if mixup:
        usual["collate_fn"] = FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=4)
    data = ImageDataset("images")
    return create_loader(data, 16, batch_size, is_training=True, device=torch.device("cpu"), **usual | options)


def first(item):
    return item[0]


SIZES = {"input_size_choices": [8, 16], "batch_size_choices": [5, 3]}
JOBS = {
    "prefetcher": Job(loader, options={"digest": True}),
    "mixup in workers": Job(partial(loader, 4, mixup=True, num_workers=2), ranks=2),
    "repeated augmentation": Job(partial(loader, 3, num_aug_repeats=3), ranks=3),
    "multi-epochs": Job(partial(loader, use_multi_epochs_loader=True, use_prefetcher=False, num_workers=1)),
    "multi-epochs in the prefetcher": Job(partial(loader, mixup=True, use_multi_epochs_loader=True, num_workers=1)),
    "scheduled sizes": Job(partial(loader, **SIZES), ranks=2, options={"index_of": first}),
}


@pytest.fixture(params=JOBS)
def job(request):
    return JOBS[request.param]


class TestJobs(harness.JobTests):
    pass


def test_the_repeats_of_a_sample_are_augmented_apart(tmp_path):
    job = JOBS["repeated augmentation"]
    ranks = [seen for seen, _ in run_ranks(job.ranks, harness.train, job, tmp_path, 1)]
    for one, two, three in zip(*ranks, strict=True):
        assert one.indices == two.indices == three.indices
        assert len({one.content, two.content, three.content}) == 3


def test_mixup_is_switched_off_through_the_recorded_loader(run):
    def is_mixed(batches):
        return any(bool((targets.amax(1) < 0.92).any()) for _, targets in batches)  # smoothing leaves 0.925

    with ledger.record(loader(mixup=True, distributed=False), run, seed=1, digest=True) as recorded:
        assert is_mixed(list(recorded))
        recorded.mixup_enabled = False
        assert not is_mixed(list(recorded))
    again = ledger.replay(loader(mixup=True, distributed=False), run, start=6)
    again.mixup_enabled = False
    assert not is_mixed(list(again))
    with pytest.raises(ledger.LedgerError, match="digest"):
        list(ledger.replay(loader(mixup=True, distributed=False), run, start=6))
