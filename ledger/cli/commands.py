"""The commands and their flags."""

from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from ledger.cli import arguments, checks, exporting, pages, running, views
from ledger.cli.arguments import (
    AsKeys,
    Attempt,
    Checkpoint,
    Epochs,
    Json,
    Limit,
    Loader,
    LoggedName,
    Rank,
    RunPath,
    SampleFile,
    Samples,
    Steps,
    Superseded,
)
from ledger.cli.terminal import complain, messages, progress, say, show_json, write
from ledger.errors import LedgerError, warn
from ledger.reading.indexing import build_index
from ledger.reading.queries import finding
from ledger.reading.queries import seen as counting
from ledger.reading.queries import worst as ranking
from ledger.reading.queries.diff import diff as first_difference
from ledger.reading.queries.diff_values import partings
from ledger.reading.queries.sources import how_to_log
from ledger.reading.queries.sources import sources as count_sources
from ledger.reading.queries.spikes import THRESHOLD
from ledger.reading.queries.spikes import spikes as find_spikes
from ledger.reading.queries.step import describe_step, sample_lines
from ledger.reading.queries.summary import summarise
from ledger.reading.queries.wanted import Wanted
from ledger.reading.scan.history import open_history
from ledger.reading.verifying.verify import verify as find_problems

_LIMIT = 50

