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
from ledger.reading.row_keys import sample_keys
from ledger.reading.spikes import badness, find_spikes
from ledger.reading.summary import alike_epochs, summarise
from ledger.reading.wording import shown, span

# These keep the page small, whatever the size of the run.
_ROWS = 100
_SAMPLES = 32
_KEYS = 16


def render(history: History, name: str | None) -> str:
    summary = summarise(history)
    if name is None and summary.metrics:
        name = min(summary.metrics, key=lambda logged: (logged != "loss", "loss" not in logged))
    parts: dict[str, Any] = {"summary": summary, "title": history.path.name, "name": name, "most": _ROWS}
    parts |= {"most_keys": _KEYS, "by_keys": history.goes_by_keys}
    if name is not None:
        found = find_spikes(history, name)
        worst = found.sort_by([("score", "descending")])[:_ROWS].sort_by("step")
        spikes = _with_samples(history, worst)
        chart = charts.loss_chart(curve(history, name), spikes, history.steps)
        parts |= {"spikes": spikes, "spike_count": len(found), "loss_chart": chart}
    parts["attempts_chart"] = summary.attempts and charts.attempts_chart(summary.attempts)
    parts["epochs"] = alike_epochs(summary.epochs)
    unit = "keys" if history.goes_by_keys else "samples" if history.is_stream else None
    parts["coverage_chart"] = parts["epochs"] and charts.coverage_chart(summary.epochs, unit)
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
    batches = batches_behind(history, spikes)
    for number, row in enumerate(rows):
        indices, values = batches["indices"][number].values.to_numpy(), row["values"]
        keys = [
            [key] if isinstance(key, str) else key or [] for key in sample_keys(history, batches[number : number + 1])
        ]
        order = np.argsort(-badness(np.array(values)), kind="stable") if values else np.arange(len(indices))
        order = order[:_SAMPLES]
        row["size"] = len(indices)
        row["samples"] = [
            {"index": int(indices[at]), "documents": keys[at], "value": values[at] if values else None} for at in order
        ]
    return rows
