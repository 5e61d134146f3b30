"""The arguments that commands share, and their values as the library takes them."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ledger.errors import LedgerError
from ledger.reading.queries.patterns import expanded, range_in
from ledger.reading.scan.history import History
from ledger.reading.text.index_files import read_indices


def place(metavar: str, help: str) -> Any:
    """An argument that may be a URL. typer's own parser would copy a `Masked`, and lose its credentials and options."""
    return Argument(metavar=metavar, help=help, show_default=False, parser=lambda text: text)


RunPath = Annotated[str, place("RUN", "The run's directory or URL.")]
Attempt = Annotated[
    int | None, Option("--attempt", metavar="N", help="Answer from this attempt's history, not the newest.")
]
CHECKPOINT = Option(
    "--checkpoint", metavar="PATH", parser=lambda text: text, help="Answer for the history behind this file or folder."
)
Checkpoint = Annotated[str | None, CHECKPOINT]
Loader = Annotated[
    str | None, Option("--loader", metavar="NAME", help="Answer for this loader of a watched job, as summary lists it.")
]
Json = Annotated[bool, Option("--json", help="Print the answer as JSON.")]
Limit = Annotated[int, Option("--limit", min=0, metavar="N", help="Rows in a table; 0 for all. JSON has all.")]
Superseded = Annotated[bool, Option("--superseded", help="Also what was rolled back or only peeked at.")]
Samples = Annotated[
    list[str] | None,
    Argument(
        metavar="SAMPLE", help="Indices or keys, ranges such as 100:200, or patterns with * and ?.", show_default=False
    ),
]
SampleFile = Annotated[Path | None, Option("--file", metavar="FILE", help="A file of indices or keys.")]
AsKeys = Annotated[
    bool, Option("--keys", help="Take each SAMPLE as a key, even if it reads as a number, a range or a pattern.")
]
LoggedName = Annotated[str, Option("--name", metavar="NAME", help="The logged value.")]
Rank = Annotated[int | None, Option("--rank", metavar="N", help="Only this rank.")]
Epochs = Annotated[str | None, Option("--epoch", metavar="N|A:B", help="Only this epoch, or A up to B.")]
Steps = Annotated[str | None, Option("--step", metavar="N|A:B", help="Only this step, or A up to B.")]
Ranks = Annotated[str | None, Option("--rank", metavar="N|A:B", help="Only this rank, or A up to B.")]


def numbers(flag: str, text: str | None) -> range | None:
    """`7`, or a slice such as `10:20`, `10:` or `:20`."""
    if text is None:
        return None
    if re.fullmatch(r"[0-9]{1,18}", text):
        return range(int(text), int(text) + 1)
    if found := range_in(text):
        return found
    raise LedgerError(f"{flag} takes a number, or A:B for A up to but not including B, not {text!r}.")


def step(text: str, history: History) -> int:
    if text == "last" and not history.steps:
        raise LedgerError(f"{history.path} has no last step: {history.describe_steps()}.")
    if text != "last" and not re.fullmatch(r"[0-9]{1,18}", text):
        raise LedgerError(f"STEP is a whole number from 0 on, or last, not {text!r}.")
    return history.steps[-1] if text == "last" else int(text)


def samples(
    words: list[str] | None, file: Path | None, as_keys: bool, history: History, superseded: bool = False
) -> list[int | str]:
    """The indices and keys on the command line, then those in `--file`. A word may be several numbers, as in `3,42`."""
    found: list[int | str] = []
    for word in words or ():
        if not as_keys and re.fullmatch(r"-?[0-9]{1,30}(,[0-9]{1,30})*,?", word):
            found += [number if history.goes_by_keys else int(number) for number in word.split(",") if number]
        else:
            found.append(word)
    found = found if as_keys else expanded(history, found, superseded, reads_ranges=True)
    if file is not None:
        if not (listed := read_indices(file)):
            raise LedgerError(f"{file} holds no indices or keys.")
        found += listed
    return found
