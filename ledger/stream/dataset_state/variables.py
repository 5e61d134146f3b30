"""What a stream's order depends on besides its code and its files: its generators, and what its passes have changed.

They are noted as a pass starts, and put back before the pass is read again. An attribute belongs to the stream if it
has changed while the stream was being read. One that has changed at another time is the job's.
"""

import operator
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils.data import IterableDataset

from ledger.format.bookmarks import Values
from ledger.randomness import generators
from ledger.samples.held_generators import is_held_generator, own_attributes, set_state, state_mark, state_of, walk
from ledger.stream.dataset_state import snapshots
from ledger.stream.dataset_state.attributes import Attributes, has_state
from ledger.stream.dataset_state.copies import CONTAINERS, Opaque, copy_of, is_same, put_back, shared_number, size_of
from ledger.stream.dataset_state.values import AS_AT_FIRST, SET, as_text, from_text, is_count, load_globals, only

_NEAREST = 32
"""So many objects are looked at between any two batches. A change to the others during a pass is the stream's."""
_MOST_ITEMS = 4_000_000
"""In all the collections and arrays that are followed."""
_ITEMS_FOR_ATTRIBUTE = 128
"""Comparing so many items of a list takes about as long as looking at an attribute."""
_NOT_PLAIN = TypeError, ValueError, LookupError, RuntimeError
_NUMBERS = int, float, bool


class _Unset:
    """The class itself stands for the value of an attribute that is not there."""


@dataclass
class Memory:
    """What one process knows of its copy of a dataset, from pass to pass."""

    first: dict[str, dict[str, Any]]
    """By the path of each object, its attributes as the loader was made with them."""
    own: set[str] = field(default_factory=set)
    """The paths of the attributes that its passes have changed."""
    pointers: set[str] = field(default_factory=set)
    """Those among them that do more than count the passes."""
    has_read: bool = False
    """Whether a pass has come before, so that the next one's start needs the dataset's `state_dict`."""
    forget_load: Callable[[], None] | None = None
    """After a `load_state_dict` for the coming pass: takes back what that alone has changed."""
    loaded: set[str] = field(default_factory=set)
    """The paths of those attributes. They are no settings of the job's."""

    @classmethod
    def of(cls, roots: dict[str, Any]) -> "Memory":
        first, room = dict[str, dict[str, Any]](), _MOST_ITEMS
        for where, owner in _objects(roots):
            if _is_owner(owner):
                first[where] = {}
                for name, value in list(own_attributes(owner).items()):
                    first[where][name] = copy = copy_of(value) if room > 0 or not size_of(value) else Opaque(id(value))
                    room -= size_of(copy)
        return cls(first)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"forget_load": None}

    @property
    def numbers(self) -> dict[str, int]:
        """The whole numbers that the dataset was made with."""
        held = ((f"{where}.{name}", value) for where, some in self.first.items() for name, value in some.items())
        return {f"state {path}": value for path, value in held if type(value) is int and abs(value) < 2**63}

    def take_numbers(self, numbers: dict[str, int]) -> None:
        """Take it that the dataset was made with those."""
        for name in numbers.keys() & self.numbers.keys():
            where, _, attribute = name.removeprefix("state ").rpartition(".")
            self.first[where][attribute] = numbers[name]


class _Attribute(NamedTuple):
    owner: Any
    name: str
    first: Any

    def get(self) -> Any:
        own = own_attributes(self.owner)
        return own[self.name] if self.name in own else _default(self.owner, self.name)

    def set(self, content: Any) -> None:
        own = own_attributes(self.owner)
        if content is _Unset:
            own.pop(self.name, None)
        else:
            own[self.name] = put_back(own.get(self.name), content)

    @property
    def is_changed(self) -> bool:
        return not is_same(self.get(), self.first)

    @property
    def began_empty(self) -> bool:
        return self.first is None or self.first is _Unset or type(self.first) is bool


