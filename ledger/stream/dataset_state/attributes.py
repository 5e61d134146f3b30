"""Undoing what a dataset has done to itself: in loading a state, or for a batch that the loop never took.

That is prepared for every batch, so its cost is bounded: a long collection is only glanced at.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.nn import Module

from ledger.samples.held_generators import own_attributes, walk
from ledger.stream.dataset_state.copies import CONTAINERS, put_back

_LONGEST_COPIED = 256


class _Held(NamedTuple):
    """An attribute at one moment."""

    value: Any
    content: Any = None
    """A copy, if it is a short collection."""
    glance: Any = None
    """If it is a long one, its length and some of its items."""


SavedAttributes = list[dict[str, _Held]]
"""For each object, its attributes by name."""
_MISSING = _Held(object())


def has_state(owner: Any) -> bool:
    return all(callable(getattr(type(owner), name, None)) for name in ("state_dict", "load_state_dict"))


class Attributes:
    """Those of a dataset, and of all in it that has a `state_dict`."""

    def __init__(self, dataset: Any) -> None:
        parts = (owner for _, owner in walk({"dataset": dataset}) if not issubclass(type(owner), Module))
        self._all = [own_attributes(owner) for owner in [dataset, *filter(has_state, itertools.islice(parts, 1, None))]]

    @property
    def hold_iterator(self) -> bool:
        """What has been taken from one cannot be put back."""
        return any(issubclass(type(held), Iterator) for own in self._all for held in own.values())

    def save(self) -> SavedAttributes:
        return [{name: _held(held) for name, held in own.items()} for own in self._all]

    def have_changed(self, since: SavedAttributes) -> bool:
        return any(
            not _is_same(earlier.get(name, _MISSING), held)
            for earlier, now in zip(since, self.save(), strict=True)
            for name, held in now.items()
        )

    def undo(self, before: SavedAttributes, after: SavedAttributes | None = None) -> None:
        """Take back what changed between the two, unless it has changed again since. By default that is all."""
        present = self.save()
        for own, earlier, later, now in zip(self._all, before, after or present, present, strict=True):
            for name in earlier.keys() | later.keys():
                was, became = earlier.get(name, _MISSING), later.get(name, _MISSING)
                if not _is_same(was, became) and _is_same(became, now.get(name, _MISSING)):
                    if was is _MISSING:
                        del own[name]
                    else:
                        own[name] = was.value if was.content is None else put_back(was.value, was.content)


def changes_long_collection(before: SavedAttributes, after: SavedAttributes) -> bool:
    """Whether one was changed in place between the two, so that `undo` cannot take that back."""
    return any(
        held.glance is not None and now.value is held.value and not _is_alike(held.glance, now.glance)
        for earlier, later in zip(before, after, strict=True)
        for name, held in earlier.items()
        for now in [later.get(name, _MISSING)]
    )


def has_new_long_collection(before: SavedAttributes, after: SavedAttributes) -> bool:
    """Whether there is one that `undo` could not put back from here on, and that was not there like this before."""
    return any(
        now.glance is not None and not _is_alike(now.glance, earlier.get(name, _MISSING).glance)
        for earlier, later in zip(before, after, strict=True)
        for name, now in later.items()
    )


def _held(value: Any) -> _Held:
    if type(value) not in CONTAINERS:
        return _Held(value)
    if (size := len(value)) <= _LONGEST_COPIED:
        return _Held(value, value.copy())
    some = value[:: size // 64] if type(value) is list else itertools.islice(value, 64)
    return _Held(value, None, (size, list(some)))


def _is_alike(glance: Any, other: Any) -> bool:
    return other is not None and glance[0] == other[0] and all(map(operator.is_, glance[1], other[1]))


def _is_same(held: _Held, other: _Held) -> bool:
    if held.content is not None and other.content is not None:
        try:
            return bool(held.content == other.content)
        except (ValueError, RuntimeError):  # they hold different arrays
            return False
    if held.value is other.value:
        return held.content is None and other.content is None
    return type(held.value) is type(other.value) in (int, float, str) and bool(held.value == other.value)
