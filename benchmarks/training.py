"""The digits trainer's step on two ranks, with and without the ledger."""

from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import active_children
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from hydra import compose, initialize_config_dir
from torch.utils.data import DataLoader, DistributedSampler

import ledger
from benchmarks.answers import expect, indices_in
from benchmarks.figures import TIMES, Figure, duration, times
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import on_ranks
from benchmarks.workspace import Workspace
from ledger.train.__main__ import CONF
from ledger.train.config import build, resolve
from ledger.train.hydra_versions import VERSION_BASE
from ledger.train.learner import Learner
from ledger.train.ranks import from_rank_0

_RANKS, _WORKERS, _LIMIT = 2, 2, 1.05


def figures(workspace: Workspace) -> Iterator[Figure]:
    by_rank = on_ranks(_RANKS, _compare, workspace)
    plain, recorded = (
        [_of_job(*costs) for costs in zip(*(rank[name] for rank in by_rank), strict=True)]
        for name in ("plain", "ledger")
    )
    ratio = relative(recorded, plain)
    for clock, name in ("cpu", "CPU time"), ("wall", "wall time"):
        rounds = [getattr(cost, clock) for cost in plain]
        scatter = (max(rounds) - min(rounds)) / 2 / median(rounds)
        yield Figure(
            f"digits, {_RANKS} ranks of {_WORKERS} workers, with `log`: {name}",
            f"{getattr(ratio, clock):.3f}{TIMES} plain",
            f"plain {duration(getattr(typical(plain), clock))} ± {scatter:.0%}",
            f"≤ {times(_LIMIT)}",
            getattr(ratio, clock) <= _LIMIT,
        )


def _of_job(*ranks: Cost) -> Cost:
    cpu, wall, memory = zip(*ranks, strict=True)
    return Cost(sum(cpu), max(wall), sum(memory))


def _with_workers(train: Callable[[], list[torch.Tensor]]) -> tuple[Cost, list[torch.Tensor]]:
    result = measure(train)
    expect("the workers still running, whose time would not be counted", active_children(), [])
    return result


class _Job:
    """One rank's loop, which each round runs afresh on the plain loader and on the recorded one."""

    def __init__(self, workspace: Workspace) -> None:
        with initialize_config_dir(str(CONF), **VERSION_BASE):
            config = resolve(compose("config", ["data=digits", "run_dir=unused"]), [])
        self._workspace, self._batch_size = workspace, config.batch_size
        self._data = build("data", config.data)
        self._learner = Learner(config, torch.device("cpu"))

    def plain(self, epochs: int) -> Cost:
        dist.barrier()
        cost, labels = _with_workers(partial(self._train_plain, epochs))
        expect("the labels from the plain loader", torch.cat(labels), self._data.targets[self._order(epochs)])
        return cost

    def recorded(self, epochs: int) -> Cost:
        path = from_rank_0(self._workspace.folder)
        cost, labels = _with_workers(partial(self._train_recorded, epochs, path))
        dist.barrier()
        run, order = ledger.open(path), self._order(epochs)
        expect("the labels from the recorded loader", torch.cat(labels), self._data.targets[order])
        expect("the record", indices_in(run.batches(rank=dist.get_rank())), order)
        expect("the losses logged", len(run.metrics("loss", rank=dist.get_rank())), len(labels))
        return cost

    def _loader(self, sampler: DistributedSampler[int]) -> DataLoader[Any]:
        return DataLoader(self._data, self._batch_size, sampler=sampler, num_workers=_WORKERS, persistent_workers=True)

    def _train_plain(self, epochs: int) -> list[torch.Tensor]:
        labels: list[torch.Tensor] = []
        sampler: DistributedSampler[int] = DistributedSampler(self._data)
        loader = self._loader(sampler)
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            for batch in loader:
                self._learner.learn(batch, len(labels), True)
                labels.append(batch[1].clone())  # a worker's own tensor holds a file open
        return labels

    def _train_recorded(self, epochs: int, path: Path) -> list[torch.Tensor]:
        labels = []
        with ledger.record(self._loader(DistributedSampler(self._data)), path) as loader:
            for _ in range(epochs):
                for batch in loader:
                    current = loader.current
                    assert current is not None
                    loader.log(loss=self._learner.learn(batch, current.seed, current.ends_step))
                    labels.append(batch[1].clone())
        return labels

    def _order(self, epochs: int) -> list[int]:
        sampler: DistributedSampler[int] = DistributedSampler(self._data)
        order: list[int] = []
        for epoch in range(epochs):
            sampler.set_epoch(epoch)
            order += sampler
        return order


def _compare(workspace: Workspace) -> dict[str, list[Cost]]:
    job, sizes = _Job(workspace), workspace.sizes
    job.plain(1)  # these two warm up
    job.recorded(1)
    epochs = sizes.training_epochs
    return interleave(
        {"plain": partial(job.plain, epochs), "ledger": partial(job.recorded, epochs)}, sizes.training_rounds
    )
