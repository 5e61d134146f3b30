"""Resuming early and late in a stream whose own state is sound, beside torchdata."""

import copy
import gc
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import ledger
from benchmarks.answers import expect
from benchmarks.figures import Figure, count, duration, times
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import alone
from benchmarks.stream_data import Counter, from_parquet
from benchmarks.stream_loop import BATCH_SIZE, WORKERS
from benchmarks.workspace import Workspace

_MOST, _FLAT = 1.3, 1.5
_PERCENTS = 10, 90


def figures(workspace: Workspace) -> Iterator[Figure]:
    samples = workspace.sizes.stream_samples
    for what, make, length, has_target in (
        ("`datasets` over Parquet", partial(from_parquet, workspace.shards), samples, True),
        ("the worst case, a generator that only counts", partial(Counter, range(25 * samples)), 25 * samples, False),
    ):
        costs = alone(compare, workspace, make, length)
        late, early, peer = costs["ledger 90"], costs["ledger 10"], costs["torchdata 90"]
        ratio, growth = relative(late, peer).wall, relative(late, early).wall
        yield Figure(
            f"resume at 90% of {count(length)} samples: {what}",
            f"{duration(typical(late).wall)}, {times(ratio)}",
            f"torchdata {duration(typical(peer).wall)}",
            f"≤ {times(_MOST)}" if has_target else "",
            ratio <= _MOST if has_target else None,
        )
        beside = (
            f"at 10% {duration(typical(early).wall)}; torchdata {times(relative(peer, costs['torchdata 10']).wall)}"
        )
        yield Figure("the same, against a resume at 10%", times(growth), beside, f"≤ {times(_FLAT)}", growth <= _FLAT)


def compare(workspace: Workspace, make: Callable[[], Any], length: int) -> dict[str, list[Cost]]:
    def plain(data: Any, kind: type[DataLoader[Any]] = DataLoader) -> Any:
        return kind(data, BATCH_SIZE, num_workers=WORKERS)

    def train(loader: Any, batches: int) -> tuple[Any, list[str]]:
        """The state after so many batches, and the keys that come next."""
        rest = iter(loader)
        next(islice(rest, batches - 1, None))
        return copy.deepcopy(loader.state_dict()), next(rest)["__key__"]

    def resume(make_loader: Callable[[Any], Any], state: Any, due: list[str]) -> Cost:
        data, state = make(), copy.deepcopy(state)

        def begin() -> tuple[Any, Any, Any]:
            loader = make_loader(data)
            loader.load_state_dict(state)
            return loader, (batches := iter(loader)), next(batches)

        cost, (loader, _, batch) = measure(begin)
        expect("the first batch of the resume", batch["__key__"], due)
        if isinstance(loader, ledger.LedgerLoader):
            loader.close()
        return cost

    def resume_a_copy(run: Any, state: Any, due: list[str]) -> Cost:
        path = shutil.copytree(run, workspace.folder() / "run")
        return resume(lambda data: ledger.record(plain(data), path), state, due)

    contenders = {}
    for percent in _PERCENTS:
        batches, run = max(1, length * percent // 100 // BATCH_SIZE), workspace.folder()
        state, due = train(plain(make(), StatefulDataLoader), batches)
        contenders[f"torchdata {percent}"] = partial(resume, partial(plain, kind=StatefulDataLoader), state, due)
        with ledger.record(plain(make()), run) as loader:
            contenders[f"ledger {percent}"] = partial(resume_a_copy, run, train(loader, batches)[0], due)
    gc.freeze()  # as for the imports that were made before the fork
    return interleave(contenders, workspace.sizes.stream_rounds)
