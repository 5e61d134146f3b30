"""Large runs, written by the real recorder."""

from pathlib import Path
from typing import NamedTuple

import ledger
from benchmarks.answers import Ints, expect, torch_order
from benchmarks.meter import Cost, measure
from benchmarks.trivial_data import BATCH_SIZE, numbers_loader


class Recording(NamedTuple):
    path: Path
    length: int
    epochs: int
    cost: Cost
    late_state: dict[str, str]
    """Saved before `late_step`."""

    @property
    def samples(self) -> int:
        return self.length * self.epochs

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.length // BATCH_SIZE)

    @property
    def steps(self) -> int:
        return self.steps_per_epoch * self.epochs

    @property
    def late_step(self) -> int:
        return self.steps - 2

    def batch_at(self, step: int) -> Ints:
        """What torch's own loader gives at that step."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        return torch_order(self.length, epoch)[batch * BATCH_SIZE : (batch + 1) * BATCH_SIZE].copy()


def record_epochs(path: Path, length: int, epochs: int) -> Recording:
    def record() -> dict[str, str]:
        with ledger.record(numbers_loader(length), path) as loader:
            late_step = epochs * len(loader) - 2
            for _ in range(epochs):
                for _ in loader:
                    if loader.step == late_step:
                        state = loader.state_dict()
        return state

    recording = Recording(path, length, epochs, *measure(record))
    expect("the steps recorded", len(ledger.open(path).steps), recording.steps)
    return recording
