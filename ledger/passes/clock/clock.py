"""Following one loader's batches through the loop. It has no torch, I/O or threads."""

import copy
from collections import deque
from collections.abc import Collection, Hashable

import msgspec
from msgspec.structs import replace

from ledger.passes.clock.late_fetch import LateFetch
from ledger.passes.clock.steps import StepEnds
from ledger.passes.clock.turns import MOST_REVISED, Evidence, Group, Revisions, Turn
from ledger.passes.rhythm import Rhythm

MOST_AHEAD = 4096
_MOST_TRACED = 32
"""A loop that takes more batches than this before its first work, on its own thread, has passed over them."""
_MOST_BEFORE_FOUND = 4
_MOST_SWALLOWED = 8
"""A prefetcher may take all of a pass this short before the loop has its first batch."""
_MOST_EXAMINED = 64
"""Backward passes of one group for which evidence is wanted."""
_NO_EVIDENCE = Evidence()


class _Loop(msgspec.Struct):
    """What has been learnt of the loop. It lasts as long as the clock."""

    ahead: int
    width: int
    """As in `Rhythm`."""
    has_reading_thread: bool
    thread: Hashable
    """The one that trains, if it is known."""
    backwards: int = 1
    """Of the latest whole group."""
    most_backwards: int = 1
    was_found: bool = False
    """Whether a graph has ever had the content of a batch."""
    has_made_backward: bool = False


class _Series(msgspec.Struct):
    """A pass, with those that follow on from it as batch follows batch."""

    groups: int = 0
    """Those whose work is over."""
    group_before: list[Turn] = []
    passed_over_first: int = 0
    late_backwards: int = 0
    """Those since the pass's end. They are another loader's, unless the first batches were read ahead after all."""
    is_doubted: bool = False
    """Whether there was work that has not shown its batch. If none does before the next batch, it is foreign."""
    is_foreign: bool = False
    """Whether the work in it is another loader's."""


class _PassSeen(msgspec.Struct):
    """The newest pass."""

    thread: Hashable = None
    """The one that reads it."""
    is_counted: bool = False
    """Whether the caller knows when the loop gets each batch, and tells the clock only then."""
    has_gradients: bool = False
    """Whether autograd was on as any batch left the loader."""
    given: int = 0
    steps_read: int = 0
    has_given_since_work: bool = False
    is_primed: bool = False
    """Whether its first batch was asked for at another line than the next ones, as by a prefetcher that fills up."""
    has_run_out: bool = False
    is_left: bool = False
    has_work: bool = False
    has_step: bool = False


