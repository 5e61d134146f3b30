"""Choosing the samples that a page shows, with what the record says about each. `ledger.showing` adds their content."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.errors import LedgerError
from ledger.format.tables import BATCHES, SKIPS
from ledger.reading.numbers.flat import starts_group
from ledger.reading.queries.finding import never_received, trace
from ledger.reading.queries.joins import BATCH_ID, batch_ids, rows_at
from ledger.reading.queries.metrics import badness, without_timings
from ledger.reading.queries.sample_values import heading, with_values
from ledger.reading.queries.samples import loaded_index, sample_source, traced_sample_rows
from ledger.reading.queries.step import describe_step
from ledger.reading.queries.wanted import Sample, Wanted
from ledger.reading.scan.history import History

OTHER_CONTENT = "The batch's content differs from the recorded one: the data or a transform has changed."
_MOST_PACKS = 16
"""A long document is in many packs, and a page shows only so many of them."""
_SPIKE_CARDS, _CARDS_OF_A_SPIKE = 100, 8


class Delivery(NamedTuple):
    """Where a sample came to the loop."""

    attempt: int
    rank: int
    serial: int
    place: int
    epoch: int
    step: int
    batch: int


class Part(NamedTuple):
    """One field of a sample, as text or as a picture."""

    name: str
    text: str = ""
    picture: str = ""
    """A `data:` URL."""
    note: str = ""
    shown_in: str = ""
    """The `anchor` of another card, if that has the content."""


@dataclass
class Card:
    """One sample on a page."""

    index: int | None
    keys: list[str]
    delivery: Delivery | None = None
    values: dict[str, float] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)
    note: str = ""
    key_values: dict[str, list[float]] = field(default_factory=dict)
    """Under each name that the keys of a pack differ in, a value for each key. `values` lacks those names."""
    anchor: str = ""

    @property
    def keys_with_values(self) -> list[tuple[str, dict[str, float]]]:
        """Each key with the values that are its own, the worst first."""
        name, order = main_name(self.key_values), list(range(len(self.keys)))
        if name is not None:
            order = np.argsort(-badness(np.array(self.key_values[name])), kind="stable").tolist()
        return [(self.keys[at], {name: values[at] for name, values in self.key_values.items()}) for at in order]


Fill = Callable[[Sequence[Card]], None]
"""Loads the cards' samples, and gives each its parts."""


def main_name(names: Iterable[str]) -> str | None:
    """The logged name that is most likely the loss."""
    return min(sorted(names), key=lambda name: (name != "loss", "loss" not in name), default=None)


