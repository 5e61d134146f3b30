"""`ledger recover`: sealing what a dead job left, and joining the parts of a run that several nodes have led."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ledger.buckets.urls import Url
from ledger.errors import LedgerError
from ledger.format import finished
from ledger.format.attempts import attempt_numbers, read_attempt, write_attempt
from ledger.format.directory import Location, RunDirectory, absolute
from ledger.format.finished import FinishedFile, OpenFile
from ledger.format.fixed_view import settle_copy
from ledger.format.journals import JournalReader
from ledger.format.paths import PathLike
from ledger.format.reach import read_reach, write_reach
from ledger.format.segments import Segment, journal_folder, segments_in
from ledger.format.spooled_storage import UPLOADED, SpooledStorage
from ledger.format.storage import read_required
from ledger.format.tables import BATCHES, TABLES, Table
from ledger.recording import spool
from ledger.recording.lock import take_lock
from ledger.recording.nodes import is_copy
from ledger.recording.restoring import find_run
from ledger.recording.sealing import Sealed, Sealer, seal_leftovers
from ledger.recording.waiting import deadline_seconds

_NAMES_A_ROW = "rank", "serial", "seq", "name", "kept", "failed"


def recover(path: PathLike, journals: Iterable[PathLike] = ()) -> Sealed:
    """Seal what a dead job left, with what other nodes hold: their run or `journal` directories."""
    directory, others = RunDirectory.open(path), list(map(absolute, journals))
    if isinstance(where := directory.location, Url):
        return _recover_in_bucket(where, others)
    if segments_in(directory.journal) and not has_led(directory):
        raise LedgerError(
            f"{path} has journals and no attempts of its own, so it is not rank 0's directory. "
            f"Run `ledger recover RANK_0_RUN {path}`."
        )
    found = _find_others(directory, others)
    lock = take_lock(where)
    try:
        settle_copy(where)
        return _take_in(RunDirectory.create(where, directory.run_id), *found)
    finally:
        lock.release()


def _recover_in_bucket(url: Url, others: list[Location]) -> Sealed:
    upload = spool.Upload(url, must_exist=True)
    try:
        sealed = _take_in(upload.directory, *_find_others(upload.directory, others))
        upload.publish(take_earlier_spools(upload.directory, sealed))
    finally:
        trouble = upload.close(deadline_seconds())
    if trouble is not None:
        raise LedgerError(trouble)
    return sealed


def take_earlier_spools(directory: RunDirectory, sealed: Sealed) -> list[Path]:
    """Add what earlier jobs on this node could not upload. Returns the spools that can go, once that is uploaded."""
    taken = []
    for earlier in spool.earlier_spools(directory.path):
        try:
            if find_run(earlier) is not None:
                _take_in(directory, *_find_others(directory, [earlier]), sealed)
            taken.append(earlier)
        except LedgerError as error:
            sealed.problems.append(f"{earlier} cannot be added to the run, and stays until you remove it. {error}")
    return taken


def _find_others(
    directory: RunDirectory, others: list[Location]
) -> tuple[list[RunDirectory], list[tuple[Segment, Path]]]:
    """The parts of the run that other nodes have led, and all the journals."""
    copies: list[tuple[Segment, Path]] = []
    parts: list[RunDirectory] = []
    for given in others:
        if isinstance(given, Path) and directory.named is not None and spool.never_started(given):
            continue
        other = RunDirectory.open(given) if isinstance(given, Url) else find_run(given)
        if other and isinstance(directory.storage, SpooledStorage) and other.storage.exists(UPLOADED):
            other = replace(other, storage=SpooledStorage(other.path, directory.storage.bucket))
        if (folder := journal_folder(other.path if other else Path(str(given)))) is None:
            raise LedgerError(f"{given} is not a directory. Pass a node's run directory or its journal folder.")
        if other and other.run_id != directory.run_id:
            raise LedgerError(
                f"{given} belongs to run {other.run_id}, and {directory.location} is run {directory.run_id}. "
                "Pass journals of the same run."
            )
        found = segments_in(folder) + segments_in(folder / "gathered")
        if not found and not other and folder.name != "journal":
            raise LedgerError(f"{folder} holds no journals. Pass a node's run directory or its journal folder.")
        copies += found
        parts += [other] if other and other.location != directory.location and has_led(other) else []
    _check_copies(directory, copies, _check_parts([directory, *parts]))
    return parts, copies


def _take_in(
    directory: RunDirectory, parts: list[RunDirectory], copies: list[tuple[Segment, Path]], sealed: Sealed | None = None
) -> Sealed:
    # Its own journals come first, so that their rows are among those that a part need not bring.
    sealed = seal_leftovers(directory, (), sealed)
    with Sealer.locked(directory):
        for part in parts:
            _join(directory, part, sealed)
    return seal_leftovers(directory, copies, sealed)


def has_led(directory: RunDirectory) -> bool:
    """Whether it has been rank 0's directory."""
    for number in reversed(attempt_numbers(directory.storage)):
        try:
            if not is_copy(read_attempt(directory, number)):
                return True
        except LedgerError:
            return True
    return False


