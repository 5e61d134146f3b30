"""Any sampler or batch sampler whose order we can learn only by running it."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler
from xxhash import xxh3_64_hexdigest

from ledger.errors import LedgerError
from ledger.format.states import SavedRun
from ledger.order.batches import Order, Shard
from ledger.order.cursor import Cursor
from ledger.samplers.adapter import Adapter, Differing, PassKey, SamplerAdapter, SavedSampler
from ledger.samplers.running.own_state import state_of
from ledger.samplers.running.reader import Draws, EpochSettings, declared_length, own_generators
from ledger.samplers.running.restoring import Restoring
from ledger.samplers.running.run import SamplerRun
from ledger.samplers.running.sampler_runs import SamplerRuns
from ledger.samplers.running.saved_runs import has_nothing_ahead, save
from ledger.samplers.wrapping import layers


@dataclass(eq=False)
class CustomSampler(SamplerAdapter):
    """Runs the user's own object, once for each pass."""

    _runs: SamplerRuns = field(init=False)
    _carries_state = True
    """False where the ranks' samplers have different states, since one rank's checkpoint resumes them all."""
    _counted: tuple[PassKey, int] | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self._runs = SamplerRuns(self.sampler, self.dataset)

    def epoch_settings(self, key: PassKey) -> EpochSettings:
        # A sampler that splits itself may rely on a generator that its user seeded for each rank.
        own = own_generators(self.sampler) if self.splits_itself(key.shard) and not key.shuffling.own_draws else []
        return EpochSettings(
            gives_batches=self.batch_size is None,
            dataset_length=self.dataset_length,
            epoch=key.epoch,
            seed=key.seed,
            rank=key.shard.rank if key.shuffling.apart else 0,
            own_seed=own[0].initial_seed() if own else key.seed,
            index_of=self.index_of,
            shuffling=key.shuffling,
        )

    def _sharers(self, shard: Shard) -> int:
        """How many ranks take their batches from one run."""
        return 1 if self.splits_itself(shard) else shard.world_size

    def run_of(self, key: PassKey) -> SamplerRun:
        settings = self.epoch_settings(key)
        return (self._runs.find(key.number, settings) or self._runs.add(key.number, settings)).run

    # Orders.

    def order(self, key: PassKey) -> Order:
        return self._walk(self.run_of(key), key)

    def order_for_new_pass(self, key: PassKey) -> Order:
        return self._walk(self._runs.for_new_pass(key.number, self.epoch_settings(key)), key)

    def preview(self, key: PassKey) -> Order:
        """A sampler that remembers is not run for a look alone: the pass and the look read one run."""
        runs, settings = self._runs, self.epoch_settings(key)
        if runs.memory.members().has_iterator:
            raise LedgerError(
                f"{type(self.sampler).__name__} keeps one running iterator, so a pass beside training would take its "
                "samples away from training. Use a DataLoader of its own over loader.dataset."
            )
        if runs.memory.remembers or not (key.shuffling.own_draws or runs.has_run(key.number)):
            return self.order(key)
        shuffling = replace(key.shuffling, own_draws=False, as_plain=False)
        return self._walk(runs.start(None, replace(settings, shuffling=shuffling)), key)

    def begin_drawing(self, key: PassKey) -> None:
        self._runs.start(key.number, self.epoch_settings(key)).reader.begin()

    def draw(self, key: PassKey, batches: int) -> Draws:
        run = self.run_of(key)
        run.draw_items(batches * (self.batch_size or 1) * self._sharers(key.shard))
        return run.reader.draws

    def draws(self, key: PassKey) -> tuple[Draws, set[str]]:
        reader = self.run_of(key).reader
        return reader.draws, reader.drew_from

    def samples_given_once(self, key: PassKey) -> int | None:
        if any(getattr(layer, "replacement", None) is True for layer in layers(self.sampler)):
            return None
        given, first_repeat = np.zeros(self.dataset_length, bool), None
        last_round = (self.batch_size or 1) * key.shard.world_size
        for block in self.run_of(key).blocks():
            is_new = np.zeros(len(block.indices), bool)
            is_new[np.unique(block.indices, return_index=True)[1]] = True
            is_new &= ~given[block.indices]
            given[block.indices] = True
            if first_repeat is None and not is_new.all():
                first_repeat = block.start + int(is_new.argmin())
            if first_repeat is not None and block.end - first_repeat >= max([last_round, *block.sizes]):
                return None
        return int(np.count_nonzero(given))

    def is_plain_order(self, key: PassKey) -> bool:
        """It is unless the sampler draws from what the ledger seeds. Many seed the global generators themselves."""
        run = self.run_of(key)
        run.draw_items(1)
        if key.shuffling.own_draws or not run.reader.drew_from or self._runs.memory.remembers:
            return key.shuffling.own_draws or not run.reader.drew_from
        settings = run.reader.settings
        other = self._runs.start(None, replace(settings, seed=settings.seed + 1, own_seed=settings.own_seed + 1))
        return other.fingerprint_at(run.end) == run.fingerprint

    # Lengths.

    def declared_length(self, key: PassKey) -> int | None:
        count = declared_length(self.sampler)
        return None if count is None else self.batching.per_rank(count, self._sharers(key.shard))

    def length(self, key: PassKey) -> int | None:
        """With exclusions, only the order itself shows how many batches are left."""
        declared = self.declared_length(key)
        if declared is None or declared >= 2**31 or not self.excluded.size or self.splits_itself(key.shard):
            return declared
        if self._counted is None or self._counted[0] != key:
            batches = [] if self._runs.memory.members().has_iterator else self.preview(key).batches()
            self._counted = key, sum(1 for _ in itertools.islice(batches, declared + 1))  # it may be endless
        return declared if self._runs.memory.has_iterator else min(declared, self._counted[1])

    def take_over(self, new: Adapter) -> Adapter:
        if isinstance(new, CustomSampler) and new.sampler is self.sampler:
            vars(new).update(_runs=self._runs, _carries_state=self._carries_state)
        return new

    # Start-up and states.

    def start(self, differing: Differing) -> None:
        self._carries_state = not differing({"state": xxh3_64_hexdigest((state_of(self.sampler) or "").encode())})

    def pass_epochs(self, key: PassKey) -> None:
        runs, settings = self._runs, self.epoch_settings(key)
        if not key.epoch or runs.has_run(key.number):
            return
        count = declared_length(self.sampler)
        drawn = 1 if count is None else count + 1  # the bound is for one that goes on past its length
        runs.repeat(((0, 1, drawn),), settings, SamplerRun.draw_items)
        if runs.memory.remembers and count is None:
            raise LedgerError(
                f"{type(self.sampler).__name__} remembers what it has given, and has no length, so nothing says how "
                f"far {key.epoch} epoch(s) took it. Count all the batches so far as those of epoch 0."
            )
        if runs.memory.remembers:
            runs.repeat(((0, key.epoch, drawn),), settings, SamplerRun.draw_items)

    def save(self, key: PassKey, cursor: Cursor) -> SavedRun | None:
        splits_itself = self.splits_itself(key.shard)

        def position_in(run: SamplerRun) -> int | None:
            if cursor.order or key.rest or cursor.phase == "fresh":
                return None
            if splits_itself:  # its position counts batches
                return run.end if run.drawn == cursor.position * (self.batch_size or 1) else None
            return cursor.position

        if (saved := save(self._runs, key.number, position_in)) is None:
            return None
        if splits_itself:
            saved = replace(saved, fingerprints=None, ahead="" if has_nothing_ahead(saved) else None)
        return saved if self._carries_state else replace(saved, before=None, begun=None, now=None, ahead=None)

    def note_told(self, epoch: int) -> None:
        self._runs.told = epoch

    def begin_load(self) -> None:
        self._runs.forget_unread()

    def resume(self, saved: SavedSampler, cursor: Cursor, key: PassKey) -> bool:
        run = saved.run if self.describe(key.epoch).startswith(saved.description) else None
        is_within = cursor.phase == "under way"
        return Restoring(self._runs, saved.counts).restore(run, key.number, self.epoch_settings(key), is_within)

    def settings(self, epoch: int | None = None) -> dict[str, Any]:
        seed = getattr(self.sampler, "seed", None) if isinstance(self.sampler, DistributedSampler) else None
        return {
            "sampler": type(self.sampler).__name__,
            **({"sampler seed": seed} if type(seed) is int else {}),
        }