class Clock:
    """Takes one loader's events, and keeps the answers in each batch's `Turn` up to date."""

    def __init__(self, rhythm: Rhythm | None = None, thread: Hashable = None) -> None:
        """`rhythm` is that of a loaded state, and `thread` the one that has made the loader or loaded that."""
        ahead, width, per_step, is_threaded, has_optimizer = rhythm or Rhythm()
        self.current: Turn | None = None
        """The batch that the loop has now."""
        self.trains = False
        """Whether the loop has been seen to train on this loader."""
        self.works = 0
        """How often work was taken to be for its batches."""
        self.revisions = Revisions()
        self._steps = StepEnds(self.revisions, has_optimizer, per_step)
        self._is_expected, self._owner = rhythm is not None, thread
        self._loop = _Loop(ahead, width, is_threaded, thread if is_threaded else None)
        self._series, self._pass, self._group = _Series(), _PassSeen(), Group()
        self._waiting: deque[Turn] = deque()
        """The batches that have left the loader, and that the loop has yet to get."""
        self._count = self._operations = 0
        self._late = LateFetch()

    def copy(self) -> "Clock":
        """The clock as it is now, to go back to if the coming pass is taken back."""
        other = copy.copy(self)
        vars(other).update(_steps=self._steps.copy(), _group=self._group.copy(), _waiting=self._waiting.copy())
        vars(other).update(_loop=replace(self._loop), _series=replace(self._series), _pass=replace(self._pass))
        return other

    def go_back_to(self, earlier: "Clock") -> None:
        """Become that copy, which is used up by this."""
        vars(self).update(vars(earlier))

    def start_anew(self, rhythm: Rhythm | None, thread: Hashable) -> None:
        """A state was loaded. What the clock has learnt is newer than that state's `rhythm`."""
        clock = Clock(self.rhythm or rhythm, thread)
        clock.trains, clock._steps.counts_batches = self.trains, self.counts_batches
        self.go_back_to(clock)

    def distrust_state(self) -> None:
        """From now on, only work in this launch shows that the loader is for training."""
        self._is_expected = False

    # Answers.

    @property
    def rhythm(self) -> Rhythm | None:
        """For a state. None if the loop does not train on the loader."""
        if not (self.expects_work or self._is_own_work):
            return None
        loop = self._loop
        return Rhythm(loop.ahead, loop.width, self.batches_per_step, loop.has_reading_thread, self._steps.has_optimizer)

    @property
    def expects_work(self) -> bool:
        return self.trains or self._is_expected

    @property
    def was_found(self) -> bool:
        """Whether its batches have been seen in a graph, so that there is no doubt that they are trained on."""
        return self._loop.was_found

    @property
    def has_optimizer(self) -> bool:
        return self._steps.has_optimizer

    @property
    def counts_batches(self) -> bool:
        """Whether the loop steers its optimizer by the number of steps, so that each batch has to stay a step."""
        return self._steps.counts_batches

    @property
    def batches_per_step(self) -> int:
        return self._steps.size_of_step(self._group, self._trained_in_group)

    @property
    def pass_has_work(self) -> bool:
        return self._pass.has_work

    @property
    def pass_has_step(self) -> bool:
        return self._pass.has_step

    @property
    def pass_has_gradients(self) -> bool:
        return self._pass.has_gradients

    @property
    def is_threaded(self) -> bool:
        """Whether another thread than the loop's reads the pass."""
        return self._loop.thread not in (None, self._pass.thread)

    @property
    def first_open_turn(self) -> int:
        """The number of the oldest batch for which an answer may still change."""
        lists = self._steps.oldest_assumed, self._series.group_before, self._group.turns
        return min((turns[0].number for turns in lists if turns), default=self._count)

    @property
    def has_fresh_batch(self) -> bool:
        """Whether the loop has a batch that it has yet to work on."""
        return bool(self._group.turns) and not self._group.has_work and self.current is not None

    @property
    def is_within_step(self) -> bool:
        """Whether more work may come without another batch leaving the loader."""
        return bool(self._waiting) or not self._group.optimizers or self._group.backwards < self._loop.most_backwards

    def is_waiting(self, turn: Turn) -> bool:
        """Whether the loop may yet get that batch."""
        return turn.is_received or turn in self._waiting

    @property
    def awaits_work(self) -> bool:
        """Whether the pass has run out ahead of the loop, which has yet to train on its last batch."""
        reads_ahead = (self._loop.ahead or self.is_threaded) and not self._series.is_foreign
        return bool(self._waiting or (reads_ahead and self._group.turns and not self._group.has_work))

    @property
    def may_be_swallowed(self) -> bool:
        """Whether the launch's first pass has run out so soon that a prefetcher may hold all of it."""
        now, turns = self._pass, self._group.turns
        is_untouched = not (self.trains or now.has_work or any(turn.forward_until for turn in turns))
        is_untouched &= not (self._series.late_backwards or all(turn.was_looked_at for turn in turns))
        return now.has_run_out and now.has_gradients and is_untouched and 0 < now.given <= _MOST_SWALLOWED

    def is_read_on_by(self, thread: Hashable) -> bool:
        """Whether a pass that this thread starts now is read by the same prefetcher as the one that has run out."""
        return self._pass.has_run_out and self.awaits_work and (thread == self._pass.thread or not self.is_threaded)

    @property
    def untrained_tail(self) -> int:
        """How many of its last batches the loop has received and has yet to train on. A state leaves them out."""
        turns, width, now = self._group.turns, self._loop.width, self._pass
        if not turns or self._group.has_work or self._series.is_foreign:
            return 0
        if (now.has_run_out and not self.awaits_work) or (now.is_left and now.has_work and turns[-1].is_last):
            return 0  # the loop has passed over the epoch's last
        return min(len(turns), width, now.given) if self.trains or (self._is_expected and len(turns) <= width) else 0

    def is_side_pass(self, is_rest: bool) -> bool:
        """Whether the pass, if it goes no further, was no training. `is_rest` says that it began in mid-epoch."""
        now, loop = self._pass, self._loop
        if not (self.expects_work and self._steps.has_optimizer) or now.has_work or self._series.is_foreign:
            return False
        if not now.given or now.steps_read >= now.given > 1:  # the second may be waiting for a step's number
            return False
        # A few batches may still be trained on after the end. And a loop may pass over an epoch's incomplete last
        # step, which must not come back in every later pass.
        few = max(loop.width, self._steps.per_step) if is_rest else loop.width if loop.width > 1 else 0
        return not now.has_run_out or now.given > loop.ahead + few * now.has_gradients

    # Asking for evidence.

    @property
    def wants_trace(self) -> bool:
        """Whether evidence may be wanted of the next batch."""
        if self._series.groups > 1:
            return self._loop.ahead > 1 or self.is_threaded
        return self._pass.given < _MOST_TRACED or (self.is_threaded and self._pass.has_work)

    def in_doubt(self, is_alone: bool) -> list[Turn]:
        """The batches that a backward pass could be for, if the events alone do not tell.

        `is_alone` says that no other loader has given a batch since this one's latest.
        """
        group, now = self._group, self._pass
        if (self._series.groups and not self._waiting) or self._series.is_foreign:
            return []
        if self._series.groups:
            is_unsure = self._has_no_other_sign or self._is_emptying
        elif self.expects_work:
            is_unsure = len(group.turns) + len(self._waiting) > 1 or now.has_run_out or not self._loop.was_found
        elif now.has_run_out or now.is_left:  # most likely a validation that is over
            is_unsure = now.has_gradients and now.given <= _MOST_TRACED
        else:
            is_unsure = not (is_alone and self._loop.was_found) or len(group.turns) + len(self._waiting) > 1
        turns = (*group.turns, *self._waiting) if is_unsure and group.examinations < _MOST_EXAMINED else ()
        traced = [turn for turn in turns if turn.trace is not None]
        return traced[:_MOST_TRACED] if self.is_threaded else traced[-_MOST_TRACED:]

    @property
    def wants_earliest(self) -> bool:
        """Whether the loop has gone on from a batch after a forward pass, which a backward pass may yet go through."""
        turns = self._group.turns
        if self._group.has_work or not turns or self._series.is_foreign or self._series.late_backwards:
            return False
        return any(turn.forward_until for turn in turns)

    # The loader's events.

    def begin_pass(self, thread: Hashable, follows_on: bool = False, is_counted: bool = False) -> None:
        """`follows_on` says that the loop goes from the last pass into this one as from batch to batch."""
        if not (follows_on or self._is_followed_on_by(thread)):
            self._end_series()
        elif self._group.has_work and not (self._waiting or self.is_threaded):
            self._close_group()
        self._pass = _PassSeen(thread, is_counted, self._pass.has_gradients)
        if is_counted:
            self._loop.ahead, self._loop.thread = 0, None

    def _is_followed_on_by(self, thread: Hashable) -> bool:
        last, turns = self._pass, self._group.turns
        if not last.has_run_out:
            return False
        is_unknown = not (self.trains or last.has_work) and last.given < _MOST_TRACED
        if thread == last.thread and (self.is_threaded or (is_unknown and thread != self._owner)):
            return True
        is_short = self.expects_work and len(turns) <= max(self._loop.width, self._steps.per_step)
        return not self._group.has_work and (last.has_work or is_short)  # the loop may be filling a group

    def _end_series(self) -> None:
        series, loop = self._series, self._loop
        if series.passed_over_first and series.late_backwards == series.passed_over_first * loop.backwards:
            loop.ahead = series.passed_over_first
        if self._group.has_work:
            self._close_group(is_whole=self._pass.has_run_out)
        elif self._pass.has_work:
            self._pass_over(self._group.turns)
        if not self.trains:
            self._steps.forget_assumed()
        self._waiting.clear()
        self._series, self._group, self.current = _Series(), Group(), None

    def batch(self, is_last: bool, has_gradients: bool, operations: int = 0, trace: object = None) -> Turn:
        """A batch leaves the loader. `has_gradients` is false where autograd is off, and `operations` is its count."""
        if self._series.is_doubted:
            self._stand_aside()
        turn, now, waiting = Turn(self._count, is_last, trace), self._pass, self._waiting
        self._count, self._operations = self._count + 1, operations
        now.has_gradients = has_gradients or (now.given > 0 and now.has_gradients)
        now.given, now.has_given_since_work = now.given + 1, True
        waiting.append(turn)
        most = self._loop.ahead if self._loop.thread in (None, now.thread) else MOST_AHEAD
        while waiting and (len(waiting) > most or not self._group.turns):
            self._receive()
        return turn

    def run_out(self, operations: int = 0, is_within_turn: bool = False) -> None:
        """The loader was asked for another batch, and has none. `is_within_turn`, the newest turn is cut short."""
        group, self._pass.has_run_out, self._operations = self._group, True, operations
        is_for_later = is_within_turn and len(group.turns) >= self._loop.width  # the loop has not asked for it yet
        if self._waiting and not (self.is_threaded or is_for_later):
            self._receive()
        elif not self.awaits_work:
            self.trains |= self._is_own_work
            if group.turns and not group.has_work:
                self._note_forward(group.turns[-1])
                self._pass_over(group.turns if self._pass.has_work else [])
            self.current = self.current if self.is_threaded else None

    def note_priming(self, is_primed: bool) -> None:
        self._pass.is_primed = is_primed

    def leave(self) -> None:
        """The loop has let go of the pass's iterator."""
        self._pass.is_left = True

    def drop_last(self) -> bool:
        """The newest batch will never reach the loop, unless it was trained on. Returns whether it is dropped."""
        if self._waiting:
            self._waiting.pop()
        elif self._group.turns and not self._group.has_work:
            self._group.turns.pop().is_received = False
        else:
            return False
        self._count -= 1
        return True

    def _receive(self) -> None:
        """The loop gets the oldest waiting batch."""
        if self._group.backwards:
            self._close_group()
        turns = self._group.turns
        if turns:
            self._note_forward(turns[-1])
        turns.append(turn := self._waiting.popleft())
        turn.is_received, turn.operations, self.current = True, self._operations, turn
        if len(turns) > MOST_REVISED:
            del turns[: MOST_REVISED // 2]
        if (self.trains or self._is_expected) and not self._series.is_foreign:
            self._foresee(turns)

    def _note_forward(self, turn: Turn) -> None:
        if self._operations > turn.operations:
            turn.forward_until = self._operations

    def _foresee(self, turns: list[Turn]) -> None:
        """Give the likeliest answers for a group that has grown. That spares the caller corrections."""
        width, newest = self._loop.width, turns[-1]
        if len(turns) > width and not self.trains:  # the state's job had gradients, and this one may have none
            for turn in turns[-1 - width : -1]:
                self.revisions.judge(turn, True, True)
            return
        if len(turns) > 1:
            self._steps.judge_without_step(turns[-2], turns[-2].is_trained)
        if len(turns) > width and not turns[-1 - width].forward_until:
            self._pass_over([turns[-1 - width]])
            # A loop that has passed over two batches is likely to go on so.
            newest.is_trained = len(turns) <= width + 1 or turns[-2].was_step_read
        newest.ends_step = self._steps.is_due(newest, min(len(turns), width))
        newest.ends_step &= newest.is_trained or not self._steps.has_optimizer

    # The loop's calls.

    def look(self) -> None:
        """The loop asks about its batch. If it does so each time that one leaves the loader, it has them all."""
        newest = self._waiting[-1] if self._waiting else self.current
        if newest is None or self._pass.has_work or self._series.groups or self.is_threaded:
            return
        newest.was_looked_at = True
        if len(self._waiting) == 1 and self._group.turns[-1].was_looked_at:
            self._loop.ahead = 0
            self._receive()

    def read_step(self) -> None:
        """The loop reads the number of steps."""
        group, turn = self._group, self.current
        if turn is not None and not group.optimizers:
            group.was_step_read = True
            if not (group.backwards or turn.was_step_read):
                turn.was_step_read, self._pass.steps_read = True, self._pass.steps_read + 1

    @property
    def may_fetch_late(self) -> bool:
        return bool(self._loop.ahead) or not self._pass.has_work

    def note_fetch(self, operations: int) -> None:
        """A batch is about to leave the loader. Here and in `ask`, the count leaves out backward passes."""
        self._late = self._late.after_batch(operations, not self._pass.given)

    @property
    def fetches_late(self) -> bool:
        """Whether the loop may have turned to a batch that it has fetched before its latest backward pass."""
        return bool(self._waiting and self._late.forward) and self._group.backwards >= self._loop.backwards

    def ask(self, operations: int, is_again: bool) -> None:
        """The loop logs for its batch or looks at it. `is_again` says that it has logged that name for it before."""
        if self.fetches_late and not self.is_threaded and (is_again or self._late.has_made_forward(operations)):
            self._receive()
        elif is_again:
            self.move_on()

    def move_on(self) -> None:
        """The loop does again what it does once for each batch. If no event can tell, it has the next one now."""
        is_done = self._group.backwards >= self._loop.backwards if self._has_no_other_sign else self._is_emptying
        if self._waiting and is_done:
            self._receive()

    @property
    def _has_no_other_sign(self) -> bool:
        """Whether no batch leaves the loader as the loop gets its next one."""
        return self._pass.has_run_out or self.is_threaded

    @property
    def _is_emptying(self) -> bool:
        """Whether the prefetcher seems to give what it holds without asking for more, as at the end of an `islice`."""
        has_done_all = self._group.backwards >= self._loop.most_backwards and not self._pass.has_given_since_work
        return has_done_all and self._series.groups > 0

    def conclude(self) -> None:
        """A state is saved. So if the optimizer has not stepped on this batch, it will not."""
        self._steps.conclude(self._group)

    def end(self) -> None:
        """The job ends, so what the loop has yet to train on will not be trained on."""
        self.conclude()
        if self.trains and not (self._group.has_work or self._series.is_foreign):
            self._pass_over(self._group.turns)

    # The loop's work.

    def backward(
        self, thread: Hashable, evidence: Evidence | None = None, is_alone: bool = True, operations: int = 0
    ) -> None:
        """A backward pass begins. `evidence` is what `in_doubt` and `wants_earliest` have just asked for."""
        self._loop.has_made_backward = True
        self._group.examinations += evidence is not None
        if self._waiting or not self._pass.has_work:
            self._late = self._late.after_backward(operations)
        self._work(thread, evidence or _NO_EVIDENCE, is_alone)

    def _work(self, thread: Hashable, evidence: Evidence, is_alone: bool) -> None:
        self._steps.note_backward()
        series, now = self._series, self._pass
        if series.is_foreign or not self._group.turns:
            return
        in_graph = 0 if evidence.earliest is None else self._turns_in_graph(evidence.earliest)
        is_swallowed = self.may_be_swallowed and is_alone and (self.expects_work or not evidence.distinct)
        is_proven = bool(evidence.used or in_graph or is_swallowed or (is_alone and self._has_skipped_to_last))
        if not is_proven and self._is_past_its_work(is_alone):
            series.late_backwards += 1
            return
        self._loop.was_found |= bool(evidence.used)
        if not (series.groups or self._group.backwards):
            if not (is_proven or self._may_be_trained_on(is_alone)):
                series.is_doubted = True
                self._stand_aside() if not self._may_yet_be_found(is_alone) else None
                return
            series.is_doubted = False
            self._find_first_group(thread, evidence)
        elif evidence.used:
            self._follow(evidence.used)
        elif self._waiting and not (self._group.is_found and self._waiting[0] in evidence.distinct):
            self.move_on()
        if series.groups == 1 and not self._group.backwards:
            self._widen_first_group()
        group = self._group
        group.is_found, group.in_graph = group.is_found or bool(evidence.used), max(group.in_graph, in_graph)
        group.backwards, group.steps_before_backward = group.backwards + 1, len(group.optimizers)
        now.has_work, now.has_given_since_work, self.works = True, False, self.works + 1
        self._judge_group()

    @property
    def _has_skipped_to_last(self) -> bool:
        """Whether the launch's first work comes as a prefetcher, which holds one batch, has met the pass's end."""
        now = self._pass
        is_first = not (self.expects_work or now.has_work or self._series.late_backwards or self.is_threaded)
        return now.is_primed and now.has_run_out and now.given > 2 and now.has_gradients and is_first

    def _turns_in_graph(self, earliest: int) -> int:
        turns = self._group.turns
        return next((len(turns) - at for at, turn in enumerate(turns) if turn.forward_until > earliest), 0)

    def _is_past_its_work(self, is_alone: bool) -> bool:
        """Whether the pass is over, and the loop has done all that it does with its batches."""
        now, group = self._pass, self._group
        if now.has_run_out and self.current is None:
            return group.has_work or not now.has_work
        is_over = now.is_left or (now.has_run_out and not is_alone and bool(group.optimizers))
        return is_over and self._series.groups > 0 and group.backwards >= self._loop.backwards and not self._waiting

    def _may_be_trained_on(self, is_alone: bool) -> bool:
        """Without proof: whether work that begins now is for this loader, and not the training after a validation."""
        now = self._pass
        return self.expects_work or (is_alone and now.has_gradients and not (now.is_left and now.given > 1))

    def _may_yet_be_found(self, is_alone: bool) -> bool:
        """Beside another loader, a step's first work may use neither batch, as a generator's does."""
        now = self._pass
        is_under_way = now.has_gradients and not (is_alone or now.is_left or now.has_run_out)
        return is_under_way and 0 < self._group.examinations < _MOST_BEFORE_FOUND

    def _find_first_group(self, thread: Hashable, evidence: Evidence) -> None:
        """Work begins. Of the batches so far, the first were passed over, and the last are read ahead."""
        loop, now, turns = self._loop, self._pass, [*self._group.turns, *self._waiting]
        loop.thread = None if now.is_counted else thread
        loop.has_reading_thread = self.is_threaded
        first, last = self._trained_first(turns, evidence)
        self._group.turns, self._waiting = turns[: last + 1], deque(turns[last + 1 :])
        for at, turn in enumerate(turns):
            turn.is_received = at <= last
        self._series.passed_over_first, loop.width = first, last + 1 - first
        if now.has_run_out and not now.is_counted and not self.is_threaded:  # the end took the place of a batch
            loop.ahead = max(loop.ahead, len(turns) - last) if loop.width == 1 else loop.ahead
        elif not self.is_threaded:
            loop.ahead = len(turns) - 1 - last

    def _trained_first(self, turns: list[Turn], evidence: Evidence) -> tuple[int, int]:
        """The places of the first and the last batch that the first work is for."""
        loop, newest = self._loop, len(turns) - 1
        places = [at for at, turn in enumerate(turns) if turn in evidence.used]
        if evidence.earliest is not None and (in_graph := self._turns_in_graph(evidence.earliest)):
            # Losses that are added up. Or the loop fetches the next batch between its forward and its backward pass.
            first = len(self._group.turns) - in_graph
            is_sum = sum(turn.forward_until > 0 for turn in turns[first:]) > 1
            return first, places[-1] if places else newest if is_sum else first
        is_as_before = self.expects_work and len(turns) == loop.ahead + loop.width
        if places and not (is_as_before and places[-1] < loop.width and len(set(evidence.distinct)) < len(turns)):
            return places[0], places[-1]
        if self._has_skipped_to_last:
            return newest, newest
        if self.is_threaded or (self.may_be_swallowed and not self._pass.is_counted and not is_as_before):
            return 0, 0
        if self._pass.is_counted or all(turn.was_looked_at for turn in turns):
            return max(0, len(turns) - loop.width), newest
        if is_as_before or (self._pass.has_run_out and loop.ahead):
            return 0, min(newest, loop.width - 1)
        if self._pass.is_primed and newest:
            return newest - 1, newest - 1
        if evidence.let_go is None or len(turns) > _MOST_TRACED or any(turn.trace is None for turn in turns):
            return newest, newest
        # A prefetcher that copies its batches to a GPU has let go of them all.
        oldest_held = next((at for at, turn in enumerate(turns) if turn not in evidence.let_go), 0)
        return oldest_held, oldest_held

    def _follow(self, used: Collection[Turn]) -> None:
        """Those batches are being trained on, so the loop has them."""
        # In a first group no batch has left since the last work, so the loop has taken them together.
        is_same_group = not (self._series.groups or self._has_no_other_sign)
        while any(turn in used for turn in self._waiting):
            if is_same_group:
                self._group.turns.append(turn := self._waiting.popleft())
                turn.is_received, self._loop.width, self._loop.ahead = True, self._loop.width + 1, self._loop.ahead - 1
            else:
                self._receive()

    def _widen_first_group(self) -> None:
        """A second group that is larger than the first shows that the loop takes that many batches at a time.

        So what seemed to be read ahead or passed over at first was trained on, unless a graph has shown otherwise.
        """
        loop, before, turns = self._loop, self._series.group_before, self._group.turns
        size = len(turns)
        if not len(before) + loop.ahead >= size > loop.width or self.is_threaded or loop.was_found:
            return
        moved = min(max(0, loop.ahead - self._pass.is_primed), size - loop.width)
        self._steps.widen(before, turns[:moved], size)
        self._group.turns, self._series.passed_over_first = turns[moved:], 0
        loop.ahead, loop.width = loop.ahead - moved, size
        while len(self._waiting) > loop.ahead:
            self._receive()

    def step(self, thread: Hashable, optimizer: Hashable, is_alone: bool = True) -> None:
        """An optimizer has stepped, or a gradient scaler has skipped its step."""
        # Gradients can be made without a backward pass, and the step is then all that shows the work.
        is_first_work = not (self._group.backwards or self._steps.awaits_step)
        if is_first_work or (optimizer in self._group.optimizers and not self._loop.has_made_backward):
            self._work(thread, _NO_EVIDENCE, is_alone)
        group = self._group
        if self._series.is_foreign or self._series.late_backwards:
            return
        if not group.backwards:
            if self._steps.awaits_step:
                self._steps.note_late_step(group, is_after_pass=self._pass.has_run_out)
                self._group = Group() if self._pass.has_run_out else group
            return
        # An optimizer that calls its base class's step is heard twice.
        if optimizer not in group.optimizers[group.steps_before_backward :] and len(group.optimizers) < _MOST_EXAMINED:
            group.optimizers.append(optimizer)
        if not (self.trains or self._is_own_work):
            self._stand_aside()
            return
        self._pass.has_step = True
        self._steps.note_step(group)
        self._judge_group()

    @property
    def _is_own_work(self) -> bool:
        """Many steps of one optimizer are another loader's training, unless this one's batch was seen in them."""
        return self._group.has_work and (self._loop.was_found or not self._group.repeats_an_optimizer)

    def work_on_group(self) -> tuple[Hashable, Group]:
        return self._loop.thread, self._group

    def repeat(self, thread: Hashable, work: Group) -> None:
        """That work was taken for a side pass's, and was this one's."""
        for _ in range(work.backwards):
            self.backward(thread)
        for optimizer in work.optimizers:
            self.step(thread, optimizer)

    def forget_work(self) -> None:
        """The loop's work can no longer be heard."""
        self.trains = self._is_expected = False
        self._stand_aside()

    def _stand_aside(self) -> None:
        """For the rest of the series, the loader counts as if there were no work."""
        loop, self._group = self._loop, Group(self._group.turns)
        loop.ahead, loop.width, loop.thread = 0, 1, None
        self._series, self._steps = _Series(is_foreign=True), StepEnds(self.revisions, False, 1)
        self._pass.has_work = self._pass.has_step = False
        for turn in self._group.turns:
            self.revisions.judge(turn, True, True)
        while self._waiting:
            self._receive()
        if self._pass.has_run_out:
            self.current = None

    # Judging a group.

    @property
    def _trained_in_group(self) -> int:
        """As many as the loop takes at a time, or more if their forward or backward passes show that."""
        group, loop = self._group, self._loop
        by_backwards = group.backwards * loop.width // loop.backwards if self._series.groups else 0
        return min(len(group.turns), max(loop.width, by_backwards, group.in_graph))

    def _judge_group(self) -> None:
        group, loop = self._group, self._loop
        turns = group.turns
        self.current = last = turns[-1]
        if len(turns) > 1:
            first_trained = len(turns) - self._trained_in_group
            for at, turn in enumerate(turns[:-1]):
                self._steps.judge_without_step(turn, at >= first_trained)
            if loop.backwards >= loop.width > 1:  # it works through them one by one
                at = first_trained + (group.backwards - 1) * loop.width // loop.backwards
                self.current = turns[min(at, len(turns) - 1)]
        if not last.is_trained or (group.optimizers and not last.ends_step):
            self.revisions.judge(last, True, last.ends_step or bool(group.optimizers))

    def _close_group(self, is_whole: bool = True) -> None:
        """The work on the group is over. Unless it `is_whole`, some of it may have been another loader's."""
        group, loop, trained = self._group, self._loop, self._trained_in_group
        self._steps.close(group, trained)
        if is_whole:
            self.trains = self.trains or self._is_own_work
        if is_whole and not group.turns[-1].is_last:
            loop.width = min(loop.width, len(group.turns))
            loop.backwards = max(1, group.backwards * loop.width // trained)
            loop.most_backwards = max(loop.most_backwards, loop.backwards)
        for turn in group.turns:
            turn.trace = None
        self._series.groups, self._series.group_before, self._group = self._series.groups + 1, group.turns, Group()

    def _pass_over(self, turns: list[Turn]) -> None:
        for turn in turns:
            self._steps.judge_without_step(turn, False)
