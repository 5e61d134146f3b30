"""What `state_dict` returns, and the checks that `load_state_dict` makes on it alone."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ledger.errors import LIMIT, LedgerError, warn
from ledger.format import documents
from ledger.format.documents import Count, Positive
from ledger.order.position import Position

KEY = "ledger"
_REMEDY = "Load the state from a sound checkpoint."


@dataclass(frozen=True)
class Origin:
    """The attempt that delivered the last batch before the state."""

    run_id: str
    attempt: Count
    attempt_id: str


@dataclass(frozen=True)
class BatchLayout:
    world_size: Positive
    batch_size: Positive | None
    drop_last: bool
    accumulate: Positive
    splits_itself: bool
    excluded: str | None
    """A hash of the excluded indices."""

    def batching(self) -> str:
        size = f"batch size {self.batch_size}" if self.batch_size else "a batch sampler"
        return f"{self.world_size} rank(s), {size}, drop_last={self.drop_last}"


@dataclass(frozen=True, kw_only=True)
class State:
    origin: Origin | None
    place: Position
    shape: BatchLayout
    dataset_length: Count
    keys: str | None = None
    subset: str | None = None
    seed: int | None = None
    sampler: str = ""
    steps_per_epoch: Count | None = None
    replay: str | None = None
    """What was being replayed, if this is a replay's state."""


def pack(state: State) -> dict[str, str]:
    # torch.distributed.checkpoint loads by the keys and lengths of a fresh state. One string always fits.
    return {KEY: documents.encode(state).decode()}


def unpack(mapping: Any) -> State:
    text = mapping.get(KEY) if isinstance(mapping, Mapping) else None
    if not isinstance(text, str):
        found = f"the keys {list(mapping)[:8]!r:.200}" if isinstance(mapping, Mapping) else f"{mapping!r:.60}"
        raise LedgerError(
            f"This is not a ledger's state: that has a string under the key {KEY!r}, and here is {found}. "
            "Pass what loader.state_dict() returned."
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


class DatasetFingerprint(NamedTuple):
    """What tells one dataset from another."""

    length: int
    keys: str | None
    subset: str | None


def check_dataset(recorded: DatasetFingerprint, present: DatasetFingerprint) -> None:
    remedy = "Use the dataset that was recorded (exclude= leaves samples out), or start a new run."
    if recorded.length != present.length:
        raise LedgerError(f"The dataset had {recorded.length} samples, and now has {present.length}. {remedy}")
    if recorded.keys and present.keys and recorded.keys != present.keys:
        raise LedgerError(
            f"The dataset's keys had the fingerprint {recorded.keys}, and now have {present.keys}: it has other "
            f"samples, or the same in another order. {remedy}"
        )
    keys_vouch = recorded.keys and present.keys
    if recorded.subset and present.subset and recorded.subset != present.subset and not keys_vouch:
        raise LedgerError(
            f"The dataset is a Subset whose indices had the fingerprint {recorded.subset}, and now have "
            f"{present.subset}. Give random_split a seeded generator. {remedy}"
        )


def check_shape(state: State, shape: BatchLayout) -> None:
    place, saved = state.place, state.shape
    same = saved.batching() == shape.batching()
    both = f"The state was saved on {saved.batching()}, and this job has {shape.batching()}."
    ordered = place.next_order or (place.order and place.phase != "done")
    if ordered and not (same and saved.excluded == shape.excluded):
        changed = "The state was saved with another exclude=." if same else both
        raise LedgerError(
            f"{changed} The batch numbers of its set_order would name other samples. "
            "Finish that pass on the saved shape."
        )
    if place.phase == "under way" and (saved.splits_itself or shape.splits_itself):
        if not same:
            raise LedgerError(
                f"{both} A sampler that splits itself cannot be split anew in the middle of an epoch. Finish "
                "the epoch on the saved shape, or resume from a state saved between epochs."
            )
        if saved.splits_itself != shape.splits_itself:
            was, now = ("split itself", "is split") if saved.splits_itself else ("was split", "splits itself")
            raise LedgerError(f"The saved sampler {was}, and this one {now}. Finish the epoch as it began.")


def warn_of_changes(saved: State, present: State) -> None:
    if None not in (saved.steps_per_epoch, present.steps_per_epoch) and (
        saved.steps_per_epoch != present.steps_per_epoch
    ):
        warn(
            f"An epoch had {saved.steps_per_epoch} steps, and now has {present.steps_per_epoch}. "
            "Check any schedule that counts on it."
        )
    if saved.sampler != present.sampler and saved.place.phase != "under way":
        warn(f"The sampler was {saved.sampler}, and now is {present.sampler}. The coming epochs follow the new one.")
    if saved.keys and not present.keys:
        warn("The state was saved with keys, and this loader has none, so a reordered dataset would go unnoticed.")
