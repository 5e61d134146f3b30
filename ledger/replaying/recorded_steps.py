"""The steps of a run that a replay plays: their passes, and each process's batches in them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from ledger import plain_data
from ledger.errors import LedgerError, check_int, warn
from ledger.format.attempts import Attempt
from ledger.format.extras import decode_keys, grouped
from ledger.format.storage import RESTORE
from ledger.format.tables import BATCHES, SKIPS, Table
from ledger.order.batches import BatchInfo, BatchRow, LoadFacts, Recorded, Shard, StreamPart, as_asked
from ledger.order.cursor import Cursor
from ledger.reading.scan.details import details_of
from ledger.reading.scan.gaps import find_gaps
from ledger.reading.scan.history import History
from ledger.recording.writer import Skip
from ledger.replaying.recorded_generators import RecordedGenerators
from ledger.samples.key_of import encoded

_MOST_EMPTY = 1024
_LISTS = "indices", "positions"


@dataclass
class RecordedPass:
    """The part of one recorded pass that lies within the steps."""

    number: int
    epoch: int
    first_step: int
    last_step: int
    attempt: Attempt
    first_serial: int


class RecordedSteps:
    """A range of a history's steps, checked to have no gap for the ranks that are asked for."""

    def __init__(self, history: History, start: int, stop: int | None, ranks: Iterable[int] | int | None) -> None:
        self.history = history
        self.path = history.path
        if ranks is not None:
            listed = ranks if isinstance(ranks, Iterable) else [ranks]
            ranks = tuple(sorted({check_int("A rank", rank) for rank in listed}))
        self.ranks: tuple[int, ...] | None = ranks
        self.steps = self._whole(self._steps(start, stop), open_ended=stop is None)
        self.passes: list[RecordedPass] = []
        self.attempts: dict[int, Attempt] = {}
        self.world_sizes: set[int] = set()
        self.is_exact = True
        """Whether each batch has to have its recorded digest."""
        self._generators = RecordedGenerators(history)
        self._list_passes()

    def _steps(self, start: int, stop: int | None) -> range:
        recorded = self.history.steps
        if not recorded:
            raise LedgerError(f"{self.path} has no batches to replay. Check the path and the attempt.")
        start = check_int("start", start) or recorded.start
        stop = recorded.stop if stop is None else check_int("stop", stop)
        if not recorded.start <= start < stop <= recorded.stop:
            raise LedgerError(
                f"The replay asks for the steps from {start} up to {stop}, and the history of {self.path} has "
                f"steps {recorded.start} to {recorded[-1]}. Choose among those; attempt= reaches superseded steps."
            )
        return range(start, stop)

    def _whole(self, steps: range, open_ended: bool) -> range:
        """Those steps, checked for gaps. If they are `open_ended`, a crashed job's ragged end is cut off."""
        gaps = [gap for gap in find_gaps(self.history, steps) if self.ranks is None or gap.rank in self.ranks]
        if not gaps:
            return steps
        gap = min(gaps, key=lambda gap: gap.first_step)
        if open_ended and all(other.at_end for other in gaps) and gap.first_step > steps.start:
            warn(f"The replay stops before step {gap.first_step}: the job ended there, and {gap}.")
            return range(steps.start, gap.first_step)
        raise LedgerError(
            f"The replay cannot cross a gap in {self.path}: {gap}. If a node's journal was never gathered, run "
            "`ledger recover RUN JOURNAL_DIR`. Or keep to one side with start= and stop=, or pick ranks=."
        )

    def _list_passes(self) -> None:
        columns = ["attempt", "pass", "epoch", "step", "serial", "rank", "world_size"]
        for rows in self.history.scan(BATCHES, step=self.steps, columns=columns):
            if self.ranks is not None:
                rows = rows.filter(np.isin(rows["rank"].to_numpy(), self.ranks))
            rows = rows.sort_by([("step", "ascending"), ("serial", "ascending")])  # a step may span two passes
            attempt, number, epoch, step, serial, _, world_size = (rows[name].to_numpy() for name in columns)
            self.world_sizes.update(np.unique(world_size).tolist())
            self.attempts |= {
                attempt_number: self.history.snapshot.attempt(attempt_number)
                for attempt_number in np.unique(attempt).tolist()
            }
            firsts = np.flatnonzero(np.diff(number, prepend=-1))
            for first, last in zip(firsts.tolist(), np.append(firsts[1:], len(rows)) - 1, strict=False):
                while self.passes and 1 < number[first] - (last_pass := self.passes[-1]).number <= _MOST_EMPTY:
                    # A pass that was skipped whole is played as it was: without a batch.
                    empty = last_pass.number + 1, last_pass.epoch + 1, int(step[first]), int(step[first]) - 1
                    self.passes.append(RecordedPass(*empty, last_pass.attempt, int(serial[first])))
                if not self.passes or self.passes[-1].number != number[first]:
                    facts = int(number[first]), int(epoch[first]), int(step[first])
                    self.passes.append(RecordedPass(*facts, 0, self.attempts[int(attempt[first])], int(serial[first])))
                self.passes[-1].last_step = int(step[last])
        largest = max(self.world_sizes, default=0)
        if not self.passes or (self.ranks and self.ranks[-1] >= largest):
            sizes = sorted({ancestor.attempt.world_size for ancestor in self.history.ancestors})
            raise LedgerError(
                f"ranks={list(self.ranks or ())} must name ranks that those steps have: {self.path} was "
                f"recorded on {' and '.join(map(str, sizes))} rank(s), numbered from 0."
            )

    def pass_at(self, cursor: Cursor) -> RecordedPass:
        """The pass that is played there, or the last if the replay is over."""
        return self.passes[min(cursor.passes, len(self.passes) - 1)]

    def require_kind(self, is_stream: bool) -> None:
        if any((attempt.stream is not None) != is_stream for attempt in self.attempts.values()):
            had, has = ("a dataset with indices", "a stream")[:: 1 if is_stream else -1]
            raise LedgerError(f"Those steps were recorded from {had}, and this loader has {has}. Give it the same.")

    @property
    def has_items(self) -> bool:
        """Whether the sampler gave more than indices."""
        first = self.history.read(BATCHES, step=self.passes[0].first_step)
        return any(more.items is not None for more in details_of(self.history, first))

    def check_world(self, world_size: int) -> None:
        if self.ranks is None and (odd := [size for size in self.world_sizes if size % world_size]):
            raise LedgerError(
                f"Those steps were recorded on {odd[0]} rank(s), and this job has {world_size}. Replay on a "
                f"number of ranks that divides {odd[0]}, such as one process, or pick them with ranks=."
            )

    def _rows(self, table: Table, steps: range, shard: Shard) -> Iterator[pa.Table]:
        """The rows that this process plays."""
        has_keys = any(attempt.key_of for attempt in self.attempts.values())
        for rows in self.history.scan(table, step=steps, columns=table.full_schema.names if has_keys else None):
            rank = rows["rank"].to_numpy()
            if self.ranks is None:
                yield rows.filter(rank * shard.world_size // rows["world_size"].to_numpy() == shard.rank)
            else:
                yield rows.filter(np.isin(rank, self.ranks))

    def batches(self, steps: range, shard: Shard, pass_number: int | None = None) -> Iterator[BatchInfo]:
        """This process's batches of those steps. The first and the last may also have batches of another pass."""
        found = (batch for rows in self._rows(BATCHES, steps, shard) for batch in self._with_details(rows))
        found = (batch for batch in found if pass_number in (None, batch[1].row.pass_number))
        coming = next(found, None)
        while coming is not None:
            (batch, recorded), coming = coming, next(found, None)
            row = replace(recorded.row, last_in_step=coming is None or coming[1].row.step != recorded.row.step)
            yield replace(batch, last=coming is None, recorded=replace(recorded, row=row))

    def _with_details(self, rows: pa.Table) -> Iterator[tuple[BatchInfo, Recorded]]:
        attempts = (self.attempts[number] for number in rows["attempt"].to_pylist())
        for (read, row, _), more, attempt in zip(_read(rows), details_of(self.history, rows), attempts, strict=True):
            if more.items == []:
                raise LedgerError(
                    f"What the sampler gave at step {row.step} was not plain data, so the run has only its indices "
                    "and cannot be replayed. Record with a sampler that gives numbers, text, tuples, lists or dicts."
                )
            batch = _as_asked(read, more.order) if more.order else read
            facts = batch.facts
            facts.dataset_epoch, facts.is_none, facts.workers = more.dataset_epoch, more.is_none, more.workers
            if more.dropped:
                asked, positions = np.array(more.asked, np.int64), np.array(more.positions, np.int64)
                batch = replace(batch, indices=asked, positions=positions, padding=more.padding)
                facts.dropped, facts.filtered = more.dropped, more.filtered
            if more.items is not None:
                batch = replace(batch, items=np.fromiter(plain_data.from_json(more.items), object))
            if not (self.is_exact or attempt.stream):  # a stream's replay compares it itself
                facts.digest = None
            generators = self._generators.states_at(row, more) if attempt.watched else None
            loading = attempt.seeds_held, attempt.notes_loading, attempt.threads
            yield batch, Recorded(row, *loading, generators, attempt.excluded_keys_file is not None)

    def skips(self, shard: Shard) -> Iterator[Skip]:
        """The batches that this process's ranks skipped, or failed to load."""
        return (skip for rows in self._rows(SKIPS, self.steps, shard) for skip in _read(rows))


def _as_asked(batch: BatchInfo, order: tuple[int, ...]) -> BatchInfo:
    """The batch of a row that has its samples in that order."""
    if sorted(order) != list(range(len(batch.indices))):
        raise LedgerError(f"The details of a batch are damaged: they do not fit its row. {RESTORE}")
    back = np.argsort(order)
    keys = batch.facts.keys and encoded(as_asked(decode_keys(batch.facts.keys), order))
    positions = batch.positions[back] if batch.per_sample else batch.positions
    return replace(
        batch, indices=batch.indices[back], positions=positions, facts=replace(batch.facts, keys=keys, order=order)
    )


def _read(rows: pa.Table) -> Iterator[tuple[BatchInfo, BatchRow, int]]:
    """Each row of batches or skips, with its `seq`."""
    for part in rows.to_batches(max_chunksize=256):
        plain = part.select([name for name in part.schema.names if name not in _LISTS]).to_pylist()
        for row, indices, positions in zip(plain, part["indices"], part["positions"], strict=True):
            checks = None if row.get("check") is None else (row["turn"], row["check"], row["content"])
            keys = encoded(grouped(row["keys"], row["key_counts"])) if row.get("keys") else None
            batch = BatchInfo(
                indices=indices.values.to_numpy(),
                positions=positions.values.to_numpy() if positions.is_valid else np.array([row["position"]]),
                padding=row["padding"],
                end=0,
                fingerprint=0,
                number=row["batch"],
                load_seed=row["load_seed"],
                per_sample=positions.is_valid,
                failed=row.get("failed", False),
                facts=LoadFacts(keys=keys, digest=row["digest"]),
                stream=None if checks is None else StreamPart([], checks),
            )
            same_names = "epoch", "step", "rank", "seed", "serial", "world_size", "ends_step", "ends_pass"
            facts = {name: row[name] for name in same_names}
            yield batch, BatchRow(**facts, pass_number=row["pass"], last_in_step=True), row["seq"]