def _check_parts(parts: list[RunDirectory]) -> set[int]:
    """Raise if those parts of a run have gone different ways. Returns the numbers of all their attempts."""
    first: dict[int, RunDirectory] = {}
    for part in parts:
        for number in attempt_numbers(part.storage):
            other = first.setdefault(number, part)
            if other is not part and read_attempt(other, number).id != read_attempt(part, number).id:
                raise LedgerError(
                    f"{part.location} and {other.location} cannot be joined: each has an attempt {number} of its "
                    "own, so one is a copy that went its own way. Both open as they are; keep the one that has your "
                    "weights."
                )
    return set(first)


def _check_copies(directory: RunDirectory, copies: list[tuple[Segment, Path]], known: set[int]) -> None:
    reader = JournalReader(directory)
    for segment, file in copies:
        content = reader.read(segment, file, segment.start)
        if content.problem and content.end == segment.start:
            raise LedgerError(f"{content.problem} Pass journals of run {directory.run_id} only.")
        if segment.attempt not in known:
            raise LedgerError(
                f"{file} is of attempt {segment.attempt}, which {directory.location} does not have. "
                "Recover into the directory of that job's rank 0."
            )


def _join(directory: RunDirectory, part: RunDirectory, sealed: Sealed) -> None:
    """Take what `part` has and `directory` lacks. It may be cut off at any point, and done again."""
    storage, own = directory.storage, attempt_numbers(directory.storage)
    for number in attempt_numbers(part.storage):
        attempt = read_attempt(part, number)
        for name in attempt.column_files:
            if not storage.exists(name) and part.storage.exists(name):
                storage.put(name, read_required(part.storage, name))
        if number not in own or (is_copy(read_attempt(directory, number)) and not is_copy(attempt)):
            write_attempt(directory, attempt)
        if (steps := read_reach(part, number)) > read_reach(directory, number):
            write_reach(directory, number, steps)
    for table in TABLES:
        files = finished.finished_files(directory, table, finished.read_manifest(directory))
        for file in sorted(set(finished.finished_files(part, table, finished.read_manifest(part))) - set(files)):
            if (added := _join_file(directory, table, files, file, OpenFile(part, table, file))) is not None:
                files.append(added[0])
                sealed.files.append(added[0].name_in(table))
                sealed.batches += added[1] * (table is BATCHES)


def _join_file(
    directory: RunDirectory, table: Table, files: list[FinishedFile], theirs: FinishedFile, opened: OpenFile
) -> tuple[FinishedFile, int] | None:
    """Write the rows of their file that this run lacks. Both nodes may have sealed the same journal."""
    steps = theirs.first_step, theirs.last_step
    columns = [name for name in _NAMES_A_ROW if name in table.schema.names]
    rows = pa.concat_tables(opened.read(*steps, table.full_schema.names))
    for file in files:
        if file.attempt == theirs.attempt and file.first_step <= steps[1] and file.last_step >= steps[0]:
            for ours in OpenFile(directory, table, file).read(*steps, columns):
                rows = rows.filter(pc.invert(pc.is_in(_names(rows, columns), _names(ours, columns).combine_chunks())))
    if not len(rows):
        return None
    spans = finished.sealed_spans(directory, table, files, theirs.attempt).joined(opened.spans)
    follows = finished.fingerprint(finished.names_of(finished.all_finished_files(directory)))
    file = finished.write_finished(directory, table, files[-1].number + 1 if files else 0, rows, spans, follows)
    finished.add_to_manifest(directory, [file.name_in(table)])
    return file, len(rows)


def _names(rows: pa.Table, columns: list[str]) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(*(rows[name].cast(pa.string()) for name in columns), " ")
