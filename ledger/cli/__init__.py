"""The `ledger` command. It parses arguments and renders answers; `ledger.reading` works them out."""

import gc
import sys
from collections.abc import Sequence

from ledger.buckets.urls import Masked
from ledger.children import hide_pandas
from ledger.cli.commands import app

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command and exit: 0, 1 where a check found something, 2 for bad input."""
    words, job = list(sys.argv[1:] if arguments is None else arguments), None
    if words[:1] == ["run"] and "--" in words:  # the job's command stays as it is
        words, job = words[: words.index("--")], words[words.index("--") + 1 :]
    # typer prints the arguments that it refuses, so it must not see a URL's secrets.
    app(args=[Masked.of(word) for word in words], prog_name="ledger", obj=job)


def run() -> None:
    """The console script: `main`, with savings that are safe only in a process that does nothing else."""
    if not any(argument.startswith("--data") for argument in sys.argv):  # the user's dataset may need pandas
        hide_pandas()
    gc.freeze()  # what the imports have made lasts to the end, so neither a collection nor the exit need look at it
    main()
