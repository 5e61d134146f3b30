"""What only a GPU can show. These skip where there is none."""

import os

import pytest
import torch
import torch.distributed as dist

import ledger
from tests.helpers.loops import Noisy, as_rows, indices, oracle, plain, recorded, take, train
from tests.helpers.ranks import run_ranks

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_batches_stay_pinned(run, workers):
    source = plain(Noisy(16), pin_memory=True, num_workers=workers)
    with ledger.record(source, run, digest=True) as loader:
        assert [batch.is_pinned() for batch in loader] == [True] * 4
        assert loader.fetch([1]).is_pinned()
    assert [batch.is_pinned() for batch in ledger.replay(source, run)] == [True] * 4


def test_log_never_waits_for_the_gpu(run):
    with ledger.record(plain(pin_memory=True), run) as loader:
        generator = torch.cuda.get_rng_state()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for batch in loader:
                values = batch.to("cuda", non_blocking=True).float()
                loader.log(each=values, total=values.sum())
                values.zero_()
                loader.state_dict()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(generator, torch.cuda.get_rng_state())
    rows = ledger.open(run).metrics().to_pylist()
    assert [row["values"] for row in rows if row["name"] == "each"] == oracle()
    assert [row["value"] for row in rows if row["name"] == "total"] == [sum(batch) for batch in oracle()]


def on_nccl(rank, init, path, world_size):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", f"file://{path}.store", rank=rank, world_size=world_size)
    before, state = train(rank, path, 5, loader={"data": Noisy()})
    dist.barrier()
    after, _ = train(rank, path, None, state, loader={"data": Noisy()})
    dist.barrier()
    assert take(ledger.replay(plain(Noisy()), path)) == before + after
    dist.destroy_process_group()
    return before + after


def test_an_nccl_job_records_resumes_and_replays(run):
    world_size = min(torch.cuda.device_count(), 2)
    for rank, batches in enumerate(run_ranks(world_size, on_nccl, run, world_size, join=False)):
        assert indices(batches) == oracle(at=(world_size, rank))
        assert recorded(run, rank) == as_rows(batches)
    assert ledger.open(run).attempts[0].processes[-1].device == f"cuda:{world_size - 1}"
