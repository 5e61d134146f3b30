"""Bringing one rank's sampler to where a state has it, and checking that it gives the saved order."""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from ledger.errors import DataChanged
from ledger.format.states import SavedRun, State
from ledger.indexed.order_check import Recent, check_epoch_so_far
from ledger.indexed.plan import IndexedPlan
from ledger.indexed.setup import IndexedSetup
from ledger.order.cursor import Cursor
from ledger.order.dealing import Shuffling
from ledger.order.rest import Had, Rest
from ledger.released import samplers as released
from ledger.released.samplers import is_released
from ledger.resume import checkpoint, compatibility
from ledger.resume.resumer import Resumption
from ledger.samplers.adapter import PassKey, SavedSampler
from ledger.samplers.running.reader import Draws

DESCRIPTION_LENGTH = 120
"""A state holds so many characters of its sampler's description."""


@dataclass
class SamplerRestorer:
    """It needs no other rank."""

    setup: IndexedSetup
    plan: IndexedPlan
    own_draws: Draws | None = None
    """How this rank's generators stood as the pass began, where that differs from the rank that saved the state."""

    def key_of(self, saved: State) -> PassKey:
        setup = self.setup
        seed = saved.seed if saved.seed is not None else setup.recording.seed if setup.recording else setup.seed
        names = [field.name for field in dataclasses.fields(Shuffling)] if saved.ordering else []
        shuffling = Shuffling(**{name: getattr(saved.ordering, name) for name in names})
        key = setup.key(checkpoint.cursor_of(saved))._replace(seed=seed, shuffling=shuffling, rest=None)
        return released.key_of(saved, setup.adapter, key)

    def restore(self, saved: State, cursor: Cursor, key: PassKey) -> tuple[int, list[str]]:
        """Returns the cursor's fingerprint, and warnings."""
        adapter, fingerprint = self.setup.adapter, cursor.fingerprint
        if is_released(saved):
            fingerprint, has_worked = released.resume(saved, adapter, cursor, key)
        else:
            sampler = SavedSampler(saved.sampler, self._run_of(saved), mixture=saved.mixture or None)
            has_worked = adapter.resume(sampler, cursor, key)
        if has_worked:
            return fingerprint, []
        message = (
            f"{type(adapter.sampler).__name__} remembers what it has given, and cannot be brought to where it was in "
            f"epoch {cursor.epoch}. Build it as at the job's first launch, with the same seed and any count of "
            "samples at 0, and load the state into a new loader: the ledger passes over what was trained on. "
            "Or give it a state_dict and a load_state_dict that hold what it remembers."
        )
        if cursor.phase == "under way":
            raise DataChanged(f"This epoch's order is not the one that was saved. {message}")
        return fingerprint, [f"The coming epochs' orders are not those of an unbroken run. {message}"]

    def _run_of(self, saved: State) -> SavedRun | None:
        run = saved.sampler_run or None
        return run if run is None or self.own_draws is None else dataclasses.replace(run, draws=self.own_draws)

    def resumption(self, saved: State, present: State, had: Had | None = None) -> tuple[Resumption, Recent]:
        """`had` is what the state's `rest` leaves out. Also returns the batches that only the record can vouch for."""
        setup, adapter = self.setup, self.setup.adapter
        cursor = compatibility.on_shape(checkpoint.cursor_of(saved), saved.shape, present.shape)
        key = self.key_of(saved)._replace(rest=Rest(had, saved.rest.batches) if had and saved.rest else None)
        fingerprint, doubts = self.restore(saved, cursor, key)
        cursor, recent = replace(cursor, fingerprint=fingerprint), []
        if cursor.phase == "under way":
            recent = check_epoch_so_far(adapter.order(key), cursor, saved.rest or None, self._run_of(saved))
        present = dataclasses.replace(present, sampler=adapter.describe(key.epoch)[:DESCRIPTION_LENGTH])
        warnings = [*compatibility.changes(saved, present), *doubts]
        if (given := setup.options.seed) not in (None, key.seed):
            warnings.append(f"The state brings the seed {key.seed}, which takes the place of seed={given}.")
        warnings += released.new_orders(saved, adapter, key, setup.shufflings.coming)

        def adopt() -> None:
            setup.take_over(saved, key, cursor)
            self.plan.check_dataset = None

        return Resumption(saved, cursor, key.seed, warnings, adopt), recent
