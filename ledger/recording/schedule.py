"""When rank 0 seals its journals."""

import time

from ledger.recording.options import OPTIONS


class SealingSchedule:
    """Sealing is due when all ranks have ended an epoch, or when enough journal has built up, by size or by age."""

    def __init__(self, processes: int, is_uploaded: bool, age: float = 0.0) -> None:
        self._processes, self._is_uploaded = processes, is_uploaded
        self._written = self._passes = 0
        self._sealed_at = time.monotonic() - age

    def is_due(self, written: int, passes: int) -> bool:
        """`written` counts all the journals' bytes so far, and `passes` those that every rank has ended."""
        unsealed, elapsed = written - self._written, time.monotonic() - self._sealed_at
        tiny = unsealed < OPTIONS.tiny_epoch_bytes and elapsed < OPTIONS.tiny_epoch_seconds
        enough = max(OPTIONS.file_bytes * 3 // 4, self._processes * OPTIONS.sealed_bytes_per_process)
        is_old = self._is_uploaded and unsealed > 0 and elapsed >= OPTIONS.unsealed_seconds
        return unsealed >= enough or is_old or (passes > self._passes and not tiny)

    def note_sealed(self, written: int, passes: int) -> None:
        self._written, self._passes, self._sealed_at = written, passes, time.monotonic()
