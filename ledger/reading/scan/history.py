"""Selecting the rows that led to an attempt's weights, which are called its history.

A run keeps all that it recorded, including steps that were rolled back. An attempt's history is its own rows, and
those of its parent's history up to the state that it loaded, without the batches that were only peeked at. All other
rows are superseded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import NamedTuple, TypedDict, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Bools, Ints
from ledger.errors import Damaged, LedgerError, check_int, warn
from ledger.format.attempts import Attempt, KeyOf, Parent
from ledger.format.columns import read_column
from ledger.format.directory import Location, RunDirectory
from ledger.format.paths import PathLike
from ledger.format.tables import BATCHES, METRICS, PEEKS, SKIPS, Table
from ledger.format.watched import is_trained
from ledger.reading.scan.checkpoints import CheckpointArgument, place_of
from ledger.reading.scan.datasets import Datasets
from ledger.reading.scan.key_list import KeyList
from ledger.reading.scan.key_values import KEY_VALUES, with_key_values, without_key_rows
from ledger.reading.scan.loaders import attempts_of
from ledger.reading.scan.lookups import Index
from ledger.reading.scan.merging import last_of_each, whole_steps, without_withdrawn
from ledger.reading.scan.snapshot import ANY, Bounds, Narrow, ScanTask, Snapshot

_COLUMNS_KEPT = 8
Filter = int | range | None


class Ancestor(NamedTuple):
    """An attempt's part in a history: up to where its child left it, or all of it."""

    attempt: Attempt
    cut: Parent | None


class Selection(NamedTuple):
    """The filters of a query. With `superseded`, it includes the rows that are not in the history."""

    epoch: Filter = None
    step: Filter = None
    rank: Filter = None
    superseded: bool = False


class _Filters(TypedDict, total=False):
    """A `Selection` as keywords."""

    epoch: Filter
    step: Filter
    rank: Filter
    superseded: bool


