"""Taking and loading the state of a dataset and of its iterator, where they have `state_dict`."""

import copy
from collections.abc import Iterator
from typing import Any

from ledger.samples.held_generators import is_held_generator, own_attributes
from ledger.stream.variables import as_text, from_text

LEAST_SPACING = 16
"""In a worker's batches."""
_BYTES_PER_BATCH = 512
_LARGEST = 16 << 20
_DEEPEST = 8
_LONGEST_COPIED = 1 << 20


def _has_state(one: Any) -> bool:
    return all(callable(getattr(type(one), name, None)) for name in ("state_dict", "load_state_dict"))


def take(dataset: Any, samples: Iterator[Any]) -> str | None:
    """None if there is no state that can be kept. The stream is then resumed by reading it again."""
    owners: list[Any] = [dataset, None if samples is dataset else samples]
    if not any(map(_has_state, owners)):
        return None
    try:
        # At once, since a state may share a list with the running stream.
        text = as_text([one.state_dict() if _has_state(one) else None for one in owners])
    except Exception:  # it needs arguments, it fails, or it is not plain data: the plain loader never calls it
        return None
    return text if len(text) <= _LARGEST else None


def spacing_for(size: int) -> int:
    """The batches between two snapshots of that size. It is a power of two, so that all workers' coincide."""
    return max(LEAST_SPACING, 1 << (size // _BYTES_PER_BATCH).bit_length())


def start_at(dataset: Any, text: str) -> Iterator[Any]:
    of_dataset, of_iterator = from_text(text)
    if of_dataset is not None:
        dataset.load_state_dict(of_dataset)
    samples: Any = iter(dataset)
    if of_iterator is not None:
        samples.load_state_dict(of_iterator)
    return samples  # type: ignore[no-any-return]


def stand_in(dataset: Any) -> Any:
    """A copy to load a snapshot into. Many datasets keep a loaded state, and would start every later pass from it.

    It shares the data, and whatever else has no state of its own.
    """
    return _copied(dataset, _DEEPEST, {}, is_root=True)


def _copied(one: Any, depth: int, made: dict[int, Any], is_root: bool = False) -> Any:
    if id(one) in made or not depth:
        return made.get(id(one), one)
    if is_held_generator(one):
        made[id(one)] = copy.deepcopy(one)
    elif type(one) in (list, tuple, dict) and len(one) <= 64:
        items = one.items() if type(one) is dict else enumerate(one)
        inner = {name: _copied(value, depth - 1, made) for name, value in items}
        made[id(one)] = inner if type(one) is dict else type(one)(inner.values())
    elif isinstance(one, list | dict | set) or type(one).__name__ == "deque":
        made[id(one)] = copy.copy(one) if len(one) <= _LONGEST_COPIED else one
    elif is_root or (own_attributes(one) and hasattr(type(one), "__iter__")) or _has_state(one):
        # Not by `copy.copy`: the `__setstate__` of `datasets` would have both share one `__dict__`.
        made[id(one)] = clone = object.__new__(type(one))
        for name, value in own_attributes(one).items():
            own_attributes(clone)[name] = _copied(value, depth - 1, made)
    return made.get(id(one), one)
