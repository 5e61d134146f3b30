"""albumentations, whose pipelines hold generators of their own."""

from functools import partial

import albumentations as A
import pytest
from albumentations.pytorch import ToTensorV2
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from tests.ecosystem import harness
from tests.ecosystem.harness import Job


class Segmented(Dataset):
    def __init__(self, seed):
        colour = [A.GaussNoise(), A.ColorJitter(), A.ISONoise(), A.MultiplicativeNoise(elementwise=True)]
        shape = [A.Affine(rotate=(-30, 30)), A.ElasticTransform(), A.GridDistortion(), A.CoarseDropout()]
        steps = [A.RandomCrop(16, 16), A.HorizontalFlip(), A.OneOf(colour, p=1), A.SomeOf(shape, 2), ToTensorV2()]
        self.transform = A.Compose(steps, seed=seed)

    def __len__(self):
        return 46

    def __getitem__(self, index):
        image = harness.picture(index)
        augmented = self.transform(image=image, mask=image[..., 0] // 64)
        return augmented["image"], augmented["mask"]


def loader(batch_size, seed=None, **options):
    data = Segmented(seed)
    return DataLoader(data, batch_size, sampler=DistributedSampler(data), **options)


def job_of(*args, ranks=1, options=None, **settings):
    make = partial(loader, *args, **settings)
    return Job(make, ranks=ranks, options=options or {}, make_plain=partial(make, seed=3))


JOBS = {
    "no workers": job_of(8, options={"digest": True}),
    "workers and a seed": job_of(4, seed=3, num_workers=2, ranks=2),
    "seeded by sample": job_of(8, num_workers=1, persistent_workers=True, options={"seeding": "sample"}),
}


@pytest.fixture(params=JOBS)
def job(request):
    return JOBS[request.param]


class TestJobs(harness.JobTests):
    pass
