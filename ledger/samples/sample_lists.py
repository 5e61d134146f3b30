"""Glimpses of the lists that a dataset finds its samples by, as in `load(self.files[self.indices[index]])`.

If such a list changes, or differs among the ranks, the same index names different samples. No sample is loaded to
tell, since that could open files which the workers must open for themselves. So all this is a guess.
"""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset
from xxhash import xxh3_64_hexdigest

from ledger.samples.parts import parts_of

_INDICES = re.compile(r"(^|_)(indices|indexes|index|idxs?|inds|order|perm|permutation)$")
_MOST_ENTRIES = _MOST_PARTS = 64
_MOST_FIELDS = 8


class Glimpse(NamedTuple):
    """A hash of some entries of one list."""

    name: str
    entries: str
    names_samples: bool
    """Whether it holds indices or text, such as paths. Other lists may be labels, or a cache."""
    may_follow_epoch: bool
    """Whether its dataset has a `set_epoch`."""


def glimpses(dataset: Any, only_naming: bool = False) -> dict[tuple[int, str], Glimpse]:
    """Those of the lists that have an entry for each sample, or are named like a list of indices."""
    found = {}
    for number, holder in enumerate([dataset] * (type(dataset) is Subset) + parts_of(dataset)[:_MOST_PARTS]):
        has_epoch, length = hasattr(holder, "set_epoch") or hasattr(dataset, "set_epoch"), _length(holder)
        for attribute, values in _lists_in(holder):
            is_named = bool(_INDICES.search(attribute))
            if not (is_named or len(values) == length) or not (first := _plain(values[0])):
                continue
            names_samples = isinstance(first[0], (str, int) if is_named else str)
            if names_samples or not only_naming:
                name, entries = f"{type(holder).__name__}{attribute and '.'}{attribute}", _hashed(values, names_samples)
                found[number, attribute] = Glimpse(name, entries, names_samples, has_epoch)
    return found


def _length(holder: Any) -> int | None:
    try:
        return len(holder)
    except (TypeError, NotImplementedError):  # what a Subset picks from needs none
        return None


def _hashed(values: Any, only_names: bool) -> str:
    """Beside a name, an entry may hold fields that loading changes."""
    count = min(len(values), _MOST_ENTRIES)
    entries = [_plain(values[place * len(values) // count])[: 1 if only_names else None] for place in range(count)]
    return xxh3_64_hexdigest(ascii((len(values), entries)).encode())


def _lists_in(holder: Any) -> Iterator[tuple[str, Any]]:
    members = {"": holder, **getattr(holder, "__dict__", {})}
    if isinstance(holder, TensorDataset):
        members |= {f"tensors[{number}]": tensor for number, tensor in enumerate(holder.tensors)}
    for name, value in members.items():
        # Only these very types, since a subclass may load a sample when it is indexed.
        if (type(value) in (list, tuple, range) or (_is_array(value) and value.ndim)) and len(value):
            yield name, value


def _is_array(value: Any) -> bool:
    is_tensor = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided and not value.is_nested
    return is_tensor or type(value) in (np.ndarray, np.memmap)


def _plain(entry: Any, depth: int = 2) -> list[Any]:
    """The entry's first few numbers and texts. A path is cut to its file's name, since the nodes' roots may differ."""
    if isinstance(entry, str | os.PathLike):
        return [str(entry).rpartition("/")[2][:200]]
    if isinstance(entry, np.generic):
        return [entry.item()]
    if isinstance(entry, int | float):
        return [entry]
    if _is_array(entry):
        fields = entry.reshape(-1)[:: max(1, int(np.prod(entry.shape)) // _MOST_FIELDS)][:_MOST_FIELDS].tolist()
    elif type(entry) is dict:
        fields = list(entry.values())[:_MOST_FIELDS]
    else:
        fields = entry[:_MOST_FIELDS] if type(entry) in (list, tuple) else ()
    return [one for field in fields for one in _plain(field, depth - 1)] if depth else []
