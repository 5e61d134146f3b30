"""Turning what a loader did into the frames of its journal."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ledger.errors import LedgerError, warn
from ledger.format import details, extras, frames
from ledger.format.details import Details
from ledger.format.states import Origin
from ledger.order import plain_data
from ledger.order.batches import BatchInfo, BatchRow, StreamPart
from ledger.recording.drift import Count, Mark, Progress
from ledger.recording.recording import Recording
from ledger.recording.trouble import Trouble
from ledger.recording.values import Value, capture
from ledger.recording.waiting import polls

RowId = tuple[int, int, int, int]
"""What names a batch's row within its attempt: the epoch, step, rank and `seq`."""
Skip = tuple[BatchInfo, BatchRow, int]
"""A batch that was skipped or failed to load, and its `seq` among the skips."""

_GOES_ON = "Training goes on, and states stay exact. The record will have a gap, which `ledger verify` names."
_WORKS_AGAIN = "The journal can be written again."


class RowWriter:
    """Writes one loader's rows. Before start-up, and in a replay without `into=`, it writes nothing.

    Rows are never changed. A peek is taken back by a later row that names it.
    """

    def __init__(self, raises: bool = True) -> None:
        """Without `raises`, rows that cannot be written are left out, with a warning."""
        self._trouble = None if raises else Trouble(_GOES_ON, _WORKS_AGAIN)
        self.recording: Recording | None = None
        self.origin: Origin | None = None
        """The attempt that delivered the last batch. It is the parent of whatever resumes from here."""
        self.used = False
        """Whether this attempt has delivered or skipped anything."""
        self._progress = Progress()
        self._seq = 0
        self._writes_batches = False
        self._lone: tuple[int, RowId] | None = None
        """The serial and the row of the attempt's only batch so far, until `keep` has vouched for it."""
        self.waiting: deque[tuple[tuple[int, ...], Value]] = deque()
        """Logged values that are still on their way from a GPU, and those behind them."""

    def start(self, recording: Recording) -> None:
        # Processes that share a shard record it once. Any of them may log: a pipeline's last stage has the loss.
        self.recording, self._progress, self._writes_batches = recording, recording.progress, recording.owns_shard

    def enter(self, attempt: dict[str, Any] | None, origin: Origin | None) -> None:
        """A state from `origin` was loaded, and the rows from here on belong to `attempt`."""
        if self.recording is not None and attempt is not None:
            self._wait_for_values(self.recording.coordinator.seconds)
            self.recording.enter(attempt)
        self.origin, self.used, self._lone, self._seq = origin, False, None, 0

    def become_origin(self) -> None:
        """Whatever resumes from here descends from this attempt, which has noted a change or where it joined a job."""
        self._use()

    # Batches.

    def batch(self, batch: BatchInfo, row: BatchRow) -> RowId:
        seq = self._seq
        row_id = row.epoch, row.step, row.rank, seq
        if (recording := self.recording) is not None:
            if self._writes_batches:
                encoded = self._encode(frames.BATCH, batch, row, seq)
                if batch.dropped or batch.items is not None or batch.dataset_epoch is not None:
                    encoded = _encode_details(batch, row, seq) + encoded
                self._write(recording, encoded)
            self._progress.reached = recording.attempt, row.step + row.ends_step
        self._seq = seq + 1
        if not seq or self._lone is not None:
            self._lone = (row.serial, row_id) if self._lone is None or self._lone[0] == row.serial else None
        if not self.used:
            self._use()
        return row_id

    def _encode(self, kind: int, batch: BatchInfo, row: BatchRow, seq: int) -> bytes:
        if batch.keys is None and batch.stream is None:
            return _encode(kind, batch, row, seq)
        stream = batch.stream
        encoded = _encode(kind, batch, row, seq, extras.encode(batch.keys, stream.checks if stream else None))
        return _encode_bookmarks(stream, row) + encoded if stream and stream.bookmarks else encoded

    def _write(self, recording: Recording, encoded: bytes) -> None:
        try:
            recording.journal.append(encoded)
        except LedgerError as error:
            if self._trouble is None:
                raise
            self._trouble.note(str(error))
        else:
            if self._trouble is not None:
                self._trouble.clear()

    def skips(self, skips: Iterable[Skip]) -> None:
        self._append([self._encode(frames.SKIP, *skip) for skip in skips])
        self._use()

    def copy_skips(self, skips: Iterable[Skip]) -> None:
        """Write another run's skips. They do not make this attempt one that has delivered something."""
        for skip in skips if self.recording is not None else ():
            self._append([self._encode(frames.SKIP, *skip)])

    def retract(self, rows: Sequence[RowId]) -> None:
        self._append([frames.encode(frames.PEEK, 0, row) for row in rows])
        if rows:
            self._progress.reached = self._progress.reached[0], rows[0][1]

    def keep(self) -> None:
        """Tell readers that the attempt is no lone peek, should it end with its first batch."""
        if self._lone is not None:
            with suppress(LedgerError):  # a full disk must not cost a checkpoint
                self._append([frames.encode(frames.PEEK, frames.KEPT, self._lone[1])])
                self._lone = None

    def note_doubt(self, rows: Sequence[RowId]) -> None:
        """A state was saved after a batch that may yet be taken back. A resume can then tell whether it was."""
        with suppress(LedgerError):
            self._append([frames.encode(frames.PEEK, frames.KEPT, row) for row in rows])

    def _use(self) -> None:
        if (recording := self.recording) is not None:
            self.origin = Origin(recording.directory.run_id, recording.attempt, recording.attempt_id)
        self.used = True

    def _append(self, encoded: Sequence[bytes]) -> None:
        if self.recording is not None and self._writes_batches and encoded:
            self._write(self.recording, b"".join(encoded))

    # Logged values.

    def log(self, batch: BatchInfo, row: BatchRow, values: Mapping[str, Any]) -> list[Value]:
        captured = [capture(name, value, len(batch.indices), batch.dropped) for name, value in values.items()]
        if self.recording is not None:
            fields = row.epoch, row.step, batch.number, row.rank, row.serial
            self.waiting.extend([(fields, value) for value in captured if value.size])
            self.write_values()
        return captured

    def write_values(self) -> None:
        """Write the waiting values in the order in which they were logged, as far as they have arrived."""
        while self.recording is not None and self.waiting:
            fields, value = self.waiting[0]
            if not value.ready():
                return
            flags = frames.PER_SAMPLE * value.per_sample
            self._write(self.recording, frames.encode(frames.METRIC, flags, fields, value.to_bytes(), value.name))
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

    def mark(self, pass_number: int, serial: int, epoch: int, step: int, order: int) -> None:
        if self.recording is not None:
            self._progress.marks.append(Mark(self.recording.attempt, pass_number, serial, epoch, step, order))

    def note_count(self, number: int, epoch: int, batches: int, has_ended: bool) -> None:
        """How far this rank has come in a pass over a stream. Its end is told at once."""
        if self.recording is not None:
            self._progress.count = count = Count(self.recording.attempt, number, epoch, batches, has_ended)
            if has_ended:
                self._progress.ends.append(count)
                self.recording.flush_soon()

    def flush_soon(self, write_values: Callable[[], bool]) -> None:
        """A checkpoint is being saved: send the batches behind it now, in case this node is lost. Until it returns
        True, `write_values` is called on the gather's thread, since the loop may not come here again."""
        with suppress(LedgerError):  # a full disk must not cost a checkpoint
            self.write_values()
        if self.recording is not None:
            self.recording.flush_soon(write_values if self.waiting else None)

    def close(self, seconds: float, failing: bool, patient: bool) -> None:
        if (recording := self.recording) is not None:
            began = time.monotonic()
            try:
                self._wait_for_values(seconds / 2)
            finally:
                self._writes_batches = False
                self.waiting.clear()
                recording.close(max(0.0, seconds - int(time.monotonic() - began)), failing, patient)


