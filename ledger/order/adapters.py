"""What kind of sampler the user has, and the order that it gives in each epoch."""

import copy
import inspect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sized
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from ledger.arrays import Ints
from ledger.errors import LedgerError
from ledger.order.batches import NO_INDICES, Order, Shard
from ledger.order.permutations import Feistel, Identity, Permutation, Randperm
from ledger.order.sampler_reader import SamplerReader, detached, own_generators
from ledger.order.sequential import SelfSplitOrder, SequentialOrder, SharedOrder
from ledger.order.shuffle import ShuffleSampler
from ledger.order.strided import Split, StridedOrder
from ledger.order.wrapping import layers

# Start-up reads no more than this many indices of a sampler, which may be endless.
_PROBE = 1 << 18


@dataclass(eq=False)
class SamplerAdapter(ABC):
    """The user's sampler with its batching, as something that gives an `Order` for any epoch and shard."""

    sampler: Any
    dataset_length: int
    batch_size: int | None
    """None if the sampler gives batches."""
    drop_last: bool
    split: bool | None
    """The user's `shard=`."""
    excluded: Ints

    each_once = False

    @abstractmethod
    def order(self, epoch: int, shard: Shard, seed: int) -> Order: ...

    @abstractmethod
    def length(self, epoch: int, shard: Shard, seed: int) -> int | None:
        """The batches of a whole epoch, if the sampler has a length."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What decides the order, by name."""

    def probe(self, shard: Shard, seed: int) -> tuple[int | None, int | None]:
        """What ranks compare at start-up: their number of batches, and a hash of their order's start."""
        return self.length(0, shard, seed), None

    def splits_itself(self, shard: Shard) -> bool:
        return False

    def repeats(self, shard: Shard, seed: int) -> bool:
        """Whether running the sampler leaves its order for that epoch as it was."""
        return True

    def default_seed(self) -> int:
        own = own_generators(self.sampler)
        return own[0].initial_seed() if own else torch.initial_seed()

    def check_shard(self, shard: Shard) -> None:
        if shard.world_size > 1 and self.split is None and named_shard(self.sampler) is None:
            raise LedgerError(
                f"{type(self.sampler).__name__} has no num_replicas, and this job has {shard.world_size} ranks. "
                "Pass shard=True to run it alike on every rank and have it split, or shard=False if it gives "
                "each rank other samples by itself."
            )

    def __str__(self) -> str:
        settings = self.settings()
        name = settings.pop("sampler")
        return f"{name}({', '.join(f'{key.split()[-1]}={value}' for key, value in settings.items())})"


class BuiltinSampler(SamplerAdapter):
    """`DistributedSampler`, `ShuffleSampler` and plain `shuffle=`: orders that we can make ourselves."""

    each_once = True
    _made: tuple[tuple[int, int, Shard], StridedOrder] | None = None

    @property
    def _distributed(self) -> bool:
        return isinstance(self.sampler, DistributedSampler)

    @property
    def _shuffles(self) -> bool:
        return bool(self.sampler.shuffle) if self._distributed else isinstance(self.sampler, RandomSampler)

    def _split(self, shard: Shard) -> Split:
        drop_samples = self._distributed and self.sampler.drop_last
        return Split(shard, self.batch_size or 1, drop_samples, self.drop_last)

    def order(self, epoch: int, shard: Shard, seed: int) -> Order:
        seed = int(self.sampler.seed) if self._distributed else seed
        if self._made is None or self._made[0] != (epoch, seed, shard):
            self._made = None  # one epoch's table at a time
            order = StridedOrder(self._permutation(epoch, seed), self._split(shard), self.excluded)
            self._made = (epoch, seed, shard), order
        return self._made[1]

    def _permutation(self, epoch: int, seed: int) -> Permutation:
        if isinstance(self.sampler, ShuffleSampler):
            return Feistel(self.dataset_length, seed, epoch)
        return Randperm(self.dataset_length, seed + epoch) if self._shuffles else Identity(self.dataset_length)

    def length(self, epoch: int, shard: Shard, seed: int) -> int:
        return self._split(shard).batches(self.dataset_length - self.excluded.size)

    def settings(self) -> dict[str, Any]:
        name = "ShuffleSampler" if isinstance(self.sampler, ShuffleSampler) else "DistributedSampler"
        seed = int(self.sampler.seed) if self._distributed and self._shuffles else None
        drop_last = bool(self._distributed and self.sampler.drop_last)
        return {
            "sampler": name,
            "shuffle": self._shuffles,
            "sampler seed": seed,
            "sampler drop_last": drop_last,
        }

    def check_shard(self, shard: Shard) -> None:
        if shard.world_size > 1 and self.split is False and not self._distributed:
            raise LedgerError(
                "shard=False says that the sampler splits itself, and a plain shuffle= loader gives every rank "
                "the whole dataset. Leave shard= out to have it split."
            )


