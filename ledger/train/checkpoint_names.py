"""Which of the files in `checkpoints/` count.

In a folder, the run's lock keeps other jobs out, and each `step-N.pt` counts. A bucket cannot refuse the write of a job
that was paused and has lost its lease. So there each name has its attempt, and each attempt begins with an index of
the earlier checkpoints that it takes over. What counts is the newest index's files, and that attempt's own.
"""

import re
from collections.abc import Collection, Iterable

_CHECKPOINT = re.compile(r"step-(\d{8,})(?:-attempt-(\d{6,}))?\.pt")
_INDEX = re.compile(r"attempt-(\d{6,})\.txt")


def checkpoint_name(step: int, attempt: int | None) -> str:
    return f"step-{step:08d}.pt" if attempt is None else f"step-{step:08d}-attempt-{attempt:06d}.pt"


def index_name(attempt: int) -> str:
    return f"attempt-{attempt:06d}.txt"


def newest_index(names: Iterable[str]) -> int | None:
    return max((int(match[1]) for match in map(_INDEX.fullmatch, names) if match), default=None)


def by_step(names: Iterable[str], attempt: int | None, inherited: Collection[str]) -> dict[int, str]:
    """The checkpoints that count for an attempt, earliest first."""
    found = ((int(match[1]), match[0]) for match in map(_CHECKPOINT.fullmatch, names) if match)
    return {step: name for step, name in sorted(found) if name in inherited or name == checkpoint_name(step, attempt)}
