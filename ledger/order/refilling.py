"""Taking samples out of a batch so that it keeps its size, and no other batch changes."""

import itertools
from collections.abc import Container

from msgspec.structs import replace

from ledger.order.batches import BatchInfo
from ledger.order.sequential import joined, part


def places_without(unwanted: Container[int], count: int, padding: int, spares: int) -> tuple[list[int], int] | None:
    """The places to make the batch from, and how many of them are padding. None if no sample is wanted.

    The places count through the batch's samples and then its spares. The wanted samples come first, and are repeated to
    fill the batch. Spares are used only if there are none.
    """
    wanted = [at for at in range(count) if at not in unwanted]
    if not (filling := wanted or [at for at in range(count, count + spares) if at not in unwanted]):
        return None
    return list(itertools.islice(itertools.cycle(filling), count)), count - sum(at < count - padding for at in wanted)


def refilled(batch: BatchInfo, unwanted: Container[int]) -> BatchInfo:
    count, spares = len(batch.indices), batch.spares
    found = places_without(unwanted, count, batch.padding, 0 if spares is None else len(spares.indices))
    assert found is not None
    taken = part(batch if spares is None else joined(batch, spares), found[0])
    left_out = (*batch.left_out, *(batch.indices.item(at) for at in range(count - batch.padding) if at in unwanted))
    return replace(batch, indices=taken.indices, items=taken.items, padding=found[1], left_out=left_out, spares=None)
