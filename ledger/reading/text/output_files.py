"""Writing the files that a user asks for, such as an export or a report."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ledger.errors import LedgerError
from ledger.format import lookups
from ledger.format.atomic import atomic_file
from ledger.format.directory import LOCK
from ledger.format.fixed_view import COLUMN_FOLDERS
from ledger.format.loose import LOOSE
from ledger.format.paths import expanded
from ledger.format.storage import MANIFEST, MARKER
from ledger.format.tables import TABLES

_OWN = {
    MARKER,
    MANIFEST,
    LOCK,
    "sealing.lock",
    "attempts",
    "journal",
    "writers",
    LOOSE,
    "saves.json",
    *COLUMN_FOLDERS,
    lookups.FOLDER,
    *(table.name for table in TABLES),
}


def refuse_runs_own(path: Path) -> None:
    target = Path(os.path.realpath(expanded(path, "the output")))
    for place in target, *target.parents:
        if place.name in _OWN and os.path.exists(place.parent / MARKER):
            raise LedgerError(f"{path} is among the files of the run {place.parent}. Write somewhere else.")


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that appears whole or not at all. Its folder must exist, and it may not be among a run's own."""
    target = Path(os.path.realpath(expanded(path, "the output")))
    try:
        refuse_runs_own(path)
        if target.exists() and not target.is_file():
            raise LedgerError(f"{path} exists and is not a plain file. Give the name of a file.")
        # Not the default name: a job that starts in the same folder would remove the draft as a dead job's.
        with atomic_file(target, draft_name=f".{uuid.uuid4().hex}.partial", sync=False) as file:
            yield file
    except OSError as error:
        raise LedgerError(
            f"Cannot write {path}: {error.strerror or error}. Check its folder and the free space."
        ) from error
