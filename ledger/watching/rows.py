"""Writing one loader's rows to a loose journal, and writing them anew when the clock changes its answer."""

import itertools
import struct
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ledger.format import frames, watched
from ledger.format.watched import Counts, Save
from ledger.order.batches import BatchInfo, BatchRow, Shard
from ledger.passes.clock import MOST_REVISED, Turn
from ledger.recording.pace import Pacer
from ledger.recording.rows import encode_batch
from ledger.recording.values import Value

if TYPE_CHECKING:
    from ledger.watching.passes import Pass

TIME, WAIT = map(str.encode, watched.TIMINGS)
_UNSURE_FIELDS = 5


class Row(msgspec.Struct, eq=False):
    """A batch that has left the loader."""

    turn: Turn
    batch: BatchInfo
    pass_: "Pass"
    values: dict[bytes, float | Value | None]
    """None stands for one that is on its way from a GPU."""
    written: BatchRow | None = None
    """None while it is not in the record."""
    seq: int = 0
    is_followed: bool = False
    """Whether the next row is of the same turn."""
    group: int = 0
    """The id of the optimizer's group whose learning rate it has last got."""

    @property
    def ends_step(self) -> bool:
        return self.turn.ends_step and not self.is_followed

    @property
    def counts_after(self) -> Counts:
        row = self.written
        assert row is not None
        return Counts(row.epoch, row.step + row.ends_step, row.serial + 1, row.pass_number)


class Mark(NamedTuple):
    """A point to which the rows can be taken back."""

    step: int
    serial: int
    last: Row | None


@cache
def _metric(name: bytes) -> Callable[[int, int, int, int, int, int, float], bytes]:
    """Packs the payload of a value with that name, from its flags, its five fields and its number."""
    pack = struct.Struct(f"{frames.METRIC_LAYOUT.format}{len(name)}sd").pack
    return lambda flags, epoch, step, batch, rank, serial, value: pack(
        frames.METRIC, flags, len(name), 1, epoch, step, batch, rank, serial, name, value
    )


def _values(row: BatchRow, number: int, values: Iterable[tuple[bytes, Any]], flags: int = 0) -> bytes:
    encoded = b""
    for name, value in values:
        if type(value) is Value:
            fields = row.epoch, row.step, number, row.rank, row.serial
            encoded += frames.encode(frames.METRIC, flags | value.flags, fields, value.to_bytes(), name)
        elif value is not None:
            encoded += frames.enclose(_metric(name)(flags, row.epoch, row.step, number, row.rank, row.serial, value))
    return encoded


