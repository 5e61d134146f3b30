"""Collecting the report's content from a history, and filling the HTML template with it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ledger.errors import CannotRank
from ledger.reading.auditing.audit import audit
from ledger.reading.queries.attempts import changes_of_weights
from ledger.reading.queries.cards import Card, Fill, cards_of, cards_of_a_spike, main_name, sample_cards
from ledger.reading.queries.joins import batches_behind
from ledger.reading.queries.metrics import badness, without_timings
from ledger.reading.queries.spikes import find_spikes, highest
from ledger.reading.queries.summary import alike_epochs, summarise
from ledger.reading.queries.wanted import as_list
from ledger.reading.queries.worst import most_per_step, rank
from ledger.reading.report import charts, templates
from ledger.reading.report.curve import curve
from ledger.reading.report.repeats import link_repeats
from ledger.reading.report.sources import sources_section
from ledger.reading.scan.history import History, Selection
from ledger.reading.scan.known_checkpoints import resumed_steps, saved_steps
from ledger.reading.scan.row_keys import sample_keys
from ledger.reading.text.wording import job_name

# These keep the page small, whatever the size of the run.
_ROWS = 100
_SAMPLES = 32
_KEYS = 16
_WORST, _PACKS = 20, 4
_MOST_RANKED = 1 << 21
"""Ranking takes memory for each sample, so in a large dataset the report ranks only the latest so many."""


@dataclass
class _Worst:
    """The section on the worst samples."""

    steps: range
    rows: list[dict[str, Any]] = field(default_factory=list)
    cards: list[Card] = field(default_factory=list)
    why_none: str = "No step has a finite value."


def render(history: History, name: str | None, fill: Fill | None) -> str:
    summary = summarise(history)
    name = main_name(without_timings(history, summary.metrics)) if name is None else name
    parts: dict[str, Any] = {"summary": summary, "title": job_name(history.path), "name": name, "most": _ROWS}
    parts |= {"most_keys": _KEYS, "by_keys": history.goes_by_keys, "findings": audit(history).to_pylist()}
    if name is not None:
        found = find_spikes(history, name)
        spikes = _with_samples(history, highest(found, _ROWS), name, bool(fill))
        ranked = _worst(history, name, bool(fill))
        if fill is not None:
            # The worst samples come first, since a spike's are hidden until its row is opened.
            fill(cards := [*ranked.cards, *(card for spike in spikes for card in spike["cards"])])
            link_repeats(cards)
        chart = charts.loss_chart(
            curve(history, name), spikes, history.steps, resumed_steps(history), saved_steps(history)
        )
        parts |= {"spikes": spikes, "spike_count": len(found), "loss_chart": chart, "worst": ranked}
    parts["attempts_chart"] = summary.attempts and charts.attempts_chart(summary.attempts)
    parts["epochs"] = alike_epochs(summary.epochs)
    unit = ("keys" if history.records_keys else "samples") if history.is_stream else None
    parts["unit"] = "packs" if history.is_packed else unit or "samples"
    parts["weights"], parts["sources"] = changes_of_weights(summary.attempts), None
    if len(summary.sources) and history.steps:
        parts["sources"] = sources_section(history, summary.sources, name, _ROWS)
    parts["coverage_chart"] = parts["epochs"] and charts.coverage_chart(summary.epochs, unit)
    return templates.render("page", **parts)


def _worst(history: History, name: str, with_cards: bool) -> _Worst:
    is_small = not history.records_keys and history.dataset_length <= 4 * _MOST_RANKED
    found = _Worst(history.steps if is_small else history.steps[-max(1, _MOST_RANKED // most_per_step(history)) :])
    try:
        table, _ = rank(history, name, _WORST, Selection(step=found.steps))
    except CannotRank as error:
        found.why_none = str(error)
        return found
    found.rows = table.select([name for name in table.column_names if table[name].null_count < len(table)]).to_pylist()
    if with_cards:
        packs = sample_cards(history, as_list(history, table))
        cards = {id(card): card for some in packs for card in some[:_PACKS]}
        found.cards = list(cards.values())[:_WORST]
    return found


def _with_samples(history: History, spikes: pa.Table, name: str, with_cards: bool) -> list[dict[str, Any]]:
    """Each spike with the samples of its batch, the worst first where that is known."""
    rows: list[dict[str, Any]] = spikes.to_pylist()
    batches = batches_behind(history, spikes)
    all_keys, most = sample_keys(history, batches), cards_of_a_spike(len(rows))
    for number, row in enumerate(rows):
        row["cards"] = cards_of(history, batches[number : number + 1], most, name) if with_cards else []
        indices, values = batches["indices"][number].values.to_numpy(), row["values"]
        keys = [[key] if isinstance(key, str) else key or [] for key in all_keys[number]]
        order = np.argsort(-badness(np.array(values)), kind="stable") if values else np.arange(len(indices))
        order = order[:_SAMPLES]
        if row.get("keys"):  # the worst pack's, with the worst document first
            keys[order[0]] = row["keys"]
        row["size"] = len(indices)
        row["samples"] = [
            {"index": int(indices[at]), "documents": keys[at], "value": values[at] if values else None} for at in order
        ]
    return rows
