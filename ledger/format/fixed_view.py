"""Reading a run that is in a bucket, or that was copied out of one, as it is at one moment."""

import os
import re
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NoReturn

import msgspec

from ledger.errors import LedgerError, disk
from ledger.format import catalog
from ledger.format.bucket_storage import BucketStorage
from ledger.format.catalog import WRITERS, Catalog, Chunk, Head
from ledger.format.storage import MARKER, RESTORE, LocalStorage

EARLIER_ATTEMPTS = "attempts/earlier.json"
"""In a folder, copies of the older attempts' files. They spare a reader a request for each, once it is in a bucket."""
_ATTEMPT = re.compile(r"(?:attempts/)?([0-9]{6,})\.json")
_SMALL = re.compile(r"ledger\.json|manifest\.txt|attempts/[0-9]{6,}(\.reach)?\.json|peeks/[\w-]+\.arrow")
_OWN_OBJECT = re.compile(r"(batches|metrics|skips|peeks|details|bookmarks|keys|excluded)/[\w-]+\.arrow")
_SEGMENT = re.compile(r"journal/(?:gathered/)?([\w-]+\.journal)")
_KEPT_BYTES = 64 << 20
_TRIES = 5

Source = BucketStorage | LocalStorage


def is_small(name: str) -> bool:
    """Whether a catalog holds the file itself."""
    return bool(_SMALL.fullmatch(name))


def is_own_object(name: str) -> bool:
    return bool(_OWN_OBJECT.fullmatch(name))


