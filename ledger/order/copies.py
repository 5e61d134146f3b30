"""Copying a sampler, so that it can be tried out without being changed."""

import copy
import io
import random
from collections import deque
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

_DEEPEST = 6


class CannotCopy(Exception):
    """The sampler holds a running iterator, such as a generator. Whatever a copy took from it would be gone."""


def detached(sampler: Any) -> Any:
    """A copy with its own generators, lists and inner samplers. It shares the dataset."""
    return _object(sampler, _DEEPEST, {})


def can_copy(sampler: Any) -> bool:
    try:
        detached(sampler)
    except CannotCopy:
        return False
    return True


def _object(one: Any, depth: int, made: dict[int, Any]) -> Any:
    made[id(one)] = clone = copy.copy(one)
    for name, value in list(getattr(clone, "__dict__", {}).items()):
        if name not in ("dataset", "data_source"):
            vars(clone)[name] = _copied(value, depth - 1, made)
    return clone


def _copied(value: Any, depth: int, made: dict[int, Any]) -> Any:
    if id(value) not in made:
        made[id(value)] = _copy(value, depth, made)
    return made[id(value)]


def _copy(value: Any, depth: int, made: dict[int, Any]) -> Any:
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        return value if isinstance(value, random.SystemRandom) else copy.deepcopy(value)
    if isinstance(value, torch.Generator):
        return value if value is torch.default_generator else value.clone_state()
    if type(value) is np.ndarray:
        return value.copy()
    if type(value) is torch.Tensor:
        return value.detach().clone()
    if depth and isinstance(value, dict) and not _is_flat(value.values()):
        clone = copy.copy(value)
        clone.update({key: _copied(inner, depth - 1, made) for key, inner in value.items()})
        return clone
    if depth and type(value) in (list, tuple) and not _is_flat(value):
        return type(value)(_copied(inner, depth - 1, made) for inner in value)
    if isinstance(value, list | set | deque | dict):
        return copy.copy(value)
    if depth and (_is_sampler(value) or _is_small_helper(value)):
        return _object(value, depth, made)
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        raise CannotCopy
    return value


def _is_flat(values: Iterable[Any]) -> bool:
    """Judged by the first value, since a list of indices can have millions."""
    first = next(iter(values), 0)
    return isinstance(first, int | float | str | np.generic) or (type(first) is tuple and _is_flat(first))


def _is_small_helper(value: Any) -> bool:
    """Whether it is an object with only numbers and generators, as one that holds a sampler's counts is."""
    members = getattr(value, "__dict__", None)
    simple = int | float | str | None | random.Random | np.random.Generator | np.random.RandomState | torch.Generator
    is_object = isinstance(members, dict) and not callable(value) and not isinstance(value, Enum)
    return is_object and bool(members) and all(isinstance(one, simple) for one in vars(value).values())


def counters(sampler: Any, depth: int = 3) -> list[int]:
    """The whole numbers that it and its helpers hold."""
    found = []
    for name, value in getattr(sampler, "__dict__", {}).items():
        if type(value) is int:
            found.append(value)
        elif depth and name not in ("dataset", "data_source") and (_is_sampler(value) or _is_small_helper(value)):
            found += counters(value, depth - 1)
    return found


def _is_sampler(value: Any) -> bool:
    """Whether it is an object of the user's that gives indices, and neither a dataset nor a file."""
    iterates = isinstance(value, Iterable) and hasattr(value, "__dict__") and not hasattr(value, "__getitem__")
    return isinstance(value, Sampler) or (iterates and not isinstance(value, io.IOBase | type))
