"""Finding batches that a history should have and lacks, such as those in a lost node's journal.

`verify` reports these gaps, and a replay refuses to cross one.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from ledger.errors import Damaged, LedgerError, warn
from ledger.format.attempts import Attempt
from ledger.format.tables import BATCHES, SKIPS
from ledger.reading.numbers.flat import group_starts
from ledger.reading.scan.dry_ranks import has_run_dry
from ledger.reading.scan.gap import Gap
from ledger.reading.scan.history import History
from ledger.reading.scan.lookups import CheckedSteps
from ledger.reading.scan.watched_gaps import watched_gaps

_MOST_RANKS = 1 << 20
_LAST_STEPS = 200
"""Release 0.1.0 does not note how far a job got, so in its runs a gap in this many last steps counts as recent."""
_MOST_PARTS = 8
"""The most ranges of steps that a query checks one by one. Any further ones are joined to the last."""


def find_gaps(history: History, steps: range | None = None, serials: int = 0) -> list[Gap]:
    """The gaps in those steps, or in all. A state can prove that each rank has had `serials` batches by their end.

    Each rank numbers its batches with a serial that counts up by one through a history. So every serial should be
    there once for each rank, and one that is absent is a lost batch.
    """
    if not history.ancestors:
        return []
    first, newest = history.ancestors[0].attempt, history.ancestors[-1].attempt
    steps = steps or range(first.first_step, 2**62)
    if newest.watched is not None:
        return watched_gaps(history, steps)
    played = newest.replay_of.ranks if newest.replay_of else None
    gaps: list[Gap] = []
    growing: dict[int, Gap] = {}  # by rank, the gaps that reach up to the present step

    def lack(ranks: Sequence[int], first_step: int, last_step: int) -> None:
        """Note that exactly these ranks lack those steps. That ends the gaps of all others."""
        for rank in set(growing) - set(ranks):
            del growing[rank]
        for rank in ranks:
            if rank not in growing:
                gaps.append(growing.setdefault(rank, Gap(rank, first_step, last_step)))
            growing[rank].last_step = last_step

    def ranks_of(world_size: int) -> list[int]:
        if world_size > _MOST_RANKS:
            raise LedgerError(f"{history.path} is damaged: it has a batch from a job of {world_size} ranks.")
        return [rank for rank in range(world_size) if played is None or rank in played]

    def lack_all(first_step: int, last_step: int) -> None:
        """Note that all ranks lack those steps, which may belong to attempts with different numbers of ranks."""
        last_step = max(first_step, last_step)
        for attempt, cut in history.ancestors:
            if first_step <= (last := min(last_step, cut.step - 1) if cut else last_step):
                lack(ranks_of(attempt.world_size), first_step, last)
                first_step = last + 1

    expected = first.first_serial if steps.start <= first.first_step else None
    last_step, has_ended = steps.start - 1, True
    for serial, step, rank, world_size, batch, ends_step in _by_serial(history, steps):
        starts = group_starts(serial)
        counts = np.diff(starts, append=len(serial))
        follows = np.diff(serial[starts], prepend=serial[0]) == 1
        whole = counts == (world_size[starts] if played is None else len(played))
        # Only the first serial, the unsound ones and the ones after those need a closer look.
        for at in np.flatnonzero(~(follows & whole & np.roll(whole, 1))).tolist():
            row = int(starts[at])
            if at:
                expected, last_step = int(serial[row - 1]) + 1, int(step[row - 1])
                has_ended = bool(ends_step[row - 1])
            jumped = step[row] > last_step + 1 if expected is None else serial[row] > expected
            if jumped and played is None:
                # With accumulation, the steps at either edge can lack some of their batches.
                last_lacking = int(step[row]) - _starts_step(history, int(serial[row]), int(batch[row]))
                lack_all(min(last_step + has_ended, int(step[row])), last_lacking)
            present = set(rank[row : row + counts[at]].tolist())
            lack([r for r in ranks_of(world_size[row]) if r not in present], int(step[row]), int(step[row]))
        if whole[-1]:
            growing.clear()
        expected, last_step, has_ended = int(serial[-1]) + 1, int(step[-1]), bool(ends_step[-1])
    reach = _reach(history, newest)
    last_wanted = min(steps.stop, max(newest.first_step, history.steps.stop, reach)) - 1
    if (expected or 0) < serials:
        lack_all(last_step + has_ended, steps.stop - 1)
    elif last_step < last_wanted and played is None:
        lack_all(last_step + has_ended, last_wanted)
    for gap in growing.values():
        gap.at_end = gap.first_step >= newest.first_step and gap.last_step >= history.steps.stop - 1
        gap.is_recent = gap.at_end and gap.first_step >= reach
    return [gap for gap in gaps if not has_run_dry(history, gap.rank, gap.first_step, gap.last_step)]


def _starts_step(history: History, serial: int, batch: int) -> bool:
    """Whether this batch is a step's first. Steps count from the start of the pass or the attempt, if that is later."""
    attempts = [attempt for attempt, _ in history.ancestors if attempt.first_serial <= serial]
    return not attempts or not min(batch, serial - attempts[-1].first_serial) % attempts[-1].accumulate


