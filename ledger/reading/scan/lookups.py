"""Using what `ledger index` has built. It only saves time: wherever it cannot answer, the record is read."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeVar

import pyarrow as pa

from ledger.arrays import Ints
from ledger.errors import LedgerError, warn
from ledger.format import documents
from ledger.format.directory import RunDirectory
from ledger.format.lookups import FOLDER, REBUILD, Lookup, LookupGone, home_of, lookup_names
from ledger.format.tables import BATCHES
from ledger.reading.scan.snapshot import Narrow, ScanTask

T = TypeVar("T")

CHECKED_STEPS = f"{FOLDER}/steps.json"
MOST_LOOKED_UP = 1000
"""For more samples than this, reading everything is faster."""


@dataclass(frozen=True)
class CheckedSteps:
    """What `ledger index` has found out about gaps, so that `find` need not read every step to warn of one."""

    stops: dict[str, int]
    """By the id of each attempt in the checked history, the step before which its batches were checked."""
    gaps: list[tuple[int, int]]
    """First and last steps. A later `ledger recover` may have filled them."""


def subject_of(keys_file: str) -> str:
    """What the lookups for a file of keys have in their names. Those for the batches have `BATCHES.name`."""
    return f"keys.{keys_file.removeprefix('keys/').removesuffix('.arrow')}"


class Index:
    """A run's lookups, each opened when it is first needed."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self._opened: dict[str, Lookup] = {}

    @cached_property
    def _names(self) -> dict[str, str]:
        return lookup_names(self._directory)

    def ask(self, subject: str, question: Callable[[Lookup], T]) -> Iterator[T]:
        """Put the question to each lookup on that subject. A damaged one is left out from then on, with a warning."""
        for name in [name for name, its in self._names.items() if its == subject]:
            try:
                if name not in self._opened:
                    self._opened[name] = Lookup(self._directory, name)
                answer = question(self._opened[name])
            except LedgerError as error:
                self._names.pop(name, None)
                if not isinstance(error, LookupGone):
                    warn(f"This answer comes from the record, and is slower: {error}")
            else:
                yield answer

    def narrowed(self, numbers: Ints) -> Narrow:
        """A function that shortens a scan of batches to the rows that may have those indices or hashes of keys."""
        blocks: dict[str, list[pa.RecordBatch]] = {}
        if len(numbers) <= MOST_LOOKED_UP:
            for found in self.ask(BATCHES.name, partial(_blocks_by_file, numbers)):
                blocks |= found

        def narrow(tasks: list[ScanTask]) -> list[ScanTask]:
            rest = [task for task in tasks if task.file not in blocks]
            if not (hits := [block for task in tasks for block in blocks.get(task.file or "", ())]):
                return rest
            pieces = (pa.Table.from_batches(hits[at : at + 64]).combine_chunks() for at in range(0, len(hits), 64))
            first, last = min(task.first_step for task in tasks), max(task.last_step for task in tasks)
            return [ScanTask(tasks[0].attempt, first, last, lambda: pieces), *rest]

        return narrow

    def checked_steps(self) -> CheckedSteps | None:
        with suppress(LedgerError):
            if self._names and (data := home_of(self._directory).read(CHECKED_STEPS)) is not None:
                return documents.decode(data, CheckedSteps, CHECKED_STEPS, REBUILD)
        return None


def _blocks_by_file(numbers: Ints, lookup: Lookup) -> dict[str, list[pa.RecordBatch]]:
    found: dict[str, list[pa.RecordBatch]] = {name: [] for name in lookup.sources}
    for block in lookup.blocks_with(numbers):
        found[lookup.sources[lookup.tags[block]]].append(lookup.block(block))
    return found
