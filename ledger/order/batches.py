"""What every kind of order gives: a description of each batch that one rank has in one epoch.

A *position* is a place in an epoch's global order, before that is split among the ranks.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import numpy.typing as npt
from msgspec.structs import replace

from ledger.arrays import Ints
from ledger.errors import DataChanged

T = TypeVar("T")

NO_INDICES: Ints = np.empty(0, np.int64)
Items = npt.NDArray[np.object_]


class Shard(NamedTuple):
    """A data-parallel rank, and how many there are."""

    rank: int
    world_size: int


class BatchRow(msgspec.Struct, frozen=True, gc=False):
    """Where a batch stands in its run. With the batch's `BatchInfo`, this is all that its row in the record holds."""

    epoch: int
    step: int
    rank: int
    seed: int
    """For the model, as `current.seed`."""
    serial: int
    pass_number: int
    world_size: int
    ends_step: bool
    """Whether it is its rank's last batch of the step."""
    ends_pass: bool
    last_in_step: bool
    """Whether it is this process's last batch of the step. A replay can play several ranks in one process."""
    is_trained: bool = True
    """False if the loop passed over it."""

    @property
    def optimizer_steps(self) -> bool:
        """Whether this process's optimizer steps after the batch."""
        return self.ends_step and self.last_in_step


class StreamPart(msgspec.Struct, frozen=True, eq=False, gc=False):
    """What only a stream's batch has. It is loaded already when it is planned."""

    loaded: list[Any]
    """The batch, or the error that it failed with. It is emptied once the batch has left or is skipped."""
    checks: tuple[int, int, int | None]
    """The batch's turn, check and content.

    The workers deliver in rounds, and the turn is the round times their number, plus the worker. The check is a hash of
    the keys of this batch and of all before it in the rank's pass, or without keys of their content. The content is a
    hash that only some batches have.
    """
    bookmarks: tuple[tuple[int, bool, bytes], ...] = ()
    """Those to write with it: the batches before each, whether it starts the pass, and its JSON."""
    ending: list[tuple[tuple[int, bool, bytes], ...]] = []
    """Gets the bookmarks of the pass's end, if the batch turns out to be the last only after it has left."""
    has_other_content: bool = False
    """In a replay that is not exact: whether it differs from the recorded batch."""


class LoadFacts(msgspec.Struct, gc=False):
    """What loading has shown about a batch. It is no named tuple, since `pin_memory` rebuilds tuples."""

    dropped: tuple[int, ...] = ()
    """The places of the samples that `collate_fn` left out."""
    keys: bytes | None = None
    """With `key_of`, those of the samples that were received, as JSON. They are not put in `order`."""
    filtered: tuple[int, ...] = ()
    """Those of `dropped` that were not None."""
    order: tuple[int, ...] = ()
    """If `collate_fn` reordered the other samples: each row's place among those."""
    unmatched_rows: int = 0
    """If it reordered or dropped samples, and the rows do not show which: how many rows there are."""
    digest: int | None = None
    dataset_epoch: int | None = None
    """What the dataset's `set_epoch` had been given."""
    is_none: bool = False
    """Whether `collate_fn` returned None, which drops all samples."""
    marks: tuple[dict[str, int], ...] = ()
    """Hashes of the batch's first samples, if it is among the first of its pass."""
    marked: int = 0
    """How many samples those cover."""
    drew: bool = False
    """With `marks`: whether loading drew random numbers."""
    places: tuple[Any, ...] = ()
    tables: tuple[bytes, ...] = ()
    workers: tuple[int, int] | None = None
    prints: tuple[int, ...] = ()
    """As in `Details`, but for the samples as they were asked for."""
    sources: tuple[str | None, ...] = ()
    """With `source_of`, those of the samples as they were asked for."""
    unwanted: tuple[int, ...] = ()
    """The places, among the batch's samples and then its spares, of those that have shown an excluded key."""

    @property
    def were_none(self) -> tuple[int, ...]:
        """The places of the samples that were dropped for being None."""
        return tuple(at for at in self.dropped if at not in self.filtered) if self.dropped else ()


class Recorded(msgspec.Struct, frozen=True, gc=False):
    """The row that a replay's batch repeats, and how its job loaded."""

    row: BatchRow
    seeds_held: bool
    """Whether `load_seed` also seeded the generators that the dataset holds. In release 0.1.0 it did not."""
    repeats_loading: bool
    """Whether the record says what was None and what the dataset's epoch was, and loading is to make it so."""
    threads: int
    """How many torch had in the job's own process."""
    generators: tuple[tuple[int, Any], ...] | None = None
    """If the job was watched: the path and the state of each generator that loading drew from."""
    excludes_keys: bool = False
    """Whether `ledger.unseen` may have been false for some key."""


