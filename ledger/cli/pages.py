"""The commands that write a page. Only `--data` makes them import torch, and the user's own code."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ledger.cli import arguments, views
from ledger.cli.arguments import AsKeys, Attempt, Checkpoint, Loader, Rank, RunPath, SampleFile, Samples
from ledger.cli.terminal import messages, progress, say
from ledger.errors import LedgerError
from ledger.reading.queries.cards import Fill
from ledger.reading.queries.wanted import as_list
from ledger.reading.queries.worst import worst
from ledger.reading.report import write_report
from ledger.reading.scan.history import History, open_history

Data = Annotated[
    str | None, Option("--data", metavar="MODULE:NAME", help="The dataset, the loader, or a function that makes one.")
]
Tokenizer = Annotated[
    str | None, Option("--tokenizer", metavar="NAME", help="For token ids: a model's name, bytes, or MODULE:NAME.")
]
MainName = Annotated[str | None, Option("--name", metavar="NAME", help="The logged value, if not the loss.")]
KeyOf = Annotated[str | None, Option("--key-of", metavar="MODULE:NAME", help="A stream's key_of, if it is a function.")]


@messages()
def show(
    run: RunPath,
    samples: Samples = None,
    data: Data = None,
    step: Annotated[int | None, Option("--step", metavar="STEP", help="The samples of this step, worst first.")] = None,
    top: Annotated[int | None, Option("--worst", min=1, metavar="N", help="The N worst samples of the run.")] = None,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The file to write.")] = Path("samples.html"),
    tokenizer: Tokenizer = None,
    key_of: KeyOf = None,
    name: Annotated[str, Option("--name", metavar="NAME", help="The logged value for --worst.")] = "loss",
    rank: Rank = None,
    file: SampleFile = None,
    as_keys: AsKeys = False,
    attempt: Attempt = None,
    checkpoint: Checkpoint = None,
    loader: Loader = None,
    limit: Annotated[int, Option("--limit", min=1, metavar="N", help="The most samples to show.")] = 200,
) -> None:
    """Write one HTML page with the pictures, text and fields of some samples."""
    history = open_history(run, attempt, loader, checkpoint)
    given = arguments.samples(samples, file, as_keys, history)
    if not given and step is None and top is None:
        raise LedgerError("Say what to show: indices or keys, --step STEP, or --worst N.")
    if data is None:
        raise LedgerError(
            "The run has the samples' names, not their content. Name the dataset with --data MODULE:NAME."
        )
    if top is not None:
        with progress(history.snapshot):
            given += as_list(history, worst(history, name, top))
    from ledger.showing.api import show_of

    chosen = given if given or step is None else None
    shown = show_of(_named("--data", data), history, step, chosen, rank, tokenizer, _named("--key-of", key_of), limit)
    shown.save(output)
    views.say_which_history(history, range(step, step + 1)) if step is not None else None
    say(f"Wrote {len(shown):,} sample(s) to {output}.")


@messages()
def report(
    run: RunPath,
    output: Annotated[Path, Argument(metavar="OUTPUT", help="The file to write.")] = Path("report.html"),
    name: MainName = None,
    data: Data = None,
    tokenizer: Tokenizer = None,
    key_of: KeyOf = None,
    attempt: Attempt = None,
    checkpoint: Checkpoint = None,
    loader: Loader = None,
) -> None:
    """Write one HTML page: loss and spikes, the worst samples, attempts, coverage."""
    history = open_history(run, attempt, loader, checkpoint)
    fill = filler(history, data, tokenizer, key_of)
    with progress(history.snapshot):
        write_report(history, output, name, fill)
    say(f"Wrote {output}.")


def filler(
    history: History, data: str | None, tokenizer: str | None, key_of: str | None, with_pictures: bool = True
) -> Fill | None:
    """What loads the samples, if the flags name their data."""
    if data is None:
        if tokenizer or key_of:
            raise LedgerError("--tokenizer and --key-of say how to read the samples. Name their dataset with --data.")
        return None
    from ledger.showing.api import brief_filler

    return brief_filler(history, _named("--data", data), tokenizer, _named("--key-of", key_of), with_pictures)


def _named(flag: str, text: str | None) -> Any:
    """The user's object that `MODULE:NAME` names, or None if the flag was not given."""
    from ledger.showing.named import named_object

    return None if text is None else named_object(flag, text)
