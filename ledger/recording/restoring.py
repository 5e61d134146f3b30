"""Writing a run's small files again, when another program has removed them while the job goes on."""

from collections.abc import Mapping

import pyarrow as pa
from filelock import FileLock

from ledger.errors import disk
from ledger.format.attempts import Attempt, attempt_file, write_attempt
from ledger.format.columns import write_column
from ledger.format.directory import RunDirectory
from ledger.recording import nodes
from ledger.recording.lock import LOCK, try_lock


class Restorer:
    """Rank 0's memory of the files that describe its rows. With those, what is left of a run can be read and resumed.

    It acts only when the job writes again, so a program that clears up after a finished job is not disturbed.
    """

    def __init__(self, directory: RunDirectory, lock: FileLock) -> None:
        self._directory, self.lock = directory, lock
        # In a spool, the uploader puts back the earlier attempts.
        self._earlier = [] if directory.named else nodes.copies_after(directory, -1)
        self._own: dict[int, Attempt] = {}
        self._columns: Mapping[str, pa.Array] = {}

    def write(self, attempt: Attempt, columns: Mapping[str, pa.Array]) -> None:
        """Write one of this job's attempts. `columns` are its keys and its exclusions."""
        write_attempt(self._directory, attempt)
        self._own[attempt.number], self._columns = attempt, columns

    def restore(self) -> None:
        directory, storage = self._directory, self._directory.storage
        if not storage.exists(LOCK):
            with disk("write to", directory.path):
                directory.make_folder(directory.path)
            self.lock.release()
            if (lock := try_lock(directory.path)) is None:
                return  # another job has begun a run there
            self.lock = lock
        if (found := RunDirectory.find_in(storage, directory.path)) is not None and found.run_id != directory.run_id:
            return
        directory.mark()
        lost = [attempt for number, attempt in self._own.items() if not storage.exists(attempt_file(number))]
        for name, values in self._columns.items() if lost else ():
            write_column(directory, name, values)
        nodes.keep_copies(directory, (one for one in self._earlier if not storage.exists(attempt_file(one["number"]))))
        for attempt in lost:
            write_attempt(directory, attempt)
        if lost and not directory.named:
            nodes.take_over(directory)
