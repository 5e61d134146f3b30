"""The batches of a stream's replay."""

import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace
from torch.utils.data import DataLoader

from ledger.errors import LedgerError
from ledger.format.attempts import Attempt
from ledger.format.bookmarks import Cut
from ledger.format.extras import keys_in
from ledger.format.storage import RESTORE
from ledger.order.batches import BatchInfo, BatchRow
from ledger.order.cursor import Cursor
from ledger.plans.plain_draws import IterCall
from ledger.replaying.plan import ReplayPlan
from ledger.replaying.recorded_steps import RecordedSteps
from ledger.stream.iterating.key_hashes import HadKeys
from ledger.stream.iterating.reader import Failure, StreamReader
from ledger.stream.replaying.setup import StreamReplaySetup, dispatch_of
from ledger.stream.resuming import keys_so_far, places
from ledger.stream.resuming.catching_up import CatchUp, how_it_differs
from ledger.stream.resuming.places import HistorySpan, OtherBatch, Target

_REMEDY = "Replay with the same files and seeds, and with the dataset as rank {rank} of {size} had it."
_OTHER_CONTENT = (
    "The data or a transform has changed, or loading draws from a generator that the ledger cannot restore. Replay "
    "with the data and the transforms as they were, or pass exact=False to get the samples as they load now."
)


class _Open(NamedTuple):
    """The stream as one attempt read it."""

    attempt: Attempt
    reader: StreamReader


