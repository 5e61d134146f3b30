"""The rows of a batch that a stream has put together itself."""

import copy
import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

from ledger.samples.fields import fields_of

_ARRAYS = torch.Tensor, np.ndarray
_DEEPEST = 4


def _arrays_in(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    if isinstance(value, _ARRAYS):
        yield value
    elif depth:
        for field in (fields_of(value) or {}).values():
            yield from _arrays_in(field, depth - 1)


def row_count(batch: Any) -> int | None:
    """The length of its first array that has rows. A flat one may be a single sequence of tokens."""
    first = next((array for array in _arrays_in(batch) if array.ndim > 1), None)
    if first is None:
        return None
    return first.size(0) if isinstance(first, torch.Tensor) else len(first)  # a nested tensor has no `len`


def with_rows(batch: Any, count: int, places: list[int]) -> Any:
    """The batch of `count` samples, made from the rows at those places. None unless it clearly has such rows.

    If another dimension has that size too, an array may be one of positions, or have time as its first dimension.
    """
    is_clear = all(array.shape[0] == count not in array.shape[1:2] for array in _arrays_in(batch) if array.ndim)
    taken = _taken(batch, count, places) if is_clear else batch
    return None if taken is batch else taken


def _taken(value: Any, count: int, places: list[int]) -> Any:
    """The very same object, if nothing in it has rows."""
    if isinstance(value, _ARRAYS):
        return value[places] if value.ndim else value
    fields = fields_of(value) or {}
    taken = {name: _taken(field, count, places) for name, field in fields.items()}
    if all(taken[name] is field for name, field in fields.items()):
        is_column = type(value) in (list, tuple) and len(value) == count
        return type(value)(value[at] for at in places) if is_column else value
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **taken)  # type: ignore[type-var]
    if isinstance(value, MutableMapping):
        (value := copy.copy(value)).update(taken)
        return value
    return type(value)(*taken.values()) if hasattr(value, "_fields") else type(value)(taken.values())
