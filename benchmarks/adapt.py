"""Resuming at 90% of an epoch on a dataset that has grown by 1%, beside an exact resume of the same run."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from warnings import filterwarnings

import numpy as np
import torch
import torch.distributed as dist

import ledger
from benchmarks.answers import expect
from benchmarks.figures import Figure, count, duration, megabytes, times
from benchmarks.first_batch import Shape
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import alone, on_ranks
from benchmarks.trivial_data import BATCH_SIZE, numbers_loader
from benchmarks.workspace import Workspace

_MOST = 3.0
_RANKS = 2


def figures(workspace: Workspace) -> Iterator[Figure]:
    old, path = Shape(10 * workspace.sizes.samples, _RANKS), workspace.folder()
    new = old._replace(samples=old.samples * 101 // 100)
    state = on_ranks(_RANKS, _train, old, path)[0]
    shapes = {"exact": old, "adapt": new}
    contenders = {name: partial(on_ranks, _RANKS, _resume, shape, path, state) for name, shape in shapes.items()}
    costs: dict[str, list[Cost]] = {}
    for name, rounds in interleave(contenders, workspace.sizes.rounds).items():
        due = alone(_first_batch, old, shapes[name])
        for ranks in rounds:
            expect(f"the first batch of the {name} resume", ranks[0][1], due)
        costs[name] = [ranks[0][0] for ranks in rounds]
    ratio, ours, exact = relative(costs["adapt"], costs["exact"]), typical(costs["adapt"]), typical(costs["exact"])
    what, target = f"resume at 90% of {count(old.samples)} samples that grew by 1%", f"≤ {times(_MOST)}"
    for name, show, field in (
        ("CPU time", duration, "cpu"),
        ("wall time", duration, "wall"),
        ("memory", megabytes, "memory"),
    ):
        measured = f"{show(getattr(ours, field))}, {times(getattr(ratio, field))}"
        beside = f"an exact resume {show(getattr(exact, field))}"
        yield Figure(f"{what}: {name}", measured, beside, target, getattr(ratio, field) <= _MOST)
        what = "the same"


def _record(shape: Shape, path: Path) -> ledger.LedgerLoader[int]:
    return ledger.record(numbers_loader(shape.samples, world_size=_RANKS, rank=dist.get_rank()), path, resume="adapt")


def _train(shape: Shape, path: Path) -> dict[str, str]:
    with _record(shape, path) as loader:
        deque(islice(loader, shape.resume_at), maxlen=0)
        dist.barrier()
        return loader.state_dict()


def _resume(shape: Shape, path: Path, state: Any) -> tuple[Cost, list[int]]:
    def begin() -> tuple[ledger.LedgerLoader[int], Iterator[Any], list[int]]:
        loader = _record(shape, path)
        loader.load_state_dict(state)
        batches = iter(loader)
        return loader, batches, next(batches)

    filterwarnings("ignore", "The dataset had")
    cost, (loader, _, batch) = measure(begin)
    with loader:
        dist.barrier()
    return cost, batch


def _first_batch(old: Shape, new: Shape) -> list[int]:
    """Rank 0's, from torch's own shuffle."""

    def order(samples: int) -> np.ndarray:
        return torch.randperm(samples, generator=torch.Generator().manual_seed(0), dtype=torch.int32).numpy()

    had = np.zeros(new.samples, bool)
    had[order(old.samples)[: old.resume_at * BATCH_SIZE * _RANKS]] = True
    rest = order(new.samples)
    return list(rest[~had[rest]][: BATCH_SIZE * _RANKS : _RANKS].tolist())