class History:
    """Reads a snapshot's tables as one attempt's history, filtered by epoch, step and rank.

    `read` gives one table, `scan` gives the same rows in pieces of bounded size, and `tasks` gives them file by file.
    """

    def __init__(
        self, snapshot: Snapshot, attempt: int | None = None, loader: str | None = None, until: Parent | None = None
    ) -> None:
        """With `until`, it ends at that checkpoint of the attempt."""
        self.until = until
        self.snapshot, self._warns, self._asked_loader = snapshot, True, loader
        self._asked = None if attempt is None else check_int("attempt", attempt)
        self.index = Index(snapshot.directory)
        self._peeks: dict[int, pa.Table] = {}
        self.column: Callable[[str], pa.ChunkedArray] = lru_cache(_COLUMNS_KEPT)(
            partial(read_column, snapshot.directory)
        )
        if self._asked is not None and self._asked not in snapshot.numbers:
            known = f"0 to {snapshot.numbers[-1]}" if snapshot.numbers else "none yet"
            raise LedgerError(
                f"{self.path} has no attempt {attempt}; its attempts are {known}. "
                "Leave the attempt out to get the newest."
            )
        self.numbers = attempts_of(snapshot, self._asked, loader)
        """The attempts of the history's loader. In a watched job's run, the others are no concern of any query."""
        self.with_batches = sorted(set(self.numbers).intersection(snapshot.with_batches))

    def without_warnings(self) -> "History":
        """The same history, for a caller that names a damaged attempt by itself."""
        quiet = History(self.snapshot, self._asked, self._asked_loader, self.until)
        quiet._warns = False
        return quiet

    @property
    def path(self) -> Location:
        return self.snapshot.directory.location

    @cached_property
    def attempt(self) -> int | None:
        """The number of the attempt whose history this is, or None if the run has no attempt.

        Unless one was asked for, it is the newest that has batches. An attempt that only peeked at one batch is
        passed over, so that a quick look at the loader does not hide the training before it.
        """
        if self._asked is not None:
            return self._asked
        trained = (number for number in reversed(self.with_batches) if not self._is_passed_over(number))
        return next(trained, max(self.with_batches or self.numbers, default=None))

    def _is_passed_over(self, attempt: int) -> bool:
        """So is what a node had left of an old launch, and has sent only after a newer one had begun."""
        if self.is_lone_peek(attempt):
            return True
        with suppress(Damaged):
            return (watched := self.snapshot.attempt(attempt).watched) is not None and 0 in watched.unheard
        return False

    @cached_property
    def ancestors(self) -> list[Ancestor]:
        """The attempts that make up the history, oldest first. The last is `attempt` itself."""
        found: list[Ancestor] = []
        number, cut = self.attempt, self.until
        while number is not None:
            try:
                found.append(Ancestor(self.snapshot.attempt(number), cut))
            except Damaged as error:
                if cut is None or not found:
                    raise
                if self._warns:
                    warn(f"This answer is from an incomplete record, which lacks the steps before {cut.step}: {error}")
                break
            cut = found[-1].attempt.parent
            number = cut.attempt if cut else None
        return found[::-1]

    @cached_property
    def cuts(self) -> dict[int, Parent | None]:
        """For each ancestor's number, the state at which its child left it. For the last, that is `until`."""
        return {ancestor.attempt.number: ancestor.cut for ancestor in self.ancestors}

    @property
    def dataset_length(self) -> int:
        return self.ancestors[-1].attempt.dataset_length if self.ancestors else 0

    @property
    def is_chosen(self) -> bool:
        """Whether it was asked for by its attempt or by a checkpoint."""
        return self._asked is not None

    @property
    def is_of_chosen_loader(self) -> bool:
        return self._asked_loader is not None

    @property
    def is_watched(self) -> bool:
        return bool(self.ancestors) and self.ancestors[-1].attempt.watched is not None

    @property
    def is_only_read(self) -> bool:
        """Whether it is that of a watched loader that the job has not trained on, such as one for validation."""
        return self.is_watched and not is_trained(self.ancestors[-1].attempt.loader)

    @property
    def is_stream(self) -> bool:
        return bool(self.ancestors) and self.ancestors[-1].attempt.stream is not None

    @cached_property
    def records_keys(self) -> bool:
        """Whether it has recorded keys: those that `key_of=` took from the loaded samples and put in the rows."""
        return self.is_packed or any(self._has_recorded_keys(attempt) for attempt, _ in reversed(self.ancestors))

    def _has_recorded_keys(self, attempt: Attempt) -> bool:
        if attempt.stream is None or attempt.key_of != KeyOf("__key__"):
            return attempt.key_of is not None
        # A stream is searched for `__key__` by default, and its samples need not have one. Only the rows can tell, and
        # those of the attempt's first and last files are enough.
        tasks = self.snapshot.tasks(BATCHES, attempt.number, columns=["keys"])
        pieces = (rows for task in tasks[-1:] + tasks[:-1][:1] for rows in task.read())
        return any(rows["keys"].null_count < len(rows) for rows in pieces)

    @cached_property
    def steps_without_keys(self) -> list[range]:
        """Where it has recorded keys: the steps of the attempts that have none, and so hide which keys they had."""
        return [
            steps
            for attempt, _ in (self.ancestors if self.records_keys else ())
            if not (self.datasets.of(attempt.number).keys_file or self._has_recorded_keys(attempt))
            and (steps := self.steps_of(attempt))
        ]

    @property
    def has_keys(self) -> bool:
        return self.datasets.has_keys or self.records_keys

    @property
    def goes_by_keys(self) -> bool:
        """Whether keys alone name its samples, so that a number stands for the key with those digits."""
        return self.is_packed or (self.is_stream and self.records_keys)

    @cached_property
    def is_packed(self) -> bool:
        """Whether its indices are those of packs that a framework has made from the user's rows, which are its keys."""
        return any(attempt.numbers_are_keys for attempt, _ in self.ancestors)

    @property
    def counts_keys(self) -> bool:
        """Whether no index stands for a sample that the user knows, so that only keys can be counted and listed."""
        return self.is_stream or self.is_packed

    @cached_property
    def steps(self) -> range:
        """From the history's first step to its last."""
        if not self.ancestors:
            return range(0)
        newest = self.ancestors[-1].attempt
        _, last = self.snapshot.step_bounds(newest.number) or (0, newest.first_step)
        last = min(last, self.until.step) if self.until else last
        # The files' last steps may hold only batches that were taken back, so search backwards for a row that counts.
        first, reach = self.ancestors[0].attempt.first_step, 1
        while True:
            low = max(first, last + 1 - reach)
            tail = self.read(BATCHES, step=range(low, last + 1), columns=["step"])
            if len(tail) or low == first:
                return range(first, tail["step"][-1].as_py() + 1 if len(tail) else first)
            reach *= 16

    def steps_of(self, ancestor: Attempt) -> range:
        cut = self.cuts[ancestor.number]
        return range(ancestor.first_step, cut.step if cut else self.steps.stop)

    def describe_steps(self) -> str:
        if not self.steps:
            return "it has no batches yet"
        whose = "the checkpoint" if self.until else f"attempt {self.attempt}"
        return f"the history of {whose} has steps {self.steps[0]} to {self.steps[-1]}"

    @cached_property
    def datasets(self) -> Datasets:
        key_list = partial(KeyList, self.snapshot.directory, self.index, self.column)
        return Datasets([attempt for attempt, _ in self.ancestors], self.snapshot.attempt, self.column, key_list)

    def excluded(self, attempt: Attempt) -> Ints:
        """The indices that the attempt left out, sorted. Samples that no table names are in `excluded_keys`."""
        if attempt.excluded_file is None or attempt.stream is not None:
            return np.empty(0, np.int64)
        return np.asarray(self.column(attempt.excluded_file))

    def excluded_keys(self, attempt: Attempt) -> list[str]:
        file = attempt.excluded_keys_file if attempt.stream is None else attempt.excluded_file
        return [] if file is None else list(self.column(file).to_pylist())

    def excludes_keys(self, attempt: Attempt) -> bool:
        """Whether `excluded_keys` says what the attempt left out, and not `excluded`."""
        has_indices = attempt.excluded_file is not None and attempt.stream is None
        return attempt.excluded_keys_file is not None or (self.counts_keys and not has_indices)

    def is_lone_peek(self, attempt: int) -> bool:
        """Whether the attempt only looked at its loader: each rank took one batch, and neither logged nor saved."""
        first, last = self.snapshot.step_bounds(attempt) or (0, 0)
        if first != last:
            return False
        rows = self.snapshot.rows(BATCHES, attempt)
        kept = pc.any(self._peeks_of(attempt)["kept"]).as_py()
        return not (kept or pc.any(rows["ends_pass"]).as_py() or len(pc.unique(rows["serial"])) > 1)

    def read(self, table: Table, *, columns: Sequence[str] | None = None, **filters: Unpack[_Filters]) -> pa.Table:
        """`scan`, as one table."""
        return pa.concat_tables(self.pieces(table, columns or table.schema.names, Selection(**filters)))

    def pieces(self, table: Table, columns: Sequence[str], selection: Selection) -> Iterator[pa.Table]:
        """`scan`, with one empty piece where there is no row, so that there is always a schema."""
        found = self.scan(table, columns=columns, **selection._asdict())
        first = next(found, None)
        yield empty(table, columns, selection.superseded) if first is None else first
        yield from found

    def scan(
        self, table: Table, *, columns: Sequence[str] | None = None, narrow: Narrow = list, **filters: Unpack[_Filters]
    ) -> Iterator[pa.Table]:
        """The rows in the table's order, in pieces of bounded size that hold whole steps."""
        wanted = list(columns or table.schema.names)
        tasks = self.tasks(table, columns=wanted, narrow=narrow, **filters)
        wanted += ["superseded"] * filters.get("superseded", False)
        for rows in whole_steps(table, tasks):
            if table is METRICS:
                rows = without_withdrawn(rows)
            elif table is SKIPS:
                rows = last_of_each(table, rows)
            rows = with_key_values(rows) if KEY_VALUES.name in wanted else rows
            if len(rows):
                yield rows.select(wanted)

    def tasks(
        self, table: Table, *, columns: Sequence[str] | None = None, narrow: Narrow = list, **filters: Unpack[_Filters]
    ) -> list[ScanTask]:
        """The rows of `scan` file by file, to be read in any order or on several threads.

        They have some columns that were not asked for. `narrow` is given each attempt's tasks, and may return shorter
        ones: that is how the lookups of `ledger index` take the place of whole files.
        """
        epoch, step, rank, superseded = Selection(**filters)
        given = {"epoch": epoch, "step": step, "rank": rank}
        ranges = {name: _as_range(name, value) for name, value in given.items() if value is not None}
        needed = columns and [*columns, *ranges, *table.order, "attempt", "serial", "seq", "failed", "value"]
        steps, epochs = _bounds(ranges.get("step")), _bounds(ranges.get("epoch"))
        cuts, hides_key_rows = self.cuts, table is METRICS and KEY_VALUES.name not in (columns or ())

        def read(task: ScanTask) -> Iterator[pa.Table]:
            for rows in map(without_key_rows, task.read()) if hides_key_rows else task.read():
                keep = self._in_history(table, rows, task.attempt)
                if superseded:
                    rows, keep = rows.append_column("superseded", pa.array(~keep)), np.ones_like(keep)
                for name, allowed in ranges.items():
                    keep &= _within(rows[name].to_numpy(), allowed)
                if keep.any():
                    yield rows if keep.all() else rows.filter(keep)

        found: list[ScanTask] = []
        for number in self.numbers if superseded else cuts:
            cut = None if superseded else cuts[number]
            bounds = (steps[0], min(steps[1], cut.step)) if cut else steps
            tasks = narrow(self.snapshot.tasks(table, number, bounds, epochs, needed))
            if tasks and table is BATCHES:
                self._peeks_of(number)  # read before any thread needs them
            found += [task._replace(read=partial(read, task)) for task in tasks]
        return found

    def _in_history(self, table: Table, rows: pa.Table, attempt: int) -> Bools:
        keep = np.full(len(rows), attempt in self.cuts)
        if cut := self.cuts.get(attempt):
            before = is_before(table, rows, cut.serial, cut.skips)
            if self.is_watched:  # the serial is that of the rank which saved, and the others may have had more batches
                step = rows["step"].to_numpy()
                before = (step < cut.step) | (before & (step == cut.step))
            keep &= before
        if table is BATCHES and len(peeks := self._peeks_of(attempt)):
            keep &= ~np.isin(row_ids(rows), row_ids(peeks)[~peeks["kept"].to_numpy()])
        return keep

    def _peeks_of(self, attempt: int) -> pa.Table:
        if attempt not in self._peeks:
            self._peeks[attempt] = self.snapshot.rows(PEEKS, attempt)
        return self._peeks[attempt]