class BatchInfo(msgspec.Struct, frozen=True, eq=False, gc=False):
    """A batch that is planned. It is not loaded yet, and the loop may never receive it."""

    indices: Ints
    positions: Ints
    padding: int
    """How many of the last indices are repeats that even out the ranks."""
    end: int
    """The epoch's position once every rank has had its batch of this round."""
    fingerprint: int
    """A hash of the order up to here. A resume checks the order against it."""
    last: bool = False
    """Whether the pass is known to have no batch after it."""
    number: int = 0
    """Within its epoch."""
    load_seed: int | None = None
    per_sample: bool = False
    """Whether `load_seed` and the positions seed each sample on its own."""
    items: Items | None = None
    """With `index_of`, what the sampler gave for each index. The dataset gets these."""
    facts: LoadFacts = msgspec.field(default_factory=LoadFacts)
    """Once it is loaded. In a replay, the recorded ones until then."""
    skipped: tuple["BatchInfo", ...] = ()
    """The batches just before it that `skip` passes over."""
    failed: bool = False
    """Whether it could not be loaded."""
    stream: StreamPart | None = None
    draws: dict[str, str] | None = None
    """In the first batch of a sampler that splits itself: the job's generators that it drew from, as they stood."""
    recorded: Recorded | None = None
    """In a replay."""
    spares: "BatchInfo | None" = None
    """If loading may show that all its samples are excluded: some others to take their place."""
    left_out: tuple[int, ...] = ()
    """The indices that it had until their keys were found to be excluded."""

    def with_late_end(self) -> "BatchInfo":
        """The batch as its pass's last, for a pass that has run out after it. A sampler or a stream that is not read
        ahead may have given no sign of that. If there is nothing to add, it is the batch itself."""
        if self.last or self.recorded is not None or (self.stream is not None and not self.stream.ending):
            return self
        if self.stream is None:
            return replace(self, last=True)
        stream = replace(self.stream, bookmarks=self.stream.ending[0], ending=[])
        return replace(self, last=True, stream=stream)

    def received(self) -> "BatchInfo":
        """The batch without its dropped samples. The others are not put in `order`."""
        if not (dropped := self.facts.dropped):
            return self
        padding = self.padding - sum(at >= len(self.indices) - self.padding for at in dropped)
        indices = np.delete(self.indices, dropped)
        positions = np.delete(self.positions, dropped) if self.per_sample else self.positions
        facts = replace(self.facts, dropped=())
        return replace(self, indices=indices, positions=positions, padding=padding, facts=facts)

    def recorded_order(self) -> tuple[int, ...]:
        """The `order` of its facts as the record has it, which is with the padding last."""
        if not ((order := self.facts.order) and self.padding):
            return order
        real = len(order) - self.received().padding
        return tuple(sorted(order, key=lambda place: place >= real))


def in_order(values: Sequence[T], order: Sequence[int]) -> list[T]:
    """From a value for each sample that was received, one for each row."""
    return [values[place] for place in order] if order else list(values)


def as_asked(values: Sequence[T], order: Sequence[int]) -> list[T]:
    """Undo `in_order`."""
    return in_order(values, sorted(range(len(order)), key=order.__getitem__))


class Pacing(NamedTuple):
    """Where a loop stands that is about to be given an order's batches."""

    batch: int
    microbatch: int
    accumulate: int


class Order(ABC):
    """One rank's batches of one epoch."""

    @abstractmethod
    def batches(
        self, start: int = 0, fingerprint: int | None = None, pacing: Pacing | None = None
    ) -> Iterator[BatchInfo]:
        """The batches from the position `start` on, if the order up to there has that fingerprint.

        With `pacing`, a sampler is not run ahead of them. So the last may not be marked as such.
        """

    @abstractmethod
    def check(self, position: int, fingerprint: int) -> None:
        """Raise unless this is the order that had `fingerprint` at `position`."""

    @abstractmethod
    def fingerprint_at(self, position: int) -> int | None:
        """What a cursor at that position holds. None if no batch comes after it."""

    @abstractmethod
    def samples_before(self, position: int) -> int:
        """How many different samples all ranks have had at that position, excluded ones aside."""

    @abstractmethod
    def pick(self, numbers: Collection[int]) -> dict[int, BatchInfo]:
        """The epoch's batches with those numbers, as far as they exist."""

    def distant_batches(self, position: int) -> Iterator[BatchInfo]:
        """Once round the epoch, from half an epoch after that position. None, if that would run a sampler ahead."""
        return iter(())


def order_changed(saved: int, present: int | None) -> DataChanged:
    now = "ends before that position" if present is None else f"has {present:016x}"
    return DataChanged(
        f"This epoch's order is not the one that was saved: the state has the fingerprint {saved:016x}, and "
        f"the order made now {now}. The sampler, its seed, its weights or torch's shuffle has changed. Resume "
        "with the sampler and the torch version that saved the state, or from a state saved between epochs."
    )
