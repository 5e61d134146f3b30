"""Telling whether `collate_fn` has put the samples in another order, as by sorting them, or has left some out.

It is not called a second time to find out, since it may count its calls. Instead, the samples' lengths, labels and
first tokens are looked for in the batch.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
import torch

from ledger.samples.fields import fields_of

_MOST_FIELDS, _MOST_TOKENS = 16, 8
Verdict = Literal["reordered", "thinned"]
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


def what_became_of(traits: list[Trait], batch: Any) -> Verdict | None:
    """None if the batch has a trait as the samples had it, or has none of them."""
    verdicts: set[Verdict] = set()
    for field, trait in itertools.product(_fields(batch, len(traits[0])) if traits else (), traits):
        rows = [row[: len(trait[0])] for row in field]
        if rows == trait:
            return None
        if len(set(rows)) > 2 and Counter(rows) <= Counter(trait):
            verdicts.add("reordered" if len(rows) == len(trait) else "thinned")
    return min(verdicts, default=None)


def _fields(batch: Any, count: int) -> list[Trait]:
    """The first numbers in each row of each field. If the batch is a list of batches, their fields are joined too."""

    def of(part: Any) -> list[Trait]:
        arrays = (np.asarray(one) for one in _leaves(part) if _is_numbers(one) and np.ndim(one) in (1, 2))
        rows = (one.reshape(len(one), -1)[:, :_MOST_TOKENS] for one in arrays if 0 < len(one) <= count)
        return [list(map(tuple, one.tolist())) for one in rows]

    is_nested = type(batch) is list and len(batch) < count and all(isinstance(one, tuple | dict) for one in batch)
    if not is_nested:
        return of(batch)
    return [list(itertools.chain(*parts)) for parts in zip(*map(of, batch), strict=False)]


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
