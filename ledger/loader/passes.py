"""The states of a pass over a loader, and the events that change them.

A pass is one iteration over the loader. It has two states, which change apart from each other:

- its `Flow` says whether it can still give batches;
- its `Commit` says whether its batches are training, or can still be taken back. `next(iter(loader))` looks like
  the start of an epoch, and only what happens next shows that it was a peek.

The loader's `Mode` says at which moment a batch counts as received.

The tables below are complete: an event that a state does not list cannot happen in it. `tracker.py` decides which
event each call is, and is the only code that changes a `Pass`.
"""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ledger.loader.batch_queue import BatchQueue
    from ledger.loader.readahead import Reader
    from ledger.order.batches import BatchInfo
    from ledger.order.position import Position
    from ledger.recording.writer import RowId


class Mode(Enum):
    """When a loader's batches count. In any mode, those that a running `track` reads count as they come out of it."""

    DIRECT = auto()
    """As the loader's iterator returns them. A pass ends at `StopIteration`."""
    MANUAL = auto()
    """At `advance`. A pass ends when it has run out with all batches counted, or when the next one starts."""
    FRAMEWORK = auto()
    """When an integration commits them. It also ends the passes, and `set_epoch` is ignored."""


class ModeEvent(Enum):
    """What shows that a loader's batches are counted by a call."""

    ADVANCE = auto()
    """`advance` is called, or the loader is a `LedgerSampler`."""
    ATTACH = auto()
    """An integration takes the loader over."""


MODE: dict[Mode, dict[ModeEvent, Mode]] = {
    Mode.DIRECT: {ModeEvent.ADVANCE: Mode.MANUAL, ModeEvent.ATTACH: Mode.FRAMEWORK},
    Mode.MANUAL: {ModeEvent.ADVANCE: Mode.MANUAL, ModeEvent.ATTACH: Mode.FRAMEWORK},
    Mode.FRAMEWORK: {ModeEvent.ADVANCE: Mode.FRAMEWORK, ModeEvent.ATTACH: Mode.FRAMEWORK},
}


class Flow(Enum):
    """Whether a pass can still give batches. Only the iterator of an open pass does."""

    OPEN = auto()
    DRAINED = auto()
    """All batches have left the loader. The loop may not have them yet, if something reads ahead."""
    ENDED = auto()
    """The loop has reached the end, and the position is at the next pass."""
    ABANDONED = auto()


class FlowEvent(Enum):
    """What changes a pass's `Flow`."""

    EXHAUST = auto()
    """Its iterator finds no more batches."""
    END = auto()
    """The loop reaches its end. A framework may say so after the last batch, without asking for another."""
    ABANDON = auto()
    """A newer pass starts, a state is loaded, the loader closes, or a framework ends its epoch early."""
    REOPEN = auto()
    """A late `track` or `advance` shows that it was a prefetcher, and not the loop, that reached the end."""


FLOW: dict[Flow, dict[FlowEvent, Flow]] = {
    Flow.OPEN: {FlowEvent.EXHAUST: Flow.DRAINED, FlowEvent.END: Flow.ENDED, FlowEvent.ABANDON: Flow.ABANDONED},
    Flow.DRAINED: {FlowEvent.END: Flow.ENDED, FlowEvent.ABANDON: Flow.ABANDONED},
    Flow.ENDED: {FlowEvent.REOPEN: Flow.DRAINED},
    Flow.ABANDONED: {},
}


class Commit(Enum):
    """Whether a pass's counted batches are known to be training."""

    UNSTARTED = auto()
    """Nothing is counted, and the position is not in this pass yet."""
    TENTATIVE = auto()
    """The position is in this pass, and at most one batch is counted. That may be a peek."""
    NOTED = auto()
    """Like TENTATIVE, after `log` or `state_dict` in a job of several ranks. One rank may call those alone."""
    CONFIRMED = auto()
    """It is no peek. A late `track` or `advance` can still show that a prefetcher took the batches."""
    SAVED = auto()
    """Like FINAL, but only a `state_dict` call says that its first batch was no peek."""
    FINAL = auto()
    """Nothing can be taken back."""
    RETRACTED = auto()
    """It was a peek, and is taken back."""


