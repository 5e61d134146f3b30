"""`load_state_dict`: every rank checks the state, and only then does rank 0 write the new attempt."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

from ledger.errors import LedgerError
from ledger.format.attempts import Parent
from ledger.loader import self_split
from ledger.loader.checkpoint import DatasetFingerprint, State, check_dataset, check_shape, pack, unpack
from ledger.order.batches import Order, order_changed
from ledger.order.position import Position, reordered
from ledger.order.sequential import SelfSplitOrder
from ledger.recording.recording import Recording
from ledger.recording.startup import require_same

UNCHECKED = (
    "The sampler splits itself, and this run has no record of the batches before the state, so its order "
    "could not be checked. The resume is exact only if the sampler gives what it gave then."
)
_FLUSH_SECONDS = 10.0


class Resumed(NamedTuple):
    state: State
    place: Position
    seed: int
    attempt: tuple[int, str]
    unchecked: bool


def read(mapping: Any, present: State) -> State:
    """The state, if it fits the loader that `present` describes."""
    state = unpack(mapping)
    if state.replay != present.replay:
        was, now = (f"a replay of {one.replay}" if one.replay else "a recording" for one in (state, present))
        raise LedgerError(f"The state is that of {was}, and this loader is {now}. Load it where it came from.")
    check_dataset(*(DatasetFingerprint(one.dataset_length, one.keys, one.subset) for one in (state, present)))
    check_shape(state, present.shape)
    return state


def parent_of(job: Recording, state: State) -> Parent | None:
    """On rank 0."""
    if (origin := state.origin) is None:
        return None
    attempt = origin.attempt if job.knows(origin.run_id, origin.attempt, origin.attempt_id) else None
    return Parent(origin.run_id, attempt, state.place.step, state.place.serial, state.place.skips)


def fingerprint(state: State) -> str:
    return xxh3_64_hexdigest(repr(pack(state)).encode())


def agree(job: Recording, mapping: Any, present: State, order_of: Callable[[int, int], Order], used: bool) -> Resumed:
    state, place, seed = present, present.place, job.seed

    def offer() -> dict[str, Any]:
        nonlocal state, place, seed
        state = read(mapping, present)
        place, seed = state.place.copy(), job.seed if state.seed is None else state.seed
        saved, shape = state.shape, present.shape
        if place.micro and (saved.batching(), saved.accumulate) != (shape.batching(), shape.accumulate):
            place.step, place.micro = place.step + 1, 0  # a step is not made of two shapes
        recent = _check_order(place, lambda epoch: order_of(epoch, seed)) if place.phase == "under way" else []
        if recent:
            job.gather.flush(min(_FLUSH_SECONDS, job.coordinator.seconds / 2))
        return {"state": fingerprint(state), "used": used, "rank": job.shard.rank, "recent": recent}

    def decide(offers: list[dict[str, Any]]) -> tuple[tuple[int, str], bool]:
        require_same("state", [one["state"] for one in offers])
        parent = parent_of(job, state)
        unchecked = bool(offers[0]["recent"])
        if unchecked and parent and parent.attempt is not None:
            unchecked = not self_split.compare(job.directory, parent.attempt, state.place, offers)
        facts = {"first_step": place.step, "first_serial": place.serial, "seed": seed}
        return job.write_branch(any(one["used"] for one in offers), parent, **facts), unchecked

    (number, attempt_id), unchecked = job.coordinator.gather_and_decide("load_state_dict", offer, decide)
    return Resumed(state, place, seed, (number, attempt_id), unchecked)


def _check_order(place: Position, order_of: Callable[[int], Order]) -> list[tuple[int, list[int]]]:
    """Raise if the order is not the saved one. Returns what only the record can vouch for."""
    wanted = place.order
    order = order_of(place.epoch if wanted is None or wanted.epoch is None else wanted.epoch)
    if wanted is None:
        order.check(place.position, place.fingerprint)
    elif (made := reordered(order, wanted)[0].fingerprint) != place.fingerprint:
        raise order_changed(place.fingerprint, made)
    if not isinstance(order, SelfSplitOrder):
        return []
    numbers = range(place.position) if wanted is None else set(wanted.batches[: place.position])
    draws = itertools.islice(order.unfiltered(0, trial=True), max(numbers, default=0) + 1)
    return self_split.recent((number, draw) for number, draw in enumerate(draws) if number in numbers)
