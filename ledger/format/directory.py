"""Finding, opening and creating a run, which is marked by its `ledger.json`."""

import json
import os
import re
import uuid
from dataclasses import dataclass
from pathlib import Path

from ledger.errors import LedgerError
from ledger.format.documents import check_version
from ledger.format.paths import PathLike as PathLike
from ledger.format.paths import expanded
from ledger.format.storage import Storage, read_required, storage_at

MARKER = "ledger.json"
TRAINERS_FOLDER = "ledger"
"""Where a `LedgerTrainer` records, inside its `output_dir`."""


@dataclass(frozen=True)
class RunDirectory:
    """A run that exists: its id, and where its files are.

    `storage` holds the lasting files. `path` is the local directory, for the journals and the lock. With a
    `LocalStorage` the two are the same place.
    """

    path: Path
    run_id: str
    storage: Storage

    @property
    def journal(self) -> Path:
        return self.path / "journal"

    @property
    def gathered(self) -> Path:
        """Rank 0's copies of the other processes' journals."""
        return self.journal / "gathered"

    @classmethod
    def find(cls, path: Path) -> "RunDirectory | None":
        """The run at `path`, or None if there is none."""
        return cls.find_in(storage_at(path), path)

    @classmethod
    def find_in(cls, storage: Storage, path: Path) -> "RunDirectory | None":
        """The run in `storage`, with its journals and its lock under `path`, or None if there is none."""
        run, marker = storage.locate(""), storage.locate(MARKER)
        try:
            text = storage.read(MARKER)
        except LedgerError as error:
            if isinstance(error.__cause__, NotADirectoryError):
                raise LedgerError(f"{run} is not a directory. Pass the run's directory.") from None
            raise
        if text is None:
            return None
        try:
            fields = json.loads(text)
            check_version(fields.get("version"), run)
            if not re.fullmatch("[0-9a-f]{32}", fields["run_id"]):
                raise ValueError("the run id is not 32 hexadecimal digits")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise LedgerError(
                f"{marker} is damaged, or not a ledger's file ({error}). Restore it from a copy, "
                "or use another directory."
            ) from None
        return cls(path, fields["run_id"], storage)

    @classmethod
    def open(cls, path: PathLike) -> "RunDirectory":
        """The run at a path that a user gave, or that of a Trainer whose `output_dir` it is. Else it is an error."""
        where = absolute(path)
        found = cls.find(where) or cls.find(absolute(where / TRAINERS_FOLDER))
        if found is None:
            why = "it has no ledger.json" if storage_at(where).exists("") else "there is no such directory"
            raise LedgerError(f"{path} is not a run: {why}. Pass the path that was given to ledger.record.")
        return found

    @classmethod
    def create(cls, path: Path, run_id: str | None = None) -> "RunDirectory":
        run_id = run_id or uuid.uuid4().hex
        storage = storage_at(path)
        storage.put(MARKER, _marker(run_id, 1))
        return cls(path, run_id, storage)

    def require_version(self, version: int) -> None:
        """Call this before writing what an older reader would misread. It then refuses the run instead."""
        if json.loads(read_required(self.storage, MARKER))["version"] < version:
            self.storage.put(MARKER, _marker(self.run_id, version))


def _marker(run_id: str, version: int) -> bytes:
    return (json.dumps({"version": version, "run_id": run_id}) + "\n").encode()


def absolute(path: PathLike) -> Path:
    """The path as it is now, so that a later change of the working directory does not move the run."""
    return Path(os.path.realpath(expanded(path, "a run")))
