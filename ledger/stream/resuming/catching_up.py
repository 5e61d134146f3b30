"""Bringing a stream to a recorded place, and checking on the way that it gives what it gave.

It starts from a snapshot of the dataset's own state if the run has one. Many states are not enough, such as one that
lacks a shuffle buffer. The batches then differ from the record, and the pass is read again from its start.
"""

import itertools
import tempfile
from array import array
from collections.abc import Callable, Generator, Iterator
from enum import Enum, auto

from ledger.errors import LedgerError
from ledger.format.bookmarks import Bookmark, Values, damaged
from ledger.format.extras import keys_in
from ledger.order.batches import BatchInfo
from ledger.randomness import generators
from ledger.stream.dataset_state.values import SET, only, only_globals, without, without_globals
from ledger.stream.iterating.key_hashes import HadKeys
from ledger.stream.iterating.reader import Failure, StreamReader
from ledger.stream.iterating.stream import Stream
from ledger.stream.iterating.worker import Instructions
from ledger.stream.resuming.places import OtherBatch, Place, Target

NOT_REPEATED = (
    "Resume with the same files, and give each shuffle a seed, such as seed= in webdataset and datasets. Whatever "
    "else prepares the dataset for this epoch has to come before load_state_dict. If its batches depend on the loop, "
    "as on its step, call start_at with a new epoch instead."
)
_FEW_BATCHES, _MOST_READINGS = 16, 8
"""A stream that differs within so few batches is read that often, since a few files often fall into one order."""


class _Outcome(Enum):
    SAME = auto()
    OTHER_CONTENT = auto()
    OTHER_SAMPLES = auto()


