"""Saying once that something fails, and once that it works again."""

import sys
from collections.abc import Iterable

from ledger.errors import LedgerWarning, warn


def warn_from_thread(message: str) -> None:
    """Warn from a background thread. If warnings are errors, there is nobody to raise one to, so it is printed."""
    try:
        warn(message)
    except LedgerWarning:
        print(f"ledger: {message}", file=sys.stderr)


def warn_of_new(problems: Iterable[str], told: set[str]) -> None:
    for problem in problems:
        if problem not in told:
            told.add(problem)
            warn_from_thread(problem)


class Trouble:
    """Warns when something that is tried again and again begins to fail, and when it works again."""

    def __init__(self, meanwhile: str, afterwards: str) -> None:
        self._meanwhile, self._afterwards = meanwhile, afterwards
        self.cause: str | None = None

    def note(self, cause: str) -> None:
        is_new, self.cause = self.cause is None, cause
        if is_new:
            warn_from_thread(f"{cause} {self._meanwhile}")

    def clear(self) -> None:
        was, self.cause = self.cause, None
        if was is not None:
            warn_from_thread(self._afterwards)
