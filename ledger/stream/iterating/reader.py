"""One rank's pass over a stream: the workers' pieces become numbered batches, with their checks and bookmarks."""

import copy
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from ledger.errors import if_possible
from ledger.format import bookmarks
from ledger.format.bookmarks import Bookmark, Note, Opening, Values
from ledger.order.batches import BatchInfo, LoadFacts, StreamPart
from ledger.samples.digest import digest_of
from ledger.stream.dataset_state.values import without
from ledger.stream.iterating.own_generators import OwnGenerators
from ledger.stream.iterating.worker import Maker, Piece
from ledger.stream.ranks.together import Together

Dispatcher = Callable[[Iterator[Piece]], Iterator[Piece]]
"""Turns the batches of a whole stream into this rank's. Only the rank that reads the stream advances them."""
NeedsEnd = Callable[[int], bool]
"""Given the pass's batches so far: whether the job has to be told at once if the latest is the last."""
_Written = tuple[tuple[int, bool, bytes], ...]


class Failure:
    """Stands in the place of a batch that could not be loaded."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class StreamReader:
    """It reads a batch ahead, since a batch's row says whether it is the last.

    If the loop then leaves the pass, that batch is put back. Where that could not be done, it reads no further ahead
    than the plain loader, and the row is corrected once the stream has run out.
    """

    def __init__(
        self,
        turns: Iterator[tuple[Any, Piece]],
        opening: Opening,
        at: Bookmark | None,
        own: OwnGenerators | None,
        dispatcher: Dispatcher | None,
        may_share_memory: bool,
        reading: int,
    ) -> None:
        """`at` is the snapshot that the workers start from, if any."""
        self.opening, self.start = opening, Bookmark([], opening=opening, reading=reading)
        self.latest = at or Bookmark([])
        """With `start`, all that a later pass can take over from this one."""
        self.writes_start = at is None
        """Whether the next batch brings the bookmark of the pass's start."""
        self.count, self._samples, self._check = self.latest.batches, self.latest.samples, self.latest.check
        self._turns, self._own = turns, own
        self._notes = dict(enumerate(self.latest.workers))
        self._due: list[Bookmark] = []
        pieces = self._from_workers(max(1, opening.workers))
        self._pieces: Iterator[Piece] | None = dispatcher(pieces) if dispatcher else pieces
        self._ahead: deque[BatchInfo] = deque()
        self._undos: deque[Callable[[], bool] | None] = deque(maxlen=3)
        self._maker: Maker | None = None
        self.has_lost_batches = False
        """Whether the loop has left it, and what was read ahead is gone from a dataset that goes on where it was."""
        self.keeps_place = False
        """Whether a batch that is read ahead could not be put back."""
        self._is_aside = False
        self._error: Exception | None = None
        self._protector = _Protector() if may_share_memory else None

    @property
    def has_ended(self) -> bool:
        return bool(self.latest.workers) and all(note.has_ended for note in self.latest.workers)

    @property
    def is_open(self) -> bool:
        return self._pieces is not None

    @property
    def is_ahead(self) -> bool:
        return bool(self._ahead)

    def workers_values(self) -> list[Values]:
        """What each worker has come to, as far as it has said."""
        notes = self._notes
        first = [without(note.values, "whole ") for note in self.start.workers]
        return [values | notes.get(worker, Note()).values for worker, values in enumerate(first)]

    def untouched_generators(self) -> list[str]:
        """The job's that were seeded anew for it, and that it has not drawn from since."""
        return self._own.untouched() if self._own else []

    def generators_to_hand_back(self) -> Values:
        return self._own.to_hand_back() if self._own else {}

    def _from_workers(self, workers: int) -> Iterator[Piece]:
        """Torch gives the workers their turns in rounds. Between two, all may have a note on where they stand."""
        notes, first, latest_round = self._notes, list[Note](), 0
        for payload, piece in self._turns:
            if piece.size:
                if piece.round > latest_round:
                    latest_round = piece.round
                    if len(notes) == workers and all(
                        note.has_ended or note.batches == piece.round for note in notes.values()
                    ):
                        self._mark()
                piece.payload, piece.turn = payload, piece.round * workers + piece.worker
            if piece.note is not None:
                if piece.round < 0:
                    first.append(piece.note)
                    self.start = replace(self.start, workers=first)
                else:
                    notes[piece.worker] = piece.note
            if piece.size:
                yield piece
        self._mark()

    def _mark(self) -> None:
        notes = [self._notes[worker] for worker in sorted(self._notes)]
        self.latest = Bookmark(notes, self.count, self._samples, self._check, reading=self.start.reading)
        self._due = [self.latest]

    def fill(self, count: int) -> None:
        """Have that many batches ready, as far as there are any."""
        while self._pieces is not None and len(self._ahead) < count:
            try:
                with self._own or nullcontext():
                    piece = next(self._pieces, None)
            except Exception as error:  # such as a worker that was killed. It is due after the batches before it
                piece, self._error = None, error
            if piece is None:
                self._pieces = None
                self.close()
                self.hand_back()
            else:
                self._ahead.append(self._numbered(piece))
                self._undos.append(piece.undo)
                self._maker = piece.maker or self._maker
                self.keeps_place |= piece.keeps_place

    def _numbered(self, piece: Piece) -> BatchInfo:
        named = piece.keys or (b"failed" if piece.error else b"%d %d" % (piece.size, piece.content or 0))
        self._check = xxh3_64_intdigest(named, self._check) >> 1
        loaded = [piece.payload if piece.error is None else Failure(piece.error)]
        if self._protector is not None:
            self._protector.protect(loaded)
        ordinals = np.arange(self._samples, self._samples + piece.size, dtype=np.int64)
        self._samples, self.count = self._samples + piece.size, self.count + 1
        facts = LoadFacts(piece.dropped, piece.keys, digest=piece.digest, prints=piece.prints, sources=piece.sources)
        facts.is_none = len(piece.dropped) == piece.size
        return BatchInfo(
            indices=ordinals,
            positions=ordinals,
            padding=piece.padding,
            end=self.count,
            fingerprint=self._check,
            number=self.count - 1,
            facts=facts,
            stream=StreamPart(loaded, (piece.turn, self._check, piece.content), self._take_due()),
        )

    def _take_due(self) -> _Written:
        if not self._due:
            return ()
        due, self._due = self._due, []
        return tuple(map(_written, due))

    def take(self) -> BatchInfo | None:
        """The next batch, for passing over it."""
        self.fill(1)
        if not self._ahead and self._error is not None:
            raise self._error
        return self._ahead.popleft() if self._ahead else None

    def _has(self, count: int) -> bool:
        self.fill(count)
        return len(self._ahead) >= count or self._error is not None

    def batches(self, together: Together | None, needs_end: NeedsEnd) -> Generator[BatchInfo, None, None]:
        """The rest of the pass. With `together` it ends as soon as that of any rank does."""
        try:
            first = self.count - len(self._ahead)
            needs_data = not first and self.opening.had_before is None
            goes_on = together.ask(self._has(1), first, needs_data)() if together else self._has(1)
            answer = together.ask(self._has(2), first + 1) if together and goes_on else None
            while goes_on and (batch := self.take()) is not None:
                if self.writes_start:
                    batch, self.writes_start = _with_bookmarks(batch, before=(_written(self.start),)), False
                if self.keeps_place and not together and not needs_end(batch.end):
                    yield batch
                    assert batch.stream is not None
                    if not (goes_on := self._has(1)):
                        batch.stream.ending.append(self._end(batch))
                    continue
                goes_on = answer() if answer else self._has(1)
                if together and goes_on:
                    answer = together.ask(self._has(2), batch.number + 2)
                yield batch if goes_on else replace(_with_bookmarks(batch, after=self._end(batch)), last=True)
        finally:
            self.close()

    def _end(self, last: BatchInfo) -> _Written:
        """Returns the bookmark of the pass's end, if it has one."""
        self.close()
        self.has_lost_batches = False  # if another rank has ended the pass, the job has asked to lose its rest
        final = self._final(last)
        self.hand_back()
        return (_written(final),) if final.workers else ()

    def _final(self, last: BatchInfo) -> Bookmark:
        """What the next pass takes over. If another rank has ended this one, that takes a new note, which workers
        cannot be asked for."""
        if self.has_ended or self._maker is None:
            return self.latest
        assert last.stream is not None
        with self._own or nullcontext():
            note = self._maker.note(last.end)
        return Bookmark([note], last.end, int(last.indices[-1]) + 1, last.stream.checks[1], reading=self.start.reading)

    def look(self) -> None:
        """Note which attributes the pass has changed. What changes from here on is not its doing."""
        if self._maker is not None and self.is_open and not self._is_aside:
            self._maker.look()
            self._maker.pause()

    def step_aside(self) -> None:
        """Another pass needs the dataset, and finds it as the plain loader would have left it."""
        self._take_back_unread()
        self._is_aside = True

    def come_back(self) -> None:
        """The dataset is again as it was before `step_aside`."""
        self._is_aside = self.has_lost_batches = False
        if self._maker is not None:
            self._maker.pause()

    def _take_back_unread(self) -> bool:
        """Without workers, the plain loader would not have read what is ahead. Returns whether there is any."""
        unread = list(self._undos)[-len(self._ahead) :] if self._ahead and self.is_open and not self._is_aside else []
        self.has_lost_batches |= not all(undo() for undo in reversed(unread) if undo)
        return bool(unread)

    def close(self) -> None:
        """Let go of the workers, or of the dataset's iterator."""
        had_unread = self._take_back_unread()
        if self._maker is not None and self.is_open and not self._is_aside:
            self.has_lost_batches |= not self._maker.stop() and had_unread
        self._pieces, self._turns = None, iter(())

    def cut_off(self, error: Exception) -> None:
        """Close it, so that a loop which asks for more gets that error, and not the pass's end."""
        if self._pieces is not None:
            self.close()
            self._ahead.clear()
            self._error = error

    def hand_back(self) -> None:
        if self._own is not None:
            self._own.hand_back()


