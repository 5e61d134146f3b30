"""Turning what a loader did into the frames of its journal."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ledger.errors import LedgerError, warn
from ledger.format import extras, frames
from ledger.format.states import Origin
from ledger.order.batches import BatchInfo, BatchRow
from ledger.recording import rows
from ledger.recording.backlog import Backlog
from ledger.recording.drift import Milestone, PassCount, Progress
from ledger.recording.pace import Pacer
from ledger.recording.recording import Recording
from ledger.recording.values import Value
from ledger.recording.waiting import polls

RowId = tuple[int, int, int, int]
"""What names a batch's row within its attempt: the epoch, step, rank and `seq`."""
ValueId = tuple[tuple[int, ...], bytes]
"""What names a logged value: the fields of its frame, and its name."""
Skip = tuple[BatchInfo, BatchRow, int]
"""A batch that was skipped or failed to load, and its `seq` among the skips."""


class RowWriter:
    """Writes one loader's rows. Before start-up, and in a replay without `into=`, it writes nothing.

    Rows are never changed. A peek is taken back by a later row that names it.
    """

    def __init__(self, raises: bool = True) -> None:
        """Without `raises`, rows that cannot be written wait in memory."""
        self._raises = raises
        self._backlog: Backlog | None = None
        self._write: Callable[[bytes], None] = _nowhere
        self.recording: Recording | None = None
        self.origin: Origin | None = None
        """The attempt that delivered the last batch. It is the parent of whatever resumes from here."""
        self.used = False
        """Whether this attempt has delivered or skipped anything."""
        self._progress = Progress()
        self.pacer = Pacer()
        self.seq = 0
        """That of the next batch's row."""
        self._writes_batches = False
        self._lone: tuple[int, RowId] | None = None
        """The serial and the row of the attempt's only batch so far, until `keep` has vouched for it."""
        self.waiting: deque[tuple[tuple[int, ...], Value, int]] = deque()
        """Logged values that are still on their way from a GPU, and those behind them, with their flags."""

    def start(self, recording: Recording) -> None:
        # Processes that share a shard record it once. Any of them may log: a pipeline's last stage has the loss.
        self.recording, self._progress, self._writes_batches = recording, recording.progress, recording.owns_shard
        if not self._raises and self._backlog is None:
            self._backlog = Backlog(recording.journal.append)
        self._write = recording.journal.append if self._backlog is None else self._backlog.write

    def enter(self, attempt: dict[str, Any] | None, origin: Origin | None) -> None:
        """A state from `origin` was loaded, and the rows from here on belong to `attempt`."""
        if self.recording is not None and attempt is not None:
            self._wait_for_values(self.recording.coordinator.seconds)
            self._finish_backlog()
            self.recording.enter(attempt)
        self.origin, self.used, self._lone, self.seq, self.pacer = origin, False, None, 0, Pacer()

    def _finish_backlog(self) -> None:
        if self._backlog is not None:
            self._backlog.finish()

    def become_origin(self) -> None:
        """Whatever resumes from here descends from this attempt, which has delivered, skipped or noted something."""
        if (recording := self.recording) is not None:
            self.origin = Origin(recording.directory.run_id, recording.attempt, recording.attempt_id)
        self.used = True

    # Batches.

    def batch(self, batch: BatchInfo, row: BatchRow, replaces: RowId | None = None) -> RowId:
        seq = self.seq
        row_id = row.epoch, row.step, row.rank, seq
        if (recording := self.recording) is not None:
            if batch.facts.keys is not None:
                recording.note_keys()
            if self._writes_batches:
                encoded = self.pacer.before(row) + rows.encode_batch(batch, row, seq)
                self._write(encoded if replaces is None else frames.encode(frames.PEEK, 0, replaces) + encoded)
            self._progress.reached = recording.attempt, row.step + row.ends_step
        self.seq = seq + 1
        if not seq or self._lone is not None:
            self._lone = (row.serial, row_id) if self._lone is None or self._lone[0] == row.serial else None
        if not self.used:
            self.become_origin()
        return row_id

    def skips(self, skips: Iterable[Skip]) -> None:
        self._append([rows.encode_skip(*skip) for skip in skips])
        self.become_origin()

    def copy_skips(self, skips: Iterable[Skip]) -> None:
        """Write another run's skips. They do not make this attempt one that has delivered something."""
        for skip in skips if self.recording is not None else ():
            self._append([rows.encode_skip(*skip)])

    def retract(self, first: BatchRow, seqs: range) -> None:
        """Take back the rows with those numbers, of which that is the first."""
        self._append([frames.encode(frames.PEEK, 0, (first.epoch, first.step, first.rank, seq)) for seq in seqs])
        self._progress.reached = self._progress.reached[0], first.step

    def keep(self) -> None:
        """Tell readers that the attempt is no lone peek, should it end with its first batch."""
        if self._lone is not None:
            with suppress(LedgerError):  # a full disk must not cost a checkpoint
                self._append([frames.encode(frames.PEEK, frames.KEPT, self._lone[1])])
                self._lone = None

    def bookmark(self, last: BatchRow, text: bytes) -> None:
        """What a stream has come to as a state is saved after that batch."""
        fields = last.epoch, last.step, last.rank, last.serial, last.pass_number, 0, False
        with suppress(LedgerError):  # a full disk must not cost a checkpoint
            self._append([frames.encode(frames.BOOKMARK, 0, fields, text)])

    def note_doubt(self, last: BatchRow, step: int) -> None:
        """A state was saved after that batch, which may yet be taken back to `step`. A resume can then tell."""
        with suppress(LedgerError):
            self._append([frames.encode(frames.PEEK, frames.KEPT, (last.epoch, step, last.rank, self.seq - 1))])

    def _append(self, encoded: Sequence[bytes]) -> None:
        if self.recording is not None and self._writes_batches and encoded:
            self._write(b"".join(encoded))

    # Logged values.

    def log(
        self, batch: BatchInfo, row: BatchRow, values: Mapping[str, Any], earlier: dict[str, Value] | None
    ) -> dict[str, Value]:
        """`earlier` is what the batch has so far. Its values for each key go, if the name is logged without any."""
        captured = rows.values_for(batch, values)
        if earlier and batch.facts.keys is not None:
            stale = {name + extras.BY_KEY for name in values} & (earlier.keys() - captured.keys())
            self.withdraw(self.ids_of(batch, row, map(earlier.pop, stale)))
        self.add_values(batch, row, captured.values())
        return captured

    def add_values(self, batch: BatchInfo, row: BatchRow, values: Iterable[Value]) -> None:
        if self.recording is not None:
            fields = row.epoch, row.step, batch.number, row.rank, row.serial
            fitted = [rows.as_recorded(batch, value) for value in values if value.size]
            self.waiting.extend([(fields, value, value.flags) for value in fitted])
            self.write_values()

    @staticmethod
    def ids_of(batch: BatchInfo, row: BatchRow, values: Iterable[Value]) -> list[ValueId]:
        fields = row.epoch, row.step, batch.number, row.rank, row.serial
        return [(fields, value.name) for value in values if value.size]

    def withdraw(self, values: Iterable[ValueId]) -> None:
        if self.recording is not None:
            self.waiting.extend([(fields, Value(name, False, bytes(8)), frames.WITHDRAWN) for fields, name in values])
            self.write_values()

    def write_values(self) -> None:
        """Write the waiting values in the order in which they were logged, as far as they have arrived."""
        while self.recording is not None and self.waiting:
            fields, value, flags = self.waiting[0]
            if not value.ready():
                return
            self._write(frames.encode(frames.METRIC, flags, fields, value.to_bytes(), value.name))
            self.waiting.popleft()

    def _wait_for_values(self, seconds: float) -> None:
        """Wait for the values that are still on a GPU. This polls, since waiting for the GPU itself has no deadline."""
        for _ in polls(seconds):
            self.write_values()
            if not self.waiting:
                return
        count, step = len(self.waiting), self.waiting[0][0][1]
        self.waiting.clear()
        warn(
            f"{count} logged value(s), from step {step} on, never arrived from the GPU within {seconds:g} s, and are "
            "not recorded. The GPU may be stuck in a collective that another rank has left."
        )

    # What rank 0 hears besides the rows: when to seal a file, and whether the ranks are still in step.

    def end_pass(self) -> None:
        self._progress.passes_ended += 1

    def reopen_pass(self) -> None:
        self._progress.passes_ended -= 1

    def mark(self, starts: int, pass_number: int, serial: int, epoch: int, order: int) -> None:
        if self.recording is not None:
            self._progress.marks.append(Milestone(self.recording.attempt, starts, pass_number, serial, epoch, order))

    def note_count(self, number: int, epoch: int, batches: int, has_ended: bool) -> None:
        """How far this rank has come in a pass over a stream. Its end is told at once."""
        if self.recording is not None:
            self._progress.count = count = PassCount(self.recording.attempt, number, epoch, batches, has_ended)
            if has_ended:
                self._progress.ends.append(count)
                self.recording.flush_soon()

    def flush_soon(self, write_values: Callable[[], bool]) -> None:
        """A checkpoint is being saved: send the batches behind it now, in case this node is lost. Until it returns
        True, `write_values` is called on the gather's thread, since the loop may not come here again."""
        with suppress(LedgerError):  # a full disk must not cost a checkpoint
            self.write_values()
        if self._backlog is not None:
            self._backlog.flush()
        if self.recording is not None:
            self.recording.flush_soon(write_values if self.waiting else None)

    def close(self, seconds: float, failing: bool, patient: bool) -> None:
        if (recording := self.recording) is not None:
            began = time.monotonic()
            try:
                self._wait_for_values(seconds / 2)
                self._finish_backlog()
                recording.journal.append_if_open(self.pacer.closing())
            finally:
                self._writes_batches = False
                self.waiting.clear()
                recording.close(max(0.0, seconds - int(time.monotonic() - began)), failing, patient)


def _nowhere(frames: bytes) -> None:
    """Before start-up there is no journal."""
