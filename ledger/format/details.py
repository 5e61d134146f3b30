"""What some batches need besides their row to be loaded again. It is JSON in the `details` table."""

from typing import Any, NamedTuple

import msgspec

from ledger.errors import LedgerError
from ledger.format.documents import Count
from ledger.format.frames import as_values

Mark = dict[str, int]
"""A hash for each field of a sample, from `ledger.samples.marks`."""


class GeneratorPlace(NamedTuple):
    """Where a random generator stood as a watched job began to load a batch. `ledger/randomness/places.py` reads it."""

    path: int
    """Which generator it is."""
    kind: str
    rest: bytes
    """Its state, but for the table of a Mersenne Twister."""
    words: int | None = None
    """The first two words of that table."""
    after: int | None = None
    """Those of an earlier table that the record has whole, and from which the generator has come there."""


class Details(msgspec.Struct, frozen=True, omit_defaults=True):
    """The names of these fields are the JSON's keys."""

    dataset_epoch: int | None = None
    """What the dataset's `set_epoch` had been given."""
    dropped: tuple[Count, ...] = ()
    """The places in `asked` of the samples that the loop did not receive."""
    asked: tuple[Count, ...] = ()
    """If some were dropped: all the indices that the dataset was asked for, with their positions and padding."""
    positions: tuple[Count, ...] = ()
    padding: Count = 0
    items: list[Any] | None = None
    """With `index_of`: what the sampler gave, as `ledger/plain_data.py` writes it. Empty if it cannot."""
    is_none: bool = False
    """Whether the batch was None."""
    untrained: bool = False
    """Whether the loop passed over the batch."""
    filtered: tuple[Count, ...] = ()
    """Those of `dropped` that were not None."""
    order: tuple[Count, ...] = ()
    """If `collate_fn` reordered the samples: for each index of the row, its place among them as they were asked for."""
    marked: tuple[Count, ...] = ()
    """In the first batches of a pass or an attempt: the first indices that were asked for."""
    marks: tuple[Mark, ...] = ()
    """One for each of those, or one for all if the dataset puts its batches together itself."""
    drew: bool = False
    """Whether loading them drew random numbers."""
    draws: dict[str, str] = {}
    """In the first batch of a pass or an attempt, the job's generators as a rank's own sampler found them."""
    places: tuple[GeneratorPlace, ...] = ()
    """In a watched job: the generators that loading drew from."""
    tables: tuple[bytes, ...] = ()
    """Now and then, their whole tables."""
    workers: tuple[Count, int] | None = None
    """In the first batch of a pass over a watched stream: how many there were, and what torch seeded them from."""
    prints: tuple[Count, ...] = ()
    """In the first batches of a launch's first passes: a hash of each sample of the row, as `as_print` packs it."""
    sources: tuple[str | None, ...] = ()
    """With `source_of=`: that of each sample of the row."""
    left_out: tuple[Count, ...] = ()
    """The indices that were drawn for this batch and have an excluded key. Padding has taken their places."""


CONTENT_SHIFT, LABEL_BITS, IS_LARGE = 17, 0x1FFFE, 1


def as_print(content: int, label: int, is_large: bool) -> int:
    """`content` is a hash of a sample's arrays and prose, and `label` one of its numbers and names.

    A sample that has only the latter is not large, and both hashes are then of those.
    """
    return content << CONTENT_SHIFT | label << 1 & LABEL_BITS | is_large


def encode(details: Details) -> bytes:
    return as_values(msgspec.json.encode(details))


def decode(text: str) -> Details:
    try:
        return msgspec.json.decode(text, type=Details)
    except msgspec.MsgspecError as error:
        raise LedgerError(f"The details of a batch are damaged: {error}. Restore the run from a copy.") from None