class StreamReplayPlan(ReplayPlan):
    """Brings the stream to the first batch that is played, and reads on from there."""

    _setup: StreamReplaySetup

    def __init__(self, setup: StreamReplaySetup) -> None:
        super().__init__(setup)
        self._stream = setup.stream

    def note_iter(self, call: IterCall) -> None:
        if self.has_drawn_at(call.start):
            self._stream.note_iter()

    def recorded_batches(self, start: Cursor) -> Iterator[BatchInfo]:
        """Under `forever`, a step can also have batches of another pass."""
        playing = self._recorded.pass_at(start)
        for batch in self._recorded.batches(range(start.step, playing.last_step + 1), self._setup.shard):
            assert batch.recorded is not None
            if (row := batch.recorded.row).pass_number == playing.number and row.serial >= start.serial:
                yield replace(batch, recorded=replace(batch.recorded, row=replace(row, last_in_step=row.ends_step)))

    def batches(self, start: Cursor) -> Iterator[BatchInfo]:
        self._require_pass(start)
        return iter(()) if start.phase == "done" else self._play(start)

    def preview(self, cursor: Cursor) -> Iterator[BatchInfo]:
        return self._stream.look()

    def length(self, cursor: Cursor, with_exclusions: bool = True) -> int | None:
        """What the plain loader would say, since a framework plans by that."""
        first, rounds = self._setup.first, dispatch_of(self._setup.first)
        with suppress(TypeError, NotImplementedError):
            length = len(DataLoader(self._stream.dataset, first.batch_size, drop_last=first.drop_last))
            return rounds.count(length) if rounds else length
        return None

    def _play(self, start: Cursor) -> Iterator[BatchInfo]:
        recorded, opened = self.recorded_batches(start), None
        coming = next(recorded, None)
        self._stream.step_aside()
        try:
            while coming is not None:
                batch, coming = coming, next(recorded, None)
                row = row_of(batch)
                attempt = self._attempt_at(row.serial)
                if opened is not None:
                    self._stream.return_to(opened.reader)
                if opened is None or not _reads_alike(opened.attempt, attempt, self._recorded):
                    if opened is not None:
                        opened.reader.close()
                    opened = _Open(attempt, self._open(attempt, batch, row))
                taken = self._take(opened.reader, batch, row)
                if row.ends_pass:  # as the job did: a dataset may get ready for its next pass only as it runs out
                    opened.reader.fill(1)
                yield replace(taken, last=coming is None)
        finally:
            if opened is not None:
                opened.reader.close()

    def _attempt_at(self, serial: int) -> Attempt:
        return next(attempt for attempt, cut in self._recorded.history.ancestors if cut is None or serial < cut.serial)

    def _open(self, attempt: Attempt, batch: BatchInfo, row: BatchRow) -> StreamReader:
        """The stream, just before that batch."""
        history, stream = self._recorded.history, self._stream
        restarts = (
            ancestor.first_serial
            for ancestor, _ in history.ancestors
            if ancestor.change and ancestor.number <= attempt.number
        )
        span = HistorySpan(history, max(restarts, default=0), row.step, row.serial)
        target = Target(row.epoch, row.pass_number, batch.number, False)
        rounds = dispatch_of(attempt)
        reading = 0 if rounds else row.rank  # each process reads what rank 0 read for all, and keeps its own share
        found = places.find_places(span, dict.fromkeys((reading, row.rank), target), max(1, stream.workers), attempt)
        place = replace(found[row.rank], start=found[reading].start)
        stream.dispatcher = rounds and partial(rounds.share_of, row.rank)
        if (opening := place.opening) is None:
            raise LedgerError(
                f"{history.path} lacks the start of rank {reading}'s stream in epoch {row.epoch}, so that epoch "
                "cannot be read again as it was. Replay from the next epoch on, with start=."
            )
        stream.read_as(attempt, opening, history.excluded_keys(attempt))
        if not self._checks(batch):
            place = replace(place, checks={}, latest=None)
        with CatchUp(
            stream, place, self._had(opening.had_before, row), 0, False, lambda _: 1, is_replay=True
        ) as catch_up:
            catch_up.run()
            if catch_up.differs:
                other = places.first_other_batch(span, row.rank, target, catch_up.checks)
                raise _differs(row, catch_up.explain(other), batch)
            if catch_up.has_other_content and self._recorded.is_exact:
                raise LedgerError(
                    f"The steps before {row.step} of rank {row.rank} had the same samples, with other content. "
                    f"{_OTHER_CONTENT}"
                )
        return catch_up.adopt()()

    def _checks(self, recorded: BatchInfo) -> bool:
        """Whether the record's checks have to hold. Without keys, they are of the content."""
        return self._recorded.is_exact or recorded.facts.keys is not None

    def _had(self, cut: Cut | None, row: BatchRow) -> HadKeys | None:
        if cut is None:
            return None
        self._setup.scratch = scratch = tempfile.TemporaryDirectory()
        path, passes = Path(scratch.name, "had"), range(row.pass_number, row.pass_number + 1)
        survey = keys_so_far.write_had(self._recorded.history, cut, passes, range(row.epoch, row.epoch + 1), path)
        return HadKeys(path, survey.sections[0])

    def _take(self, reader: StreamReader, recorded: BatchInfo, row: BatchRow) -> BatchInfo:
        """Load that batch and check it against the record, passing over those that were skipped or failed to load."""
        while (loaded := reader.take()) is not None and loaded.number < recorded.number:
            pass
        if recorded.stream is None:
            raise LedgerError(f"{self._recorded.history.path} is damaged at step {row.step}. {RESTORE}")
        return self._checked(loaded, recorded, row)

    def _checked(self, loaded: BatchInfo | None, recorded: BatchInfo, row: BatchRow) -> BatchInfo:
        """The recorded batch, with what was loaded for it."""
        if loaded is None or loaded.stream is None or not self._is_recorded(loaded, recorded):
            if loaded and loaded.stream and isinstance(failure := loaded.stream.loaded[0], Failure):
                raise failure.error
            was = OtherBatch(recorded.number, row.step, list(keys_in(recorded.facts.keys)))
            raise _differs(
                row, how_it_differs(row.epoch, was, (loaded.facts.keys or b"") if loaded else None), recorded
            )
        content = recorded.stream and recorded.stream.checks[2]
        hashes = (recorded.facts.digest, loaded.facts.digest), (content, loaded.stream.checks[2])
        other = next(((then, now) for then, now in hashes if None not in (then, now) and then != now), None)
        if other is not None and self._recorded.is_exact:
            raise LedgerError(
                f"Step {row.step} of rank {row.rank} had the same samples, with other content: its hash was "
                f"{other[0]:x}, and now is {other[1]:x}. {_OTHER_CONTENT}"
            )
        part = replace(loaded.stream, bookmarks=(), has_other_content=other is not None)
        return replace(recorded, stream=part, facts=replace(recorded.facts, digest=loaded.facts.digest))

    def _is_recorded(self, loaded: BatchInfo, recorded: BatchInfo) -> bool:
        assert loaded.stream is not None
        assert recorded.stream is not None
        if self._checks(recorded):
            return loaded.stream.checks[1] == recorded.stream.checks[1]
        return len(loaded.indices) == len(recorded.indices) and not isinstance(loaded.stream.loaded[0], Failure)


def row_of(batch: BatchInfo) -> BatchRow:
    assert batch.recorded is not None
    return batch.recorded.row


def _reads_alike(earlier: Attempt, later: Attempt, recorded: RecordedSteps) -> bool:
    """Whether the later attempt went on with the earlier one's stream, with no change of data or exclusions."""
    between = (
        ancestor for ancestor, _ in recorded.history.ancestors if earlier.number < ancestor.number <= later.number
    )
    return earlier is later or not any(
        attempt.change or attempt.excluded_file != earlier.excluded_file for attempt in between
    )


def _differs(row: BatchRow, how: str, recorded: BatchInfo) -> LedgerError:
    remedy = _REMEDY.format(rank=row.rank, size=row.world_size)
    if recorded.facts.keys is None and "other content" in how:
        remedy += " Or pass exact=False to get the batches at those places as they load now."
    return LedgerError(f"The stream does not give what it gave. On rank {row.rank}, {how}. {remedy}")
