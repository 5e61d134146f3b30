"""Seeing from torch whether the loop trains on the batches that it takes. It is a guess, so it only warns.

Two things show training: autograd's count of the operations on this thread, which stands still under `no_grad`, and
the steps of any optimizer. The second is not enough, since a gradient scaler skips a job's first steps.
"""

import inspect
import itertools
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ledger.errors import warn

# It is private. Where it is missing, it seems to rise always, and so no batch is taken for untrained.
_operations: Callable[[], object] = getattr(torch.autograd, "_get_sequence_nr", object)

_STEPS_FOR_PROOF = 3
_STEPS_FOR_PROOF_WITH_SCALER = 32
_MOST_OPTIMIZERS = 4096

_READ_AHEAD = (
    "{count} step(s) of batches left the loader before training began in epoch {epoch}, so the record and any saved "
    "state are that far ahead of the model. If something reads ahead, such as a prefetcher, pass it to ledger.record "
    "or loop over loader.track(prefetcher). If the loop fast-forwards after a resume, take that out: the loader goes "
    "on from its state by itself."
)
_UNTRAINED = (
    "The loop took {count} step(s) of batches in epoch {epoch} and did not train on them, and the record says that it "
    "did. Pass over data with loader.skip(steps) or exclude=, and leave a loop after training on a batch, not before."
)
_UNTRAINED_PASS = (
    "A pass over the training loader trained nothing, and it counts as epoch {epoch}, so a resumed job would train "
    "fewer epochs. For evaluation or statistics, iterate over loader.unrecorded()."
)
_STEPS_PART = (
    "The optimizer does not step where current.ends_step is true, so the ledger's steps are not the optimizer's, and a "
    "state may be saved with gradients pending. Pass the loop's accumulation as accumulate=, and step on "
    "loader.current.ends_step. A loop that counts needs enumerate(loader, loader.batch) to go on after a resume, and "
    "one behind a prefetcher needs loader.track(...)."
)
_CUT_AFTER_SAVE = (
    "A state was saved in epoch {epoch}, and the loop then left that epoch early. A resume from that state goes on "
    "with the batches that were cut off. Call set_epoch with the next epoch before you save."
)
_SAVED_WITHIN = (
    "A state was saved between two optimizer steps on the same batch. It counts that batch as done, so a resume would "
    "lose the later steps. If the loop cuts each batch into several, save after the last of them."
)
_ZIPPED = (
    "This loader's pass was left unfinished when another recorded loader's ended, as under the built-in zip. Their "
    "states then stand in different epochs, and a resume loses most of one. Use ledger.zip(a, b)."
)


