"""Loading the samples of a dataset with indices again, batch by batch and under each batch's seeds."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

import numpy as np
from msgspec.structs import replace
from torch.utils.data import DataLoader

from ledger.errors import LedgerError
from ledger.format.extras import keys_in
from ledger.indexed.sample_check import Reload, marked_in
from ledger.loader.loader import LedgerLoader, key_finder_of, users_of
from ledger.loader.mixin import session_of
from ledger.loading.dataset_epoch import DatasetEpoch
from ledger.loading.users_loader import UsersLoader, examine
from ledger.loading.worker import Indexing, Request, request_for
from ledger.order.batches import BatchInfo, Shard, in_order
from ledger.order.cursor import Cursor
from ledger.reading.queries.cards import OTHER_CONTENT, Card, Delivery
from ledger.reading.scan.history import History
from ledger.replaying.recorded_steps import RecordedSteps
from ledger.replaying.replayed_dataset import attempt_with, check_is_latest
from ledger.samples.collating.dropping import without
from ledger.samples.key_of import KeyFinder, KeyOfArgument, encoded
from ledger.samples.keys import Keys, keys_of
from ledger.showing.leaves import Leaves
from ledger.showing.uncollated import SampleLoader, Wish


@contextmanager
def indexed_samples(history: History, data: Any, key_of: KeyOfArgument) -> Iterator["IndexedSamples"]:
    """From the user's dataset or loader, which is left as it was."""
    is_bare = not isinstance(data, DataLoader) and hasattr(data, "__len__") and hasattr(data, "__getitem__")
    is_ours = isinstance(data, LedgerLoader)
    users = users_of(data) if is_ours else examine(DataLoader(data) if is_bare else data)
    if users.is_stream:
        raise LedgerError(f"{history.path} was recorded from a dataset with indices, and this is a stream.")
    keys = session_of(data).setup.keys if is_ours else keys_of(users.plain.dataset, None)
    recorded = history.ancestors[-1].attempt.key_of
    finder = KeyFinder.of(key_of) or (key_finder_of(data) if is_ours else None)
    finder = finder or KeyFinder.of(recorded.field if recorded else None)
    with DatasetEpoch.kept(users.plain.dataset) as epoch, closing(SampleLoader(users.plain, epoch, finder)) as loader:
        yield IndexedSamples(history, users, keys, loader, knows_collate=not is_bare)


class IndexedSamples:
    """Finds each card's batch in the record, has it loaded, and checks it."""

    def __init__(
        self, history: History, users: UsersLoader, keys: Keys | None, loader: SampleLoader, knows_collate: bool
    ) -> None:
        self._history, self._users, self._keys = history, users, keys
        self._loader, self._knows_collate = loader, knows_collate
        self._fitting: set[int] = set()
        """The attempts that are known to have had this dataset."""
        self._has_other_samples: dict[int, bool] = {}
        """By attempt, for a dataset that comes without the `collate_fn` that a digest needs."""

    def load(self, cards: Sequence[Card]) -> Iterator[tuple[Card, Leaves]]:
        """The cards are of one batch, or of none."""
        dataset, where = self._users.plain.dataset, cards[0].delivery
        if where is None:
            check_is_latest(self._history, dataset, self._keys)
            return ((card, self._alone(card, card.index, self._users.lookup(False))) for card in cards)
        steps = RecordedSteps(self._history, where.step, where.step + 1, where.rank)
        try:
            if where.attempt not in self._fitting:
                attempt_with(steps, dataset, self._keys)
                self._fitting.add(where.attempt)
        except LedgerError as error:
            return self._of_earlier_dataset(cards, where, error)
        batches = steps.batches(steps.steps, Shard(0, 1))
        return self._of_batch(
            cards, next(batch for batch in batches if batch.recorded and batch.recorded.row.serial == where.serial)
        )

    def _of_batch(self, cards: Sequence[Card], batch: BatchInfo) -> Iterator[tuple[Card, Leaves]]:
        request = request_for(
            None, batch if self._knows_collate else replace(batch, facts=replace(batch.facts, digest=None))
        )
        lookup = self._users.lookup(batch.items is not None)
        samples = self._loader.load(Wish(request, lookup, wants_keys=batch.facts.keys is not None))
        keys = encoded(without(samples.keys, batch.facts.dropped))
        if keys and keys_in(keys) != keys_in(batch.facts.keys):
            raise LedgerError(
                f"That batch had the keys {list(keys_in(batch.facts.keys))!r:.200}, and this dataset gives "
                f"{list(keys_in(keys))!r:.200} at the same indices. Give the dataset as it was then."
            )
        places = in_order(without(range(len(request.items)), batch.facts.dropped), batch.facts.order)
        is_other = not self._knows_collate and self._differs_in_marks(cards[0], batch, lookup)
        for card in cards:
            place = places[card.delivery.place if card.delivery else 0]
            if samples.failure is not None:
                card.note = f"Its batch fails to load now ({samples.failure}), so this is the sample on its own."
                yield card, self._alone(card, request.items[place], lookup)
                continue
            if is_other:
                card.note = "The dataset's content differs from the recorded one: its order or a transform has changed."
            elif (
                batch.load_seed is None
                and request.generators is None
                and (samples.digest is None or samples.digest != batch.facts.digest)
            ):
                card.note = card.note or 'Recorded with seeding="off", so random transforms may differ.'
            elif samples.digest not in (None, batch.facts.digest):
                card.note = OTHER_CONTENT
            yield card, samples.leaves[place]

    def _differs_in_marks(self, card: Card, batch: BatchInfo, lookup: Indexing) -> bool:
        assert card.delivery is not None
        assert batch.recorded is not None
        where, row = card.delivery, batch.recorded.row
        if where.attempt not in self._has_other_samples:
            after = Cursor(step=row.step, batch=batch.number + 1, serial=row.serial + 1, passes=row.pass_number)
            [marked] = marked_in(self._history, self._history.snapshot.attempt(where.attempt), after, [row.rank])
            self._has_other_samples[where.attempt] = False
            with suppress(Exception):  # the cards say what fails to load
                found = Reload(self._users.plain.dataset, lookup, None, marked)() if marked else None
                self._has_other_samples[where.attempt] = found is not None
        return self._has_other_samples[where.attempt]

    def _of_earlier_dataset(
        self, cards: Sequence[Card], where: Delivery, misfit: LedgerError
    ) -> Iterator[tuple[Card, Leaves]]:
        """The run's latest dataset can stand in, for the samples that it still has."""
        datasets = self._history.datasets
        try:
            check_is_latest(self._history, self._users.plain.dataset, self._keys)
        except LedgerError:
            raise misfit from None
        then = np.array([card.index for card in cards], np.int64)
        now = datasets.translate(then, datasets.of(where.attempt), datasets.present).tolist()
        for card, index in zip(cards, now, strict=True):
            if index >= 0:
                card.note = f"The dataset has changed since that step, so this is index {index} of it, on its own."
                yield card, self._alone(card, index, self._users.lookup(False))
        if min(now) < 0:
            raise misfit

    def _alone(self, card: Card, item: Any, lookup: Indexing) -> Leaves:
        samples = self._loader.load(Wish(Request([item], seed=0), lookup))
        if samples.failure is not None:
            card.note = f"It fails to load. {samples.failure}."
        return samples.leaves[0] if samples.leaves else []
