"""What reaches the terminal or the pipe. Users' text is never read as markup or as an escape sequence."""

import dataclasses
import json
import math
import os
import shutil
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from types import NoneType
from typing import Any

import pyarrow as pa
import typer
from rich.cells import cell_len

from ledger.errors import LedgerError, LedgerWarning
from ledger.format import tables
from ledger.format.finished import FinishedFile
from ledger.reading.scan.snapshot import Snapshot
from ledger.reading.text.wording import shown, visible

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
    """A table of rows that have the same fields. A column that is empty throughout is left out.

    It is laid out here, since rich takes a millisecond for each row and a step can have thousands.
    """
    names = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    kinds = [{type(row[name]) for row in rows} - {NoneType} for name in names]
    lines = [list(map(visible, names)), *([shown(row[name]) for name in names] for row in rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    # Only lists wrap. A number or a key that is cut in two misleads, so those run past the edge.
    if sys.stdout.isatty() and (lists := [at for at, kind in enumerate(kinds) if list in kind]):
        others = sum(width + 2 for at, width in enumerate(widths) if at not in lists)
        room = max(_LIST_WIDTH, (shutil.get_terminal_size().columns - others) // len(lists) - 2)
        widths = [min(width, room) if at in lists else width for at, width in enumerate(widths)]
    are_numbers = [kind <= {int, float} for kind in kinds]
    if title:
        say("", title)
    rule = "\N{BOX DRAWINGS LIGHT HORIZONTAL}" if sys.stdout.encoding.lower().startswith("utf") else "-"
    head, *body = (_table_row(cells, widths, are_numbers) for cells in lines)
    write([head, rule * (sum(widths) + 2 * len(widths) - 2) + "\n", *body])


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _table_row(cells: list[str], widths: list[int], are_numbers: list[bool]) -> str:
    wrapped = (
        [text] if _width(text) <= width else textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
        for text, width in zip(cells, widths, strict=True)
    )
    lines = []
    for parts in zip_longest(*wrapped, fillvalue=""):
        gaps = (" " * (width - _width(text)) for text, width in zip(parts, widths, strict=True))
        padded = (
            gap + text if right else text + gap for text, gap, right in zip(parts, gaps, are_numbers, strict=True)
        )
        lines.append("  ".join(padded).rstrip() + "\n")
    return "".join(lines)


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
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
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
