"""`DistributedSampler`, `ShuffleSampler` and plain `shuffle=`: orders that we can make ourselves."""

import re
from collections.abc import Sized
from typing import Any

import torch
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler

from ledger.arrays import Ints
from ledger.format.states import SavedRun
from ledger.order import seeds
from ledger.order.batches import Order, Shard
from ledger.order.cursor import Cursor
from ledger.order.permutations import Feistel, Permutation, Randperm, Unshuffled
from ledger.order.shuffle import ShuffleSampler
from ledger.order.strided import PermutationBlocks, Split, StridedOrder
from ledger.randomness.devices import CPU, new_generator
from ledger.samplers.adapter import Adapter, PassKey, SamplerAdapter, SavedSampler
from ledger.samplers.custom import CustomSampler
from ledger.samplers.large_randperm import randperm
from ledger.samplers.running.reader import Draws
from ledger.samplers.wrapping import torch_twin

_SHUFFLED = re.compile(r"DistributedSampler\(shuffle=True, seed=(None|-?[0-9]{1,20}),")


class BuiltinSampler(SamplerAdapter):
    """Computes the sampler's order without running it.

    `shuffle=True` gets the order of a `DistributedSampler` with the run's seed. Many scripts use the one in a single
    process and the other on several, so each can go on from the other's state.
    """

    each_once = True
    _made: tuple[tuple[Any, ...], Permutation] | None = None
    _strided: tuple[Split, Ints, Order] | None = None
    _running: CustomSampler | None = None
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
        shuffling = key.shuffling
        return (
            shuffling.shuffle_seed if shuffling.reshuffle_seed is None and self._shuffles else shuffling.reshuffle_seed
        )

    def _shuffle(self, key: PassKey) -> tuple[int, int] | None:
        """The seed and the epoch that the pass is shuffled with."""
        for seed in self._frameworks_seed(key), self._own_seed(key.epoch):
            if seed is not None:
                return seed, key.shuffling.told(key.epoch)
        is_apart = "torch" in key.shuffling.apart and self.splits_itself(key.shard)
        seed = seeds.derive(key.seed, seeds.RANK, key.shard.rank) >> 1 if is_apart else key.seed
        return (seed, key.epoch) if self._shuffles else None

    def _is_drawn_by_job(self, key: PassKey) -> bool:
        """Whether the pass has the order of a `RandomSampler` itself, which draws from the job's generators."""
        is_own_shuffle = self._shuffles and (not self._distributed or key.epoch == self._inherited_epoch)
        return key.shuffling.as_plain and is_own_shuffle and self._frameworks_seed(key) is None

    def _in_place(self) -> CustomSampler:
        """What runs that `RandomSampler`. A `DistributedSampler` that finishes such an epoch gets one for that."""
        if self._running is None:
            sampler = RandomSampler(range(self.dataset_length)) if self._distributed else self.sampler
            batching = self.batch_size, self.drop_last, self.split, self.excluded
            self._running = CustomSampler(sampler, self.dataset, self.dataset_length, *batching)
        vars(self._running).update(excluded=self.excluded, dealing=self.dealing, split=self.split)
        return self._running

    def is_plain_order(self, key: PassKey) -> bool:
        return self._distributed or not self._shuffles or self._frameworks_seed(key) is not None

    def order(self, key: PassKey) -> Order:
        return self._in_place().order(key) if self._is_drawn_by_job(key) else self.preview(key)

    def order_for_new_pass(self, key: PassKey) -> Order:
        return self._in_place().order_for_new_pass(key) if self._is_drawn_by_job(key) else self.preview(key)

    def preview(self, key: PassKey) -> Order:
        permutation, batching, split = self.permutation(key), self._batching_for(key), self._split(key.shard)
        rounds = batching.rounds
        is_walked = batching.whole or batching.rest or (rounds and not (rounds.fills or rounds.drop_last))
        if is_walked or self.splits_itself(key.shard):  # arithmetic cannot give these batches
            return self._walk(PermutationBlocks(permutation), key, split.drop_samples)
        if self._strided is None or self._strided[0] != split or self._strided[1] is not self.excluded:
            self._strided = split, self.excluded, StridedOrder(permutation, split, self.excluded)
        return self._strided[2]

    def begin_drawing(self, key: PassKey) -> None:
        if self._is_drawn_by_job(key):
            self._in_place().begin_drawing(key)

    def draw(self, key: PassKey, batches: int) -> Draws:
        return self._in_place().draw(key, batches) if self._is_drawn_by_job(key) else {}

    def draws(self, key: PassKey) -> tuple[Draws, set[str]]:
        if self._is_drawn_by_job(key):
            return self._in_place().draws(key)
        return {}, {"torch"} if self._shuffles and self.generator is torch.default_generator else set()

    def permutation(self, key: PassKey) -> Permutation:
        shuffle = self._shuffle(key)
        # Accelerate's seedable sampler shuffles on the default device.
        is_seedable = key.shuffling.shuffle_seed is not None and key.shuffling.reshuffle_seed is None
        device = new_generator().device if is_seedable and not self._distributed else CPU
        facts = shuffle, self.dataset_length, device
        if self._made is None or self._made[0] != facts:
            self._made = self._strided = None  # one epoch's table at a time
            self._made = facts, Unshuffled(self.dataset_length) if shuffle is None else self._shuffled(*shuffle, device)
        return self._made[1]

    def _shuffled(self, seed: int, epoch: int, device: torch.device) -> Permutation:
        if isinstance(self.sampler, ShuffleSampler):
            return Feistel(self.dataset_length, seed, epoch)
        if device != CPU:
            return Randperm(self.dataset_length, seed + epoch, device)
        return randperm(self.dataset_length, seed + epoch)

    def length(self, key: PassKey) -> int:
        if self.splits_itself(key.shard):
            return self.batching.per_rank(self.dataset_length, 1)
        if not self.batching.whole:
            return self._split(key.shard).batches(self.dataset_length - self.excluded.size)
        if self.excluded.size:
            return sum(1 for _ in self.preview(key).batches())
        return self.batching.per_rank(self.dataset_length, key.shard.world_size)

    def settings(self, epoch: int | None = None) -> dict[str, Any]:
        return {
            "sampler": "ShuffleSampler" if isinstance(self.sampler, ShuffleSampler) else "DistributedSampler",
            "shuffle": self._shuffles,
            "sampler seed": self._own_seed(epoch),
            "sampler drop_last": bool(self._distributed and self.sampler.drop_last),
        }

    def save(self, key: PassKey, cursor: Cursor) -> SavedRun | None:
        return self._in_place().save(key, cursor) if self._is_drawn_by_job(key) else None

    def begin_load(self) -> None:
        if self._running is not None:
            self._running.begin_load()

    def resume(self, saved: SavedSampler, cursor: Cursor, key: PassKey) -> bool:
        seed = epoch = None
        shuffled = _SHUFFLED.match(saved.description)
        if shuffled and self._shuffles and not isinstance(self.sampler, ShuffleSampler):
            if shuffled[1] != "None":
                seed = int(shuffled[1])
            elif cursor.phase != "fresh":
                epoch = key.epoch
        self._inherited_seed, self._inherited_epoch = None if self._distributed else seed, epoch
        if self._is_drawn_by_job(key):
            running = self._in_place()
            if self._distributed and saved.run and "own 0" in saved.run.draws:
                running.sampler.generator = torch.Generator()
            return running.resume(saved._replace(description=""), cursor, key)
        return True

    def take_over(self, new: Adapter) -> Adapter:
        if isinstance(new, BuiltinSampler) and new.sampler is self.sampler:
            vars(new).update(_inherited_seed=self._inherited_seed, _inherited_epoch=self._inherited_epoch)
            new._running = self._in_place().take_over(new._in_place())  # noqa: SLF001
        return new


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
