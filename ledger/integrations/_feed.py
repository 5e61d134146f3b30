"""A loader as a framework's loop consumes it. No other integration module reaches into the loader's cursor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ledger.errors import LedgerError, warn
from ledger.loader.checkpoint import pack, unpack
from ledger.loader.loader import LedgerLoader
from ledger.loader.recorder import Recorder
from ledger.loader.replayer import Replayer
from ledger.order.batches import BatchInfo
from ledger.order.position import Position
from ledger.order.sequential import SequentialOrder


def saved_place(state: Mapping[str, Any]) -> Position:
    return unpack(state).place


def is_of_replay(state: Mapping[str, Any]) -> bool:
    return unpack(state).replay is not None


class Feed:
    def __init__(self, loader: Any, what: str) -> None:
        if not isinstance(loader, LedgerLoader):
            raise LedgerError(
                f"{what} must be one loader from ledger.record or ledger.replay, not a {type(loader).__name__}."
            )
        self.loader: LedgerLoader[Any] = loader
        self._cursor = loader._cursor
        self._step_start: Position | None = None

    def manage(self, any_thread: bool = False) -> None:
        """From now on batches count at `count` and passes end at `end_pass`, whatever the framework reads ahead."""
        cursor = self._cursor
        if not cursor.managed and cursor._live is not None and cursor._peeked() is None:
            warn(
                f"The loader is at step {self.loader.step} before training starts, so those steps are in the record "
                "and its steps are not the framework's. Use a plain loader for a tuner, or for a look at the data."
            )
        cursor.manage()
        cursor.any_thread = any_thread

    def tell_dataset(self) -> None:
        """Give the coming pass's epoch to a dataset with `set_epoch`, as Accelerate's own loaders do."""
        if callable(set_epoch := getattr(self.loader.dataset, "set_epoch", None)):
            peek = self._cursor._peeked()
            set_epoch((self._cursor._upcoming() if peek is None else peek.opening).epoch)

    # Where the loader stands.

    @property
    def replays(self) -> bool:
        return isinstance(self._cursor, Replayer)

    @property
    def world_size(self) -> int:
        return self._cursor.shard.world_size

    @property
    def length(self) -> int | None:
        return self._cursor.length()

    @property
    def in_step(self) -> int:
        """The batches so far of a step that has not ended."""
        return self._cursor.place.micro

    @property
    def had_last(self) -> bool:
        """Whether the pass has had its last batch, and has not been ended yet."""
        return self._cursor.place.phase == "done"

    @property
    def is_over(self) -> bool:
        """Whether this is a replay with no pass left."""
        return not self._cursor.has_pass_after(None)

    def batches_left(self) -> int:
        """The batches of the coming pass, for a loader with a length."""
        cursor, place = self._cursor, self._cursor._upcoming()
        if self.is_over:
            return 0
        if isinstance(cursor, Recorder) and place.order is None:
            source, length = cursor.options.source, self.length or 0
            each = 1 if source.splits_itself(cursor.shard) else (source.batch_size or 1) * self.world_size
            if place.position == place.batch * each and not source.excluded.size:  # one shape all through the epoch
                return max(0, length - place.batch)
            if isinstance(order := cursor.order(place.epoch), SequentialOrder):
                return sum(1 for _ in order.draws(place.position, trial=True))
        return sum(1 for _ in cursor._plan(place))

    def batches_behind(self, saved: Position, accumulate: int) -> int:
        """Where a framework that counts up to `len(loader)` must stand for the rest of a resumed epoch to fit.

        On the saved shape that is the saved count. On another, it is a whole number of steps and no more.
        """
        behind = saved.batch if self.length is None else min(saved.batch, self.length - self.batches_left())
        return max(0, behind) // accumulate * accumulate

    # Steps.

    @property
    def accumulate(self) -> int:
        """This process's batches to a step. In a replay it may play several ranks in turn."""
        cursor = self._cursor
        if not isinstance(cursor, Replayer):
            return cursor.accumulate
        attempt, share = cursor.playing()
        return attempt.accumulate * share

    def check_accumulation(self, setting: str, value: int) -> None:
        if value != self.accumulate:
            remedy = (
                f"Set it to {self.accumulate}: the recorded accumulation times the ranks that this process plays."
                if self.replays
                else f"Pass accumulate={value} to ledger.record."
            )
            raise LedgerError(
                f"{setting} is {value}, and the loader has {self.accumulate} batch(es) to a step, so its steps "
                f"would not be the optimizer's. {remedy}"
            )

    def check_step(self, ends_step: bool, optimizer_steps: bool, remedy: str) -> None:
        if ends_step != optimizer_steps:
            ours, theirs = ("ends", "does not step") if ends_step else ("does not end", "steps")
            raise LedgerError(
                f"In epoch {self.loader.epoch} the optimizer {theirs} after a batch that {ours} a step of the "
                f"ledger, which has {self.accumulate} batch(es) to a step. {remedy}"
            )

    def _waiting(self) -> BatchInfo:
        with self._cursor._lock:
            for one in self._cursor._open:
                for draw in one.handed:
                    if not draw.failed:
                        return draw
        raise LedgerError(
            "The model is about to get a batch that did not come from the recorded loader. Train on that loader "
            "itself, and do not iterate over it elsewhere while an epoch is under way."
        )

    def next_is_last(self) -> bool:
        return self._waiting().last

    def end_with_next(self) -> None:
        """The framework's epoch is shorter than the loader's, and the next batch ends it and its step."""
        if not (draw := self._waiting()).last:
            self._refuse_to_cut_replay()
            draw.last = True

    def next_ends_step(self) -> bool:
        draw = self._waiting()
        if draw.recorded is not None:
            return bool(draw.recorded.closes_step and draw.recorded.row["ends_step"])
        head = self._cursor._open[0]
        return draw.last or (self._cursor.place if head.begun else head.opening).micro + 1 >= self.accumulate

    def count(self) -> None:
        """The model gets the oldest batch that the loader has handed out."""
        self._waiting()
        before = self.place()
        self.loader.advance()
        self.note_received(before)

    def place(self) -> Position:
        return self._cursor.place.copy()

    def note_received(self, before: Position) -> None:
        """Remember where the current step began. `before` is the place before the current batch."""
        live = self._cursor._live
        if live is not None and live.received == 1:
            before = live.opening.copy()
        if not before.micro:
            self._step_start = before

    def end_pass(self) -> None:
        place = self._cursor.place
        if place.micro:
            self.check_step(True, False, "End an epoch only where a step ends.")
        if place.phase == "under way":
            self._refuse_to_cut_replay()
        self._cursor.end_pass()

    def _refuse_to_cut_replay(self) -> None:
        if self.replays:
            raise LedgerError(
                f"The framework ends its epoch at step {self.loader.step}, and the recorded one goes on. "
                "Replay with the limits of the recorded run."
            )

    # Checkpoints.

    def state(self, stepped: bool = True) -> dict[str, str]:
        """The state as of the optimizer's last step; `stepped` is False if it has yet to take the current one.

        No framework's checkpoint holds the gradients of a step under way, so a resume has to repeat its batches.
        """
        state = self.loader.state_dict()
        if self._step_start is not None and (self.in_step or not stepped):
            return pack(replace(unpack(state), place=self._step_start))
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        """Load a state. A replay also takes that of a recording, if it starts at that very step."""
        if self.replays and not is_of_replay(state):
            step = saved_place(state).step
            if step != self.loader.step:
                raise LedgerError(
                    f"The checkpoint is that of step {step}, and the replay starts at step {self.loader.step}. "
                    f"Pass start={step} to ledger.replay."
                )
        else:
            self.loader.load_state_dict(state)
        self._step_start = None

    def require_history(self, where: str, remedy: str) -> None:
        """The framework is not at its start, so the loader must not be either."""
        if not self.loader.step:
            raise LedgerError(
                f"Training goes on from {where}, and the loader has no state from there, so nothing says which "
                f"batches these weights have seen. {remedy}"
            )
