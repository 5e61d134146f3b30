"""The global and enclosed variables that a function of the user's works with."""

import contextlib
import functools
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_MOST_FUNCTIONS = _GLANCE = 64


def variables_of(function: Any) -> dict[str, Any]:
    """By name. Those of the functions that it calls count too, unless those are a library's."""
    found: dict[str, Any] = {}
    functions = list(filter(None, [_inner(function)]))
    for one in functions:
        named = {name: one.__globals__[name] for name in _names_in(one.__code__) if name in one.__globals__}
        for name, cell in zip(one.__code__.co_freevars, one.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not assigned yet
                named[name] = cell.cell_contents
        for name, value in named.items():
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


def glance_at(function: Any) -> list[Any]:
    """Their values, and the first and last items of the collections among them."""
    found = list(variables_of(function).values())
    for value in list(found):
        if isinstance(value, dict | list | deque):
            items = value.values() if isinstance(value, dict) else value
            found += (item for _, *ends in zip(range(_GLANCE), items, reversed(items), strict=False) for item in ends)
    return found
