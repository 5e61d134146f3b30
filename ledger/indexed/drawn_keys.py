"""Keys that are known only as a sample is drawn or loaded, and leaving out the samples that have an excluded one.

No table says where such samples stand in the order. So each rank looks at its own batches, and fills their places with
padding. A batch that has no other sample gets spares from half an epoch away: in an order without shuffling, the
neighbours are of the same document, and would be repeated for as long as that lasts.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from ledger.errors import LedgerError
from ledger.order.batches import BatchInfo, LoadFacts, Order
from ledger.order.refilling import refilled
from ledger.order.sequential import part
from ledger.samples.key_of import encoded, named, unwanted_among

_SPARES = 32
"""From each of the two places, where only loading shows which are wanted."""
_MOST_SEARCHED = 1 << 20


@dataclass(frozen=True)
class DrawnKeys:
    """A stage between a pass's order and its loading."""

    function: Callable[[int], object] | None
    """A `keys=` that is called for each sample as it is drawn."""
    excluded: frozenset[str]
    checks_loaded: bool
    """Whether loading may show an excluded key that `function` has not."""

    def batches(self, planned: Iterator[BatchInfo], order: Order, position: int) -> Iterator[BatchInfo]:
        """`planned` has the order's batches from that position on."""
        if not self.excluded:
            return planned if self.function is None else map(self._with_keys, planned)
        return self._without_excluded(planned, order, position)

    def _without_excluded(self, planned: Iterator[BatchInfo], order: Order, position: int) -> Iterator[BatchInfo]:
        (coming,), (distant,) = itertools.tee(planned, 1), itertools.tee(order.distant_batches(position), 1)

        def nearby() -> Iterator[BatchInfo]:
            yield from copy.copy(coming)
            yield from order.batches()

        for batch in coming:
            keys, size = self._keys(batch), len(batch.indices)
            if len(unwanted := unwanted_among(keys, self.excluded)) == size:
                batch = replace(
                    batch, spares=_joined(self._wanted(itertools.chain(copy.copy(distant), nearby()), size))
                )
            batch = self._with_keys(refilled(batch, unwanted)) if unwanted else self._with_keys(batch, keys)
            if self.checks_loaded:
                spares = self._wanted(copy.copy(distant), max(size, _SPARES)) + self._wanted(nearby(), _SPARES)
                batch = replace(batch, spares=_joined(spares))
            next(distant, None)
            yield batch

    def _keys(self, batch: BatchInfo) -> list[str | list[str] | None]:
        return [named(self.function(index)) for index in batch.indices.tolist()] if self.function else []

    def _with_keys(self, batch: BatchInfo, keys: list[str | list[str] | None] | None = None) -> BatchInfo:
        return replace(batch, facts=LoadFacts(keys=encoded(self._keys(batch) if keys is None else keys)))

    def _wanted(self, batches: Iterator[BatchInfo], count: int) -> list[BatchInfo]:
        """The first of those batches, without what is known to be excluded, until they have so many samples."""
        found = []
        for batch in itertools.islice(batches, _MOST_SEARCHED):
            if unwanted := unwanted_among(self._keys(batch), self.excluded):
                batch = part(batch, np.delete(np.arange(len(batch.indices)), unwanted))
            found += [batch] * bool(len(batch.indices))
            if (count := count - len(batch.indices)) <= 0:
                break
        return found


def _joined(batches: list[BatchInfo]) -> BatchInfo:
    if not batches:
        raise LedgerError("exclude leaves out all the samples of this rank. Leave some in.")
    indices = np.concatenate([batch.indices for batch in batches])
    items = None if batches[0].items is None else np.concatenate([batch.items for batch in batches])
    return BatchInfo(indices, indices, 0, 0, 0, items=items)
