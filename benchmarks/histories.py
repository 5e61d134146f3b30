"""Opening a run of very many epochs, or of very many attempts."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import ledger
from benchmarks.answers import expect, indices_in
from benchmarks.figures import Figure, count, duration
from benchmarks.meter import Cost, measure, typical
from benchmarks.processes import alone
from benchmarks.trivial_data import BATCH_SIZE, numbers_loader
from benchmarks.workspace import Workspace

_LIMIT = 0.5
_STEPS_PER_ATTEMPT = 10


def figures(workspace: Workspace) -> Iterator[Figure]:
    sizes = workspace.sizes
    for name, record, usual in ("tiny epochs", _epochs, sizes.tiny_epochs), ("attempts", _attempts, sizes.attempts):
        path = workspace.folder()
        step, batch = alone(record, path, usual)
        cost = typical([alone(_open, path, step, batch) for _ in range(sizes.rounds)])
        yield Figure(
            f"`open` and the last step's batches, {count(usual)} {name}",
            duration(cost.cpu),
            f"files in the run: {sum(file.is_file() for file in path.rglob('*')):,}",
            f"≤ {duration(_LIMIT)}",
            cost.cpu <= _LIMIT,
        )


def _epochs(path: Path, epochs: int) -> tuple[int, list[int]]:
    """Returns the last step and its batch, as `_attempts` does."""
    with ledger.record(numbers_loader(2 * BATCH_SIZE), path) as loader:
        for _ in range(epochs):
            *_, last = loader
    return 2 * epochs - 1, last


def _attempts(path: Path, attempts: int) -> tuple[int, list[int]]:
    """Each resumes the one before, and goes on for a step after saving, which the next rolls back."""
    state = None
    for _ in range(attempts):
        with ledger.record(numbers_loader(1000 * BATCH_SIZE), path) as loader:
            if state:
                loader.load_state_dict(state)
            batches = loader.forever()
            list(islice(batches, _STEPS_PER_ATTEMPT))
            state = loader.state_dict()
            last = next(batches)
    expect("the attempts recorded", len(ledger.open(path).attempts), attempts)
    return attempts * _STEPS_PER_ATTEMPT, last


def _open(path: Path, step: int, batch: list[int]) -> Cost:
    cost, rows = measure(lambda: ledger.open(path).batches(step=step))
    expect(f"step {step}", indices_in(rows), batch)
    return cost