def open_history(
    path: PathLike,
    attempt: int | None = None,
    loader: str | None = None,
    checkpoint: CheckpointArgument | None = None,
    *,
    quiet: bool = False,
) -> History:
    """The history for a reader, who is warned of damaged journals unless `quiet`."""
    if attempt is not None and checkpoint is not None:
        raise LedgerError("A checkpoint names its attempt by itself. Give one of the two.")
    snapshot = Snapshot(RunDirectory.open(path), with_loose=True)
    until = None if checkpoint is None else place_of(snapshot, checkpoint, loader)
    history = History(snapshot, until.attempt if until else attempt, loader, until)
    for problem in () if quiet else history.snapshot.damaged_journals:
        warn(f"{problem} What it held after the damage is left out.")
    return history


def is_before(table: Table, rows: pa.Table, serial: int, skips: int) -> Bools:
    """Which rows were written before a state, at which each rank had received `serial` batches and skipped `skips`."""
    before: Bools = rows["serial"].to_numpy() < serial
    return np.where(rows["failed"].to_numpy(), before, rows["seq"].to_numpy() < skips) if table is SKIPS else before


def empty(table: Table, columns: Sequence[str], superseded: bool = False) -> pa.Table:
    fields = [
        *map(table.full_schema.append(KEY_VALUES).field, columns),
        *[pa.field("superseded", pa.bool_())] * superseded,
    ]
    return pa.schema(fields).empty_table()


def row_ids(rows: pa.Table) -> Ints:
    """Each row's rank and `seq` as one number, by which a peek names the batch that it takes back."""
    return np.asarray(rows["rank"].to_numpy() << 40 | rows["seq"].to_numpy())


def _as_range(name: str, value: int | range) -> range:
    if isinstance(value, range):
        return value if value.step > 0 else value[::-1]
    try:
        number = check_int(name, value)
    except LedgerError:
        raise LedgerError(f"{name} must be a whole number from 0 on, or a range, not {value!r}.") from None
    return range(number, number + 1)


def _bounds(allowed: range | None) -> Bounds:
    return ANY if allowed is None else (allowed.start, allowed.stop - 1)


def _within(values: Ints, allowed: range) -> Bools:
    inside = (values >= allowed.start) & (values < allowed.stop)
    return inside if allowed.step == 1 else inside & (values % allowed.step == allowed.start % allowed.step)
