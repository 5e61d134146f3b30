"""Keeping a run going when rank 0's node is lost.

A node that does not share rank 0's disk keeps a copy of each attempt's file. Whichever node is rank 0 next then knows
the run's history, although the earlier batches are on the lost disk.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec

from ledger.errors import LedgerError
from ledger.format.attempts import Attempt, attempt_numbers, read_attempt, write_attempt
from ledger.format.directory import RunDirectory


def is_copy(attempt: Attempt) -> bool:
    return not attempt.processes


def copy_of(attempt: Attempt) -> dict[str, Any]:
    """An attempt as the other nodes keep it: without the list of processes, which is long."""
    return dict(msgspec.to_builtins(replace(attempt, processes=())))


def copies_after(directory: RunDirectory, number: int) -> list[dict[str, Any]]:
    found = []
    for later in attempt_numbers(directory.storage):
        try:
            found += [copy_of(read_attempt(directory, later))] if later > number else []
        except LedgerError:  # a damaged file must not keep training from resuming
            continue
    return found


def keep_copies(directory: RunDirectory, copies: Iterable[dict[str, Any]]) -> None:
    """Write those attempts into this node's directory. A file that a rank 0 has written here stays."""
    for fields in copies:
        attempt = msgspec.convert(fields, Attempt)
        try:
            is_needed = is_copy(read_attempt(directory, attempt.number))
        except LedgerError:
            is_needed = True
        if is_needed:
            write_attempt(directory, attempt)


def take_over(directory: RunDirectory) -> list[str]:
    """On rank 0: let the copies of attempts name only files that are here. Returns a message if the last is one."""
    led_elsewhere, numbers, path = [], attempt_numbers(directory.storage), directory.path
    for number in numbers:
        try:
            attempt = read_attempt(directory, number)
        except LedgerError:
            continue
        if is_copy(attempt):
            led_elsewhere.append(number)
            files = {name: getattr(attempt, name) for name in ("keys_file", "excluded_file", "excluded_keys_file")}
            if lost := {name: None for name, file in files.items() if file and not directory.storage.exists(file)}:
                write_attempt(directory, attempt := replace(attempt, **lost))  # type: ignore[arg-type]
            if attempt.watched and not all(map(directory.storage.exists, attempt.column_files)):
                write_attempt(directory, replace(attempt, watched=replace(attempt.watched, root=None)))
    if not numbers or numbers[-1] not in led_elsewhere:
        return []
    return [
        f"Until attempt {numbers[-1]}, another node was rank 0, so {path} lacks batches from before now. "
        f"Training goes on. If that node's directory turns up, join the two: `ledger recover {path} THAT_COPY`."
    ]
