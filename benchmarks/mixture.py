"""`MixtureSampler` over many sources: its first batch early and late, its state, and an index beside grain's `mix`."""

import itertools
import json
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader

import ledger
from benchmarks.answers import expect
from benchmarks.figures import Figure, count, duration, megabytes, times
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import alone
from benchmarks.shuffle import moved_forward
from benchmarks.trivial_data import BATCH_SIZE
from benchmarks.workspace import Workspace
from ledger.resume import checkpoint

_SAMPLES, _LATE, _SOURCES, _RANKS = 10**10, 9 * 10**9, 1000, 1024
_SECONDS, _MEMORY, _SPEEDUP = 0.5, 50e6, 50
_CHECKED, _LEEWAY, _STATES = 16, 3, 20
_FEWER = 10
"""Where an index takes microseconds, so many times fewer are drawn."""


class _Sources:
    """Parts of random lengths, in which a sample is its own index, and two sets of random weights for them."""

    def __init__(self, number: int) -> None:
        rng = np.random.default_rng(0)
        lengths = rng.lognormal(size=number)
        self.edges = [0, *(np.cumsum(lengths[:-1]) / lengths.sum() * _SAMPLES).astype(int).tolist(), _SAMPLES]
        self.parts: list[Any] = list(itertools.starmap(range, itertools.pairwise(self.edges)))
        self.names = [f"source-{place}" for place in range(number)]
        self.weights, self.other_weights = (
            dict(zip(self.names, rng.lognormal(size=number).tolist(), strict=True)) for _ in range(2)
        )
        self.shares = np.array(list(self.weights.values())) / sum(self.weights.values())

    def sampler(self, weights: Any, num_samples: int | None = None, ranks: int = 1) -> ledger.MixtureSampler:
        return ledger.MixtureSampler(ConcatDataset(self.parts), weights, num_samples, ranks, 0)

    def loader(self, weights: Any, num_samples: int | None = None) -> DataLoader[int]:
        sampler = self.sampler(weights, num_samples)
        return DataLoader(sampler.dataset, BATCH_SIZE, sampler=sampler, collate_fn=list)

    def places_of(self, indices: Any) -> Any:
        return np.searchsorted(self.edges, indices, "right") - 1

    def is_due(self, index: int, position: int) -> bool:
        """Whether its source, when alone, gives the sample about as far in as the source's share of that position."""
        place = self.places_of(index)
        single = ledger.MixtureSampler(ConcatDataset([self.parts[place]]), {self.names[place]: 1}, 1, 1, 0)
        given = round(self.shares[place] * position)
        for turn in range(max(0, given - _LEEWAY), given + _LEEWAY + 1):
            single.set_epoch(turn)
            if self.parts[place][next(iter(single))] == index:
                return True
        return False


class _Occasion(NamedTuple):
    what: str
    position: int
    changes_weights: bool = False


def figures(workspace: Workspace) -> Iterator[Figure]:
    sources, sizes = _Sources(_SOURCES), workspace.sizes
    saving, size, state = alone(_late_state, workspace.folder(), sources)
    for occasion in (
        _Occasion(f"first batch, {count(_SAMPLES)} samples in {count(_SOURCES)} sources", 0),
        _Occasion("resume at 90%", _LATE),
        _Occasion("resume at 90% with other weights", _LATE, changes_weights=True),
    ):
        yield from _starts(workspace, sources, occasion, state if occasion.position else None)
    yield Figure(f"`state_dict`, {count(_SOURCES)} sources", f"{duration(saving)}; {size / 1e3:,.0f} kB")
    for number, ranks in itertools.product((_SOURCES, 3), (1, _RANKS)):
        costs = alone(_per_index, _Sources(number), ranks, sizes.shuffle_draws, sizes.rounds)
        gain = relative(costs["grain"], costs["ledger"]).cpu
        yield Figure(
            f"an index, {count(number)} sources" + f", on a rank of {count(ranks)}" * (ranks > 1),
            f"{duration(typical(costs['ledger']).cpu)}, {times(gain)} faster",
            f"grain {duration(typical(costs['grain']).cpu)}",
            f"≥ {times(_SPEEDUP)}",
            gain >= _SPEEDUP,
        )


