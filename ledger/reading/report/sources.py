"""The report's section on sources: their table, and their shares and values over time."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ledger.arrays import Floats
from ledger.reading.queries.sources import how_to_log, readable, sources_by
from ledger.reading.report import charts
from ledger.reading.scan.history import History

_COLORS = "#2563a8", "#e09a1b", "#2e8b57", "#c62828", "#7d5ba6", "#56b4e9", "#8c564b", "#e377c2"
_OTHER = "#b4bac2"
_STRETCHES, _FEWEST_SAMPLES, _MOST_CELLS = 100, 64, 1_000_000


class SourcesSection(NamedTuple):
    """The legend has a label and a color for each band and line of the charts, which hold no names."""

    legend: list[tuple[str, str]]
    share_chart: str
    value_chart: str | None
    rows: list[dict[str, Any]]
    note: str | None


def sources_section(history: History, whole: pa.Table, name: str | None, most: int) -> SourcesSection:
    """`whole` is the table for all steps. The section shows its `most` largest sources."""
    samples, steps = whole["samples"].to_numpy(), history.steps
    stretches = max(1, min(_STRETCHES, int(samples.sum()) // _FEWEST_SAMPLES, _MOST_CELLS // len(whole)))
    found = sources_by(history, -(-len(steps) // stretches))
    assert found.starts is not None
    edges = np.append(found.starts, steps.stop).clip(steps.start)
    # A source that has a large share for a short while matters as much as one that has it all along.
    shares = found.samples / np.maximum(1, found.samples.sum(axis=0))
    largest = np.argsort(-shares.max(axis=1), kind="stable")[: np.count_nonzero(samples)]
    named, others = np.sort(largest[: len(_COLORS)]), largest[len(_COLORS) :]

    def folded(values: Floats) -> Floats:
        return np.vstack([values[named], *[values[others].sum(axis=0)] * bool(len(others))])

    legend = [(row["source"], color) for row, color in zip(readable(whole.take(named)), _COLORS, strict=False)]
    legend += [(f"other ({len(others):,})", _OTHER)] * bool(len(others))
    colors, value_chart = [color for _, color in legend], None
    if (sums := found.logged.get(name or "")) is not None and sums.weight.any():
        with np.errstate(all="ignore"):
            value_chart = charts.means_chart(edges, folded(sums.total) / folded(sums.weight), colors)
    listed = whole.take(np.sort(np.argsort(-samples, kind="stable")[:most]))
    rows = readable(
        listed.select([one for one in listed.column_names if one == "source" or listed[one].null_count < len(listed)])
    )
    note = how_to_log([name]) if name is not None and name in found.mixed else None
    return SourcesSection(legend, charts.share_chart(edges, folded(shares), colors), value_chart, rows, note)
