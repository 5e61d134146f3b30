"""What a stream's order depends on besides its code and its files: generators, epoch counters, shuffled lists, and the
plain attributes of whatever has a `state_dict`, such as a cursor that goes on from one pass to the next.

They are noted as a pass starts, and put back before the pass is read again. Each is named by the path at which it was
found in the dataset, which is the same in every process.
"""

import base64
import copy
import ctypes
import os
import pickle
import re
import zlib
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch

from ledger.format.bookmarks import Values, damaged
from ledger.order import generators, plain_data
from ledger.samples.held_generators import is_held_generator, own_attributes, set_state, state_of, walk
from ledger.stream import cursors
from ledger.stream.attributes import put_back

Baseline = dict[str, Any]
"""The counters and lists as the loader was made with them. Only a change to one is noted, so that a setting such as
`num_epochs` may differ in the next launch."""

_COUNTER = re.compile("epoch|pass|seed|cycle|round", re.IGNORECASE)
_AS_AT_FIRST = ""
_SHUFFLED = str, int, os.PathLike, tuple


def as_text(value: Any) -> str:
    return base64.b64encode(zlib.compress(msgspec.json.encode(plain_data.to_json(value)), 1)).decode()


def from_text(text: str) -> Any:
    with _from_a_bookmark():
        plain = msgspec.json.decode(zlib.decompress(base64.b64decode(text)))
    return plain_data.from_json(plain)


def _load_globals(values: Values) -> None:
    with _from_a_bookmark():
        generators.load_texts(only_globals(values))


@contextmanager
def _from_a_bookmark() -> Iterator[None]:
    try:
        yield
    except (ValueError, zlib.error, msgspec.DecodeError) as error:
        raise damaged(error) from error


class _Variable(NamedTuple):
    """How to get at one. `mark` is quick, and changes when it does."""

    mark: Callable[[], Any]
    read: Callable[[], str]
    write: Callable[[str], None]


class Variables:
    """Those of one process's copy of a dataset, as it is now."""

    def __init__(self, roots: dict[str, Any], baseline: Baseline, in_worker: bool = False) -> None:
        """A worker leaves the counters in shared memory to the training process."""
        self._all: dict[str, _Variable] = {}
        self._in_shared_memory: dict[str, tuple[Any, int | None]] = {}
        """Those that this worker leaves, each with its number now."""
        for name, owner, attribute in _find(roots):
            if attribute is None:
                self._all[name] = _generator(owner)
            elif name.startswith("unfollowed"):
                if not any(name.replace("unfollowed", kind, 1) in baseline for kind in ("state", "counter")):
                    self._all[name] = _unfollowed(own_attributes(owner), attribute)
            elif in_worker and _shared(value := _attributes(owner)[attribute]):
                self._in_shared_memory[name] = value, _number(value)
            elif name in baseline:
                kind = _shuffled_list if name.startswith("order") else _plain if name.startswith("state") else _counter
                self._all[name] = kind(_attributes(owner), attribute, baseline[name])
        self._marks: dict[str, Any] = {}

    def read(self, with_globals: bool = True) -> Values:
        """All of them. `changes` compares with this moment."""
        self._marks = self._mark_all()
        values = {name: text for name, one in self._all.items() if (text := one.read()) != _AS_AT_FIRST}
        return values | (generators.as_texts() if with_globals else {})

    def changes(self) -> Values:
        names = [name for name, mark in self._mark_all().items() if mark != self._marks[name]]
        return {name: self._all[name].read() for name in names if name in self._all} | generators.as_texts(names)

    def moved_shared_counter(self) -> str | None:
        """In a worker: where the dataset holds a counter in shared memory that has changed since the pass began."""
        moved = (name for name, (value, was) in self._in_shared_memory.items() if _number(value) != was)
        return next((name.removeprefix("counter ") for name in moved), None)

    def _mark_all(self) -> dict[str, Any]:
        return {name: generators.mark(name) for name in generators.NAMES} | {
            name: one.mark() for name, one in self._all.items()
        }

    def write(self, values: Values) -> None:
        """A counter or a list that `values` lacks is put back as it was at first."""
        self.update(dict.fromkeys(self._all, _AS_AT_FIRST) | values)

    def update(self, values: Values) -> None:
        _load_globals(values)
        for name in sorted(values.keys() & self._all.keys(), key=lambda name: values[name] != _AS_AT_FIRST):
            with suppress(ValueError, TypeError, LookupError, RuntimeError):  # it is another now, as the check shows
                self._all[name].write(values[name])


def baseline_of(roots: dict[str, Any]) -> Baseline:
    found = (one for one in _find(roots) if not one[0].startswith("unfollowed"))
    held = ((name, _attributes(owner)[attribute]) for name, owner, attribute in found if attribute)
    return {
        name: _number(value) if name.startswith("counter") else copy.copy(value)
        for name, value in held
        if value is not None
    }


def counters_in(baseline: Baseline) -> dict[str, int]:
    return {name: value for name, value in baseline.items() if name.startswith("counter")}


def only_globals(values: Values) -> Values:
    return {name: text for name, text in values.items() if name in generators.NAMES}


def without_globals(values: Values) -> Values:
    return {name: text for name, text in values.items() if name not in generators.NAMES}


