"""Warning when the loop changes its sampler within a pass. The ledger has read it ahead, so the change comes late."""

import operator
from collections.abc import Iterator
from typing import Any

from ledger.errors import warn
from ledger.order.batches import BatchInfo
from ledger.order.sampler_reader import BLOCK
from ledger.order.wrapping import layers

_SIMPLE = bool, int, float, str


class SamplerWatch:
    """It sees attributes that are set anew, and not a change inside one. It warns once."""

    def __init__(self, sampler: Any) -> None:
        self._layers = [one for one in layers(sampler) if hasattr(one, "__dict__")]

    def during(self, batches: Iterator[BatchInfo]) -> Iterator[BatchInfo]:
        """The sampler runs only while a batch is asked for, so a change between two is the loop's."""
        for batch in batches:
            before = [(one, vars(one).copy()) for one in self._layers]
            yield batch
            for one, members in before:
                if any(map(operator.is_not, members.values(), vars(one).values())) and not batch.last:
                    self._warn_of_change(one, members)

    def _warn_of_change(self, sampler: Any, before: dict[str, Any]) -> None:
        now = vars(sampler)
        changed = [name for name, was in before.items() if "epoch" not in name and _differs(was, now.get(name, was))]
        if changed and self._layers:
            self._layers = []
            warn(
                f"{type(sampler).__name__}.{changed[0]} was changed in the middle of a pass. The ledger reads the "
                f"sampler up to {BLOCK:,} samples ahead, so the change may act later than without the ledger, "
                "and a resume may differ from an unbroken run. Make the change between two passes. Or follow it with "
                "loader.load_state_dict(loader.state_dict()) on every rank, in a loop over loader.forever()."
            )


def _differs(was: Any, now: Any) -> bool:
    return bool(was != now) if isinstance(was, _SIMPLE) and isinstance(now, _SIMPLE) else was is not now
