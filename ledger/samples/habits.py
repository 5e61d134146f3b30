"""What the first batches show of a dataset and a `collate_fn`, where the record or its seeds cannot follow it."""

from collections.abc import Callable
from contextlib import suppress
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import torch
from torch.utils.data import default_collate

from ledger.samples.reordering import traits_of, what_became_of
from ledger.samples.sample_lists import holders

REORDERS = (
    "collate_fn puts the samples in another order, as by sorting them. The values that you log for each sample are "
    "taken to be in the order of loader.current.indices, so they would go to the wrong samples. Log them in that "
    "order, or only their mean. Or stop sorting: pack_padded_sequence takes enforce_sorted=False."
)
"""It is due only if the loop logs values for each sample."""
_THINS = (
    "collate_fn seems to leave samples out of a batch, and the record has them all the same. Let the dataset return "
    "None for those, or pass drop_last=True if they are the rest of an epoch."
)
_NOT_REPEATED = "So a resume or a replay has the right samples, and may have other random draws."
_BATCHES_WATCHED = 4


class HabitWatch:
    """Each process that loads has one. What it finds are guesses, so its own errors are dropped."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._batches_left, self._size = _BATCHES_WATCHED, 0
        self._smaller_left = _BATCHES_WATCHED
        self._dataset, self._collate = dataset, collate
        self._found: list[str] = []
        self.is_on = False
        """Whether it watches the batch that is being loaded."""

    def begin(self, size: int) -> None:
        """A batch of that size is next. It watches the first few, and a few smaller ones, such as an epoch's last."""
        self.is_on = bool(self._batches_left or (size < self._size and self._smaller_left))
        if self._batches_left:
            self._batches_left, self._size = self._batches_left - 1, max(size, self._size)
        elif self.is_on:
            self._smaller_left -= 1

    def take(self) -> tuple[str, ...]:
        """A batch is done. Returns the warnings that it gave cause for."""
        found, self._found = self._found, []
        return tuple(found)

    def loaded(self, load: Callable[[list[Any]], Any], items: list[Any]) -> Any:
        """`load(items)` under a seed. A dataset that seeds itself once has a flag to say that it has."""
        flags, seed = self._flags(), torch.initial_seed()
        samples = load(items)
        for (number, owner, name), value in self._flags().items():
            if value != flags.get((number, owner, name), False) and ("seed" in name or torch.initial_seed() != seed):
                self._found.append(
                    f"{owner} seems to seed the generators itself when it loads its first sample, and then sets "
                    f"{name}. That undoes the ledger's seed. {_NOT_REPEATED} Leave that seeding out: the ledger "
                    "gives each batch a seed of its own."
                )
        return samples

    def _flags(self) -> dict[tuple[int, str, str], bool]:
        return {
            (number, type(holder).__name__, name): value
            for number, holder in enumerate(holders(self._dataset))
            for name, value in getattr(holder, "__dict__", {}).copy().items()
            if type(value) is bool
        }

    def watching(self, is_seeded: bool) -> Callable[[Any], Any]:
        """`collate_fn`, with a look at what it does."""
        if self._collate is default_collate:
            return self._collate

        def collate(samples: Any) -> Any:
            traits, counts = [], self._counts()
            with suppress(Exception):
                traits = traits_of(samples) if type(samples) is list and all(one is not None for one in samples) else []
            batch = self._collate(samples)
            with suppress(Exception):
                if verdict := what_became_of(traits, batch):
                    self._found.append(REORDERS if verdict == "reordered" else _THINS)
            for name, count in self._counts().items() if is_seeded else ():
                if count > counts.get(name, count):
                    self._found.append(
                        f"collate_fn seems to count its calls in {name}, and no state holds that count. "
                        f"{_NOT_REPEATED} If it takes seeds from the count, let it draw them from the global "
                        "generators instead."
                    )
            return batch

        return collate

    def _counts(self) -> dict[str, int]:
        members = getattr(getattr(self._collate, "__self__", self._collate), "__dict__", {}).copy()
        values = {name: one.value if isinstance(one, Synchronized) else one for name, one in members.items()}
        return {name: value for name, value in values.items() if type(value) is int}
