"""Noticing the samples that are None, and that `collate_fn` leaves out of their batch."""

from collections.abc import Iterator
from typing import Any

from ledger.samples.fields import fields_of

_DEEPEST = 4


def dropped(samples: list[Any], batch: Any) -> tuple[int, ...]:
    """Their places in `samples`, of which at least one is None."""
    places = tuple(at for at, sample in enumerate(samples) if sample is None)
    count, left = len(samples), len(samples) - len(places)
    if isinstance(batch, list | tuple) and all(any(one is sample for sample in samples) for one in batch):
        sizes = {len(batch)}  # it is a list of the samples as they are
    else:
        sizes = set(_sizes(batch, _DEEPEST))
    # A batch of the full size has kept them, or has put others in their place.
    return () if count in sizes and left not in sizes else places


def _sizes(value: Any, depth: int) -> Iterator[int]:
    """The length of each array in a batch."""
    if shape := getattr(value, "shape", None):
        yield shape[0]
    elif depth:
        for inner in (fields_of(value) or {}).values():
            yield from _sizes(inner, depth - 1)