def _encode_details(batch: BatchInfo, row: BatchRow, seq: int) -> bytes:
    fields = row.epoch, row.step, row.rank, row.serial, seq
    return frames.encode(frames.DETAILS, 0, fields, details.encode(_details_of(batch)))


def _encode_bookmarks(stream: StreamPart, row: BatchRow) -> bytes:
    place = row.epoch, row.step, row.rank, row.serial, row.pass_number
    return b"".join(
        frames.encode(frames.BOOKMARK, 0, (*place, batches, starts), text) for batches, starts, text in stream.bookmarks
    )


def _details_of(batch: BatchInfo) -> Details:
    try:
        items = None if batch.items is None else plain_data.to_json(batch.items.tolist())
    except TypeError:
        items = []
    if not batch.dropped:
        return Details(batch.dataset_epoch, items=items)
    asked, positions = tuple(batch.indices.tolist()), tuple(batch.offsets.tolist())
    return Details(batch.dataset_epoch, batch.dropped, asked, positions, batch.padding, items, batch.is_none)


def _encode(kind: int, batch: BatchInfo, row: BatchRow, seq: int, more: bytes = b"") -> bytes:
    """The frame of a batch or of a skip."""
    flags, position = frames.ENDS_PASS * row.ends_pass | frames.FAILED * batch.failed, batch.offsets.item(0)
    if batch.dropped and kind == frames.BATCH:
        flags, batch = flags | frames.HAS_DROPPED, batch.received()
    values, load_seed, digest = batch.indices.tobytes(), batch.load_seed, batch.digest
    if row.ends_step and (kind == frames.BATCH or batch.failed):  # a skipped batch is part of no step
        flags |= frames.ENDS_STEP
    if load_seed is not None:
        flags |= frames.SEEDED
    if digest is not None:
        flags |= frames.HAS_DIGEST
    if batch.per_sample:
        flags |= frames.HAS_POSITIONS
        values += batch.offsets.tobytes()
    if more:
        flags |= frames.HAS_EXTRAS
        values += more
    # The layout's `pack` is called with each field spelled out, since this runs for every batch.
    fixed = frames.BATCH_LAYOUT.pack(
        kind, flags, 0, len(values) >> 3,
        row.epoch, row.step, batch.number, row.rank, batch.padding, row.seed, row.pass_number,
        position, row.serial, seq, row.world_size, load_seed or 0, digest or 0,
    )  # fmt: skip
    return frames.enclose(fixed + values)
