"""Making and reading what `state_dict` returns, and the checks that need nothing but the state."""

import operator
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from ledger.errors import LIMIT, DataChanged, LedgerError
from ledger.format import documents
from ledger.format.states import BatchLayout, SavedPosition, State
from ledger.order.position import Position

KEY = "ledger"
_REMEDY = "Load the state from a sound checkpoint."
_SAME_DATASET = "Use the dataset that was recorded (exclude= leaves samples out), or start a new run."
_SAVED_NAMES = {"offset": "position", "microbatch": "micro", "batches_skipped": "skips", "steps_to_skip": "skip"}
"""The fields of a `Position` that have another name in a state."""


def saved_position(position: Position) -> SavedPosition:
    values = msgspec.to_builtins(position)
    return msgspec.convert({_SAVED_NAMES.get(name, name): value for name, value in values.items()}, SavedPosition)


def position_of(state: State) -> Position:
    return position_from(state.place)


def position_from(place: SavedPosition) -> Position:
    values = msgspec.to_builtins(place)
    return msgspec.convert(
        {name: values[_SAVED_NAMES.get(name, name)] for name in Position.__struct_fields__}, Position
    )


def encode(state: State) -> dict[str, str]:
    # torch.distributed.checkpoint loads by the keys and lengths of a fresh state. One string always fits.
    return {KEY: documents.encode(state, state.version).decode()}


def decode(mapping: Any) -> State:
    text = mapping.get(KEY) if isinstance(mapping, Mapping) else None
    if not isinstance(text, str):
        found = f"the keys {list(mapping)[:8]!r:.200}" if isinstance(mapping, Mapping) else f"{mapping!r:.60}"
        raise LedgerError(
            f"This is not a ledger's state: that has a string under the key {KEY!r}, and here is {found}. "
            "Pass what loader.state_dict() returned. For a job that began without the ledger, call loader.start_at."
        )
    state = documents.decode(text, State, "The state", _REMEDY)
    place = state.place
    numbers = [value for field in fields(place) if isinstance(value := getattr(place, field.name), int)]
    numbers.remove(place.fingerprint)
    orders = [order for order in (place.order, place.next_order) if order]
    numbers += [number for order in orders for number in (*order.batches, order.epoch or 0)]
    if not all(0 <= number < LIMIT for number in numbers) or not all(order.batches for order in orders):
        raise LedgerError(f"The state is damaged: its place in the run is out of range. {_REMEDY}")
    return state


def check(saved: State, present: State) -> None:
    """Raise unless the loader that `present` describes can go on from `saved`."""
    if saved.replay != present.replay:
        was, now = (f"a replay of {one.replay}" if one.replay else "a recording" for one in (saved, present))
        raise LedgerError(f"The state is that of {was}, and this loader is {now}. Load it where it came from.")
    if bool(saved.stream) != bool(present.stream):
        was, now = ("a stream" if one.stream else "a dataset with indices" for one in (saved, present))
        raise LedgerError(f"The state is that of {was}, and this loader has {now}. To change over, call start_at.")
    check_dataset(_fingerprint(saved), _fingerprint(present))
    _check_layout(position_of(saved), saved.shape, present.shape)


class DatasetFingerprint(NamedTuple):
    """What tells one dataset from another."""

    length: int
    keys: str | None
    subset: str | None
    rows: tuple[str, str] | None


def _fingerprint(state: State) -> DatasetFingerprint:
    return DatasetFingerprint(state.dataset_length, state.keys, state.subset, state.rows or None)


def is_other_dataset(saved: State, present: State) -> bool:
    try:
        check_dataset(_fingerprint(saved), _fingerprint(present))
    except DataChanged:
        return True
    return False


