"""Whether targets that equal a batch's array do so by more than chance.

In a loop that sorts its batches, labels that are nearly all alike often stay as they were. Another loader's
batch may have the same ones too.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np

_ENOUGH = 10.0
"""In bits."""


class Trust:
    """The evidence from the batches that have matched since the latest that has not."""

    def __init__(self) -> None:
        self._bits, self._last = 0.0, b""

    @property
    def is_earned(self) -> bool:
        return self._bits >= _ENOUGH

    def add(self, targets: np.ndarray, are_classes: bool) -> None:
        """`targets` has a line for each sample, or one for all."""
        if self.is_earned:
            return
        rows = [row.tobytes() for row in targets]
        self._bits += _orders(rows) + (_orders(targets[0].ravel().tolist()) if are_classes else 0)
        self._bits, self._last = self._bits + (len(rows) == 1 and self._last not in (b"", rows[0])), rows[0]

    def lose(self) -> None:
        self._bits = -_ENOUGH


def _orders(things: Iterable[Hashable]) -> float:
    """The binary logarithm of the number of ways to put them in order."""
    counts = Counter(things).values()
    return (math.lgamma(sum(counts) + 1) - sum(math.lgamma(count + 1) for count in counts)) / math.log(2)
