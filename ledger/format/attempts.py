"""The JSON file that describes each attempt: its settings, its processes and the state that it started from.

An attempt is one stretch of recording. A new one begins whenever a job starts, or loads a state after it has
delivered batches. The fields of these classes are the file's keys, so renaming one changes the format.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import msgspec

from ledger.errors import Damaged, LedgerError
from ledger.format import documents
from ledger.format.directory import RunDirectory
from ledger.format.documents import Count, Positive
from ledger.format.fixed_view import EARLIER_ATTEMPTS
from ledger.format.sampling import Sampling
from ledger.format.storage import RESTORE, Storage, read_required
from ledger.format.watched import Watched

RECORDED = "recorded"
SMALL_DIGESTS = 2**32
"""A batch's digest is below this if it is a small one, and otherwise a hash of all of the batch."""
_FEW = 4
_MOST_COPIED = 200_000
"""Attempts times processes, which keeps the file of copies to some megabytes."""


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
    """The run, attempt and ranks that were replayed, in an attempt that `replay(..., into=)` recorded."""

    run_id: str
    attempt: Count
    ranks: tuple[Count, ...] | None


@dataclass(frozen=True)
class Joined:
    """Where `start_at` joined a job that began without the ledger."""

    epoch: Count
    batch: Count
    samples: Count
    """Those that the epoch had had by then, excluded ones aside. They are not in the record, and were not missed."""


@dataclass(frozen=True)
class Change:
    """What `resume="adapt"` found to differ from the state that an attempt started from."""

    what: str
    """With what it did, as the user was told."""
    keeps_indices: bool
    """Whether each index of the parent's dataset still names the same sample."""
    within_pass: Count | None
    """The pass that was under way, if any."""
    ends_pass: bool
    """Whether the change left nothing of that pass."""


@dataclass(frozen=True)
class KeyOf:
    """Says that the rows hold the keys of the loaded samples, and how those were found."""

    field: str | None
    """None for a function, or for `ledger.note`."""


@dataclass(frozen=True)
class Streamed:
    """Says that the dataset is a stream. It has no length, and an index is a sample's ordinal in its rank's pass."""

    is_dispatched: bool
    """Whether rank 0 read all of it, and dealt the batches out."""
    splits_batches: bool = False
    """Whether each rank then got some rows of each batch, instead of whole batches in turn."""


@dataclass(frozen=True)
class LoggedSteps:
    """How a framework numbers the steps in its own logs: it adds `offset` to a batch's step."""

    offset: int = 0
    by_batch: bool = False
    """Whether it adds that to the batch's serial instead, as Lightning does under manual optimization."""


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """All that stays the same during one attempt, and that a reader or a replay needs besides the rows."""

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
    rows: tuple[str, str] | None = None
    """The fingerprints of a `datasets.Dataset`."""
    listing: str | None = None
    """Only release 0.2.0 wrote it: a hash of the dataset's own list of samples."""
    seeds_held: bool = False
    """Whether seeding covered the generators that the dataset holds."""
    notes_loading: bool = False
    """Whether a batch has details if the dataset had been given an epoch, or samples were dropped."""
    joined: Joined | None = None
    change: Change | None = None
    key_of: KeyOf | None = None
    stream: Streamed | None = None
    parts: tuple[Count, ...] = ()
    """If each rank goes through a dataset of its own: their lengths. An index then names a sample of its rank's."""
    threads: Positive = 1
    """How many torch had in rank 0's own process. It rounds some transforms by their number."""
    watched: Watched | None = None
    sampling: Sampling = Sampling()  # noqa: RUF009 - it is frozen
    source_of: KeyOf | None = None
    """Says that the batches' details hold their samples' sources."""
    excluded_keys_file: str | None = None
    """In a dataset with indices: the keys of `exclude=` that were looked for in each sample as it was drawn."""
    numbers_are_keys: bool = False
    """Whether a framework has packed or renumbered the user's rows. A number then names a row, which is a key."""
    rows_have_names: bool = False
    """With that: whether the keys are names that the user has given, of which none is a number."""
    logged_steps: LoggedSteps | None = None
    """None unless an integration has said that its framework's numbers differ from the ledger's."""

    @property
    def loader(self) -> str:
        """The name of its loader. A run that `record` has written has only one."""
        return RECORDED if self.watched is None else self.watched.loader

    @property
    def column_files(self) -> list[str]:
        root = self.watched.root if self.watched else None
        files = self.keys_file, self.excluded_file, self.excluded_keys_file
        return list(filter(None, (*files, root.picks_file if root else None)))


@dataclass(frozen=True)
class _Identity:
    id: str


def attempt_file(number: int) -> str:
    return f"attempts/{number:06d}.json"


def attempt_numbers(storage: Storage) -> list[int]:
    return sorted(int(name[:-5]) for name in storage.list("attempts") if re.fullmatch(r"\d{6,}\.json", name))


@lru_cache(maxsize=8)
def attempt_id_in(data: bytes) -> str | None:
    """The id in the content of an attempt's file, or None if that is damaged."""
    with suppress(LedgerError):
        return documents.decode(data, _Identity, "", "").id
    return None


def read_attempt(directory: RunDirectory, number: int) -> Attempt:
    name = attempt_file(number)
    location = directory.storage.locate(name)
    attempt = documents.decode(read_required(directory.storage, name), Attempt, location, RESTORE)
    parent = attempt.parent.attempt if attempt.parent else None
    if attempt.number != number or (parent is not None and parent >= number):
        raise Damaged(f"{location} is damaged: it describes attempt {attempt.number}. {RESTORE}")
    return attempt


def sound_attempts(directory: RunDirectory) -> dict[int, Attempt]:
    """All of them by number, but for the damaged ones."""
    found = {}
    for number in attempt_numbers(directory.storage):
        with suppress(Damaged):
            found[number] = read_attempt(directory, number)
    return found


def write_attempt(directory: RunDirectory, attempt: Attempt, is_new: bool = True) -> None:
    text = msgspec.json.format(documents.encode(attempt), indent=1)
    directory.storage.put(attempt_file(attempt.number), text + b"\n")
    is_worth_copying = attempt.number >= _FEW and 0 < attempt.number * len(attempt.processes) < _MOST_COPIED
    if is_new and is_worth_copying and not directory.named:
        texts = {name: directory.storage.read(name) for name in map(attempt_file, range(attempt.number))}
        copies = {name: text.decode(errors="replace") for name, text in texts.items() if text}
        directory.storage.put(EARLIER_ATTEMPTS, msgspec.json.encode(copies))
