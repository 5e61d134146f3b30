"""What loading has shown about a batch, on its way into the record or held against it."""

from msgspec.structs import replace

from ledger.errors import LedgerError
from ledger.format.extras import decode_keys, flattened, keys_in
from ledger.order.batches import BatchInfo, LoadFacts, Recorded
from ledger.order.refilling import refilled
from ledger.samples.collating.dropping import without
from ledger.samples.key_of import encoded


def with_facts(batch: BatchInfo, facts: LoadFacts) -> BatchInfo:
    """The batch with what loading has shown. In a replay, that is held against the record."""
    if batch.recorded is not None:
        _compare(batch, batch.recorded, facts)
    if facts.unwanted:
        batch = refilled(batch, facts.unwanted)
    if batch.facts.keys and not facts.keys:
        facts = replace(facts, keys=_planned_keys_left(batch, facts))
    return replace(batch, facts=facts)


def _compare(batch: BatchInfo, recorded: Recorded, facts: LoadFacts) -> None:
    row, then = recorded.row, batch.facts
    if recorded.repeats_loading and (lost := sorted(set(facts.dropped) - {*facts.filtered, *then.dropped})):
        raise LedgerError(
            f"Step {row.step} of rank {row.rank} had the sample {batch.indices[lost[0]]}, which is now None. "
            "Replay with the data as it was."
        )
    if facts.keys and then.keys and not _has_recorded_keys(batch, facts):
        raise LedgerError(
            f"Step {row.step} of rank {row.rank} had the keys {keys_in(then.keys)!r:.200}, and its samples now "
            f"have {keys_in(facts.keys)!r:.200}. Replay with the data as it was."
        )
    if then.digest is not None and facts.digest not in (then.digest, None):
        raise LedgerError(
            f"Step {row.step} of rank {row.rank} was recorded with the digest {then.digest:x}, and its batch now "
            f"has {facts.digest:x}. {_why_it_differs(batch, recorded.threads)} Replay with the data as it was, or pass "
            "exact=False to get the samples at those indices as they load now."
        )


def _keys_by_place(keys: bytes | None, dropped: tuple[int, ...], count: int) -> dict[int, list[str]]:
    found = zip(without(range(count), dropped), decode_keys(keys or b"[]"), strict=False)
    return {place: [name for name in flattened([key]) if name is not None] for place, key in found}


def _has_recorded_keys(batch: BatchInfo, facts: LoadFacts) -> bool:
    """`collate_fn` may drop other samples than it did, so those count that the batch has had both times."""
    then, now = (_keys_by_place(side.keys, side.dropped, len(batch.indices)) for side in (batch.facts, facts))
    return all(then[place] == now[place] for place in then.keys() & now.keys())


def _planned_keys_left(batch: BatchInfo, facts: LoadFacts) -> bytes | None:
    """Where loading does not find the keys itself: those of the record or of `keys=`, for the samples that came."""
    if facts.dropped == batch.facts.dropped or batch.facts.keys is None:
        return batch.facts.keys
    places = range(len(batch.indices))
    keys = dict(zip(without(places, batch.facts.dropped), decode_keys(batch.facts.keys), strict=False))
    return encoded([keys.get(place) for place in without(places, facts.dropped)])


def _why_it_differs(batch: BatchInfo, threads: int) -> str:
    changed = f"One of the samples {batch.indices.tolist()} has changed, or a transform."
    if batch.recorded is not None and batch.recorded.generators is not None:
        return f"{changed} Or loading depends on more than the generators, such as on the samples before it."
    if batch.load_seed is None:
        return f'{changed} Or a transform is random, which a run with seeding="off" cannot repeat.'
    rounding = f" Torch may also round otherwise in a worker than on the job's {threads} threads: use no workers."
    return (
        f"{changed} Or loading draws from a generator that the ledger does not seed, or from which another thread of "
        f"the job drew meanwhile.{rounding * (threads > 1)}"
    )
