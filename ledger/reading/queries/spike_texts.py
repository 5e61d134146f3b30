"""Describing each spike and the samples of its batch as plain text."""

from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from ledger.reading.queries.cards import Card, Fill, cards_of, cards_of_a_spike
from ledger.reading.queries.joins import batches_behind
from ledger.reading.scan.history import History
from ledger.reading.text.wording import shown, span

_SAMPLES, _KEYS, _VALUES, _LONGEST = 32, 16, 12, 200


def spike_texts(history: History, spikes: pa.Table, name: str, fill: Fill | None) -> list[str]:
    """`spikes` are rows of `find_spikes`. With `fill`, the worst samples of each have their content too."""
    batches = batches_behind(history, spikes)
    cards = [cards_of(history, batches[at : at + 1], _SAMPLES, name) for at in range(len(spikes))]
    if fill is not None:
        fill([card for some in cards for card in some[: cards_of_a_spike(len(spikes))]])
    return [
        "\n".join(_spike_lines(history, spike, name, some, len(indices)))
        for spike, some, indices in zip(spikes.to_pylist(), cards, batches["indices"], strict=True)
    ]


def _spike_lines(history: History, spike: dict[str, Any], name: str, cards: list[Card], size: int) -> Iterator[str]:
    usual = "" if spike["baseline"] is None else f", where {shown(spike['baseline'])} was usual"
    yield f"{shown(name)} {shown(spike['value'])}{usual}"
    yield f"The ledger's step {span(spike['step'], spike['last_step'])}, epoch {spike['epoch']}, rank {spike['rank']}"
    yield ""
    for card in cards:
        yield from _card_lines(history, card, has_values=bool(spike["values"]))
    if size > len(cards):
        yield f"and {size - len(cards):,} more: ledger step RUN {spike['step']} --samples"


def _card_lines(history: History, card: Card, has_values: bool) -> Iterator[str]:
    """Without `has_values`, the card has only those of its batch."""
    unit = "pack" if history.is_packed else "sample" if history.goes_by_keys else "index"
    keys = [shown(key[:_LONGEST]) + f" ({_listed(own)})" * bool(own) for key, own in card.keys_with_values[:_KEYS]]
    keys += [f"and {len(card.keys) - _KEYS:,} more"] * (len(card.keys) > _KEYS)
    words = f"{unit} {card.index}", ", ".join(keys), _listed(card.values) * has_values, shown(card.note)
    yield "  ".join(filter(None, words))
    for part in card.parts:
        heading = " ".join(filter(None, (f"{part.name}:" * bool(part.name), shown(part.note))))
        for line in filter(None, (heading, *part.text.split("\n"))):
            yield f"    {line}"


def _listed(values: Mapping[str, float]) -> str:
    return ", ".join(f"{shown(name[:_LONGEST])} {shown(value)}" for name, value in list(values.items())[:_VALUES])
