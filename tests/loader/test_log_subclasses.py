"""`log` with DTensors and other subclasses of `Tensor`."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor, all_reduce
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.data import DataLoader

import ledger
from tests.helpers.loops import plain, refusal

LOSSES = [1.0, 2.0, 4.0, 8.0, 16.0]


def logged(path, rank=0):
    rows = ledger.open(path).metrics(rank=rank).to_pylist()
    return {row["name"]: row["value"] if row["values"] is None else row["values"] for row in rows}


def without_empty(samples):
    return [sample for sample in samples if sample is not None]


def log_a_shared_batch(rank, path, loggers):
    """Both processes have the same batch, as under tensor parallelism."""
    mesh, own = init_device_mesh("cpu", (2,)), [dist.new_group([one]) for one in range(2)][rank]
    losses = torch.tensor(LOSSES)
    sharded = distribute_tensor(losses, mesh, [Shard(0)]).requires_grad_()
    values = {
        "each": distribute_tensor(losses, mesh, [Replicate()]),
        "mean": distribute_tensor(losses.mean() * 5, mesh, [Replicate()]),
        "sharded": sharded,
        "column": distribute_tensor(losses[:, None], mesh, [Shard(1)]),
        "total": sharded.sum(),
        "gathering": sharded.redistribute(mesh, [Replicate()], async_op=True),
        "elsewhere": distribute_tensor(losses, DeviceMesh("cpu", [0]), [Shard(0)]),
    }
    with ledger.record(DataLoader(range(5), 5), path, group=own) as loader:
        for _ in loader:
            if rank in loggers:
                loader.log(**values)
        dist.barrier()


WHOLE = {"each": LOSSES, "mean": 31, "column": LOSSES, "gathering": LOSSES, "elsewhere": LOSSES}
FIRST_PARTS = {"sharded.part0": [1, 2, 4, 0, 0], "total.part0": 7}
SECOND_PARTS = {"sharded.part1": [0, 0, 0, 8, 16], "total.part1": 24}


@pytest.mark.parametrize(("loggers", "parts"), [([0], FIRST_PARTS), ([0, 1], FIRST_PARTS | SECOND_PARTS)])
def test_a_part_of_a_dtensor_has_a_name_of_its_own_and_no_other_rank_need_log(crews, run, loggers, parts):
    crews(2, log_a_shared_batch, run, loggers)
    assert logged(run) == WHOLE | parts


def log_own_batches(rank, path):
    mesh = init_device_mesh("cpu", (2,))
    with ledger.record(DataLoader([0, 1, 2, 3, None, None], 3, collate_fn=without_empty), path, shard=True) as loader:
        for batch in loader:
            own = torch.tensor(batch).float()
            total = all_reduce(own.sum(), "sum", dist.group.WORLD)
            assert isinstance(total, AsyncCollectiveTensor)
            loader.log(each=DTensor.from_local(own, mesh, [Shard(0)]), total=total)
            loader.log(mean=DTensor.from_local(own.mean(), mesh, [Partial("avg")]))
            return refusal(loader.log, odd=DTensor.from_local(own.repeat(3), mesh, [Shard(0)]))


def test_a_dtensor_over_the_batches_of_all_ranks_gives_each_its_own(crews, run):
    assert all("shape (12,)" in message for message in crews(2, log_own_batches, run))
    assert logged(run, 0) == {"each": [0, 2], "total": 6, "mean.part0": 1}
    assert logged(run, 1) == {"each": [1, 3], "total": 6, "mean.part1": 2}


class WithoutLists(torch.Tensor):
    def tolist(self):
        return "something else"


class Sealed(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        is_copy = function is torch.Tensor.copy_
        return NotImplemented if is_copy else super().__torch_function__(function, types, args, kwargs)


def test_a_subclass_is_logged_by_its_numbers(run):
    numbers = torch.tensor(LOSSES[:4])
    with ledger.record(plain(8), run) as loader:
        next(iter(loader))
        loader.log(odd=numbers.as_subclass(WithoutLists), parameter=torch.nn.Parameter(numbers))
        loader.log(wrapper=TwoTensor(numbers, numbers.clone()))
        assert "this Sealed" in refusal(loader.log, loss=numbers.as_subclass(Sealed))
    assert logged(run) == dict.fromkeys(["odd", "parameter", "wrapper"], LOSSES[:4])
