"""The command that writes a history for other tools: as a table, or for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ledger.cli import arguments, views
from ledger.cli.arguments import Attempt, Checkpoint, Epochs, Loader, Ranks, RunPath, Steps, Superseded
from ledger.cli.pages import Data, KeyOf, MainName, Tokenizer, filler
from ledger.cli.terminal import complain, messages, progress, say
from ledger.errors import LedgerError, warn
from ledger.reading.queries.dashboard import Dashboard, dashboard
from ledger.reading.queries.export import Rows
from ledger.reading.queries.export import export as write_export
from ledger.reading.scan.history import History, Selection, open_history
from ledger.reading.text.extras import require_extra


@messages()
def export(
    run: RunPath,
    output: Annotated[
        Path,
        Argument(
            metavar="OUTPUT", help="A .parquet, .arrow or .csv file, or TensorBoard's folder.", show_default=False
        ),
    ],
    rows: Annotated[Rows, Option("--rows", help="What a row is.")] = Rows.BATCHES,
    epochs: Epochs = None,
    steps: Steps = None,
    ranks: Ranks = None,
    superseded: Superseded = False,
    tensorboard: Annotated[
        bool, Option("--tensorboard", help="Write losses by source, waits for data and spikes as an event file.")
    ] = False,
    name: MainName = None,
    every: Annotated[int | None, Option("--every", min=1, metavar="N", help="A point for each N steps.")] = None,
    step_offset: Annotated[
        int | None, Option("--step-offset", min=0, metavar="N", help="The step under which the job logs our step 0.")
    ] = None,
    data: Data = None,
    tokenizer: Tokenizer = None,
    key_of: KeyOf = None,
    attempt: Attempt = None,
    checkpoint: Checkpoint = None,
    loader: Loader = None,
) -> None:
    """Write the history to one file, for DuckDB, Polars, Spark or TensorBoard."""
    history = open_history(run, attempt, loader, checkpoint)
    filters = {"--epoch": epochs, "--step": steps, "--rank": ranks}
    if not tensorboard:
        of_events = {"--name": name, "--every": every, "--step-offset": step_offset, "--data": data}
        _refuse(of_events | {"--tokenizer": tokenizer, "--key-of": key_of}, "goes only with --tensorboard")
        _table(history, output, rows, filters, superseded)
        return
    of_tables = {"--rows": None if rows is Rows.BATCHES else rows, "--superseded": superseded or None}
    _refuse({**filters, **of_tables}, "is for tables, and --tensorboard writes the whole history")
    require_extra("tensorboard", "An export for TensorBoard", "tensorboard")
    fill = filler(history, data, tokenizer, key_of, with_pictures=False)
    with progress(history.snapshot):
        found = dashboard(history, name, every, step_offset, fill)
    _events(history, output, found)


def _refuse(flags: Mapping[str, object], why: str) -> None:
    if given := [flag for flag, value in flags.items() if value is not None]:
        raise LedgerError(f"{given[0]} {why}. Leave it out.")


def _table(history: History, output: Path, rows: Rows, filters: dict[str, str | None], superseded: bool) -> None:
    epoch, step, rank = map(arguments.numbers, filters, filters.values())
    with progress(history.snapshot):
        count = write_export(history, output, rows, Selection(epoch, step, rank, superseded))
    views.say_which_history(history, step) if step and not superseded else None
    say(f"Wrote {count:,} rows of {rows} to {output}.")
    given = [f"{flag} {text}" for flag, text in filters.items() if text]
    if given and not count:
        warn(f"No row matches {' '.join(given)}, so the file has none: {views.extent(history)}.")


def _events(history: History, folder: Path, found: Dashboard) -> None:
    from ledger.reading.text.event_files import write_events

    if not len(found.table):
        raise LedgerError(f"{history.path} has no logged values, sources or waits yet, so there is nothing to draw.")
    write_events(folder, found.table)
    numbers = found.table["text"].null_count
    say(f"Wrote {numbers:,} points and {len(found.table) - numbers:,} spike(s) to {folder}.")
    for note in found.notes:
        complain("note", note)
