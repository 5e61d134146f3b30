"""Telling which batches a backward pass is for, by looking for their content in its graph.

Autograd keeps what it needs of the data, such as the labels, the tokens or the first layer's input. A few values of
each batch are enough to know it there, on any device and in any type.
"""

import itertools
import math
import weakref
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from ledger.errors import if_possible
from ledger.passes.clock import Clock, Evidence, Turn
from ledger.saved_tensors import tensors_in

_MOST_FIELDS, _MOST_VALUES, _DEEPEST = 8, 32, 3
_MOST_JOINED = 64
"""A loop may join that many batches into one tensor."""
_MOST_NODES, _MOST_WAITS = 100_000, 8
_FEWEST_BITS, _FRACTIONS = 20, 1 << 12


class SampledField(NamedTuple):
    """Evenly spaced values of one tensor of a batch."""

    size: int
    values: tuple[float, ...]


class Trace(NamedTuple):
    """What is kept of a batch. It does not keep the batch alive."""

    fields: list[SampledField]
    arrays: list[weakref.ref[Any]]


def trace_of(batch: Any) -> Trace:
    arrays, fields = list[Any](), []
    with if_possible():  # a batch may hold anything, such as a dead weak proxy
        arrays += itertools.islice(_arrays_in(batch, _DEEPEST), _MOST_FIELDS)
    for array in arrays:
        with if_possible():  # such as a sparse tensor, or an array of text
            if size := array.size if isinstance(array, np.ndarray) else array.numel() * array.is_cpu:
                values = array.reshape(-1)[:: _stride(size)][:_MOST_VALUES].tolist()
                fields.append(SampledField(size, tuple(map(float, values))))
    return Trace(fields, list(map(weakref.ref, arrays)))


def _stride(size: int) -> int:
    return size // _MOST_VALUES | 1  # an odd one is unlikely to meet the same column in each row


def _arrays_in(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield value
    elif depth and not isinstance(value, str | bytes | int | float):
        members = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
        for member in itertools.islice(members.values() if isinstance(members, dict) else members, _MOST_FIELDS):
            yield from _arrays_in(member, depth - 1)


def _roots(losses: Any) -> list[torch.Tensor]:
    return [loss for loss in (losses if isinstance(losses, Sequence) else [losses]) if isinstance(loss, torch.Tensor)]


class Examiner:
    """To read a graph's data from a GPU waits for it. So that is done only a few times, in a loader's first step."""

    def __init__(self) -> None:
        self._waits_left = _MOST_WAITS

    def evidence_for(self, clock: Clock, losses: Any, is_alone: bool) -> Evidence | None:
        """What that clock wants to know of a backward pass."""
        turns = clock.in_doubt(is_alone)
        evidence = self.examine(losses, turns, may_wait=not clock.trains) if turns else None
        if clock.wants_earliest:
            evidence = (evidence or Evidence())._replace(earliest=_earliest_operation(losses))
        return evidence

    def examine(self, losses: Any, turns: Sequence[Turn], may_wait: bool) -> Evidence | None:
        if not all(root.is_cpu for root in _roots(losses)):
            if not (may_wait and self._waits_left):
                return None
            self._waits_left -= 1
        return _examine(losses, turns)


def _examine(losses: Any, turns: Sequence[Turn]) -> Evidence:
    wanted, used = _distinct_fields(turns), list[Turn]()
    with if_possible(), torch.no_grad():  # no graph may end a job by being of a kind that we do not know
        for data in _data_in_graph(losses) if wanted else ():
            if used := [turn for turn, field in wanted if _holds(data, field)]:
                break
    can_tell = all(turn.trace.arrays for turn in turns)
    let_go = [turn for turn in turns if all(array() is None for array in turn.trace.arrays)]
    return Evidence(used, [turn for turn, _ in wanted], let_go if can_tell else None)


def _distinct_fields(turns: Sequence[Turn]) -> list[tuple[Turn, SampledField]]:
    """The fields that no other batch is likely to have by chance, as it might a few labels or a mask."""
    found: list[tuple[Turn, SampledField]] = []
    for column in itertools.zip_longest(*(turn.trace.fields for turn in turns)):
        fields = Counter(filter(None, column))
        values = Counter(value for field in fields.elements() for value in field.values)
        # The chance of a value is its share among the others. A new one is any of those in their range.
        choices = max(values) - min(values) + 1 if all(value.is_integer() for value in values) else _FRACTIONS
        for turn, field in zip(turns, column, strict=True):
            if field is not None and fields[field] == 1:
                chances = ((values[value] - 1 + 1 / choices) / values.total() for value in field.values)
                found += [(turn, field)] * (-sum(map(math.log2, chances)) >= _FEWEST_BITS)
    return found


def _earliest_operation(losses: Any) -> int | None:
    """The number that autograd gave the graph's first operation."""
    return min((node._sequence_nr() for node in _nodes(losses)), default=None)  # noqa: SLF001


def _nodes(losses: Any) -> Iterator[Any]:
    """Those nearest to the loss come first."""
    waiting = deque(root.grad_fn for root in _roots(losses) if root.grad_fn is not None)
    seen = set(waiting)
    while waiting and len(seen) < _MOST_NODES:
        yield (node := waiting.popleft())
        waiting.extend(
            new := {other: None for other, _ in node.next_functions if other is not None and other not in seen}
        )
        seen.update(new)


def _data_in_graph(losses: Any) -> Iterator[torch.Tensor]:
    """The tensors that the graph has saved and that it did not compute."""
    for node in _nodes(losses):
        for name in _saved_names(node.__class__):
            for data in filter(_is_data, tensors_in(node, name)):
                yield from (data,) if data._base is None else (data, data._base)  # noqa: SLF001


def _is_data(saved: torch.Tensor | None) -> bool:
    return saved is not None and saved.ndim > 0 and not saved.requires_grad


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_") and "result" not in name]


def _holds(data: torch.Tensor, field: SampledField) -> bool:
    """Whether the tensor is that field, or is joined from such fields."""
    parts, rest = divmod(data.numel(), field.size)
    if rest or not 1 <= parts <= _MOST_JOINED or data.dtype == torch.bool:
        return False
    found = data.reshape(parts, field.size)[:, :: _stride(field.size)][:, :_MOST_VALUES].cpu()
    values = torch.tensor(field.values, dtype=torch.float64, device="cpu")
    return bool((found == (values.to(found.dtype) if found.is_floating_point() else values)).all(1).any())
