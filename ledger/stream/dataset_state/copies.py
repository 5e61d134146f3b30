"""Copies of an attribute's value, to tell later whether it has changed and to put it back."""

import ctypes
import multiprocessing.sharedctypes
import os
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, NamedTuple

import numpy as np
import torch

CONTAINERS = frozenset((list, dict, set, deque, defaultdict, Counter, OrderedDict))
"""What `put_back` fills again in place."""
LONGEST = 200_000
"""A longer collection or array holds the data, and is not followed."""

_WIDEST_NESTED = 64
_SINGLE = type(None), int, float, str, bytes, np.generic, os.PathLike
_ARRAYS = np.ndarray, torch.Tensor


class Opaque(NamedTuple):
    """Stands for a value that is not followed, such as an open file."""

    identity: int


def shared_number(value: Any) -> int | None:
    """The whole number that it holds in shared memory, if it does."""
    kind = type(value)
    if kind is torch.Tensor:
        is_one = value.numel() == 1 and value.is_cpu and value.is_shared()
        number = value.item() if is_one else None
    elif issubclass(kind, ctypes.c_int | ctypes.c_long | multiprocessing.sharedctypes.Synchronized):
        number = value.value
    else:
        return None
    return number if type(number) is int else None


def size_of(value: Any) -> int:
    kind = type(value)
    if kind in _ARRAYS:
        return int(value.size if kind is np.ndarray else value.numel())
    return len(value) if kind in CONTAINERS else 0


def copy_of(value: Any, depth: int = 2) -> Any:
    kind = type(value)
    if issubclass(kind, _SINGLE):
        return value
    if (number := shared_number(value)) is not None:
        return number
    if size_of(value) > LONGEST or not _looks_plain(value):
        return Opaque(id(value))
    if kind in _ARRAYS:
        return value.copy() if kind is np.ndarray else value.clone()
    if kind not in CONTAINERS:
        return value
    copy = value.copy()
    if depth and kind is not set and len(copy) <= _WIDEST_NESTED:
        for key, item in list(copy.items() if isinstance(copy, dict) else enumerate(copy)):
            if type(item) in CONTAINERS and type(inner := copy_of(item, depth - 1)) is not Opaque:
                copy[key] = inner
    return copy


def _looks_plain(value: Any, depth: int = 3) -> bool:
    """A collection is judged by its first item."""
    kind = type(value)
    if kind in CONTAINERS or issubclass(kind, tuple):
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return not depth or _looks_plain(first, depth - 1)
    if kind is torch.Tensor:
        return bool(value.is_cpu and not (value.requires_grad or value.is_nested) and value.layout is torch.strided)
    return kind is np.ndarray or issubclass(kind, _SINGLE)


def is_same(value: Any, copy: Any) -> bool:
    if value is copy:
        return True
    if type(copy) is Opaque:
        return value == copy if type(value) is Opaque else id(value) == copy.identity
    if (number := shared_number(value)) is not None:
        return type(copy) is int and number == copy
    if type(value) is not type(copy):
        return False
    try:
        if type(value) in _ARRAYS:
            return bool(value.shape == copy.shape and ((value == copy) | (value != value)).all())
        return bool(value == copy)
    except (ValueError, TypeError, RuntimeError):  # they hold different arrays
        return False


def put_back(value: Any, content: Any) -> Any:
    """What an attribute is to hold. `value` is filled in place if it can be, since others may hold it too."""
    kind = type(value)
    if kind in CONTAINERS and type(content) in CONTAINERS and isinstance(value, dict) == isinstance(content, dict):
        value.clear()
        value.update(content) if isinstance(value, dict | set) else value.extend(content)
    elif type(content) is int and shared_number(value) is not None:
        value.fill_(content) if kind is torch.Tensor else setattr(value, "value", content)
    elif kind in _ARRAYS and type(content) is kind and (value.shape, value.dtype) == (content.shape, content.dtype):
        if kind is np.ndarray and not value.flags.writeable:
            return content
        value[...] = content
    else:
        return content
    return value
