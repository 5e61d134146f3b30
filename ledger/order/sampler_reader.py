"""Running a sampler of the user's so that it gives the same order again."""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DistributedSampler, RandomSampler, SubsetRandomSampler
from xxhash import xxh3_64

from ledger.arrays import Ints
from ledger.errors import LedgerError
from ledger.order import devices, generators, seeds
from ledger.order.batches import Items
from ledger.order.copies import CannotCopy, detached
from ledger.order.dealing import Ordering
from ledger.order.epochs import tell_epoch
from ledger.order.wrapping import layers

# Indices read at a time. Fingerprints in released states depend on this number.
BLOCK = 4096
_TORCHS_SHUFFLES = RandomSampler.__iter__, SubsetRandomSampler.__iter__, DistributedSampler.__iter__


class Block(NamedTuple):
    """The next few thousand indices that a sampler gave."""

    start: int
    indices: Ints
    sizes: list[int]
    """Those of its batches, if the sampler gives batches."""
    fingerprint: int
    """Of the order from its start to the end of this block."""
    items: Items | None = None
    """With `index_of`, what the sampler gave for each index."""


class Blocks(Protocol):
    """An order that can be read from its start."""

    def blocks(self, trial: bool = False) -> Iterator[Block]: ...


def own_generators(sampler: Any) -> list[torch.Generator]:
    found = (getattr(one, "generator", None) for one in layers(sampler))
    return [generator for generator in found if isinstance(generator, torch.Generator)]


def draw_as_plain(sampler: Any, epoch: int) -> dict[str, str]:
    """Draw what the sampler would, by starting a copy of it. Returns the earlier states of the generators used."""
    before = generators.as_texts()
    with suppress(CannotCopy):
        copy = detached(sampler)
        tell_epoch(copy, epoch, every_layer=True)
        next(iter(copy), None)
    after = generators.as_texts()
    return {name: state for name, state in before.items() if state != after.get(name)}


