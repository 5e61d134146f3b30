"""Reading from a run where each rank's stream stood at one point, and what it takes to get there again.

Only the rows near that point and near the pass's start are read, so the time does not grow with the position.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from ledger.errors import LedgerError
from ledger.format.attempts import Attempt
from ledger.format.bookmarks import Bookmark, Opening, Saved
from ledger.format.storage import RESTORE
from ledger.format.tables import BATCHES, BOOKMARKS, SKIPS
from ledger.order.cursor import Cursor
from ledger.reading.scan.history import History, is_before
from ledger.released.bookmarks import decode

_PROVING_ROUNDS = 4
"""A snapshot is trusted once it has led to the recorded batches for so many rounds."""
_CHECKED_ROUNDS = 32
_COLUMNS = "attempt", "step", "rank", "epoch", "pass", "batch", "serial", "seq", "ends_pass", "turn", "check", "content"
WHOLE = 2**62
"""The count of batches for a pass that is over, where that is not known."""


class Target(msgspec.Struct, frozen=True):
    """A point in one rank's pass."""

    epoch: int
    number: int
    batches: int
    is_done: bool


class Place(msgspec.Struct):
    """A target, and what the record has for it."""

    target: Target
    start: Bookmark | None = None
    latest: Bookmark | None = None
    """The snapshot to try, or for a pass that is over its last bookmark."""
    checks: dict[int, tuple[int, int | None]] = {}
    """The `check` and `content` of the pass's first batches, and of the last before the target."""
    exclusions: list[tuple[int, list[str] | None]] = []
    """Each with the turn from which it holds. None stands for the present ones."""
    quiet_turns: int = 0
    saved: Saved | None = None
    """What was noted as the state was saved, if that was done on every rank."""
    last_check: int = 0
    """That of the last batch before the target, if the state has it."""
    before: tuple[Bookmark, Bookmark | None] | None = None
    """If the record lacks the pass's start: the first and the last bookmark of the pass before."""
    was_left: bool = False
    """Whether the loop left the pass at the target, while the stream had more."""
    was_stopped: bool = False
    """Or whether another rank that had run dry ended it there."""
    dataset_epoch: int | None = None
    """And what the state says that the dataset's `set_epoch` was given."""

    @property
    def opening(self) -> Opening | None:
        return None if self.start is None else self.start.opening


class HistorySpan(NamedTuple):
    """The part of a history, on one shape, that leads to the point."""

    history: History
    since: int
    """Its first serial."""
    step: int
    serial: int

    @property
    def first_step(self) -> int:
        earlier = [attempt.first_step for attempt, _ in self.history.ancestors if attempt.first_serial < self.since]
        return max(earlier, default=self.history.ancestors[0].attempt.first_step)

    def windows(self, steps: int) -> Iterator[range]:
        """Ever more of its last steps."""
        while self.step - steps > self.first_step:
            yield range(self.step - steps, self.step + 1)
            steps *= 8
        yield range(self.first_step, self.step + 1)

    def rows(self, steps: range, ranks: Sequence[int], skips: int = WHOLE) -> dict[int, list[dict[str, Any]]]:
        """Each rank's batches in those steps, received or not, in their order."""
        found: dict[int, list[dict[str, Any]]] = {rank: [] for rank in ranks}
        for table in BATCHES, SKIPS:
            for rows in self.history.scan(table, step=steps, columns=[*_COLUMNS, *["failed"] * (table is SKIPS)]):
                keep = is_before(table, rows, self.serial, skips) & self._is_of(rows, ranks)
                for row in rows.filter(keep).to_pylist():
                    if row["check"] is None or row["turn"] is None:
                        raise LedgerError(f"{self.history.path} is damaged at step {row['step']}. {RESTORE}")
                    found[row["rank"]].append(row)
        return {rank: sorted(rows, key=lambda row: (row["pass"], row["batch"])) for rank, rows in found.items()}

    def bookmarks(self, steps: range, ranks: Sequence[int]) -> Iterator[dict[str, Any]]:
        """Newest first."""
        rows = self.history.read(BOOKMARKS, step=steps)
        yield from reversed(rows.filter(self._is_of(rows, ranks)).to_pylist())

    def _is_of(self, rows: pa.Table, ranks: Sequence[int]) -> Any:
        serial = rows["serial"].to_numpy()
        return np.isin(rows["rank"].to_numpy(), ranks) & (serial >= self.since) & (serial <= self.serial)


