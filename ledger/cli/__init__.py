"""The `ledger` command. It parses arguments and renders answers; `ledger.reading` works them out."""

from collections.abc import Sequence

from ledger.cli.commands import app

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command and exit: 0, 1 where `diff` or `verify` found something, 2 for bad input."""
    app(args=arguments, prog_name="ledger")
