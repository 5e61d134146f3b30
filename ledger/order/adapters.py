"""What the loader needs from any sampler. `builtin_samplers.py` and `custom_samplers.py` provide it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from ledger.arrays import Ints
from ledger.errors import LedgerError
from ledger.order.batches import NO_INDICES, Order, Shard
from ledger.order.dealing import Dealing, Ordering
from ledger.order.memory import SavedSampler
from ledger.order.position import Position
from ledger.order.rest import Rest
from ledger.order.sampler_reader import own_generators
from ledger.order.sequential import Batching, Rounds
from ledger.order.wrapping import named_shard

ShardArgument = bool | Literal["batches"] | None


class PassKey(NamedTuple):
    """All that decides a pass's order, besides the sampler."""

    epoch: int
    shard: Shard
    seed: int
    number: int = 0
    """Of the pass. It matters to a sampler that remembers what it has given."""
    ordering: Ordering = Ordering()
    rest: Rest | None = None


class Probe(NamedTuple):
    """What the ranks compare at start-up."""

    batches: int | None
    start: int | None = None
    """A hash of the order's start."""
    follows_seed: bool = False
    """Whether that depends on the generators that the ledger seeds."""


class Resumed(NamedTuple):
    """How an adapter would go on from a state."""

    trial: "SamplerAdapter"
    """Gives the orders that it would give."""
    adopt: Callable[[], None] = lambda: None
    """Makes it so."""
    warnings: Sequence[str] = ()


@dataclass(eq=False)
class SamplerAdapter(ABC):
    """The user's sampler with its batching, as something that gives an `Order` for any epoch and shard."""

    sampler: Any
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

    @abstractmethod
    def order(self, key: PassKey) -> Order: ...

    @abstractmethod
    def length(self, key: PassKey) -> int | None:
        """The batches of a whole epoch, if the sampler has a length."""

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """What decides the order, by name."""

    @abstractmethod
    def resumed(self, description: str, saved: SavedSampler | None, position: Position, key: PassKey) -> Resumed:
        """`description` and `saved` are what `describe` and `save` gave for the state. It changes nothing."""

    @abstractmethod
    def is_plain_order(self, key: PassKey) -> bool:
        """Whether a job without the ledger has that order too. It has not if the ledger's seed decides it."""

    def samples_given_once(self, key: PassKey) -> int | None:
        """How many the sampler gives, if it ends and gives none twice but to fill up its last batch."""
        return self.dataset_length

    def follow_dataset(self, other: "SamplerAdapter") -> "SamplerAdapter":
        """`other` was made for the same sampler once the dataset had changed. Returns the one to go on with."""
        if type(other) is not type(self):
            return other
        self.dataset_length, self.excluded = other.dataset_length, other.excluded
        return self

    def after_epochs(self, key: PassKey) -> SavedSampler | None:
        """What `save` would give in that pass, had the sampler been run through each epoch before it."""
        return None

    def deal(self, dealing: Dealing) -> None:
        self.dealing = dealing

    def without_exclusions(self) -> "SamplerAdapter":
        other = copy.copy(self)
        other.excluded = NO_INDICES
        return other if self.excluded.size else self

    def preview(self, key: PassKey) -> Order:
        """An order to look at, which leaves the sampler and the coming passes as they are."""
        return self.order(key)

    def save(self, key: PassKey) -> SavedSampler | None:
        """What a state needs besides its position."""
        return None

    def renewed(self, key: PassKey, fingerprint: int) -> int:
        """The present fingerprint of that pass's order, if an earlier release gave it that one."""
        return fingerprint

    def probe(self, key: PassKey) -> Probe:
        return Probe(self.length(key))

    def start(self, key: PassKey, is_alike: Callable[[str], bool]) -> None:
        """At start-up, on every rank. `is_alike` tells whether all ranks pass it the same value."""
        return

    def draws_per_rank(self, key: PassKey, is_alike: Callable[[str], bool]) -> bool:
        """At start-up, on every rank: the value for `Ordering.per_rank`."""
        return False

    def shuffles_parts_alike(self, key: PassKey) -> bool:
        """Whether each rank has a fixed part of the data, and the ledger's one seed shuffles them all."""
        return False

    def splits_itself(self, shard: Shard) -> bool:
        return False

    def is_repeatable(self, key: PassKey) -> bool:
        """Whether a sampler in the same state gives the same order."""
        return True

    def loses_on_break(self) -> bool:
        """Whether the sampler goes on from where it was read to, which is ahead of where a `break` leaves the loop."""
        return False

    def change(self) -> str | None:
        """What the user has changed in the sampler since, if that cannot be followed."""
        return None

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

    def batching_for(self, key: PassKey) -> Batching:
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

    def check_shard(self, shard: Shard) -> None:
        if shard.world_size > 1 and self.split is None and named_shard(self.sampler) is None:
            raise LedgerError(
                f"{type(self.sampler).__name__} has no num_replicas, and this job has {shard.world_size} ranks. "
                'Pass shard=True to run it alike on every rank and deal out its samples one by one, shard="batches" '
                "to deal out whole batches if neighbouring samples belong together, as in a class-balanced sampler, "
                "or shard=False if it gives each rank other samples by itself."
            )

    def describe(self, epoch: int) -> str:
        return describe(self.settings())


def describe(settings: dict[str, Any]) -> str:
    """A sampler's settings as attempts and states hold them."""
    listed = (f"{key.split()[-1]}={value}" for key, value in settings.items() if key != "sampler")
    return f"{settings['sampler']}({', '.join(listed)})"
