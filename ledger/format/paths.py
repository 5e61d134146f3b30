"""The paths that users give. Each is checked here, before anything is read or written."""

import errno
import os
import reprlib
from pathlib import Path

from ledger.buckets.urls import Url, url_in
from ledger.errors import LedgerError

PathLike = str | os.PathLike[str] | Url

_ROOM = "x" * 128
"""Longer than the relative path of any file in a run, and than any draft's name."""


def expanded(path: PathLike, of: str) -> Path:
    """The full path, with `~` expanded. Links stay as they are, since `/dev/stdin` may lead to no name.

    `of` says what the path is for, in a message.
    """
    if (url := url_in(path)) is not None:
        raise LedgerError(f"The path of {of} must be a local one, not {url}. Copy the file with your store's own tool.")
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise LedgerError(f"The path of {of} must name it, and {reprlib.repr(path)} does not.")
    shown = text if len(text) <= 120 else f"{text[:60]}...{text[-40:]}"
    try:
        given = Path(os.path.expanduser(text))
        if str(given).startswith("~") and text.startswith("~") and not os.path.lexists(given.parts[0]):
            raise LedgerError(
                f"The path of {of}, {shown}, begins with the home directory of a user that this machine does not "
                "know. Correct the name after the ~, or give the full path."
            )
        full = given.absolute()
        if _is_too_long(full):
            raise LedgerError(
                f"The path of {of}, {shown}, or a name in it, is too long for the file system: "
                f"it has {len(text):,} characters. Use a shorter one."
            )
    except (OSError, UnicodeError) as error:
        raise LedgerError(
            f"Cannot use {shown!a} as the path of {of}: {error}. Check its characters, and that the working "
            "directory exists."
        ) from error
    return full


def _is_too_long(path: Path) -> bool:
    """The limits differ between file systems, so this asks. A name is only judged inside a folder that exists."""
    existing = next((place for place in (path, *path.parents) if os.path.exists(place)), path)
    for probe in path / _ROOM, *(existing / name for name in path.relative_to(existing).parts):
        try:
            os.lstat(probe)
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return True
    return False
