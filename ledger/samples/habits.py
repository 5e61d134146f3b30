"""What the first batches show of a dataset and a `collate_fn`, where the record or its seeds cannot follow it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.sharedctypes import Synchronized
from typing import Any

import torch
from torch.utils.data import default_collate

from ledger.samples.reordering import is_reordered, traits_of
from ledger.samples.sample_lists import holders

REORDERS = (
    "collate_fn puts the samples in another order, as by sorting them. The values that you log for each sample are "
    "taken to be in the order of loader.current.indices, so they would go to the wrong samples. Log them in that "
    "order, or only their mean. Or stop sorting: pack_padded_sequence takes enforce_sorted=False."
)
"""It is due only if the loop logs values for each sample."""
_NOT_REPEATED = "So a resume or a replay has the right samples, and may have other random draws."
_BATCHES_WATCHED = 4
_MOST_HOLDERS = 64


class HabitWatch:
    """Each process that loads has one. What it finds are guesses, so its own errors are dropped."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self.batches_left = _BATCHES_WATCHED
        self._dataset, self._collate = dataset, collate
        self._found: list[str] = []

    def take(self) -> tuple[str, ...]:
        """A batch is done. Returns the warnings that it gave cause for."""
        found, self._found = self._found, []
        self.batches_left -= 1
        return tuple(found)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Around seeded loading. A dataset that seeds itself once has a flag to say that it has."""
        flags, seed = self._flags(), torch.initial_seed()
        yield
        for (number, owner, name), value in self._flags().items():
            if value != flags.get((number, owner, name), False) and ("seed" in name or torch.initial_seed() != seed):
                self._found.append(
                    f"{owner} seems to seed the generators itself when it loads its first sample, and then sets "
                    f"{name}. That undoes the ledger's seed. {_NOT_REPEATED} Leave that seeding out: the ledger "
                    "gives each batch a seed of its own."
                )

    def _flags(self) -> dict[tuple[int, str, str], bool]:
        return {
            (number, type(holder).__name__, name): value
            for number, holder in enumerate(itertools.islice(holders(self._dataset), _MOST_HOLDERS))
            for name, value in getattr(holder, "__dict__", {}).copy().items()
            if type(value) is bool
        }

    def watching(self, is_seeded: bool) -> Callable[[Any], Any]:
        """`collate_fn`, with a look at what it does."""

        def collate(samples: Any) -> Any:
            traits, counts = [], self._counts()
            with suppress(Exception):
                traits = traits_of(samples) if type(samples) is list else []
            batch = self._collate(samples)
            with suppress(Exception):
                self._found += [REORDERS] * (bool(traits) and is_reordered(traits, batch))
            for name, count in self._counts().items() if is_seeded else ():
                if count > counts.get(name, count):
                    self._found.append(
                        f"collate_fn counts its calls in {name}, and no state holds that count. {_NOT_REPEATED} If it "
                        "takes seeds from the count, let it draw them from the global generators instead."
                    )
            return batch

        return self._collate if self._collate is default_collate else collate

    def _counts(self) -> dict[str, int]:
        members = getattr(getattr(self._collate, "__self__", self._collate), "__dict__", {}).copy()
        values = {name: one.value if isinstance(one, Synchronized) else one for name, one in members.items()}
        return {name: value for name, value in values.items() if type(value) is int}
