"""Finding the fewest suspects without which a spike is gone. It knows nothing of training."""

import bisect
from collections.abc import Callable, Sequence
from typing import Literal

Verdict = Literal["samples", "state", "not reproduced"]

_LIKELY = 16
"""The first suspects, which are tried before all."""
_MOST_SINGLED_OUT = 32


def search(count: int, is_gone: Callable[[Sequence[int]], bool]) -> tuple[Verdict, list[int]]:
    """The suspects are numbered from the likeliest on. `is_gone` makes a trial without some, and is asked each once.

    One guilty suspect takes at most log2(count) + 6 trials.
    """
    known: dict[tuple[int, ...], bool] = {}

    def gone(*parts: Sequence[int]) -> bool:
        if (without := tuple(sorted(suspect for part in parts for suspect in part))) not in known:
            known[without] = is_gone(without)
        return known[without]

    if gone():
        return "not reproduced", []
    likely = min(count, _LIKELY)
    if gone(range(likely)):
        low, enough = 0, likely
    elif gone(range(count)):
        low, enough = likely, count
    else:
        return "state", []
    guilty: list[int] = []
    # The spike is gone without `guilty` and the first `enough`. The last of the fewest first that do is guilty too.
    while enough and len(guilty) < _MOST_SINGLED_OUT:
        if enough <= likely and gone(guilty, [0]):
            low, enough = 0, 1
        enough = bisect.bisect_left(range(enough), True, low + 1, key=lambda first: gone(guilty, range(first))) - 1
        guilty.append(enough)
        low, enough = 0, 0 if gone(guilty) else enough
    guilty = sorted([*guilty, *range(enough)])
    # Training on the edge of divergence spikes at another step after any change at all.
    innocent = [suspect for suspect in range(count - 1, -1, -1) if suspect not in guilty][: len(guilty)]
    is_chance = 2 * len(guilty) > count > _LIKELY or (len(innocent) == len(guilty) and gone(innocent))
    return ("state", []) if is_chance else ("samples", guilty)
