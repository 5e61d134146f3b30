"""Describing each attempt of a run to users, for `Run.attempts` and the summary."""

from dataclasses import dataclass

import numpy as np

from ledger.format.attempts import Attempt, Process
from ledger.format.tables import BATCHES, PEEKS
from ledger.reading.scan.details import steps_made, were_trained_on
from ledger.reading.scan.history import History


@dataclass(frozen=True, kw_only=True)
class AttemptFacts:
    """One attempt's settings, the steps that it recorded, and which of them are still in the history."""

    number: int
    started: str
    parent: int | None
    """The attempt whose state it loaded. None after a fresh start, or with a state from another run."""
    steps: range
    """The steps that it recorded."""
    kept: range
    """Those of them that are in the history. The rest was rolled back."""
    world_size: int
    batch_size: int | None
    accumulate: int
    drop_last: bool
    sampler: str
    seed: int
    seeding: str
    dataset_length: int | None
    """None for a stream."""
    excluded: int
    """How many indices or keys `exclude=` left out."""
    weights: list[tuple[int, dict[str, float]]]
    """Those of its `MixtureSampler`, each set with the sample from which it holds."""
    change: str | None
    """What `resume="adapt"` found to have changed since the parent, and what it did."""
    is_replay: bool
    processes: tuple[Process, ...]
    versions: dict[str, str]


def attempt_facts(history: History) -> list[AttemptFacts]:
    return [_facts(history, number) for number in history.numbers]


def weights_of(attempt: Attempt) -> list[tuple[int, dict[str, float]]]:
    names = attempt.sampling.names
    return [(start, dict(zip(names, weights, strict=True))) for start, weights in attempt.sampling.weights]


def changes_of_weights(attempts: list[AttemptFacts]) -> list[tuple[int, str]]:
    """Each attempt whose weights are not its parent's, and those in a few words."""
    weights = {attempt.number: attempt.weights for attempt in attempts}
    changed = (
        one for one in attempts if one.weights and (one.parent is None or one.weights != weights.get(one.parent))
    )
    return [(one.number, _some([_described(*entry) for entry in one.weights], "; ", 3)) for one in changed]


def _described(start: int, weights: dict[str, float]) -> str:
    heaviest = sorted(weights, key=lambda name: -weights[name])
    return f"from sample {start:,}: " * bool(start) + _some([f"{name} {weights[name]:g}" for name in heaviest], ", ", 8)


def _some(texts: list[str], joint: str, most: int) -> str:
    return joint.join(texts[:most] + [f"and {len(texts) - most:,} more"] * (len(texts) > most))


def _batches_in_step(history: History, attempt: Attempt, stop: int) -> int:
    """A watched attempt has the number of its first step, which a resume may have cut short."""
    if stop - attempt.first_step < 3:
        return attempt.accumulate
    own = History(history.snapshot, attempt.number).without_warnings()
    rows = own.read(BATCHES, step=attempt.first_step + 1, columns=["attempt", "step", "rank", "seq"])
    ranks = rows["rank"].to_numpy()[were_trained_on(own, rows, False)]
    return max(attempt.accumulate, int(np.bincount(ranks).max(initial=1)))


def _facts(history: History, number: int) -> AttemptFacts:
    attempt = history.snapshot.attempt(number)
    first = attempt.first_step
    stop = max((task.last_step + 1 for task in history.snapshot.tasks(BATCHES, number)), default=first)
    has_taken_back = any(task.last_step + 1 >= stop for task in history.snapshot.tasks(PEEKS, number))
    if has_taken_back or attempt.watched:
        stop = max(first, steps_made(History(history.snapshot, number).without_warnings()).stop)
    kept_stop = first
    if number in history.cuts:
        cut = history.cuts[number]
        kept_stop = max(first, min(stop, cut.step if cut else history.steps.stop))
    return AttemptFacts(
        number=number,
        started=attempt.started,
        parent=attempt.parent.attempt if attempt.parent else None,
        steps=range(first, stop),
        kept=range(first, kept_stop),
        world_size=attempt.world_size,
        batch_size=attempt.batch_size,
        accumulate=attempt.accumulate if attempt.watched is None else _batches_in_step(history, attempt, stop),
        drop_last=attempt.drop_last,
        sampler=attempt.sampler,
        seed=attempt.seed,
        seeding=attempt.seeding,
        dataset_length=None if attempt.stream else attempt.dataset_length,
        excluded=attempt.excluded,
        weights=weights_of(attempt),
        change=attempt.change.what if attempt.change else None,
        is_replay=attempt.replay_of is not None,
        processes=attempt.processes,
        versions=attempt.versions,
    )
