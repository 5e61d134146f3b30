"""The checkpoints of a history that can be found without the user naming them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from ledger.errors import LedgerError
from ledger.format.directory import TRAINERS_FOLDER
from ledger.reading.scan.checkpoints import place_of
from ledger.reading.scan.history import History
from ledger.reading.scan.saves import at_their_weights


class KnownCheckpoint(NamedTuple):
    """One that was saved before that step."""

    attempt: int
    step: int
    global_step: int | None
    """The job's own count of its steps, if it has put that in the folder's name as a `Trainer` does."""


def known_checkpoints(history: History) -> list[KnownCheckpoint]:
    """Those that a watched job was seen to save, or that are still in a `Trainer`'s output folder.

    Some may be of steps that were rolled back since.
    """
    found = _noted(history) if history.is_watched else _beside_the_run(history)
    return [saved for saved in found if saved.attempt in history.cuts]


def _noted(history: History) -> Iterator[KnownCheckpoint]:
    attempts = {attempt.number: attempt for attempt, _ in history.ancestors}
    for saved in at_their_weights(history.snapshot.saves(attempts), attempts):
        step = saved.counts.step
        yield KnownCheckpoint(saved.attempt, step, _global_step(PurePath(saved.save.checkpoint.path or ""), step))


def _global_step(file: PurePath, step: int) -> int | None:
    """The number may also count epochs. It is trusted if it is the ledger's, or beside a file of the `Trainer`'s."""
    if not (named := re.fullmatch("checkpoint-([0-9]{1,18})", file.parent.name)):
        return None
    return int(named[1]) if int(named[1]) == step or file.match("rng_state*.pth") else None


def _beside_the_run(history: History) -> Iterator[KnownCheckpoint]:
    if isinstance(path := history.path, Path) and path.name == TRAINERS_FOLDER:
        for file in path.parent.glob("checkpoint-*/trainer_state.json"):
            with suppress(LedgerError):  # it is of another run, or the Trainer is just writing or removing it
                place = place_of(history.snapshot, file, None)
                assert place.attempt is not None
                yield KnownCheckpoint(place.attempt, place.step, place.step)


def resumed_steps(history: History) -> list[int]:
    """The steps at which the job went on from a state. A watched job also begins attempts as its loader changes."""
    return [
        attempt.first_step
        for attempt, _ in history.ancestors
        if attempt.first_step
        and (attempt.watched is None or attempt.watched.follows is None or attempt.watched.is_rollback)
    ]


def saved_steps(history: History) -> list[int]:
    """The steps of the history before which a checkpoint is known to have been saved, in order."""
    stops = {attempt.number: history.steps_of(attempt).stop for attempt, _ in history.ancestors}
    kept = (saved.step for saved in known_checkpoints(history) if saved.step <= stops[saved.attempt])
    return sorted({*kept, *resumed_steps(history)})