class Variables:
    """Those of one process's copy of a dataset, as it is now."""

    def __init__(self, roots: dict[str, Any], memory: Memory, in_worker: bool = False) -> None:
        self._memory, self._in_worker = memory, in_worker
        self._generators: dict[str, Any] = {}
        self._owners: dict[str, Any] = {}
        self._stateful: dict[str, Any] = {}
        for where, owner in _objects(roots):
            if is_held_generator(owner):
                self._generators[f"generator {where}"] = owner
            elif where in memory.first and _is_owner(owner):
                self._owners[where] = owner
            is_stream = where == "dataset" or issubclass(type(owner), IterableDataset)
            if (
                is_stream
                and has_state(owner)
                and not any(f"whole {where}".startswith(f"{outer}.") for outer in self._stateful)
            ):
                self._stateful[f"whole {where}"] = owner
        self._nearest = [(where, own_attributes(owner)) for where, owner in list(self._owners.items())[:_NEAREST]]
        self._paused: list[dict[str, Any]] = []
        self._at_start: dict[str, Any] = {}
        self._seen: dict[str, Any] = {}
        """Each attribute as the pass began, or as the job has set it since."""
        self._marks: dict[str, Any] = {}
        self.weight = 0
        """How many items `changes` has to compare."""

    def _attribute(self, where: str, name: str) -> _Attribute:
        owner, first = self._owners[where], self._memory.first[where]
        return _Attribute(owner, name, first[name] if name in first else _default(owner, name))

    def _is_followed_here(self, attribute: _Attribute) -> bool:
        """A worker leaves the numbers in shared memory to the training process."""
        return not self._in_worker or shared_number(attribute.get()) is None

    def _attributes(self) -> dict[str, _Attribute]:
        found = {}
        for where, owner in self._owners.items():
            for name in {**self._memory.first[where], **own_attributes(owner)}:
                if self._is_followed_here(attribute := self._attribute(where, name)):
                    found[f"{where}.{name}"] = attribute
        return found

    # Watching a pass.

    def begin(self) -> None:
        """A pass begins. `changes` compares with this moment."""
        self._at_start = {path: _copy(attribute) for path, attribute in self._attributes().items()}
        self._seen, self._marks = dict(self._at_start), self._mark_generators()
        self.weight = sum(map(size_of, self._at_start.values())) + _ITEMS_FOR_ATTRIBUTE * len(self._at_start)

    def pause(self) -> None:
        """The job has the word, until `go_on`."""
        self._paused = [own.copy() for _, own in self._nearest]

    def go_on(self) -> None:
        paused, self._paused = self._paused, []
        for (where, own), before in zip(self._nearest, paused, strict=False):
            if len(own) != len(before) or not all(map(operator.is_, own.values(), before.values())):
                for name in [name for name, value in own.items() if before.get(name, _Unset) is not value]:
                    attribute, path = self._attribute(where, name), f"{where}.{name}"
                    self._claim(path, attribute, before.get(name, _default(attribute.owner, name)))
                    self._seen[path] = _copy(attribute)

    def _claim(self, path: str, attribute: _Attribute, now: Any) -> None:
        was = self._seen[path] if path in self._seen else _default(attribute.owner, attribute.name)
        if not is_same(now, was):
            self._memory.own.add(path)
            was = 0 if was is None or was is _Unset else was
            if not (type(now) is type(was) is int and abs(now - was) <= 1):
                self._memory.pointers.add(path)

    def look(self) -> None:
        """Note which attributes the pass has changed so far."""
        self.go_on()
        for path, attribute in self._attributes().items():
            self._claim(path, attribute, attribute.get())

    def changes(self) -> Values:
        self.look()
        names = [name for name, mark in self._mark_generators().items() if mark != self._marks[name]]
        values = {name: as_text(state_of(self._generators[name])) for name in names if name in self._generators}
        for path, attribute in self._own().items():
            if not is_same(attribute.get(), self._at_start.get(path, _default(attribute.owner, attribute.name))):
                values |= self._written(path, attribute)
        return values | generators.as_texts(names)

    def _mark_generators(self) -> dict[str, Any]:
        held = {name: state_mark(generator) for name, generator in self._generators.items()}
        return {name: generators.mark(name) for name in generators.NAMES} | held

    # Reading.

    def _own(self) -> dict[str, _Attribute]:
        """A pass that has opened something, such as a file, may say so in an attribute that was empty. That is true of
        this process only. A dataset with a `state_dict` says itself whether a flag is part of its state."""
        own = {path: attribute for path, attribute in self._attributes().items() if self._is_own(path, attribute)}
        has_opened = any(attribute.began_empty and _holds_object(attribute.get()) for attribute in own.values())
        return {
            path: attribute
            for path, attribute in own.items()
            if not (
                attribute.began_empty and (has_opened or (type(attribute.get()) is bool and has_state(attribute.owner)))
            )
        }

    def _is_own(self, path: str, attribute: _Attribute) -> bool:
        return path in self._memory.own or shared_number(attribute.get()) is not None

    def _written(self, path: str, attribute: _Attribute) -> Values:
        """Nothing if it is not plain data."""
        unshuffled = {f"order {path}": AS_AT_FIRST} if type(attribute.first) is list else {}
        if not attribute.is_changed:
            return unshuffled | {f"state {path}": AS_AT_FIRST}
        value = _copy(attribute)
        if type(value) is int and path not in self._memory.pointers:
            return {f"state {path}": str(value)}
        if (order := _order(value, attribute.first)) is not None:
            return {f"state {path}": AS_AT_FIRST, f"order {path}": order}
        with suppress(*_NOT_PLAIN):
            return unshuffled | {f"state {path}": _as_text(value)}
        return {}

    def read(self, with_globals: bool = True) -> Values:
        """All that differs from how the loader was made. The dataset's `state_dict` is not called."""
        loaded = self._memory.loaded if self._memory.forget_load else ()
        values = {name: as_text(state_of(generator)) for name, generator in self._generators.items()}
        for path, attribute in self._own().items():
            values |= self._written(path, attribute)
        for path, attribute in self._attributes().items():
            if not self._is_own(path, attribute) and path not in loaded and attribute.is_changed:
                if type(value := attribute.get()) in _NUMBERS:
                    values[f"{SET}state {path}"] = as_text(value)
                elif (order := _order(value, attribute.first)) is not None:
                    values[f"{SET}order {path}"] = order
        values = {name: text for name, text in values.items() if text != AS_AT_FIRST}
        return values | (generators.as_texts() if with_globals else {})

    def states(self) -> Values:
        found = {name: snapshots.state_of(owner) for name, owner in self._stateful.items()}
        return {name: text for name, text in found.items() if text is not None}

    # Writing.

    def write(self, values: Values) -> None:
        """Put back the stream's own. One that `values` lacks is made as it was at first."""
        lacking = [path for path in self._own() if f"order {path}" not in values]
        self.update({f"state {path}": AS_AT_FIRST for path in lacking} | values)

    def update(self, values: Values) -> None:
        load_globals(values)
        for name in values.keys() & self._generators.keys():
            with suppress(*_NOT_PLAIN):  # it is another now, as the check shows
                set_state(self._generators[name], from_text(values[name]))
        written = only(values, "state ", "order ")
        for name, text in self._put(written).items():
            path = name.partition(" ")[2]
            self._memory.own.add(path)
            if text != AS_AT_FIRST and not is_count(text):
                self._memory.pointers.add(path)

    def lend(self, values: Values) -> Callable[[], None]:
        """Give the job's numbers and lists the values that it had given them then. Returns what gives them back."""
        present = only(self.read(with_globals=False), SET)
        lent = dict.fromkeys(present, AS_AT_FIRST) | only(values, SET)
        self.put_settings(lent)
        return lambda: self.put_settings(dict.fromkeys(lent, AS_AT_FIRST) | present)

    def put_settings(self, values: Values) -> None:
        self._put({name.removeprefix(SET): text for name, text in only(values, SET).items()})

    def _put(self, values: Values) -> Values:
        """Returns those that this dataset has."""
        done = {}
        for name in sorted(values, key=lambda name: values[name] != AS_AT_FIRST):
            kind, _, path = name.partition(" ")
            where, _, attribute = path.rpartition(".")
            if where in self._owners and self._is_followed_here(found := self._attribute(where, attribute)):
                self._put_one(found, kind, values[name])
                done[name] = values[name]
        return done

    @staticmethod
    def _put_one(attribute: _Attribute, kind: str, text: str) -> None:
        with suppress(*_NOT_PLAIN):  # it is another now, as the check shows
            if text == AS_AT_FIRST:
                if attribute.is_changed and type(attribute.first) is not Opaque:
                    attribute.set(attribute.first if attribute.first is _Unset else copy_of(attribute.first))
            elif kind == "state":
                if not _reads_as(attribute.get(), text):  # a running pass may hold a part of it
                    attribute.set(from_text(text))
            elif len(places := from_text(text)) == len(attribute.first):
                attribute.set([attribute.first[at] for at in places])

    def load_states(self, values: Values) -> None:
        """After `write`: load each `state_dict` that the attributes have not brought back.

        Many datasets take a loaded state for the place at which their next iterator starts, although their passes
        start afresh. So one that stands where it stood is left alone.
        """
        due = [(owner, values[name]) for name, owner in self._stateful.items() if name in values]
        self._memory.has_read |= bool(due)
        if due := [(owner, text) for owner, text in due if snapshots.state_of(owner) != text]:
            held = {path: attribute.get() for path, attribute in self._attributes().items()}
            numbers = [(value, number) for value in held.values() if (number := shared_number(value)) is not None]
            attributes = Attributes(self._owners.get("dataset", due[0][0]))
            before = attributes.save()
            for owner, text in due:
                owner.load_state_dict(from_text(text))
            for value, number in numbers:
                put_back(value, number)
            after = attributes.save()
            self._memory.loaded = {
                path for path, attribute in self._attributes().items() if attribute.get() is not held.get(path)
            }
            self._memory.forget_load = lambda: attributes.undo(before, after)

    def keep(self) -> Callable[[], None]:
        """Returns what makes all of them again what they are now, also those that are not plain data."""
        kept = {path: (attribute.get(), _copy(attribute)) for path, attribute in self._attributes().items()}
        states = [(generator, state_of(generator)) for generator in self._generators.values()]

        def restore() -> None:
            for path, attribute in self._attributes().items():
                value, copy = kept.get(path) or (_default(attribute.owner, attribute.name),) * 2
                if is_same(attribute.get(), copy):
                    continue
                if value is _Unset:
                    attribute.set(_Unset)
                else:
                    own_attributes(attribute.owner)[attribute.name] = (
                        value if type(copy) is Opaque else put_back(value, copy)
                    )
            for generator, state in states:
                set_state(generator, state)

        return restore


