"""How often `ledger.bisect` finds the planted cause of a spike, beside the usual remedies."""

import io
import itertools
import math
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import ledger
from benchmarks.answers import indices_in
from benchmarks.figures import Figure
from benchmarks.planted import EARLIER, FAULT, KINDS, MODELS, ONE, RATE, SKIPPED, Checkpoint, PlantedJob
from benchmarks.processes import alone
from benchmarks.workspace import Workspace

_SEED = 1
"""The search was developed on seed 0. Whoever tunes it to this seed's cases must report on another."""
_RIGHT_SHARE, _SPARE_TRIALS = 0.9, 6
_VERDICTS = {RATE: "state", FAULT: "not reproduced"}
_BISECT, _SKIP, _DROP = "bisect", f"skipping {SKIPPED} batches", "dropping the batch"


class _Remedy(NamedTuple):
    thrown_away: int
    is_gone: bool


class _Case(NamedTuple):
    kind: str
    redrawn: int
    delay: int
    """The steps from the plant to the spike."""
    suspects: int
    is_right: bool
    trials: int
    remedies: dict[str, _Remedy]


def figures(workspace: Workspace) -> Iterator[Figure]:
    cases = alone(_cases, workspace, _SEED)
    for kind in KINDS:
        yield _figure(kind, [case for case in cases if case.kind == kind])
    least = math.ceil(_RIGHT_SHARE * len(cases))
    yield _figure("all causes", cases, f"≥ {least} right", sum(case.is_right for case in cases) >= least)
    single = [case for case in cases if case.kind in (ONE, EARLIER)]
    beyond = max(case.trials - math.log2(case.suspects) for case in single)
    yield Figure(
        "trials for one guilty sample among n",
        f"at most log₂ n {beyond:+.1f}",
        f"n is {_span([case.suspects for case in single])}; "
        f"an earlier sample is {_span([case.delay for case in single if case.kind == EARLIER])} steps before the spike",
        f"≤ log₂ n + {_SPARE_TRIALS}",
        beyond <= _SPARE_TRIALS,
    )
    redrawn = {kind: sum(case.redrawn for case in cases if case.kind == kind) for kind in KINDS}
    by_kind = "; ".join(f"{kind} {count}" for kind, count in redrawn.items() if count)
    yield Figure("plants that were drawn again", str(sum(redrawn.values())), by_kind)


def _span(values: list[int]) -> str:
    return f"{min(values):,} to {max(values):,}"


def _figure(what: str, cases: list[_Case], target: str = "", met: bool | None = None) -> Figure:
    def outcome(remedy: str) -> str:
        thrown_away, is_gone = zip(*(case.remedies[remedy] for case in cases), strict=True)
        return f"{sum(is_gone)} gone, {mean(thrown_away):,.1f} samples lost"

    right, trials = sum(case.is_right for case in cases), mean(case.trials for case in cases)
    measured = f"{right} of {len(cases)} right in {trials:.1f} trials; {outcome(_BISECT)}"
    return Figure(what, measured, f"{_SKIP}: {outcome(_SKIP)}; {_DROP}: {outcome(_DROP)}", target, met)


def _cases(workspace: Workspace, seed: int) -> list[_Case]:
    warnings.filterwarnings("ignore", "An epoch had")  # it is shorter without the excluded samples
    return [_case(workspace, kind, number, seed) for kind in KINDS for number in range(workspace.sizes.plants)]


def _case(workspace: Workspace, kind: str, number: int, seed: int) -> _Case:
    reach, model = workspace.sizes.plant_reach, MODELS[number % len(MODELS)]
    for redrawn in itertools.count():
        job, path = PlantedJob(model, kind, [seed, KINDS.index(kind), number, redrawn], reach), workspace.folder()
        saved: dict[int, Checkpoint] = {}
        with ledger.record(job.loader(), path, accumulate=1) as loader:
            job.train(loader, None, saved)
        step = _highest_spike(path, 0)
        if step is not None and (kind == EARLIER) <= step - job.planted_at <= reach:
            break
    start = max(earlier for earlier in saved if earlier <= step - reach)
    with redirect_stderr(io.StringIO()):  # a line for each trial
        found = ledger.bisect(
            lambda batches: job.train(batches, saved[start]), job.loader(), path, start=start, step=step
        )
    verdict = _VERDICTS.get(kind, "samples")
    if not (is_right := (found.verdict, sorted(found.samples)) == (verdict, job.guilty)):
        print(
            f"Missed {kind} in the {model}, case {number}: {job.guilty} at step {job.planted_at}, the spike at {step}. "
            f"Got {found.verdict!r}, {found.samples} in {found.trials} trials.",
            file=sys.stderr,
        )

    def going_back(exclude: Sequence[Any] = (), skip: int = 0) -> _Remedy:
        with ledger.record(job.loader(), path, accumulate=1, exclude=exclude) as loader:
            loader.load_state_dict(saved[start].data)
            loader.skip(skip)
            job.train(loader, saved[start])
        return _Remedy(len(exclude) + skip * job.batch_size, _highest_spike(path, job.planted_at) is None)

    batch = indices_in(ledger.open(path).batches(step=step)).tolist()
    remedies = {_BISECT: going_back(found.samples), _SKIP: going_back(skip=SKIPPED), _DROP: going_back(batch)}
    suspects = (step + 1 - start) * job.batch_size
    return _Case(kind, redrawn, step - job.planted_at, suspects, is_right, found.trials, remedies)


def _highest_spike(path: Path, start: int) -> int | None:
    """The step that `Run.spikes` scores highest, from `start` on."""
    spikes = [spike for spike in ledger.open(path).spikes().to_pylist() if spike["step"] >= start]
    return max(spikes, key=lambda spike: spike["score"])["step"] if spikes else None
