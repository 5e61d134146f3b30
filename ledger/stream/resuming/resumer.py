"""The states of a loader over a stream. They have only the counts that all ranks share; the rest is in the record."""

import dataclasses

from msgspec import UNSET
from msgspec.structs import replace

from ledger.errors import DataChanged
from ledger.format import bookmarks
from ledger.format.attempts import Joined
from ledger.format.bookmarks import Bookmark
from ledger.format.states import BatchLayout, Origin, SavedStream, State
from ledger.order.cursor import Cursor
from ledger.resume import checkpoint, compatibility
from ledger.resume.load_request import LoadRequest
from ledger.resume.resumer import Resumer, Resumption, Start, StateLoad
from ledger.stream.plan import StreamPlan
from ledger.stream.resuming.places import Place, Target
from ledger.stream.resuming.shapes import CANNOT_SPLIT, other_shape, shared_part
from ledger.stream.resuming.state_load import StreamStateLoad
from ledger.stream.setup import ShapePeriod, StreamSetup

_JOINED = (
    "The job's stream is read again up to batch {batch} of epoch {epoch}, and no record shows that it gives what it "
    "gave. Unless it repeats itself, the rest of that epoch repeats some samples and misses others."
)


class StreamResumer(Resumer):
    """A save also leaves a bookmark in the record, if the dataset has changed since its pass's last one."""

    def __init__(self, setup: StreamSetup, plan: StreamPlan) -> None:
        self._setup, self._plan, self._stream = setup, plan, setup.stream

    def describe(self, cursor: Cursor, origin: Origin | None) -> State:
        setup, stream, (since, had_until, _) = self._setup, self._stream, self._setup.period
        own_epochs, is_alone = setup.has_own_epochs(cursor), setup.shard.world_size == 1
        if own_epochs:
            cursor = shared_part(cursor, since)
        if not is_alone:  # each rank has its own check, and all have one state
            cursor = replace(cursor, fingerprint=0)
        return State(
            origin=origin,
            place=checkpoint.saved_cursor(cursor),
            shape=BatchLayout(
                setup.shard.world_size,
                stream.batch_size,
                stream.drop_last,
                setup.accumulate,
                False,
                setup.excluded_hash,
            ),
            dataset_length=0,
            seed=setup.seed_to_save,
            stream=SavedStream(
                stream.dispatcher is not None,
                own_epochs,
                checkpoint.saved_cursor(since),
                had_until,
                dataset_epoch=stream.epoch.now() if stream.epoch and is_alone else None,
                carries=stream.carries,
                sent=stream.sent_before(cursor.batch) or UNSET,
            ),
        )

    def bookmark(self, cursor: Cursor) -> bytes | None:
        is_between = cursor.phase == "fresh"
        saved = self._stream.at_save(is_between, is_side_pass=self._plan.latest_pass > cursor.passes - is_between)
        return None if saved is None else bookmarks.encode(Bookmark([], saved=saved))

    def check(self, saved: State, present: State) -> None:
        """Refuse another shape within an epoch. If each rank has its own epochs, the load checks that by the record."""
        compatibility.check(saved, present)
        if saved.place.phase == "under way" and (change := other_shape(saved, present)):
            raise DataChanged(f"{change} {CANNOT_SPLIT}")

    def state_load(self, load: LoadRequest) -> StateLoad:
        return StreamStateLoad(load, self._setup, self._plan)

    def joining(self, start: Start) -> Resumption:
        epoch, batch, step, ends_epoch = start
        cursor = Cursor(epoch, step=step, serial=step * self._setup.accumulate, passes=epoch)
        if batch:
            microbatch = 0 if ends_epoch else batch % self._setup.accumulate
            cursor = replace(cursor, phase="done" if ends_epoch else "under way", position=batch, batch=batch)
            cursor = replace(cursor, microbatch=microbatch, serial=cursor.serial + microbatch)
        state = dataclasses.replace(self.describe(cursor, None), place=checkpoint.saved_cursor(cursor))
        warnings = [_JOINED.format(batch=batch, epoch=epoch)] if cursor.phase == "under way" else []
        place = Place(Target(epoch, epoch, batch, cursor.phase == "done"))

        def adopt() -> None:
            self._stream.start_over(None, {})
            self._plan.go_on(state, ShapePeriod(cursor), place, None)

        return Resumption(state, cursor, self._setup.seed, warnings, adopt, Joined(epoch, batch, 0))
