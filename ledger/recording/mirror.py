"""Bringing a bucket up to date with a spool. It runs in the uploader's process."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec
import xxhash

from ledger.errors import disk
from ledger.format import catalog, finished
from ledger.format.bucket_storage import BucketStorage
from ledger.format.catalog import Catalog, Chunk, Head, Writer
from ledger.format.directory import RunDirectory, marker_for
from ledger.format.finished import MANIFEST
from ledger.format.fixed_view import is_own_object, is_small
from ledger.format.journals import Spans
from ledger.format.segments import Segment, read_segment
from ledger.format.spooled_storage import UPLOADED, SpooledStorage, read_uploaded
from ledger.format.storage import MARKER, LocalStorage
from ledger.format.tables import BATCHES, PEEKS, TABLES
from ledger.recording import lease
from ledger.recording.collector import segments_of_rank_0
from ledger.recording.options import OPTIONS


class Mirror:
    """Each `publish` leaves the bucket with a run that is whole, as the spool had it at one moment."""

    def __init__(self, bucket: BucketStorage, spool: Path, run_id: str, writer: Writer) -> None:
        self._bucket, self._spool, self._writer = bucket, spool, writer
        self._local = LocalStorage(spool)
        self._directory = RunDirectory(spool, run_id, SpooledStorage(spool, bucket), bucket.url)
        self._uploaded = read_uploaded(spool)
        self._small: dict[str, tuple[tuple[int, int], bytes]] = {}
        """With the time and the inode that each had when it was read."""
        self._catalog: tuple[Catalog, str] | None = None
        self._journals: str | None = None
        self._sent: dict[Segment, int] = {}
        """How far each segment is in `_journals`."""
        self._sealed: dict[int, Spans] = {}
        """By attempt: what the uploaded files hold of its journals."""
        self._journals_size, self._sealed_more = 0, False
        self._manifest: list[str] = []
        self._named: set[str] = set()

    def publish(self, is_released: bool = False) -> bool:
        """Returns whether the bucket now has all that the spool had."""
        # The journals first: one that is removed meanwhile is in a finished file by then.
        reach, chunks = self._read_small(".reach.json"), self._new_chunks()
        small = self._read_small()
        manifest = self._manifest = list(dict.fromkeys(self._manifest + finished.read_manifest(self._directory)))
        self._restore(small)
        waiting = self._upload_files(manifest)
        if self._sealed_more:
            chunks, self._sealed_more = self._new_chunks(), False
        small = {name: data for name, data in small.items() if name not in reach and not is_own_object(name)}
        small |= {name: data for name, data in self._read_small(".arrow").items() if name in self._uploaded}
        small[MANIFEST] = "".join(f"\n{entry}" for entry in manifest if entry not in waiting).encode()
        if sum(len(chunk.data) for chunk in chunks) > max(OPTIONS.head_bytes, self._journals_size // 4):
            chunks = self._put_journals()
        head = Head(self._put_catalog(small), self._journals, chunks, reach, is_released)
        self._bucket.put(self._writer.object("head"), catalog.encode(head))
        self._tidy_up(head)
        return not waiting

    def _read_small(self, ending: str = "") -> dict[str, bytes]:
        """Read the small files with that ending. One that a cleaner of temporary files has removed stays as it was."""
        names = [MARKER, *(f"{folder}/{name}" for folder in ("attempts", "peeks") for name in self._local.list(folder))]
        for name in names:
            if is_small(name) and name.endswith(ending):
                with disk("read", self._spool / name), suppress(FileNotFoundError):
                    status = (self._spool / name).stat()
                    if self._small.get(name, (None,))[0] != (identity := (status.st_mtime_ns, status.st_ino)):
                        self._small[name] = identity, (self._spool / name).read_bytes()
        return {name: data for name, (_, data) in self._small.items() if name.endswith(ending)}

    def _restore(self, small: dict[str, bytes]) -> None:
        """Put back the small files that have gone from the spool, since the job needs them too."""
        for name, data in small.items():
            if not self._local.exists(name):
                self._local.put(name, data)
        if not self._local.exists(UPLOADED):
            self._local.put(UPLOADED, msgspec.json.encode(self._uploaded))

    def _upload_files(self, manifest: list[str]) -> set[str]:
        """Upload the finished files, oldest first. Returns those that are left.

        After an outage there can be many, so it stops in time to renew the lease.
        """
        columns = [f"{folder}/{name}" for folder in ("keys", "excluded") for name in self._local.list(folder)]
        names = [
            name for name in dict.fromkeys(columns + manifest) if name not in self._uploaded and is_own_object(name)
        ]
        end = time.monotonic() + OPTIONS.upload_seconds
        for at, name in enumerate(names):
            if time.monotonic() > end and name not in columns:
                return set(names[at:])
            if (data := self._local.read(name)) is not None:
                self._bucket.put(name, data)
                self._uploaded.add(name)
                self._local.put(UPLOADED, msgspec.json.encode(self._uploaded))
                if name.startswith(f"{BATCHES.name}/"):
                    self._sealed, self._sent, self._journals, self._journals_size = {}, {}, None, 0
                    self._sealed_more = True
        return set()

    def _spans(self, attempt: int) -> Spans:
        if attempt not in self._sealed:
            files = finished.finished_files(self._directory, BATCHES, [])
            uploaded = [file for file in files if file.name_in(BATCHES) in self._uploaded]
            self._sealed[attempt] = finished.sealed_spans(self._directory, BATCHES, uploaded, attempt)
        return self._sealed[attempt]

    def _new_chunks(self) -> list[Chunk]:
        """The bytes that neither an uploaded file nor `_journals` has."""
        chunks = []
        for segment, path in segments_of_rank_0(self._directory):
            at = (
                self._sent.get(segment)
                or self._spans(segment.attempt).reach(segment.process, segment.start) - segment.start
            )
            header, data = read_segment(path, at)
            if data:
                chunks += [Chunk(segment.name, 0, header)] * bool(at) + [Chunk(segment.name, at, data)]
        return chunks

    def _put_journals(self) -> list[Chunk]:
        """Move all the chunks to an object of their own, so that the head stays small."""
        self._sent, self._journals = {}, None
        chunks = self._new_chunks()
        self._journals, self._journals_size = self._put_part(chunks), sum(len(chunk.data) for chunk in chunks)
        ends = {chunk.segment: chunk.at + len(chunk.data) for chunk in chunks}
        self._sent = {one: ends[one.name] for one, _ in segments_of_rank_0(self._directory) if one.name in ends}
        return []

    def _put_catalog(self, small: dict[str, bytes]) -> str:
        files = Catalog(sorted(self._uploaded), small)
        if self._catalog is None or self._catalog[0] != files:
            self._catalog = files, self._put_part(files)
        return self._catalog[1]

    def _put_part(self, content: object) -> str:
        data = catalog.encode(content)
        part = self._writer.object(f"{xxhash.xxh3_64_hexdigest(data)}.part")
        self._bucket.put(part, data)
        return part

    def _tidy_up(self, head: Head) -> None:
        named = {self._writer.object("head"), *filter(None, (head.catalog, head.journals))}
        if named == self._named and not head.is_released:
            return
        if not self._named:  # release 0.1.0 would take a copy of the bucket for no run, or for an empty one
            self._bucket.put(MARKER, marker_for(self._directory.run_id, 2))
        # What the last head named stays for a while, for a reader that has just read that.
        lease.remove_leftovers(self._bucket, self._writer, named | (set() if head.is_released else self._named))
        self._named = named
        for table in set(TABLES) - {PEEKS}:
            # The sealer may need its newest file again, also during an outage.
            held = [name for file in self._local.list(table.name) if (name := f"{table.name}/{file}") in self._uploaded]
            for name in held[:-1]:
                self._local.delete(name)
