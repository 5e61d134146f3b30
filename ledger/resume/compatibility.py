"""Whether a loader can go on from a state, as far as the state alone can tell, and what it should warn of."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ledger.errors import DataChanged, LedgerError
from ledger.format.states import BatchLayout, State
from ledger.order.cursor import Cursor
from ledger.resume.checkpoint import cursor_of

_SAME_DATASET = "Use the dataset that was recorded (exclude= leaves samples out), or start a new run."


def check(saved: State, present: State) -> None:
    """Raise unless the loader that `present` describes can go on from `saved`."""
    if saved.replay != present.replay:
        was, now = (f"a replay of {state.replay}" if state.replay else "a recording" for state in (saved, present))
        raise LedgerError(f"The state is that of {was}, and this loader is {now}. Load it where it came from.")
    if bool(saved.stream) != bool(present.stream):
        was, now = ("a stream" if state.stream else "a dataset with indices" for state in (saved, present))
        raise LedgerError(f"The state is that of {was}, and this loader has {now}. To change over, call start_at.")
    _check_data(saved, present)
    _check_layout(cursor_of(saved), saved.shape, present.shape)


def _check_data(saved: State, present: State) -> None:
    """Other ranks have other parts, which is no matter between two epochs."""
    if not (saved.parts or present.parts):
        check_dataset(_fingerprint(saved), _fingerprint(present))
    elif saved.parts != present.parts and saved.shape.world_size == present.shape.world_size:
        was, now = (state.parts or "that of one dataset" for state in (saved, present))
        raise DataChanged(
            f"The ranks' own datasets had the fingerprint {was}, and now have {now}: their lengths or their keys "
            f"differ. {_SAME_DATASET}"
        )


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
        _check_data(saved, present)
    except DataChanged:
        return True
    return False


def check_length(recorded: int, present: int) -> None:
    if recorded != present:
        raise DataChanged(f"The dataset had {recorded} samples, and now has {present}. {_SAME_DATASET}")


def check_dataset(recorded: DatasetFingerprint, present: DatasetFingerprint) -> None:
    """Raise `DataChanged` unless the two are the same dataset, as far as their fingerprints show."""
    check_length(recorded.length, present.length)
    if recorded.keys and present.keys and recorded.keys != present.keys:
        raise DataChanged(
            f"The dataset's keys had the fingerprint {recorded.keys}, and now have {present.keys}: it has other "
            f"samples, or the same in another order. {_SAME_DATASET}"
        )
    keys_vouch = recorded.keys and present.keys
    if recorded.subset and present.subset and recorded.subset != present.subset and not keys_vouch:
        raise DataChanged(
            f"The dataset is a Subset whose indices had the fingerprint {recorded.subset}, and now have "
            f"{present.subset}. Seed what picks them, such as random_split or shuffle. {_SAME_DATASET}"
        )
    if recorded.rows and present.rows and all(map(operator.ne, recorded.rows, present.rows)) and not keys_vouch:
        raise DataChanged(
            f"The dataset's rows were picked in an order with the fingerprint {recorded.rows[0]}, and now in one with "
            f"{present.rows[0]}. Give shuffle and train_test_split the seed that they had. {_SAME_DATASET}"
        )


def _check_layout(cursor: Cursor, saved: BatchLayout, present: BatchLayout) -> None:
    """Raise if the rest of the saved epoch cannot be cut into batches in the present way."""
    same = saved.batching() == present.batching()
    both = f"The state was saved on {saved.batching()}, and this job has {present.batching()}."
    ordered = cursor.next_order or (cursor.order and cursor.phase != "done")
    if ordered and not (same and saved.excluded == present.excluded):
        changed = "The state was saved with another exclude=." if same else both
        raise LedgerError(
            f"{changed} The batch numbers of its set_order would name other samples. "
            "Finish that pass on the saved shape."
        )
    if cursor.phase == "under way" and (saved.splits_itself or present.splits_itself):
        if not same:
            raise DataChanged(
                f"{both} A sampler that splits itself cannot be split anew in the middle of an epoch. Finish "
                "the epoch on the saved shape, or resume from a state saved between epochs."
            )
        if saved.splits_itself != present.splits_itself:
            was, now = ("split itself", "is split") if saved.splits_itself else ("was split", "splits itself")
            raise DataChanged(f"The saved sampler {was}, and this one {now}. Finish the epoch as it began.")


def on_shape(cursor: Cursor, saved: BatchLayout, present: BatchLayout) -> Cursor:
    """The cursor on the present shape. A step cannot span two shapes, so an unfinished one ends there."""
    is_same = (saved.batching(), saved.accumulate) == (present.batching(), present.accumulate)
    return cursor if is_same or not cursor.microbatch else replace(cursor, step=cursor.step + 1, microbatch=0)


def other_step_count(saved: State, present: State) -> Iterator[str]:
    steps = saved.steps_per_epoch, present.steps_per_epoch
    if None not in steps and steps[0] != steps[1]:
        yield f"An epoch had {steps[0]} steps, and now has {steps[1]}. Check any schedule that counts on it."


def changes(saved: State, present: State) -> Iterator[str]:
    """A warning for each difference that a resume allows, and that the user may not have meant."""
    yield from other_step_count(saved, present)
    if saved.sampler != present.sampler and saved.place.phase != "under way":
        yield f"The sampler was {saved.sampler}, and now is {present.sampler}. The coming epochs follow the new one."
    if saved.keys and not present.keys:
        yield "The state was saved with keys, and this loader has none, so a reordered dataset would go unnoticed."
