"""The cost of recording windows of tokens: in loops without a DataLoader, and with the documents as their keys."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import ledger
from benchmarks.answers import expect
from benchmarks.figures import Figure, count, duration, times
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import alone
from benchmarks.workspace import Workspace

_BATCH_SIZE, _WINDOW, _DOCUMENT = 32, 1024, 3000
_TOKENS, _WINDOWS = 2**22, 9 * 10**9


class _Windows(Dataset[torch.Tensor]):
    """A window begins at each token. The tokens count up, and come round so that they fit in memory."""

    def __init__(self) -> None:
        self._tokens = np.arange(_TOKENS + _WINDOW, dtype=np.uint32)

    def __len__(self) -> int:
        return _WINDOWS

    def __getitem__(self, index: int) -> torch.Tensor:
        start = index % _TOKENS
        return torch.from_numpy(self._tokens[start : start + _WINDOW].astype(np.int64))


def _documents(index: int) -> list[str]:
    return [f"doc-{number}" for number in range(index // _DOCUMENT, (index + _WINDOW - 1) // _DOCUMENT + 1)]


def _function(windows: _Windows) -> Callable[[], torch.Tensor]:
    def get_batch() -> torch.Tensor:
        starts = torch.randint(_TOKENS, (_BATCH_SIZE,))
        ledger.note(starts)
        return torch.stack([windows[start] for start in starts.tolist()])

    torch.manual_seed(0)
    return get_batch


def _generator(windows: _Windows) -> Iterator[torch.Tensor]:
    rng = np.random.default_rng(0)
    while True:
        yield torch.stack([windows[start] for start in rng.integers(_TOKENS, size=_BATCH_SIZE).tolist()])


def _grains(windows: _Windows) -> Iterator[Any]:
    # Imported here, so that the libraries which grain brings are in no other benchmark's baseline.
    import grain

    rows = grain.MapDataset.range(_TOKENS).shuffle(seed=0).map(lambda start: windows[start].numpy())
    return iter(rows.to_iter_dataset(grain.ReadOptions(0, 0)).batch(_BATCH_SIZE))


def _loader(windows: _Windows) -> DataLoader[torch.Tensor]:
    return DataLoader(windows, _BATCH_SIZE, sampler=ledger.ShuffleSampler(windows, 1, 0))


def iterables(workspace: Workspace) -> Iterator[Figure]:
    for what, make in (
        ("`get_batch` with `ledger.note`", _function),
        ("a generator", _generator),
        ("grain's iterator", _grains),
    ):
        costs = alone(_compare_iterable, workspace, make)
        yield _added(what, costs["ledger"], costs["plain"])


def documents(workspace: Workspace) -> Iterator[Figure]:
    costs = alone(_compare_keys, workspace)
    plain = costs.pop("plain")
    for what, found in costs.items():
        yield _added(f"{count(_WINDOWS)} windows, {what}", found, plain)


def _added(what: str, costs: list[Cost], plain: list[Cost]) -> Figure:
    ratio, each = relative(costs, plain).cpu, typical(plain).cpu
    return Figure(
        f"added to a batch: {what}", duration((ratio - 1) * each), f"plain {duration(each)}, so {times(ratio)}"
    )


def _loop(workspace: Workspace, make: Callable[[], Any], path: Path | None, **options: Any) -> tuple[Cost, list[int]]:
    """The cost of a batch, and each window's first token. It records into `path`, if there is one."""
    batches = workspace.sizes.loop_samples // _BATCH_SIZE

    def firsts(source: Any) -> list[int]:
        return [token for batch in islice(source, batches) for token in batch[:, 0].tolist()]

    def run() -> list[int]:
        source = make()
        if path is None:
            return firsts(iter(source, None) if callable(source) else source)
        with ledger.record(source, path, **options) as loader:
            return firsts(loader)

    cost, received = measure(run)
    return cost._replace(cpu=cost.cpu / batches, wall=cost.wall / batches), received


def _compare_iterable(workspace: Workspace, source: Callable[[_Windows], Any]) -> dict[str, list[Cost]]:
    loop = partial(_loop, workspace, partial(source, _Windows()))
    _, order = loop(None)  # warms up, too

    def recorded() -> Cost:
        cost, received = loop(path := workspace.folder())
        expect("the windows from the recorded loop", received, order)
        samples = ledger.open(path).samples()
        expect("the number of samples in the record", len(samples), len(order))
        if source is _function:
            expect("the noted keys", samples["key"].to_pylist(), list(map(str, order)))
        return cost

    recorded()  # warms up
    return interleave({"plain": lambda: loop(None)[0], "ledger": recorded}, workspace.sizes.stream_rounds)


def _compare_keys(workspace: Workspace) -> dict[str, list[Cost]]:
    windows = _Windows()
    loop = partial(_loop, workspace, partial(_loader, windows))
    _, order = loop(None)  # warms up, too
    indices = list(islice(ledger.ShuffleSampler(windows, 1, 0), len(order)))
    document = _documents(indices[len(indices) // 2])[0]
    holding = [index for index in indices if document in _documents(index)]

    def recorded(**options: Any) -> Cost:
        cost, received = loop(path := workspace.folder(), **options)
        left_out = holding if "exclude" in options else []
        kept = {index % _TOKENS for index in indices if index not in left_out}
        expect("the windows from the recorded loader", sorted(set(received)), sorted(kept))
        if "keys" in options:
            found = ledger.open(path).find(document)["index"].to_pylist()
            expect("the windows that hold the document", found, [] if left_out else holding)
        return cost

    contenders = {
        "plain": lambda: loop(None)[0],
        "without keys": recorded,
        "`keys=` gives their documents": partial(recorded, keys=_documents),
        "the same, and one is excluded": partial(recorded, keys=_documents, exclude=[document]),
    }
    recorded()  # warms up
    return interleave(contenders, workspace.sizes.stream_rounds)
