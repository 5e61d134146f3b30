"""The batches of a stream: each pass is one iteration over the dataset. They are known only once they are loaded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress

from torch.utils.data import DataLoader

from ledger.errors import LedgerError, warn
from ledger.format import bookmarks, frames
from ledger.format.bookmarks import Bookmark
from ledger.format.states import State
from ledger.loading.iterables import Batches
from ledger.order.batches import BatchInfo
from ledger.order.cursor import Cursor
from ledger.plans.plain_draws import IterCall
from ledger.plans.plan import Plan
from ledger.recording.drift import LeftOut, doubts_of_left_out
from ledger.stream.iterating.key_hashes import HadKeys
from ledger.stream.iterating.reader import NeedsEnd, StreamReader
from ledger.stream.resuming.catching_up import CatchUp
from ledger.stream.resuming.places import Place
from ledger.stream.setup import ShapePeriod, StreamSetup


class StreamPlan(Plan):
    """Starts a reader for each pass, or takes over the one that a load has brought to its place."""

    def __init__(self, setup: StreamSetup) -> None:
        self.latest_pass = 0
        """The number of the pass that was read last."""
        self._setup, self._stream, self._users = setup, setup.stream, setup.options.users
        self._is_forever = self._is_under_framework = False
        self._place: Place | None = None
        """That of the loaded state, if its pass is under way."""
        self._caught_up: Callable[[], StreamReader] | None = None

    def note_iter(self, call: IterCall) -> None:
        self._is_forever, self._is_under_framework = call.is_forever, call.is_under_framework
        if call.start.phase == "fresh":
            self._stream.note_iter()
        else:
            self._stream.settle_generators()

    def batches(self, start: Cursor) -> Iterator[BatchInfo]:
        setup = self._setup
        setup.use_own_epochs(self._is_forever and not setup.ranks_share_passes)
        is_open_too = self._stream.is_being_read and start.passes == self.latest_pass
        goes_on = is_open_too and setup.own_epochs_in.get(start.passes, False)
        setup.own_epochs_in = {start.passes - 1: setup.has_own_epochs(start), start.passes: setup.own_epochs or goes_on}
        if start.phase == "done":
            self._stream.settle_settings(is_saved_epoch=True)
            return iter(())
        return self._read(start)

    def _read(self, start: Cursor) -> Iterator[BatchInfo]:
        setup = self._setup
        period, had = setup.period, setup.period.had.get(start.passes)
        own_epochs, self.latest_pass = setup.own_epochs, start.passes
        self._stream.step_aside()
        if start.phase == "fresh":
            if self._is_forever:  # the loop has no place for this call
                self._stream.set_epoch(start.epoch)
            reader = self._stream.begin(period.since.serial, had, period.cut_for(start.passes))
            self._stream.adopt(reader)
        else:
            take, self._caught_up = self._caught_up or self._catch_up_alone(), None
            reader = take()
        try:
            with closing(reader.batches(setup.together, self._needs_end(start, own_epochs))) as batches:
                for batch in batches:
                    yield batch
                    setup.own_epochs = setup.own_epochs_in[start.passes] = own_epochs
                    if self._stream.return_to(reader):
                        self.latest_pass = start.passes
        finally:
            self._stream.note_end(reader)
        if not reader.count:
            self._note_empty(start)
        if had is not None and reader.has_ended:
            self._report_left_out(reader, start, had)

    def _needs_end(self, start: Cursor, own_epochs: bool) -> NeedsEnd:
        """A framework plans by a pass's last batch, and so does a loop in the middle of a step, which ends there."""
        if self._is_under_framework or self._setup.dealing is not None:
            return lambda _: True
        accumulate = 1 if own_epochs else self._setup.accumulate
        return lambda count: bool((start.microbatch + count - start.batch) % accumulate)

    def _note_empty(self, start: Cursor) -> None:
        """Readers would take this rank's lack of rows for a gap."""
        setup = self._setup
        if (recording := setup.recording) is not None and setup.has_peers and recording.owns_shard:
            fields = start.epoch, start.step, setup.shard.rank, start.serial, start.passes, 0, False
            text = bookmarks.encode(Bookmark([], is_empty=True))
            with suppress(LedgerError):  # a full disk must not stop the job
                recording.journal.append(frames.encode(frames.BOOKMARK, 0, fields, text))

    def _report_left_out(self, reader: StreamReader, start: Cursor, had: HadKeys) -> None:
        setup = self._setup
        recording, notes = setup.recording, reader.latest.workers
        assert recording is not None
        ranks = 1 if self._stream.dispatcher else setup.shard.world_size
        readers = len(notes) * any(note.asks for note in notes)
        report = LeftOut(recording.attempt, start.epoch, sum(note.met for note in notes), had.count, ranks, readers)
        if self._users.is_bare:
            return
        if not setup.has_peers:
            for doubt in doubts_of_left_out([report]):
                warn(doubt)
        elif recording.owns_shard:
            recording.progress.left_out.append(report)

    def batches_left(self, start: Cursor) -> int:
        return 0 if start.phase == "done" else max(0, (self.length(start) or 0) - start.batch)

    def preview(self, cursor: Cursor) -> Iterator[BatchInfo]:
        return self._stream.look()

    def length(self, cursor: Cursor, with_exclusions: bool = True) -> int | None:
        """What the plain loader says, which need not be true."""
        with suppress(TypeError, NotImplementedError):
            plain, dataset, scatter = self._users.plain, self._stream.dataset, self._setup.scatter
            if dataset is not plain.dataset:
                plain = DataLoader(dataset, plain.batch_size, drop_last=plain.drop_last)
            return scatter.rounds.count(len(plain)) if scatter else len(plain)
        return None

    def check_batch_numbers(self, numbers: Sequence[int], cursor: Cursor) -> None:
        raise LedgerError("A stream gives its batches in one order, so it takes no set_order. Use skip or exclude=.")

    # After a load.

    def catch_up(self, place: Place, period: ShapePeriod, own_epochs: bool) -> CatchUp:
        def reads_ahead(reader: StreamReader) -> int:
            if self._setup.together:
                return 1 if place.was_stopped else 2
            is_at_rest = place.was_left or isinstance(self._stream.dataset, Batches)
            waits = is_at_rest and reader.keeps_place and not self._needs_end(Cursor(), False)(reader.count)
            return 0 if waits else 1

        had = period.had.get(place.target.number)
        return CatchUp(self._stream, place, had, period.since.serial, own_epochs, reads_ahead)

    def _catch_up_alone(self) -> Callable[[], StreamReader]:
        """Bring this rank's stream to its place without the others.

        That is needed after `start_at`, and after a peek has used up the stream that the load had brought there.
        """
        assert self._place is not None
        with self.catch_up(self._place, self._setup.period, self._setup.own_epochs) as catch_up:
            catch_up.run()
            if catch_up.differs:
                raise LedgerError(
                    f"The stream cannot be brought to batch {self._place.target.batches} of its epoch: "
                    f"{catch_up.explain(None)}, or gives other samples. Check the count, and the stream's seeds."
                )
        return catch_up.adopt()

    def go_on(
        self, state: State, period: ShapePeriod, place: Place, caught_up: Callable[[], StreamReader] | None
    ) -> None:
        assert state.stream
        setup = self._setup
        setup.use_seed(setup.seed_from(state))
        setup.use_own_epochs(state.stream.own_epochs)
        setup.own_epochs_in, setup.period = {}, period
        self._stream.forget_aside()
        self._place, self._caught_up = place, caught_up

    def forget_load(self) -> None:
        """Let go of the batches that a load has read ahead."""
        self._caught_up = None
