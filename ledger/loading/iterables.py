"""Any iterable of batches, or a function that makes the next one, as the `IterableDataset` that a stream reads."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CellType
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from ledger.errors import LedgerError
from ledger.loading.function_variables import glance_at, variables_of
from ledger.samples.held_generators import is_held_generator, walk

USED_UP = (
    "The generator has given batches already, and cannot go back. Make a new one, pass that to ledger.record or "
    "ledger.replay, and load any state before its first batch."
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
        # So that the search for generators and attributes also finds the objects that a function uses.
        used = variables_of(source).items()
        self.uses = {name: value for name, value in used if is_held_generator(value) or hasattr(value, "__dict__")}

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = self.source() if inspect.isgeneratorfunction(self.source) else iter(self.source)
        return _StatefulIterator(batches) if _state_methods(batches) else batches

    def __len__(self) -> int:
        return len(self.source)


class _WithState:
    """The state is the contract, so the object is kept in a cell, where the search for attributes does not look."""

    def __init__(self, source: Any) -> None:
        self._cell = CellType(source)

    @property
    def source(self) -> Any:
        return self._cell.cell_contents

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


class _Generated(Batches):
    """A generator. All that brings it to a place is to read it from its start."""

    is_one_pass, can_start_again, can_be_looked_at = True, False, False

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self._use = CellType(False)  # no attribute, since the stream puts those back

    @property
    def is_used(self) -> bool:  # type: ignore[override]
        return bool(self._use.cell_contents)

    def __iter__(self) -> Iterator[Any]:
        if self.is_used:
            raise LedgerError(USED_UP)
        self._use.cell_contents = True
        return self.source  # type: ignore[no-any-return]


class _Called(Batches):
    """A function, such as `get_batch`. Its place is in the random generators and in the attributes of its objects,
    which the stream notes with each snapshot. So its own state is empty.

    One that also keeps a place in a variable or an iterator has no state, and counts as a generator.
    """

    is_one_pass = True

    def __init__(self, source: Callable[[], Any]) -> None:
        super().__init__(source)
        self._has_hidden_place = CellType(None)  # None until the first call has shown it

    @property
    def can_start_again(self) -> bool:  # type: ignore[override]
        return not self._has_hidden_place.cell_contents

    @property
    def can_be_looked_at(self) -> bool:  # type: ignore[override]
        return self._has_hidden_place.cell_contents is False

    @property
    def is_used(self) -> bool:  # type: ignore[override]
        return not self.can_start_again

    def __iter__(self) -> Iterator[Any]:
        if self.is_used:
            raise LedgerError(USED_UP)
        return iter(self._next, object())

    def _next(self) -> Any:
        if self._has_hidden_place.cell_contents is not None:
            return self.source()
        before, batch = glance_at(self.source), self.source()
        after = glance_at(self.source)
        is_changed = len(before) != len(after) or any(
            one is not other for one, other in zip(before, after, strict=True)
        )
        held = [*after, *(owner for _, owner in walk({"function": self.source, "uses": self.uses}))]
        self._has_hidden_place.cell_contents = is_changed or any(isinstance(value, Iterator) for value in held)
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
        return Batches(given) if inspect.isgeneratorfunction(given) else _Called(given)
    if _state_methods(given):
        return StatefulBatches(given)
    is_generated = isinstance(given, Iterator) and type(given).__module__ in ("builtins", "itertools")
    return _Generated(given) if is_generated else Batches(given)
