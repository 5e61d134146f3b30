"""The trainer's files in a run's directory. Only rank 0 touches them."""

import errno
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, TypedDict, cast

import torch

from ledger import LedgerError
from ledger.train.config import CONFIG_FILE, Config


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
    """The checkpoint files of one run."""

    def __init__(self, run_dir: str) -> None:
        self.run_dir = Path(os.path.realpath(os.path.expanduser(run_dir)))
        self.folder = self.run_dir / "checkpoints"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}.pt"

    def steps(self) -> list[int]:
        try:
            files = os.listdir(self.folder)
        except OSError as error:
            # A path that cannot be a run's has no checkpoints, and the ledger says what is wrong with it.
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                return []
            raise LedgerError(
                f"Cannot list {self.folder}: {error.strerror}. Check the path and its permissions."
            ) from error
        names = (re.fullmatch(r"step-(\d{8,})\.pt", file) for file in files)
        return sorted(int(name[1]) for name in names if name)

    def load(self, step: int) -> Checkpoint:
        path = self.path(step)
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
                f"Cannot load {path}: {error}. Restore it, or remove it to use the checkpoint before it."
            ) from error
        return cast(Checkpoint, checkpoint)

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

    def save(self, checkpoint: Checkpoint, keep: int | None) -> None:
        _write_atomic(self.path(checkpoint["step"]), lambda file: torch.save(checkpoint, file))
        for step in self.steps()[:-keep] if keep else ():
            with _changing(self.path(step)):
                self.path(step).unlink()

    def save_config(self, config: Config) -> None:
        _write_atomic(self.run_dir / CONFIG_FILE, lambda file: file.write(config.to_yaml().encode()))

    def supersede_after(self, step: int) -> None:
        """Move later checkpoints out of the way of resumes and replays, and keep them."""
        aside = self.folder / f"superseded-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}"
        for later in reversed(self.steps()):
            if later > step:
                with _changing(self.path(later)):
                    aside.mkdir(exist_ok=True)
                    self.path(later).rename(aside / self.path(later).name)


# The trainer shows how to use the public API, so it does not borrow the package's own atomic writer.
def _write_atomic(path: Path, write: Callable[[BinaryIO], object]) -> None:
    # One name for all drafts, so that the next save replaces what a killed job left.
    draft = path.with_name(".draft")
    with _changing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


@contextmanager
def _changing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save reports a failed write as a RuntimeError
        raise LedgerError(
            f"Cannot write {path}: {error}. Check the permissions and the free space, then launch again."
        ) from error
