"""Undoing what a dataset has done to itself: in loading a snapshot, or for a batch that the loop never took."""

import copy
from collections import deque
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from typing import Any

from ledger.samples.held_generators import own_attributes, walk

Saved = list[dict[str, tuple[Any, Any]]]
"""For each object and attribute its value, and a copy if that is a container."""

CONTAINERS = list, dict, set, deque
"""What `put_back` fills again in place."""
_LONGEST_COPIED = 4096
_MISSING = object(), None


def has_state(one: Any) -> bool:
    return all(callable(getattr(type(one), name, None)) for name in ("state_dict", "load_state_dict"))


def put_back(attributes: MutableMapping[str, Any], name: str, value: Any, content: Any) -> None:
    """If `value` is a container, it gets that content in place, since others may hold it too."""
    if type(value) in CONTAINERS and isinstance(content, CONTAINERS):
        value.clear()
        value.update(content) if type(value) in (dict, set) else value.extend(content)
    else:
        value = content
    attributes[name] = value


class Attributes:
    """Those of a dataset, and of all in it that has a `state_dict`."""

    def __init__(self, dataset: Any) -> None:
        owners = (one for _, one in walk({"dataset": dataset}) if one is dataset or has_state(one))
        self._all = [own_attributes(one) for one in owners]
        # One that is long from the start holds the data, and is no buffer.
        self._long = {id(one) for own in self._all for one in own.values() if _is_long(one)}

    @property
    def hold_iterator(self) -> bool:
        """What has been taken from one cannot be put back."""
        return any(isinstance(one, Iterator) for own in self._all for one in own.values())

    def save(self) -> Saved:
        return [{name: (one, self._copy(one)) for name, one in own.items()} for own in self._all]

    def _copy(self, value: Any) -> Any:
        return copy.copy(value) if type(value) in CONTAINERS and id(value) not in self._long else None

    def may_have_stored_place(self, start: Saved, since: Saved) -> bool:
        """Whether one has changed `since`, other than by tidying up or by going back to what it was at `start`."""
        return any(
            not any(_is_same(saved.get(name, _MISSING), one) for saved in (first, earlier))
            and not _is_tidying(earlier.get(name, _MISSING)[0], one[0])
            for first, earlier, now in zip(start, since, self.save(), strict=True)
            for name, one in now.items()
        )

    def undo(self, before: Saved, after: Saved | None = None) -> None:
        """Take back what changed between the two, unless it has changed again since. By default that is all."""
        present = self.save()
        for own, earlier, later, now in zip(self._all, before, after or present, present, strict=True):
            for name in earlier.keys() | later.keys():
                was, became = earlier.get(name, _MISSING), later.get(name, _MISSING)
                if not _is_same(was, became) and _is_same(became, now.get(name, _MISSING)):
                    if was is _MISSING:
                        del own[name]
                    elif was[1] is None:
                        own[name] = was[0]
                    else:
                        put_back(own, name, *was)


def _is_tidying(was: Any, now: Any) -> bool:
    """Letting go of something, setting a flag, noting a time, or counting one more pass."""
    return (
        now is None or type(now) in (bool, float) or (type(now) is int and now == (was if type(was) is int else 0) + 1)
    )


def _is_long(value: Any) -> bool:
    return type(value) in CONTAINERS and len(value) > _LONGEST_COPIED


def _is_same(one: tuple[Any, Any], other: tuple[Any, Any]) -> bool:
    if one[1] is not None and other[1] is not None:
        with suppress(ValueError, RuntimeError):  # they hold different arrays
            return bool(one[1] == other[1])
        return False
    return one[0] is other[0] or (type(one[0]) is type(other[0]) in (int, float, str) and one[0] == other[0])
