"""When rank 0 seals its journals."""

import time

from ledger.recording.options import OPTIONS


class SealingSchedule:
    """Sealing is due when all ranks have ended an epoch, or when enough journal has built up."""

    def __init__(self, processes: int, age: float = 0.0) -> None:
        self._processes = processes
        self._written = self._passes = 0
        self._sealed_at = time.monotonic() - age

    def is_due(self, written: int, passes: int) -> bool:
        """`written` counts all the journals' bytes so far, and `passes` those that every rank has ended."""
        unsealed, elapsed = written - self._written, time.monotonic() - self._sealed_at
        tiny = unsealed < OPTIONS.tiny_epoch_bytes and elapsed < OPTIONS.tiny_epoch_seconds
        enough = max(OPTIONS.file_bytes * 3 // 4, self._processes * OPTIONS.sealed_bytes_per_process)
        return unsealed >= enough or (passes > self._passes and not tiny)

    def note_sealed(self, written: int, passes: int) -> None:
        self._written, self._passes, self._sealed_at = written, passes, time.monotonic()
