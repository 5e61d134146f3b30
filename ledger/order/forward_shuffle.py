"""The start of `torch.randperm`'s order, worked out without the rest of it."""

import numpy as np
import numpy.typing as npt

SIZE_LIMIT = (2**32 - 1) // 20
"""From this size on, torch shuffles inside out, and no place is final before the last step."""


def first_places(size: int, seed: int, count: int) -> npt.NDArray[np.int32]:
    """The first `count` indices, in time and memory that depend on `count` alone.

    Step `i` swaps place `i` with a target at or after it, and no later step touches place `i`. So it gives what its
    target holds: the target's own number, unless an earlier step had the same target and left something else there.
    """
    steps = np.arange(count, dtype=np.uint32)
    targets = np.random.RandomState(seed % 2**32).randint(2**32, size=count, dtype=np.uint32)
    targets %= size - steps
    targets += steps

    pairs = targets.astype(np.int64)
    pairs <<= 32
    pairs |= steps
    pairs.sort()  # by target, and then by step. It is several times as fast as a stable argsort.
    same = np.flatnonzero((pairs[1:] ^ pairs[:-1]) < 2**32)
    earlier, later = pairs[same] % 2**32, pairs[same + 1] % 2**32

    # A step leaves what its own place held, which may in turn have come from an earlier step.
    inside = np.flatnonzero((targets < count) & (targets != steps)).astype(np.uint32)
    filled_by = np.arange(count, dtype=np.uint32)
    filled_by[targets[inside]] = 0
    np.maximum.at(filled_by, targets[inside], inside)
    while not np.array_equal(source := filled_by[earlier].astype(np.int64), earlier):
        earlier = source
    targets[later] = earlier
    return targets.view(np.int32)
