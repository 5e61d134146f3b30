"""One of two nodes that read streams together. It writes the batches that it got to `batches.json`."""

import json
import os
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import ledger
from ledger.loader.framework import Dealing, FrameworkDriver, Shard


class Count(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


def stopping(rank, path, length=6):
    """Rank 1's stream is the longer one."""
    return ledger.record(DataLoader(Count(length + 4 * rank), 2), path, uneven="stop")


def dispatched(rank, path, length=8):
    loader = ledger.record(DataLoader(Count(length), 2), path)
    dealing = Dealing(Shard(rank, dist.get_world_size()), whole_batches=True, dispatch="batches")
    try:
        FrameworkDriver(loader, "The loader").deal(dealing)
    except ledger.LedgerError:
        loader.close()
        raise
    return loader


def main():
    rank = int(os.environ["NODE"])
    # Like one of NCCL's, the job's group finds its way without leaving a hint for any other.
    os.environ["GLOO_SOCKET_IFNAME"] = "wire"
    dist.init_process_group("gloo", rank=rank, world_size=2, timeout=timedelta(seconds=120))
    del os.environ["GLOO_SOCKET_IFNAME"]
    batches = {}
    for make in stopping, dispatched:
        with make(rank, make.__name__) as loader:
            batches[make.__name__] = [batch.tolist() for batch in loader]
    Path("batches.json").write_text(json.dumps(batches))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