def _starts(workspace: Workspace, sources: _Sources, occasion: _Occasion, state: Any) -> Iterator[Figure]:
    contenders = {
        "recorded": lambda: alone(_recorded, workspace.folder(), sources, occasion, state),
        "in a plain loader": partial(alone, _plain, sources, occasion),
    }
    starts = interleave(contenders, workspace.sizes.rounds)
    _, wanted = starts["in a plain loader"][0]
    is_due = [sources.is_due(index, occasion.position + at) for at, index in enumerate(wanted[:_CHECKED])]
    expect("whether the first samples are due there", is_due, [True] * _CHECKED)
    for name, found in starts.items():
        for _, batch in found:
            expect(f"the first batch, {name}", batch, wanted)
        cost = typical([cost for cost, _ in found])
        yield Figure(
            f"{occasion.what}: {name}",
            f"{duration(cost.cpu)}; {megabytes(cost.memory)}",
            f"wall time {duration(cost.wall)}",
            f"≤ {duration(_SECONDS)}; ≤ {megabytes(_MEMORY)}",
            max(cost.cpu, cost.wall) <= _SECONDS and cost.memory <= _MEMORY,
        )


def _late_state(path: Path, sources: _Sources) -> tuple[float, int, dict[str, str]]:
    """The seconds that a state takes, its bytes, and a real one that is moved forward."""
    with ledger.record(sources.loader(sources.weights), path) as loader:
        saves = [measure(loader.state_dict) for _ in itertools.islice(loader, _STATES)]
    states = [checkpoint.decode(saved) for _, saved in saves]
    expect("the states' positions", [state.place.position for state in states], BATCH_SIZE * np.arange(1, _STATES + 1))
    late = moved_forward(states[-1], _LATE // BATCH_SIZE)
    assert late.mixture
    late = replace(late, mixture=replace(late.mixture, position=_LATE))
    return typical([cost for cost, _ in saves]).cpu, len(json.dumps(saves[-1][1])), checkpoint.encode(late)


def _recorded(path: Path, sources: _Sources, occasion: _Occasion, state: Any) -> tuple[Cost, list[int]]:
    def begin() -> tuple[ledger.LedgerLoader[int], list[int]]:
        plain = sources.loader(sources.other_weights if occasion.changes_weights else sources.weights)
        loader = ledger.record(plain, path, resume="adapt" if occasion.changes_weights else "exact")
        if state:
            loader.load_state_dict(state)
        return loader, next(iter(loader))

    warnings.filterwarnings("ignore", "The mixture has changed")
    cost, (loader, batch) = measure(begin)
    loader.close()
    return cost, batch


def _plain(sources: _Sources, occasion: _Occasion) -> tuple[Cost, list[int]]:
    """It has no state. Its user gets to a position by `set_epoch`, and to other weights by a schedule."""

    def begin() -> list[int]:
        schedule = [(0, sources.weights)] + [(occasion.position, sources.other_weights)] * occasion.changes_weights
        loader: Any = sources.loader(schedule, occasion.position or None)
        loader.sampler.set_epoch(1 if occasion.position else 0)
        batch: list[int] = next(iter(loader))
        return batch

    return measure(begin)


def _per_index(sources: _Sources, ranks: int, draws: int, rounds: int) -> dict[str, list[Cost]]:
    # Imported here, so that the libraries which grain brings are in no other benchmark's baseline.
    from grain import MapDataset

    parts = [MapDataset.range(part.start, part.stop).shuffle(seed).repeat() for seed, part in enumerate(sources.parts)]
    mixed, sampler = (
        MapDataset.mix(parts, list(sources.weights.values())),
        sources.sampler(sources.weights, None, ranks),
    )

    def checked(indices: Iterator[Any], number: int) -> Cost:
        cost, drawn = measure(lambda: list(itertools.islice(indices, number)))
        expect("the distinct indices in range", len({index for index in drawn if 0 <= index < _SAMPLES}), number)
        found, due = np.bincount(sources.places_of(drawn), minlength=len(parts)), sources.shares * number
        if ranks == 1:  # the weights hold for all ranks together
            expect("whether the sources have their shares", (abs(found - due) <= 10 + due / 10).all(), True)
        return cost._replace(cpu=cost.cpu / number, wall=cost.wall / number)

    contenders = {
        "ledger": lambda: checked(iter(sampler), draws if ranks == 1 else draws // _FEWER),
        "grain": lambda: checked(map(mixed.__getitem__, itertools.count(0, ranks)), draws // _FEWER),
    }
    return interleave(contenders, rounds)
