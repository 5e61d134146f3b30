"""Telling which rows of one field of a batch have the content of which samples. A row may be padded or cut short."""

import bisect
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch

from ledger.samples.collating.columns import Column, is_numbers
from ledger.samples.fields import array_of
from ledger.samples.small_digest import spread

Way = Literal["values", "lengths", "start", "end", "start, time first", "end, time first"]
"""How a row may show its sample: as it is, by its length, or at one end of the row, with padding at the other."""
WAYS: tuple[Way, ...] = get_args(Way)

_LONGEST, _LONGEST_OF_MANY, _WIDEST, _ELEMENTS = 8192, 32, 8, 256
_PADDED: dict[Way, tuple[int, bool]] = {
    "start": (1, False),
    "end": (-1, False),
    "start, time first": (1, True),
    "end, time first": (-1, True),
}


class Likeness(NamedTuple):
    """A label for each sample and each row. A row can only be a sample that has its label."""

    samples: Sequence[Hashable]
    rows: Sequence[Hashable]

    @property
    def is_possible(self) -> bool:
        return Counter(self.rows) <= Counter(self.samples)

    @property
    def is_in_place(self) -> bool:
        return self.rows == self.samples

    @property
    def kinds(self) -> int:
        return len(set(self.samples))

    def joined(self, other: "Likeness") -> "Likeness":
        return Likeness(*(list(zip(*pair, strict=True)) for pair in zip(self, other, strict=True)))


def rows_in(column: Column, way: Way) -> Column | None:
    """The column with a row as its first dimension, if it can be read in that way."""
    if way not in _PADDED:
        return column if not isinstance(column, np.ndarray) or column.ndim == 1 else None
    if _PADDED[way][1]:
        return column.swapaxes(0, 1) if isinstance(column, np.ndarray) and column.ndim > 1 else None
    return column if len(column) and _dimensions(column[0]) else None


def likeness(samples: Sequence[Any], rows: Column, way: Way) -> Likeness | None:
    """None unless each row is one of the samples, and no sample is taken twice."""
    if not 0 < len(rows) <= len(samples) or (way != "lengths" and _dimensions(samples[0]) != _dimensions(rows[0])):
        return None
    try:
        if way in _PADDED:
            found = _with_padding(list(map(_array, samples)), rows, _PADDED[way][0])
        elif isinstance(rows, np.ndarray):
            values = list(map(len, samples)) if way == "lengths" else list(map(_number, samples))
            found = Likeness(np.array(values).astype(rows.dtype).tolist(), rows.tolist())
        else:
            found = Likeness(list(map(len if way == "lengths" else _label, samples)), list(map(_label, rows)))
    except (TypeError, ValueError, IndexError, OverflowError):  # they are of other kinds
        return None
    return found if found is not None and found.is_possible else None


def are_starts(samples: Sequence[Any], rows: Column) -> bool:
    """A quick test for the usual case: whether each of those short rows begins with the bytes of its sample."""
    if not (isinstance(rows, np.ndarray) and rows[0].size <= _LONGEST and isinstance(samples[0], torch.Tensor)):
        return False
    return all(row.tobytes().startswith(_array(sample).tobytes()) for sample, row in zip(samples, rows, strict=True))


def _dimensions(value: Any) -> int:
    return value.ndim if isinstance(value, torch.Tensor | np.ndarray) else int(is_numbers(value))


def _array(value: Any) -> np.ndarray:
    array = array_of(value) if isinstance(value, torch.Tensor) else np.asarray(value)
    if array is None or array.dtype.kind not in "biuf":
        raise TypeError("it has no numbers to read")
    return array


def _number(value: Any) -> Any:
    return value if isinstance(value, int | float) else _array(value).item()


def _label(value: Any) -> Hashable:
    if value is None or isinstance(value, str | bytes | int | float):
        return value
    if is_numbers(value):
        return len(value), *value[:: len(value) // _ELEMENTS + 1]
    if not isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return "object", id(value)
    array = _array(value)
    return (len(array), *spread(array, _ELEMENTS).tolist()) if array.ndim else array.item()


def _with_padding(samples: list[np.ndarray], column: Column, direction: int) -> Likeness | None:
    """Each row gets the label of the longest sample that it begins with, read in that direction."""
    rows = [array[::direction] for array in map(_array, column)]
    samples = [sample[::direction] for sample in samples]
    length, kind = max(map(len, rows)), rows[0].dtype
    widths = np.min([array.shape[1:] for array in (*samples, *rows)], axis=0).tolist() if rows[0].ndim > 1 else []
    step = length // (_LONGEST_OF_MANY if widths else _LONGEST) + 1
    window = slice(0, length, step), *(slice(0, width, width // _WIDEST + 1) for width in widths)
    with np.errstate(all="ignore"):  # zeros at a sample's end cannot be told from padding
        labels = [sample[window].astype(kind, copy=False).tobytes().rstrip(b"\0") for sample in samples]
    if not rows[0][window].tobytes().startswith(tuple(labels)):
        return None
    texts = sorted((row[window].tobytes(), at) for at, row in enumerate(rows))
    found: list[bytes | None] = [None] * len(rows)
    for label in sorted(set(labels), key=len):
        at = bisect.bisect_left(texts, (label,))
        while at < len(texts) and texts[at][0].startswith(label):
            found[texts[at][1]], at = label, at + 1
    if len(rows) < len(samples):  # a row that is several samples packed together begins with one too
        shapes = {label: sample.shape for label, sample in zip(labels, samples, strict=True)}
        if not all(_is_padded(row, shapes[label]) for row, label in zip(rows, found, strict=True) if label is not None):
            return None
    return Likeness(labels, found)


def _is_padded(row: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether it has only one value outside that shape."""
    rests = (row.swapaxes(0, axis)[size:] for axis, size in enumerate(shape))
    return all((rest == rest.flat[0]).all() for rest in rests if rest.size)
