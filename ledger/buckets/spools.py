"""Where a node keeps what is on its way to a bucket. Only the job's own user may read it."""

import os
import stat
import tempfile
from pathlib import Path

from ledger.errors import LedgerError, disk


def given_spool_root() -> str:
    return os.environ.get("LEDGER_SPOOL") or _default_root()


def _default_root() -> str:
    return os.path.join(tempfile.gettempdir(), f"ledger-spool-{os.getuid()}")


def make_private(folder: Path) -> None:
    """Create a folder directly under the spools' root, or close one that is there to other users.

    A root that the user has chosen stays as it is, since it may be shared. The default one is private too.
    """
    with disk("write to", folder):
        if folder.parent == Path(_default_root()):
            make_private(folder.parent)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
        if status.st_uid != os.getuid() and folder == Path(_default_root()):  # anybody can take a name in /tmp
            raise LedgerError(f"{folder} belongs to another user. Set LEDGER_SPOOL to a folder of your own.")
        if stat.S_ISDIR(status.st_mode) and status.st_mode & 0o077 and status.st_uid == os.getuid():
            folder.chmod(0o700)
