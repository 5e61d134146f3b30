"""`ledger.bisect`, and what it returns."""

import copy
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.distributed as dist

from ledger.bisecting import substitutes
from ledger.bisecting.search import Verdict, search
from ledger.bisecting.substitutes import Sample
from ledger.bisecting.suspects import Name, packs_of, ranked, rows_of, threshold_of
from ledger.errors import LedgerError, check_int
from ledger.format.extras import flattened
from ledger.format.paths import PathLike
from ledger.loader.loader import LedgerLoader
from ledger.loader.making import replay_of
from ledger.order.batches import Shard
from ledger.plans.shards import grouped
from ledger.reading.scan.history import History, open_history
from ledger.reading.text.written_keys import cell_of
from ledger.replaying.altered import Alter
from ledger.replaying.recorded_steps import RecordedSteps
from ledger.samples.key_of import KeyOfArgument

_SPARE_BATCHES, _SPARE_STEPS = 16, 64
_MEANINGS = {
    "samples": "Without these samples, the spike is gone",
    "state": "The data since the checkpoint is not the cause: the spike does not depend on any few samples",
    "not reproduced": "The same batches give no spike when they are trained on again",
}


@dataclass(frozen=True)
class Bisection:
    """What `bisect` has found. Printed into a file, it is one that `ledger.read_indices` reads."""

    verdict: Verdict
    samples: list[int] | list[str]
    """As `exclude=` takes them, the one with the highest loss first."""
    trials: int

    def __str__(self) -> str:
        lines = [f"# {_MEANINGS[self.verdict]}. That took {self.trials} trial(s)."]
        lines += ["key"] * any(isinstance(sample, str) for sample in self.samples)
        lines += (cell_of(name, ascii_only=True) if isinstance(name, str) else str(name) for name in self.samples)
        return "\n".join(lines)


def bisect(
    trial: Callable[[LedgerLoader[Any]], Any],
    loader: Any,
    path: PathLike,
    *,
    start: int,
    step: int,
    name: str = "loss",
    threshold: float | None = None,
    attempt: int | None = None,
    key_of: KeyOfArgument = None,
    of: str | None = None,
) -> Bisection:
    """Find the fewest samples of the steps `start` to `step` without which the spike at `step` is gone.

    Every rank calls this. Nothing is written.

    Args:
        trial: restores the checkpoint of step `start`, trains on the replay that it is given, and returns the loss of
            the last step. The ranks' losses are averaged.
        loader: the job's, as for `replay`. So are `attempt`, `key_of` and `of`.
        name: the logged value that has the spike. It orders the suspects, and sets the threshold.
        threshold: the loss above which a trial has the spike, if `trial` returns another value than was logged.
    """
    history = open_history(path, attempt, of, quiet=True)
    steps = range(check_int("start", start), check_int("step", step) + 1)
    if not (steps and start in history.steps and step in history.steps):
        raise LedgerError(f"bisect needs start <= step, and got {start} and {step}; {history.describe_steps()}.")
    limit = threshold_of(history, name, start, step) if threshold is None else float(threshold)

    def replay(some: range, alter: Alter | None = None) -> LedgerLoader[Any]:
        return replay_of(loader, history, some.start, some.stop, None, None, key_of, alter=alter)

    rows = rows_of(history, name, steps)
    suspects, altering = _suspects_and_spares(history, name, steps, ranked(history, name, rows), replay)
    losses: list[float] = []

    def is_gone(numbers: Sequence[int]) -> bool:
        with replay(steps, altering(frozenset(suspects[number] for number in numbers))) as batches:
            losses.append(loss := _mean_of_ranks(trial(batches)))
        if not (grouped() and dist.get_rank()):
            outcome = "no spike" if loss <= limit else "spike"
            said = f"trial {len(losses)}, without {len(numbers):,} of {len(suspects):,} samples: {name} {loss:.4g}"
            print(f"ledger: {said}, {outcome} (above {limit:.4g} is one)", file=sys.stderr, flush=True)
        return loss <= limit

    numbers = {suspect: number for number, suspect in enumerate(suspects)}
    groups = [ranked(history, name, rows.filter(rows["step"].to_numpy() == step)), *packs_of(history, rows)]
    at_spike, *packs = ({numbers[one] for one in group if one in numbers} for group in groups)
    verdict, guilty = search(len(suspects), is_gone, at_spike, packs)
    return Bisection(verdict, [suspects[number] for number in guilty], len(losses))  # type: ignore[arg-type]


def _mean_of_ranks(returned: Any) -> float:
    try:
        loss = float(returned.detach() if hasattr(returned, "detach") else returned)
    except (TypeError, ValueError, RuntimeError):
        raise LedgerError(f"trial must return the loss as one number, not {returned!r:.60}.") from None
    losses: list[Any] = [loss] * (dist.get_world_size() if grouped() else 1)
    if len(losses) > 1:
        dist.all_gather_object(losses, loss)
    return float(np.mean(losses)) if all(map(math.isfinite, losses)) else math.inf


def _suspects_and_spares(
    history: History, name: str, steps: range, suspects: list[Name], replay: Callable[[range], LedgerLoader[Any]]
) -> tuple[list[Name], Callable[[frozenset[Name]], Alter]]:
    """The suspects, and what replaces some of them. Spares are ordinary samples from just before or after the steps."""
    whole, reach = history.steps, max(len(steps), _SPARE_STEPS)
    beside = range(max(whole.start, steps.start - reach), steps.start) or range(steps.stop, whole.stop)[:reach]
    if history.datasets.is_renumbered:  # an index may be of another dataset there
        beside = range(0)
    others = ranked(history, name, rows_of(history, name, beside)) if beside else []
    ordinary = set(others[len(others) // 10 :]).difference(suspects)
    if history.is_stream:
        spares = list(itertools.islice(_batches_without(set(suspects), beside, replay), _SPARE_BATCHES))
        return suspects, lambda some: substitutes.by_rows(spares, some)
    if not (samples := _samples_among(ordinary, history, beside)):  # the steps have had the whole dataset
        suspects, ordinary = suspects[: 3 * len(suspects) // 4], set(suspects[3 * len(suspects) // 4 :])
        if not (samples := _samples_among(ordinary, history, steps)):
            raise LedgerError("The run has no sample without suspects to take their place. Give a later start=.")
    return suspects, lambda some: substitutes.by_index(samples, some)


def _samples_among(names: set[Name], history: History, steps: range) -> list[Sample]:
    batches = RecordedSteps(history, steps.start, steps.stop, None).batches(steps, Shard(0, 1)) if steps else iter(())
    return [sample for batch in batches for sample in substitutes.samples_of(batch) if names.issuperset(sample.names)]


def _batches_without(suspects: set[Name], steps: range, replay: Callable[[range], LedgerLoader[Any]]) -> Iterator[Any]:
    if steps:
        with replay(steps[-_SPARE_STEPS:]) as batches:
            for batch in batches.forever():
                keys = batches.current.keys if batches.current else None
                if suspects.isdisjoint(flattened(keys or ())):
                    yield copy.deepcopy(batch)
