"""Finding all the rows that a run holds at one moment, whether in finished files or still in journals."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple, TypeVar

import pyarrow as pa

from ledger.errors import Damaged, LedgerError
from ledger.format import finished
from ledger.format.attempts import Attempt, attempt_numbers, read_attempt
from ledger.format.directory import RunDirectory
from ledger.format.finished import FinishedFile, OpenFile
from ledger.format.journals import JournalReader, Spans
from ledger.format.loose import LOOSE
from ledger.format.reach import read_reach
from ledger.format.segments import Segment, segments_in
from ledger.format.tables import BATCHES, SAVES, Table
from ledger.reading.scan import unsealed
from ledger.reading.scan.binding import Binder
from ledger.reading.scan.loose_rows import LooseRows
from ledger.reading.scan.saves import SavedAt, known_saves, saves_in

Bounds = tuple[int, int]
"""A first and a last value."""
ANY: Bounds = (0, 2**63 - 1)

Part = TypeVar("Part", FinishedFile, unsealed.Block)


class ScanTask(NamedTuple):
    """One unit of reading: a finished file, or some steps of the journals. `read` gives its rows in pieces, by step."""

    attempt: int
    first_step: int
    last_step: int
    read: Callable[[], Iterator[pa.Table]]
    file: str | None = None
    """The finished file's name."""


Narrow = Callable[[list[ScanTask]], list[ScanTask]]


