"""The checkpoints of a run at a URL. They are saved to the spool, and uploaded while training goes on."""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import torch

import ledger
from ledger import LedgerError
from ledger.buckets.remote import Remote
from ledger.buckets.spools import given_spool_root, make_private
from ledger.buckets.urls import Url
from ledger.train.backlog import RETRY_SECONDS, Backlog
from ledger.train.checkpoint_file import Checkpoint, load_file
from ledger.train.checkpoint_names import checkpoint_name, newest_index
from ledger.train.checkpoints import FOLDER, Checkpoints, FolderCheckpoints
from ledger.train.config import CONFIG_FILE, Config
from ledger.train.run_files import changing, client_for, names_in, reaching, read_file, write_atomic

_TRANSFER_SECONDS = 7 * 86400.0
"""Enough for any checkpoint. It delays no error, since the client gives up by itself on a store that is silent."""
_SILENCE_SECONDS = 120.0
"""A store may take this long to confirm a large object."""


def checkpoints_of(run: str | Url) -> Checkpoints:
    return BucketCheckpoints(run) if isinstance(run, Url) else FolderCheckpoints(run)


class BucketCheckpoints(Checkpoints):
    """Checkpoints in a bucket. Any that an earlier job has left in this node's spool count as if they were there."""

    run_dir: Url
    folder: Url

    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self._root = Path(os.path.expanduser(given_spool_root())).absolute()
        self._client = client_for(url)
        self._uploader = Remote("ledger.buckets.client:Client", url, RETRY_SECONDS, _SILENCE_SECONDS)
        self._backlog: Backlog | None = None
        self._keep: int | None = None
        self._spool: Path | None = None

    def _find_spool(self) -> Path | None:
        """The local folder where this run's checkpoints wait for their upload, or None if there is no run yet.

        Its name depends on the run's id too, since a URL can be emptied and used again.
        """
        if self._spool is None and (marker := read_file(self.run_dir, "ledger.json")) is not None:
            ids = re.findall(rb"[0-9a-f]{32}", marker)  # if it is damaged, the ledger says so
            run = hashlib.sha256(b" ".join([str(self.run_dir).encode(), *ids])).hexdigest()[:32]
            self._spool = self._root / f"checkpoints-{run}"
        return self._spool

    def next_attempt(self) -> int:
        """The ledger's next attempt. Only the holder of the lease can add one, so no two jobs get the same number."""
        attempts = ledger.open(self.run_dir).attempts if self._find_spool() else []
        return attempts[-1].number + 1 if attempts else 0

    def _names(self) -> list[str]:
        spool = self._find_spool()
        waiting = names_in(spool) if spool else []  # first, since a file leaves once the bucket has it
        with reaching("list", self.folder):
            return [*waiting, *_names_among(self._client.list(FOLDER))]

    def _load(self, name: str, step: int) -> Checkpoint:
        if self._spool and (self._spool / name).exists():
            return load_file(self._spool / name, step, self._spool / name)
        folder = self._spool or self._root / "checkpoints"  # `begin` removes what a killed job leaves in the spool
        make_private(folder)
        with changing(folder), tempfile.NamedTemporaryFile(dir=folder, prefix=".download-") as file:
            with reaching("fetch", self.folder / name):
                self._client.download(f"{FOLDER}/{name}", Path(file.name))
            return load_file(Path(file.name), step, self.folder / name)

    def _write(self, name: str, text: str) -> None:
        with reaching("write", self.run_dir / name):
            self._client.put(name, text.encode())

    def begin(self, config: Config, resumed: int | None, attempt: int) -> bool:
        # This job has added an attempt. If the run has just one more than before, that is its number.
        if self.next_attempt() != attempt + 1 or self._spool is None:
            raise LedgerError(f"Another job has recorded to {self.run_dir} while this one started. Launch again.")
        has_resumed, self._keep = self._begin_index(resumed, attempt), config.checkpoint.keep
        self._write(CONFIG_FILE, config.to_yaml())
        with reaching("list", self.folder):
            self._client.abort_uploads(f"{FOLDER}/step-")  # those of a job that was killed
        self._backlog = Backlog(self._spool, self._upload, self.folder)
        for name in sorted(names_in(self._spool)):
            if name in self._inherited:
                self._backlog.add(name, self._keep)
            else:
                with suppress(OSError):
                    (self._spool / name).unlink()
        return has_resumed

    def save(self, checkpoint: Checkpoint, keep: int | None) -> None:
        assert self._spool is not None
        assert self._backlog is not None
        name, self._keep = checkpoint_name(checkpoint["step"], self._attempt), keep
        make_private(self._spool)
        write_atomic(self._spool / name, lambda file: torch.save(checkpoint, file), f".draft-{self._attempt}")
        self._backlog.add(name, keep)

    def finish(self, is_urgent: Callable[[], bool]) -> str | None:
        backlog, self._backlog = self._backlog, None
        return backlog.finish(is_urgent) if backlog else None

    def _is_taken_over(self, names: list[str]) -> bool:
        return (newest_index(names) or 0) > (self._attempt or 0)

    def _upload(self, path: Path) -> bool:
        """Upload one checkpoint and remove the old ones. Returns False if another job has taken over the run.

        It runs on the backlog's thread. It looks for such a job before each removal, since that job may need the file.
        """
        if self._is_taken_over(self._uploaded_names()):
            return False
        with suppress(FileNotFoundError):  # the job that saved it has uploaded it after all
            self._uploader.call("upload", path, f"{FOLDER}/{path.name}", seconds=_TRANSFER_SECONDS)
        while not self._is_taken_over(names := self._uploaded_names()):
            if not (old := self._beyond(self._keep, names)):
                return True
            self._uploader.call("delete", f"{FOLDER}/{old[0]}", seconds=_TRANSFER_SECONDS)
        return False

    def _uploaded_names(self) -> list[str]:
        return _names_among(self._uploader.call("list", FOLDER, seconds=_TRANSFER_SECONDS))


def _names_among(listed: Iterable[str]) -> list[str]:
    return [name.removeprefix(f"{FOLDER}/") for name in listed]
