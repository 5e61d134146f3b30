"""Loose journals: what the processes of a watched job write, before anybody has said to which attempt it belongs.

Such a process waits for nobody, so it knows neither its attempt nor the step at which a relaunch goes on. It counts
from zero, in a folder of its own under `loose/`. To *bind* a journal is to give it an attempt. Its frames then keep
their offsets, and only their numbers are shifted.
"""

import os
import re
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from ledger.errors import LedgerError
from ledger.format import documents, frames
from ledger.format.documents import Count, Positive
from ledger.format.sampling import Sampling
from ledger.format.segments import ID_DIGITS, Segment, segments_in
from ledger.format.storage import LocalStorage, list_folder
from ledger.format.watched import Checkpoint, Counts, LoaderFacts, Replica, Root

LOOSE = "loose"
PROCESS_FILE = "process.json"
ALIVE_LOCK = "alive.lock"
"""Each watched process holds the one in its folder."""
NO_RUN, NO_ATTEMPT = "0" * 32, "0" * ID_DIGITS
"""The ids in the header of a loose journal."""
PROCESS_ID = f"[0-9a-f]{{{ID_DIGITS}}}"

_FIELD = struct.Struct("<q")
_SHIFTED = {
    kind: [
        (8 + 8 * names.index(name), at) for at, name in enumerate(("epoch", "step", "serial", "pass")) if name in names
    ]
    for kind, names in frames.FIELDS.items()
}
"""For each kind of frame: where a number stands in its payload, and which of the `Counts` it is."""


@dataclass(frozen=True)
class JournalFacts:
    """What a process says about one of its journals. Each has the rows of one loader."""

    loader: str
    facts: LoaderFacts
    first: Counts
    """The process's own numbers for the first row."""
    is_settled: bool = False
    """Until then, the name and the checkpoints may change."""
    sampler_epoch: int | None = None
    loaded: tuple[Checkpoint, ...] = ()
    weights: str | None = None
    """As in `Save`, before the first step."""
    follows: tuple[Count, Counts] | None = None
    """The number of the journal that this one goes on from, and where that one stood."""
    is_rollback: bool = False
    """Whether the job has given its model the weights of one of the checkpoints, in the middle of its training."""
    needs_same_weights: bool = False
    """Whether a checkpoint counts only if it has those `weights`. It may have been loaded for an earlier model."""
    accumulate: Positive = 1
    has_keys: bool = False
    """Whether its first batch has keys, which may be from `ledger.note`."""
    key_field: str | None = None
    keys_file: str | None = None
    sampling: Sampling = field(default_factory=Sampling)
    replica: Replica | None = None
    root: Root | None = None
    logged_at: Count | None = None
    """The number under which the job's framework logs the first step, if that is known."""


class Address(NamedTuple):
    """Where the agent on rank 0's node takes the journals of the other nodes."""

    hosts: list[str]
    port: int
    token: str


@dataclass(frozen=True)
class ProcessFacts:
    """The content of a process's `process.json`, which it writes anew whenever something changes."""

    id: Annotated[str, msgspec.Meta(pattern=f"^{PROCESS_ID}$")]
    launch: str
    command: str
    started: float
    rank: Count
    world_size: Positive
    is_grouped: bool
    """Whether it has a process group. All its ranks then have such a file, with or without a loader."""
    is_on_one_node: bool
    host: str
    device: str = "cpu"
    threads: Positive = 1
    versions: dict[str, str] = field(default_factory=dict)
    address: Address | None = None
    journals: tuple[JournalFacts, ...] = ()
    has_stopped: bool = False
    """Whether its recording has failed, while the job went on."""
    has_exited: bool = False
    has_ended: bool = False
    """Whether it has exited or was found dead."""
    is_copy: bool = False
    """Whether the folder was sent from another node."""


class LooseProcess(NamedTuple):
    """One folder under `loose/`."""

    path: Path
    facts: ProcessFacts

    def segments(self) -> list[tuple[Segment, Path]]:
        """In their names, the journal's number stands in the attempt's place."""
        return segments_in(self.path / "journal")


def write_process(path: Path, facts: ProcessFacts) -> None:
    LocalStorage(path).put(PROCESS_FILE, documents.encode(facts, documents.VERSION), sync=False)


def read_process(path: Path) -> LooseProcess | None:
    """None if the folder is just being made or removed."""
    if (data := LocalStorage(path).read(PROCESS_FILE)) is None:
        return None
    remedy = f"The batches in {path} are left out. Restore that file from a copy, or remove the folder."
    return LooseProcess(path, documents.decode(data, ProcessFacts, str(path / PROCESS_FILE), remedy))


def processes_in(folder: Path, problems: list[str]) -> list[LooseProcess]:
    """Oldest first. For each that cannot be read, `problems` gets a message."""
    found: list[LooseProcess] = []
    for name in list_folder(folder) if os.path.isdir(folder) else ():
        try:
            found += filter(None, [read_process(folder / name)] if re.fullmatch(PROCESS_ID, name) else [])
        except LedgerError as error:
            problems.append(str(error))
    return sorted(found, key=lambda process: process.facts.started)


def shifted(data: bytes, shift: Counts) -> tuple[bytes, bool]:
    """The whole frames at the start of `data`, with `shift` added to their numbers, and whether damage follows."""
    parsed = frames.parse(data)
    if not any(shift):
        return data[: parsed.end], parsed.damaged
    found = []
    for _, payload in parsed.frames:
        changed = bytearray(payload)
        for at, which in _SHIFTED[payload[0]]:
            _FIELD.pack_into(changed, at, max(0, _FIELD.unpack_from(payload, at)[0] + shift[which]))
        found.append(frames.enclose(bytes(changed)))
    return b"".join(found), parsed.damaged
