"""The finished files of a run in a bucket, as its uploader knows them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ledger.errors import Damaged
from ledger.format import finished
from ledger.format.bucket_storage import BucketStorage
from ledger.format.directory import RunDirectory
from ledger.format.finished import FinishedFile, OpenFile
from ledger.format.fixed_view import COLUMN_FOLDERS, FixedView, is_own_object
from ledger.format.journals import Spans
from ledger.format.tables import TABLES, Table

_TABLES = {table.name: table for table in TABLES}


def objects_of(directory: RunDirectory) -> list[str]:
    """The files of a run that are objects of their own in a bucket, with those that its manifest misses."""
    return finished.names_of(finished.all_finished_files(directory)) + files_in(directory, COLUMN_FOLDERS)


def files_in(directory: RunDirectory, folders: Iterable[str]) -> list[str]:
    names = (f"{folder}/{name}" for folder in folders for name in directory.storage.list(folder))
    return list(filter(is_own_object, names))


def parsed(names: Iterable[str]) -> Iterator[tuple[Table, FinishedFile]]:
    """The finished files among those names."""
    for folder, _, name in (name.partition("/") for name in names):
        if folder in _TABLES and (file := finished.parse_name(name)) is not None:
            yield _TABLES[folder], file


class UploadedFiles:
    """Says which of the spool's finished files come next, and what the uploaded ones hold of the journals."""

    def __init__(self, bucket: BucketStorage, spool: RunDirectory) -> None:
        self._bucket, self._spool = bucket, spool
        self.names: set[str] = set()
        self._fingerprint = 0
        self._newest: dict[tuple[Table, int], FinishedFile] = {}
        self._spans: dict[FinishedFile, Spans] = {}

    def become(self, names: set[str]) -> None:
        """Stand for exactly those objects. They are fewer than before if a round has failed."""
        if not names >= self.names:
            self.names, self._fingerprint, self._newest = set(), 0, {}
        for table, file in sorted(parsed(names - self.names), key=lambda pair: pair[1]):
            self._fingerprint = finished.fingerprint([file.name_in(table)], self._fingerprint)
            self._newest[table, file.attempt] = max(file, self._newest.get((table, file.attempt), file))
        self.names = set(names)
        self._spans = {file: self._spans[file] for file in self._newest.values() if file in self._spans}

    def following(self, waiting: Iterable[str]) -> Iterator[tuple[Table, FinishedFile]]:
        """Those of the spool's files that continue the run, in the order in which they were sealed."""
        by_predecessors = {}
        for table, file in parsed(waiting):
            try:
                opened = OpenFile(self._spool, table, file)
            except Damaged:
                continue  # the journals have its rows
            by_predecessors[opened.follows], self._spans[file] = (table, file), opened.spans
        fingerprint = self._fingerprint
        while (found := by_predecessors.pop(fingerprint, None)) is not None:
            yield found
            fingerprint = finished.fingerprint([found[1].name_in(found[0])], fingerprint)

    def spans(self, table: Table, attempt: int) -> Spans:
        if (file := self._newest.get((table, attempt))) is None:
            return Spans()
        if file not in self._spans:
            in_bucket = replace(self._spool, storage=FixedView(self._bucket, {file.name_in(table): 0}, {}, ()))
            try:
                self._spans[file] = OpenFile(in_bucket, table, file).spans
            except Damaged:
                self._spans[file] = Spans()  # so no frame may be given up for it
        return self._spans[file]
