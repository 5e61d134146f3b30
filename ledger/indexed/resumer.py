"""The states of a loader over a dataset with indices."""

import dataclasses

from msgspec import UNSET
from msgspec.structs import replace

from ledger.format.states import BatchLayout, Origin, SavedShuffling, State
from ledger.indexed import joining
from ledger.indexed.plan import IndexedPlan
from ledger.indexed.restoring import DESCRIPTION_LENGTH, SamplerRestorer
from ledger.indexed.sample_check import SampleCheck
from ledger.indexed.setup import IndexedSetup
from ledger.indexed.state_load import IndexedStateLoad
from ledger.order.cursor import Cursor
from ledger.order.dealing import Shuffling
from ledger.resume import checkpoint
from ledger.resume.load_request import LoadRequest
from ledger.resume.resumer import Resumer, Resumption, Start, StateLoad
from ledger.samplers.adapter import PassKey


class IndexedResumer(Resumer):
    """A state has the position in the epoch's global order, and how far a sampler of the user's has been run."""

    def __init__(self, setup: IndexedSetup, plan: IndexedPlan, sample_check: SampleCheck | None = None) -> None:
        self._setup, self._plan, self._sample_check = setup, plan, sample_check
        self._shufflings = setup.shufflings

    def describe(self, cursor: Cursor, origin: Origin | None) -> State:
        setup = self._setup
        options, adapter, shard, recording = setup.options, setup.adapter, setup.shard, setup.recording
        parts = setup.parts if setup.parts is not None and setup.parts.datasets_differ else None
        if adapter.each_once and not parts:
            batches = setup.length_at(cursor)
        else:
            batches = None if recording is None else recording.batches_per_epoch
        key = setup.key(cursor := self._for_all_ranks(cursor))
        shuffling, adapted = self._shufflings.latest(cursor), setup.adapted_at(cursor)
        return State(
            origin=origin,
            place=checkpoint.saved_cursor(cursor),
            shape=BatchLayout(
                world_size=shard.world_size,
                batch_size=adapter.batch_size,
                drop_last=adapter.drop_last,
                accumulate=setup.accumulate,
                splits_itself=setup.splits_itself,
                excluded=options.excluded_hash if setup.parts is None else setup.parts.excluded,
            ),
            dataset_length=max(parts.lengths) if parts else adapter.dataset_length,
            keys=options.keys.fingerprint if options.keys and not parts else None,
            subset=None if parts else options.subset,
            parts=(parts and parts.fingerprint) or UNSET,
            has_changed=setup.is_changed_in_place or UNSET,
            seed=setup.seed_to_save,
            sampler_run=adapter.save(key, cursor) or UNSET,
            mixture=adapter.saved_mixture(key, cursor) or UNSET,
            sampler=adapter.describe(key.epoch)[:DESCRIPTION_LENGTH],
            rows=options.common_rows(shard) or UNSET,
            ordering=UNSET if shuffling == Shuffling() else SavedShuffling(**dataclasses.asdict(shuffling)),
            rest=adapted.saved if adapted else UNSET,
            steps_per_epoch=-(-batches // setup.accumulate) if batches else None,
        )

    def _for_all_ranks(self, cursor: Cursor) -> Cursor:
        """This rank's last batch does not end the epoch if another rank may have more."""
        setup, parts = self._setup, self._setup.parts
        if cursor.phase != "done" or parts is None or setup.ranks_share == "order" or cursor.order:
            return cursor
        is_longest = setup.adapter.batch_size is not None and cursor.position == parts.most_batches
        return cursor if is_longest or not self._plan.is_at_end(cursor) else replace(cursor, phase="under way")

    def check(self, saved: State, present: State) -> None:
        self._setup.adapter.check_mixture(saved.mixture or None)
        super().check(saved, present)

    def state_load(self, load: LoadRequest) -> StateLoad:
        return IndexedStateLoad(load, self._setup, self._plan, self._sample_check)

    def joining(self, start: Start) -> Resumption:
        setup = self._setup
        shuffling = self._shufflings.coming
        key = PassKey(start.epoch, setup.shard, setup.seed, start.epoch, shuffling)
        cursor, joined, warnings = joining.locate(setup.adapter, key, start, setup.accumulate)
        state = dataclasses.replace(
            self.describe(cursor, None), sampler_run=UNSET, ordering=SavedShuffling(**dataclasses.asdict(shuffling))
        )
        resumption, _ = SamplerRestorer(setup, self._plan).resumption(state, state)
        return resumption._replace(warnings=warnings, joined=joined)
