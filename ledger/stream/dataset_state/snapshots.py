"""Taking and loading the state of a dataset and of its iterator, where they have `state_dict`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ledger.errors import if_possible
from ledger.stream.dataset_state.attributes import has_state
from ledger.stream.dataset_state.values import as_text, from_text

LEAST_SPACING = 4
"""In a worker's batches."""
_BYTES_PER_BATCH = 512
_LARGEST = 16 << 20


def take(dataset: Any, samples: Iterator[Any]) -> str | None:
    """None if there is no state that can be kept. The stream is then resumed by reading it again."""
    owners: list[Any] = [dataset, None if samples is dataset else samples]
    if not any(map(has_state, owners)) or isinstance(samples, itertools.islice):  # no state has the count of that
        return None
    return _as_text(lambda: [owner.state_dict() if has_state(owner) else None for owner in owners])


def state_of(dataset: Any) -> str | None:
    return _as_text(dataset.state_dict)


def _as_text(state: Callable[[], Any]) -> str | None:
    with if_possible():  # it needs arguments, it fails, or it is not plain data: the plain loader never calls it
        text = as_text(state())  # at once, since a state may share a list with the running stream
        return text if len(text) <= _LARGEST else None
    return None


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
