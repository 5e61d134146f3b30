"""How one loader is set up: its data, its settings and its place among the ranks."""

from abc import ABC, abstractmethod
from typing import Any, Literal

import torch

from ledger.errors import LedgerError
from ledger.format.directory import Location
from ledger.format.states import State
from ledger.order.batches import Shard
from ledger.order.cursor import Cursor
from ledger.order.dealing import Dealing
from ledger.plans import shards
from ledger.plans.default_seeds import DefaultSeed
from ledger.plans.level import Level
from ledger.plans.options import CommonOptions
from ledger.plans.shuffling import ShufflingByPass
from ledger.recording.recording import Recording, StartupInfo
from ledger.samples.keys import Keys

RanksShare = Literal["order", "epochs", "length", None]
"""What each pass must have in common on all ranks, for rank 0 to check."""


class Setup(ABC):
    """It changes at start-up, at a load, when a framework deals the loader out, and when the job changes its data."""

    path: Location | None
    """Where the loader records, if it does."""
    shard_spec: shards.ShardSpec
    accumulate: int
    seeds_loading: bool
    shufflings: ShufflingByPass
    keys: Keys | None = None
    sampler: Any = None
    """The sampler whose `set_epoch` the loader follows, if any."""
    declares_steps = True
    """Whether the schedule says where the steps end. Otherwise the clock does."""
    raises_on_write_error = True
    adapts = False
    """Whether the loader goes on when the data has changed."""
    is_replay = False
    """Then `set_epoch`, `skip` and `set_order` do nothing, since the record has their effects already."""

    @property
    @abstractmethod
    def seed(self) -> int:
        """The run's seed."""

    @property
    @abstractmethod
    def shard(self) -> Shard: ...

    @property
    @abstractmethod
    def has_peers(self) -> bool:
        """Whether other processes have to be given their batches in step with this one."""

    @property
    def is_alone(self) -> bool:
        """Whether it starts up without the other processes."""
        return self.shard_spec.local or not shards.grouped()

    @property
    def ranks_share(self) -> RanksShare:
        return None

    # Start-up and the end.

    @abstractmethod
    def check_job(self, recording: Recording | None) -> None:
        """Raise unless the job has the processes that this loader needs."""

    @abstractmethod
    def startup_info(self) -> StartupInfo: ...

    @abstractmethod
    def start(self, recording: Recording) -> None:
        """Take on what the ranks have agreed at start-up."""

    def close(self) -> None:
        return

    # Changes.

    @abstractmethod
    def deal(self, dealing: Dealing, start: Cursor) -> bool:
        """Follow a framework from `start` on. Returns whether that changes the batches."""

    def check_unchanged(self) -> None:
        """Before each pass: raise if the job has made a change that the loader cannot follow."""
        return

    def may_have_changed(self) -> bool:
        """Whether `follow_dataset` may find something."""
        return False

    def follow_dataset(self, can_follow: bool) -> bool:
        """Before a pass or a load: take on the dataset and the batching as they are now. Returns if they are new."""
        return False

    def follow_ranks(self) -> None:
        """After a change, the ranks have compared their loaders anew."""
        return

    def hear_epoch(self, epoch: int) -> None:
        """The job has called `set_epoch` on `sampler`."""
        return


class RecordingSetup(Setup):
    """What all loaders that record have in common: how they come by their seed and their shard."""

    def __init__(self, options: CommonOptions, named: Shard | None, generator: torch.Generator) -> None:
        """`named` is the shard that the sampler was built for, and `generator` what the plain loader shuffles with."""
        self.path, self.shard_spec = options.path, shards.ShardSpec(named, options.group, options.local)
        self.accumulate, self.declares_steps, self.adapts = options.accumulate, options.declares_steps, options.adapts
        self.raises_on_write_error, self.seeds_loading = options.on_error == "raise", options.seeding != "off"
        self.shufflings = ShufflingByPass()
        self._default_seed = DefaultSeed(generator, options.path)
        self.recording: Recording | None = None
        self.dealing: Dealing | None = None
        self._seed, self._seed_was_given = options.seed, options.seed is not None
        self._is_on_its_own = options.local or options.trial
        self._level: Level | None = None
        """After start-up, if the ranks' passes may differ in length."""

    @property
    def seed(self) -> int:
        return self._default_seed.value() if self._seed is None else self._seed

    @property
    def seed_to_save(self) -> int | None:
        """None before start-up, when each rank may still have a default seed of its own."""
        return self.seed if self.recording is not None or self._seed_was_given or shards.launched_size() == 1 else None

    def seed_from(self, state: State) -> int:
        """The seed to go on with. A state from before start-up has none."""
        return self.seed if state.seed is None else state.seed

    def hold_seed_for(self, loader: Any) -> None:
        """Keep other loaders off this one's default seed for as long as it lives."""
        self._default_seed.hold(loader)

    def use_seed(self, seed: int) -> None:
        self._seed = self._default_seed.taken = seed

    @property
    def shard(self) -> Shard:
        if self.dealing is not None and self.shard_spec.group is None:
            return self.dealing.shard
        return shards.locate(*self.shard_spec) if self.recording is None else self.recording.shard

    @property
    def is_alone(self) -> bool:
        return self._is_on_its_own or not shards.grouped()

    @property
    def has_peers(self) -> bool:
        return self.recording is not None and self.recording.coordinator.size > 1

    def furthest(self, start: Cursor) -> tuple[int, int]:
        """Before the pass at `start`: the step and the serial of the rank that has had most batches."""
        if self._level is None or self.recording is None:
            return start.step, start.serial
        return self._level.furthest(self.recording.attempt, start.passes, start.step, start.serial)

    def check_job(self, recording: Recording | None) -> None:
        if self._is_on_its_own:
            return
        if recording is None:
            shards.require_group()
        elif recording.coordinator.size == 1 and shards.launched_size() > 1:
            raise LedgerError(
                f"This loader began to record as a world of one, and the job now has {shards.launched_size()} "
                "processes. Call init_process_group before its first batch or load, or pass local=True."
            )

    def start(self, recording: Recording) -> None:
        self.recording = recording
        self.use_seed(recording.seed)

    def _level_ranks(self) -> None:
        if self._level is None and self.recording is not None and self.has_peers:
            self._level = Level(self.recording.coordinator)

    def close(self) -> None:
        self._default_seed.is_open = False
        if self._level is not None:
            self._level.close()
