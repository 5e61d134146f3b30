"""Loading the samples of a stream again, by a replay of one rank's steps."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from ledger.errors import LedgerError
from ledger.format.attempts import Attempt
from ledger.loader.loader import LedgerLoader, key_finder_of, users_of
from ledger.loader.making import replay_of
from ledger.loader.stream_loader import has_other_content, stream_of
from ledger.loading.dataset_epoch import DatasetEpoch
from ledger.loading.users_loader import examine
from ledger.reading.queries.cards import OTHER_CONTENT, Card, Delivery
from ledger.reading.scan.history import History
from ledger.samples.key_of import KeyOfArgument
from ledger.showing.leaves import Leaves, leaves_of, rows_of
from ledger.showing.named import described, maker_of

_KEPT_SETTINGS = "collate_fn", "worker_init_fn", "multiprocessing_context", "generator", "num_workers", "timeout"


class StreamedSamples:
    """`data` is what the run was recorded from, or a function that makes it."""

    def __init__(self, history: History, data: Any, key_of: KeyOfArgument) -> None:
        self._history, self._data, self._key_of = history, data, key_of

    def load(self, cards: Sequence[Card]) -> Iterator[tuple[Card, Leaves]]:
        """The cards are of one rank in one epoch of one attempt, which is read once."""
        if not (places := [card.delivery for card in cards if card.delivery]):
            return iter(())
        attempt = self._history.snapshot.attempt(places[0].attempt)
        make = partial(maker_of(self._data), places[0].rank, attempt.world_size)
        if not _may_give_batches(self._data, attempt):
            return self._loaded(make(), attempt, cards, places)
        # Only a call tells a function of batches from one that makes such a function, and a call would move it on.
        try:
            return iter(list(self._loaded(self._data, attempt, cards, places)))
        except LedgerError:
            if not callable(made := make()):
                raise
        return self._loaded(made, attempt, cards, places)

    def _loaded(
        self, data: Any, attempt: Attempt, cards: Sequence[Card], places: list[Delivery]
    ) -> Iterator[tuple[Card, Leaves]]:
        try:
            yield from self._replayed(data, attempt, cards, places)
        except Exception as error:
            cause = (
                str(error) if isinstance(error, LedgerError) else f"Reading the stream has failed: {described(error)}."
            )
            lacks_collate = _is_bare(data, attempt) and _needs_batches(attempt, self._history.records_keys)
            raise LedgerError(cause + " If the job had a collate_fn, give its loader." * lacks_collate) from error

    def _replayed(
        self, data: Any, attempt: Attempt, cards: Sequence[Card], places: list[Delivery]
    ) -> Iterator[tuple[Card, Leaves]]:
        by_batch = defaultdict(list)
        for card, where in zip(cards, places, strict=True):
            by_batch[where.epoch, where.step, where.batch].append((card, where.place))
        steps = [where.step for where in places]
        finder = key_finder_of(data) if isinstance(data, LedgerLoader) else None
        key_of = self._key_of or (finder.given if finder else None)
        plain = _plain(data, attempt, self._history.records_keys)
        has_keys = self._history.records_keys
        loader = replay_of(plain, self._history, min(steps), max(steps) + 1, places[0].rank, None, key_of, not has_keys)
        stream, knows_collate = stream_of(loader), getattr(plain, "collate_fn", None) is not _unknown_batch
        assert stream is not None
        assert attempt.stream is not None
        if (earlier := stream_of(data)) is not None:
            stream.share_baseline(earlier)
        if not attempt.stream.is_dispatched:  # a dispatcher deals out rows of the collated batch
            stream.instead_of_batch = _each if attempt.batch_size else _one_or_rows
        # A job may be training on this dataset. Its `set_epoch` can reset what it holds, so that is called first.
        with stream.left_as_found(), DatasetEpoch.kept(stream.dataset), loader:
            for batch in loader.forever():
                current = loader.current
                assert current is not None
                if wanted := by_batch.get((current.epoch, current.step, current.batch)):
                    leaves = rows_of(batch, len(current.indices)) if attempt.stream.is_dispatched else batch
                    for card, place in wanted:
                        card.note = OTHER_CONTENT if knows_collate and has_other_content(loader) else card.note
                        yield card, leaves[place]


def _may_give_batches(data: Any, attempt: Attempt) -> bool:
    """Whether it is a function, and the attempt was recorded from one."""
    kinds = "function", "method", "partial", type(data).__name__
    return callable(data) and not isinstance(data, type) and attempt.sampler.removeprefix("a stream from ") in kinds


def _each(samples: list[Any], count: int) -> list[Leaves]:
    return [leaves_of(sample) for sample in samples]


def _one_or_rows(item: Any, count: int) -> list[Leaves]:
    """With `batch_size=None`, an item is a batch if it has several keys."""
    if callable(item):
        raise LedgerError("The function gives another function, and no batch.")
    return rows_of(item, count) if count > 1 else [leaves_of(item)]


def _is_bare(data: Any, attempt: Attempt) -> bool:
    """Whether it is a dataset without the loader that batched it."""
    return isinstance(data, IterableDataset) and not isinstance(data, DataLoader) and bool(attempt.batch_size)


def _needs_batches(attempt: Attempt, has_keys: bool) -> bool:
    """Whether the record is checked by the content of collated batches, or deals out their rows."""
    return attempt.digest or not has_keys or bool(attempt.stream and attempt.stream.is_dispatched)


def _plain(data: Any, attempt: Attempt, has_keys: bool) -> Any:
    """Without a subclass or a wrapper, which would expect collated batches."""
    if _is_bare(data, attempt):
        return DataLoader(
            data, attempt.batch_size, collate_fn=None if _needs_batches(attempt, has_keys) else _unknown_batch
        )
    users = users_of(data) if isinstance(data, LedgerLoader) else examine(data)
    if not users.is_stream:
        raise LedgerError(
            "The run was recorded from a stream, and this is none. Give the IterableDataset or its loader."
        )
    if users.is_bare:
        return users.outer
    plain = users.plain
    return DataLoader(plain.dataset, plain.batch_size, **{name: getattr(plain, name) for name in _KEPT_SETTINGS})


def _unknown_batch(samples: list[Any]) -> object:
    """Stands for the `collate_fn` that the job had. It has no hash, so no content is held against the record."""
    return object()
