"""The gaps in a watched job's history. Its ranks need not keep step, and some may not use the loader at all."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from ledger.format.attempts import Attempt
from ledger.format.tables import BATCHES
from ledger.reading.numbers.flat import group_starts
from ledger.reading.scan.gap import Gap
from ledger.reading.scan.history import History

_COLUMNS = ["rank", "serial", "step", "ends_step"]
_UNKNOWN = -1


def watched_gaps(history: History, steps: range) -> list[Gap]:
    gaps: list[Gap] = []
    for attempt, cut in history.ancestors:
        own = history.steps_of(attempt)
        if asked := range(max(steps.start, own.start), min(steps.stop, own.stop)):
            gaps += _in_attempt(history, attempt, asked, own, is_newest=cut is None)
    return sorted(gaps, key=lambda gap: (gap.first_step, gap.rank))


def _in_attempt(history: History, attempt: Attempt, steps: range, own: range, is_newest: bool) -> Iterator[Gap]:
    """A rank's serials count up by one. Its rows may end early only if all that it wrote has arrived."""
    watched = attempt.watched
    assert watched is not None
    first_serial = attempt.first_serial if steps.start == own.start else _UNKNOWN
    # For each rank: the serial and the step that should come next.
    coming = np.tile([first_serial, steps.start], (attempt.world_size, 1))
    in_last_step: set[int] = set()
    for ranks, serial, step, ends_step in _by_rank(history, attempt, steps):
        starts, after = group_starts(ranks), np.column_stack([serial + 1, step + ends_step])
        expected = np.roll(after, 1, axis=0)
        expected[starts] = coming[ranks[starts]]
        has_jumped = np.where(expected[:, 0] == _UNKNOWN, step > expected[:, 1], serial > expected[:, 0])
        for at in np.flatnonzero(has_jumped).tolist():
            first = min(int(expected[at, 1]), int(step[at]))
            yield Gap(int(ranks[at]), first, max(first, int(step[at]) - (attempt.accumulate == 1)))
        in_last_step.update(ranks[step == steps.stop - 1].tolist())
        coming[ranks[starts]] = after[np.append(starts[1:], len(ranks)) - 1]
    is_whole = dict.fromkeys(watched.unheard, False) | {bound.rank: bound.is_whole for bound in watched.journals}
    if not (short := [rank for rank in is_whole if coming[rank, 1] < steps.stop and rank not in in_last_step]):
        return
    later = {rank for ranks, *_ in _by_rank(history, attempt, range(steps.stop, own.stop)) for rank in ranks}
    for rank in short:
        if rank in later or not is_whole[rank]:
            at_end = is_newest and rank not in later
            yield Gap(rank, int(coming[rank, 1]), steps.stop - 1, at_end, is_recent=at_end and not watched.has_ended)


def _by_rank(history: History, attempt: Attempt, steps: range) -> Iterator[list[np.ndarray]]:
    for rows in history.scan(BATCHES, step=steps, columns=[*_COLUMNS, "attempt"]) if steps else ():
        rows = rows.filter(pc.equal(rows["attempt"], attempt.number))
        if len(rows):
            rows = rows.sort_by([("rank", "ascending"), ("serial", "ascending")])
            yield [rows[name].to_numpy() for name in _COLUMNS]
