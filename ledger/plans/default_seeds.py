"""The seed of a loader that was given none. Two loaders of one job must not shuffle and augment alike."""

import itertools
import weakref
from operator import attrgetter
from typing import Any

import torch

from ledger.order import seeds

_in_use: dict[int, "DefaultSeed"] = {}
"""By the id of the user's loader, which need not be hashable. One that they have let go of has no say."""
_numbers = itertools.count()


class DefaultSeed:
    """A loader's default seed: that of the generator which the plain loader would shuffle with.

    If an earlier open loader has taken that seed, this one gets a hash of it.
    """

    def __init__(self, generator: torch.Generator, path: object) -> None:
        self.generator, self.path, self.number = generator, path, next(_numbers)
        self._own = generator is not torch.default_generator
        self.taken: int | None = None
        """The seed that its loader uses, from start-up or a load on."""
        self.is_open = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "generator": self.generator if self._own else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, generator=state["generator"] or torch.default_generator)

    def value(self) -> int:
        if self.taken is not None:
            return self.taken
        related = [other for other in list(_in_use.values()) if other.is_open and other.generator is self.generator]
        found = {other: other.taken for other in related if other.taken is not None}
        earlier = [other for other in related if other not in found and other.number < self.number]
        base = self.generator.initial_seed()
        choices = [base, *(seeds.derive(base, seeds.LOADER, turn) for turn in range(len(related)))]
        for loader in *sorted(earlier, key=attrgetter("number")), self:
            # One on the same path takes the other's place, and so may have its seed.
            avoided = {seed for other, seed in found.items() if other.path != loader.path}
            found[loader] = next(seed for seed in choices if seed not in avoided)
        return found[self]

    def hold(self, loader: Any) -> None:
        """Keep other loaders off this seed for as long as `loader` lives."""
        _in_use[id(loader)] = self
        weakref.finalize(loader, _in_use.pop, id(loader), None)
