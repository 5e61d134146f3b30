"""The JSON document in a loader's `state_dict`. The names and the order of these fields are released."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import UNSET, UnsetType

from ledger.format.documents import VERSION, Count, Positive


@dataclass(frozen=True)
class Origin:
    """The attempt that delivered the last batch before the state."""

    run_id: str
    attempt: Count
    attempt_id: str


@dataclass(frozen=True)
class SavedOrder:
    """A `set_order` call."""

    batches: tuple[int, ...]
    epoch: int | None


@dataclass(frozen=True)
class SavedCursor:
    """Where the run stands. `ledger.order.cursor.Cursor` explains the fields."""

    epoch: int = 0
    phase: Literal["fresh", "under way", "done"] = "fresh"
    position: int = 0
    fingerprint: int = 0
    batch: int = 0
    step: int = 0
    micro: int = 0
    serial: int = 0
    passes: int = 0
    skips: int = 0
    skip: int = 0
    order: SavedOrder | None = None
    next_order: SavedOrder | None = None
    epochs_back: Positive | UnsetType = UNSET


@dataclass(frozen=True)
class BatchLayout:
    """How a job cuts an epoch into batches and steps."""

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


@dataclass(frozen=True)
class SamplerProgress:
    """What release 0.2.0 wrote in place of a `SavedRun`. It counts in blocks of 4,096 indices."""

    number: Count
    epoch: Count
    blocks: Count
    finished: bool
    fingerprint: int | None
    before: str | None
    now: str | None
    earlier: tuple[tuple[Count, Count, Count | None], ...]


@dataclass(frozen=True)
class SavedRun:
    """How far a user's sampler has been run."""

    number: Count
    """Of its latest pass."""
    epoch: Count
    drawn: Count | None
    """The indices or batches that it has given in that pass. None for all."""
    draws: dict[str, str] = field(default_factory=dict)
    remembers: bool = False
    """Without this, the rest is not needed."""
    fingerprints: tuple[int | None, int] | None = None
    """Of the first that it gave and of all. None where each rank has its own order."""
    earlier: tuple[tuple[Count, Count, Count | None], ...] = ()
    counters: dict[str, int] = field(default_factory=dict)
    """If running it changes only whole numbers: those, as it was built."""
    before: str | None = None
    """The sampler's own state before that pass."""
    begun: int | None = None
    """A hash of that state after the pass's first index or batch."""
    now: str | None = None
    ahead: str | None = None
    """With `now`: what it has given beyond the state's position, which workers were loading. Empty if nothing."""


@dataclass(frozen=True)
class SavedShuffling:
    """What the job did to the order of the latest pass. `ledger.order.dealing.Shuffling` explains the fields."""

    shuffle_seed: int | None
    reshuffle_seed: int | None
    own_draws: bool
    generators: dict[str, str]
    epoch: Count | None
    first_epoch: Count
    apart: tuple[Literal["torch", "random", "numpy", "gpu"], ...] = ()
    as_plain: bool = False
    per_rank: bool | UnsetType = UNSET
    """From release 0.2.0: whether any generator that the sampler draws from differed among the ranks."""


@dataclass(frozen=True)
class SavedRest:
    """Where `resume="adapt"` put the pass under way on a new order."""

    serial: Count
    skips: Count
    batch: Count
    position: Count
    """The offset in the new order at which it went on."""
    leaves_out: bool
    """Whether that order is without the samples that the record has before this point."""
    batches: Count | None
    """Each rank's batches in it, if the sampler splits itself."""


@dataclass(frozen=True)
class SavedStream:
    """The part of a stream's state that is the same on all ranks. The rest is in the run's bookmarks."""

    is_dispatched: bool
    own_epochs: bool
    """Whether each rank has its own epochs, as under `forever`. The state's place then has those of `since`."""
    since: SavedCursor
    """Where the job began to read the streams on this shape."""
    had_until: Count | None
    """The last pass that leaves out what it had had before `since`, if any does."""
    dataset_epoch: int | None = None
    """On one rank: what the dataset's `set_epoch` was given, in case the record loses the pass's start."""
    carries: bool = False
    """Whether a pass has changed anything that the next one finds, on the rank that has saved the state."""
    sent: str | UnsetType = UNSET
    """What that rank has passed to a generator's `send`."""


class SavedSource(NamedTuple):
    """One source of a mixture, as a stage begins. `ledger.order.mixture.Stage` explains the fields."""

    name: str
    length: Positive
    weight: float
    given: Count
    wait: Count


@dataclass(frozen=True)
class SavedMixture:
    """Where a `MixtureSampler` stands. Its positions count in the endless order that the epochs are cut from."""

    settings: str
    """A hash of the sampler's arguments."""
    seed: int
    epoch: Count
    epoch_start: int
    epoch_size: Positive
    stage_start: Count
    position: Count
    sources: tuple[SavedSource, ...]
    gone: tuple[SavedSource, ...]
    """Those that the mixture had earlier. They go on from here if they come back."""


@dataclass(frozen=True, kw_only=True)
class State:
    """A position, and enough about the loader to tell whether another one can go on from there."""

    version: int = VERSION
    origin: Origin | None
    place: SavedCursor
    shape: BatchLayout
    dataset_length: Count
    keys: str | None = None
    subset: str | None = None
    seed: int | None = None
    sampler: str = ""
    steps_per_epoch: Count | None = None
    replay: str | None = None
    """What was being replayed, if this is a replay's state."""
    rows: tuple[str, str] | UnsetType = UNSET
    """The fingerprints of a `datasets.Dataset`, from `ledger.samples.fingerprint.rows_of`."""
    sampler_progress: SamplerProgress | UnsetType = UNSET
    ordering: SavedShuffling | UnsetType = UNSET
    rest: SavedRest | UnsetType = UNSET
    stream: SavedStream | UnsetType = UNSET
    listing: str | UnsetType = UNSET
    """As in an attempt."""
    ranks_differ: bool | UnsetType = UNSET
    """From release 0.2.0: whether the ranks' datasets seemed to have different samples under the same index."""
    parts: str | UnsetType = UNSET
    """If each rank has a dataset of its own: a hash of their fingerprints. `dataset_length` is then the greatest."""
    has_changed: bool | UnsetType = UNSET
    """Whether the job has changed its dataset or its batching in place, so that a later launch starts otherwise."""
    sampler_run: SavedRun | UnsetType = UNSET
    mixture: SavedMixture | UnsetType = UNSET
    if_peek: SavedCursor | UnsetType = UNSET
    """The place before the last passes, which holds instead if the record says that the job took them back."""
    rhythm: tuple[Count, Positive, Positive, bool, bool] | UnsetType = UNSET
    """A `ledger.passes.rhythm.Rhythm`, if the job trained on the loader with torch's gradients."""
