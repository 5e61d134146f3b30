"""A summary of what a sampler holds, which shows whether running it has changed it."""

import io
import itertools
import random
from collections import deque
from collections.abc import Collection, Hashable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from ledger.errors import if_possible, pass_on_if_signalled

_DEEPEST, _MOST_ITEMS = 6, 4096
"""Of a collection, so many items are looked at. Those within it share that number."""
_CODE = type | FunctionType | MethodType | ModuleType | random.SystemRandom
_DATA = int, str, list, tuple, set, dict, deque, np.ndarray, torch.Tensor, torch.Generator, random.Random


class Members(NamedTuple):
    """Two of these are equal if nothing is seen to have changed."""

    by_name: dict[str, Hashable]
    """A whole number stands for itself. The attributes of an object that it holds have names such as `inner.epoch`."""
    has_iterator: bool
    """Whether it holds a running iterator, whose place cannot be seen."""


def members_of(sampler: Any, dataset: Any) -> Members:
    walk = _Walk({id(sampler), id(dataset)})
    return Members(dict(walk.named(sampler, "", _DEEPEST)), walk.has_iterator)


def _attributes(value: Any) -> dict[str, Any]:
    slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
    return {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))


class _Walk:
    def __init__(self, left_out: set[int]) -> None:
        self._left_out, self.has_iterator = left_out, False

    def named(self, owner: Any, prefix: str, depth: int) -> Iterator[tuple[str, Hashable]]:
        for name, value in _attributes(owner).items():
            if depth > 1 and self._is_part(value):
                self._left_out.add(id(value))
                yield from self.named(value, f"{prefix}{name}.", depth - 1)
            else:
                yield prefix + name, self.summary(value, depth, _MOST_ITEMS)

    def _is_part(self, value: Any) -> bool:
        """Whether it is an object whose attributes count as the sampler's own."""
        with if_possible():
            return hasattr(value, "__dict__") and not self._is_left_out(value) and not isinstance(value, _DATA)
        return False

    def _is_left_out(self, value: Any) -> bool:
        return id(value) in self._left_out or isinstance(value, Dataset | io.IOBase | _CODE)

    def summary(self, value: Any, depth: int, most: int) -> Hashable:
        """What cannot be read, such as a lazy parameter, counts as unchanged. The plain loader never looks at it."""
        try:
            if value is None or isinstance(value, int | str | bytes):
                return value
            if isinstance(value, float | np.generic):
                return repr(value)
            if not depth or self._is_left_out(value):
                return ()
            if isinstance(value, torch.Generator | random.Random | np.random.Generator | np.random.RandomState):
                return _state_of(value)
            if isinstance(value, np.ndarray | torch.Tensor):
                return _some_numbers(value, most)
            if isinstance(value, list | tuple | set | dict | deque):
                return len(value), self._some_items(value.items() if isinstance(value, dict) else value, depth, most)
            self.has_iterator |= isinstance(value, Iterator) and not hasattr(value, "__dict__")
            return self._some_items(_attributes(value).items(), depth, most)
        except Exception as error:
            pass_on_if_signalled(error)
            return ()

    def _some_items(self, values: Collection[Any], depth: int, most: int) -> Hashable:
        every = len(values) // most + 1
        some = values[::every] if isinstance(values, list | tuple) else list(itertools.islice(values, most))
        if all(type(item) is int for item in some):
            return tuple(some)
        each = max(2, most // len(some))
        is_pairs = isinstance(values, type({}.items()))
        return tuple(self.summary(item[1] if is_pairs else item, depth - 1, each) for item in some)


def _state_of(generator: torch.Generator | random.Random | np.random.Generator | np.random.RandomState) -> Hashable:
    if isinstance(generator, torch.Generator):
        return () if generator is torch.default_generator else generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    return repr(
        generator.get_state() if isinstance(generator, np.random.RandomState) else generator.bit_generator.state
    )


def _some_numbers(array: np.ndarray | torch.Tensor, most: int) -> Hashable:
    if isinstance(array, torch.Tensor) and (not array.is_cpu or array.layout != torch.strided):
        return tuple(array.shape), array._version  # noqa: SLF001 (reading it would wait for the GPU)
    flat = array.reshape(-1) if isinstance(array, torch.Tensor) else np.asarray(array).flat
    return tuple(array.shape), repr(flat[:: len(flat) // most + 1].tolist())
