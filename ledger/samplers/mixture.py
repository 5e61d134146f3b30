"""`MixtureSampler` in a loader: its epochs, what a state holds of it, and going on with other weights or sources."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from msgspec.structs import replace as replace_fields
from xxhash import xxh3_64_hexdigest

from ledger.errors import DataChanged, LedgerError
from ledger.format.states import SavedMixture, SavedSource
from ledger.order.batches import Order
from ledger.order.cursor import Cursor
from ledger.order.mixture import ENDLESS, FIRST_WAIT, Mixture, MixtureEpoch, Stage, standing
from ledger.order.mixture_sampler import MixtureSampler
from ledger.order.strided import PermutationBlocks, Split, StridedOrder
from ledger.samplers.adapter import Adapter, PassKey, SamplerAdapter, SavedSampler

_MOST_NAMED = 6


def is_mixture(sampler: Any, size: int) -> bool:
    """Whether it is a `MixtureSampler`, unchanged and over the whole dataset."""
    is_unchanged = isinstance(sampler, MixtureSampler) and type(sampler).__iter__ is MixtureSampler.__iter__
    return is_unchanged and sum(sampler.mixture.lengths) == size


@dataclass(eq=False)
class MixtureAdapter(SamplerAdapter):
    """Computes the order. After a resume it goes on from the state's stage, and the user's sampler stays as it is."""

    _mixture: Mixture = field(init=False)
    _loaded: SavedMixture | None = field(init=False, default=None)
    _settings: str = field(init=False)

    def __post_init__(self) -> None:
        self._mixture = mixture = self.sampler.mixture
        given = mixture.names, mixture.lengths, mixture.schedule, mixture.seed, self.sampler.epoch_size
        self._settings = xxh3_64_hexdigest(ascii(given).encode())
        excluded = np.bincount(mixture.sources_of(self.excluded), minlength=len(mixture.names))
        for source in np.flatnonzero(excluded == mixture.lengths).tolist():
            if any(weights[source] for _, weights in mixture.schedule):
                raise LedgerError(f"exclude leaves out all of {mixture.names[source]!r}. Give it the weight 0 instead.")

    # Orders.

    def _start_of(self, epoch: int) -> int:
        """Where that epoch begins in the mixture's endless order."""
        size, loaded = int(self.sampler.epoch_size), self._loaded
        start = epoch * size if loaded is None else loaded.epoch_start + (epoch - loaded.epoch) * size
        return start if start >= 0 else epoch * size

    def order(self, key: PassKey) -> Order:
        epoch = MixtureEpoch(self._mixture, self._start_of(key.shuffling.told(key.epoch)), self.sampler.epoch_size)
        if self.excluded.size or self.batching.whole or self.batching.rounds:
            return self._walk(PermutationBlocks(epoch), key)
        return StridedOrder(epoch, Split(key.shard, self.batch_size or 1, False, self.drop_last))

    def is_plain_order(self, key: PassKey) -> bool:
        return True

    def samples_given_once(self, key: PassKey) -> None:
        return None

    def splits_itself(self, shard: object) -> bool:
        return False

    def length(self, key: PassKey) -> int | None:
        if (size := self.sampler.epoch_size) == ENDLESS:
            return None
        if self.excluded.size:
            start, times_before = self._start_of(key.shuffling.told(key.epoch)), self._mixture.times_before
            size -= times_before(self.excluded, start + size) - times_before(self.excluded, start)
        return self.batching.per_rank(size, key.shard.world_size)

    # Start-up and states.

    def settings(self, epoch: int | None = None) -> dict[str, Any]:
        return {"sampler": "MixtureSampler", "sampler seed": self.sampler.seed, "mixture settings": self._settings}

    def take_over(self, new: Adapter) -> Adapter:
        if isinstance(new, MixtureAdapter) and new.sampler is self.sampler:
            vars(new).update(_mixture=self._mixture, _loaded=self._loaded)
        return new

    def saved_mixture(self, key: PassKey, cursor: Cursor) -> SavedMixture:
        mixture, epoch, size = self._mixture, key.shuffling.told(cursor.epoch), self.sampler.epoch_size
        position = self._start_of(epoch) + _position_in_epoch(cursor, size)
        stage = mixture.stage_at(position)
        sources = tuple(map(SavedSource, mixture.names, mixture.lengths, stage.weights, stage.counts, stage.waits))
        gone = self._loaded.gone if self._loaded else ()
        return SavedMixture(
            self._settings, mixture.seed, epoch, self._start_of(epoch), size, stage.start, position, sources, gone
        )

    def check_mixture(self, saved: SavedMixture | None) -> None:
        if saved is not None and saved.settings != self._settings:
            raise DataChanged(f"{self._what_changed(saved)} Resume with the mixture that saved the state.")

    def resume(self, saved: SavedSampler, cursor: Cursor, key: PassKey) -> bool:
        loaded, own = saved.mixture, self.sampler.mixture
        if loaded is None and cursor.phase == "under way":
            raise DataChanged(f"The sampler was {saved.description}, and now is a MixtureSampler.")
        self._loaded = loaded
        self._mixture = Mixture(own.names, own.lengths, own.schedule, loaded.seed, _stage_of(loaded)) if loaded else own
        return True

    # Going on with another mixture.

    def has_sources_of(self, saved: SavedMixture) -> bool:
        return tuple(source.name for source in saved.sources) == self._mixture.names

    def adapted(self, saved: SavedMixture, cursor: Cursor) -> tuple[SavedMixture, Cursor, str]:
        """What this mixture would have saved with its sources where that one's stand, and a sentence on the change."""
        own, size = self.sampler.mixture, self.sampler.epoch_size
        reached = standing(_stage_of(saved), saved.position)
        earlier = {source.name: source for source in saved.gone} | {
            source.name: source._replace(given=count, wait=wait)
            for source, count, wait in zip(saved.sources, reached.counts, reached.waits, strict=True)
        }
        sources = []
        for name, length, weight in zip(own.names, own.lengths, own.weights_at(saved.position), strict=True):
            source = earlier.pop(name, SavedSource(name, length, weight, 0, FIRST_WAIT))
            if source.length != length and source.given:
                raise LedgerError(
                    f"The source {name!r} had {source.length:,} samples, and now has {length:,}, so its shuffle would "
                    "repeat some and lose others. Keep it as it was: add new samples as a source of their own, and "
                    "leave samples out with exclude=. Or give it another name, to start it anew."
                )
            sources.append(source._replace(length=length, weight=weight))
        had = saved.position - saved.epoch_start
        if cursor.phase == "under way" and had >= size:
            cursor = replace_fields(cursor, phase="done")
        start = saved.position - (size if cursor.phase == "done" else had)
        mixture = replace(saved, settings=self._settings, epoch_start=start, epoch_size=size, sources=tuple(sources))
        mixture = replace(mixture, stage_start=saved.position, gone=tuple(earlier.values()))
        return mixture, cursor, f"{self._what_changed(saved)} Each source goes on where it was."

    def _what_changed(self, saved: SavedMixture) -> str:
        own, size = self.sampler.mixture, self.sampler.epoch_size
        was = {source.name: source for source in saved.sources}
        found = [f"{name!r} is gone" for name in was if name not in own.names]
        for name, length, weight in zip(own.names, own.lengths, own.weights_at(saved.position), strict=True):
            if name not in was:
                found.append(f"{name!r} is new, with the weight {weight:g}")
            elif was[name].length != length:
                found.append(f"{name!r} had {was[name].length:,} samples, and now has {length:,}")
            elif was[name].weight != weight:
                found.append(f"{name!r} had the weight {was[name].weight:g}, and now has {weight:g}")
        if saved.epoch_size != size:
            sizes = [None if each == ENDLESS else each for each in (saved.epoch_size, size)]
            found.append(f"num_samples was {sizes[0]}, and now is {sizes[1]}")
        if saved.seed != own.seed:
            found.append(f"it was shuffled with the seed {saved.seed}, which holds for the whole run, not {own.seed}")
        more = [f"and {len(found) - _MOST_NAMED:,} more"] * (len(found) > _MOST_NAMED)
        listed = "; ".join(found[:_MOST_NAMED] + more) or "its sources' order, or its weights at other samples"
        return f"The mixture has changed: {listed}."


def _position_in_epoch(cursor: Cursor, size: int) -> int:
    """A pass under `set_order` counts batches, and takes the place of the whole epoch."""
    return 0 if cursor.phase == "fresh" else size if cursor.phase == "done" or cursor.order else cursor.position


def _stage_of(saved: SavedMixture) -> Stage:
    _, _, weights, counts, waits = zip(*saved.sources, strict=True)
    return Stage(saved.stage_start, weights, counts, waits)
