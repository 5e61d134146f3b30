"""What the loader needs from any sampler. `builtin.py`, `custom.py` and `mixture.py` provide it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from ledger.arrays import Ints
from ledger.format.states import SavedMixture, SavedRun
from ledger.order.batches import NO_INDICES, Order, Shard
from ledger.order.blocks import Blocks
from ledger.order.cursor import Cursor
from ledger.order.dealing import Dealing, Shuffling
from ledger.order.rest import Rest
from ledger.order.rounds import RoundsOrder
from ledger.order.sequential import Batching, Rounds, SelfSplitOrder, SharedOrder
from ledger.samplers.running.reader import Draws, own_generators
from ledger.samplers.running.restoring import DrawCounts
from ledger.samplers.wrapping import named_shard

Adapter = TypeVar("Adapter", bound="SamplerAdapter")
ShardArgument = bool | Literal["batches"] | None
Differing = Callable[[dict[str, Any]], list[str]]
"""Every rank calls it with some values, and gets the names of those that are not the same on all."""


class PassKey(NamedTuple):
    """All that decides a pass's order, besides the sampler."""

    epoch: int
    shard: Shard
    seed: int
    number: int = 0
    """Of the pass. It matters to a sampler that remembers what it has given."""
    shuffling: Shuffling = Shuffling()
    rest: Rest | None = None


class SavedSampler(NamedTuple):
    """What a state says of its sampler."""

    description: str
    run: SavedRun | None = None
    counts: DrawCounts = DrawCounts()
    mixture: SavedMixture | None = None


@dataclass(eq=False)
class SamplerAdapter(ABC):
    """The user's sampler with its batching, as something that gives an `Order` for any epoch and shard."""

    sampler: Any
    dataset: Any
    dataset_length: int
    batch_size: int | None
    """None if the sampler gives batches."""
    drop_last: bool
    split: ShardArgument
    """The user's `shard=`."""
    excluded: Ints
    index_of: Callable[[Any], int] | None = None

    dealing: Dealing | None = None

    each_once = False

    # Orders.

    @abstractmethod
    def order(self, key: PassKey) -> Order:
        """That of a pass which has begun, or is about to."""

    def order_for_new_pass(self, key: PassKey) -> Order:
        return self.order(key)

    def preview(self, key: PassKey) -> Order:
        """An order to look at, which leaves the coming passes as they are."""
        return self.order(key)

    @abstractmethod
    def is_plain_order(self, key: PassKey) -> bool:
        """Whether a job without the ledger has that order too. It has not if the ledger's seed decides it."""

    def samples_given_once(self, key: PassKey) -> int | None:
        """How many the sampler gives, if it ends and gives none twice but to fill up its last batch."""
        return self.dataset_length

    def _walk(self, blocks: Blocks, key: PassKey, drop_samples: bool = False) -> Order:
        """The order of those blocks, in this rank's batches."""
        shared = RoundsOrder if self.batching.rounds else SharedOrder
        batching = self._batching_for(key)._replace(drop_samples=drop_samples)
        return (SelfSplitOrder if self.splits_itself(key.shard) else shared)(blocks, key.shard, batching)

    # Drawing from the job's generators, under `Shuffling.own_draws`.

    def begin_drawing(self, key: PassKey) -> None:
        """Call `iter` on the sampler for that pass."""
        return

    def draw(self, key: PassKey, batches: int) -> Draws:
        """Run the sampler for that pass until it has given so many of each rank's batches."""
        return {}

    def draws(self, key: PassKey) -> tuple[Draws, set[str]]:
        """For a pass that has begun: its `Draws`, and all the generators that its start drew from."""
        return {}, set()

    # Lengths.

    @abstractmethod
    def length(self, key: PassKey) -> int | None:
        """The batches of a whole epoch, if the sampler has a length."""

    def declared_length(self, key: PassKey) -> int | None:
        """`length`, as far as that is known without running the sampler."""
        return self.length(key)

    def without_exclusions(self) -> "SamplerAdapter":
        other = copy.copy(self)
        other.excluded = NO_INDICES
        return other if self.excluded.size else self

    # Start-up and states.

    def start(self, differing: Differing) -> None:
        """At start-up, on every rank."""
        return

    @abstractmethod
    def settings(self, epoch: int | None = None) -> dict[str, Any]:
        """What decides the order, by name."""

    def describe(self, epoch: int) -> str:
        """The settings as attempts and states hold them."""
        settings = self.settings(epoch)
        listed = (f"{key.split()[-1]}={value}" for key, value in settings.items() if key != "sampler")
        return f"{settings['sampler']}({', '.join(listed)})"

    def save(self, key: PassKey, cursor: Cursor) -> SavedRun | None:
        """What a state needs besides its cursor."""
        return None

    def saved_mixture(self, key: PassKey, cursor: Cursor) -> SavedMixture | None:
        return None

    def check_mixture(self, saved: SavedMixture | None) -> None:
        """Raise `DataChanged` if the state is of another mixture."""
        return

    def note_told(self, epoch: int) -> None:
        """The job has called the sampler's own `set_epoch`."""
        return

    def begin_load(self) -> None:
        return

    @abstractmethod
    def resume(self, saved: SavedSampler, cursor: Cursor, key: PassKey) -> bool:
        """Bring the sampler to where the state has it. Returns False if that is seen to have failed."""

    def pass_epochs(self, key: PassKey) -> None:
        """Take the sampler through the epochs before that one, if it remembers them."""
        return

    @abstractmethod
    def take_over(self, new: Adapter) -> Adapter:
        """`new` was made once the dataset or the batching had changed. It gets what this one knows of the sampler."""

    # How the ranks share the data.

    def splits_itself(self, shard: Shard) -> bool:
        """Whether each rank has an order of its own."""
        if shard.world_size == 1 or self.split:
            return False
        if named_shard(self.sampler) is not None:
            return not self.each_once
        return self.split is False or (self.dealing is not None and not self.dealing.splits)

    @property
    def batching(self) -> Batching:
        batching = Batching(self.batch_size, self.drop_last, self.split == "batches", self.excluded)
        if (dealing := self.dealing) is None or not dealing.whole_batches:
            return batching
        size, drop_last = self.batch_size, self.drop_last
        if size is None:  # a batch sampler may name both
            size, drop_last = getattr(self.sampler, "batch_size", None), getattr(self.sampler, "drop_last", False)
        if self.excluded.size and (batching.whole or self.batch_size is None):
            size = None  # any batch may be left short
        return batching._replace(rounds=Rounds(size, bool(drop_last), dealing.fills))

    def _batching_for(self, key: PassKey) -> Batching:
        """In the rest of an epoch, the ledger's own batches are made anew, and a batch sampler's are thinned."""
        batching = self.batching
        if key.rest is None:
            return batching
        rounds = batching.rounds and batching.rounds._replace(size=self.batch_size)
        return batching._replace(whole=False, rounds=rounds, rest=key.rest)

    @property
    def generator(self) -> torch.Generator:
        """The one that the plain loader would shuffle with."""
        return next(iter(own_generators(self.sampler)), torch.default_generator)
