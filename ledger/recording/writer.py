"""Turning what a loader did into the frames of its journal."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ledger.errors import LedgerError
from ledger.format import details, frames
from ledger.format.details import Details
from ledger.format.states import Origin
from ledger.format.tables import DETAILS
from ledger.order import plain_data
from ledger.order.batches import BatchInfo, BatchRow
from ledger.recording.drift import Mark, Progress
from ledger.recording.recording import Recording
from ledger.recording.values import Value, capture

RowId = tuple[int, int, int, int]
"""What names a batch's row within its attempt: the epoch, step, rank and `seq`."""
Skip = tuple[BatchInfo, BatchRow, int]
"""A batch that was skipped or failed to load, and its `seq` among the skips."""


class RowWriter:
    """Writes one loader's rows. Before start-up, and in a replay without `into=`, it writes nothing.

    Rows are never changed. A peek is taken back by a later row that names it.
    """

    def __init__(self) -> None:
        self.recording: Recording | None = None
        self.origin: Origin | None = None
        """The attempt that delivered the last batch. It is the parent of whatever resumes from here."""
        self.used = False
        """Whether this attempt has delivered or skipped anything."""
        self._progress = Progress()
        self._seq = 0
        self._writes_batches = self._has_details = False
        self._lone: tuple[int, RowId] | None = None
        """The serial and the row of the attempt's only batch so far, until `keep` has vouched for it."""
        self.waiting: deque[tuple[tuple[int, ...], Value]] = deque()
        """Logged values that are still on their way from a GPU, and those behind them."""

    def start(self, recording: Recording) -> None:
        # Processes that share a shard record it once. Any of them may log: a pipeline's last stage has the loss.
        self.recording, self._progress, self._writes_batches = recording, recording.progress, recording.owns_shard

    def enter(self, attempt: tuple[int, str] | None, origin: Origin | None) -> None:
        """A state from `origin` was loaded, and the rows from here on belong to `attempt`."""
        if self.recording is not None and attempt is not None:
            self.write_values(wait=True)
            self.recording.enter(*attempt)
        self.origin, self.used, self._lone, self._seq = origin, False, None, 0

    # Batches.

    def batch(self, batch: BatchInfo, row: BatchRow) -> RowId:
        seq = self._seq
        row_id = row.epoch, row.step, row.rank, seq
        if (recording := self.recording) is not None:
            if self._writes_batches:
                encoded = _encode(frames.BATCH, batch, row, seq)
                if batch.dropped or batch.items is not None or batch.dataset_epoch is not None:
                    encoded = self._details(recording, batch, row, seq) + encoded
                recording.journal.append(encoded)
            self._progress.note(recording.attempt, row.step)
        self._seq = seq + 1
        if not seq or self._lone is not None:
            self._lone = (row.serial, row_id) if self._lone is None or self._lone[0] == row.serial else None
        if not self.used:
            self._use()
        return row_id

    def _details(self, recording: Recording, batch: BatchInfo, row: BatchRow, seq: int) -> bytes:
        if not self._has_details:
            recording.directory.require_version(DETAILS.version)
            self._has_details = True
        fields = row.epoch, row.step, row.rank, row.serial, seq
        return frames.encode(frames.DETAILS, 0, fields, details.encode(_details_of(batch)))

    def skips(self, skips: Iterable[Skip]) -> None:
        self._append([_encode(frames.SKIP, *skip) for skip in skips])
        self._use()

    def copy_skips(self, skips: Iterable[Skip]) -> None:
        """Write another run's skips. They do not make this attempt one that has delivered something."""
        for skip in skips if self.recording is not None else ():
            self._append([_encode(frames.SKIP, *skip)])

    def retract(self, rows: Sequence[RowId]) -> None:
        self._append([frames.encode(frames.PEEK, 0, row) for row in rows])

    def keep(self) -> None:
        """Tell readers that the attempt is no lone peek, should it end with its first batch."""
        if self._lone is not None:
            with suppress(LedgerError):  # a full disk must not cost a checkpoint
                self._append([frames.encode(frames.PEEK, frames.KEPT, self._lone[1])])
                self._lone = None

    def _use(self) -> None:
        if (recording := self.recording) is not None:
            self.origin = Origin(recording.directory.run_id, recording.attempt, recording.attempt_id)
        self.used = True

    def _append(self, encoded: Sequence[bytes]) -> None:
        if self.recording is not None and self._writes_batches and encoded:
            self.recording.journal.append(b"".join(encoded))

    # Logged values.

    def log(self, batch: BatchInfo, row: BatchRow, values: Mapping[str, Any]) -> None:
        captured = [capture(name, value, len(batch.indices), batch.dropped) for name, value in values.items()]
        if self.recording is not None:
            fields = row.epoch, row.step, batch.number, row.rank, row.serial
            self.waiting.extend([(fields, value) for value in captured if not value.is_empty])
            self.write_values(wait=False)

    def write_values(self, wait: bool) -> None:
        """Write the waiting values in the order in which they were logged: all, or as far as they have arrived."""
        while self.recording is not None and self.waiting:
            fields, value = self.waiting[0]
            if not (wait or value.ready()):
                return
            flags = frames.PER_SAMPLE * value.per_sample
            self.recording.journal.append(frames.encode(frames.METRIC, flags, fields, value.to_bytes(), value.name))
            self.waiting.popleft()

    # What rank 0 hears besides the rows: when to seal a file, and whether the ranks are still in step.

    def end_pass(self, steps: int) -> None:
        """`steps` is the pass's length if it ran from its epoch's start to its end, and otherwise 0."""
        self._progress.passes_ended += 1
        self._progress.steps_per_pass = steps or self._progress.steps_per_pass

    def reopen_pass(self) -> None:
        self._progress.passes_ended -= 1

    def mark(self, pass_number: int, serial: int, epoch: int, step: int, order: int) -> None:
        if self.recording is not None:
            self._progress.marks.append(Mark(self.recording.attempt, pass_number, serial, epoch, step, order))

    def flush_soon(self) -> None:
        """A checkpoint is being saved: send the batches behind it now, in case this node is lost."""
        if self.recording is not None:
            self.recording.flush_soon()

    def close(self, seconds: float, failing: bool) -> None:
        if (recording := self.recording) is not None:
            try:
                self.write_values(wait=True)
            finally:
                self._writes_batches = False
                self.waiting.clear()
                recording.close(seconds, failing)


def _details_of(batch: BatchInfo) -> Details:
    try:
        items = None if batch.items is None else plain_data.to_json(batch.items.tolist())
    except TypeError:
        items = []
    if not batch.dropped:
        return Details(batch.dataset_epoch, items=items)
    asked, positions = tuple(batch.indices.tolist()), tuple(batch.offsets.tolist())
    return Details(batch.dataset_epoch, batch.dropped, asked, positions, batch.padding, items, batch.is_none)


def _encode(kind: int, batch: BatchInfo, row: BatchRow, seq: int) -> bytes:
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
    # The layout's `pack` is called with each field spelled out, since this runs for every batch.
    fixed = frames.BATCH_LAYOUT.pack(
        kind, flags, 0, len(values) >> 3,
        row.epoch, row.step, batch.number, row.rank, batch.padding, row.seed, row.pass_number,
        position, row.serial, seq, row.world_size, load_seed or 0, digest or 0,
    )  # fmt: skip
    return frames.enclose(fixed + values)
