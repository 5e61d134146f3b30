"""The batches of a dataset with indices: each pass is one epoch of the sampler."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from ledger.errors import LedgerError
from ledger.indexed.rank_parts import RankParts
from ledger.indexed.setup import IndexedSetup
from ledger.order import seeds
from ledger.order.batches import BatchInfo, LoadFacts, Pacing
from ledger.order.cursor import Cursor, reordered
from ledger.plans.plan import Plan
from ledger.samplers.adapter import PassKey
from ledger.samples.key_of import encoded


class IndexedPlan(Plan):
    """Numbers and seeds the batches of the sampler's order."""

    def __init__(self, setup: IndexedSetup) -> None:
        self.check_dataset: Callable[[], None] | None = None
        """A load leaves this for the start of the resumed pass, since the loop may yet prepare its dataset."""
        self._setup, self._shufflings = setup, setup.shufflings

    def batches(self, start: Cursor) -> Iterator[BatchInfo]:
        if start.phase == "done":
            return iter(())
        if self.check_dataset is not None and start.phase == "under way":
            self.check_dataset()
        setup, self.check_dataset = self._setup, None
        self._shufflings.begin(start)
        adapter, key = setup.adapter, setup.key(start)
        order = adapter.order_for_new_pass(key) if start.phase == "fresh" else adapter.order(key)
        if start.order is not None:
            numbered: Iterator[tuple[int, BatchInfo]]
            numbered = ((batch.number, batch) for batch in reordered(order, start.order)[start.position :])
        else:
            fingerprint = start.fingerprint if start.phase == "under way" else None
            pacing = Pacing(start.batch, start.microbatch, setup.accumulate)
            numbered = enumerate(order.batches(start.position, fingerprint, pacing), start.batch)
        batches = setup.options.drawn_keys.batches(self._seeded(numbered, start), order, start.position)
        return batches if setup.parts is None else self._of_own_part(batches, key, setup.parts)

    def _of_own_part(self, batches: Iterator[BatchInfo], key: PassKey, parts: RankParts) -> Iterator[BatchInfo]:
        """What differs from rank to rank goes into the rows, since neither a state nor an attempt can hold it."""
        setup, adapter = self._setup, self._setup.adapter
        keys = setup.keys if parts.datasets_differ and setup.options.key_finder is None else None
        for given, batch in enumerate(batches):
            changes: dict[str, Any] = {}
            if keys is not None:
                changes["facts"] = LoadFacts(keys=encoded(keys.values.take(batch.indices).to_pylist()))
            if not given:
                changes["draws"], drew_from = adapter.draws(key)
                setup.tell_of_generators(drew_from, key.shuffling)
            yield replace(batch, **changes) if changes else batch

    def _seeded(self, numbered: Iterable[tuple[int, BatchInfo]], start: Cursor) -> Iterator[BatchInfo]:
        setup = self._setup
        epoch, seeding = start.epoch, setup.options.seeding
        # An epoch that comes again gets new augmentation, as from the plain loader. `set_order` repeats its batches.
        is_repeat = start.epochs_back and start.order is None
        seed = seeds.derive(setup.seed, seeds.REPEAT, start.passes) if is_repeat else setup.seed
        load_seed = seeds.derive(seed, seeds.EPOCH, epoch) if seeding == "sample" else None
        for number, batch in numbered:
            if seeding == "batch":
                load_seed = seeds.derive(seed, seeds.BATCH, epoch, batch.positions.item(0))
            yield replace(batch, number=number, load_seed=load_seed, per_sample=seeding == "sample")

    def batches_left(self, start: Cursor) -> int:
        if start.order is not None:
            return sum(1 for _ in self.batches(start))
        setup = self._setup
        order = setup.order_at(start) if start.batch else None
        last = order.pick({start.batch - 1}).get(start.batch - 1) if order and not setup.adapted_at(start) else None
        if order is None or (last is not None and last.end == start.position):  # one shape all through the epoch
            return max(0, (self._setup.length_at(start) or 0) - start.batch)
        return sum(1 for _ in order.batches(start.position))

    def preview(self, cursor: Cursor) -> Iterator[BatchInfo]:
        self._setup.check_unchanged()
        adapter = self._setup.coming_adapter()  # its order needs it for as long as it is read
        order = adapter.preview(self._setup.epoch_key(cursor))
        yield from self._setup.options.drawn_keys.batches(self._seeded(enumerate(order.batches()), cursor), order, 0)

    def length(self, cursor: Cursor, with_exclusions: bool = True) -> int | None:
        setup = self._setup
        adapter = setup.coming_adapter() if with_exclusions else setup.adapter.without_exclusions()
        return adapter.length(setup.epoch_key(cursor))

    def is_at_end(self, cursor: Cursor) -> bool:
        order = self._setup.order_at(cursor)
        return cursor.order is None and order.fingerprint_at(cursor.position) is None

    def check_batch_numbers(self, numbers: Sequence[int], cursor: Cursor) -> None:
        count = self._setup.length_at(cursor)
        if not numbers or (count is not None and self._setup.adapter.each_once and max(numbers) >= count):
            found = f"batch {max(numbers)}" if numbers else "no batch"
            raise LedgerError(f"set_order names {found}, and an epoch has {count} batches, numbered from 0.")
