"""Telling whether `collate_fn` has put the samples in another order, as one that sorts them by length does.

It is not called a second time to find out, since it may count its calls. Instead, the samples' lengths, labels and
first tokens are looked for in the batch.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ledger.samples.fields import fields_of

_MOST_FIELDS = _MOST_TOKENS = 8
Trait = list[tuple[Any, ...]]
"""A few numbers for each sample."""


def traits_of(samples: list[Any]) -> list[Trait]:
    """Those that tell at least three samples apart. Take them before collating, which may change the samples."""
    traits: list[Trait] = []
    for column in zip(*(list(_leaves(sample))[:_MOST_FIELDS] for sample in samples), strict=False):
        if all(isinstance(one, int | float | np.number) for one in column):
            traits.append([(float(one),) for one in column])
            continue
        shapes = [getattr(one, "shape", None) or (len(one) if isinstance(one, str | list) else 0,) for one in column]
        traits += [[(size,) for size in sizes] for sizes in zip(*shapes, strict=False)]
        if all(_is_numbers(one) and np.ndim(one) <= 1 for one in column):
            starts = [np.atleast_1d(one)[:_MOST_TOKENS].tolist() for one in column]
            traits.append([tuple(start[: min(map(len, starts))]) for start in starts])
    return [trait for trait in traits if len(set(trait)) > 2]


def is_reordered(traits: list[Trait], batch: Any) -> bool:
    """Whether the batch has a trait in another order, and none in the samples' own."""
    fields = [np.asarray(one) for one in _leaves(batch) if _is_numbers(one) and np.ndim(one) in (1, 2)]
    pairs = [
        (trait, list(map(tuple, field.reshape(len(field), -1)[:, : len(trait[0])].tolist())))
        for trait in traits
        for field in fields
        if len(field) == len(trait)
    ]
    orders = {trait == rows for trait, rows in pairs if Counter(trait) == Counter(rows)}
    return orders == {False}


def _is_numbers(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and not value.requires_grad and value.dtype != torch.bfloat16
    is_list = isinstance(value, list | tuple) and bool(value) and isinstance(value[0], int | float)
    return is_list or isinstance(value, np.ndarray)


def _leaves(value: Any, depth: int = 2) -> Iterator[Any]:
    is_list_of_numbers = isinstance(value, list) and _is_numbers(value)
    if not depth or is_list_of_numbers or (fields := fields_of(value)) is None:
        yield value
        return
    if _is_numbers(value):  # a tuple, such as the lengths that `zip` gives
        yield value
    for field in list(fields.values())[:_MOST_FIELDS]:
        yield from _leaves(field, depth - 1)