def doubts(recorded: DatasetFingerprint, present: DatasetFingerprint) -> Iterator[str]:
    """Warnings about a dataset that `check_dataset` has let pass."""
    if recorded.rows and present.rows and recorded.rows[1] != present.rows[1] and not (recorded.keys and present.keys):
        yield (
            "The dataset's rows are not stored as they were when it was recorded. If they are in another order, as "
            "after shuffle() with another seed and then map(), the recorded indices name other samples. Use the seed "
            "that it had, or pass keys= with an id for each row, to have that checked."
        )


def check_length(recorded: int, present: int) -> None:
    if recorded != present:
        raise DataChanged(f"The dataset had {recorded} samples, and now has {present}. {_SAME_DATASET}")


def check_dataset(recorded: DatasetFingerprint, present: DatasetFingerprint) -> None:
    remedy = _SAME_DATASET
    check_length(recorded.length, present.length)
    if recorded.keys and present.keys and recorded.keys != present.keys:
        raise DataChanged(
            f"The dataset's keys had the fingerprint {recorded.keys}, and now have {present.keys}: it has other "
            f"samples, or the same in another order. {remedy}"
        )
    keys_vouch = recorded.keys and present.keys
    if recorded.subset and present.subset and recorded.subset != present.subset and not keys_vouch:
        raise DataChanged(
            f"The dataset is a Subset whose indices had the fingerprint {recorded.subset}, and now have "
            f"{present.subset}. Seed what picks them, such as random_split or shuffle. {remedy}"
        )
    if recorded.rows and present.rows and all(map(operator.ne, recorded.rows, present.rows)) and not keys_vouch:
        raise DataChanged(
            f"The dataset's rows were picked in an order with the fingerprint {recorded.rows[0]}, and now in one with "
            f"{present.rows[0]}. Give shuffle and train_test_split the seed that they had. {remedy}"
        )


def _check_layout(position: Position, saved: BatchLayout, present: BatchLayout) -> None:
    same = saved.batching() == present.batching()
    both = f"The state was saved on {saved.batching()}, and this job has {present.batching()}."
    ordered = position.next_order or (position.order and position.phase != "done")
    if ordered and not (same and saved.excluded == present.excluded):
        changed = "The state was saved with another exclude=." if same else both
        raise LedgerError(
            f"{changed} The batch numbers of its set_order would name other samples. "
            "Finish that pass on the saved shape."
        )
    if position.phase == "under way" and (saved.splits_itself or present.splits_itself):
        if not same:
            raise DataChanged(
                f"{both} A sampler that splits itself cannot be split anew in the middle of an epoch. Finish "
                "the epoch on the saved shape, or resume from a state saved between epochs."
            )
        if saved.splits_itself != present.splits_itself:
            was, now = ("split itself", "is split") if saved.splits_itself else ("was split", "splits itself")
            raise DataChanged(f"The saved sampler {was}, and this one {now}. Finish the epoch as it began.")


def on_shape(position: Position, saved: BatchLayout, present: BatchLayout) -> Position:
    """A step is not made of two shapes, so one that is open is closed."""
    is_same = (saved.batching(), saved.accumulate) == (present.batching(), present.accumulate)
    return position if is_same or not position.microbatch else replace(position, step=position.step + 1, microbatch=0)


def other_step_count(saved: State, present: State) -> Iterator[str]:
    steps = saved.steps_per_epoch, present.steps_per_epoch
    if None not in steps and steps[0] != steps[1]:
        yield f"An epoch had {steps[0]} steps, and now has {steps[1]}. Check any schedule that counts on it."


def changes(saved: State, present: State) -> Iterator[str]:
    """A warning for each difference that a resume allows, and that the user may not have meant."""
    yield from other_step_count(saved, present)
    if saved.sampler != present.sampler and saved.place.phase != "under way":
        yield f"The sampler was {saved.sampler}, and now is {present.sampler}. The coming epochs follow the new one."
    yield from doubts(*map(_fingerprint, (saved, present)))
    if saved.keys and not present.keys:
        yield "The state was saved with keys, and this loader has none, so a reordered dataset would go unnoticed."
