"""The cost of recording a stream with its keys, in a loop that does nothing but take batches."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import ledger
from benchmarks.answers import expect
from benchmarks.figures import TIMES, Figure, duration, times
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import alone
from benchmarks.stream_data import Counter, from_parquet, from_tar
from benchmarks.workspace import Workspace

BATCH_SIZE, WORKERS = 32, 2
_MOST = 1.05


def figures(workspace: Workspace) -> Iterator[Figure]:
    samples, shards = workspace.sizes.stream_samples, workspace.shards
    for what, make, length, most in (
        ("webdataset over tar shards", partial(from_tar, shards), samples, _MOST),
        ("`datasets` over Parquet", partial(from_parquet, shards), samples, _MOST),
        ("the worst case, a generator that only counts", partial(Counter, range(5 * samples)), 5 * samples, None),
    ):
        costs = alone(compare, workspace, make, length)
        plain = costs["plain"]
        ratio, peer = relative(costs["ledger"], plain), relative(costs["torchdata"], plain)
        yield Figure(
            f"recording with keys, {WORKERS} workers: {what}",
            f"{ratio.cpu:.3f}{TIMES} plain; wall time {ratio.wall:.3f}{TIMES}",
            f"plain {duration(typical(plain).cpu * BATCH_SIZE / length)} a batch; torchdata {times(peer.cpu)}",
            f"≤ {times(most)}" if most else "",
            ratio.cpu <= most if most else None,
        )


def compare(workspace: Workspace, make: Callable[[], Any], length: int) -> dict[str, list[Cost]]:
    data = make()
    gc.freeze()  # as for the imports that were made before the fork

    def plain(kind: type[DataLoader[Any]] = DataLoader) -> DataLoader[Any]:
        return kind(data, BATCH_SIZE, num_workers=WORKERS)

    def epoch(loader: DataLoader[Any]) -> list[int]:
        return [number for batch in loader for number in torch.as_tensor(batch["cls"]).tolist()]

    order = epoch(plain())  # warms up, too
    expect("the samples of the stream", np.sort(order), np.arange(length))

    def peer(kind: type[DataLoader[Any]]) -> Cost:
        cost, received = measure(lambda: epoch(plain(kind)))
        expect(f"the samples from the {kind.__name__}", received, order)
        return cost

    def recorded() -> Cost:
        path = workspace.folder()

        def record() -> list[int]:
            with ledger.record(plain(), path) as loader:
                return epoch(loader)

        cost, received = measure(record)
        expect("the samples from the recorded loader", received, order)
        expect("the recorded keys", ledger.open(path).samples()["key"].to_pylist(), list(map(str, order)))
        return cost

    recorded()  # warms up
    contenders = {
        "plain": partial(peer, DataLoader),
        "ledger": recorded,
        "torchdata": partial(peer, StatefulDataLoader),
    }
    return interleave(contenders, workspace.sizes.stream_rounds)
