"""Finding the fewest suspects without which a spike is gone. It knows nothing of training."""

import bisect
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal

Verdict = Literal["samples", "state", "not reproduced"]

_LIKELY = 16
"""The first suspects, which are tried before all."""
_MOST_SINGLED_OUT = 32


def search(
    count: int,
    is_gone: Callable[[Sequence[int]], bool],
    at_spike: Collection[int] = (),
    packs: Iterable[set[int]] = (),
) -> tuple[Verdict, list[int]]:
    """The suspects are numbered from the likeliest on. `is_gone` makes a trial without some, and is asked each once.

    `at_spike` are those of the spike's own step. Those of one of the `packs` can only be replaced together. One guilty
    suspect takes at most log2(count) + 6 trials.
    """
    known: dict[tuple[int, ...], bool] = {}

    def gone(some: Iterable[int]) -> bool:
        if (without := tuple(sorted(some))) not in known:
            known[without] = is_gone(without)
        return known[without]

    if gone([]):
        return "not reproduced", []
    everyone = range(count)
    earlier = [suspect for suspect in everyone if suspect not in at_spike]
    # Samples that only suffer from an earlier cause have the highest losses, and replacing them hides the spike. So
    # they are suspects only if the spike stays when all before them are replaced.
    if not 0 < len(at_spike) <= len(earlier):
        guilty = _fewest(everyone, [_LIKELY], gone)
    elif gone(earlier):
        guilty = _fewest(earlier, [_LIKELY], gone)
    else:
        guilty = _fewest([*sorted(at_spike), *earlier], [min(_LIKELY, len(at_spike)), len(at_spike)], gone)
    if not guilty:
        return "state", []
    # Training on the edge of divergence spikes at another step after any change at all.
    involved = set(guilty).union(*(pack for pack in packs if not pack.isdisjoint(guilty)))
    innocent = [suspect for suspect in reversed(everyone) if suspect not in involved][: len(guilty)]
    is_chance = 2 * len(guilty) > count > _LIKELY or (len(innocent) == len(guilty) and gone(innocent))
    return ("state", []) if is_chance else ("samples", guilty)


def _fewest(suspects: Sequence[int], first_tries: list[int], gone: Callable[[Iterable[int]], bool]) -> list[int]:
    """Those without which the spike is gone, or none. So many of the first are tried before all."""
    guilty: list[int] = []

    def suffice(first: int) -> bool:
        return gone([*guilty, *suspects[:first]])

    too_few = 0
    for enough in [*(first for first in first_tries if first < len(suspects)), len(suspects)]:
        if suffice(enough):
            break
        too_few = enough
    else:
        return []
    # The spike is gone without `guilty` and the first `enough`. The last of the fewest first that do is guilty too.
    while enough and len(guilty) < _MOST_SINGLED_OUT:
        if not too_few and enough <= _LIKELY and suffice(1):
            enough = 1
        last = bisect.bisect_left(range(enough), True, too_few + 1, key=suffice) - 1
        guilty.append(suspects[last])
        too_few, enough = 0, 0 if suffice(0) else last
    return sorted([*guilty, *suspects[:enough]])
