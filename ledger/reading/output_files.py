"""Files that a command writes for its user: whole or not at all, and never among a run's own."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ledger.errors import LedgerError
from ledger.format.finished import MANIFEST
from ledger.format.tables import TABLES

_OWN = {"ledger.json", MANIFEST, "attempts", "journal", "keys", "excluded", *(table.name for table in TABLES)}


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(os.path.expanduser(path)))
    draft = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        for place in target, *target.parents:
            if place.name in _OWN and (place.parent / "ledger.json").exists():
                raise LedgerError(f"{path} is among the files of the run {place.parent}. Write somewhere else.")
        if target.exists() and not target.is_file():
            raise LedgerError(f"{path} exists and is not a plain file. Give the name of a file.")
        with open(draft, "wb") as file:
            yield file
        os.replace(draft, target)
    except OSError as error:
        raise LedgerError(
            f"Cannot write {path}: {error.strerror or error}. Check its folder and the free space."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
