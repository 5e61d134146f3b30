"""All that an integration may do with a loader, beyond the loader's public members.

An integration declares its framework's accumulation, which foretells where a step ends. `decide_step` then says what
the optimizer did, and the row is written anew if that differs.
"""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.utils.data import DataLoader

from ledger.errors import LedgerError
from ledger.format.attempts import KeyOf, LoggedSteps
from ledger.format.directory import RunDirectory
from ledger.format.paths import PathLike
from ledger.loader.api import record
from ledger.loader.framework_view import FrameworkView
from ledger.loader.loader import LedgerLoader
from ledger.loader.making import record_with
from ledger.losses.graph import Elements
from ledger.order.batches import BatchInfo, Shard
from ledger.order.cursor import Cursor, Phase
from ledger.order.dealing import Dealing, Shuffling
from ledger.passes.pass_state import Mode
from ledger.plans.shards import grouped
from ledger.reading.scan.history import History
from ledger.reading.scan.snapshot import Snapshot
from ledger.replaying.setup import ReplaySetup
from ledger.resume import checkpoint
from ledger.resume.resumer import Start
from ledger.samplers.wrapping import named_shard
from ledger.session.guard import Moment
from ledger.session.standby import standing_by

__all__ = [
    "Cursor",
    "Dealing",
    "FrameworkDriver",
    "SavedAt",
    "Shard",
    "Shuffling",
    "Start",
    "from_rank_0",
    "grouped",
    "has_num_replicas",
    "record_dealt",
    "record_options",
    "recorded_key_of",
    "saved_at",
    "standing_by",
]


T = TypeVar("T")


def from_rank_0(value: T) -> T:
    box = [value]
    if grouped():
        dist.broadcast_object_list(box, 0)
    return box[0]


def record_options() -> dict[str, Any]:
    """The keyword arguments of `ledger.record`, with their defaults."""
    parameters = inspect.signature(record).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def record_dealt(loader: DataLoader[Any], path: PathLike, dealing: Dealing, **options: Any) -> LedgerLoader[Any]:
    """`ledger.record` and `FrameworkDriver.deal` in one start-up."""
    return record_with(loader, path, record_options() | options, dealing=dealing)


class SavedAt(NamedTuple):
    """Where a state stands."""

    step: int
    batch: int
    phase: Phase
    of_replay: bool
    accumulate: int


def saved_at(state: Mapping[str, Any]) -> SavedAt:
    saved = checkpoint.decode(state)
    cursor = checkpoint.cursor_of(saved)
    return SavedAt(cursor.step, cursor.batch, cursor.phase, saved.replay is not None, saved.shape.accumulate)


def has_num_replicas(sampler: Any) -> bool:
    """Whether the sampler says which rank it is for, so that `record` needs no `shard=`."""
    return named_shard(sampler) is not None


def recorded_key_of(path: PathLike) -> KeyOf | None:
    """How that run has found its keys in the loaded samples, if it has."""
    return History(Snapshot(RunDirectory.open(path)), None).ancestors[-1].attempt.key_of


def is_watched_run(path: PathLike) -> bool:
    return History(Snapshot(RunDirectory.open(path)), None).is_watched


