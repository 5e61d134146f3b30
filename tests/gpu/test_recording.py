"""What only a GPU can show.

That a call did not wait is shown by an event that is still pending when it returns, behind a kernel that only spins.
`torch.cuda.set_sync_debug_mode` would not do: it does not see `Event.synchronize`.
"""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import ledger
from tests.helpers.default_device import DefaultDeviceTests
from tests.helpers.loops import Noisy, as_rows, got, indices, oracle, plain, recorded, take
from tests.helpers.ranks import run_ranks
from tests.helpers.trained_loops import ahead

CYCLES_A_SECOND = 2_000_000_000
"""Roughly: GPUs run at 1 to 3 GHz."""


@pytest.fixture(autouse=True)
def _leave_the_gpu_idle():
    yield
    torch.cuda.synchronize()


def keep_busy(seconds):
    """Occupy the current stream. The event that this returns happens when the stream is free again."""
    torch.cuda._sleep(seconds * CYCLES_A_SECOND)
    free = torch.cuda.Event()
    free.record()
    return free


def log_on_gpu(loader, batch, offset=0):
    values = batch.to("cuda", non_blocking=True).float() + offset
    loader.log(each=values, total=values.sum())
    values.zero_()


def warm_up(path):
    """The first launch of a kernel loads it, which may wait for the whole GPU.

    The values differ from the tests', so that a pinned buffer that is read too early cannot hold the right ones.
    """
    with ledger.record(plain(pin_memory=True), path) as loader:
        for batch in loader:
            log_on_gpu(loader, batch, offset=1000)
    keep_busy(0).synchronize()


def logged(run, name, **filters):
    return ledger.open(run).metrics(name, **filters)["values" if name == "each" else "value"].to_pylist()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("pinned", [True, False])
def test_batches_are_pinned_as_the_users_loader_says(run, workers, pinned):
    source = plain(Noisy(16), pin_memory=pinned, num_workers=workers)
    with ledger.record(source, run, digest=True) as loader:
        assert [batch.is_pinned() for batch in loader] == [pinned] * 4
        assert loader.fetch([1]).is_pinned() == pinned
    assert [batch.is_pinned() for batch in ledger.replay(source, run)] == [pinned] * 4


def test_seeding_leaves_the_gpus_generator_alone(run):
    torch.cuda.manual_seed(5)
    expected = [torch.rand((), device="cuda").item() for _ in range(4)]
    torch.cuda.manual_seed(5)
    with ledger.record(plain(Noisy(16)), run) as loader:
        assert [torch.rand((), device="cuda").item() for _ in loader] == expected


@pytest.mark.parametrize("side_stream", [False, True])
def test_log_never_waits_for_the_gpu(run, tmp_path, side_stream):
    # On a side stream, an event on the idle default stream would let the values be read before they arrive.
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        warm_up(tmp_path / "warm")
        with ledger.record(plain(pin_memory=True), run) as loader:
            free = keep_busy(5)
            for batch in loader:
                log_on_gpu(loader, batch)
                assert not free.query(), f"the loop waited for the GPU by step {loader.current.step}"
    assert logged(run, "each") == oracle()
    assert logged(run, "total") == [sum(batch) for batch in oracle()]


def test_the_clock_follows_a_prefetcher_that_copies_to_the_gpu(run):
    model = torch.nn.Linear(4, 1).cuda()
    optimizer, scaler, fed = torch.optim.SGD(model.parameters(), 1e-6), torch.amp.GradScaler(), []
    with ledger.record(plain(Noisy()), run) as loader:
        for number, batch in enumerate(ahead(map(lambda batch: batch.float().cuda(), loader), 2)):  # noqa: C417
            with torch.autocast("cuda"):
                loss = model(batch).mean()
            scaler.scale(loss).backward()
            if number % 2:
                scaler.step(optimizer)
                scaler.update()
            fed.append((number // 2, batch[:, 0].long().tolist()))
            assert loader.current.indices == fed[-1][1]
    assert [(row[1], row[4]) for row in recorded(run)] == fed


def test_close_gives_up_on_a_busy_gpu_at_its_deadline(run, tmp_path):
    warm_up(tmp_path / "warm")
    with ledger.record(plain(pin_memory=True), run) as loader:
        batches = iter(loader)
        log_on_gpu(loader, next(batches))
        torch.cuda.synchronize()
        free = keep_busy(20)
        log_on_gpu(loader, next(batches))
        with pytest.warns(ledger.LedgerWarning, match="never arrived"):
            loader.close(timeout=2)
        assert not free.query(), "close waited for the GPU"
    assert ledger.open(run).batches()["indices"].to_pylist() == oracle()[:2]
    assert logged(run, "each") == oracle()[:1]


def launch(path, count=None, state=None):
    """Take `count` batches or the rest of the epoch, and log a sum over the ranks that the GPU works out."""
    with ledger.record(plain(Noisy()), path, seed=7) as loader:
        if state is not None:
            loader.load_state_dict(state)
        received = []
        for batch in loader:
            each = batch[:, 0].to("cuda")
            total = each.sum()
            dist.all_reduce(total)
            loader.log(each=each, total=total)
            received.append(got(loader, batch))
            if len(received) == count:
                break
        state = loader.state_dict()
    dist.barrier()
    return received, state


def on_gpus(rank, _, path, backend):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group(backend, f"file://{path}.store", timedelta(seconds=60), world_size=2, rank=rank)
    before, state = launch(path, 5)
    after, _ = launch(path, state=state)
    assert take(ledger.replay(plain(Noisy()), path)) == before + after
    dist.destroy_process_group()
    return before + after


# NCCL refuses two ranks on one GPU. gloo takes them, and their CUDA tensors too.
@pytest.mark.parametrize(
    "backend",
    ["gloo", pytest.param("nccl", marks=pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"))],
)
def test_two_ranks_record_resume_and_replay(run, backend):
    received = run_ranks(2, on_gpus, run, backend, join=False, deadline=180)
    expected = [oracle(at=(2, rank)) for rank in range(2)]
    for rank, batches in enumerate(received):
        assert indices(batches) == expected[rank]
        assert recorded(run, rank) == as_rows(batches)
        assert logged(run, "each", rank=rank) == expected[rank]
        assert logged(run, "total", rank=rank) == [sum(a + b) for a, b in zip(*expected, strict=True)]
    devices = [f"cuda:{rank % torch.cuda.device_count()}" for rank in range(2)]
    assert [[process.device for process in attempt.processes] for attempt in ledger.open(run).attempts] == [devices] * 2


def log_a_dtensor(rank, _, path):
    dist.init_process_group("nccl", f"file://{path}.store", timedelta(seconds=60), world_size=1, rank=rank)
    mesh, pending = init_device_mesh("cuda", (1,)), []
    for place, seconds in (path.with_name("warm"), 0), (path, 5):
        with ledger.record(plain(pin_memory=True), place) as loader:
            free = keep_busy(seconds)
            for batch in loader:
                loader.log(each=DTensor.from_local(batch.to("cuda", non_blocking=True).float(), mesh, [Shard(0)]))
            pending.append(not free.query())
    dist.destroy_process_group()
    return pending[-1]


def test_log_does_not_wait_for_a_dtensor(run):
    assert run_ranks(1, log_a_dtensor, run, join=False, deadline=180) == [True]
    assert logged(run, "each") == oracle()


class TestUnderTheDefaultDevice(DefaultDeviceTests):
    pass