class _Optimizers:
    """Counts the steps of all the optimizers of this process, while any witness is open."""

    def __init__(self) -> None:
        self.steps = 0
        self.last_step: dict[int, int] = {}
        """By the id of each optimizer, `steps` after its latest."""
        # These are weak, since a new optimizer may get an old id, and no sets, since one need not be hashable.
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._scaled: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Those whose first step a gradient scaler made."""
        self._hook: Any = None

    @property
    def has_scaler(self) -> bool:
        return bool(self._scaled)

    def start(self) -> None:
        self._hook = self._hook or register_optimizer_step_post_hook(self._stepped)

    def stop(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None
        self._known.clear()
        self._scaled.clear()
        self.last_step.clear()

    def _stepped(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling():  # a counter would make it compile the step anew each time
            return
        if id(optimizer) not in self._known:
            self._known[id(optimizer)] = optimizer
            if len(self.last_step) > _MOST_OPTIMIZERS:
                self.last_step.clear()
            files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
            if any("scaler" in file.rpartition("/")[2] for file in files):
                self._scaled[id(optimizer)] = optimizer
        self.last_step[id(optimizer)] = self.steps = self.steps + 1

    def since(self, steps: int) -> set[int]:
        return {optimizer for optimizer, last in self.last_step.copy().items() if last > steps}


_optimizers = _Optimizers()
_turns = itertools.count(1)
_witnesses: "weakref.WeakSet[Witness]" = weakref.WeakSet()


class Witness:
    """Follows one loader. What happens from a step's first batch to the next step's is taken to be that step's work.

    It says nothing until the loader has shown itself to be one for training, by two steps in a row with work and a
    step of an optimizer. Each kind of warning is given once.
    """

    def __init__(self) -> None:
        self._due: dict[str, str] = {}
        self._due_before_pass: dict[str, str] = {}
        self._said: set[str] = set()
        self._trains = self._has_stepped = False
        self._worked_in_a_row = 0
        # The pass under way.
        self._epoch: int | None = None
        self._batches = self._idle_steps = 0
        self._turn = self._turn_before = 0
        """When its last two batches came, among those of all loaders."""
        self._has_worked = self._partner_ended = self._may_count_late = False
        # The step under way.
        self._operations: object = 0
        self._steps_at_start = self._steps_at_batch = 0
        self._is_whole = self._is_empty = False
        self._stepped_early: set[int] = set()
        self._steps_at_save = 0
        # How the optimizers' steps have compared with the ledger's.
        self._agreed = self._missed = self._parted_in_a_row = 0
        self._last_step_missed_at: int | None = None
        self.stepped_last = False
        """Whether an optimizer stepped after the last batch of the pass that has just ended."""

    def batch(self, epoch: int, ends_step: bool, is_empty: bool, may_count_late: bool) -> None:
        """The loop gets a batch. With `may_count_late`, it may have trained on it already, as before `advance`."""
        steps = _optimizers.steps
        self._turn_before, self._turn = self._turn, next(_turns)
        if self._epoch is None:
            self._begin_pass(epoch, may_count_late)
        elif self._is_whole:
            self._judge_step()
        else:
            if steps != self._steps_at_batch:
                self._stepped_early |= _optimizers.since(self._steps_at_batch)
            self._steps_at_batch, self._is_whole, self._is_empty = steps, ends_step, self._is_empty or is_empty
            self._batches += 1
            return
        self._operations, self._is_whole, self._is_empty = _operations(), ends_step, is_empty
        self._steps_at_start = self._steps_at_batch = steps
        self._batches += 1
        self._partner_ended = False

    def _begin_pass(self, epoch: int, may_count_late: bool) -> None:
        self.settle()
        self._due_before_pass = self._due.copy()
        _witnesses.add(self)
        _optimizers.start()
        self._epoch, self._may_count_late, self._has_worked = epoch, may_count_late, False
        self._batches = self._idle_steps = 0
        self._stepped_early.clear()

    def _judge_step(self) -> None:
        """Decide whether the step that has just ended was trained on, and whether the optimizer stepped with it."""
        if self._steps_at_batch < self._steps_at_save < _optimizers.steps:
            self._judge_save()
        if _optimizers.steps != self._steps_at_batch and not self._stepped_early:
            self._agreed, self._parted_in_a_row = self._agreed + 1, 0
        elif self._has_work():
            self._compare_optimizers()
        else:
            self._worked_in_a_row = 0
            self._idle_steps += not self._is_empty
            return
        if self._idle_steps:
            self._suspect(_UNTRAINED if self._has_worked else _READ_AHEAD)
            self._idle_steps = 0
        self._has_worked = True
        if not self._trains:
            is_own = self._has_own_steps()
            self._worked_in_a_row = self._worked_in_a_row + 1 if is_own else 0
            self._has_stepped |= is_own and self.has_stepped
            self._trains = self._worked_in_a_row >= 2 and self._has_stepped
            self._speak()

    def _judge_save(self) -> None:
        """Optimizers have stepped both before and after a save. That is no fault if another loader fed them."""
        is_alone = not any(other is not self and other.is_in_pass for other in _witnesses)
        if is_alone and not (self._has_own_steps() or self._idle_steps):
            self._suspect(_SAVED_WITHIN)
            self._say(_SAVED_WITHIN)

    def _has_own_steps(self) -> bool:
        """Many steps of one optimizer are another loader's training, between two looks at this one."""
        return _optimizers.steps - self._steps_at_batch == len(_optimizers.since(self._steps_at_batch))

    def _has_work(self) -> bool:
        return _optimizers.steps != self._steps_at_start or _operations() != self._operations

    def _compare_optimizers(self) -> None:
        """It is enough that one optimizer steps with the ledger: a second may have a pace of its own."""
        early, self._stepped_early = self._stepped_early, set()
        if _optimizers.since(self._steps_at_batch) - early:
            self._agreed, self._parted_in_a_row = self._agreed + 1, 0
        elif early:
            self._parted_in_a_row += 1
        elif self._agreed and not self._is_empty:
            self._missed += 1
        needed = _STEPS_FOR_PROOF_WITH_SCALER if _optimizers.has_scaler else _STEPS_FOR_PROOF
        misses_often = self._missed >= needed and 2 * self._missed >= self._agreed
        if (misses_often or self._parted_in_a_row >= needed) and not self._may_count_late:
            self._suspect(_STEPS_PART)

    def pass_ended(self) -> None:
        """The loop has asked for a batch after the last."""
        if self._epoch is None:
            return
        for other in _witnesses:
            other.note_other_ended(self, self._batches, self._turn_before)
        self.stepped_last, missed = _optimizers.steps != self._steps_at_batch, self._missed
        if self._is_whole and not self._may_count_late:
            self._judge_step()
        if self._missed > missed and not _optimizers.has_scaler:
            self._last_step_missed_at = _optimizers.steps
        self._end_pass()

    def cut_after_save(self) -> None:
        """The pass is left just where a state was saved, which says that the pass goes on."""
        if self._epoch is not None and not self._partner_ended:
            self._suspect(_CUT_AFTER_SAVE)
            if self.has_stepped and self._has_own_steps() and not self._idle_steps:
                # Epochs of one step never show two steps in a row, which is what the other warnings wait for.
                self._say(_CUT_AFTER_SAVE)

    def pass_left(self) -> None:
        """A new pass starts, and the one before it was no peek. Anything may have run since its last batch."""
        if self._epoch is None:
            return
        if self._partner_ended:
            self._suspect(_ZIPPED)
            self._idle_steps = 0
        elif not (self._has_work() or self._is_empty or self._may_count_late):
            self._idle_steps += 1
        self._end_pass()

    def _end_pass(self) -> None:
        try:
            if self._idle_steps:
                self._suspect(_UNTRAINED if self._has_worked else _UNTRAINED_PASS)
        finally:
            self.forget_pass()

    def note_other_ended(self, other: "Witness", batches: int, turn: int) -> None:
        if other is not self and self._epoch is not None and self._batches - batches in (0, 1) and self._turn > turn:
            self._partner_ended = self._has_worked

    def withdraw_suspicions(self) -> None:
        """The latest pass does not count, and so neither does what it seemed to show."""
        self._due = self._due_before_pass.copy()

    def forget_pass(self) -> None:
        """It was taken back, or rolled back."""
        self._epoch, self._partner_ended = None, False

    def saved(self, is_iterating: bool) -> None:
        self._steps_at_save = _optimizers.steps
        if self._partner_ended and not is_iterating:
            self._suspect(_ZIPPED)

    def settle(self) -> None:
        """Judge the last step of a pass that has ended. The loop has had time to take it afterwards."""
        missed_at, self._last_step_missed_at = self._last_step_missed_at, None
        if missed_at == _optimizers.steps:
            self._suspect(_STEPS_PART)
        elif missed_at is not None:
            self._missed -= 1

    @property
    def is_in_pass(self) -> bool:
        return self._epoch is not None

    @property
    def has_stepped(self) -> bool:
        """Whether an optimizer has stepped since the loop got its batch."""
        return self._epoch is not None and _optimizers.steps != self._steps_at_batch

    def note_steps_warning(self) -> None:
        """Another check has warned of the optimizer's steps."""
        self._said.add(_STEPS_PART)

    def close(self) -> None:
        _witnesses.discard(self)
        if not _witnesses:
            _optimizers.stop()

    def _suspect(self, kind: str) -> None:
        self._due.setdefault(kind, kind.format(count=self._idle_steps, epoch=self._epoch))
        self._speak()

    def _speak(self) -> None:
        for kind in list(self._due) if self._trains else ():
            self._say(kind)

    def _say(self, kind: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            warn(self._due[kind])
