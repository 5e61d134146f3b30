"""What every kind of order gives: one rank's batches of one epoch."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ledger.errors import LedgerError

Ints = npt.NDArray[np.int64]
NONE: Ints = np.empty(0, np.int64)


class Shard(NamedTuple):
    """A data-parallel rank, and how many there are."""

    rank: int
    world_size: int


@dataclass(slots=True, eq=False)
class BatchInfo:
    """A batch that is planned, and that the loop may never receive."""

    indices: Ints
    positions: Ints
    padding: int
    end: int
    """Where the epoch stands once every rank has had its batch of this round."""
    fingerprint: int
    last: bool = False
    batch: int = 0
    load_seed: int | None = None
    per_sample: bool = False
    """Whether `load_seed` and the positions seed each sample on its own."""
    digest: int | None = None
    skipped: Sequence["BatchInfo"] = ()
    """The draws before it that `skip` passed over."""
    failed: bool = False
    """It could not be loaded, and the loop went on."""
    recorded: Any = None
    """In a replay, the row that it repeats."""


class Order(ABC):
    @abstractmethod
    def draws(self, start: int = 0, fingerprint: int | None = None) -> Iterator[BatchInfo]:
        """The batches from position `start` on, if the order up to there has that fingerprint."""

    @abstractmethod
    def check(self, position: int, fingerprint: int) -> None:
        """Raise unless this is the order that had `fingerprint` at `position`."""

    @abstractmethod
    def pick(self, numbers: Collection[int]) -> dict[int, BatchInfo]:
        """Those of the epoch's batches that exist."""


def order_changed(saved: int, present: int | None) -> LedgerError:
    now = "ends before that position" if present is None else f"has {present:016x}"
    return LedgerError(
        f"This epoch's order is not the one that was saved: the state has the fingerprint {saved:016x}, and "
        f"the order made now {now}. The sampler, its seed, its weights or torch's shuffle has changed. Resume "
        "with the sampler and the torch version that saved the state, or from a state saved between epochs."
    )
