"""The random generators that a dataset and its transforms hold, as those of albumentations and MONAI do."""

import functools
import itertools
import logging
import pickle
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from xxhash import xxh3_64_intdigest

from ledger.errors import warn
from ledger.format.sampling import Sampling
from ledger.order import seeds
from ledger.randomness.generators import GLOBALS
from ledger.samples.parts import part_with, parts_of

FoundGenerator = tuple[int, Any]
"""The hash of a path, and the generator there."""

_DEEPEST = 12
_WIDEST = 64
_MANY = 200
_MOST_OBJECTS = 20_000
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_NOT_ENTERED = (
    str,
    bytes,
    int,
    float,
    np.ndarray,
    np.generic,
    torch.Tensor,
    DataLoader,
    types.ModuleType,
    logging.Logger,
)


class GeneratorFinder:
    """Finds the generators that loading some samples may draw from, by a walk through attributes and containers."""

    def __init__(self, dataset: Any, collate: Any, will_seed: bool = True) -> None:
        self._dataset, self.is_split = dataset, len(parts_of(dataset)) > 1
        self._by_part: dict[int, list[FoundGenerator]] = {}
        self._common = _found(collate=collate) + ([] if self.is_split else _found(dataset=parts_of(dataset)[0]))
        if will_seed and len(self._common) > _MANY:
            warn(
                f"The dataset holds {len(self._common):,} random generators, and seeding each for every batch is slow. "
                'Let them share one, put its parts in a ConcatDataset, or pass seeding="off".'
            )

    def for_samples(self, items: list[Any]) -> "HeldGenerators | None":
        """Of a `ConcatDataset`, which may have thousands of parts, only the parts with those samples count."""
        found = self._common
        if self.is_split:
            parts = {id(part): part for part in (part_with(self._dataset, item) for item in items)}
            for key in parts.keys() - self._by_part.keys():
                self._by_part[key] = _found(dataset=parts[key])
            # Parts that are built alike have their generators at the same paths.
            found = found + [
                (path ^ at, generator) for at, key in enumerate(parts) for path, generator in self._by_part[key]
            ]
        return HeldGenerators(list({id(entry[1]): entry for entry in found}.values())) if found else None


def sampling_of_stream(dataset: Any, workers: int) -> Sampling:
    """A stream means its epochs to differ if it holds a generator, or has the settings of torch's sampler for that."""
    settings = own_attributes(dataset)
    has_epoch = hasattr(type(dataset), "set_epoch") and type(settings.get("epoch")) is int
    if type(shuffles := settings.get("shuffle")) is not bool:
        shuffles = has_epoch or type(settings.get("seed")) is int or bool(_found(dataset=dataset)) or None
    return Sampling(shuffles=shuffles, workers=workers)


def _found(**roots: Any) -> list[FoundGenerator]:
    return [
        (xxh3_64_intdigest(ascii(path).encode()) >> 1, generator)
        for path, generator in walk(roots)
        if is_held_generator(generator)
    ]


class HeldGenerators(NamedTuple):
    """Each is seeded in place, by the path at which it was found, which is the same in every process. Released runs
    depend on that."""

    found: list[FoundGenerator]

    def seed(self, seed: int) -> None:
        for path, generator in self.found:
            own = seeds.derive(seed, seeds.HELD, path)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            elif isinstance(generator, torch.Generator):
                generator.manual_seed(own)
            else:
                generator.seed(own & 0xFFFFFFFF if isinstance(generator, np.random.RandomState) else own)

    def save(self) -> list[Any]:
        return [state_of(generator) for _, generator in self.found]

    def restore(self, states: list[Any]) -> None:
        for (_, generator), state in zip(self.found, states, strict=True):
            set_state(generator, state)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def state_mark(generator: Any) -> bytes:
    """A value that changes when it is drawn from or seeded."""
    state = state_of(generator)
    return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)


def is_held_generator(generator: Any) -> bool:
    """Whether it is a generator that can be seeded, and none of the global ones."""
    if not issubclass(type(generator), _GENERATORS) or any(generator is known for known in GLOBALS):
        return False
    if isinstance(generator, np.random.RandomState):
        return "MT19937" in str(generator)
    return not isinstance(generator, random.SystemRandom)


def walk(roots: dict[str, Any]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """The objects within reach, with their paths. Breadth first, so that the limits cut off what is furthest away."""
    waiting: deque[tuple[tuple[Any, ...], Any]] = deque(((name,), root) for name, root in roots.items())
    visited: dict[int, Any] = {}
    while waiting and len(visited) < _MOST_OBJECTS:
        path, owner = waiting.popleft()
        if id(owner) in visited:
            continue
        visited[id(owner)] = owner
        yield path, owner
        if len(path) <= _DEEPEST and not issubclass(type(owner), _GENERATORS):
            inner = ((name, value) for name, value in _members(owner) if not issubclass(type(value), _NOT_ENTERED))
            waiting.extend(((*path, name), value) for name, value in inner if value is not None)


def _members(owner: Any) -> Iterable[tuple[Any, Any]]:
    """What an object holds. None of the user's code runs, since a dataset may load a sample when it is indexed."""
    kind = type(owner)
    if kind is types.MethodType:
        return [("self", owner.__self__)]
    if kind is types.FunctionType:
        return _used_by(owner)
    if issubclass(kind, type):
        return ()
    found: list[tuple[Any, Any]] = []
    if issubclass(kind, functools.partial):
        found += [("func", owner.func), ("args", owner.args), ("keywords", owner.keywords)]
    for base in list, tuple:
        if issubclass(kind, base):
            items = base.__iter__(owner)
            first = list(itertools.islice(items, _WIDEST))
            # A long list holds samples, unless it holds the parts of a ConcatDataset.
            found += enumerate([*first, *items] if first and issubclass(type(first[0]), Dataset) else first)
    if issubclass(kind, dict):
        entries = enumerate(itertools.islice(dict.items(owner), _WIDEST))
        found += ((key if type(key) is str else at, value) for at, (key, value) in entries)
    return [*found, *_attributes(owner).items()]


def _attributes(owner: Any) -> dict[str, Any]:
    found = {}
    for base in reversed(type(owner).__mro__):
        for name, value in vars(base).items() if base.__module__ != "builtins" else ():
            if issubclass(type(value), _GENERATORS):  # MONAI's default generator is a class attribute
                found[name] = value
            elif type(value) is types.MemberDescriptorType and not name.startswith("__"):  # a slot
                with suppress(AttributeError):  # it is empty, and `getattr` would go on to the user's `__getattr__`
                    found[name] = value.__get__(owner)
            elif name in ("__getitem__", "__call__") and type(value) is types.FunctionType:
                found[name] = value
    return found | own_attributes(owner)


def own_attributes(owner: Any) -> dict[str, Any]:
    """Its `__dict__`, without a call of the user's `__getattr__`."""
    has_them = type(owner).__dictoffset__ and not issubclass(type(owner), type)
    return object.__getattribute__(owner, "__dict__") if has_them else {}


def enclosed_by(function: types.FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable is not assigned yet
            found[name] = cell.cell_contents
    return found


def _used_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """What a function has closed over, and the global generators and transforms that it names."""
    yield from enclosed_by(function).items()
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if issubclass(type(value), _GENERATORS) or (callable(value) and type(value) is not types.FunctionType):
            yield name, value
