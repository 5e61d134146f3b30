"""Showing a text once: a later card that has it too gets a link to the first."""

from collections.abc import Sequence

from ledger.reading.queries.cards import Card, Part

_SHORT = 40
"""A shorter field, such as a label, stays beside what differs. Many samples have the same."""


def link_repeats(cards: Sequence[Card]) -> None:
    firsts: dict[object, Card] = {}

    def earlier(content: object, card: Card) -> Card | None:
        first = firsts.setdefault(content, card)
        return None if first is card else first

    def linked(part: Part, card: Card) -> Part:
        first = earlier((part.text, part.note), card) if len(part.text) > _SHORT else None
        return part if first is None else Part(part.name, shown_in=first.anchor)

    for number, card in enumerate(cards):
        card.anchor = f"sample-{number}"
        is_text = bool(card.parts) and not any(part.picture for part in card.parts)
        first = earlier((card.index, *card.keys, *card.parts), card) if is_text else None
        card.parts = [linked(part, card) for part in card.parts] if first is None else [Part("", shown_in=first.anchor)]