class CatchUp:
    """One rank's way to a place. `run` takes it on by some batches, until `is_over`. Use it in a `with` block, which
    puts the job's generators aside. Unless it is adopted, the dataset is left as it was."""

    def __init__(
        self,
        stream: Stream,
        place: Place,
        had: HadKeys | None,
        since: int,
        goes_round: bool,
        reads_ahead: Callable[[StreamReader], int],
        is_replay: bool = False,
    ) -> None:
        """With `goes_round`, batches that the record has lost may lie in later passes.

        In a replay, the dataset keeps the settings that the recorded job gave it.
        """
        self._is_replay = is_replay
        self.target: Target = place.target
        self.is_over = self.differs = False
        self.varies = False
        """Whether it `differs` from one reading to the next too, and so cannot repeat its order."""
        self.passed = 0
        """The batches so far of the present try."""
        self.snapshot: Bookmark | None = None
        """The one that the present try has started from."""
        self.has_other_content = False
        """Whether it gives the recorded samples, and their content differs."""
        self.checks = array("q")
        """Those of all batches so far, when reading from the start."""
        self._stream, self._place, self._had, self._since = stream, place, had, since
        self._goes_round, self._reads_ahead = goes_round, reads_ahead
        self._reader: StreamReader | None = None
        self._contents: list[int | None] = []
        self._failure: Exception | None = None
        self._work = self._tries()
        self._reached: Values = {}
        self._give_back: Callable[[], None] = lambda: None
        self._with_states = True

    def __enter__(self) -> "CatchUp":
        self._stream.require_unused()
        self._stream.make_way()
        self._restore = self._stream.keep()
        self._jobs_generators = generators.kept()
        self._keys = tempfile.SpooledTemporaryFile(1 << 20)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._keys.close()
        if kind is not None or self.differs or not self.is_over:
            self._drop_reader()
            self._restore()
        else:
            assert self._reader is not None
            self._reader.look()
            self._reached = self._stream.variables().read()
            if not self._is_replay:
                self._give_back()
        self._jobs_generators.close()

    @property
    def has_failed(self) -> bool:
        """Under a dispatcher that is known at once, and otherwise after the last try."""
        return self.differs and (self.is_over or self._stream.dispatcher is not None)

    def leave(self) -> None:
        """In place of `adopt`: the pass is over, and the next one takes over from it."""
        stream, reader = self._stream, self._reader
        assert reader is not None
        stream.variables().update(without_globals(self._reached))
        reader.come_back()
        reader.close()
        if stream.workers:
            stream.follow_workers(reader, self._place.saved)
        else:
            stream.start_over(reader.opening, only_globals(self._reached), self._place.saved)

    def run(self, batches: int | None = None) -> None:
        for _ in itertools.islice(self._work, batches):
            pass

    def adopt(self) -> Callable[[], StreamReader]:
        """Returns what gives the reader, once the loop asks for a batch."""
        stream, reader = self._stream, self._reader
        assert reader is not None
        if self._is_replay:  # the recorded job's generators are not this job's
            stream.start_over(reader.opening, {})
        else:
            stream.start_over(reader.opening, only_globals(self._reached), self._place.saved)
        stream.waiting = reader

        def take() -> StreamReader:
            # The loop's own call of `set_epoch` for this epoch may have reset what the stream has moved on.
            variables = stream.variables()
            variables.update(without_globals(self._reached))
            variables.put_settings(only(self._reached, f"{SET}order "))
            reader.come_back()
            if not self._is_replay:
                stream.settle_settings(is_saved_epoch=True)
            stream.settle_generators()
            stream.adopt(reader)
            return reader

        return take

    def _tries(self) -> Iterator[None]:
        is_dispatched = self._stream.dispatcher is not None  # then all ranks must ask for the same batches
        snapshot = self._place.latest if self._place.start and not is_dispatched else None
        outcome = _Outcome.OTHER_SAMPLES
        if snapshot is not None:
            outcome = yield from self._try(snapshot)
            if outcome is _Outcome.OTHER_CONTENT:
                # If it differs from one try to the next, reading the whole pass again would not help either.
                first, outcome = self._contents, (yield from self._try(snapshot))
                if outcome is _Outcome.OTHER_CONTENT and first == self._contents:
                    outcome = _Outcome.OTHER_SAMPLES
        if outcome is _Outcome.OTHER_SAMPLES:
            outcome = yield from self._try(None)
        may_try_again = not is_dispatched and self._stream.can_start_again
        if self.differs and may_try_again and self._has_states:  # loading one may not lead to a pass's start
            self.differs = self._with_states = False
            outcome = yield from self._try(None)
        if self.differs and may_try_again and not self._is_replay:
            yield from self._read_again()
        self.has_other_content = outcome is _Outcome.OTHER_CONTENT
        if (
            (is_dispatched or outcome is not _Outcome.OTHER_SAMPLES)
            and self._reader is not None
            and self.target.batches
        ):
            self._reader.fill(self._reads_ahead(self._reader))  # as the unbroken job had by then
        self.is_over = True

    @property
    def _has_states(self) -> bool:
        start = self._place.start
        noted = [start.opening.values, *(note.values for note in start.workers)] if start and start.opening else []
        return any(only(values, "whole ") for values in noted)

    def _read_again(self) -> Iterator[None]:
        """Tell a stream that has changed from one that gives another order each time."""
        first = self.checks
        for _ in range(_MOST_READINGS if len(first) <= _FEW_BATCHES else 1):
            self.differs = False
            yield from self._try(None)
            if self.checks != first:
                self.varies = True
                break
        self.differs = True

    def _try(self, snapshot: Bookmark | None) -> Generator[None, None, _Outcome]:
        self._drop_reader()
        self.target = self._place.target
        reader = self._reader = self._open(snapshot)
        self.snapshot, self.passed, self._contents = snapshot, reader.count, []
        self.checks = array("q")
        self._keys.seek(0)
        self._keys.truncate()
        outcome, checks = _Outcome.SAME, self._place.checks
        while self.passed < self.target.batches:
            batch = reader.take()
            if batch is None and self._goes_round and self.passed > max(checks, default=0):
                reader, checks = self._go_round(), {}
                continue
            is_same = batch is not None and self._compare(batch, checks.get(batch.number))
            if batch and batch.stream and (content := checks.get(batch.number, (0, None))[1]) is not None:
                self._contents.append(batch.stream.checks[2])
                outcome = outcome if self._contents[-1] in (content, None) else _Outcome.OTHER_CONTENT
            self.differs |= not is_same and snapshot is None
            # Under a dispatcher, the other ranks need this one until they hear of it.
            if not is_same and (batch is None or self._stream.dispatcher is None):
                return _Outcome.OTHER_SAMPLES
            self.passed += 1
            if batch and self.passed == self.target.batches and self._place.last_check not in (0, batch.fingerprint):
                self.differs |= snapshot is None
                return _Outcome.OTHER_SAMPLES
            yield
        return _Outcome.OTHER_SAMPLES if self.differs else outcome

    def _compare(self, batch: BatchInfo, recorded: tuple[int, int | None] | None) -> bool:
        assert batch.stream is not None
        check, (loaded,) = batch.stream.checks[1], batch.stream.loaded
        is_same = recorded is None or recorded[0] == check
        if self.snapshot is None:
            self.checks.append(check)
            self._keys.write((batch.facts.keys or b"") + b"\n")
            if isinstance(loaded, Failure):
                self._failure = loaded.error
            if not is_same and self._failure is not None:
                cause = f"{type(self._failure).__name__}: {self._failure}"
                raise LedgerError(
                    f"Reading the stream again has failed. Mend that, and try again. {cause}"
                ) from self._failure
        return is_same

    def _open(self, snapshot: Bookmark | None) -> StreamReader:
        stream, place = self._stream, self._place
        exclusions = [(turn, stream.excluded if keys is None else frozenset(keys)) for turn, keys in place.exclusions]
        if place.start is None or place.start.opening is None:
            if place.before is not None:
                stream.follow(*place.before, is_same_shape=True)
            if stream.epoch is not None and place.dataset_epoch is not None:
                stream.epoch.put_in(place.dataset_epoch)
            return stream.begin(self._since, self._had, None, exclusions)
        opening = place.start.opening
        if any(bookmark and 0 < len(bookmark.workers) < opening.workers for bookmark in (place.start, snapshot)):
            raise damaged(f"it lacks some of its {opening.workers} workers")
        with_states = self._with_states and snapshot is None
        self._give_back = stream.put_in(opening, with_states)
        values = [note.values for note in place.start.workers] if opening.workers else []
        instructions = Instructions(
            exclusions,
            self._had,
            values=values if with_states else [without(of_worker, "whole ") for of_worker in values],
            notes=snapshot.workers if snapshot else [],
            quiet_rounds=0 if stream.dispatcher else place.quiet_turns // max(1, opening.workers),
        )
        reader = stream.read(opening, instructions, snapshot, is_trial=True, reading=place.start.reading)
        reader.writes_start = False
        return reader

    def _go_round(self) -> StreamReader:
        stream, target = self._stream, self.target
        self.target, self.passed = Target(target.epoch + 1, target.number + 1, target.batches - self.passed, False), 0
        assert self._reader is not None
        stream.adopt(self._reader)
        stream.set_epoch(self.target.epoch)
        self._reader.close()
        self._reader = stream.begin(self._since, None, None)
        return self._reader

    def _drop_reader(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._stream.drop_workers()
            self._stream.forget_load()
            self._restore()
        self._reader = None

    def explain(self, recorded: OtherBatch | None) -> str:
        """Inside the `with` block: how the stream differs, given the first recorded batch that it does not repeat."""
        if recorded is None and self.passed == self.target.batches:
            return (
                f"the first {self.passed} batches of epoch {self.target.epoch} have the hash {self.checks[-1]:x}, and "
                f"the state has {self._place.last_check:x}"
            )
        if recorded is None:
            return f"it ends after {self.passed} batches of epoch {self.target.epoch}, and had {self.target.batches}"
        self._keys.seek(0)
        line = next(itertools.islice(self._keys, recorded.batch, None), None)
        return how_it_differs(self.target.epoch, recorded, line and line.strip())


def how_it_differs(epoch: int, recorded: OtherBatch, keys: bytes | None) -> str:
    """`keys` are those of the batch that the stream gives now: empty if it has none, and None if there is no batch."""
    where = f"batch {recorded.batch} of epoch {epoch}, at step {recorded.step},"
    had, has = [key for key in recorded.keys or () if key is not None], keys_in(keys)
    if keys is None:
        return f"{where} had {f'the key {had[0]!r}' if had else 'samples'}, and the stream now ends before it"
    for then, now in itertools.zip_longest(had, has):
        if then != now:
            was, is_now = ("no key" if key is None else f"the key {key!r}" for key in (then, now))
            return f"{where} had {was}, where the stream now gives {is_now}"
    return f"{where} had other content" + ", and has no keys to go by" * (not had)
