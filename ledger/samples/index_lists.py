"""Lists of indices that a dataset looks its samples up through, as in `self.images[self.indices[index]]`.

If such a list changes, or differs among the ranks, the same index names different samples. They are found by their
names, which is a guess, and so they only ever lead to a warning or to a refusal to adapt.
"""

import re
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from ledger.samples.parts import parts_of

_NAME = re.compile(r"(^|_)(indices|indexes|index|idxs?|inds|order|perm|permutation)$")
_PLACES_PROBED = _MOST_PARTS = 64


def index_lists(dataset: Any) -> dict[str, tuple[int, ...]]:
    """The length and some entries of each such list, by its name."""
    found: dict[str, tuple[int, ...]] = {}
    for holder in [dataset] * (type(dataset) is Subset) + parts_of(dataset)[:_MOST_PARTS]:
        for name, value in getattr(holder, "__dict__", {}).items():
            if _NAME.search(name) and (entries := _probe(value)):
                full_name = f"{type(holder).__name__}.{name}"
                found[full_name] = found.get(full_name, ()) + entries
    return found


def _probe(value: Any) -> tuple[int, ...]:
    is_array = isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and value.is_cpu)
    if not (isinstance(value, list | tuple | range) or (is_array and value.ndim == 1)):
        return ()
    count = min(len(value), _PLACES_PROBED)
    entries = [value[place * len(value) // count] for place in range(count)]
    entries = [one.item() if is_array and hasattr(one, "item") else one for one in entries]
    return (len(value), *map(int, entries)) if all(isinstance(one, int | np.integer) for one in entries) else ()
