"""Ray Train's own functions, on ranks that the tests start.

No test starts a Ray cluster, since that probes the metadata addresses of clouds. Import `ray` from here.
"""

import os
import shutil
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

# Without this, Ray starts a cluster by itself for any call that needs one.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

import ray.train.torch


@contextmanager
def as_ray_worker(rank, world_size, storage):
    """Stands in for the four calls that need a cluster. The last reported checkpoint is kept in `storage`."""
    context = SimpleNamespace(
        get_world_size=lambda: world_size, get_world_rank=lambda: rank, get_local_rank=lambda: rank
    )

    def report(metrics, checkpoint=None):
        if checkpoint is not None:
            shutil.copytree(checkpoint.path, storage, dirs_exist_ok=True)

    def get_checkpoint():
        return ray.train.Checkpoint.from_directory(storage) if storage.exists() else None

    with (
        mock.patch.object(ray, "init", side_effect=AssertionError("no test starts a Ray cluster")),
        mock.patch.multiple(ray.train, get_context=lambda: context, report=report, get_checkpoint=get_checkpoint),
        mock.patch.object(ray.train.torch, "get_device", return_value=torch.device("cpu")),
    ):
        yield
