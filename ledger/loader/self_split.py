"""Checking, at a resume, that a sampler which splits itself still gives the same order.

A state is the same on every rank, so it cannot hold a fingerprint of each rank's own order. Each rank's last
batches are compared with the record instead.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ledger.errors import DataChanged
from ledger.format.tables import BATCHES
from ledger.order.batches import BatchInfo
from ledger.order.position import Position
from ledger.reading.details import details_of
from ledger.reading.history import History

_RECENT = 16


def recent(numbered: Iterable[tuple[int, BatchInfo]]) -> list[tuple[int, list[int]]]:
    return [(number, batch.indices.tolist()) for number, batch in deque(numbered, _RECENT)]


def compare(history: History | None, position: Position, offers: Sequence[dict[str, Any]]) -> bool:
    """Raise if a rank's sampler gave something else. Returns whether any row was there to compare."""
    if history is None:
        return False
    excluded = {one.attempt.number: history.excluded(one.attempt) for one in history.ancestors}
    made = {(offer["rank"], number): indices for offer in offers for number, indices in offer["recent"]}
    compared = False
    rows = history.read(BATCHES, step=range(max(0, position.step - _RECENT), position.step + 1))
    for row, more in zip(rows.to_pylist(), details_of(history, rows), strict=True):
        if more.dropped:
            row |= {"indices": list(more.asked), "padding": more.padding}
        again = made.get((row["rank"], row["batch"]))
        if again is None or row["pass"] != position.passes or row["serial"] >= position.serial or row["padding"]:
            continue
        compared = True
        if row["indices"] == np.array(again)[~np.isin(again, excluded[row["attempt"]])].tolist():
            continue
        raise DataChanged(
            f"This epoch's order is not the one that was recorded: batch {row['batch']} of rank {row['rank']} "
            f"had {row['indices'][:8]}, and the sampler now gives {again[:8]}. Resume with the sampler that "
            "saved the state, or from a state saved between epochs."
        )
    return compared
