"""Collecting the report's content from a history, and filling the HTML template with it."""

from importlib.resources import files
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa

from ledger.reading.history import History
from ledger.reading.metrics import batches_behind
from ledger.reading.report import charts
from ledger.reading.report.curve import curve
from ledger.reading.spikes import badness, find_spikes
from ledger.reading.summary import alike_epochs, summarise
from ledger.reading.wording import shown, span

# These keep the page small, whatever the size of the run.
_ROWS = 100
_SAMPLES = 32


def render(history: History, name: str | None) -> str:
    summary = summarise(history)
    if name is None and summary.metrics:
        name = min(summary.metrics, key=lambda logged: (logged != "loss", "loss" not in logged))
    parts: dict[str, Any] = {"summary": summary, "title": history.path.name, "name": name, "most": _ROWS}
    if name is not None:
        found = find_spikes(history, name)
        worst = found.sort_by([("score", "descending")])[:_ROWS].sort_by("step")
        spikes = _with_samples(history, worst)
        chart = charts.loss_chart(curve(history, name), spikes, history.steps)
        parts |= {"spikes": spikes, "spike_count": len(found), "loss_chart": chart}
    parts["attempts_chart"] = summary.attempts and charts.attempts_chart(summary.attempts)
    parts["epochs"] = alike_epochs(summary.epochs)
    parts["coverage_chart"] = parts["epochs"] and charts.coverage_chart(summary.epochs)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shown"] = shown
    environment.globals["span"] = span
    template = files("ledger.reading.report").joinpath("page.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(parts)


def _with_samples(history: History, spikes: pa.Table) -> list[dict[str, Any]]:
    """Each spike with the samples of its batch, the worst first where that is known."""
    rows: list[dict[str, Any]] = spikes.to_pylist()
    datasets = history.datasets
    for row, batch in zip(rows, batches_behind(history, spikes)["indices"], strict=True):
        indices, values = batch.values.to_numpy(), row["values"]
        order = np.argsort(-badness(np.array(values)), kind="stable") if values else np.arange(len(indices))
        order = order[:_SAMPLES]
        row["size"] = len(indices)
        row["samples"] = [
            {"index": int(indices[at]), "key": key, "value": values[at] if values else None}
            for at, key in zip(
                order, datasets.keys_of(indices[order], datasets.of(row["attempt"])).to_pylist(), strict=True
            )
        ]
    return rows
