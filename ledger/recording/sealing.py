"""Sealing, which turns the frames of journals into finished files and then removes the journals.

Rank 0 does it while a job runs. What a dead job left is sealed at the next start-up, or by `recover`.
"""

import itertools
import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ledger.errors import LedgerError
from ledger.format import finished, tables
from ledger.format.atomic import DRAFT
from ledger.format.attempts import attempt_numbers
from ledger.format.directory import PathLike, RunDirectory, absolute
from ledger.format.journals import JournalReader, Segment, Spans, journal_folder, segments_in
from ledger.format.storage import Storage
from ledger.format.tables import BATCHES, TABLES, Table
from ledger.recording.journal import remove_segment
from ledger.recording.lock import take_lock
from ledger.recording.options import OPTIONS


@dataclass
class Sealed:
    """What a sealing did: how many batches it added, the files that it wrote, and a message for each problem."""

    batches: int = 0
    files: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class Sealer:
    """Writes the frames of segments into a run's finished files. The caller must hold the directory's lock.

    Each file says what it holds of the journals, so sealing the same journal again, after a crash or from a copy,
    adds no row twice.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._reader = directory, JournalReader(directory)
        self._spans: dict[int, dict[Table, Spans]] = {}
        self._next_number: dict[Table, int] = {}

    def _load_tables(self, attempt: int) -> dict[Table, Spans]:
        """Read each table's next file number and sealed spans, and add files that a crash left out of the manifest."""
        directory, manifest = self._directory, finished.read_manifest(self._directory)
        listed, spans = set(manifest), {}
        for table in TABLES:
            files = finished.finished_files(directory, table, manifest)
            if unlisted := [entry for file in files if (entry := file.name_in(table)) not in listed]:
                finished.add_to_manifest(directory, unlisted)
            self._next_number[table] = files[-1].number + 1 if files else 0
            spans[table] = finished.sealed_spans(directory, table, files, attempt)
        return spans

    def seal(self, segments: Iterable[tuple[Segment, Path]], complete: Collection[Path]) -> Sealed:
        """Seal the segments' whole frames, then remove the `complete` ones, which get no more bytes."""
        report = Sealed()
        in_order = sorted(segments, key=lambda entry: (entry[0].attempt, entry[0].start, entry[0].process))
        for attempt, group in itertools.groupby(in_order, lambda entry: entry[0].attempt):
            # Taken out while it changes: after a failure, the files say again what is sealed.
            spans = self._spans.pop(attempt, None)
            try:
                spans = spans or self._load_tables(attempt)
            except LedgerError as error:
                if error.__cause__ is not None:
                    raise
                report.problems.append(f"The journals of attempt {attempt} stay as they are: {error}")
                continue
            self._seal_attempt(attempt, list(group), complete, spans, report)
            self._spans = {attempt: spans}
        return report

    def _seal_attempt(
        self,
        attempt: int,
        segments: list[tuple[Segment, Path]],
        complete: Collection[Path],
        spans: dict[Table, Spans],
        report: Sealed,
    ) -> None:
        payloads: dict[int, list[bytes]] = defaultdict(list)
        size = 0
        done: list[tuple[Path, bool]] = []
        for at, (segment, path) in enumerate(segments, 1):
            process = segment.process
            start = spans[BATCHES].reach(process, segment.start)
            content = self._reader.read(segment, path, start)
            for table in TABLES:
                # Past `start`, a table can be ahead only if a crash came between two files of one sealing.
                sealed_to = spans[table].reach(process, start)
                payloads[table.kind] += [
                    payload for offset, payload in content.frames if payload[0] == table.kind and offset >= sealed_to
                ]
                spans[table].add(process, segment.start, content.end)
            size += max(0, content.end - start)
            if content.problem:
                report.problems.append(content.problem)
            if path in complete:
                done.append((path, content.problem is not None))
            if size >= OPTIONS.file_bytes or at == len(segments):
                self._write(attempt, payloads, spans, report)
                for old, damaged in done:
                    remove_segment(old, damaged)
                size, done = 0, []

    def _write(self, attempt: int, payloads: dict[int, list[bytes]], spans: dict[Table, Spans], report: Sealed) -> None:
        for table in TABLES:
            if found := payloads.pop(table.kind, None):
                rows = tables.decode(table, attempt, found)
                if table.version > 1:
                    self._directory.require_version(table.version)
                file = finished.write_finished(self._directory, table, self._next_number[table], rows, spans[table])
                self._next_number[table] += 1
                report.files.append(file.name_in(table))
                report.batches += len(rows) * (table is BATCHES)
                finished.add_to_manifest(self._directory, report.files[-1:])


def _remove_drafts(storage: Storage) -> None:
    """Remove the files that a job was still writing when it was killed."""
    for folder in "", "attempts", "keys", "excluded", *(table.name for table in TABLES):
        for name in filter(DRAFT.fullmatch, storage.list(folder)):
            storage.delete(posixpath.join(folder, name))


def seal_leftovers(directory: RunDirectory, copies: Iterable[tuple[Segment, Path]] = ()) -> Sealed:
    """Seal all that dead jobs left in a locked directory. `copies` from elsewhere are read and left alone."""
    _remove_drafts(directory.storage)
    own = segments_in(directory.journal) + segments_in(directory.gathered)
    return Sealer(directory).seal([*own, *copies], {path for _, path in own})


def recover(path: PathLike, journals: Iterable[PathLike] = ()) -> Sealed:
    """Seal what a dead job left, with journals from other nodes: their run or `journal` directories."""
    directory = RunDirectory.open(path)
    known = attempt_numbers(directory.storage)
    if not known and segments_in(directory.journal):
        raise LedgerError(
            f"{path} has journals and no attempts, so it is not rank 0's directory. "
            f"Run `ledger recover RANK_0_RUN {path}`."
        )
    copies: list[tuple[Segment, Path]] = []
    for given in map(absolute, journals):
        folder = journal_folder(given)
        if folder is None:
            raise LedgerError(f"{given} is not a directory. Pass a node's run directory or its journal folder.")
        other = RunDirectory.find(given)
        if other and other.run_id != directory.run_id:
            raise LedgerError(
                f"{given} belongs to run {other.run_id}, and {path} is run {directory.run_id}. "
                "Pass journals of the same run."
            )
        found = segments_in(folder) + segments_in(folder / "gathered")
        if not found and not other and folder.name != "journal":
            raise LedgerError(f"{folder} holds no journals. Pass a node's run directory or its journal folder.")
        copies += found
    reader = JournalReader(directory)
    for segment, file in copies:
        content = reader.read(segment, file, segment.start)
        if content.problem and content.end == segment.start:
            raise LedgerError(f"{content.problem} Pass journals of run {directory.run_id} only.")
        if segment.attempt not in known:
            raise LedgerError(
                f"{file} is of attempt {segment.attempt}, which {path} does not have. "
                "Recover into the directory of that job's rank 0."
            )
    lock = take_lock(directory.path)
    try:
        return seal_leftovers(directory, copies)
    finally:
        lock.release()
