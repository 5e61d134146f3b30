"""Writing a local file so that a reader finds the old content or all of the new, and never a part."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

DRAFT = re.compile(r"\.ledger-[0-9a-f]{32}\.tmp")
"""The default names of drafts, by which those of a killed job are found."""


@contextmanager
def atomic_file(path: Path, *, draft_name: str | None = None, sync: bool = True) -> Iterator[BinaryIO]:
    """Open a draft beside `path`, and rename it to `path` when the block ends. If the block fails, remove it.

    A killed process leaves its draft behind; with a fixed `draft_name`, the next write replaces that one.
    With `sync`, the file also survives a power loss. The folder must exist, and an `OSError` is the caller's to word.
    """
    draft = path.parent / (draft_name or f".ledger-{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft)
        raise
    if sync:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Make the names in a folder survive a power loss."""
    # Some network file systems cannot sync a directory; the rename is then as durable as they make it.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
