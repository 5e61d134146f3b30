"""The rows of the latest batches. When the clock changes its answer, a row is taken back and written anew."""

from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from ledger.order.batches import BatchInfo, BatchRow
from ledger.order.cursor import Cursor
from ledger.passes.clock import MOST_REVISED, Turn
from ledger.passes.pass_state import Pass

if TYPE_CHECKING:
    from ledger.recording.values import Value
    from ledger.recording.writer import RowId, RowWriter, ValueId

_MOST_SAMPLES, _FEWEST_KEPT = 1 << 20, 32
LARGE_BATCH = _MOST_SAMPLES // MOST_REVISED


class Counted(msgspec.Struct, eq=False):
    """A batch that the loop has received."""

    batch: BatchInfo
    row: BatchRow
    row_id: "RowId"
    turn: Turn | None
    """None if the clock does not follow its pass."""
    pass_: Pass
    before: Cursor
    values: "dict[str, Value] | None" = None
    """What was logged for it, by name."""


def with_verdict(row: BatchRow, turn: Turn, follows_optimizer: bool) -> BatchRow:
    """The row with the clock's answers. Where the steps are declared, the clock has no say on them."""
    ends_step = turn.ends_step if follows_optimizer else row.ends_step
    if ends_step == row.ends_step and turn.is_trained == row.is_trained:
        return row
    last_in_step = ends_step if follows_optimizer else row.last_in_step
    return replace(row, ends_step=ends_step, last_in_step=last_in_step, is_trained=turn.is_trained)


class RecentRows:
    """Keeps what it takes to write those rows again, with the values that were logged for them."""

    def __init__(self, writer: "RowWriter") -> None:
        self.batches: deque[Counted] = deque(maxlen=MOST_REVISED)
        self._writer = writer
        self._unsure_values: list[ValueId] = []
        """All those of a pass that is not trained on so far. They may be more than `batches` holds."""

    def with_turn(self, turn: Turn | None) -> Counted | None:
        found = (counted for counted in reversed(self.batches) if counted.turn is turn)
        return None if turn is None else next(found, None)

    def log(self, counted: Counted, values: Mapping[str, Any], is_unsure: bool) -> None:
        logged = self._writer.log(counted.batch, counted.row, values, counted.values)
        counted.values = logged if counted.values is None else counted.values | logged
        if is_unsure:
            self._unsure_values += self._writer.ids_of(counted.batch, counted.row, logged.values())

    def add_found(self, counted: Counted, found: "dict[str, Value]", loss: str) -> None:
        """Values that the ledger has found for each sample. They join the batch's loss, and replace nothing."""
        logged = counted.values or {}
        if (total := logged.get(loss)) is not None and total.per_sample:
            return
        added = {name: value for name, value in found.items() if name not in logged}
        if total is not None and loss in found:
            added[loss] = found[loss]._replace(total=total)
        self._writer.add_values(counted.batch, counted.row, added.values())
        counted.values = logged | added

    def forget_before(self, turn: int) -> None:
        while self.batches and ((first := self.batches[0].turn) is None or first.number < turn):
            self.batches.popleft()

    def bound_memory(self, batch_size: int) -> None:
        while len(self.batches) > max(_FEWEST_KEPT, _MOST_SAMPLES // batch_size):
            self.batches.popleft()

    def keep_values(self) -> None:
        self._unsure_values.clear()

    def revise(self, first_turn: int, follows_optimizer: bool) -> int:
        """Bring the rows from that turn on up to date. Returns by how many steps that moves the cursor."""
        stale: list[Counted] = []
        for counted in reversed(self.batches):
            if counted.turn is None or counted.turn.number < first_turn:
                break
            stale.append(counted)
        shift = 0
        for counted in reversed(stale):
            assert counted.turn is not None
            old, pass_ = counted.row, counted.pass_
            row = with_verdict(replace(old, step=old.step + shift) if shift else old, counted.turn, follows_optimizer)
            if row is not old:
                self.rewrite(counted, row)
            if shift and pass_.start.serial == row.serial:
                pass_.start = replace(pass_.start, step=row.step)
            shift += row.last_in_step - old.last_in_step
        return shift

    def rewrite(self, counted: Counted, row: BatchRow) -> None:
        old, values = counted.row, (counted.values or {}).values()
        counted.row_id = self._writer.batch(counted.batch, row, replaces=counted.row_id)
        counted.row, counted.before = row, replace(counted.before, step=row.step)
        if row.step != old.step:
            self._writer.withdraw(self._writer.ids_of(counted.batch, old, values))
            self._writer.add_values(counted.batch, row, values)

    def note_late_end(self, pass_: Pass) -> None:
        """The pass has run out. If that was not known at its last batch, the row says so now."""
        if self.batches and (counted := self.batches[-1]).pass_ is pass_:
            before, counted.batch = counted.batch, counted.batch.with_late_end()
            if counted.batch is not before:
                self.rewrite(counted, replace(counted.row, ends_pass=True))

    def take_back_last(self, heir: Counted | None) -> Counted:
        """The loop did not have that batch yet. So what it logged was for `heir`, the one that it had."""
        counted = self.batches[-1]
        values = counted.values or {}
        self._writer.retract(counted.row, range(counted.row_id[3], counted.row_id[3] + 1))
        self._writer.withdraw(self._writer.ids_of(counted.batch, counted.row, values.values()))
        if heir is not None:
            size = len(heir.batch.received().indices)
            fitting = {name: value for name, value in values.items() if not value.per_sample or value.size == size}
            self._writer.add_values(heir.batch, heir.row, fitting.values())
            heir.values = (heir.values or {}) | fitting
        return self.batches.pop()

    def take_back_passes(self, since: Cursor, seq: int) -> None:
        """Take back all rows from that cursor and `seq` on."""
        values, self._unsure_values = self._unsure_values, []
        row = None
        while self.batches and self.batches[-1].row.serial >= since.serial:
            row = (counted := self.batches.pop()).row
            values += self._writer.ids_of(counted.batch, row, (counted.values or {}).values())
        if row is not None:
            self._writer.retract(replace(row, step=since.step), range(seq, self._writer.seq))
        self._writer.withdraw(dict.fromkeys(values))

    def clear(self) -> None:
        self.batches.clear()
        self._unsure_values.clear()
