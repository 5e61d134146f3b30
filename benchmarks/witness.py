"""What it costs to watch whether the loop trains: the witness's share of a batch, and its hook's share of a step."""

from collections.abc import Iterator

import torch

from benchmarks.answers import expect
from benchmarks.figures import Figure, duration
from benchmarks.meter import Cost, interleave, measure, typical
from benchmarks.processes import alone
from benchmarks.workspace import Workspace
from ledger.loader import witness


def figures(workspace: Workspace) -> Iterator[Figure]:
    steps = workspace.sizes.loop_samples
    costs = {name: typical(rounds).cpu / steps for name, rounds in alone(compare, steps).items()}
    each = costs["watched"] - costs["empty"]
    beside = f"a step of SGD on one weight {duration(costs['optimizer'] * 64)}"
    yield Figure("a batch and its optimizer's step", duration(each), beside, "< 2 µs", each < 2e-6)


def compare(steps: int) -> dict[str, list[Cost]]:
    weight = torch.nn.Parameter(torch.ones(()))
    weight.grad = torch.zeros(())
    optimizer = torch.optim.SGD([weight], 0.1)

    def watched() -> Cost:
        watching, hook = witness.Witness(), witness._optimizers._stepped

        def loop() -> None:
            for _ in range(steps):
                watching.batch(0, True, False, False)
                hook(optimizer, (), {})

        cost, _ = measure(loop)
        expect("the steps that the witness saw", [watching._agreed], [steps - 1])
        watching.close()
        return cost

    return interleave(
        {
            "watched": watched,
            "empty": lambda: measure(lambda: [None for _ in range(steps)])[0],
            "optimizer": lambda: measure(lambda: [optimizer.step() for _ in range(max(1, steps // 64))])[0],
        },
        9,
    )