class FixedView:
    """A `Storage` that cannot be written. It knows all the files without asking, and fetches each when it is read."""

    def __init__(self, source: Source, sizes: dict[str, int], small: dict[str, bytes], chunks: Iterable[Chunk]) -> None:
        """`sizes` has the files that `source` holds. Only those of attempts have to be known."""
        self.source, self.sizes, self._small, self._chunks = source, sizes, small, chunks
        self._folders: dict[str, list[str]] = defaultdict(list)
        for name in sorted({*sizes, *small}):
            folder, _, file = name.rpartition("/")
            self._folders[folder].append(file)
        self._kept: dict[str, bytes] = {}
        """The files that were read last. A query opens most of them several times."""
        self._lock = threading.Lock()

    def locate(self, name: str) -> str:
        return self.source.locate(name)

    def exists(self, name: str) -> bool:
        return name in self.sizes or name in self._small or name in self._folders

    def list(self, folder: str) -> list[str]:
        return [*self._folders.get(folder, ())]

    def read(self, name: str) -> bytes | None:
        if name in self._small or name not in self.sizes:
            return self._small.get(name)
        if _ATTEMPT.fullmatch(name) and len(copy := self._earlier.get(name, b"")) == self.sizes[name]:
            return copy
        if (data := self._kept.get(name)) is None and (data := self.source.read(name)) is not None:
            with self._lock:
                self._kept[name] = data
                while len(self._kept) > 1 and sum(map(len, self._kept.values())) > _KEPT_BYTES:
                    del self._kept[next(iter(self._kept))]
        return data

    @cached_property
    def _earlier(self) -> dict[str, bytes]:
        with suppress(msgspec.MsgspecError):
            texts = msgspec.json.decode(self.read(EARLIER_ATTEMPTS) or b"{}", type=dict[str, str])
            return {name: text.encode() for name, text in texts.items()}
        return {}

    def _refuse(self, *_: object) -> NoReturn:
        raise LedgerError(f"{self.locate('')} is open for reading only.")

    put = append = delete = _refuse

    def write_journals(self, run: Path) -> None:
        """Write the run's journals into that folder. Where a segment's start is sealed already, its file has a hole."""
        folder = run / "journal" / "gathered"
        with disk("write", folder):
            for segment, at, data in self._chunks:
                folder.mkdir(parents=True, exist_ok=True)
                with open(os.open(folder / os.path.basename(segment), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                    file.seek(at)
                    file.write(data)

    @cached_property
    def scratch(self) -> Path:
        """A local folder with the run's journals, for as long as this view lives."""
        with disk("write in", tempfile.gettempdir()):
            self._scratch = tempfile.TemporaryDirectory(prefix="ledger-")
        self.write_journals(folder := Path(self._scratch.name))
        return folder

    def unpack(self, run: Path) -> None:
        """Write all that is no object of its own into a folder, under the names that it has in any other run."""
        into = LocalStorage(run)
        for name in sorted(filter(is_small, {*self.sizes, *self._small}), key=MARKER.__eq__):
            if (data := self.read(name)) is not None:
                into.put(name, data)
        self.write_journals(run)


def read_head(source: Source, writer: catalog.Writer) -> Head | None:
    """Read a writer's head. It tries several times, since the head may be replaced between two requests."""
    name = writer.object("head")
    for _ in range(_TRIES - 1):
        with suppress(LedgerError):
            return None if (data := source.read(name)) is None else catalog.decode(data, Head, name)
    return None if (data := source.read(name)) is None else catalog.decode(data, Head, source.locate(name))


def by_catalog(source: Source) -> FixedView | None:
    """The run that the newest head names. None if there is no head, or if the run has gone on in a folder since."""
    for _ in range(_TRIES):
        if (writer := catalog.newest_head(source.list(WRITERS))) is None:
            return None
        with suppress(FileNotFoundError):  # its writer has moved on
            view = _named_by(source, read_head(source, writer))
            return view if _newest_attempt(view.list("attempts")) >= _newest_attempt(source.list("attempts")) else None
        time.sleep(0.05)
    raise LedgerError(
        f"{source.locate(WRITERS)} lacks an object that its newest head names. If this is a copy, copy that folder "
        f"again, once the job has ended. Otherwise: {RESTORE}"
    )


def _named_by(source: Source, head: Head | None) -> FixedView:
    def fetch(part: str) -> tuple[bytes, str]:
        if catalog.parse_object(part) is None or (data := source.read(part)) is None:
            raise FileNotFoundError
        return data, source.locate(part)

    if head is None:
        raise FileNotFoundError
    data, location = fetch(head.catalog)
    files, earlier = catalog.decode(data, Catalog, location), list[Chunk]()
    if head.journals is not None:
        data, location = fetch(head.journals)
        earlier = catalog.decode(data, list[Chunk], location)
    sizes = dict.fromkeys(filter(is_own_object, files.objects), 0)
    small = {name: data for name, data in (files.small | head.small).items() if is_small(name)}
    return FixedView(source, sizes, small, earlier + head.chunks)


def _newest_attempt(names: list[str]) -> int:
    return max((int(match[1]) for match in map(_ATTEMPT.fullmatch, names) if match), default=-1)


def in_bucket(source: BucketStorage) -> FixedView | None:
    """The run in a bucket, or None. One that was copied there from a folder has no catalog, so it is listed."""
    if (view := by_catalog(source)) is not None:
        return view
    if MARKER not in source.list(""):  # anything may be there, and much of it
        return None
    sizes = {name: size for name, (size, _) in source.entries("", recursive=True).items()}
    segments = {name: match[1] for name in sizes if (match := _SEGMENT.fullmatch(name))}
    chunks = [Chunk(segment, 0, source.read(name) or b"") for name, segment in segments.items()]
    return FixedView(source, sizes, {}, chunks)


def settle_copy(run: Path) -> None:
    """Make a folder that was copied out of a bucket a run like any other, so that it can be written to."""
    local = LocalStorage(run)
    if (view := by_catalog(local)) is not None:
        view.unpack(run)
        for folder in "batches", "metrics", "skips", "peeks", "details", "bookmarks":
            for name in {f"{folder}/{file}" for file in local.list(folder)} - view.sizes.keys():
                if is_own_object(name):  # that of a job which had lost its lease
                    with disk("set aside", run / name):
                        os.replace(run / name, run / f"{name}.stray")
    # The older heads go first, and the parts last.
    for name in sorted(filter(catalog.parse_object, local.list(WRITERS)), key=lambda name: (".head" not in name, name)):
        local.delete(f"{WRITERS}/{name}")
