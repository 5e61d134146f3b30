"""`DistributedSampler`, `ShuffleSampler` and plain `shuffle=`: orders that we can make ourselves."""

import copy
import re
from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from ledger.arrays import Ints
from ledger.errors import LedgerError
from ledger.order.adapters import PassKey, Resumed, SamplerAdapter, describe
from ledger.order.batches import Order, Shard
from ledger.order.devices import CPU, new_generator
from ledger.order.large_randperm import randperm
from ledger.order.memory import SavedSampler
from ledger.order.permutations import Feistel, Identity, Permutation, Randperm
from ledger.order.position import Position
from ledger.order.rounds import RoundsOrder
from ledger.order.sequential import SharedOrder
from ledger.order.shuffle import ShuffleSampler
from ledger.order.strided import PermutationBlocks, Split, StridedOrder
from ledger.order.wrapping import torch_twin

_SHUFFLED = re.compile(r"DistributedSampler\(shuffle=True, seed=(None|-?[0-9]{1,20}),")


class BuiltinSampler(SamplerAdapter):
    """Computes the sampler's order without running it.

    `shuffle=True` gets the order of a `DistributedSampler` with the run's seed. Many scripts use the one in a single
    process and the other on several, so each can go on from the other's state.
    """

    each_once = True
    _made: tuple[tuple[Any, ...], Permutation] | None = None
    _strided: tuple[Split, Ints, Order] | None = None
    _inherited_seed: int | None = None
    """For `shuffle=True`: the seed of the `DistributedSampler` that it took over from."""
    _inherited_epoch: int | None = None
    """For a `DistributedSampler`: the epoch that `shuffle=True` began, and that it finishes in that order."""

    @property
    def _distributed(self) -> bool:
        return isinstance(self.sampler, DistributedSampler)

    @property
    def _shuffles(self) -> bool:
        return bool(self.sampler.shuffle) if self._distributed else torch_twin(type(self.sampler)) is RandomSampler

    def _own_seed(self, epoch: int | None) -> int | None:
        """None stands for the run's seed."""
        if not self._distributed:
            return self._inherited_seed
        inherited = epoch is not None and epoch == self._inherited_epoch
        return int(self.sampler.seed) if self._shuffles and not inherited else None

    def _split(self, shard: Shard) -> Split:
        drop_samples = self._distributed and self.sampler.drop_last
        return Split(shard, self.batch_size or 1, drop_samples, self.drop_last, self.batching.rounds is not None)

    def _frameworks_seed(self, key: PassKey) -> int | None:
        ordering = key.ordering
        return ordering.shuffle_seed if ordering.reshuffle_seed is None and self._shuffles else ordering.reshuffle_seed

    def _shuffle(self, key: PassKey) -> tuple[int, int] | None:
        """The seed and the epoch that the pass is shuffled with."""
        for seed in self._frameworks_seed(key), self._own_seed(key.epoch):
            if seed is not None:
                return seed, key.ordering.told(key.epoch)
        return (key.seed, key.epoch) if self._shuffles else None

    def is_plain_order(self, key: PassKey) -> bool:
        return self._distributed or not self._shuffles or self._frameworks_seed(key) is not None

    def order(self, key: PassKey) -> Order:
        permutation, batching, split = self._permutation(key), self.batching_for(key), self._split(key.shard)
        rounds = batching.rounds
        if batching.whole or batching.rest or (rounds and not (rounds.fills or rounds.drop_last)):
            kind = RoundsOrder if rounds else SharedOrder  # arithmetic cannot give these batches, so they are walked to
            return kind(PermutationBlocks(permutation), key.shard, batching._replace(drop_samples=split.drop_samples))
        if self._strided is None or self._strided[0] != split or self._strided[1] is not self.excluded:
            self._strided = split, self.excluded, StridedOrder(permutation, split, self.excluded)
        return self._strided[2]

    def renewed(self, key: PassKey, fingerprint: int) -> int:
        return self._permutation(key).renewed(fingerprint)

    def _permutation(self, key: PassKey) -> Permutation:
        shuffle = self._shuffle(key)
        # Accelerate's seedable sampler shuffles on the default device.
        is_seedable = key.ordering.shuffle_seed is not None and key.ordering.reshuffle_seed is None
        device = new_generator().device if is_seedable and not self._distributed else CPU
        facts = shuffle, self.dataset_length, device
        if self._made is None or self._made[0] != facts:
            self._made = self._strided = None  # one epoch's table at a time
            self._made = facts, Identity(self.dataset_length) if shuffle is None else self._shuffled(*shuffle, device)
        return self._made[1]

    def _shuffled(self, seed: int, epoch: int, device: torch.device) -> Permutation:
        if isinstance(self.sampler, ShuffleSampler):
            return Feistel(self.dataset_length, seed, epoch)
        if device != CPU:
            return Randperm(self.dataset_length, seed + epoch, device)
        return randperm(self.dataset_length, seed + epoch)

    def length(self, key: PassKey) -> int:
        if not self.batching.whole:
            return self._split(key.shard).batches(self.dataset_length - self.excluded.size)
        if self.excluded.size:
            return sum(1 for _ in self.order(key).batches())
        return self.batching.per_rank(self.dataset_length, key.shard.world_size)

    def settings(self, epoch: int | None = None) -> dict[str, Any]:
        return {
            "sampler": "ShuffleSampler" if isinstance(self.sampler, ShuffleSampler) else "DistributedSampler",
            "shuffle": self._shuffles,
            "sampler seed": self._own_seed(epoch),
            "sampler drop_last": bool(self._distributed and self.sampler.drop_last),
        }

    def describe(self, epoch: int) -> str:
        return describe(self.settings(epoch))

    def resumed(self, description: str, saved: SavedSampler | None, position: Position, key: PassKey) -> Resumed:
        seed = epoch = None
        shuffled = _SHUFFLED.match(description)
        if shuffled and self._shuffles and not isinstance(self.sampler, ShuffleSampler):
            if shuffled[1] != "None":
                seed = int(shuffled[1])
            elif position.phase != "fresh":
                epoch = key.epoch
        if (seed if not self._distributed else None, epoch) == (self._inherited_seed, self._inherited_epoch):
            return Resumed(self)  # so that the order is made only once
        trial = copy.copy(self)
        vars(trial).update(_inherited_seed=None if self._distributed else seed, _inherited_epoch=epoch)
        return Resumed(trial, lambda: vars(self).update(vars(trial)))

    def change(self) -> str | None:
        if is_builtin(self.sampler, self.dataset_length):
            return None
        return f"The {type(self.sampler).__name__} no longer gives each of the {self.dataset_length} samples once"

    def check_shard(self, shard: Shard) -> None:
        if shard.world_size > 1 and self.split is False and not self._distributed:
            raise LedgerError(
                "shard=False says that the sampler splits itself, and a plain shuffle= loader gives every rank "
                "all of its dataset. If that is the whole data, pass shard=True to have it split. If it is only this "
                "rank's part, build it whole, or pass local=True with a directory and a state for each rank."
            )


def is_builtin(sampler: Any, size: int) -> bool:
    """Whether the sampler is one of those whose order `BuiltinSampler` makes, unchanged and over the whole dataset."""
    kind = torch_twin(type(sampler))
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
