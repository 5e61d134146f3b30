"""A run's checkpoints: which there are, saving one, and setting some aside. Only rank 0 touches them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import torch

from ledger import LedgerError
from ledger.buckets.urls import Url
from ledger.train.checkpoint_file import Checkpoint, load_file
from ledger.train.checkpoint_names import by_step, checkpoint_name, index_name, newest_index
from ledger.train.config import CONFIG_FILE, Config
from ledger.train.run_files import changing, names_in, read_file, write_atomic

FOLDER = "checkpoints"


class Checkpoints(ABC):
    """The checkpoint files of one run, in a folder or in a bucket. `checkpoint_names.py` says which files count."""

    def __init__(self, run_dir: Path | Url) -> None:
        self.run_dir, self.folder = run_dir, run_dir / FOLDER
        self._attempt: int | None = None
        """The number in the names of this job's files. It is set by `begin`, and only if files are named that way."""
        self._inherited: set[str] = set()
        """The checkpoints of earlier attempts that this job has taken over."""

    @abstractmethod
    def _names(self) -> list[str]:
        """The names of all the files in `checkpoints/`."""

    @abstractmethod
    def _load(self, name: str, step: int) -> Checkpoint:
        """Load the file of that name in `checkpoints/`, which must be of `step`."""

    @abstractmethod
    def _write(self, name: str, text: str) -> None:
        """Write a small file, whose name is relative to the run."""

    @abstractmethod
    def begin(self, config: Config, resumed: int | None, attempt: int) -> bool:
        """Set aside the checkpoints after step `resumed`. Returns whether that step's own is still there.

        Call this once the loader holds the run. `attempt` is what `next_attempt` gave before that.
        """

    @abstractmethod
    def save(self, checkpoint: Checkpoint, keep: int | None) -> None:
        """Save a checkpoint. With `keep`, all but the newest so many are removed."""

    def finish(self, is_urgent: Callable[[], bool]) -> str | None:
        """Wait for what `save` has left to do. Returns what is still undone, if anything."""
        return None

    def next_attempt(self) -> int:
        """The number that a new launch's files would have."""
        newest = newest_index(self._names())
        return 0 if newest is None else newest + 1

    def _current(self) -> dict[int, str]:
        """The names of the checkpoints that count now, by step."""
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
        """`begin` where files are named by attempt: write the index of the checkpoints up to step `resumed`."""
        kept = {step: name for step, name in self._current().items() if resumed is not None and step <= resumed}
        self._attempt, self._inherited = attempt, set(kept.values())
        self._write(f"{FOLDER}/{index_name(attempt)}", "".join(f"{name}\n" for name in kept.values()))
        return resumed in kept

    def _beyond(self, keep: int | None, names: list[str]) -> list[str]:
        """Those of this job's checkpoints that are older than the newest `keep`."""
        return list(by_step(names, self._attempt, self._inherited).values())[:-keep] if keep else []


class FolderCheckpoints(Checkpoints):
    """Checkpoints on a disk. A run that was copied out of a bucket keeps its naming, so that it can be copied back."""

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
