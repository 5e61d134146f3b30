"""The trainer's files in a run's directory. Only rank 0 touches them."""

import errno
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, TypedDict, cast

import torch

from ledger import LedgerError
from ledger.buckets.urls import Url
from ledger.train.checkpoint_names import by_step, checkpoint_name, index_name, newest_index
from ledger.train.config import CONFIG_FILE, Config
from ledger.train.run_files import read_file

FOLDER = "checkpoints"


class Checkpoint(TypedDict):
    """What one checkpoint file holds."""

    step: int
    """The next step to train."""
    model: dict[str, Any]
    optimizer: dict[str, Any]
    data: dict[str, Any]
    """The loader's state."""
    settings: dict[str, Any]


class Checkpoints:
    """The checkpoint files of one run, wherever it is."""

    def __init__(self, run_dir: Path | Url) -> None:
        self.run_dir, self.folder = run_dir, run_dir / FOLDER
        self._attempt: int | None = None
        """This job's, once it has begun, if the files are named by attempt."""
        self._inherited: set[str] = set()

    def _names(self) -> list[str]:
        raise NotImplementedError

    def _load(self, name: str, step: int) -> Checkpoint:
        raise NotImplementedError

    def _write(self, name: str, text: str) -> None:
        raise NotImplementedError

    def begin(self, config: Config, resumed: int | None, attempt: int) -> bool:
        """Set aside the checkpoints after step `resumed`. Returns whether that step's own is still there.

        Call this once the loader holds the run. `attempt` is what `next_attempt` gave before that.
        """
        raise NotImplementedError

    def save(self, checkpoint: Checkpoint, keep: int | None) -> None:
        raise NotImplementedError

    def finish(self, is_urgent: Callable[[], bool]) -> str | None:
        """Wait for what `save` has left to do. Returns what is still undone, if anything."""
        return None

    def next_attempt(self) -> int:
        """The number that a new launch's files would have."""
        newest = newest_index(self._names())
        return 0 if newest is None else newest + 1

    def _current(self) -> dict[int, str]:
        names = self._names()
        if (attempt := newest_index(names)) is None:
            return by_step(names, None, ())
        index = read_file(self.run_dir, f"{FOLDER}/{index_name(attempt)}") or b""
        return by_step(names, attempt, set(index.decode(errors="replace").split()))

    def steps(self) -> list[int]:
        return list(self._current())

    def load(self, step: int) -> Checkpoint:
        return self._load(self._current().get(step, checkpoint_name(step, None)), step)

    def load_up_to(self, step: int) -> Checkpoint:
        """The last checkpoint at or before `step`."""
        steps = self.steps()
        if not steps or steps[0] > step:
            has = f"the earliest is at step {steps[0]}" if steps else "there are none"
            raise LedgerError(
                f"start={step} needs a checkpoint at or before that step, but in {self.folder} {has}. "
                "Choose a later start, or leave it out."
            )
        return self.load(max(earlier for earlier in steps if earlier <= step))

    def _begin_index(self, resumed: int | None, attempt: int) -> bool:
        kept = {step: name for step, name in self._current().items() if resumed is not None and step <= resumed}
        self._attempt, self._inherited = attempt, set(kept.values())
        self._write(f"{FOLDER}/{index_name(attempt)}", "".join(f"{name}\n" for name in kept.values()))
        return resumed in kept

    def _beyond(self, keep: int | None, names: list[str]) -> list[str]:
        """Those of this job's checkpoints that are older than the newest `keep`."""
        return list(by_step(names, self._attempt, self._inherited).values())[:-keep] if keep else []


class FolderCheckpoints(Checkpoints):
    """Those on a disk. A run that was copied out of a bucket keeps that way of naming them, so that it can go back."""

    run_dir: Path
    folder: Path

    def __init__(self, run_dir: str) -> None:
        super().__init__(Path(os.path.realpath(os.path.expanduser(run_dir))))

    def _names(self) -> list[str]:
        return names_in(self.folder)

    def _load(self, name: str, step: int) -> Checkpoint:
        return load_file(self.folder / name, step, self.folder / name)

    def _write(self, name: str, text: str) -> None:
        write_atomic(self.run_dir / name, lambda file: file.write(text.encode()))

    def begin(self, config: Config, resumed: int | None, attempt: int) -> bool:
        if newest_index(self._names()) is not None:
            self._begin_index(resumed, attempt)
        else:
            self._supersede_after(resumed or 0)
        self._write(CONFIG_FILE, config.to_yaml())
        return resumed in self.steps()

    def save(self, checkpoint: Checkpoint, keep: int | None) -> None:
        path = self.folder / checkpoint_name(checkpoint["step"], self._attempt)
        write_atomic(path, lambda file: torch.save(checkpoint, file))
        for name in self._beyond(keep, self._names()):
            with changing(self.folder / name):
                (self.folder / name).unlink()

    def _supersede_after(self, step: int) -> None:
        """Move later checkpoints out of the way of resumes and replays, and keep them."""
        aside = self.folder / f"superseded-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"
        for later, name in reversed(self._current().items()):
            if later > step:
                with changing(self.folder / name):
                    aside.mkdir(exist_ok=True)
                    (self.folder / name).rename(aside / name)


def names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        # A path that cannot be a run's has no checkpoints, and the ledger says what is wrong with it.
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            return []
        raise LedgerError(f"Cannot list {folder}: {error.strerror}. Check the path and its permissions.") from error


def load_file(path: Path, step: int, origin: Path | Url) -> Checkpoint:
    """`origin` is where the user has the file."""
    try:
        # torch.save writes checksums, but torch.load does not look at them.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise ValueError("a checksum does not match")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if not Checkpoint.__required_keys__ <= checkpoint.keys() or checkpoint["step"] != step:
            raise ValueError(f"it is not this trainer's checkpoint of step {step}")
    except Exception as error:
        raise LedgerError(
            f"Cannot load {origin}: {error}. Restore it, or remove it to use the checkpoint before it."
        ) from error
    return cast(Checkpoint, checkpoint)


# The trainer shows how to use the public API, so it does not borrow the package's own atomic writer.
def write_atomic(path: Path, write: Callable[[BinaryIO], object], draft_name: str = ".draft") -> None:
    # One name for all drafts, so that the next save replaces what a killed job left.
    draft = path.with_name(draft_name)
    with changing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@contextmanager
def changing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as a RuntimeError
        raise LedgerError(
            f"Cannot write {path}: {error}. Check the permissions and the free space, then launch again."
        ) from error
