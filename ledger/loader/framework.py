"""All that an integration may do with a loader, beyond the loader's public members."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ledger.errors import LedgerError, warn
from ledger.loader import checkpoint
from ledger.loader.loader import LedgerLoader
from ledger.loader.mixin import session_of
from ledger.loader.passes import Mode
from ledger.order.position import Phase
from ledger.order.wrapping import named_shard


class SavedAt(NamedTuple):
    """Where a state stands."""

    step: int
    batch: int
    phase: Phase
    of_replay: bool


def saved_at(state: Mapping[str, Any]) -> SavedAt:
    saved = checkpoint.decode(state)
    position = checkpoint.position_of(saved)
    return SavedAt(position.step, position.batch, position.phase, saved.replay is not None)


def has_num_replicas(sampler: Any) -> bool:
    """Whether the sampler says which rank it is for, so that `record` needs no `shard=`."""
    return named_shard(sampler) is not None


class Upcoming(NamedTuple):
    """The batch that the model gets next."""

    ends_step: bool
    ends_epoch: bool


class FrameworkDriver:
    """Drives a loader for a framework, which reads ahead and has counters of its own.

    After `attach`, the framework may take batches from the loader as early as it likes. The integration calls
    `commit` as the model gets each one, and `end_epoch` when the framework's epoch is over:

        driver.attach()
        for batch in loader:
            driver.commit()
            train(batch)
            save(driver.state_at_last_step())
        driver.end_epoch()
    """

    def __init__(self, loader: Any, what: str) -> None:
        """`what` names the loader in the error if it is not one of ours."""
        if not isinstance(loader, LedgerLoader):
            raise LedgerError(
                f"{what} must be one loader from ledger.record or ledger.replay, not a {type(loader).__name__}."
            )
        self.loader: LedgerLoader[Any] = loader
        self._session = session = session_of(loader)
        self._tracker, self._plan = session.tracker, session.plan

    def attach(self, any_thread: bool = False) -> None:
        """`any_thread` allows seeded loading on other threads, for a model that draws from no global generator."""
        if self._tracker.mode is not Mode.FRAMEWORK and self._tracker.has_trained:
            warn(
                f"The loader is at step {self.loader.step} before training starts, so those steps are in the record "
                "and its steps are not the framework's. Use a plain loader for a tuner, or for a look at the data."
            )
        self._session.attach_framework(any_thread)

    # Where the loader stands.

    @property
    def replays(self) -> bool:
        return not self._plan.steerable

    @property
    def world_size(self) -> int:
        return self._plan.shard.world_size

    @property
    def length(self) -> int | None:
        return self._session.length()

    @property
    def accumulate(self) -> int:
        """This process's batches to a step. In a replay it may play several ranks in turn."""
        return self._plan.batches_per_step(self._tracker.position)

    @property
    def microbatch(self) -> int:
        """The batches so far of a step that has not ended."""
        return self._tracker.position.microbatch

    @property
    def had_last(self) -> bool:
        """Whether the pass has had its last batch, and has not been ended yet."""
        return self._tracker.position.phase == "done"

    @property
    def is_over(self) -> bool:
        """Whether this is a replay with no pass left."""
        return not self._session.has_pass_after(None)

    @property
    def coming_epoch(self) -> int:
        """The epoch of a pass that starts now."""
        return self._session.coming_start().epoch

    def batches_left(self) -> int:
        """The batches of the coming pass, for a loader with a length."""
        return 0 if self.is_over else self._plan.batches_left(self._tracker.next_start())

    # Batches and epochs.

    def upcoming(self) -> Upcoming:
        if (pending := self._session.apply(self._tracker.oldest_pending)) is None:
            raise LedgerError(
                "The model is about to get a batch that did not come from the recorded loader. Train on that loader "
                "itself, and do not iterate over it elsewhere while an epoch is under way."
            )
        batch, row = pending
        return Upcoming(row.optimizer_steps, batch.last)

    def commit(self) -> None:
        """The model gets the upcoming batch."""
        self.upcoming()
        self._session.advance()

    def cut_epoch(self) -> None:
        """The framework's epoch is shorter than the loader's, and the upcoming batch ends it and its step."""
        if not self.upcoming().ends_epoch:
            self._refuse_to_cut_replay()
            self._session.apply(self._tracker.cut_epoch)

    def end_epoch(self) -> None:
        """The framework's epoch is over. Batches that it took and did not commit are given up."""
        if self.microbatch:
            self.check_step(True, False, "End an epoch only where a step ends.")
        if self._tracker.position.phase == "under way":
            self._refuse_to_cut_replay()
        self._session.apply(self._tracker.end_epoch)

    def check_step(self, ends_step: bool, optimizer_steps: bool, remedy: str) -> None:
        """Raise unless the ledger and the framework agree on whether a batch ends a step."""
        if ends_step != optimizer_steps:
            ours, theirs = ("ends", "does not step") if ends_step else ("does not end", "steps")
            raise LedgerError(
                f"In epoch {self.loader.epoch} the optimizer {theirs} after a batch that {ours} a step of the "
                f"ledger, which has {self.accumulate} batch(es) to a step. {remedy}"
            )

    def _refuse_to_cut_replay(self) -> None:
        if self.replays:
            raise LedgerError(
                f"The framework ends its epoch at step {self.loader.step}, and the recorded one goes on. "
                "Replay with the limits of the recorded run."
            )

    # Checkpoints.

    def state_at_last_step(self, stepped: bool = True) -> dict[str, str]:
        """The state as of the optimizer's last step; `stepped` is False if it has yet to take the current one.

        No framework's checkpoint holds the gradients of a step under way, so a resume has to repeat its batches.
        """
        standing = self._session.save()
        if standing.step_start is not None and (standing.position.microbatch or not stepped):
            standing = standing._replace(position=standing.step_start)
        return checkpoint.encode(self._session.describe(standing))

    def restore(self, state: Mapping[str, Any]) -> None:
        """Load a state. A replay also takes that of a recording, if it starts at that very step."""
        if not self.replays or (saved := saved_at(state)).of_replay:
            self.loader.load_state_dict(state)
        elif saved.step != self.loader.step:
            raise LedgerError(
                f"The checkpoint is that of step {saved.step}, and the replay starts at step {self.loader.step}. "
                f"Pass start={saved.step} to ledger.replay."
            )
