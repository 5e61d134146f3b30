"""Workers, ranks or epochs that loaded their samples with the same random numbers."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ledger.format.details import GeneratorPlace
from ledger.reading.auditing.evidence import Evidence
from ledger.reading.auditing.finding import Finding, counted
from ledger.reading.auditing.outline import Part
from ledger.reading.auditing.twins import data_parallel
from ledger.reading.auditing.window import Window, name_same_samples

_MOST_RANKS, _MOST_BATCHES, _FEWEST = 16, 128, 3
_IN_EACH_WORKER = "Seed it in a worker_init_fn from get_worker_info().seed, which differs by worker and by epoch."
_IN_A_STREAM = "Seed it by the epoch, and see that set_epoch reaches every part of the stream, also in its workers."
_REMEDIES = {
    "workers": f"Each has a copy of one generator. {_IN_EACH_WORKER}",
    "ranks": "They have one seed. Add the rank to it once the model is built, also in a loader's generator=.",
    "epochs": f"The job seeds alike for each epoch, or each epoch's workers copy one generator. {_IN_EACH_WORKER}",
    "launches": "A relaunch has seeded the generators as at first. Save and restore them, or seed by the epoch.",
    "batches": "Loading seeds a generator, and always alike. Take that call out.",
}


@dataclass
class _Start:
    """A batch that began to load with a generator in some state."""

    part: Part
    rank: int
    worker: int
    step: int
    size: int
    place: GeneratorPlace
    is_first: bool
    """Of that worker's pass. Its state says nothing if the dataset seeds the generator for each sample."""
    is_continued: bool = False
    """Whether the worker's next batch shows that the generator ran on from there."""

    def __str__(self) -> str:
        attempt = self.part.attempt
        worker = f" in worker {self.worker}" * (attempt.sampling.workers > 1)
        return f"step {self.step}{f' of rank {self.rank}' * (attempt.world_size > 1)}{worker}"


def _starts(part: Part, window: Window) -> Iterator[_Start]:
    ranks, workers = np.unique(window.rank)[:_MOST_RANKS].tolist(), window.worker
    latest: dict[tuple[int, int, int], _Start] = {}
    for row, more in enumerate(window.details):
        rank, worker = int(window.rank[row]), int(workers[row])
        for place in more.places if rank in ranks and window.batch[row] < part.first_batch + _MOST_BATCHES else ():
            before = latest.get(lane := (rank, worker, place.path))
            if before is not None and before.place.words is not None:
                before.is_continued = place.after == before.place.words and place != before.place
            facts = int(window.step[row]), int(window.sizes[row]), place
            latest[lane] = _Start(part, rank, worker, *facts, is_first=before is None)
            yield latest[lane]


def _relation(one: _Start, other: _Start) -> str | None:
    """What shares the numbers, if that is a fault. A stream's parts have to shuffle alike before they split."""
    attempt = other.part.attempt
    if one.part.attempt is not attempt:
        return "launches" if one.part.number != other.part.number and one.rank == other.rank else None
    if one.part is not other.part:
        return "epochs" if one.rank == other.rank else None
    if attempt.stream is not None:
        return None
    if one.rank != other.rank:
        return "ranks" if len(data_parallel(attempt, [one.rank, other.rank])) > 1 else None
    return "workers" if one.worker != other.worker else "batches"


def same_draws(evidence: Evidence) -> Iterator[Finding]:
    yield from _same_states(evidence)
    yield from itertools.islice(_cached(evidence), 1)


def _cached(evidence: Evidence) -> Iterator[Finding]:
    for parts in evidence.sampled:
        if len(parts) > 1 and parts[0].attempt.watched and not parts[0].attempt.stream:
            first, second = heads = list(map(evidence.head, parts[:2]))
            is_augmented = 2 * sum(bool(more.places) for more in first.details) > len(first.details) > 1
            if is_augmented and not second.drew and name_same_samples(heads, among_ranks=False, by_label=False):
                yield Finding(
                    "same-draws",
                    parts[1].steps,
                    len(second.printed[1]),
                    f"Loading drew random numbers in epoch {parts[0].epoch}, and in epoch {parts[1].epoch} the same "
                    f"samples came without any, as at step {parts[1].first_step}. The dataset keeps them as they were "
                    "augmented. Cache them before the random transforms.",
                )


def _same_states(evidence: Evidence) -> Iterator[Finding]:
    by_state = defaultdict(list)
    for part in (part for parts in evidence.sampled for part in parts if part.attempt.watched):
        for start in _starts(part, evidence.head(part)):
            by_state[start.place.kind, start.place.words, start.place.rest].append(start)
    pairs: dict[str, dict[tuple[int, int, int], tuple[_Start, _Start]]] = defaultdict(dict)
    for starts in by_state.values():
        starts = [start for start in starts if start.is_continued or not start.is_first]
        for at, other in enumerate(starts):
            # Another rank's first is looked at too, or each rank but the lowest would seem only to follow that.
            for one in starts[:1] + starts[max(1, at - 1) : at] if at else ():
                if (one.rank, one.step) != (other.rank, other.step) and (how := _relation(one, other)):
                    pairs[how].setdefault((other.rank, other.worker, other.step), (one, other))
    proven = {
        how: list(found.values())
        for how in _REMEDIES
        if len(found := pairs[how]) >= _FEWEST or any(other.is_continued for _, other in found.values())
    }
    if "epochs" in proven:
        proven.pop("launches", None)
    for how, same in proven.items():
        (one, other), steps = same[0], [other.step for _, other in same]
        samples, use, remedy = sum(other.size for _, other in same), "augmentation", _REMEDIES[how]
        if other.part.attempt.stream is not None:
            use, remedy = "shuffling or augmentation", _IN_A_STREAM if how == "epochs" else remedy
        yield Finding(
            "same-draws",
            range(min(steps), max(steps) + 1),
            samples,
            f"Different {how} had the same random numbers for {use}, for at least {counted(samples, 'sample')}. "
            f"At {one} and at {other}, loading began with {_generator(one.place)} in one state. {remedy}",
        )


def _generator(place: GeneratorPlace) -> str:
    names = "torch's generator", "the generator of random", "numpy's global generator", "the GPU's generator"
    return names[place.path] if place.path < len(names) else "a generator that the dataset holds"
