"""Putting other samples in the place of suspects, so that every step and every shape stays."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ledger.bisecting.suspects import Name
from ledger.errors import LedgerError
from ledger.format.extras import decode_keys
from ledger.order import seeds
from ledger.order.batches import BatchInfo, LoadFacts
from ledger.order.refilling import places_without
from ledger.replaying.altered import Alter
from ledger.samples.collating.dropping import without
from ledger.samples.key_of import encoded
from ledger.samples.rows import with_rows


class Sample(NamedTuple):
    """One of a recorded batch."""

    index_: int
    item: Any
    key: str | list[str] | None

    @property
    def names(self) -> list[Name]:
        return [self.index_] if not self.key else [self.key] if isinstance(self.key, str) else list(self.key)


def samples_of(batch: BatchInfo) -> list[Sample]:
    places = range(len(batch.indices))
    keys = dict(zip(without(places, batch.facts.dropped), decode_keys(batch.facts.keys or b"[]"), strict=False))
    items = batch.indices if batch.items is None else batch.items
    return list(map(Sample, batch.indices.tolist(), items.tolist(), map(keys.get, places)))


def _places_of(samples: list[Sample], suspects: frozenset[Name]) -> list[int]:
    return [place for place, sample in enumerate(samples) if not suspects.isdisjoint(sample.names)]


def _pick(batch: BatchInfo, place: int, count: int) -> int:
    """The same in every trial and on any number of ranks, so that trials differ only by their suspects."""
    assert batch.recorded is not None
    return seeds.derive(batch.recorded.row.serial, seeds.FETCH, batch.recorded.row.rank, place) % count


def by_index(spares: list[Sample], suspects: frozenset[Name]) -> Alter:
    """For a dataset with indices. A spare is loaded in the suspect's place."""

    def alter(batch: BatchInfo) -> BatchInfo:
        if not (places := _places_of(samples := samples_of(batch), suspects)):
            return batch
        for place in places:
            samples[place] = spares[_pick(batch, place, len(spares))]
        indices, items, keys = zip(*samples, strict=True)
        dropped = tuple(place for place in batch.facts.dropped if place not in places)
        facts = replace(batch.facts, digest=None, dropped=dropped, keys=encoded(without(keys, dropped)))
        items_array = None if batch.items is None else np.fromiter(items, object)
        return replace(batch, indices=np.array(indices), items=items_array, facts=facts)

    return alter


def by_rows(spares: Iterable[Any], suspects: frozenset[Name]) -> Alter:
    """For a stream, which cannot be asked for a sample. A suspect's row is filled with another of its batch. If that
    cannot be done, one of the spare batches takes the whole batch's place."""
    batches = list(spares)

    def alter(batch: BatchInfo) -> BatchInfo:
        if not (places := _places_of(samples := samples_of(batch), suspects)):
            return batch
        assert batch.stream is not None
        found = None if batch.facts.dropped else places_without(places, len(samples), 0, 0)
        payload = with_rows(batch.stream.loaded[0], len(samples), found[0]) if found else None
        if payload is None:
            if not batches:
                raise LedgerError("The run has no batch without suspects to take their place. Give a later start=.")
            payload = copy.deepcopy(batches[_pick(batch, 0, len(batches))])
        return replace(batch, stream=replace(batch.stream, loaded=[payload]), facts=LoadFacts())

    return alter
