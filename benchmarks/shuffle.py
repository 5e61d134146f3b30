"""`ShuffleSampler`: its first batch at any size and position, and its cost an index beside grain's shuffle."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

import ledger
from benchmarks.answers import expect
from benchmarks.figures import Figure, count, duration, megabytes, times
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import alone
from benchmarks.trivial_data import BATCH_SIZE, Numbers, numbers_loader
from benchmarks.workspace import Workspace
from ledger.format.states import State
from ledger.order.permutations import Feistel
from ledger.resume import checkpoint

_FLAT, _MEMORY, _SPEEDUP = 1.5, 50e6, 15
_GRAIN_ROUNDS = 4  # as in grain's own MapDataset.shuffle


def figures(workspace: Workspace) -> Iterator[Figure]:
    sizes = workspace.sizes
    for occasion, tenths in ("start of an epoch", 0), ("resume at 90%", 9):
        contenders = {count(size): partial(_fresh, workspace, size, tenths) for size in sizes.shuffled}
        costs = {size: typical(found) for size, found in interleave(contenders, sizes.rounds).items()}
        *smaller, largest = costs
        growth = max(cost.cpu for cost in costs.values()) / costs[smaller[0]].cpu
        memory = max(cost.memory for cost in costs.values())
        yield Figure(
            f"`ShuffleSampler`, {occasion}, {largest} samples",
            f"{duration(costs[largest].cpu)}, at most {times(growth)} and {megabytes(memory)}",
            "; ".join(f"{size} samples {duration(costs[size].cpu)}" for size in smaller),
            f"≤ {times(_FLAT)}; < {megabytes(_MEMORY)}",
            growth <= _FLAT and memory < _MEMORY,
        )
    for size, found in alone(_per_index, sizes.shuffled, sizes.shuffle_draws, sizes.rounds).items():
        gain = relative(found["grain"], found["ledger"]).cpu
        ours, theirs = (duration(typical(found[name]).cpu / sizes.shuffle_draws) for name in ("ledger", "grain"))
        yield Figure(
            f"an index, {count(size)} samples",
            f"{ours}, {times(gain)} faster",
            f"grain {theirs}",
            f"≥ {times(_SPEEDUP)}",
            gain >= _SPEEDUP,
        )


def _fresh(workspace: Workspace, size: int, tenths: int) -> Cost:
    batch = size // BATCH_SIZE * tenths // 10
    state = alone(_state_before, workspace.folder(), size, batch) if batch else None
    return alone(_first_batch, workspace.folder(), size, batch, state)


def _state_before(path: Path, size: int, batch: int) -> dict[str, str]:
    """A real state, moved forward: walking to 90% of 1e10 samples would take half an hour."""
    with ledger.record(numbers_loader(size, ledger.ShuffleSampler), path) as loader:
        next(iter(loader))
        return checkpoint.encode(moved_forward(checkpoint.decode(loader.state_dict()), batch))


def moved_forward(state: State, batch: int) -> State:
    place = replace(state.place, position=batch * BATCH_SIZE, batch=batch, step=batch, serial=batch)
    return replace(state, place=place)


def _first_batch(path: Path, size: int, batch: int, state: dict[str, str] | None) -> Cost:
    def begin() -> tuple[ledger.LedgerLoader[int], list[int]]:
        loader = ledger.record(numbers_loader(size, ledger.ShuffleSampler), path)
        if state:
            loader.load_state_dict(state)
        return loader, next(iter(loader))

    cost, (loader, indices) = measure(begin)
    loader.close()
    positions = Feistel(size, 0, 0).positions_of(np.array(indices))
    expect("the positions of the first batch", positions, batch * BATCH_SIZE + np.arange(BATCH_SIZE))
    return cost


def _per_index(sizes: tuple[int, ...], draws: int, rounds: int) -> dict[int, dict[str, list[Cost]]]:
    # Imported here, so that the libraries which grain brings are in no other benchmark's baseline.
    from grain.experimental import index_shuffle

    def ours(size: int) -> list[int]:
        return list(islice(ledger.ShuffleSampler(Numbers(size), 1, 0), draws))

    def grains(size: int) -> list[int]:
        return [index_shuffle(position, size - 1, 0, _GRAIN_ROUNDS) for position in range(draws)]

    def checked(shuffle: Callable[[int], list[int]], size: int) -> Cost:
        cost, indices = measure(partial(shuffle, size))
        expect("the distinct indices in range", len({index for index in indices if 0 <= index < size}), draws)
        return cost

    return {
        size: interleave({"ledger": partial(checked, ours, size), "grain": partial(checked, grains, size)}, rounds)
        for size in sizes
    }
