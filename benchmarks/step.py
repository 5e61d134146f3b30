"""One step's batches out of a long run, beside reading all of it."""

from collections.abc import Iterator

import ledger
from benchmarks.answers import expect, indices_in
from benchmarks.figures import Figure, count, duration
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import alone
from benchmarks.recordings import Recording
from benchmarks.workspace import Workspace

_SHARE = 100


def figures(workspace: Workspace) -> Iterator[Figure]:
    run = workspace.long_run
    first, costs = alone(_compare, run, 2 * workspace.sizes.rounds - 1)
    share = relative(costs["all"], costs["step"]).cpu
    yield Figure(
        f"`open` and one step's batches, {count(run.samples)} samples",
        f"{duration(typical(costs['step']).cpu)}, 1/{share:.0f} of reading it all",
        f"all {duration(typical(costs['all']).cpu)}; a process's first query {duration(first.cpu)}",
        f"≤ 1/{_SHARE}",
        share >= _SHARE,
    )


def _compare(run: Recording, rounds: int) -> tuple[Cost, dict[str, list[Cost]]]:
    steps = (run.steps * turn // (rounds + 2) for turn in range(1, rounds + 2))

    def one_step() -> Cost:
        step = next(steps)
        cost, rows = measure(lambda: ledger.open(run.path).batches(step=step))
        expect(f"step {step}", indices_in(rows), run.batch_at(step))
        return cost

    def everything() -> Cost:
        cost, rows = measure(lambda: ledger.open(run.path).batches())
        expect("the samples read", sum(len(chunk.flatten()) for chunk in rows["indices"].chunks), run.samples)
        return cost

    return one_step(), interleave({"step": one_step, "all": everything}, rounds)
