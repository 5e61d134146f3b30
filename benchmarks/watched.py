"""What `ledger run` adds to a job: for each batch, to a step of 20 ms, and on disk."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

import ledger
from benchmarks.answers import expect, indices_in
from benchmarks.disk import size_of
from benchmarks.figures import Figure, count, duration, times
from benchmarks.meter import interleave
from benchmarks.processes import alone
from benchmarks.workspace import Workspace
from ledger.recording.waiting import polls
from ledger.watching.process import this

STEP_SECONDS, WARM_UP = 0.02, 20


def keep_busy(matrix: torch.Tensor, seconds: float) -> float:
    """It stands for a model, which fills the caches. Returns the CPU time that it took."""
    began = time.thread_time()
    while (spent := time.thread_time() - began) < seconds:
        matrix.mv(matrix[0])
    return spent


class _Numbers(Dataset[torch.Tensor]):
    """It loads a batch at once, so that little but the ledger takes time."""

    def __init__(self, length: int, is_augmented: bool) -> None:
        self._length, self._is_augmented = length, is_augmented

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, indices: list[int]) -> torch.Tensor:
        batch = torch.tensor(indices, dtype=torch.float32)
        return batch + torch.rand(len(indices)) if self._is_augmented else batch


def figures(workspace: Workspace) -> Iterator[Figure]:
    sizes = workspace.sizes
    for what, trains, is_augmented in (
        ("a batch of 32", False, False),
        ("a batch of 32, with a backward pass and a step", True, False),
        ("the same with random augmentation", True, True),
    ):
        plain, added = _compare(
            workspace, partial(_loop, sizes.loop_samples, 32, trains, is_augmented, 0), sizes.loop_rounds
        )
        beside = f"plain {duration(plain)} a batch, so {times(1 + added / plain)}"
        yield Figure(f"added to {what}", duration(added), beside, "< 25 µs", added < 25e-6)
    loop = partial(_loop, sizes.loop_samples, 256, True, True, STEP_SECONDS)
    share = (added := _compare(workspace, loop, sizes.rounds)[1]) / STEP_SECONDS
    yield Figure(
        "added to a step of 20 ms, with the agent's work", f"{share:.2%}", duration(added), "< 1%", share < 0.01
    )
    alone(_loop, sizes.samples, 256, True, True, 0, path := workspace.folder())
    expect("the record", sorted(indices_in(ledger.open(path).batches())), range(sizes.samples))
    size = size_of(path) / sizes.samples
    yield Figure(f"size on disk, {count(sizes.samples)} samples", f"{size:.2f} bytes a sample", "", "< 6", size < 6)


def _compare(workspace: Workspace, loop: Callable[[Path | None], float], rounds: int) -> tuple[float, float]:
    """The plain job's seconds for a batch, and what is added. The hooks stay in a process, so each run has its own."""
    contenders = {"plain": lambda: alone(loop, None), "watched": lambda: alone(loop, workspace.folder())}
    costs = interleave(contenders, rounds)
    added = (ours - theirs for ours, theirs in zip(costs["watched"], costs["plain"], strict=True))
    return median(costs["plain"]), max(0.0, median(added))


def _loop(length: int, batch_size: int, trains: bool, is_augmented: bool, busy: float, path: Path | None) -> float:
    """CPU seconds for a batch, without the `busy` ones."""
    if path is not None:
        ledger.watch(path)
    order = torch.utils.data.BatchSampler(torch.randperm(length).tolist(), batch_size, drop_last=False)
    loader = DataLoader(_Numbers(length, is_augmented), batch_size=None, sampler=order)
    weight, matrix = torch.nn.Parameter(torch.ones(())), torch.randn(2048, 2048)
    optimizer, first = torch.optim.SGD([weight], 1e-15), min(WARM_UP, len(loader) - 2)
    began = in_model = 0.0
    for number, batch in enumerate(loader):
        if number == first:
            time.sleep(1)  # the agent starts
            began, in_model = _agents_time(path if busy else None) + time.process_time(), 0.0
        if busy:
            in_model += keep_busy(matrix, busy)
        if trains:
            (weight * batch).mean().backward()
            optimizer.step()
    spent = time.process_time() + _agents_time(path if busy else None) - began - in_model
    if path is not None:
        end_watching(path)
        expect("the steps in the record", [len(ledger.open(path).steps)], [len(loader)])
    return spent / (len(loader) - first)


def watch_epochs(path: Path, length: int, epochs: int) -> Path:
    """A long run with augmentation, for the queries."""
    ledger.watch(path)
    weight, data = torch.nn.Parameter(torch.ones(())), _Numbers(length, is_augmented=True)
    optimizer = torch.optim.SGD([weight], 1e-15)
    order = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(data), 256, drop_last=False)
    loader = DataLoader(data, batch_size=None, sampler=order)
    for _ in range(epochs):
        for batch in loader:
            (weight * batch).mean().backward()
            optimizer.step()
    end_watching(path)
    return path


def _agents_of(path: Path) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if any(file.path.startswith(f"{path}/loose/agent") for file in process.open_files()):
                yield process


def _agents_time(path: Path | None) -> float:
    threads = (
        file
        for agent in (_agents_of(path) if path else ())
        for file in Path(f"/proc/{agent.pid}/task").glob("*/schedstat")
    )
    return sum(int(file.read_text().split()[0]) for file in threads) / 1e9


def end_watching(path: Path) -> None:
    """As at the job's exit. It waits until the agent has finished the record."""
    this.stop()
    for _ in polls(60):
        if not (path / "loose").exists():
            return
