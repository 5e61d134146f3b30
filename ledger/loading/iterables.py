"""Any iterable of batches, or a function that makes the next one, as the `IterableDataset` that a stream reads."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import CellType
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from ledger.errors import LedgerError
from ledger.loading.function_variables import Glance, generators_of

USED_UP = (
    "The generator or reader has given batches already, and cannot go back. Make a new one, pass that to "
    "ledger.record or ledger.replay, and load any state before its first batch."
)
_STATE_METHODS = ("state_dict", "load_state_dict"), ("get_state", "set_state")
"""Torch's, and grain's."""


def _state_methods(owner: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    for save, load in _STATE_METHODS:
        if callable(getattr(type(owner), save, None)) and callable(getattr(type(owner), load, None)):
            return getattr(owner, save), getattr(owner, load)
    return None


class Batches(IterableDataset[Any]):
    """An iterable that starts anew at each `iter`. Its attributes and generators are followed as a dataset's are."""

    is_one_pass = False
    """Whether `iter` only goes on where the last batch was taken."""
    can_start_again = can_be_looked_at = True
    is_used = False

    def __init__(self, source: Any) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = self.source() if inspect.isgeneratorfunction(self.source) else iter(self.source)
        return _StatefulIterator(batches) if _state_methods(batches) else batches

    def __len__(self) -> int:
        return len(self.source)


class _Unfollowed:
    """Keeps its source in a cell, where the search for a stream's attributes does not look."""

    def __init__(self, source: Any) -> None:
        self._cell = CellType(source)

    @property
    def source(self) -> Any:
        return self._cell.cell_contents


class _WithState(_Unfollowed):
    """The state is the contract."""

    def state_dict(self) -> Any:
        return _state_methods(self.source)[0]()  # type: ignore[index]

    def load_state_dict(self, state: Any) -> None:
        _state_methods(self.source)[1](state)  # type: ignore[index]


class _StatefulIterator(_WithState, Iterator[Any]):
    def __next__(self) -> Any:
        return next(self.source)


class StatefulBatches(_WithState, Batches):
    """An iterable or an iterator with a state of its own."""

    can_be_looked_at = False

    def __iter__(self) -> Iterator[Any]:
        return iter(self.source)  # type: ignore[no-any-return]


class _Function(_Unfollowed, Batches):
    """Of all that a function uses, only the random generators are ever put back. The rest may be the job's, as when
    `get_batch` is a method of the trainer."""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.generators = generators_of(source)


@dataclass(slots=True)
class Sent:
    """What the loop has passed to a generator's `send`, by the number of the batch that it asked for so."""

    values: dict[int, Any] = field(default_factory=dict)
    given: int | None = None
    """The generator's batches so far. None until it is read."""


class Generated(_Unfollowed, Batches):
    """A generator. All that brings it to a place is to read it from its start, and to send it what it was sent."""

    is_one_pass, can_start_again, can_be_looked_at = True, False, False

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.sent = Sent()

    @property
    def is_used(self) -> bool:  # type: ignore[override]
        return self.sent.given is not None

    def __iter__(self) -> Iterator[Any]:
        if self.is_used:
            raise LedgerError(USED_UP)
        self.sent.given = 0
        return map(self._next, itertools.count())

    def _next(self, number: int) -> Any:
        self.sent.given, value = number + 1, self.sent.values.get(number)
        return next(self.source) if value is None else self.source.send(value)


class _Called(_Function):
    """A function of the next batch. If it only draws random numbers, a snapshot of the generators leads back to its
    place, so its own state is empty. One that also counts, or keeps a place, has no state, and is like a generator."""

    is_one_pass = True

    def __init__(self, source: Callable[[], Any]) -> None:
        super().__init__(source)
        self._changes = CellType([])
        """Whether its first call has changed anything, and then its second. The first may only have opened a file."""

    @property
    def can_start_again(self) -> bool:  # type: ignore[override]
        return not any(self._changes.cell_contents[-1:])

    @property
    def can_be_looked_at(self) -> bool:  # type: ignore[override]
        return bool(self._changes.cell_contents) and self.can_start_again

    @property
    def is_used(self) -> bool:  # type: ignore[override]
        return not self.can_start_again

    def __iter__(self) -> Iterator[Any]:
        if self.is_used:
            raise LedgerError(USED_UP)
        return map(_Called._next, itertools.repeat(self))

    def _next(self) -> Any:
        if len(changes := self._changes.cell_contents) > 1:
            return self.source()
        before, batch = Glance(self.source), self.source()
        changes.append(before.shows_change())
        return batch

    def state_dict(self) -> dict[str, Any]:
        if not self.can_start_again:
            raise LedgerError("The function keeps its place where the ledger cannot put it back.")
        return {}

    def load_state_dict(self, state: Any) -> None:
        return


def keeps_its_streams_state(loader: DataLoader[Any]) -> bool:
    """Whether only the loader can say where its dataset stands, as litdata's and Mosaic's count the samples for it."""
    save = getattr(loader.dataset, "state_dict", None)
    is_stream = isinstance(loader.dataset, IterableDataset)
    return is_stream and _state_methods(loader) is not None and callable(save) and _needs_arguments(save)


def _needs_arguments(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError) as error:  # the latter is for a built-in function that has no signature
        return isinstance(error, TypeError)
    return False


def as_dataset(given: Any) -> Batches | None:
    """None for what is no source of batches."""
    if isinstance(given, Dataset | str | bytes | Mapping | type):
        return None
    if not isinstance(given, Iterable):
        if not callable(given):
            return None
        if _needs_arguments(given):
            raise LedgerError(
                'The function is called without arguments for each batch. Pass one such as lambda: get_batch("train").'
            )
        return _Function(given) if inspect.isgeneratorfunction(given) else _Called(given)
    if _state_methods(given):
        return StatefulBatches(given)
    is_generated = isinstance(given, Iterator) and type(given).__module__ in ("builtins", "itertools")
    return Generated(given) if is_generated else Batches(given)
