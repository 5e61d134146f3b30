"""Writing a run's report: one HTML page that needs no network. It needs the `report` extra."""

from pathlib import Path

from ledger.reading.queries.cards import Fill
from ledger.reading.scan.history import History
from ledger.reading.text.extras import require_extra
from ledger.reading.text.output_files import output_file


def write_report(history: History, path: Path, name: str | None = None, fill: Fill | None = None) -> None:
    require_extra("report", "The report", "jinja2", "matplotlib")
    from ledger.reading.report.page import render

    with output_file(path) as file:
        file.write(render(history, name, fill).encode())
