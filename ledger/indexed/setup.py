"""The setup of a loader over a dataset with indices: its sampler, and what the ranks know of each other's."""

import dataclasses
from typing import Any, Literal, NamedTuple

import torch

from ledger.errors import LedgerError, warn
from ledger.format.states import SavedRest, State
from ledger.indexed.options import Options, as_they_are_now
from ledger.indexed.rank_parts import RankParts
from ledger.indexed.startup_info import startup_info
from ledger.order.batches import Order, Shard
from ledger.order.cursor import Cursor
from ledger.order.dealing import Dealing, Shuffling
from ledger.order.rest import Rest
from ledger.plans.setup import RecordingSetup
from ledger.recording.recording import Recording, StartupInfo
from ledger.released.samplers import is_released
from ledger.samplers.adapter import PassKey, SamplerAdapter
from ledger.samplers.wrapping import named_shard


class AdaptedPass(NamedTuple):
    """A pass that went on in a new order."""

    number: int
    saved: SavedRest
    rest: Rest | None


class IndexedSetup(RecordingSetup):
    """`options` and `adapter` are made anew when the job changes its dataset or its batching in place."""

    def __init__(self, options: Options) -> None:
        adapter = options.adapter
        super().__init__(options, named_shard(adapter.sampler), adapter.generator)
        self.options, self.adapter, self.keys, self.sampler = options, adapter, options.keys, adapter.sampler
        self.parts: RankParts | None = None
        """After start-up, if each rank has an order of its own."""
        self.is_changed_in_place = False
        """Whether the job changes its dataset or its batching between epochs."""
        self._adapted: AdaptedPass | None = None
        self._has_split_of_state = self._has_told_of_generators = False
        self._seed_at_start_up: int | None = None
        """Of torch's global generator, until the first pass."""
        if options.dealing is not None:
            self.deal(options.dealing, Cursor())
        self._choose_generators()

    @property
    def ranks_share(self) -> Literal["order", "epochs"]:
        """A batch sampler's length is often an estimate, so its ranks may differ in theirs all the same."""
        counts = {None} if self.parts is None else self.parts.batches
        is_even = len(counts) == 1 and None not in counts and self.adapter.batch_size is not None
        return "order" if self.parts is None or is_even else "epochs"

    # Orders.

    def key(self, cursor: Cursor) -> PassKey:
        """The key to the order that the pass at `cursor` takes its batches from. `set_order` can name another
        epoch's.
        """
        wanted = cursor.order
        epoch = cursor.epoch if wanted is None or wanted.epoch is None else wanted.epoch
        adapted = self.adapted_at(cursor)
        return PassKey(
            epoch, self.shard, self.seed, cursor.passes, self.shufflings.at(cursor), adapted and adapted.rest
        )

    def adapted_at(self, cursor: Cursor) -> AdaptedPass | None:
        adapted = self._adapted
        return adapted if adapted and adapted.number == cursor.passes and cursor.phase == "under way" else None

    def epoch_key(self, cursor: Cursor) -> PassKey:
        """The key to the whole order of that cursor's own epoch."""
        return self.key(cursor)._replace(epoch=cursor.epoch, rest=None)

    @property
    def splits_itself(self) -> bool:
        """Whether each rank has an order of its own."""
        return self.adapter.splits_itself(self.shard)

    def order_at(self, cursor: Cursor) -> Order:
        return self.adapter.order(self.key(cursor))

    def length_at(self, cursor: Cursor) -> int | None:
        """The batches of that whole epoch, in the dataset that the loader has taken on."""
        return self.adapter.length(self.epoch_key(cursor))

    def coming_adapter(self) -> SamplerAdapter:
        """The adapter for the dataset as it is now. Nothing changes here, since one rank may ask alone."""
        return as_they_are_now(self.options).adapter if self.options.has_changed() else self.adapter

    # The job's own generators.

    def _choose_generators(self) -> None:
        """Under seeding="off" the job's generators decide the order, unless several ranks have to agree on one."""
        is_own = self.shard.world_size == 1 or self.splits_itself
        dealt = Shuffling() if self.dealing is None else self.dealing.shuffling
        as_plain = dealt.as_plain or (is_own and not self.seeds_loading and self.options.naming.does_loading)
        own_draws = as_plain or dealt.own_draws
        apart = () if self.parts is None or own_draws else self.parts.generators_apart
        self.shufflings.amend(as_plain=as_plain, own_draws=own_draws, apart=apart)

    def tell_of_generators(self, drew_from: set[str], shuffling: Shuffling) -> None:
        """The ranks compared their generators at start-up, and the ledger's draws follow that."""
        earlier, self._seed_at_start_up = self._seed_at_start_up, None
        if drew_from and not shuffling.own_draws and earlier not in (None, torch.initial_seed()):
            warn(
                f"The job has been seeded again since ledger.record. Whether {type(self.sampler).__name__} draws alike "
                "on all ranks goes by the generators as they were then. Seed the job before ledger.record."
            )
        apart = drew_from & set(shuffling.apart)
        is_told = self.adapter.split is False or self.shard_spec.named is None
        if apart and not (is_told or self._has_told_of_generators):
            self._has_told_of_generators = True
            warn(
                f"{type(self.sampler).__name__} uses the global generator of {min(apart)}, which differs among this "
                "job's ranks. So each rank has draws of its own, as it would without the ledger. If the sampler takes "
                "its share of one shuffle, seed the ranks alike before ledger.record. Otherwise, pass shard=False."
            )

    # Start-up.

    def startup_info(self) -> StartupInfo:
        def with_parts(offered: list[Any]) -> StartupInfo:
            self.parts = RankParts(offered, self.options)
            return startup_info(self.options, self.shard, shuffling, seed, self.accumulate, self.parts)

        self.parts = None
        self._choose_generators()
        shuffling, seed = self.shufflings.coming, self._default_seed.value()
        return dataclasses.replace(
            startup_info(self.options, self.shard, shuffling, seed, self.accumulate, None), with_parts=with_parts
        )

    def start(self, recording: Recording) -> None:
        super().start(recording)

        def differing(mine: dict[str, Any]) -> list[str]:
            return list(recording.ask("start-up", lambda: mine, _differing))

        self.adapter.start(differing)
        self._seed_at_start_up = torch.initial_seed()
        self.follow_ranks()
        counts = set() if self.parts is None else self.parts.batches
        if len(counts) > 1 and None not in counts and self.adapter.split is None and self.shard_spec.named is not None:
            fewest, *_, most = sorted(count or 0 for count in counts)
            warn(
                f"The ranks' samplers have from {fewest} to {most} batches. "
                "Unless the loop is in DistributedDataParallel's join, the ranks with more will wait for the others "
                "for good. Even them out, or pass shard=False to say that this is meant."
            )

    def follow_ranks(self) -> None:
        self._choose_generators()
        if self.ranks_share == "epochs":
            self._level_ranks()

    # Changes.

    def check_unchanged(self) -> None:
        named, alone = named_shard(self.adapter.sampler), Shard(0, 1)
        if (named or alone) != (self.shard_spec.named or alone):
            raise LedgerError(
                f"The sampler's rank and num_replicas were {tuple(self.shard_spec.named or ())}, and now are "
                f"{tuple(named or ())}, which a loader cannot follow while it records. Take state = "
                "loader.state_dict(), call ledger.record again, and load the state into the new loader."
            )
        is_told = named is not None or self.adapter.split is not None or self.dealing or self._has_split_of_state
        if (ranks := self.shard.world_size) > 1 and not is_told:
            raise LedgerError(
                f"This job has {ranks} ranks, and the loader's sampler has no num_replicas, so nothing says how they "
                "share the data. Pass shard=True to ledger.record if every rank has the whole dataset and is to get "
                'a share of it, or shard="batches" if neighbouring samples belong together. Pass shard=False if each '
                "rank is to get all that its loader gives, as when it holds only its own part."
            )

    def may_have_changed(self) -> bool:
        return self.adapts or self.options.has_changed()

    def follow_dataset(self, can_follow: bool) -> bool:
        old, new = self.options, as_they_are_now(self.options)
        if new.dataset_fingerprint == old.dataset_fingerprint and not old.has_changed():
            return False
        if not can_follow:
            raise LedgerError(
                "The dataset has changed, and something has read ahead past the epoch's end, so batches of the earlier "
                "data are still on their way. Let it start anew for each epoch, with a track(...) for each."
            )
        self.options, self.adapter, self.keys, self.sampler = new, new.adapter, new.keys, new.adapter.sampler
        self.is_changed_in_place = True
        return True

    def deal(self, dealing: Dealing, start: Cursor) -> bool:
        """Follow a framework's way to deal out batches, unless the user has chosen one by a group or a sampler."""
        adapter, (named, _, local) = self.adapter, self.shard_spec
        if dealing == self.dealing or named is not None or local:
            return False

        def layout() -> tuple[object, ...]:
            return self.shard, adapter.batching.rounds, self.splits_itself, self.shufflings.coming

        before, self.dealing = layout(), dealing
        if adapter.split is not False:
            gives_samples = adapter.batch_size is not None and adapter.split != "batches"
            keeps_batches = not gives_samples or self.length_at(start) is None
            self.shufflings.follow(
                dataclasses.replace(dealing.shuffling, reshuffle_seed=None) if keeps_batches else dealing.shuffling
            )
            adapter.dealing = dealing._replace(whole_batches=dealing.whole_batches and self.shard.world_size > 1)
        self._choose_generators()
        return before != layout()

    def hear_epoch(self, epoch: int) -> None:
        self.adapter.note_told(epoch)

    def take_over(self, saved: State, key: PassKey, cursor: Cursor) -> None:
        """Go on from that state, whose pass has that key."""
        self.use_seed(key.seed)
        self.shufflings.restore(cursor, key.shuffling)
        if saved.shape.splits_itself and saved.origin is not None:  # a checkpoint may reseed the ranks
            self.shufflings.amend(apart=key.shuffling.apart)
        self._adapted = AdaptedPass(cursor.passes, saved.rest, key.rest) if saved.rest else None
        self._seed_at_start_up = None
        self._has_told_of_generators |= is_released(saved)  # its draws stay as they were
        has_split = saved.shape.world_size > 1 or (is_released(saved) and self.adapter.each_once)
        self._has_split_of_state = has_split and not saved.shape.splits_itself and saved.origin is not None


def _differing(offers: list[dict[str, Any]]) -> list[str]:
    return [name for name, value in offers[0].items() if any(offer.get(name) != value for offer in offers)]
