"""Loading the samples of a dataset with indices again, batch by batch and under each batch's seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace
from torch.utils.data import DataLoader

from ledger.errors import LedgerError
from ledger.loader import checkpoint
from ledger.loader.loader import LedgerLoader, users_of
from ledger.loader.mixin import session_of
from ledger.loader.recorded_steps import RecordedSteps
from ledger.loader.replayed_dataset import attempt_with
from ledger.loader.users_loader import examine
from ledger.order.batches import Shard
from ledger.reading.cards import Card
from ledger.reading.history import History
from ledger.samples.dataset_epoch import DatasetEpoch
from ledger.samples.digest import digest_of
from ledger.samples.dropping import without
from ledger.samples.keys import keys_of
from ledger.samples.loading import BatchDataset, Request, request_for
from ledger.showing.leaves import Leaves, leaves_of, rows_of
from ledger.showing.named import described


@dataclass
class _Uncollated(BatchDataset):
    """Gives each sample's leaves in place of the batch. With `checks`, it notes the batch's digest too."""

    checks: bool = False
    digest: int | None = field(default=None, init=False)

    def _collated(self, samples: Any, request: Request) -> tuple[list[Leaves], tuple[int, ...], None]:
        count, dropped = len(request.items), tuple(request.repeats[1]) if request.repeats else ()
        if self.lookup == "one" or (isinstance(samples, list) and len(samples) == count and self.lookup == "each"):
            leaves = [leaves_of(one) for one in without([samples] if self.lookup == "one" else samples, dropped)]
        else:
            leaves = rows_of(samples, count)
        self.digest = digest_of(super()._collated(samples, request)[0]) if self.checks else None
        return leaves, (), None


class IndexedSamples:
    """The user's dataset, with its loader if that was given."""

    def __init__(self, history: History, data: Any) -> None:
        is_bare = not isinstance(data, DataLoader) and hasattr(data, "__len__") and (hasattr(data, "__getitem__"))
        self._history, self._knows_collate = history, not is_bare
        self._users = (
            users_of(data) if isinstance(data, LedgerLoader) else examine(DataLoader(data) if is_bare else data)
        )
        if self._users.is_stream:
            raise LedgerError(f"{history.path} was recorded from a dataset with indices, and this is a stream.")
        self._dataset: Any = self._users.plain.dataset
        self._keys = session_of(data).plan.keys if isinstance(data, LedgerLoader) else keys_of(self._dataset, None)
        self._fitting: set[int] = set()

    def load(self, cards: Sequence[Card]) -> Iterator[tuple[Card, Leaves]]:
        """The cards are of one batch, or of none."""
        epoch = DatasetEpoch.of(self._dataset)
        had = epoch.now() if epoch else None
        try:
            yield from self._load(cards, epoch)
        finally:
            if epoch is not None:  # a job may be training on this dataset
                epoch.put_in(had)
                epoch.stop()

    def _load(self, cards: Sequence[Card], epoch: DatasetEpoch | None) -> Iterator[tuple[Card, Leaves]]:
        plain, where = self._users.plain, cards[0].delivery
        if where is None:
            checkpoint.check_length(self._history.dataset_length, len(self._dataset))
            source = _Uncollated(self._dataset, plain.collate_fn, self._users.lookup(False), epoch)
            for card in cards:
                yield card, _alone(source, card, card.index)
            return
        steps = RecordedSteps(self._history, where.step, where.step + 1, where.rank)
        if where.attempt not in self._fitting:
            attempt_with(steps, self._dataset, self._keys)
            self._fitting.add(where.attempt)
        batch = next(
            one
            for one in steps.batches(steps.steps, Shard(0, 1))
            if one.recorded and one.recorded.serial == where.serial
        )
        source = _Uncollated(self._dataset, plain.collate_fn, self._users.lookup(batch.items is not None), epoch)
        source.checks = self._knows_collate and batch.digest is not None
        request = replace(request_for(False, batch), hashed=False)
        try:
            leaves = source[request][0]
        except Exception as error:
            items = without(request.items, tuple(batch.dropped))
            for card in cards:
                card.note = f"Its batch fails to load now ({described(error)}), so this is the sample on its own."
                yield card, _alone(source, card, items[card.delivery.place if card.delivery else 0])
            return
        for card in cards:
            if source.checks and source.digest != batch.digest:
                card.note = "The batch's content differs from the recorded one: the data or a transform has changed."
            elif batch.load_seed is None:
                card.note = card.note or 'Recorded with seeding="off", so random transforms may differ.'
            yield card, leaves[card.delivery.place if card.delivery else 0]


def _alone(source: _Uncollated, card: Card, item: Any) -> Leaves:
    source.checks = False
    try:
        return list(source[Request([item], seed=0)][0][0])
    except Exception as error:
        card.note = f"It fails to load. {described(error)}."
        return []