def _objects(roots: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((".".join(map(str, path)), owner) for path, owner in walk(roots))


def _is_owner(owner: Any) -> bool:
    """Whether its attributes are followed. A model's are the job's, and a queue's or a thread's are this process's."""
    kind = type(owner)
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names and kind is not SimpleNamespace
    is_model = issubclass(kind, torch.nn.Module | torch.optim.Optimizer)
    return issubclass(kind, IterableDataset) or bool(kind.__dictoffset__ and not is_standard and not is_model)


def _default(owner: Any, name: str) -> Any:
    """What its class has for an attribute that it lacks."""
    value = next((vars(kind)[name] for kind in type(owner).__mro__ if name in vars(kind)), _Unset)
    return value if value is None or type(value) in (*_NUMBERS, str, tuple) else _Unset


def _copy(attribute: _Attribute) -> Any:
    value = attribute.get()
    if value is _Unset:
        return value
    return Opaque(id(value)) if type(attribute.first) is Opaque and size_of(value) else copy_of(value)


def _as_text(value: Any) -> str:
    return as_text(list(value) if type(value) is deque else value)


def _reads_as(value: Any, text: str) -> bool:
    with suppress(*_NOT_PLAIN):
        return _as_text(value) == text
    return False


def _holds_object(value: Any) -> bool:
    """Whether it is, or holds, something that a bookmark cannot."""
    if type(value) in CONTAINERS and value:
        return _holds_object(next(iter(value.values() if isinstance(value, dict) else value))) or _is_opaque(value)
    return value is not _Unset and _is_opaque(value)


def _is_opaque(value: Any) -> bool:
    return type(copy_of(value, 0)) is Opaque


def _order(value: Any, first: Any) -> str | None:
    """For a list that has only been shuffled, such as that of a stream's files: where each item was at first."""
    if type(value) is not list or type(first) is not list or len(value) != len(first):
        return None
    places: dict[Any, deque[int]] = defaultdict(deque)
    for key in (lambda item: item), id:  # an item that has no hash is known by its identity
        with suppress(*_NOT_PLAIN):
            places.clear()
            for at, item in enumerate(first):
                places[key(item)].append(at)
            return as_text([places[key(item)].popleft() for item in value])
    return None
