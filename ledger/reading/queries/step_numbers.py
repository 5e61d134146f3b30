"""Giving a history's steps the numbers under which its framework has logged them."""

import numpy as np

from ledger.arrays import Ints
from ledger.format.attempts import LoggedSteps
from ledger.format.tables import BATCHES
from ledger.reading.queries.joins import rows_at
from ledger.reading.scan.history import History
from ledger.reading.scan.known_checkpoints import known_checkpoints


def logged_numbers(history: History, steps: Ints) -> Ints:
    """Where the framework counts batches, a step has the number of its last."""
    usual, numbers = _without_a_note(history), steps.copy()
    for attempt, _ in history.ancestors:
        counting, span = attempt.logged_steps or usual, history.steps_of(attempt)
        own = (steps >= span.start) & (steps < span.stop)
        numbers[own] = counting.offset + (_last_serials(history, steps[own]) if counting.by_batch else steps[own])
    return numbers


def _without_a_note(history: History) -> LoggedSteps:
    """A `Trainer` that an earlier release has recorded, and a watched job that saves as one does, are known by that."""
    lacks_note = any(attempt.logged_steps is None for attempt, _ in history.ancestors)
    for saved in known_checkpoints(history) if lacks_note else ():
        if saved.global_step is not None:
            return LoggedSteps(offset=saved.global_step - saved.step + 1)  # it logs a step after it has counted it
    return LoggedSteps()


def _last_serials(history: History, steps: Ints) -> Ints:
    rows = rows_at(history, BATCHES, np.unique(steps), ["step", "serial"])
    if not len(rows):
        return steps
    at = np.searchsorted(rows["step"].to_numpy(), steps, "right") - 1
    return np.asarray(np.maximum.accumulate(rows["serial"].to_numpy())[at.clip(0)])