def has_cursor(values: Values) -> bool:
    return any(name.startswith("state") for name in values)


def unfollowed_in(values: Values) -> list[str]:
    """The attributes among them that look like cursors, and cannot be put back."""
    return [name.removeprefix("unfollowed ") for name, text in values.items() if name.startswith("unfollowed") and text]


def epoch_counters(values: Values) -> Values:
    """Those that mean the same on every rank and in every worker."""
    return {name: text for name, text in values.items() if name.startswith("counter") and "seed" not in name.lower()}


def _find(roots: dict[str, Any]) -> Iterator[tuple[str, Any, str | None]]:
    """Each one's name, with a generator itself, or else with the object and the attribute that hold it."""
    for path, one in walk(roots):
        where = ".".join(map(str, path))
        if is_held_generator(one):
            yield f"generator {where}", one, None
            continue
        is_stateful = cursors.may_have_them(one)
        for attribute in sorted(cursors.named_by_state(one)) if is_stateful else ():
            yield f"unfollowed {where}.{attribute}", one, attribute
        for attribute, value in list(_attributes(one).items()) if own_attributes(one) or len(path) == 1 else ():
            if _COUNTER.search(str(attribute)) and _number(value) is not None:
                yield f"counter {where}.{attribute}", one, attribute
            elif is_stateful and (value is None or cursors.is_followed(value)):
                yield f"state {where}.{attribute}", one, attribute
            if type(value) is list and 1 < len(value) <= cursors.LONGEST and isinstance(value[0], _SHUFFLED):
                yield f"order {where}.{attribute}", one, attribute


def _attributes(one: Any) -> MutableMapping[str, Any]:
    """Its own, which are the ones that get written, and then the numbers that its class has as defaults."""
    defaults = {
        name: value for kind in type(one).__mro__[::-1] for name, value in vars(kind).items() if type(value) is int
    }
    return ChainMap(own_attributes(one), defaults)


def _generator(one: Any) -> _Variable:
    def mark() -> bytes:
        state = state_of(one)
        return state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state)

    def write(text: str) -> None:
        if text != _AS_AT_FIRST:
            set_state(one, from_text(text))

    return _Variable(mark, lambda: as_text(state_of(one)), write)


def _shared(value: Any) -> Any:
    """The tensor or the `multiprocessing.Value` that it is, if it is one."""
    if type(value) is torch.Tensor:
        return value.numel() == 1 and value.is_cpu and not value.is_floating_point()
    return isinstance(value, ctypes.c_int | ctypes.c_long) or type(value).__name__ == "Synchronized"


def _number(value: Any) -> int | None:
    if _shared(value):
        value = value.item() if type(value) is torch.Tensor else value.value
    return value if type(value) is int else None


def _counter(attributes: MutableMapping[str, Any], attribute: str, first: int) -> _Variable:
    def now() -> int | None:
        return _number(attributes.get(attribute))

    def write(text: str) -> None:
        value, number = attributes[attribute], int(text or first)
        if not _shared(value):
            attributes[attribute] = number
        elif type(value) is torch.Tensor:
            value.fill_(number)
        else:
            value.value = number

    return _Variable(now, lambda: _AS_AT_FIRST if now() in (first, None) else str(now()), write)


def _plain(attributes: MutableMapping[str, Any], attribute: str, first: Any) -> _Variable:
    def read() -> str:
        with suppress(TypeError, ValueError, LookupError, RuntimeError):  # it holds what is not plain data
            if (now := attributes[attribute]) != first:
                return as_text(list(now) if type(now) is deque else now)
        return _AS_AT_FIRST

    def write(text: str) -> None:
        if text != _AS_AT_FIRST or read() != _AS_AT_FIRST:
            put_back(attributes, attribute, attributes[attribute], from_text(text) if text else first)

    return _Variable(read, read, write)


def _unfollowed(attributes: dict[str, Any], attribute: str) -> _Variable:
    """It is noted only so that a resume can warn of it."""

    def read() -> str:
        return cursors.as_place(attributes.get(attribute))

    return _Variable(read, read, lambda _: None)


def _shuffled_list(attributes: MutableMapping[str, Any], attribute: str, first: list[Any]) -> _Variable:
    """Such as the list of its files, which a stream shuffles in place for each epoch."""

    def order() -> str:
        """Any other change than one of the order is not followed."""
        places: dict[Any, deque[int]] = defaultdict(deque)
        with suppress(TypeError, ValueError, LookupError, RuntimeError):
            if len(now := attributes[attribute]) == len(first) and now != first:
                for at, item in enumerate(first):
                    places[item].append(at)
                return as_text([places[item].popleft() for item in now])
        return _AS_AT_FIRST

    def write(text: str) -> None:
        if text != _AS_AT_FIRST and len(places := from_text(text)) == len(first):
            attributes[attribute][:] = [first[at] for at in places]
        elif order() != _AS_AT_FIRST:
            attributes[attribute][:] = first

    return _Variable(partial(_identities, attributes, attribute), order, write)


def _identities(attributes: MutableMapping[str, Any], attribute: str) -> int:
    items = attributes.get(attribute)
    return hash(tuple(map(id, items[:256]))) if type(items) is list else 0
