"""Writing a job's log in a bucket. Whatever is in it stays, until another entry or a finished file has the same."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ledger.format import entries, writers
from ledger.format.bucket_storage import BucketStorage, for_each
from ledger.format.entries import Entry, Stretch
from ledger.format.fixed_view import read_entries
from ledger.format.journals import Spans
from ledger.format.segments import HEADER_SIZE
from ledger.format.storage import MARKER
from ledger.format.writers import ENTRY, WRITERS, WritersObject
from ledger.recording.lease import Lease

_TINY_BYTES = 1024


class FrameRange(NamedTuple):
    """Where the frames of one kind stand in a stretch of a journal."""

    attempt: int
    process: int
    kind: int
    start: int
    end: int


class _Summary(NamedTuple):
    """What is remembered of an entry."""

    files: set[str]
    frames: list[FrameRange]


class BucketLog:
    """One writer's entries, and what they say together. It knows nothing of the spool."""

    def __init__(self, bucket: BucketStorage, lease: Lease) -> None:
        self.objects: set[str] = set()
        self.small: dict[str, bytes] = {}
        self.journaled: dict[int, Spans] = defaultdict(Spans)
        """By attempt: what the entries hold of its journals, or have held until a finished file did."""
        self._bucket, self._lease = bucket, lease
        self._entries: dict[WritersObject, _Summary] = {}
        self._set_by: dict[str, WritersObject] = {}
        """The entry that each small file is from."""
        self._unsure: tuple[WritersObject, bytes, Entry, list[WritersObject]] | None = None
        """An entry whose put has failed, and those that it replaces. It may have arrived, so it is sent unchanged."""
        self._superfluous: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def look(self) -> list[WritersObject]:
        """Take in the entries that an earlier uploader of this job has sent. Returns all writers' objects."""
        self.settle()
        objects, own = writers.objects_among(self._bucket.list(WRITERS)), self._lease.writer
        self._lease.check_among(objects)
        known = self._superfluous | {found.name for found in self._entries}
        unknown = [
            found for found in objects if found.writer == own and found.kind == ENTRY and found.name not in known
        ]
        for found, entry in read_entries(self._bucket, unknown).items():
            self._note(found, entry)
        if lost := sorted(self._entries.keys() - objects):  # another program has removed them
            self._replace(lost)
            self._bucket.put(MARKER, self.small[MARKER])
        if self._entries:  # the first has all that the earlier writers had
            self._superfluous |= {found.name for found in objects if found.writer < own}
        return objects

    def append(
        self, objects: list[str], small: dict[str, bytes], stretches: list[Stretch], replaced: list[WritersObject]
    ) -> None:
        """Readers see all of the entry or none of it."""
        self.settle()
        entry = Entry(objects, small, stretches, _ranges(found.number for found in self._entries.keys() - replaced))
        data, number = entries.encode(entry), max((found.number for found in self._entries), default=-1) + 1
        self._unsure = self._lease.writer.entry(number, data), data, entry, replaced
        self.settle()

    def settle(self) -> None:
        """Make sure that the last entry has arrived."""
        if self._unsure is not None:
            found, data, entry, replaced = self._unsure
            self._lease.require()
            self._bucket.put(found.name, data)
            self._unsure = None
            self._note(found, entry)
            for old in replaced:
                del self._entries[old]
                self._superfluous.add(old.name)

    def _note(self, found: WritersObject, entry: Entry) -> None:
        self.objects.update(entry.objects)
        for name, data in entry.small.items():
            if found >= self._set_by.get(name, found):
                self.small[name], self._set_by[name] = data, found
        self._entries[found] = summary = _Summary({*entry.objects, *entry.small}, [])
        for stretch in entry.stretches:
            self.journaled[stretch.attempt].add(stretch.process, stretch.start - HEADER_SIZE, stretch.end)
            starts = {frame.payload[0]: frame.offset for frame in reversed(stretch.frames)}
            ends = {frame.payload[0]: frame.end for frame in stretch.frames}
            summary.frames.extend(
                FrameRange(stretch.attempt, stretch.process, kind, starts[kind], ends[kind]) for kind in starts
            )

    def compact(self, is_sealed: Callable[[FrameRange], bool]) -> None:
        """Replace the entries whose frames are all in finished files by one that has only their other content.

        That one also takes in the frameless entries that are not much larger than itself. So those stay few, and yet
        a name is sent again only each time that their size doubles.
        """
        summaries = self._entries
        replaced = [found for found, (_, frames) in summaries.items() if frames and all(map(is_sealed, frames))]
        if not replaced:
            return
        files = {name for found in replaced for name in summaries[found].files}
        sizes = {found: self._size_of(summary.files) for found, summary in summaries.items() if not summary.frames}
        for found in sorted(sizes, key=sizes.__getitem__):
            if sizes[found] <= 2 * self._size_of(files) + _TINY_BYTES:
                replaced.append(found)
                files |= summaries[found].files
        self._replace(replaced)

    def _replace(self, replaced: list[WritersObject]) -> None:
        """Append an entry with all that those have but their frames."""
        files = {name for found in replaced for name in self._entries[found].files}
        small = {name: self.small[name] for name in sorted(files & self.small.keys())}
        self.append(sorted(files & self.objects), small, [], replaced)

    def _size_of(self, files: Iterable[str]) -> int:
        return sum(len(name) + len(self.small.get(name, b"")) for name in files)

    def remove_superfluous(self) -> None:
        def remove(name: str) -> None:
            self._bucket.delete(name)
            self._superfluous.discard(name)

        for_each(remove, sorted(self._superfluous))


def _ranges(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and the last of each run of consecutive numbers."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    return [(run[0], run[-1]) for run in ([number for _, number in pairs] for _, pairs in runs)]
