"""A training step through each interface, beside the same job without the ledger."""

import contextlib
import importlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ledger
from benchmarks import interface_jobs as jobs
from benchmarks.answers import expect
from benchmarks.figures import TIMES, Figure, duration
from benchmarks.meter import interleave
from benchmarks.processes import alone, forked
from benchmarks.watched import STEP_SECONDS, WARM_UP, keep_busy
from benchmarks.workspace import Workspace
from tests.helpers.stores import Server

_LIMIT = 1.01
_FEATURES, _CLASSES = 16, 10


class Interface(NamedTuple):
    job: jobs.Job
    module: str
    """It is imported once for all rounds."""


INTERFACES = {
    "`record` and `log`": Interface(jobs.own_loop, "ledger.loader.api"),
    "a stream": Interface(jobs.stream, "ledger.loader.api"),
    "`ledger run`": Interface(jobs.watched, "ledger.watching.watcher"),
    "Lightning": Interface(jobs.lightning, "ledger.integrations.lightning"),
    "Accelerate": Interface(jobs.accelerate, "ledger.integrations.accelerate"),
    "Transformers": Interface(jobs.transformers, "ledger.integrations.transformers"),
    "Keras": Interface(jobs.keras, "ledger.integrations.keras"),
}


class Net(nn.Sequential):
    """It reads the clock at each step."""

    def __init__(self, width: int, depth: int, length: int, clock: Callable[[], Any]) -> None:
        hidden = (layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU()))
        super().__init__(nn.Linear(_FEATURES, width), *hidden, nn.Linear(width, _CLASSES))
        self._length, self._clock = length, clock
        self.times: list[Any] = []

    def forward(self, inputs: Tensor) -> Tensor:
        self.times.append(self._clock())
        return super().forward(inputs[:, None].expand(-1, self._length, -1)).mean(1)


class _BusyClock:
    """The CPU time of all threads. Each reading stands for a model of exactly 20 ms that fills the caches."""

    def __init__(self) -> None:
        self._matrix, self._surplus = torch.randn(2048, 2048), 0.0

    def __call__(self) -> float:
        self._surplus += keep_busy(self._matrix, STEP_SECONDS) - STEP_SECONDS
        return time.process_time() - self._surplus


def busy_net() -> Net:
    return Net(16, 0, 1, _BusyClock())


def figures(workspace: Workspace) -> Iterator[Figure]:
    sizes = workspace.sizes
    for name, interface in INTERFACES.items():
        yield figure(
            name, *alone(compare, interface, busy_net, "cpu", sizes.interface_steps, sizes.rounds, workspace.folder)
        )
    yield figure("a bucket", *alone(_in_bucket, workspace))


def _in_bucket(workspace: Workspace) -> tuple[float, float]:
    with contextlib.closing(Server()) as server:
        os.environ |= server.environment | {"LEDGER_SPOOL": str(workspace.folder())}
        sizes, interface = workspace.sizes, next(iter(INTERFACES.values()))
        return compare(
            interface, busy_net, "cpu", sizes.interface_steps, sizes.rounds, server.new_bucket, workspace.folder
        )


def figure(what: str, plain: float, added: float, has_target: bool = True) -> Figure:
    ratio, beside = 1 + added / plain, f"{added * 1e6:+.0f} µs on {duration(plain)}"
    target = (f"≤ {_LIMIT}{TIMES}", ratio <= _LIMIT) if has_target else ()
    return Figure(what, f"{ratio:.3f}{TIMES} plain", beside, *target)


def compare(
    interface: Interface,
    make_net: Callable[[], Net],
    device: str,
    steps: int,
    rounds: int,
    new_run: Callable[[], jobs.Place],
    new_folder: Callable[[], jobs.Place] | None = None,
) -> tuple[float, float]:
    """The plain job's seconds for a step, and what is added. The hooks stay in a process, so each job has its own."""
    os.chdir(str((new_folder or new_run)()))
    os.environ |= {"KERAS_BACKEND": "torch", "KERAS_TORCH_DEVICE": device}
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # a fork cannot use a GPU that has been started
    importlib.import_module(interface.module)
    logging.disable(logging.WARNING)
    train = partial(forked, _train, interface.job, make_net, device, steps)
    results = interleave({"plain": lambda: train(None), "ledger": lambda: train(new_run())}, rounds)
    (plain, weights), (ours, our_weights) = (zip(*results[name], strict=True) for name in ("plain", "ledger"))
    expect("the weights", our_weights, weights)
    return median(plain), median(one - other for one, other in zip(ours, plain, strict=True))


def _train(
    job: jobs.Job, make_net: Callable[[], Net], device: str, steps: int, path: jobs.Place
) -> tuple[float, list[float]]:
    """A step's mean time after the first ones, and the last layer's weights."""
    torch.manual_seed(0)
    net, batches = make_net(), WARM_UP + steps + 1
    inputs, labels = torch.randn(count := batches * jobs.BATCH_SIZE, _FEATURES), torch.randint(_CLASSES, (count,))
    job(net, [{"inputs": one, "labels": label} for one, label in zip(inputs, labels, strict=True)], device, path)
    if path is not None:
        expect("the losses in the record", len(ledger.open(path).metrics("loss")), batches)
    return (net.times[-1] - net.times[-1 - steps]) / steps, net[-1].weight.flatten().tolist()
