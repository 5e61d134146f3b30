"""Writing a run's report: one HTML page that needs no network. It needs the `report` extra."""

from importlib.util import find_spec
from pathlib import Path

from ledger.errors import LedgerError
from ledger.reading.history import History
from ledger.reading.output_files import output_file


def write_report(history: History, path: Path, name: str | None = None) -> None:
    if missing := [package for package in ("jinja2", "matplotlib") if find_spec(package) is None]:
        raise LedgerError(
            f"The report needs {' and '.join(missing)}. Install index-ledger with its `report` extra, "
            "for example by `pip install '.[report]'` in its repository."
        )
    from ledger.reading.report.page import render

    with output_file(path) as file:
        file.write(render(history, name).encode())