class Rows:
    """A batch's row is written at once. A value waits for the next write, which spares a system call."""

    def __init__(self, shard: Shard, write: Callable[[bytes], None]) -> None:
        self.recent: deque[Row] = deque(maxlen=MOST_REVISED)
        self.step = self.serial = self.seq = 0
        """Those of the next row."""
        self.is_unsure = True
        """Whether the coming rows may be taken back later, however many they are."""
        self.pacer = Pacer()
        self._shard, self._write, self._waiting = shard, write, b""
        self._unsure = array("q")
        """For each such row: its epoch, step, number, serial and `seq`."""

    def add(self, row: Row) -> None:
        encoded = self._encoded(row, self.step, self.serial)
        self._put(self.pacer.before(row.written) + encoded)  # type: ignore[arg-type]
        self.step, self.serial = self.step + row.ends_step, self.serial + 1
        self.recent.append(row)

    def _put(self, encoded: bytes) -> None:
        waiting, self._waiting = self._waiting, b""
        self._write(waiting + encoded)

    def flush(self) -> None:
        if self._waiting:
            self._put(b"")

    def close(self) -> None:
        """Its journal gets no more rows."""
        self._waiting += self.pacer.closing()
        self.flush()

    def _encoded(self, row: Row, step: int, serial: int, with_values: bool = True) -> bytes:
        turn, batch, epoch, (rank, size) = row.turn, row.batch, row.pass_.number, self._shard
        ends_step = row.ends_step
        row.written = written = BatchRow(
            epoch, step, rank, 0, serial, epoch, size, ends_step, batch.last, ends_step, turn.is_trained
        )
        row.seq, self.seq = self.seq, self.seq + 1
        if self.is_unsure:
            self._unsure.extend((epoch, step, batch.number, serial, row.seq))
        encoded = encode_batch(batch, written, row.seq)
        return encoded + _values(written, batch.number, row.values.items()) if with_values else encoded

    @staticmethod
    def _retracted(row: Row, with_values: bool = True) -> bytes:
        written = row.written
        assert written is not None
        encoded, row.written = frames.encode(frames.PEEK, 0, (written.epoch, written.step, written.rank, row.seq)), None
        return encoded + _values(written, row.batch.number, row.values.items() if with_values else (), frames.WITHDRAWN)

    def add_value(self, row: Row, name: bytes, value: float | Value) -> None:
        row.values[name] = value
        if row.written is not None:
            self._waiting += _values(row.written, row.batch.number, [(name, value)])

    def withdraw(self, row: Row, names: Iterable[bytes]) -> None:
        values = [(name, row.values.pop(name)) for name in names if name in row.values]
        if row.written is not None:
            self._waiting += _values(row.written, row.batch.number, values, frames.WITHDRAWN)

    def with_turn(self, turn: Turn | None) -> Row | None:
        for row in reversed(self.recent):
            if row.turn is turn:
                return row
        return None

    def revise(self, first_turn: int) -> None:
        """Bring the rows from that turn on up to date."""
        stale = list(itertools.takewhile(lambda row: row.turn.number >= first_turn, reversed(self.recent)))
        shift, encoded = 0, b""
        for row in reversed(stale):
            old = row.written
            assert old is not None
            if shift or (old.ends_step, old.is_trained) != (row.ends_step, row.turn.is_trained):
                encoded += self._retracted(row, bool(shift)) + self._encoded(
                    row, old.step + shift, old.serial, bool(shift)
                )
            shift += row.ends_step - old.ends_step
        self.step += shift
        if encoded:
            self._put(encoded)

    def note_last(self, row: Row) -> None:
        """Its pass has run out after it."""
        row.batch = replace(row.batch, last=True)
        if (old := row.written) is not None:
            self._put(self._retracted(row, False) + self._encoded(row, old.step, old.serial, False))

    def mark(self) -> Mark:
        return Mark(self.step, self.serial, self.recent[-1] if self.recent else None)

    def mark_before(self, row: Row) -> Mark:
        assert row.written is not None
        return Mark(row.written.step, row.written.serial, None)

    def take_back(self, mark: Mark) -> list[Row]:
        """Take back all rows since then. Returns the recent ones among them, oldest first."""
        rows, pieces, rank = [], [], self._shard.rank
        while self.recent and self.serial > mark.serial:
            rows.append(self.recent.pop())
            pieces.append(self._retracted(rows[-1]))
            self.serial -= 1
        while self._unsure and self._unsure[-2] >= mark.serial:
            epoch, step, number, serial, seq = self._unsure[-_UNSURE_FIELDS:]
            del self._unsure[-_UNSURE_FIELDS:]
            if serial < self.serial:
                pieces.append(frames.encode(frames.PEEK, 0, (epoch, step, rank, seq)))
                withdrawn = (
                    _metric(name)(frames.WITHDRAWN, epoch, step, number, rank, serial, 0.0) for name in (TIME, WAIT)
                )
                pieces += map(frames.enclose, withdrawn)
        if pieces:
            self._put(b"".join(pieces))
        if not self.recent and mark.last is not None and mark.last.written is not None:
            self.recent.append(mark.last)
        self.step, self.serial = self.recent[-1].counts_after.step if self.recent else mark.step, mark.serial
        return rows[::-1]

    def keep_all(self) -> None:
        """The rows so far will not be taken back as a side pass."""
        del self._unsure[:]

    def vouch_for(self, row: Row) -> None:
        """Tell readers that the attempt is no lone peek, should it end with this batch."""
        if (written := row.written) is not None:
            self._put(frames.encode(frames.PEEK, frames.KEPT, (written.epoch, written.step, written.rank, row.seq)))

    def counts_behind(self, last: Row) -> Counts:
        """Of what the weights have behind them after that batch. Gradients that wait for a step are not in them."""
        counts = last.counts_after
        since = itertools.takewhile(
            lambda row: row.step >= counts.step, (row.written for row in reversed(self.recent) if row.written)
        )
        return counts._replace(serial=min([counts.serial, *(row.serial for row in since if row.is_trained)]))

    def note_save(self, counts: Counts, save: Save) -> None:
        fields = counts.epoch, counts.step, self._shard.rank, counts.serial, counts.passes
        self._put(frames.encode(frames.SAVE, 0, fields, watched.encode(save)))