app = typer.Typer(
    help="Record a training job, and ask which samples each rank had, and when.",
    epilog="Exit status: 0, or 1 where audit, diff, verify or attest --verify found something, or 2 for bad input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


class Listing(StrEnum):
    SEEN = "seen"
    UNSEEN = "unseen"


app.command()(running.run)
app.command()(checks.status)
app.command()(checks.audit)


@app.command()
@messages()
def summary(
    run: RunPath,
    attempt: Attempt = None,
    checkpoint: Checkpoint = None,
    loader: Loader = None,
    limit: Limit = _LIMIT,
    as_json: Json = False,
) -> None:
    """Show the attempts, and how each epoch covered the data."""
    history = open_history(run, attempt, loader, checkpoint)
    with progress(history.snapshot):
        found = summarise(history)
    show_json(found) if as_json else views.summary(found, limit)


@app.command()
@messages()
def step(
    run: RunPath,
    given: Annotated[str, Argument(metavar="STEP", help="The optimizer step, from 0, or last.", show_default=False)],
    rank: Rank = None,
    each_sample: Annotated[bool, Option("--samples", help="Also each sample's key and values.")] = False,
    attempt: Attempt = None,
    checkpoint: Checkpoint = None,
    loader: Loader = None,
    limit: Limit = 0,
    as_json: Json = False,
) -> None:
    """Show what each rank had at a step, and where it ran."""
    history = open_history(run, attempt, loader, checkpoint)
    found = describe_step(history, number := arguments.step(given, history), rank)
    views.say_which_history(history, range(number, number + 1))
    show_json(found) if as_json else views.step(found, history, limit)
    if each_sample and not as_json:
        views.rows(list(sample_lines(history, found)), limit, "Samples")


@app.command()
@messages()
def find(
    run: RunPath,
    samples: Samples = None,
    file: SampleFile = None,
    as_keys: AsKeys = False,
    values: Annotated[bool, Option("--values", help="Also what was logged for each delivery.")] = False,
    superseded: Superseded = False,
    attempt: Attempt = None,
    checkpoint: Checkpoint = None,
    loader: Loader = None,
    limit: Limit = _LIMIT,
    as_json: Json = False,
) -> None:
    """Show every step and rank that received these samples."""
    history = open_history(run, attempt, loader, checkpoint)
    if not (given := arguments.samples(samples, file, as_keys, history, superseded)):
        raise LedgerError("Give the indices or keys to find, or a file of them with --file.")
    with progress(history.snapshot):
        wanted = Wanted(history, given, superseded)
        found, times = finding.find_and_count(history, wanted, None, superseded, values)
    views.say_which_history(history, None) if not superseded else None
    never = [row["key"] for row in times.to_pylist() if not row["times"]]
    if never and (len(found) or as_json):
        more = f" and {len(never) - 10:,} more" if len(never) > 10 else ""
        warn(f"{finding.never_received(history)}: {', '.join(map(repr, never[:10]))}{more}.")
    if as_json:
        show_json(found)
    elif len(found):
        views.rows(found, limit)
    else:
        say(f"{finding.never_received(history)}; {history.describe_steps()}.")


@app.command()
@messages()
def seen(
    run: RunPath,
    samples: Samples = None,
    stop: Annotated[
        int | None, Option("--stop", metavar="STEP", help="Count the steps before this one, not all.")
    ] = None,
    listing: Annotated[Listing | None, Option("--list", help="Print those indices, or keys, one on a line.")] = None,
    file: SampleFile = None,
    as_keys: AsKeys = False,
    attempt: Attempt = None,
    checkpoint: Checkpoint = None,
    loader: Loader = None,
    limit: Limit = _LIMIT,
    as_json: Json = False,
) -> None:
    """Count what a checkpoint had seen, in all or of given samples."""
    history = open_history(run, attempt, loader, checkpoint)
    given = arguments.samples(samples, file, as_keys, history)
    if listing:
        if given or as_json:
            raise LedgerError("--list prints plain indices of the whole dataset. Leave out samples and --json.")
        with progress(history.snapshot):
            if history.counts_keys:
                lines = views.key_lines(counting.listed_keys(history, stop, listing is Listing.SEEN))
            else:
                pieces = counting.listed(history, stop, listing is Listing.SEEN)
                lines = (views.index_lines(piece.tolist()) for piece in pieces)
        write(lines)
    elif given:
        with progress(history.snapshot):
            counts = counting.counts_of(history, Wanted(history, given), stop)
        show_json(counts) if as_json else views.rows(counts, limit)
    else:
        with progress(history.snapshot):
            totals = counting.totals(history, stop)
        show_json(totals) if as_json else views.seen(totals, history)
    views.say_which_history(history, None if stop is None else range(stop - 1, stop))


@app.command()
@messages()
def sources(
    run: RunPath,
    every: Annotated[
        int | None, Option("--every", min=1, metavar="N", help="A row for each source in each N steps.")
    ] = None,
    attempt: Attempt = None,
    checkpoint: Checkpoint = None,
    loader: Loader = None,
    limit: Limit = _LIMIT,
    as_json: Json = False,
) -> None:
    """Show what each source has given, and the means of its logged values."""
    history = open_history(run, attempt, loader, checkpoint)
    with progress(history.snapshot):
        found = count_sources(history, every)
    show_json(found.table) if as_json else views.sources(found.table, limit)
    if found.mixed:
        complain("note", how_to_log(found.mixed))


@app.command()
@messages()
def spikes(
    run: RunPath,
    name: LoggedName = "loss",
    threshold: Annotated[
        float, Option("--threshold", metavar="X", help="A jump is a rise of X times the usual scatter.")
    ] = THRESHOLD,
    attempt: Attempt = None,
    checkpoint: Checkpoint = None,
    loader: Loader = None,
    limit: Limit = _LIMIT,
    as_json: Json = False,
) -> None:
    """Show where the loss jumped or was not finite, and on which batch."""
    history = open_history(run, attempt, loader, checkpoint)
    with progress(history.snapshot):
        found = find_spikes(history, name, threshold)
    if as_json:
        show_json(found)
    else:
        hint = f"That is, no rise of {threshold:g} times the usual scatter. A lower --threshold shows smaller ones."
        views.spikes(found, limit) if len(found) else say(f"No spikes in {name}.", hint)


@app.command()
@messages()
def worst(
    run: RunPath,
    name: LoggedName = "loss",
    top: Annotated[int, Option("--top", min=1, metavar="N", help="How many samples.")] = ranking.TOP,
    epochs: Epochs = None,
    listing: Annotated[bool, Option("--list", help="Print only what exclude= reads, one on a line.")] = False,
    attempt: Attempt = None,
    checkpoint: Checkpoint = None,
    loader: Loader = None,
    as_json: Json = False,
) -> None:
    """Rank the samples whose loss stayed highest for their time in training."""
    if listing and as_json:
        raise LedgerError("--list prints plain indices or keys. Leave out --json.")
    history = open_history(run, attempt, loader, checkpoint)
    with progress(history.snapshot):
        found = ranking.worst(history, name, top, arguments.numbers("--epoch", epochs))
    if listing:
        listed = ranking.to_exclude(history, found)
        write([views.index_lines(listed)] if isinstance(listed, list) else views.key_lines(listed))
    elif as_json:
        show_json(found)
    else:
        views.rows(found, 0) if len(found) else say(f"No sample has a value of {name}.")


@app.command()
@messages()
def diff(
    run: RunPath,
    other: Annotated[str, arguments.place("OTHER", "The run to compare with.")],
    steps: Steps = None,
    samples_only: Annotated[
        bool, Option("--samples-only", help="Overlook the order and the split within a step.")
    ] = False,
    attempt: Attempt = None,
    checkpoint: Checkpoint = None,
    loader: Loader = None,
    other_attempt: Annotated[int | None, Option("--other-attempt", metavar="N", help="The attempt of OTHER.")] = None,
    other_checkpoint: Annotated[
        str | None, Option("--other-checkpoint", metavar="PATH", parser=lambda text: text, help="That of OTHER.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the first step where two runs differ; exit 1 if they do."""
    here = open_history(run, attempt, loader, checkpoint)
    there = open_history(other, other_attempt, loader, other_checkpoint)
    step = arguments.numbers("--step", steps)
    with progress(here.snapshot):
        found = first_difference(here, there, step=step, samples_only=samples_only)
        values = [] if found or samples_only else partings(here, there, step)
    show_json({"difference": found, "values": values}) if as_json else views.difference(found, values, here, there)
    raise typer.Exit(1 if found else 0)


@app.command()
@messages()
def verify(
    run: RunPath, attempt: Attempt = None, checkpoint: Checkpoint = None, loader: Loader = None, as_json: Json = False
) -> None:
    """Look for damage, gaps and overlaps; exit 1 if there are any."""
    history = open_history(run, attempt, loader, checkpoint, quiet=True)
    with progress(history.snapshot):
        problems = find_problems(history)
    show_json({"problems": problems}) if as_json else say(*problems or [f"No problems in {run}."])
    raise typer.Exit(1 if problems else 0)


app.command()(exporting.export)
app.command()(pages.show)
app.command()(pages.report)
app.command()(checks.attest)


@app.command()
@messages()
def index(run: RunPath, as_json: Json = False) -> None:
    """Build a lookup by sample and key, which makes find fast."""
    history = open_history(run)
    with progress(history.snapshot):
        built = build_index(history)
    if as_json:
        show_json(built)
    elif built.files:
        say(f"The index covers {built.files:,} file(s), in {built.size / 1e6:,.1f} MB. Read now: {built.read:,}.")
    else:
        say("The run has no finished files yet, so there is nothing to index.")


@app.command()
@messages()
def recover(
    run: RunPath,
    journals: Annotated[list[str] | None, arguments.place("JOURNAL_DIR", "Other nodes' copies of the run.")] = None,
    as_json: Json = False,
) -> None:
    """Seal what a dead job left, and join what other nodes hold."""
    from ledger.recording.agent import recovering  # imported here, so that the other commands start faster

    sealed = recovering.recover(run, journals or ())
    if as_json:
        show_json({"batches": sealed.batches, "files": sealed.files, "problems": sealed.problems})
    elif sealed.files or sealed.problems:
        say(f"Sealed {sealed.batches:,} batches; new files: {len(sealed.files):,}.", *sealed.problems)
    else:
        say("Nothing was left to seal.")