@dataclass
class SamplerReader:
    """One epoch of a sampler, read in blocks under generators seeded for that epoch."""

    sampler: Any
    gives_batches: bool
    dataset_length: int
    epoch: int
    seed: int
    own_seed: int
    """For a generator that the sampler holds itself."""
    index_of: Callable[[Any], int] | None = None
    ordering: Ordering = field(default_factory=Ordering)

    def blocks(self, trial: bool = False) -> Iterator[Block]:
        """A `trial` runs a copy, so that a sampler which counts its iterations does not count this one."""
        sampler = detached(self.sampler) if trial else self.sampler
        hasher, start = xxh3_64(), 0
        for items in self._on_its_device(sampler):
            sizes = [len(item) for item in items] if self.gives_batches else []
            items = list(itertools.chain.from_iterable(items)) if sizes else items
            indices = self._checked(items if self.index_of is None else [self.index_of(item) for item in items])
            hasher.update(indices.tobytes() + np.array(sizes, np.int64).tobytes())
            kept = None if self.index_of is None else np.fromiter(items, object, len(items))
            yield Block(start, indices, sizes, hasher.intdigest() >> 1, kept)
            start += len(indices)

    def _on_its_device(self, sampler: Any) -> Iterator[list[Any]]:
        """A sampler also runs at start-up and in a load, where the default device need not be that of the loop."""
        source, device = self._seeded(sampler), self._device_for(layers(sampler)[-1])
        while True:
            with devices.as_default(device):
                items = next(source, None)
            if items is None:
                return
            yield items

    def _device_for(self, inner: Any) -> torch.device:
        """Torch's own samplers work only if the default device is that of their generator."""
        framework_draws = self.ordering.own_draws or self.ordering.shuffle_seed is not None
        if getattr(type(inner), "__iter__", None) in _TORCHS_SHUFFLES and not framework_draws:
            return next((one.device for one in own_generators(inner)), devices.CPU)
        default = devices.default_device()
        return devices.CPU if default.type == "meta" else default

    def _seeded(self, sampler: Any) -> Iterator[list[Any]]:
        own = [] if self.ordering.own_draws else own_generators(sampler)
        seed = seeds.derive(self.own_seed, seeds.SAMPLER, self.epoch, 1)
        own_states = [torch.Generator(one.device).manual_seed(seed).get_state() for one in own]
        source: Iterator[Any] | None = None
        ours = None
        while True:
            theirs, their_states = generators.save_rng(), [one.get_state() for one in own]
            try:
                for one, state in zip(own, own_states, strict=True):
                    one.set_state(state)
                if source is None or ours is None:
                    generators.seed_all(seeds.derive(self.seed, seeds.SAMPLER, self.epoch))
                    generators.load_texts(self.ordering.generators)
                    tell_epoch(sampler, self.ordering.told(self.epoch), every_layer=self.ordering.own_draws)
                    with self._shuffling_by_seed(sampler):
                        items = self._take(source := self._iterate(sampler))
                else:
                    generators.restore_rng(ours)
                    items = self._take(source)
                ours, own_states = generators.save_rng(), [one.get_state() for one in own]
            finally:
                generators.restore_rng(theirs)
                for one, state in zip(own, their_states, strict=True):
                    one.set_state(state)
            if not items:
                return
            yield items

    def _for_epoch(self, generator: torch.Generator, seed: int) -> torch.Generator:
        return generator.manual_seed(seed + self.ordering.told(self.epoch))

    def _shuffling_by_seed(self, sampler: Any) -> ExitStack:
        """A `RandomSampler` holds on to the generator that it has as it gives its first index."""
        inner, undo = layers(sampler)[-1], ExitStack()
        if self.ordering.shuffle_seed is not None and isinstance(inner, RandomSampler):
            undo.callback(setattr, inner, "generator", inner.generator)
            inner.generator = self._for_epoch(devices.new_generator(), self.ordering.shuffle_seed)
        return undo

    def _iterate(self, sampler: Collection[Any]) -> Iterator[Any]:
        if self.ordering.reshuffle_seed is None:
            # Many samplers are their own iterator, and start over at each `iter` or after their end. `chain` calls
            # `iter` once and `next` only until the end, as torch does.
            return itertools.chain(sampler)
        # One more is asked for, since a sampler may start over only when it is run to its end.
        items = list(itertools.islice(sampler, len(sampler) + 1))[: len(sampler)]
        generator = self._for_epoch(torch.Generator(), self.ordering.reshuffle_seed)
        places = torch.randperm(len(items), generator=generator, device="cpu")
        return map(items.__getitem__, places.tolist())

    def _take(self, source: Iterator[Any]) -> list[Any]:
        if not self.gives_batches:
            return list(itertools.islice(source, BLOCK))
        batches, count = [], 0
        while count < BLOCK and (batch := next(source, None)) is not None:
            try:
                # A copy, since some batch samplers empty one list and fill it again.
                batches.append(batch.tolist() if hasattr(batch, "tolist") else list(batch))
                count += len(batches[-1])
            except TypeError:
                raise LedgerError(f"{self._name} gave {batch!r:.60} where a list of indices was due.") from None
            if not batches[-1]:
                raise LedgerError(f"{self._name} gave an empty batch in epoch {self.epoch}. Leave those out.")
        return batches

    def _checked(self, items: list[Any]) -> Ints:
        try:
            indices = devices.to_numpy(items)
        except (ValueError, TypeError):
            indices = np.empty(0, object)
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            odd = next((item for item in items if not isinstance(item, int | np.integer)), items[0])
            raise LedgerError(
                f"{'index_of' if self.index_of else self._name} gave {odd!r:.60}, and a ledger records whole numbers. "
                "Pass index_of=, a function that returns the sample's number from what the sampler gives, such as "
                "index_of=lambda item: item[0]."
            )
        outside = indices[(indices < 0) | (indices >= self.dataset_length)]
        if outside.size:
            raise LedgerError(
                f"{self._name} gave the index {outside[0]}, and the dataset has {self.dataset_length} samples. "
                "Build the sampler for this dataset."
            )
        return indices.astype(np.int64, copy=False)

    @property
    def _name(self) -> str:
        return type(self.sampler).__name__
