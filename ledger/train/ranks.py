"""The processes of a job: their group, their devices, and what rank 0 tells the others."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ledger import LedgerError

T = TypeVar("T")


@contextmanager
def process_group() -> Iterator[torch.device]:
    """Join torchrun's job, or be a job of one. Yields this rank's device."""
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if ranks > gpus:
            raise LedgerError(
                f"This node has {ranks} ranks but {gpus} GPUs, and each rank needs its own. "
                'Launch fewer ranks, or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
            )
        # Gradients go through NCCL. Flags and objects go through gloo, so they never wait for the GPU.
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        store = dist.HashStore()  # type: ignore[attr-defined, unused-ignore]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        yield device
    finally:
        # torch 2.6 can deadlock here while gloo's thread is still letting go of the last collective.
        time.sleep(0.05)
        dist.destroy_process_group()


def from_rank_0(action: Callable[[], T]) -> T:
    """Run `action` on rank 0 alone. Every rank gets its result, or raises its `LedgerError`."""
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome = [action()]
        except LedgerError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, src=0, device=torch.device("cpu"))
    if isinstance(outcome[0], LedgerError):
        raise outcome[0]
    return cast(T, outcome[0])


def is_lost_rank(error: Exception) -> bool:
    """Whether an error comes from the connection to another rank. gloo's have no class, but name their source."""
    return isinstance(error, dist.DistNetworkError) or "gloo/transport/" in str(error)