def _reach(history: History, attempt: Attempt) -> int:
    """The step before which no batch may be missing, even while the job is running."""
    if history.until is not None:
        return history.until.step
    snapshot = history.snapshot
    noted = snapshot.reach(attempt.number)
    for later in (number for number in snapshot.numbers if number > attempt.number):
        with suppress(Damaged):  # a state that was resumed from proves its steps, even if nothing was trained after it
            if (parent := snapshot.attempt(later).parent) is not None and parent.attempt == attempt.number:
                noted = max(noted, parent.step)
    return noted if attempt.notes_loading else max(noted, history.steps.stop - _LAST_STEPS)


def warn_of_gaps(history: History, steps: range | None = None, also_recent: bool = False) -> None:
    """Warn that an answer from those steps is incomplete, if it is. Recent gaps are normal while a job runs."""
    if steps is not None and not steps:
        return
    parts = [steps] if steps is not None and len(steps) == 1 else _doubtful(history, steps or range(2**62))
    warn_of([gap for part in parts for gap in find_gaps(history, part) if also_recent or not gap.is_recent])


def warn_of(gaps: Sequence[Gap]) -> None:
    if gaps:
        more = f", and there are {len(gaps) - 1} more gaps" * (len(gaps) > 1)
        warn(f"This answer is from an incomplete record: {gaps[0]}{more}. `ledger verify` says more.")


def check_steps(history: History) -> CheckedSteps:
    """Find the gaps for `ledger index` to keep. Only steps in finished files count as checked."""
    unsealed = (task.first_step for task in history.tasks(BATCHES) if task.file is None)
    stop = min([history.steps.stop, *unsealed])
    stops = {attempt.id: min(stop, cut.step if cut else stop) for attempt, cut in history.ancestors}
    return CheckedSteps(stops, sorted({(gap.first_step, gap.last_step) for gap in find_gaps(history)}))


def _doubtful(history: History, steps: range) -> list[range]:
    """The parts of those steps that `ledger index` has not found whole."""
    first = history.ancestors[0].attempt.first_step if history.ancestors else 0
    spans = [(first, steps.stop)]
    if (checked := history.index.checked_steps()) is not None:
        shared = max(
            (
                min(checked.stops.get(attempt.id, 0), cut.step if cut else steps.stop)
                for attempt, cut in history.ancestors
            ),
            default=0,
        )
        spans = sorted([*checked.gaps, (shared, steps.stop)])
    parts: list[range] = []
    for low, high in spans:
        # With a sound step on either side, since a gap shows as a jump from one to the other.
        part = range(max(low - 1, steps.start, first), min(high + 2, steps.stop))
        if parts and (part.start <= parts[-1].stop or len(parts) >= _MOST_PARTS):
            parts[-1] = range(parts[-1].start, max(part.stop, parts[-1].stop))
        elif part:
            parts.append(part)
    return parts


def _by_serial(history: History, steps: range) -> Iterator[list[np.ndarray]]:
    """Six columns of the batches, in pieces and sorted by serial. One that failed to load is no gap, so it is there."""
    columns = ["serial", "step", "rank", "world_size", "batch", "ends_step"]
    skips = history.read(SKIPS, step=steps, columns=[*columns, "failed"])
    failed = skips.filter(skips["failed"]).select(columns)
    for rows in history.scan(BATCHES, step=steps, columns=columns):
        due = int(np.searchsorted(failed["step"].to_numpy(), rows["step"][-1].as_py(), "right"))
        rows, failed = pa.concat_tables([rows, failed[:due]]).sort_by("serial"), failed[due:]
        yield [rows[name].to_numpy() for name in columns]
