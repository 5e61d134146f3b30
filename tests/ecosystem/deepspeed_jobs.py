"""What the tests of DeepSpeed under other frameworks share."""

import torch
from accelerate import DistributedType, PartialState
from torch.utils.data import Sampler

from tests.ecosystem.cpu_deepspeed import deepspeed
from tests.helpers.framework_oracle import as_launched

ZERO = {"zero_optimization": {"stage": 1}, "zero_allow_untested_optimizer": True}


def start_on_cpu(rank, world_size):
    """For a rank's own process, which it changes for good."""
    as_launched(rank, world_size)
    deepspeed.init_distributed("gloo")
    # Accelerate leaves DeepSpeed out with cpu=True. Without it, and without a GPU, it takes each rank for the only one.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)


class ByEpoch(Sampler):
    """A shuffle that is the same with and without the ledger."""

    def __init__(self, size):
        self.size, self.epoch = size, 0

    def __len__(self):
        return self.size

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(self.size, generator=torch.Generator().manual_seed(self.epoch)).tolist())
