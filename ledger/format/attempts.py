"""The facts of an attempt, one JSON file each."""

import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ledger.errors import LedgerError, disk
from ledger.format import documents
from ledger.format.directory import RunDirectory, names_in, write_atomic
from ledger.format.documents import Count, Positive


@dataclass(frozen=True)
class Parent:
    """The state that an attempt started from."""

    run_id: str
    attempt: Count | None
    """None for a state from another run: the history then starts here."""
    step: Count
    serial: Count
    """The parent's batches with a lower serial belong to this attempt's history."""
    skips: Count
    """So do its skips with a lower `seq`."""


@dataclass(frozen=True)
class Process:
    """Where one process of the job ran. Processes that share a shard have the same `rank`."""

    rank: Count
    process: Count
    host: str
    device: str


@dataclass(frozen=True)
class Replayed:
    """What a run that `replay(..., into=)` recorded is a replay of."""

    run_id: str
    attempt: Count
    ranks: tuple[Count, ...] | None


@dataclass(frozen=True, kw_only=True)
class Attempt:
    number: Count
    id: str
    started: str
    parent: Parent | None
    first_step: Count
    first_serial: Count
    world_size: Positive
    batch_size: Positive | None
    drop_last: bool
    accumulate: Positive
    batches_per_epoch: Count | None
    sampler: str
    each_once: bool
    """Whether the sampler promises every index once an epoch, as a weighted one does not."""
    seed: int
    seeding: str
    digest: bool
    dataset_length: Count
    keys_fingerprint: str | None
    subset: str | None
    """A hash of the indices of the dataset's `Subset`s."""
    keys_given: bool
    keys_file: str | None
    excluded: Count
    excluded_file: str | None
    replay_of: Replayed | None
    processes: tuple[Process, ...]
    versions: dict[str, str]


def attempt_path(run: Path, number: int) -> Path:
    return run / "attempts" / f"{number:06d}.json"


def attempt_numbers(run: Path) -> list[int]:
    return sorted(int(name[:-5]) for name in names_in(run / "attempts") if re.fullmatch(r"\d{6,}\.json", name))


def read_attempt(directory: RunDirectory, number: int) -> Attempt:
    path = attempt_path(directory.path, number)
    remedy = "Restore it from a copy of the run."
    if not path.exists():
        raise LedgerError(f"{path} is missing. {remedy}")
    with disk("read", path):
        attempt = documents.decode(path.read_bytes(), Attempt, str(path), remedy)
    parent = attempt.parent.attempt if attempt.parent else None
    if attempt.number != number or (parent is not None and parent >= number):
        raise LedgerError(f"{path} is damaged: it describes attempt {attempt.number}. {remedy}")
    return attempt


def write_attempt(directory: RunDirectory, attempt: Attempt) -> None:
    text = msgspec.json.format(documents.encode(attempt), indent=1)
    write_atomic(attempt_path(directory.path, attempt.number), text + b"\n")