def _written(bookmark: Bookmark) -> tuple[int, bool, bytes]:
    return bookmark.batches, bookmark.opening is not None, bookmarks.encode(bookmark)


def _with_bookmarks(batch: BatchInfo, before: _Written = (), after: _Written = ()) -> BatchInfo:
    assert batch.stream is not None
    return replace(batch, stream=replace(batch.stream, bookmarks=(*before, *batch.stream.bookmarks, *after)))


class _Protector:
    """Copies the batches of a dataset that fills one buffer again and again, since reading ahead would spoil them."""

    def __init__(self) -> None:
        self._first: tuple[list[Any], Any, Any, int] | None = None
        self._copies: bool | None = None

    def protect(self, loaded: list[Any]) -> None:
        if self._copies is None:
            self._copies = False
            with if_possible():  # what cannot be copied or hashed is passed on as it is
                if self._first is None:
                    self._first = (loaded, loaded[0], copy.deepcopy(loaded[0]), digest_of(loaded[0]))
                    self._copies = None
                    return
                (earlier, batch, spare, digest), self._first = self._first, None
                if digest_of(batch) != digest:
                    earlier[:], self._copies = [spare], True
        if self._copies and not isinstance(loaded[0], Failure):
            loaded[0] = copy.deepcopy(loaded[0])