class CommitEvent(Enum):
    """What changes a pass's `Commit`."""

    BEGIN = auto()
    """Its first batch is about to be counted, or it ends without any."""
    CONFIRM = auto()
    """It does what no peek does: a second batch, an epoch's only batch, its end, or a change of epoch after it."""
    LOG = auto()
    """The loop logs a value for one of its batches."""
    SAVE = auto()
    """A state is saved."""
    NOTE = auto()
    """Either of those two, for a lone batch in a job of several ranks."""
    FINALIZE = auto()
    """A batch that failed to load is counted, or more batches than any prefetcher holds."""
    RETRACT = auto()
    """A new pass starts on the same batch."""
    DEFER = auto()
    """A late `track` or `advance` shows that its batches went to a prefetcher. They are to be counted again."""


COMMIT: dict[Commit, dict[CommitEvent, Commit]] = {
    Commit.UNSTARTED: {
        CommitEvent.BEGIN: Commit.TENTATIVE,
        CommitEvent.DEFER: Commit.UNSTARTED,
    },
    Commit.TENTATIVE: {
        CommitEvent.CONFIRM: Commit.CONFIRMED,
        CommitEvent.LOG: Commit.FINAL,
        CommitEvent.SAVE: Commit.SAVED,
        CommitEvent.NOTE: Commit.NOTED,
        CommitEvent.FINALIZE: Commit.FINAL,
        CommitEvent.RETRACT: Commit.RETRACTED,
        CommitEvent.DEFER: Commit.UNSTARTED,
    },
    Commit.NOTED: {
        CommitEvent.CONFIRM: Commit.FINAL,
        CommitEvent.NOTE: Commit.NOTED,
        CommitEvent.FINALIZE: Commit.FINAL,
        CommitEvent.RETRACT: Commit.RETRACTED,
    },
    Commit.CONFIRMED: {
        CommitEvent.CONFIRM: Commit.CONFIRMED,
        CommitEvent.LOG: Commit.FINAL,
        CommitEvent.SAVE: Commit.FINAL,
        CommitEvent.FINALIZE: Commit.FINAL,
        CommitEvent.DEFER: Commit.UNSTARTED,
    },
    Commit.SAVED: {
        CommitEvent.CONFIRM: Commit.SAVED,
        CommitEvent.LOG: Commit.FINAL,
        CommitEvent.SAVE: Commit.SAVED,
    },
    Commit.FINAL: {
        CommitEvent.CONFIRM: Commit.FINAL,
        CommitEvent.LOG: Commit.FINAL,
        CommitEvent.SAVE: Commit.FINAL,
    },
    Commit.RETRACTED: {},
}

IN_DOUBT = Commit.TENTATIVE, Commit.NOTED
"""The states in which the pass may be a peek."""
REVERSIBLE = *IN_DOUBT, Commit.CONFIRMED
"""The states in which counted batches can be taken back."""


class PassOrigin(Enum):
    """How a pass came to start."""

    NEW = auto()
    """The loop asked for it."""
    RESUMED = auto()
    """The loop asked for it, and it goes on from a loaded state."""
    CHAINED = auto()
    """The end of the pass before it started it, in `forever` or in a prefetcher. It cannot be a peek."""


@dataclass(eq=False, slots=True)
class Pass:
    """One iteration over a loader. A batch moves from `queue` to `pending`, and is counted from there."""

    start: "Position"
    origin: PassOrigin
    deferred: bool
    """Whether its batches wait in `pending` for `track`, `advance` or a framework. Otherwise they count at once."""
    queue: "BatchQueue"
    reader: "Reader"
    is_chosen: bool
    """Whether a `set_epoch` call came before it."""
    flow: Flow = Flow.OPEN
    commit: Commit = Commit.UNSTARTED
    pending: "deque[BatchInfo]" = field(default_factory=deque)
    """The batches that have left the loader and are not counted yet."""
    counted: int = 0
    undo: "list[tuple[BatchInfo, RowId]]" = field(default_factory=list)
    """The counted batches and their rows, while the pass is reversible."""
    next_epoch: int | None = None
    """The epoch that a prefetcher has set for the pass that follows."""

    @property
    def undelivered(self) -> int:
        """The pending batches that the loop has yet to get. One that failed to load never arrives."""
        return sum(not batch.failed for batch in self.pending)
