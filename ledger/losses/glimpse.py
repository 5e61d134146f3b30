"""What is kept of a batch until its backward pass: copies of the arrays that may be a loss function's target."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ledger.samples.fields import array_of, stored_fields_of

Array = TypeVar("Array", np.ndarray, torch.Tensor)
_MOST_FIELDS, _DEEPEST = 16, 3
_WHOLE, _MOST_TOKENS, _COLUMNS = 1 << 16, 1 << 21, 64
POSITIONS = "position_ids"
"""Transformers' name for each token's place in its sequence. It shows where a pack's sequences begin."""


class Glimpse(NamedTuple):
    """Of one batch."""

    whole: dict[Any, np.ndarray]
    thinned: dict[Any, np.ndarray]
    """Of the large ones, a few values of each row."""

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in (*self.whole.values(), *self.thinned.values()))


def is_kept_whole(shape: tuple[int, ...], is_integer: bool) -> bool:
    are_tokens = is_integer and sum(size > 1 for size in shape) <= 2
    return math.prod(shape) <= (_MOST_TOKENS if are_tokens else _WHOLE)


def thinned(array: Array) -> Array:
    rows = array.reshape(len(array), -1)
    return rows[:, :: rows.shape[1] // _COLUMNS | 1]


def glimpse_of(batch: Any, only: Any = None) -> Glimpse:
    """`only` is the path of the array that has been the target so far."""
    found = Glimpse({}, {})
    for path, value in itertools.islice(_arrays_in(batch, (), _DEEPEST), _MOST_FIELDS):
        if only not in (None, path) and path[-1:] != (POSITIONS,):
            continue
        if (array := array_of(value)) is not None and array.ndim and array.size and array.dtype.kind in "biuf":
            if is_kept_whole(array.shape, array.dtype.kind != "f"):
                found.whole[path] = array.copy()
            else:
                found.thinned[path] = thinned(array).copy()
    return found


def _arrays_in(value: Any, path: tuple[Any, ...], depth: int) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield path, value
    elif depth and not isinstance(value, str | bytes | int | float):
        fields = enumerate(value) if type(value) in (list, tuple) else (stored_fields_of(value) or {}).items()
        for name, field in itertools.islice(fields, _MOST_FIELDS):
            yield from _arrays_in(field, (*path, name), depth - 1)
