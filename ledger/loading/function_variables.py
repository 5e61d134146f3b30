"""The global and enclosed variables that a function of the user's works with."""

import functools
import math
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from ledger.samples.fields import array_of
from ledger.samples.held_generators import enclosed_by, is_held_generator, own_attributes, walk

_MOST_FUNCTIONS = _GLANCE = 64


def _variables_of(function: Any) -> dict[str, Any]:
    """By name. Those of the functions that it calls count too, unless those are a library's."""
    found: dict[str, Any] = {}
    functions = list(filter(None, [_inner(function)]))
    for one in functions:
        named = {name: one.__globals__[name] for name in _names_in(one.__code__) if name in one.__globals__}
        for name, value in (named | enclosed_by(one)).items():
            if not isinstance(value, FunctionType | ModuleType | type):
                found[f"{one.__name__} {name}"] = value
            called = _inner(value)
            is_users = called is not None and "site-packages" not in called.__code__.co_filename
            if called and is_users and called not in functions and len(functions) < _MOST_FUNCTIONS:
                functions.append(called)
    return found


def _inner(value: Any) -> FunctionType | None:
    while type(value) in (functools.partial, MethodType):
        value = value.func if type(value) is functools.partial else value.__func__
    while type(value) is FunctionType and hasattr(value, "__wrapped__"):  # as under `torch.no_grad`
        value = value.__wrapped__
    return value if type(value) is FunctionType else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _within_reach(function: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    return walk({"function": function, **_variables_of(function)})


def generators_of(function: Any) -> dict[str, Any]:
    """The random generators that it can reach, by their paths."""
    return {" ".join(map(str, path)): held for path, held in _within_reach(function) if is_held_generator(held)}


class Glance:
    """What a function's variables hold at one moment, and the attributes of the objects that it can reach."""

    def __init__(self, function: Any) -> None:
        self._function, self._values = function, list(_variables_of(function).values())
        for _, owner in _within_reach(function):
            self._values += [owner, *own_attributes(owner).values()] if type(owner) is not FunctionType else []
        self._contents = [content for value in self._values for content in _contents_of(value)]

    def shows_change(self) -> bool:
        """Whether anything differs by now. What is taken from an iterator does not show, so one counts as changed."""
        now = Glance(self._function)
        held, now_held = ([*map(id, glance._values), *glance._contents] for glance in (self, now))  # noqa: SLF001
        return held != now_held or any(issubclass(type(value), Iterator) for value in self._values)


def _contents_of(value: Any) -> list[Any]:
    """Enough to see that it has changed in place."""
    if type(value) in (dict, list, deque):
        items = value.values() if type(value) is dict else value
        ends = [item for _, *both in zip(range(_GLANCE), items, reversed(items), strict=False) for item in both]
        return [len(value), *(item if type(item) in (int, float, str) else id(item) for item in ends)]
    is_small = type(value) in (np.ndarray, torch.Tensor) and math.prod(value.shape) <= _GLANCE
    return [array.tobytes()] if is_small and (array := array_of(value)) is not None else []
