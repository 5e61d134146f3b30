"""MONAI's loaders, with random dictionary transforms."""

from functools import partial

import numpy as np
import pytest
from monai import transforms as T
from monai.data import CacheDataset, DataLoader, Dataset, DistributedSampler, ThreadDataLoader

import ledger
from tests.ecosystem import harness
from tests.ecosystem.harness import Job

BOTH = ["image", "label"]


def volumes(cached=False, seed=None):
    images = np.random.default_rng(0).random((24, 1, 8, 8, 8), dtype=np.float32)
    items = [{"image": image, "label": (image > 0.5).astype(np.float32)} for image in images]
    transform = T.Compose(
        [
            T.EnsureTyped(BOTH),
            T.RandCropByPosNegLabeld(BOTH, "label", spatial_size=(4, 4, 4), num_samples=2),
            T.RandFlipd(BOTH, prob=0.5),
            T.OneOf([T.RandGaussianNoised("image", prob=1), T.RandAffined(BOTH, prob=1, rotate_range=0.5)]),
            T.RandShiftIntensityd("image", 0.1, prob=1),
        ]
    )
    if seed is not None:
        transform.set_random_state(seed)
    return CacheDataset(items, transform, progress=False) if cached else Dataset(items, transform)


def loader(kind, batch_size=4, cached=False, seed=None, **options):
    data = volumes(cached, seed)
    return kind(data, batch_size=batch_size, sampler=DistributedSampler(data), **options)


def tensors(batch):
    return [batch["image"].as_tensor(), batch["label"].as_tensor(), batch["image"].affine]


def job_of(*args, ranks=1, warning=None, **settings):
    make = partial(loader, *args, **settings)
    return Job(make, tensors, ranks, {"digest": True}, partial(make, seed=3), warning)


JOBS = {
    "no workers": job_of(DataLoader),
    "cached, in workers": job_of(DataLoader, 2, cached=True, num_workers=1, ranks=2),
    "thread": job_of(ThreadDataLoader, cached=True, buffer_size=3, warning="loads on a thread"),
    "thread and workers": job_of(ThreadDataLoader, num_workers=2),
    "thread as worker": job_of(ThreadDataLoader, num_workers=1, use_thread_workers=True, warning="loads on a thread"),
}


@pytest.fixture(params=JOBS)
def job(request):
    return JOBS[request.param]


class TestJobs(harness.JobTests):
    pass


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"repeats": 2, "num_workers": 1}, "more batches"), ({"use_thread_workers": True, "num_workers": 2}, "threads")],
)
def test_what_cannot_be_followed_is_refused(run, settings, cause):
    source = ThreadDataLoader(volumes(), batch_size=4, **settings)
    with pytest.raises(ledger.LedgerError, match=cause), ledger.record(source, run) as recorded:
        list(recorded)