def cards_of_a_spike(spikes: int) -> int:
    """How many samples of each of so many spikes are loaded again."""
    return min(_CARDS_OF_A_SPIKE, _SPIKE_CARDS // max(1, spikes))


def cards_of(history: History, batches: pa.Table, limit: int, name: str | None = None) -> list[Card]:
    """Cards for the `limit` samples of these batches that have the worst values of `name`, worst first."""
    rows, names = _with_values(history, batches)
    if (column := heading(name) if name else main_name(names)) in names:
        sample = np.cumsum(starts_group(rows, (*BATCH_ID, "place"))) - 1
        means = np.bincount(sample, rows[column].to_numpy()) / np.bincount(sample)  # of a pack's keys
        scores = np.where(rows[column].is_null().to_numpy(), -np.inf, badness(means)[sample])
        rows = rows.take(np.argsort(-scores, kind="stable"))
    return list(_cards(history, rows, names, limit).values())


def _with_values(history: History, batches: pa.Table) -> tuple[pa.Table, list[str]]:
    """The batches' sample rows with a column for each logged name, and the names of those columns."""
    samples = traced_sample_rows(history, batches)
    rows = with_values(history, samples)
    return rows, without_timings(history, rows.column_names[samples.num_columns :])


def _cards(history: History, rows: pa.Table, names: list[str], limit: int) -> dict[Delivery, Card]:
    """A card for each of the first `limit` samples. A pack has a row for each key, and those make one card."""
    by_sample = groupby((row for part in rows.to_batches(1024) for row in part.to_pylist()), _delivery)
    return {delivery: _card(history, list(own), names) for delivery, own in islice(by_sample, limit)}


def _card(history: History, rows: list[dict[str, Any]], names: list[str]) -> Card:
    first, named = rows[0], [row for row in rows if row.get("key") is not None]
    keys, note = [row["key"] for row in named], "Padding." * first["padding"]
    card = Card(first[loaded_index(history)], keys, _delivery(first), note=note)
    for name in (name for name in names if first[name] is not None):
        if len(np.unique([row[name] for row in rows])) == 1:
            card.values[name] = first[name]
        else:
            card.key_values[name] = [row[name] for row in named]
    return card


def _delivery(row: dict[str, Any]) -> Delivery:
    return Delivery(*(row[name] for name in Delivery._fields))


def step_cards(history: History, step: int, rank: int | None, limit: int) -> tuple[list[Card], int]:
    """Up to `limit` cards for a step, and the number of its samples.

    Samples whose batch failed to load come first, and then the others, worst first.
    """
    described = describe_step(history, step, rank)
    failed = history.read(SKIPS, step=step, rank=rank, columns=["attempt", "indices", "failed"])
    indices = [] if history.is_stream else pc.list_flatten(failed.filter(failed["failed"])["indices"]).to_pylist()
    cards = _undelivered(history, indices[:limit], "Its batch failed to load.")
    batches = history.read(BATCHES, step=step, rank=rank, columns=[*sample_source(history), "serial"])
    count = len(indices) + sum(len(batch.indices) for batch in described.batches)
    return cards + cards_of(history, batches, limit - len(cards)), count


def _undelivered(history: History, indices: list[int], note: str) -> list[Card]:
    keys = history.datasets.keys_of(np.array(indices, np.int64), history.datasets.present).to_pylist()
    return [Card(index, [key] if key else [], note=note) for index, key in zip(indices, keys, strict=True)]


def sample_cards(
    history: History, samples: Sequence[Sample], step: int | None = None, rank: int | None = None
) -> list[list[Card]]:
    """The cards of each given sample.

    A sample has one, for its last delivery. A recorded key has one for each pack that held it, in the last epoch that
    had any.
    """
    wanted = Wanted(history, samples)
    by_index: dict[int | None, list[Delivery]] = defaultdict(list)
    by_key: dict[str | None, list[Delivery]] = defaultdict(list)
    for row in trace(history, wanted, step).to_pylist():
        if rank is None or row["rank"] == rank:
            by_index[row.get("index_now", row["index"])].append(_delivery(row))
            by_key[row["name"] or row.get("key")].append(_delivery(row))
    present = wanted.by_key.get(history.datasets.present, {})
    indices = [present.get(sample, []) if isinstance(sample, str) else [sample] for sample in wanted.samples]

    def to_show(sample: str | int, its_indices: list[int]) -> list[Delivery]:
        if isinstance(sample, str) and history.records_keys:
            return _last_packs(by_key[sample])
        found = sorted((delivery for index in its_indices for delivery in by_index[index]), key=attrgetter("step"))
        if not found and isinstance(sample, str):  # the present dataset may no longer have it
            found = by_key[sample]
        return found[-1:]

    chosen = list(map(to_show, wanted.samples, indices))
    cards = _cards_at(history, [delivery for some in chosen for delivery in some])
    found = []
    for sample, some, deliveries in zip(wanted.samples, indices, chosen, strict=True):
        if not deliveries and (step is not None or rank is not None):
            raise LedgerError(f"{sample!r} was not received there. `ledger find` says at which steps and ranks it was.")
        if deliveries:
            found.append([cards[delivery] for delivery in deliveries])
        elif some and not history.is_stream:
            found.append(_undelivered(history, some, "Never received, so it is loaded on its own."))
        else:
            found.append([Card(None, [str(sample)], note=f"{never_received(history)}.")])
    return found


def _last_packs(deliveries: list[Delivery]) -> list[Delivery]:
    latest = dict.fromkeys(delivery for delivery in deliveries if delivery.epoch == deliveries[-1].epoch)
    return list(latest)[:_MOST_PACKS]


def _cards_at(history: History, deliveries: list[Delivery]) -> dict[Delivery, Card]:
    if not deliveries:
        return {}
    wanted = pa.table(list(np.array(deliveries, np.int64).T), names=Delivery._fields)
    batches = rows_at(history, BATCHES, np.unique(wanted["step"].to_numpy()), [*sample_source(history), "serial"])
    rows, names = _with_values(history, batches.filter(pc.is_in(batch_ids(batches), batch_ids(wanted))))
    places = *BATCH_ID, "place"
    rows = rows.filter(pc.is_in(batch_ids(rows, places), batch_ids(wanted, places)))
    return _cards(history, rows, names, len(rows))
