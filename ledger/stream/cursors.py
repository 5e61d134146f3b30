"""Which attributes of an object with a `state_dict` can carry its place from one pass to the next.

Numbers, text and collections always can. A flag, or an attribute that is None or unset at first, often says only that
this process has opened something, and would mislead another. So it counts only if the object's `state_dict` reads it.
"""

import copy
import inspect
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, NoneType
from typing import Any

import numpy as np

from ledger.order import plain_data
from ledger.stream.attributes import has_state

UNSET = ...
"""Stands for an attribute that the object does not have. It is the same object after pickling."""
LONGEST = 200_000
"""A longer collection holds the data, and is not followed."""
COLLECTIONS = list, dict, set, deque, tuple

_LONGEST_COPIED = 4096
_ALWAYS = int, float, str, *COLLECTIONS
_WITHOUT_CURSORS = "datasets", "torch", "torchaudio", "torchdata", "torchvision"
"""Packages whose objects have a `state_dict`, and attributes that say nothing about the next pass and can be large."""


def may_have_them(one: Any) -> bool:
    return has_state(one) and _is_users(type(one))


def _is_users(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _WITHOUT_CURSORS


def read_by_state(one: Any) -> set[str]:
    """The names in the code of its `state_dict`, which is not run."""
    methods = (vars(kind).get("state_dict") for kind in type(one).__mro__ if _is_users(kind))
    functions = (inspect.unwrap(method) for method in methods if inspect.isfunction(method))
    return {name for function in functions for name in _names_in(getattr(function, "__code__", None))}


def _names_in(code: Any) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from code.co_names
        for inner in code.co_consts:
            yield from _names_in(inner)


def is_too_long(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.size > _LONGEST_COPIED
    return type(value) in COLLECTIONS and len(value) > LONGEST


def can_start_as(value: Any, is_read: bool) -> bool:
    """`is_read` says that `state_dict` reads the attribute."""
    return type(value) in _ALWAYS or (is_read and (value is UNSET or _keeps_its_type(value)))


def can_become(value: Any, first: Any) -> bool:
    """Whether that value comes back as it is. A collection that was there at first is filled again in place."""
    return type(value) is type(first) in COLLECTIONS or (_keeps_its_type(value) and not is_too_long(value))


def _keeps_its_type(value: Any) -> bool:
    kinds = NoneType, bool, int, float, str, list, dict, set, tuple, np.ndarray
    return type(value) in kinds or isinstance(value, np.generic)


def copy_of(value: Any, is_read: bool) -> Any:
    """Of what `state_dict` reads, the inner collections are copied too, since the stream may change them in place."""
    if is_read and type(value) in COLLECTIONS and len(value) <= _LONGEST_COPIED:
        with suppress(TypeError, RecursionError):
            plain_data.to_json(value)  # it refuses what may not be safe to copy
            return copy.deepcopy(value)
    return copy.copy(value)


def differs(value: Any, first: Any) -> bool:
    if type(value) is not type(first):
        return True
    if type(value) is not np.ndarray:
        with suppress(ValueError):  # they hold arrays, which have no truth value
            return bool(value != first)
    return bool(plain_data.to_json(value) != plain_data.to_json(first))
