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
from ledger.order import generators
from ledger.order.batches import BatchInfo
from ledger.stream.attributes import Attributes
from ledger.stream.had_keys import HadKeys
from ledger.stream.places import Place, Recorded, Target
from ledger.stream.reader import Failure, Reader
from ledger.stream.source import Stream
from ledger.stream.variables import only_globals, without_globals
from ledger.stream.worker import Instructions

NOT_REPEATED = (
    "Resume with the same files, and give each shuffle a seed, such as seed= in webdataset and datasets. Whatever "
    "else prepares the dataset for this epoch has to come before load_state_dict."
)
_OTHER_CONTENT = (
    "The stream gives the samples that it gave, with other content. It draws from a generator that the ledger cannot "
    "restore, such as one that is made without a seed, or a transform has changed. No sample is lost or repeated."
)


class _Outcome(Enum):
    SAME = auto()
    OTHER_CONTENT = auto()
    OTHER_SAMPLES = auto()


class CatchUp:
    """One rank's way to a place. `run` takes it on by some batches, until `is_over`. Use it in a `with` block, which
    puts the job's generators aside. Unless it is adopted, the dataset is left as it was."""

    def __init__(
        self, stream: Stream, place: Place, had: HadKeys | None, since: int, goes_round: bool, reads_ahead: int
    ) -> None:
        """With `goes_round`, batches that the record has lost may lie in later passes."""
        self.target: Target = place.target
        self.is_over = self.differs = False
        self.passed = 0
        """The batches so far of the present try."""
        self.snapshot: Bookmark | None = None
        """The one that the present try has started from."""
        self.warnings: list[str] = []
        self.checks = array("q")
        """Those of all batches so far, when reading from the start."""
        self._stream, self._place, self._had, self._since = stream, place, had, since
        self._goes_round, self._reads_ahead = goes_round, reads_ahead
        self._reader: Reader | None = None
        self._contents: list[int | None] = []
        self._failure: Exception | None = None
        self._work = self._tries()
        self._reached: Values = {}

    def __enter__(self) -> "CatchUp":
        self._stream.make_way()
        self._before = self._stream.variables().read(with_globals=False)
        self._attributes = Attributes(self._stream.dataset)
        self._untried = self._attributes.save()
        self._saved = generators.save_rng()
        generators.restore_rng(self._saved)
        self._keys = tempfile.SpooledTemporaryFile(1 << 20)
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._keys.close()
        if kind is not None or self.differs or not self.is_over:
            self._drop_reader()
            self._stream.variables().write(self._before)
        else:
            self._reached = self._stream.variables().read()
        generators.restore_rng(self._saved)

    def run(self, batches: int | None = None) -> None:
        for _ in itertools.islice(self._work, batches):
            pass

    def adopt(self, moves_generators: bool = True) -> Callable[[], Reader]:
        """Returns what gives the reader, once the loop asks for a batch."""
        stream, reader = self._stream, self._reader
        assert reader is not None
        stream.start_over(reader.start.opening, only_globals(self._reached) if moves_generators else {})
        stream.waiting = reader

        def take() -> Reader:
            # The loop's own call of `set_epoch` for this epoch may have reset what the stream has moved on.
            stream.variables().update(without_globals(self._reached))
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
        if outcome is _Outcome.OTHER_CONTENT:
            self.warnings.append(_OTHER_CONTENT)
        if (
            (is_dispatched or outcome is not _Outcome.OTHER_SAMPLES)
            and self._reader is not None
            and self.target.batches
        ):
            self._reader.fill(self._reads_ahead)  # as the unbroken job had by then
        self.is_over = True

    def _try(self, snapshot: Bookmark | None) -> Generator[None, None, _Outcome]:
        self._drop_reader()
        reader = self._reader = self._open(snapshot)
        self.snapshot, self.passed, self._contents = snapshot, reader.count, []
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
            yield
        return _Outcome.OTHER_SAMPLES if self.differs else outcome

    def _compare(self, batch: BatchInfo, recorded: tuple[int, int | None] | None) -> bool:
        assert batch.stream is not None
        check, (loaded,) = batch.stream.checks[1], batch.stream.loaded
        is_same = recorded is None or recorded[0] == check
        if self.snapshot is None:
            self.checks.append(check)
            self._keys.write((batch.keys or b"") + b"\n")
            if isinstance(loaded, Failure):
                self._failure = loaded.error
            if not is_same and self._failure is not None:
                cause = f"{type(self._failure).__name__}: {self._failure}"
                raise LedgerError(
                    f"Reading the stream again has failed. Mend that, and try again. {cause}"
                ) from self._failure
        return is_same

    def _open(self, snapshot: Bookmark | None) -> Reader:
        stream, place = self._stream, self._place
        exclusions = [(turn, stream.excluded if keys is None else frozenset(keys)) for turn, keys in place.exclusions]
        if place.start is None or place.start.opening is None:
            return stream.begin(self._since, self._had, None, exclusions)
        opening = place.start.opening
        if any(one and 0 < len(one.workers) < opening.workers for one in (place.start, snapshot)):
            raise damaged(f"it lacks some of its {opening.workers} workers")
        stream.put_in(opening)
        instructions = Instructions(
            exclusions,
            self._had,
            values=[note.values for note in place.start.workers] if opening.workers else [],
            notes=snapshot.workers if snapshot else [],
            quiet_rounds=0 if stream.dispatcher else place.quiet_turns // max(1, opening.workers),
        )
        reader = stream.read(opening, instructions, snapshot, is_trial=True)
        reader.writes_start = False
        return reader

    def _go_round(self) -> Reader:
        stream, target = self._stream, self.target
        self.target, self.passed = Target(target.epoch + 1, target.number + 1, target.batches - self.passed, False), 0
        assert self._reader is not None
        stream.adopt(self._reader)
        stream.set_epoch(self.target.epoch)
        self._reader = stream.begin(self._since, None, None)
        return self._reader

    def _drop_reader(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._stream.drop_workers()
            self._attributes.undo(self._untried)
        self._reader = None

    def explain(self, recorded: Recorded | None) -> str:
        """Inside the `with` block: how the stream differs, given the first recorded batch that it does not repeat."""
        if recorded is None:
            return f"it ends after {self.passed} batches of epoch {self.target.epoch}, and had {self.target.batches}"
        self._keys.seek(0)
        line = next(itertools.islice(self._keys, recorded.batch, None), None)
        return how_it_differs(self.target.epoch, recorded, line and line.strip())


def how_it_differs(epoch: int, recorded: Recorded, keys: bytes | None) -> str:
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
