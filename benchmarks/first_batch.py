"""From making a loader to its first batch, at an epoch's start and in a resume, on rank 0 of several."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import ledger
from benchmarks.answers import expect, torch_order
from benchmarks.figures import Figure, count, duration, megabytes, times
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import alone, on_ranks
from benchmarks.trivial_data import BATCH_SIZE, Numbers, numbers_loader
from benchmarks.workspace import Workspace

_PEERS = "plain", "torchdata"
_LESS_MEMORY = 8
_START, _RESUME = "start of an epoch", "resume at 90%"


class Shape(NamedTuple):
    samples: int
    world_size: int

    @property
    def resume_at(self) -> int:
        """The batch at 90% of the epoch."""
        return self.samples // self.world_size // BATCH_SIZE * 9 // 10


class Start(NamedTuple):
    cost: Cost
    batch: list[int]
    state: Any
    """After a fresh start, what resumes at 90%."""
    later: tuple[Cost, list[int]] | None = None
    """After the ledger's fresh start, the cost and the first batch of the next epoch."""


def usual(workspace: Workspace) -> Iterator[Figure]:
    return _figures(workspace, workspace.sizes.samples, workspace.sizes.rounds, {_START: 3.0, _RESUME: 3.0})


def large(workspace: Workspace) -> Iterator[Figure]:
    return _figures(workspace, 10 * workspace.sizes.samples, 1, {_START: 50.0, _RESUME: 2.5})


def _figures(workspace: Workspace, samples: int, rounds: int, speedups: dict[str, float]) -> Iterator[Figure]:
    shape, path = Shape(samples, workspace.sizes.world_size), workspace.folder()

    def recorded(state: Any) -> Start:
        nonlocal path
        path = path if state else workspace.folder()
        start = on_ranks(shape.world_size, _recorded, shape, path, state)[0]
        assert start is not None
        return start

    contenders = {
        "ledger": recorded,
        "plain": partial(alone, _plain, shape),
        "torchdata": partial(alone, _stateful, shape),
    }
    states = dict.fromkeys(contenders)
    for occasion, speedup in speedups.items():
        starts = interleave({name: partial(call, states[name]) for name, call in contenders.items()}, rounds)
        for name, found in starts.items():
            for start in found:
                expect(f"the first batch of {name}", start.batch, starts["plain"][0].batch)
        states = {name: found[-1].state for name, found in starts.items()}
        costs = {name: [start.cost for start in found] for name, found in starts.items()}
        gains = {peer: relative(costs[peer], costs["ledger"]) for peer in _PEERS}
        smaller = min(gain.memory for gain in gains.values())
        # At the start, work that goes on in the background keeps nobody waiting.
        clock, what = ("wall", "wall time") if occasion == _START else ("cpu", "time")
        faster = gains["plain"].wall if occasion == _START else min(gain.cpu for gain in gains.values())
        ours, peers = typical(costs["ledger"]), {peer: typical(costs[peer]) for peer in _PEERS}
        yield Figure(
            f"{occasion}, {count(samples)} samples: {what}",
            f"{duration(getattr(ours, clock))}, {times(faster)} faster",
            "; ".join(f"{peer} {duration(getattr(cost, clock))}" for peer, cost in peers.items()),
            f"≥ {times(speedup)}",
            faster >= speedup,
        )
        yield Figure(
            "the same: memory",
            f"{megabytes(ours.memory)}, {times(smaller)} less",
            "; ".join(f"{peer} {megabytes(cost.memory)}" for peer, cost in peers.items()),
            f"≥ {times(_LESS_MEMORY)}",
            smaller >= _LESS_MEMORY,
        )
        if occasion == _START:
            yield _next_epoch(
                shape, [start.later for start in starts["ledger"] if start.later], costs["plain"], speedup
            )


def _next_epoch(shape: Shape, found: list[tuple[Cost, list[int]]], plain: list[Cost], speedup: float) -> Figure:
    """The ledger's start-up comes once in a job. The plain loader has none, so each of its epochs starts alike."""
    wanted = torch_order(shape.samples, 1)[:: shape.world_size][:BATCH_SIZE]
    for _, batch in found:
        expect("the first batch of the next epoch", batch, wanted)
    costs = [cost for cost, _ in found]
    faster = relative(plain, costs).wall
    return Figure(
        f"start of the next epoch, {count(shape.samples)} samples: wall time",
        f"{duration(typical(costs).wall)}, {times(faster)} faster",
        f"plain {duration(typical(plain).wall)}",
        f"≥ {times(speedup)}",
        faster >= speedup,
    )


# Each of these hands its iterator out of the measured call, so that freeing the order is not timed.


def _plain(shape: Shape, skipped: int | None) -> Start:
    def begin() -> tuple[Iterator[Any], list[int]]:
        data = Numbers(shape.samples)
        # It has no state. Passing over the indices without loading them is the best that its user can do.
        rest = islice(DistributedSampler(data, shape.world_size, 0), (skipped or 0) * BATCH_SIZE, None)
        batches = iter(DataLoader(data, BATCH_SIZE, sampler=rest, collate_fn=list))
        return batches, next(batches)

    cost, (_, batch) = measure(begin)
    return Start(cost, batch, shape.resume_at)


def _stateful(shape: Shape, state: Any) -> Start:
    def begin() -> tuple[Any, Iterator[Any], list[int]]:
        loader: Any = numbers_loader(shape.samples, StatefulDistributedSampler, StatefulDataLoader, shape.world_size)
        if state:
            loader.load_state_dict(state)
        batches = iter(loader)
        return loader, batches, next(batches)

    cost, (loader, batches, batch) = measure(begin)
    if not state:
        deque(islice(batches, shape.resume_at - 1), maxlen=0)
    return Start(cost, batch, loader.state_dict())


def _recorded(shape: Shape, path: Path, state: Any) -> Start | None:
    def join() -> ledger.LedgerLoader[int]:
        loader = ledger.record(numbers_loader(shape.samples, world_size=shape.world_size, rank=dist.get_rank()), path)
        if state:
            loader.load_state_dict(state)
        return loader

    def begin() -> tuple[ledger.LedgerLoader[int], Iterator[Any], list[int]]:
        loader = join()
        batches = iter(loader)
        return loader, batches, next(batches)

    if dist.get_rank() != 0:
        with join():
            dist.barrier()
        return None

    def next_epoch() -> list[int]:
        loader.set_epoch(1)
        batch: list[int] = next(iter(loader))
        return batch

    def go_on() -> tuple[Cost, ledger.LedgerLoader[int], list[int]]:
        cost, (loader, batches, batch) = measure(begin)
        if not state:
            deque(islice(batches, shape.resume_at - 1), maxlen=0)
        return cost, loader, batch

    # An epoch's first batch comes before its table is made. So the memory is the peak up to 90% of the epoch.
    whole, (cost, loader, batch) = measure(go_on)
    with loader:
        saved = loader.state_dict()
        later = None if state else measure(next_epoch)
        dist.barrier()
    return Start(cost._replace(memory=whole.memory), batch, saved, later)