class CustomSampler(SamplerAdapter):
    """Any other sampler or batch sampler."""

    _counted: tuple[tuple[int, Shard, int], int] | None = None

    def splits_itself(self, shard: Shard) -> bool:
        return shard.world_size > 1 and not self.split

    def _reader(self, epoch: int, shard: Shard, seed: int) -> SamplerReader:
        # A sampler that splits itself may rely on a generator that its user seeded for each rank.
        own = own_generators(self.sampler) if self.splits_itself(shard) else []
        own_seed = own[0].initial_seed() if own else seed
        return SamplerReader(self.sampler, self.batch_size is None, self.dataset_length, epoch, seed, own_seed)

    def order(self, epoch: int, shard: Shard, seed: int) -> SequentialOrder:
        kind = SelfSplitOrder if self.splits_itself(shard) else SharedOrder
        return kind(self._reader(epoch, shard, seed), shard, self.batch_size, self.drop_last, self.excluded)

    def length(self, epoch: int, shard: Shard, seed: int) -> int | None:
        try:
            count = len(self.sampler)
        except (TypeError, NotImplementedError):
            return None
        if self.splits_itself(shard):
            shard = Shard(0, 1)
        elif self.excluded.size and count < 2**31:
            if self._counted is None or self._counted[0] != (epoch, shard, seed):
                batches = self.order(epoch, shard, seed).batches(trial=True)
                self._counted = (epoch, shard, seed), sum(1 for _ in batches)
            return self._counted[1]
        return Split(shard, self.batch_size or 1, False, self.drop_last).batches(count)

    def probe(self, shard: Shard, seed: int) -> tuple[int | None, int | None]:
        length = self.length(0, shard, seed)
        if shard.world_size == 1:
            return length, None
        first, items = None, 0
        for block in self._reader(0, shard, seed).blocks(trial=True):
            first = block.fingerprint if first is None else first
            items += len(block.sizes or block.indices)
            if block.start >= _PROBE or not self.splits_itself(shard):
                return length, first
        # Counted, since a ragged sampler's length is often an estimate.
        return Split(Shard(0, 1), self.batch_size or 1, False, self.drop_last).batches(items), first

    def repeats(self, shard: Shard, seed: int) -> bool:
        reader = replace(self._reader(0, shard, seed), sampler=detached(self.sampler))
        blocks = itertools.takewhile(lambda block: block.start < _PROBE, reader.blocks())
        try:
            first = [block.fingerprint for block in blocks][:1]
            return first == [block.fingerprint for block in itertools.islice(reader.blocks(), 1)]
        except Exception:  # the pass raises it, at the batch where it belongs
            return True

    def settings(self) -> dict[str, Any]:
        seed = getattr(self.sampler, "seed", None) if isinstance(self.sampler, DistributedSampler) else None
        return {
            "sampler": type(self.sampler).__name__,
            **({"sampler seed": seed} if type(seed) is int else {}),
        }


def named_shard(sampler: Any) -> Shard | None:
    """The shard that a sampler, or the one inside a batch sampler, was built for."""
    for one in layers(sampler):
        if isinstance(size := getattr(one, "num_replicas", None), int):
            rank = getattr(one, "rank", None)
            return Shard(rank if isinstance(rank, int) else -1, size)
    return None


def _is_permutation(sampler: Any, size: int) -> bool:
    """Whether the sampler is one of those whose order `BuiltinSampler` makes, unchanged and over the whole dataset."""
    kind = type(sampler)
    if kind is SequentialSampler:
        return len(sampler) == size
    if kind is RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source) == size
    base = ShuffleSampler if isinstance(sampler, ShuffleSampler) else DistributedSampler
    if not isinstance(sampler, base) or not isinstance(dataset := getattr(sampler, "dataset", None), Sized):
        return False
    unchanged = all(getattr(kind, name) is getattr(base, name) for name in ("__iter__", "__len__", "set_epoch"))
    each = Split(Shard(0, sampler.num_replicas), 1, sampler.drop_last, False).samples(size)
    return unchanged and len(dataset) == size and sampler.total_size == each * sampler.num_replicas


def adapt_sampler(
    sampler: Any,
    dataset_length: int,
    batch_size: int | None,
    drop_last: bool,
    split: bool | None = None,
    excluded: Ints = NO_INDICES,
) -> SamplerAdapter:
    if batch_size is None and type(sampler) is BatchSampler:
        sampler, batch_size, drop_last = sampler.sampler, sampler.batch_size, sampler.drop_last
    if split not in (None, True, False):
        raise LedgerError(f"shard must be True, False or None, not {split!r}.")
    if split and (named := named_shard(sampler)) and named.world_size > 1:
        raise LedgerError(
            f"shard=True would split a sampler that has num_replicas={named.world_size} and splits itself. "
            "Leave shard= out."
        )
    if batch_size is not None and _is_permutation(sampler, dataset_length):
        return BuiltinSampler(sampler, dataset_length, batch_size, drop_last, split, excluded)
    try:
        repeatable = isinstance(copy.copy(sampler), Iterable) and not inspect.isgenerator(sampler)
    except TypeError:
        repeatable = False
    if not repeatable or (hasattr(sampler, "__next__") and type(sampler).__module__ in ("builtins", "itertools")):
        raise LedgerError(
            f"The sampler, a {type(sampler).__name__}, cannot be run again, so it could not be resumed. "
            "Pass an object whose __iter__ starts the order anew."
        )
    return CustomSampler(sampler, dataset_length, batch_size, drop_last, split, excluded)
