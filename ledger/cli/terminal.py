"""What reaches the terminal or the pipe. Users' text is never read as markup or as an escape sequence."""

import dataclasses
import json
import math
import os
import shutil
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import typer
from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from ledger.errors import LedgerError, LedgerWarning
from ledger.format import tables
from ledger.format.finished import FinishedFile
from ledger.reading.snapshot import Snapshot
from ledger.reading.wording import shown, visible

_PIPE_WIDTH = 100_000
_LIST_WIDTH = 24


def write(pieces: Iterable[str]) -> None:
    """Write to standard output, and stop without a word if its reader has gone."""
    encoding = sys.stdout.encoding
    try:
        for piece in pieces:
            sys.stdout.write(piece.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        # Python flushes again at exit, which would fail once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise LedgerError(f"Cannot write the answer: {error.strerror}.") from error


def say(*lines: str) -> None:
    write(f"{visible(line)}\n" for line in lines)


def complain(kind: str, message: object) -> None:
    print(f"{kind}: {visible(str(message))}", file=sys.stderr)


def show_table(rows: Sequence[Mapping[str, object]], title: str | None = None) -> None:
    """A table of rows that have the same fields. A column that is empty throughout is left out."""
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    cells = {name: [Text(shown(row[name])) for row in rows] for name in names}
    least_width = 0
    for name in names:
        kinds = {type(row[name]) for row in rows if row[name] is not None}
        heading = Text(visible(name))
        # Only lists wrap. A number or a key that is cut in two misleads, so those run past the edge.
        width = _LIST_WIDTH if list in kinds else max(text.cell_len for text in (heading, *cells[name]))
        justify: JustifyMethod = "right" if kinds <= {int, float} else "left"
        table.add_column(heading, justify=justify, no_wrap=list not in kinds, overflow="fold")
        least_width += width + 2
    for line in zip(*cells.values(), strict=True):
        table.add_row(*line)
    screen = shutil.get_terminal_size()
    room = screen.columns if sys.stdout.isatty() else _PIPE_WIDTH
    # Without a height, rich ignores the width on a dumb terminal.
    console = Console(width=max(least_width, room), height=screen.lines)
    with console.capture() as capture:
        console.print(table)
    if title:
        say("", title)
    write(f"{line.rstrip()}\n" for line in capture.get().splitlines())


def show_json(answer: object) -> None:
    write(_json_pieces(answer))
    write(["\n"])


def _json_pieces(answer: object) -> Iterator[str]:
    if not isinstance(answer, pa.Table):
        yield json.dumps(_plain(answer), allow_nan=False)
        return
    yield "["
    for at, rows in enumerate(rows for rows in answer.to_batches(max_chunksize=4096) if len(rows)):
        yield ", " * bool(at) + json.dumps(_plain(rows.to_pylist()), allow_nan=False)[1:-1]
    yield "]"


def _plain(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # JSON has no such numbers; both Python and JavaScript parse these strings
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, range):
        return {"start": value.start, "stop": value.stop}
    if isinstance(value, pa.Table):
        return _plain(value.to_pylist())
    return _plain(vars(value)) if dataclasses.is_dataclass(value) else value


@contextmanager
def messages() -> Iterator[None]:
    """Errors and warnings as one line each on standard error; an error ends the command with status 2."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", LedgerWarning)
        warnings.showwarning = lambda message, *_, **__: complain("warning", message)
        try:
            yield
        except LedgerError as error:
            complain("error", error)
            raise typer.Exit(2) from None


@contextmanager
def progress(snapshot: Snapshot) -> Iterator[None]:
    """On a terminal, a bar that follows the files as they are read."""
    if not sys.stderr.isatty():  # a disabled bar of an older rich still prints a line
        yield
        return
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("Reading", total=None)

        def opened(table: tables.Table, file: FinishedFile) -> None:
            total = snapshot.files[table][-1].number + 1
            text = f"Reading {table.name}, file {file.number + 1} of {total}"
            bar.update(task, description=text, completed=file.number, total=total)

        snapshot.on_open = opened
        try:
            yield
        finally:
            snapshot.on_open = None