class Snapshot:
    """A fixed view of a run's rows, of all attempts, with each row once. Rows are decoded on demand.

    It is safe to take while a job is running. Rows move from a rank's journal to rank 0's copy to a finished file,
    and leave a place only once they are in the next, so reading the places in that order misses nothing.
    """

    def __init__(self, directory: RunDirectory, with_loose: bool = False) -> None:
        """`with_loose` adds the loose journals, with attempts that may exist only in this view."""
        self.directory = directory
        self.damaged_journals: list[str] = []
        self.files: dict[Table, list[FinishedFile]] = {}
        self.on_open: Callable[[Table, FinishedFile], None] | None = None
        """Called for each finished file that a query reads, to show progress."""
        self._unreadable: dict[int, LedgerError] = {}
        # The reach is read before the rows. Read later, it could cover rows that a running job has added since.
        self._newest = max(attempt_numbers(directory.storage), default=0)
        self._newest_reach = self._read_reach(self._newest)
        loose = LooseRows(directory.path / LOOSE, self.damaged_journals) if with_loose else None
        copier, self._sealed = self._copy_journals(), dict[tuple[Table, int], Spans]()
        self._list_files()
        self._take_blocks(copier)
        self._attempts = self._bind(loose, copier) if loose and loose.processes else {}
        with_rows = {file.attempt for file in self.files[BATCHES]}
        with_rows |= {attempt for table, attempt in self._unsealed if table is BATCHES}
        self.with_batches = sorted(with_rows | set(self._unreadable))
        self.numbers = sorted({*attempt_numbers(directory.storage), *self._attempts, *self.with_batches})

    def attempt(self, number: int) -> Attempt:
        if number not in self._attempts:
            self._attempts[number] = read_attempt(self.directory, number)
        return self._attempts[number]

    def _take_blocks(self, copier: unsealed.Copier) -> None:
        self._unsealed = copier.finish()
        # Some of the frames may have been sealed while the journals were read.
        self._sealed |= {which: self._spans(*which) for which in self._unsealed.keys() - self._sealed.keys()}

    def _bind(self, loose: LooseRows, copier: unsealed.Copier) -> dict[int, Attempt]:
        def saves() -> list[SavedAt]:
            self._take_blocks(copier)
            return self.saves(list(binder.attempts))

        def known_to(segment: Segment) -> int:
            return sealed(segment.attempt).reach(segment.process, copier.copied_to(segment))

        sealed = cache(partial(self._spans, BATCHES))
        binder = Binder(self.directory, saves)
        attempts = loose.bind(binder, known_to, copier.add)
        self._take_blocks(copier)
        return attempts

    def saves(self, attempts: Iterable[int]) -> list[SavedAt]:
        """The checkpoints that those attempts have saved, as far as their notes can be read."""
        found = known_saves(self.directory)
        for attempt in attempts:
            with suppress(Damaged):  # `verify` names it, and it must not keep a job from being recorded
                found += saves_in(self.rows(SAVES, attempt))
        return list(dict.fromkeys(found))

    def reach(self, attempt: int) -> int:
        """The step before which this view should have all of the attempt's batches. 0 if nothing is known."""
        if attempt < self._newest:
            return self._read_reach(attempt)
        return self._newest_reach if attempt == self._newest else 0

    def _read_reach(self, attempt: int) -> int:
        try:
            return read_reach(self.directory, attempt)
        except LedgerError:  # `verify` names it, and the batches are no worse for it
            return 0

    def _list_files(self) -> None:
        self.files = finished.all_finished_files(self.directory)

    def _spans(self, table: Table, attempt: int) -> Spans:
        try:
            return finished.sealed_spans(self.directory, table, self.files[table], attempt)
        except LedgerError as error:
            # Without that file, nothing says which of the journal's rows are in finished files as well.
            self._unreadable[attempt] = error
            return Spans()

    def _copy_journals(self) -> unsealed.Copier:
        copier, reader, sealed = unsealed.Copier(), JournalReader(self.directory), cache(partial(self._spans, BATCHES))
        for folder in self.directory.journal, self.directory.gathered:
            for segment, path in segments_in(folder):
                if not self.files:  # listed early only to pass over what is sealed already
                    self._list_files()
                found, problem = reader.scan(
                    segment, path, sealed(segment.attempt).reach(segment.process, segment.start)
                )
                if problem:
                    self.damaged_journals.append(problem)
                copier.add(segment, found)
        return copier

    def open(self, table: Table, file: FinishedFile) -> OpenFile:
        if self.on_open:
            self.on_open(table, file)
        return OpenFile(self.directory, table, file)

    def tasks(
        self,
        table: Table,
        attempt: int,
        steps: Bounds = ANY,
        epochs: Bounds = ANY,
        columns: Sequence[str] | None = None,
    ) -> list[ScanTask]:
        """Tasks that read the attempt's rows in those bounds, oldest first. They may give other rows too."""
        if attempt in self._unreadable:
            raise self._unreadable[attempt]
        if steps[0] > steps[1]:
            return []
        names = table.schema.names if columns is None else [name for name in table.full_schema.names if name in columns]

        def read(file: FinishedFile) -> Iterator[pa.Table]:
            return self.open(table, file).read(*steps, names)

        found = [
            ScanTask(attempt, file.first_step, file.last_step, partial(read, file), file.name)
            for file in _overlapping(self.files[table], steps, epochs)
            if file.attempt == attempt
        ]
        blocks = _overlapping(self._unsealed.get((table, attempt), ()), steps, epochs)
        for stretch in unsealed.stretches(blocks, *steps):
            rows = partial(stretch.read, table, attempt, self._sealed[table, attempt], names)
            found.append(ScanTask(attempt, stretch.first_step, stretch.last_step, rows))
        return found

    def step_bounds(self, attempt: int) -> Bounds | None:
        """The first and the last step of the attempt's batches, or None if it has none."""
        if attempt in self._unreadable:
            raise self._unreadable[attempt]
        found = [(file.first_step, file.last_step) for file in self.files[BATCHES] if file.attempt == attempt]
        found += [(block.first_step, block.last_step) for block in self._unsealed.get((BATCHES, attempt), ())]
        return (min(found)[0], max(last for _, last in found)) if found else None

    def rows(self, table: Table, attempt: int) -> pa.Table:
        """All of an attempt's rows at once, for tables that are known to be small."""
        pieces = [piece for task in self.tasks(table, attempt) for piece in task.read()]
        return pa.concat_tables([table.schema.empty_table(), *pieces])


def _overlapping(parts: Sequence[Part], steps: Bounds, epochs: Bounds) -> list[Part]:
    """Those that have any of the steps and any of the epochs."""
    (first_step, last_step), (first_epoch, last_epoch) = steps, epochs
    parts = [part for part in parts if part.last_step >= first_step and part.first_step <= last_step]
    return [part for part in parts if part.last_epoch >= first_epoch and part.first_epoch <= last_epoch]
