"""What a loader writes to its journal. Without a job, as in a replay, it writes nothing."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from ledger.format import frames
from ledger.loader.current import Current
from ledger.order.batches import BatchInfo
from ledger.recording.drift import Progress
from ledger.recording.recording import Recording
from ledger.recording.values import Value, capture


class Scribe:
    def __init__(self) -> None:
        self.job: Recording | None = None
        self.progress = Progress()
        self.used = False
        """Whether this attempt has delivered or skipped anything."""
        self._seq = 0
        self._writes_batches = self._kept = False
        self._waiting: deque[tuple[tuple[int, ...], Value]] = deque()

    def start(self, job: Recording) -> None:
        # Processes that share a shard record it once. Any of them may log: a pipeline's last stage has the loss.
        self.job, self.progress, self._writes_batches = job, job.progress, job.owns_shard

    def enter(self, attempt: int, attempt_id: str) -> None:
        if self.job is not None:
            self._write_values(wait=True)
            self.job.enter(attempt, attempt_id)
        self.used, self._kept, self._seq = False, False, 0

    def poll(self) -> None:
        """Before each batch: raise what the gather has found, and journal the values that have arrived."""
        if self.job is not None:
            self.job.raise_error()
            if self._waiting:
                self._write_values(wait=False)

    def batch(self, draw: BatchInfo, current: Current, number: int, world_size: int, flags: int) -> tuple[int, ...]:
        """Journal a batch of pass `number`, and return what names its row."""
        seq = self._seq
        if (job := self.job) is not None:
            if self._writes_batches:
                job.journal.append(encode(frames.BATCH, draw, current, number, seq, world_size, flags))
            job.progress.note(job.attempt, current.step)
        self._seq, self.used = seq + 1, True
        return current.epoch, current.step, current.rank, seq

    def append(self, encoded: Sequence[bytes]) -> None:
        if self.job is not None and self._writes_batches and encoded:
            self.job.journal.append(b"".join(encoded))

    def take_back(self, rows: Sequence[tuple[int, ...]]) -> None:
        self.append([frames.encode(frames.PEEK, 0, row) for row in rows])

    def keep(self, rows: Sequence[tuple[int, ...]]) -> None:
        """Tell readers that the attempt is no lone peek, should it end with this batch."""
        if not self._kept:
            self.append([frames.encode(frames.PEEK, frames.KEPT, row) for row in rows])
            self._kept = True

    def log(self, current: Current, values: Mapping[str, Any]) -> None:
        draw = current._draw
        captured = [capture(name, value, len(draw.indices)) for name, value in values.items()]
        if self.job is not None:
            fields = current.epoch, current.step, draw.batch, current.rank, current._serial
            self._waiting.extend([(fields, value) for value in captured])
            self._write_values(wait=False)

    def _write_values(self, wait: bool) -> None:
        while self.job is not None and self._waiting:
            fields, value = self._waiting[0]
            if not (wait or value.ready()):
                return
            flags = frames.PER_SAMPLE * value.per_sample
            self.job.journal.append(frames.encode(frames.METRIC, flags, fields, value.to_bytes(), value.name))
            self._waiting.popleft()

    def end_pass(self, steps: int) -> None:
        self.progress.passes_ended += 1
        self.progress.steps_per_pass = steps or self.progress.steps_per_pass

    def flush_soon(self) -> None:
        """A checkpoint is being saved: send the batches behind it now, in case this node is lost."""
        if self.job is not None:
            self.job.flush_soon()

    def close(self, seconds: float, failing: bool) -> None:
        if (job := self.job) is not None:
            try:
                self._write_values(wait=True)
            finally:
                self._writes_batches = False
                self._waiting.clear()
                job.close(seconds, failing)


def encode(kind: int, draw: BatchInfo, at: Current, number: int, seq: int, world_size: int, flags: int) -> bytes:
    """The frame of a batch or of a skip."""
    values, load_seed, digest = draw.indices.tobytes(), draw.load_seed, draw.digest
    if load_seed is not None:
        flags |= frames.SEEDED
    if digest is not None:
        flags |= frames.HAS_DIGEST
    if draw.per_sample:
        flags |= frames.HAS_POSITIONS
        values += draw.positions.tobytes()
    fields = (
        *(at.epoch, at.step, draw.batch, at.rank, draw.padding, at.seed, number),
        *(draw.positions.item(0), at._serial, seq, world_size, load_seed or 0, digest or 0),
    )
    return frames.encode(kind, flags, fields, values)
