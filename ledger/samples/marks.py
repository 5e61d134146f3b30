"""Marks: short hashes of each field of a sample, by which a resume tells whether an index is still that sample."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from ledger.errors import if_possible
from ledger.format.details import Mark
from ledger.randomness import generators
from ledger.samples.collating.columns import leaves_in
from ledger.samples.fields import array_of
from ledger.samples.held_generators import HeldGenerators, state_mark
from ledger.samples.small_digest import small_digest_of, spread

MARKED = 16
"""So many of the first samples of each rank's pass have marks."""
KEY = "key_of"
_MOST_FIELDS, _ELEMENTS, _CONTENTS, _SHAPES = 8, 256, 1 << 16, 1 << 8


def mark_of(sample: Any, key: Any = None) -> Mark:
    """It lacks the fields that cannot be read. Recorded runs depend on its encoding."""
    mark = {} if key is None else {KEY: (small_digest_of(key) or 0) % _CONTENTS}
    with if_possible():  # a sample may hold anything, and must not end the job
        for path, leaf in () if sample is None else islice(leaves_in(sample), _MOST_FIELDS):
            if (content := _content(leaf)) is not None:
                shape = tuple(leaf.shape) if isinstance(leaf, torch.Tensor | np.ndarray) else _length(leaf)
                name = _hashed((path, str(getattr(leaf, "dtype", type(leaf).__name__)))) % _CONTENTS
                mark[f"{name:x}"] = _hashed(shape) % _SHAPES * _CONTENTS + content % _CONTENTS
    return mark


def _hashed(value: Any) -> int:
    return xxh3_64_intdigest(ascii(value).encode())


def _length(leaf: Any) -> Any:
    return len(leaf) if isinstance(leaf, list) else getattr(leaf, "size", None) if hasattr(leaf, "mode") else None


def _content(leaf: Any) -> int | None:
    """Floats are rounded, since their last digits may differ on other threads or on another processor."""
    array = array_of(leaf) if isinstance(leaf, torch.Tensor | np.ndarray) else None
    if array is None or array.dtype.kind != "f" or not array.size:
        return small_digest_of(leaf)
    numbers = np.nan_to_num(spread(array, _ELEMENTS).astype(np.float64), posinf=0, neginf=0)
    exponent = math.frexp(np.abs(numbers).max())[1]
    levels = np.rint(np.ldexp(numbers, -exponent) * (_CONTENTS // len(numbers)))
    return _hashed((exponent, levels.astype(np.int64).tolist()))


def generator_states(held: HeldGenerators | None) -> list[Any]:
    """A value that changes when a global generator or one of those is drawn from."""
    of_held = (state_mark(generator) for _, generator in (held.found if held else ()))
    return [*map(generators.bare_state, generators.NAMES), *of_held]


def differing(recorded: Sequence[Mark], loads: Sequence[Sequence[Mark]]) -> list[int]:
    """The places of the samples that are not the recorded ones, by any field that is the same at each of these loads.

    A field that varies is augmented, and says nothing. Keys say all, if there are any. So does an array that is as it
    was and tells the samples apart, since a loop may change the others, as it does soft labels.
    """
    now = loads[0]
    names = {name for mark in recorded for name in mark} & {name for mark in now for name in mark}
    found: list[int] = []
    for name in [KEY] if KEY in names else sorted(names):
        places = [at for at, mark in enumerate(recorded) if name in mark and name in now[at]]
        if any(load[at].get(name) != now[at][name] for load in loads for at in places):
            continue
        if len(recorded) > 1 and not _tells_apart(
            [recorded[at][name] for at in places], [now[at][name] for at in places]
        ):
            continue
        others = [at for at in places if recorded[at][name] != now[at][name]]
        # A few may have been mended, or have had an augmentation that is too rare to show in these loads.
        if len(others) >= max(len(places) / 4, min(2, len(recorded))):
            found = found or others
        elif not others and _names_each([now[at][name] for at in places]):
            return []
    return found


def _names_each(marks: list[int]) -> bool:
    """A single number does not, since it may be the index itself, or a class."""
    are_arrays = {_hashed(shape) % _SHAPES for shape in (None, ())}.isdisjoint(mark // _CONTENTS for mark in marks)
    return are_arrays and len(set(marks)) == len(marks) > 2


def _tells_apart(then: list[int], now: list[int]) -> bool:
    """A field does not if all samples have it alike, or if a transform now gives them all another size."""
    shapes_then, shapes_now = ({mark // _CONTENTS for mark in side} for side in (then, now))
    is_resized = len(shapes_then) == len(shapes_now) == 1 and shapes_then != shapes_now
    return len(set(now)) > 1 and not is_resized
