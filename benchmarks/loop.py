"""The cost in a loop that does nothing but take batches of an in-memory dataset."""

import os
import struct
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from xxhash import xxh3_64_intdigest

import ledger
from benchmarks.answers import expect, indices_in, torch_order
from benchmarks.figures import TIMES, Figure, duration, times
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import alone
from benchmarks.workspace import Workspace
from ledger.randomness import generators


def usual(workspace: Workspace) -> Iterator[Figure]:
    return _figures(workspace, 256, {"off": 1.05, "batch": 1.15})


def worst_case(workspace: Workspace) -> Iterator[Figure]:
    return _figures(workspace, 32, {"off": 1.15, "batch": 1.15})


def _figures(workspace: Workspace, batch_size: int, limits: dict[str, float]) -> Iterator[Figure]:
    costs = alone(compare, workspace, batch_size)
    plain = costs["plain"]
    per_batch = typical(plain).cpu * batch_size / workspace.sizes.loop_samples
    beside = f"plain {duration(per_batch)} a batch; torchdata {times(relative(costs['torchdata'], plain).cpu)}"
    for seeding, limit in limits.items():
        ratio = relative(costs[seeding], plain).cpu
        what = f'batch {batch_size}, `seeding="{seeding}"`'
        yield Figure(what, f"{ratio:.3f}{TIMES} plain", beside, f"≤ {times(limit)}", ratio <= limit)
    floor = relative(costs["floor"], plain).cpu
    yield Figure(
        f"batch {batch_size}, the floor: only seeding, a hash and a write", f"{floor:.3f}{TIMES} plain", beside
    )


def _floor_epoch(loader: DataLoader[Any], file: Path) -> list[torch.Tensor]:
    """The ledger's own seeding, a hash and a write for each batch, with no counting, format or sealing."""
    batches, received, descriptor = iter(loader.batch_sampler or ()), [], os.open(file, os.O_WRONLY | os.O_CREAT)
    for seed, indices in enumerate(batches):
        saved = generators.save_rng()
        generators.seed_all(seed)
        batch = loader.collate_fn([loader.dataset[index] for index in indices])
        generators.restore_rng(saved)
        digest = sum(xxh3_64_intdigest(part.numpy()) for part in batch)
        os.write(descriptor, struct.pack(f"{len(indices) + 1}Q", digest % 2**64, *indices))
        received.append(batch[1])
    os.close(descriptor)
    return received


def compare(workspace: Workspace, batch_size: int) -> dict[str, list[Cost]]:
    samples = workspace.sizes.loop_samples
    data = TensorDataset(torch.randn(samples, 64), torch.arange(samples))
    order = torch_order(samples)

    def epoch(loader: DataLoader[Any]) -> list[torch.Tensor]:
        return [targets for _, targets in loader]

    def plain() -> DataLoader[Any]:
        return DataLoader(data, batch_size, sampler=DistributedSampler(data, 1, 0))

    def stateful() -> DataLoader[Any]:
        return StatefulDataLoader(data, batch_size, sampler=StatefulDistributedSampler(data, 1, 0))

    def recorded_epoch(path: Path, seeding: Literal["off", "batch"]) -> list[torch.Tensor]:
        with ledger.record(plain(), path, seeding=seeding) as loader:
            return epoch(loader)

    def peer(name: str) -> Cost:
        cost, received = measure(lambda: epoch(plain() if name == "plain" else stateful()))
        expect(f"the samples from the {name} loader", torch.cat(received), order)
        return cost

    def recorded(seeding: Literal["off", "batch"]) -> Cost:
        path = workspace.folder()
        cost, received = measure(partial(recorded_epoch, path, seeding))
        expect("the samples from the recorded loader", torch.cat(received), order)
        expect("the record", indices_in(ledger.open(path).batches()), order)
        return cost

    def floor() -> Cost:
        file = workspace.folder() / "record"
        cost, received = measure(lambda: _floor_epoch(plain(), file))
        expect("the samples at the floor", torch.cat(received), order)
        return cost

    contenders = {
        "floor": floor,
        "plain": partial(peer, "plain"),
        "off": partial(recorded, "off"),
        "torchdata": partial(peer, "torchdata"),
        "batch": partial(recorded, "batch"),
    }
    interleave(contenders, 1)  # warms up
    return interleave(contenders, workspace.sizes.loop_rounds)