def own_targets(last: dict[int, Any], cursor: Cursor, since: Cursor, ranks: Sequence[int]) -> dict[int, Target]:
    """Where each rank stood, if each has its own epochs. Batches that the record has lost are counted on."""
    found = {rank: counted_on(row, cursor) for rank, row in last.items()}
    unknown = Target(since.epoch, since.passes, since.batch + cursor.serial - since.serial, False)
    return {rank: found.get(rank, unknown) for rank in ranks}


def find_places(span: HistorySpan, targets: dict[int, Target], workers: int, present: Attempt) -> dict[int, Place]:
    """`present` has the exclusions that hold from the point on."""
    places = {rank: Place(target) for rank, target in targets.items()}
    steps = _CHECKED_ROUNDS * max(1, workers) + 2
    last = _add_checks(span, places, span.windows(steps))
    starts = _add_bookmarks(span, places, last, steps)
    going = {rank: place for rank, place in places.items() if not place.target.is_done}
    if first_steps := [starts[rank]["step"] for rank in going if rank in starts]:
        _add_checks(span, going, [range(min(first_steps), max(first_steps) + steps // 8 + 1)])
    _add_exclusions(span, going, starts, last, present)
    return places


def _before(target: Target, rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [row for row in rows if row["pass"] == target.number and row["batch"] < target.batches]


def _add_checks(span: HistorySpan, places: dict[int, Place], windows: Iterable[range]) -> dict[int, Any]:
    """Returns the last row of each rank that has any."""
    last: dict[int, dict[str, Any]] = {}
    for steps in windows:
        wanted = [
            rank
            for rank, place in places.items()
            if rank not in last and not place.target.is_done and place.target.batches
        ]
        if not wanted:
            break
        for rank, rows in span.rows(steps, wanted).items():
            for row in _before(places[rank].target, rows):
                places[rank].checks[row["batch"]], last[rank] = (row["check"], row["content"]), row
    return last


def _add_bookmarks(
    span: HistorySpan, places: dict[int, Place], last: dict[int, Any], steps: int
) -> dict[int, dict[str, Any]]:
    """Returns the rows of the starts."""
    starts: dict[int, dict[str, Any]] = {}
    guesses: dict[int, int] = {}

    def search(window: range, ranks: list[int]) -> None:
        for row in span.bookmarks(window, ranks) if ranks else ():
            rank, place = row["rank"], places[row["rank"]]
            if rank in starts or row["pass"] != place.target.number:
                continue
            if row["starts"]:
                starts[rank], place.start = row, decode(row["bookmark"])
            elif place.latest is None and (bookmark := _usable(row, place.target, last.get(rank))) is not None:
                place.latest, guesses[rank] = bookmark, _likely_start(span, row)

    for window in span.windows(steps):
        search(window, [rank for rank in places if rank not in starts and rank not in guesses])
    margin, whole = 2, range(span.first_step, span.step + 1)
    while open_ranks := [rank for rank in guesses if rank not in starts]:
        low, high = min(guesses.values()) - margin, max(guesses.values()) + margin + 1
        search(range(max(low, whole.start), min(high, whole.stop)), open_ranks)
        if low <= whole.start and high >= whole.stop:
            break
        margin *= 8
    for rank, row in starts.items():
        place = places[rank]
        assert place.start is not None
        if place.latest is not None and place.latest.reading != place.start.reading:  # its pass was taken back
            usable = (
                _usable(later, place.target, last.get(rank))
                for later in span.bookmarks(range(row["step"], whole.stop), [rank])
                if not later["starts"] and later["pass"] == row["pass"]
            )
            place.latest = next(
                (bookmark for bookmark in usable if bookmark and bookmark.reading == place.start.reading), None
            )
    return starts


def _likely_start(span: HistorySpan, row: dict[str, Any]) -> int:
    """The step at which that bookmark's pass began, if its attempt's steps all had as many batches."""
    attempt = span.history.snapshot.attempt(row["attempt"])
    steps, batches = row["step"] - attempt.first_step, row["serial"] - attempt.first_serial
    return int(row["step"] - row["batch"] * max(1, steps) // max(1, batches))


def saved_at(span: HistorySpan, ranks: Sequence[int], is_between_passes: bool) -> dict[int, Saved]:
    """What the ranks noted as they saved a state at this point. Unless all did, none goes by it: their generators
    may have to stay alike."""
    found: dict[int, Saved] = {}
    for row in span.bookmarks(range(max(span.first_step, span.step - 2), span.step + 1), ranks):
        if row["serial"] == span.serial - 1 and not row["starts"] and not row["batch"]:
            saved = decode(row["bookmark"]).saved
            if saved is not None and saved.is_between_passes == is_between_passes:
                found.setdefault(row["rank"], saved)
    return found if len(found) == len(ranks) else {}


def last_rows(span: HistorySpan | None, cursor: Cursor, ranks: Sequence[int]) -> dict[int, dict[str, Any]]:
    """The last batch of each rank that the record has before the point."""
    found: dict[int, dict[str, Any]] = {}
    for steps in span.windows(2) if span and cursor.serial > span.since else ():
        assert span is not None
        rows = span.rows(steps, [rank for rank in ranks if rank not in found], cursor.batches_skipped)
        found |= {rank: some[-1] for rank, some in rows.items() if some}
        if len(found) == len(ranks):
            break
    return found


def counted_on(last: dict[str, Any], cursor: Cursor) -> Target:
    """Where a rank stands whose last recorded batch is that, if all that the record has lost are of the same pass."""
    lost = cursor.serial - last["serial"] - last.get("failed", True)
    return Target(last["epoch"], last["pass"], last["batch"] + 1 + lost, last["ends_pass"] and not lost)


def _usable(row: dict[str, Any], target: Target, last: dict[str, Any] | None) -> Bookmark | None:
    if target.is_done:
        return bookmark if (bookmark := decode(row["bookmark"])).saved is None else None
    if last is None or row["batch"] > last["batch"]:
        return None
    bookmark = decode(row["bookmark"])
    going = sum(not note.has_ended for note in bookmark.workers)
    return (
        bookmark if bookmark.is_snapshot and bookmark.batches + _PROVING_ROUNDS * going <= last["batch"] + 1 else None
    )


def _add_exclusions(
    span: HistorySpan, places: dict[int, Place], starts: dict[int, Any], last: dict[int, Any], present: Attempt
) -> None:
    history = span.history

    def keys_of(attempt: Attempt) -> list[str] | None:
        return None if attempt.excluded_file == present.excluded_file else history.excluded_keys(attempt)

    def next_turn(row: dict[str, Any] | None, batches: int) -> int:
        return batches if row is None else int(row["turn"] + batches - row["batch"])

    attempts = [attempt for attempt, _ in history.ancestors if attempt.first_serial <= span.serial]
    for rank, place in places.items():
        place.exclusions = [
            (0, keys_of(history.snapshot.attempt(starts[rank]["attempt"]) if rank in starts else attempts[-1]))
        ]
        place.quiet_turns = next_turn(last.get(rank), place.target.batches)
    for before, attempt in itertools.pairwise(attempts):
        ranks = [rank for rank in places if rank in starts and starts[rank]["attempt"] < attempt.number]
        if attempt.excluded_file != before.excluded_file and ranks:
            near = range(max(0, attempt.first_step - 1), attempt.first_step + 1)
            for rank, rows in span.rows(near, ranks).items():
                if earlier := [row for row in _before(places[rank].target, rows) if row["attempt"] < attempt.number]:
                    places[rank].exclusions.append((earlier[-1]["turn"] + 1, keys_of(attempt)))
    for place in places.values():
        place.exclusions.append((place.quiet_turns, None))


class OtherBatch(NamedTuple):
    """The first batch of a pass that a stream does not give again."""

    batch: int
    step: int
    keys: list[str | None] | None


def first_other_batch(span: HistorySpan, rank: int, target: Target, checks: Sequence[int]) -> OtherBatch | None:
    """`checks` has those of the batches that the stream gives now, from the pass's start."""
    found: list[OtherBatch] = []
    columns = ["step", "pass", "batch", "serial", "check", "keys"]
    made = np.append(np.asarray(checks, np.int64), -1)
    for table in BATCHES, SKIPS:
        for rows in span.history.scan(table, epoch=target.epoch, step=range(span.step + 1), rank=rank, columns=columns):
            number, batch, serial, check = (rows[name].to_numpy() for name in columns[1:5])
            is_of_pass = (number == target.number) & (serial >= span.since) & (batch < target.batches)
            if len(at := np.flatnonzero(is_of_pass & (check != made.take(batch, mode="clip")))):
                row = rows[int(at[0]) : int(at[0]) + 1].to_pylist()[0]
                found.append(OtherBatch(row["batch"], row["step"], row["keys"]))
                break
    return min(found, default=None)
