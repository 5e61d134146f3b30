"""Which attributes of an object with a `state_dict` can carry its place from one pass to the next.

Numbers, text and collections are followed. An attribute that is None or unset at first is not: it often says what this
process has opened, and would mislead another. If such a one looks like a cursor, a resume warns of it instead.
"""

import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

import numpy as np
import torch

from ledger.stream.attributes import CONTAINERS, has_state

LONGEST = 200_000
"""A longer collection holds the data, and is not followed."""

_LONGEST_PLACE = 64
_WITHOUT_CURSORS = "datasets", "torch", "torchaudio", "torchdata", "torchvision"
"""Packages whose objects have a `state_dict`, and attributes that say nothing about the next pass and can be large."""


def may_have_them(one: Any) -> bool:
    return has_state(one) and _is_users(type(one))


def _is_users(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _WITHOUT_CURSORS


def is_followed(value: Any) -> bool:
    if type(value) in CONTAINERS:
        return len(value) <= LONGEST
    return _is_single(value) or (type(value) is tuple and _is_short_row(value))


def _is_single(value: Any) -> bool:
    return type(value) in (int, float, str) or issubclass(type(value), np.integer | np.floating)


def _is_short_row(value: tuple[Any, ...]) -> bool:
    return 0 < len(value) <= _LONGEST_PLACE and all(one is None or _is_single(one) for one in value)


def as_place(value: Any) -> str:
    """The value as text, if it is small enough to be a cursor. Otherwise that is empty."""
    is_array = type(value) is np.ndarray or (type(value) is torch.Tensor and value.is_cpu)
    if is_array and np.prod(value.shape) <= _LONGEST_PLACE:
        return str(value)
    is_place = _is_single(value) or (issubclass(type(value), tuple) and _is_short_row(value))
    return repr(value)[:1000] if is_place else ""


def named_by_state(one: Any) -> set[str]:
    """The names in the code of its `state_dict`, which is not run."""
    methods = (vars(kind).get("state_dict") for kind in type(one).__mro__ if _is_users(kind))
    functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    return {name for function in functions for name in _names_in(getattr(function, "__code__", None))}


def _names_in(code: Any) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:  # such as a comprehension, or the name in a call of `getattr`
            yield from [constant] if type(constant) is str and constant.isidentifier() else _names_in(constant)
