"""Where a node keeps what is on its way to a bucket."""

import os
import tempfile


def given_spool_root() -> str:
    return os.environ.get("LEDGER_SPOOL") or os.path.join(tempfile.gettempdir(), f"ledger-spool-{os.getuid()}")
