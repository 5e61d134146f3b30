"""The `ledger` command. It parses arguments and renders answers; `ledger.reading` works them out."""

import sys
from collections.abc import Sequence

from ledger.buckets.urls import Masked
from ledger.cli.commands import app

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command and exit: 0, 1 where `diff` or `verify` found something, 2 for bad input."""
    app(args=[Masked.of(one) for one in (sys.argv[1:] if arguments is None else arguments)], prog_name="ledger")
