"""A whole replay beside the plain loader, and `show`, `report` and `audit` on a small run and on a larger one."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import ledger
from benchmarks.answers import expect
from benchmarks.figures import Figure, count, duration, times
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import alone
from benchmarks.workspace import Workspace
from ledger.reading.report import write_report
from ledger.reading.scan.history import open_history
from ledger.showing.api import brief_filler

_BATCH_SIZE, _GROWTH = 64, 100


class _Images(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.rand(3, 16, 16), index


def _plain(length: int) -> DataLoader[Any]:
    return DataLoader(data := _Images(length), _BATCH_SIZE, sampler=DistributedSampler(data, 1, 0))


def figures(workspace: Workspace) -> Iterator[Figure]:
    lengths = [max(4 * _BATCH_SIZE, workspace.sizes.samples // 10 // share) for share in (_GROWTH, 1)]
    small, large = (alone(_compare, workspace, length) for length in lengths)
    ratios = (times(relative(costs["replay"], costs["plain"]).cpu) for costs in (large, small))
    what = f"{count(lengths[1])} samples"
    yield Figure(f"a whole replay, {what}", f"{next(ratios)} plain", f"{count(lengths[0])} samples: {next(ratios)}")
    for name in "show", "report", "audit":
        beside = f"{count(lengths[0])} samples: {duration(typical(small[name]).cpu)}"
        yield Figure(f"`{name}`, {what}", duration(typical(large[name]).cpu), beside)


def _compare(workspace: Workspace, length: int) -> dict[str, list[Cost]]:
    path, page = workspace.folder(), workspace.folder() / "report.html"
    with ledger.record(_plain(length), path) as loader:
        corners = [(loader.log(loss=images[:, 0, 0, 0]), images[0, 0, 0, 0].item())[1] for images, _ in loader]

    def replay() -> None:
        with ledger.replay(_plain(length), path) as batches:
            expect("the replay", [images[0, 0, 0, 0].item() for images, _ in batches], corners)

    actions: dict[str, Callable[[], object]] = {
        "plain": lambda: [images[0, 0, 0, 0].item() for images, _ in _plain(length)],
        "replay": replay,
        "show": partial(_show, path, length, len(corners) // 2),
        "report": partial(_report, path, length, page),
        "audit": partial(_audit, path),
    }
    _report(path, length, page)  # which makes its imports
    return interleave({name: lambda act=act: measure(act)[0] for name, act in actions.items()}, workspace.sizes.rounds)


def _audit(path: Path) -> None:
    kinds = set(ledger.open(path).audit()["kind"].to_pylist())
    expect("the findings but for stalls, which a loop without a model has", len(kinds - {"stalls"}), 0)


def _show(path: Path, length: int, step: int) -> None:
    expect("the pictures", ledger.show(_plain(length), path, step)._repr_html_().count("<img"), _BATCH_SIZE)


def _report(path: Path, length: int, page: Path) -> None:
    history = open_history(path)
    write_report(history, page, fill=brief_filler(history, _plain(length), None, None, with_pictures=True))
    expect("whether the report has pictures", "<img" in page.read_text(), True)
