"""Giving cards their content."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from ledger.errors import LedgerError, warn
from ledger.randomness import generators
from ledger.reading.queries.cards import Card
from ledger.reading.scan.history import History
from ledger.samples.key_of import KeyOfArgument
from ledger.showing.drawing import Drawing
from ledger.showing.indexed import IndexedSamples, indexed_samples
from ledger.showing.named import maker_of
from ledger.showing.streamed import StreamedSamples

_MOST_KEYS, _LONGEST_KEY = 16, 200


def fill(history: History, data: Any, key_of: KeyOfArgument, drawing: Drawing, cards: Sequence[Card]) -> None:
    """Where the data fits only some of the cards, as after a change of the dataset, the others say why it does not."""
    groups: dict[object, list[Card]] = defaultdict(list)
    for card in cards:
        where = card.delivery
        if where is not None or card.index is not None:
            together = where and (where.attempt, where.rank, where.epoch if history.is_stream else where.serial)
            groups[together].append(card)
    errors = list[LedgerError]()
    with ExitStack() as stack:
        stack.callback(generators.restore_rng, generators.save_rng())
        source: StreamedSamples | IndexedSamples
        if history.is_stream:
            source = StreamedSamples(history, data, key_of)
        else:
            source = stack.enter_context(indexed_samples(history, maker_of(data)(0, 1), key_of))
        for group in groups.values():
            try:
                for card, leaves in source.load(group):
                    card.parts = drawing.parts([leaf for leaf in leaves if not _is_key(leaf[1], card)])
            except LedgerError as error:
                errors.append(error)
                for card in group:
                    card.note = card.note if card.parts else f"Not shown. {str(error)[:600]}"
    if errors and len(errors) == len(groups):
        raise errors[0]
    if errors:
        warn(f"Some samples are not shown. {errors[0]}")


def _is_key(value: Any, card: Card) -> bool:
    """The card's heading has those already."""
    return isinstance(value, str) and len(value) <= _LONGEST_KEY and value in card.keys[:_MOST_KEYS]
