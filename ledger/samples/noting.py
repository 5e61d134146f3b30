"""`ledger.note`, by which a dataset or a `get_batch` names the samples that it is loading."""

import threading
from collections.abc import Callable, Iterable
from typing import Any


class Notes:
    """The calls of `note` that this thread makes inside a `with` block, while one batch is loaded."""

    __slots__ = ("_outer", "calls", "samples", "wants")

    def __init__(self, samples: list[Any], wants: Callable[[str], bool] | None = None) -> None:
        """A call belongs to the sample that is added to `samples` next. `wants` answers `ledger.unseen`."""
        self.samples, self.wants = samples, wants
        self.calls: list[tuple[int, Any]] = []

    def __enter__(self) -> "Notes":
        self._outer, heard.notes = heard.notes, self
        return self

    def __exit__(self, *_: object) -> None:
        heard.notes = self._outer

    def of_sample(self, place: int) -> Any:
        """Its key, its list of keys, or None."""
        noted = [keys for at, keys in self.calls if at == place]
        keys: Any = _joined(noted) if len(noted) > 1 else next(iter(noted), None)
        is_batch_of_one = type(keys) is list and len(keys) == 1 and type(keys[0]) is list
        return keys[0] if is_batch_of_one else keys

    def forget(self, place: int) -> None:
        """That sample is left out, and the next one takes its place."""
        self.calls = [call for call in self.calls if call[0] != place]

    def of_batch(self, count: int | None) -> list[Any]:
        """An entry for each sample of a batch that was loaded as a whole. `count` is their number, if it is known."""
        noted = [keys for _, keys in self.calls]
        entries = _joined(noted)
        is_one_call_each = len(noted) == count != len(entries) and not any(type(entry) is list for entry in entries)
        return noted if is_one_call_each else entries


def _joined(noted: list[Any]) -> list[Any]:
    return [key for keys in noted for key in (keys if type(keys) is list else [keys])]


class _Heard(threading.local):
    notes: Notes | None = None


heard = _Heard()
outside_loaders: list[Callable[[Any], object]] = []
"""Under `ledger run`: what hears the calls that no loader does."""


def note(keys: Any) -> None:
    """Name the samples that are being loaded. Where nothing records, this does nothing.

    Inside `__getitem__`, or in a stream just before a sample is given, pass its key, or the list of the documents in
    it. Inside a function that makes a whole batch, pass a list with such an entry for each sample.
    """
    if (notes := heard.notes) is not None:
        notes.calls.append((len(notes.samples), _copied(keys)))
    else:
        for listener in outside_loaders:
            listener(_copied(keys))


def _copied(keys: Any) -> Any:
    if hasattr(keys, "tolist"):
        return keys.tolist()
    is_single = isinstance(keys, str | bytes) or not isinstance(keys, Iterable)
    return keys if is_single else list(map(_copied, keys))