class FrameworkDriver(FrameworkView):
    """Drives a loader for a framework, which reads ahead and has counters of its own.

    After `attach`, the framework may take batches from the loader as early as it likes. The integration calls
    `commit` as the model gets each one, `decide_step` once it knows whether the optimizer steps, and `end_epoch` when
    the framework's epoch is over:

        driver.attach()
        driver.deal(Dealing(...))
        for batch in loader:
            driver.commit()
            driver.decide_step(train(batch))
            save(driver.state_at_last_step())
        driver.end_epoch()
    """

    _numbered_attempt: int | None = None

    def attach(self, any_thread: bool = False) -> None:
        """Take the loader over, so that its batches count only at `commit`.

        `any_thread` allows seeded loading on other threads, for a model that draws from no global generator.
        """
        epoch_choice, tracker = self._rules.epoch_choice, self._rules.tracker
        if not self._controls.is_under_framework:
            self._guard.apply(epoch_choice.begin_epochs)
            if tracker.has_trained:
                raise LedgerError(
                    f"Other code has trained on this loader up to step {self.loader.step}, and the framework counts "
                    "its steps and epochs from 0. Give that code a plain loader, or one with a directory of its own."
                )
        self._tracking.change_mode(Mode.FRAMEWORK)
        self._fetcher.allows_any_thread = any_thread
        self.take_losses()

    def take_losses(self) -> None:
        """From now on, log a loss for each sample where the graph of the backward pass shows one."""
        self._session.losses.start()

    def describe_packs(self, lengths: Sequence[Sequence[int]] | None) -> None:
        """The tokens of each row in each pack of the batch that the model has."""
        self._session.losses.lengths = lengths

    def give_losses(self, losses: Any, targets: Any, counted: Any) -> None:
        """Each token's, from a model whose graph will not show them. Call it before the backward pass."""
        self._session.losses.backward(Elements(losses, targets, counted, are_classes=True))

    @property
    def why_no_losses(self) -> str | None:
        """Why the latest batch whose losses have arrived has none for each sample, if it has none."""
        taker = self._session.losses.taker
        return None if taker is None or taker.why is None else taker.why.sentence

    def deal(self, dealing: Dealing) -> None:
        """Give each rank the batches that the framework would give it. Every rank calls this."""
        if dealing.dispatch and not self.is_local:
            self.loader.generator = None  # Accelerate's dispatching loader seeds its workers from the global one
        if self.has_jobs_draws:
            dealing = dealing._replace(shuffling=replace(dealing.shuffling, as_plain=True))
        self._guard.apply(self._states.deal, dealing)
        if dealing.shuffling.as_plain or dealing.shuffling.own_draws:
            self._draws.broadcast = from_rank_0
        if isinstance(setup := self._setup, ReplaySetup) and dealing.whole_batches and self.length is None:
            with suppress(TypeError):  # the loader may have no length
                rounds, rest = divmod(len(self.plain), dealing.shard.world_size if dealing.splits else 1)
                setup.dealt_length = rounds + (bool(rest) and not self.plain.drop_last)

    def reserve(self) -> None:
        """Until `release`, another `ledger.record` with this path does not take the loader's place."""
        self._standby.reserve()

    def release(self) -> None:
        """The framework has stopped training on the loader."""
        self._standby.release()

    def stop_workers(self) -> None:
        """End the persistent workers, where the framework would end the plain loader's."""
        self._fetcher.drop_workers()

    def reserve_iterator(self, has_iterator: bool) -> None:
        """While the framework has its iterator, another one gives a hook an unrecorded look and disturbs nothing."""
        self._standby.has_iterator = has_iterator

    def go_round(self, epoch: int) -> None:
        """In that epoch of its own, the framework starts the loader again whenever it runs out."""
        self._declared.expect_restarts()
        self._shufflings.amend(epoch=epoch)

    def declare_accumulation(self, setting: str, batches: int) -> None:
        """The framework's `setting` gives a step that many batches. Every rank calls this, before training."""
        if not self.replays:
            self._guard.apply(self._states.declare_accumulation, batches)
        elif batches != self.accumulate:
            raise LedgerError(
                f"{setting} is {batches}, and the replay has {self.accumulate} batch(es) to a step. Set it to "
                f"{self.accumulate}: the recorded accumulation times the ranks that this process plays."
            )

    def follow_accumulation(self, batches: int) -> None:
        """The framework's number has changed while it trains. A replay keeps the recorded one."""
        if not self.replays:
            self._setup.accumulate = batches

    def number_epochs_from(self, first: int) -> None:
        """The framework would call `set_epoch(first)` on the user's sampler for a job's first epoch, if it can."""
        if hasattr(self._users.plain.sampler, "set_epoch"):
            self._shufflings.amend(first_epoch=first)

    # The global generators.

    def draw_as_plain(self) -> None:
        """From now on, an iterator over a whole epoch takes from the global generators what the plain one would."""
        self._draws.is_on = True

    def load_ahead(self) -> None:
        """Load the next batch before one leaves, as Accelerate's loader does. A stream does so by itself."""
        self._fetcher.loads_ahead = not self.is_stream

    def draw(self, epoch: int) -> bool:
        """Draw now for the pass of that epoch, which the job is about to join. Every rank calls this.

        Returns whether the order depends on the global generators.
        """
        draws, start = self._draws, Cursor(epoch, serial=epoch, passes=epoch)
        self._guard.apply(draws.pass_epochs, start)
        self._guard.apply(draws.draw, self.loader, start)
        draws.share(shared := self._guard.apply(draws.shared_draws, start), from_rank_0)
        return bool(shared)

    # Batches and epochs.

    @property
    def has_upcoming(self) -> bool:
        return self._guard.apply(self._counter.oldest_pending) is not None

    def upcoming(self) -> BatchInfo:
        """The batch that the model gets next."""
        if (pending := self._guard.apply(self._counter.oldest_pending)) is None:
            raise LedgerError(
                "The model is about to get a batch that did not come from the recorded loader. Train on that loader "
                "itself, and do not iterate over it elsewhere while an epoch is under way."
            )
        return pending[0]

    def number_upcoming(self, logged_at: int, by_batch: bool = False) -> None:
        """The framework's logs will have the upcoming batch at that step. With `by_batch`, they count batches.

        The attempt keeps what holds for its first batch, so that an export has the framework's numbers.
        """
        recording, cursor = self._session.writer.recording, self._counter.cursor
        if recording is None or recording.coordinator.process or recording.attempt == self._numbered_attempt:
            return
        self._numbered_attempt, facts = recording.attempt, recording.facts
        counting = LoggedSteps(logged_at - (cursor.serial if by_batch else cursor.step), by_batch)
        if counting != (facts.logged_steps or LoggedSteps()):
            with suppress(LedgerError):  # a full disk must not stop the job
                recording.write_branch(False, facts.parent, logged_steps=counting)

    def commit(self) -> None:
        """The model gets the upcoming batch."""
        self.upcoming()
        self._tracking.advance()

    def log_loss(self, loss: Any) -> None:
        """The framework's loss for the batch. A `loss` that the user has logged, often for each sample, is kept."""
        self.loader.log(**{"batch_loss" if self._counter.has_logged("loss") else "loss": loss})

    def decide_step(self, ends_step: bool) -> None:
        """Whether the optimizer steps after the batch that the model has. Until this call, the accumulation says.

        A step that does not end goes on in the next epoch. In a replay, this only checks.
        """
        if not self.replays:
            self._guard.apply(self._declared.decide_step, ends_step)
            return
        counted = self._counter.received
        # A pass's last batch is not checked: up to release 0.2.0 it ended a step, whatever the optimizer did.
        if counted is not None and not counted.batch.last and ends_step != counted.row.optimizer_steps:
            theirs, ours = ("steps", "did not") if ends_step else ("does not step", "did")
            raise LedgerError(
                f"In step {counted.row.step} the optimizer {theirs} after a batch where the recorded run's {ours}. "
                f"Accumulate as that run did, times the ranks that this process plays: it began with {self.accumulate}."
            )

    def restart_step(self) -> None:
        """The framework has thrown away the gradients of the step under way. Its batches keep their step's number."""
        if self.microbatch and not self.replays:
            self._guard.apply(lambda: self._counter.amend(microbatch=0))

    def cut_epoch(self) -> None:
        """The framework's epoch is shorter than the loader's, and the upcoming batch ends it."""
        if not self.upcoming().last:
            self._refuse_to_cut_replay()
            self._guard.apply(self._declared.cut_epoch)

    def end_epoch(self) -> None:
        """The framework's epoch is over. Batches that it took and did not commit are given up."""
        if self._counter.cursor.phase == "under way":
            self._refuse_to_cut_replay()
        self._guard.apply(self._counter.end_epoch)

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
        moment = self._guard.save()
        return self._encoded(moment, moment.step_start if moment.cursor.microbatch or not stepped else None)

    def state_at(self, earlier: Cursor | None) -> dict[str, str]:
        """The state at a `cursor` of the step under way, or else the present one."""
        return self._encoded(self._guard.save(), earlier)

    def _encoded(self, moment: Moment, earlier: Cursor | None) -> dict[str, str]:
        return checkpoint.encode(self._states.describe(moment._replace(cursor=earlier or moment.cursor)))

    def join(self, start: Start) -> None:
        """Go on with a job that began without the ledger."""
        if not self.replays or start.step != self.loader.step:
            self._states.join(start, self._session.start)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Load a state. A replay also takes that of a recording, if it starts at that very step."""
        if not self.replays or (saved := saved_at(state)).of_replay:
            self.loader.load_state_dict(state)
        elif saved.step != self.loader.step:
            raise LedgerError(
                f"The checkpoint is that of step {saved.step}, and the replay starts at step {self.loader.step}. "
                f"Pass start={saved.step} to ledger.replay."
            )
