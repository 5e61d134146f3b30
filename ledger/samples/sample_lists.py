"""Glimpses of the lists that a dataset finds its samples by, as in `load(self.files[self.indices[index]])`.

If such a list changes, or differs among the ranks, the same index names different samples. No sample is loaded to
tell, since that could open files which the workers must open for themselves. So all this is a guess.
"""

import itertools
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ConcatDataset, TensorDataset
from xxhash import xxh3_64_hexdigest

_INDICES = re.compile(r"(^|_)(indices|indexes|index|idxs?|inds|order|perm|permutation)$")
_MOST_ENTRIES = _MOST_HOLDERS = 64
_MOST_FIELDS = 8


class Glimpse(NamedTuple):
    """Hashes of some entries of one list."""

    name: str
    entries: str
    names: str | None
    """Of what names each sample, if the list holds indices or text. Paths are without the folder that they share,
    since that may differ from node to node."""
    is_telling: bool
    """Whether datasets with the same list are likely to have the same samples. Labels and indices do not show that."""
    may_follow_epoch: bool
    """Whether its dataset has a `set_epoch`."""


def glimpses(dataset: Any, only_naming: bool = False) -> dict[tuple[int, str], Glimpse]:
    """Those of the lists that have an entry for each sample, or are named like a list of indices."""
    found = {}
    for number, holder in enumerate(holders(dataset)):
        has_epoch = hasattr(holder, "set_epoch") or hasattr(dataset, "set_epoch")
        for attribute, values in _lists_in(holder):
            with suppress(Exception):  # a guess must not end a job, whatever the list holds
                if glimpse := _glimpse(holder, attribute, values, has_epoch, only_naming):
                    found[number, attribute] = glimpse
    return found


def holders(dataset: Any) -> Iterator[Any]:
    """The dataset and the first of those that it wraps."""
    return itertools.islice(_wrapped_in(dataset), _MOST_HOLDERS)


def _wrapped_in(dataset: Any) -> Iterator[Any]:
    yield dataset
    members = getattr(dataset, "__dict__", {})
    for inner in dataset.datasets if isinstance(dataset, ConcatDataset) else [members.get("dataset")]:
        if inner is not None:
            yield from _wrapped_in(inner)


def _glimpse(holder: Any, attribute: str, values: Any, has_epoch: bool, only_naming: bool) -> Glimpse | None:
    has_indices = bool(_INDICES.search(attribute))
    if not (has_indices or len(values) == len(holder)) or not (first := _plain(values[0])):
        return None
    has_text = isinstance(first[0], str)
    is_naming = has_text or (has_indices and isinstance(first[0], int))
    if only_naming and not is_naming:
        return None
    count = min(len(values), _MOST_ENTRIES)
    entries = [_plain(values[place * len(values) // count]) for place in range(count)]
    names = [str(entry[0]) for entry in entries if entry]  # the other fields may be ones that loading changes
    folder = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (they need not be paths)
    is_data = values is holder or isinstance(holder, TensorDataset) or (len(first) > 1 and not has_indices)
    return Glimpse(
        name=f"{type(holder).__name__}{attribute and '.'}{attribute}",
        entries=_hashed(len(values), entries),
        names=_hashed(len(values), [name[folder:] for name in names]) if is_naming else None,
        is_telling=has_text or is_data,
        may_follow_epoch=has_epoch,
    )


def _hashed(*values: Any) -> str:
    return xxh3_64_hexdigest(ascii(values).encode())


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
    """The entry's first few numbers and texts."""
    if isinstance(entry, str | os.PathLike):
        return [str(entry)[-300:]]
    if isinstance(entry, np.generic):
        return [entry.item()]
    if isinstance(entry, int | float):
        return [entry]
    if _is_array(entry):
        size = math.prod(entry.shape)
        places = np.linspace(0, size, min(size, _MOST_FIELDS), endpoint=False, dtype=int)
        fields = entry[np.unravel_index(places, tuple(entry.shape))].tolist() if entry.ndim else [entry.item()]
    elif type(entry) is dict:
        fields = list(entry.values())[:_MOST_FIELDS]
    else:
        fields = entry[:_MOST_FIELDS] if type(entry) in (list, tuple) else ()
    return [one for field in fields for one in _plain(field, depth - 1)] if depth else []


def listing_of(dataset: Any) -> str | None:
    """One hash of the lists that name its samples, for a state and an attempt. So it is part of the format."""
    names = [one.names for one in glimpses(dataset, only_naming=True).values() if not one.may_follow_epoch]
    return _hashed(*names) if names else None
