"""Checking, at a resume within an epoch, that the indices which the epoch has had are still the same samples.

The record has marks of each rank's first samples in the pass. Those samples are loaded again in another process.

An array that is as it was, and differs from sample to sample, proves the samples the same whatever the other fields
say. A key from `key_of` decides alone.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec.structs import replace
from torch.utils.data import DataLoader, get_worker_info

from ledger import plain_data
from ledger.arrays import Ints
from ledger.errors import LedgerError, pass_on_if_signalled, warn
from ledger.format.attempts import Attempt
from ledger.format.details import Mark
from ledger.format.tables import BATCHES
from ledger.loading.apart import in_fork, in_worker
from ledger.loading.dataset_epoch import DatasetEpoch
from ledger.loading.fetcher import has_thread_workers
from ledger.loading.worker import BatchDataset, Indexing, Request
from ledger.order.cursor import Cursor
from ledger.reading.scan.details import details_of
from ledger.reading.scan.history import History
from ledger.samples.key_of import KeyFinder
from ledger.samples.marks import KEY, MARKED, differing

SECONDS = 60.0
_MOST_LOADS = 8


class Marked(NamedTuple):
    """The marked samples of one recorded batch. It is plain data, which rank 0 sends to the others."""

    indices: list[int]
    items: list[Any] | None
    marks: list[Mark]
    """One for each sample, or one for all if the dataset puts its batches together itself."""
    drew: bool
    dataset_epoch: int | None
    wanted: list[str] | None
    """The batch's keys, if the dataset may have left others out of its samples."""


def marked_in(history: History, attempt: Attempt, cursor: Cursor, ranks: Sequence[int]) -> list[list[Marked]]:
    """For each of those ranks, the marks that the attempt made in the pass, before that cursor. A rank that the job
    did not have then gets another's."""
    found = dict[int, list[Marked]]()
    with suppress(LedgerError):  # the record only checks a resume, so its loss does not stop one
        for rows in _first_batches(history, attempt, cursor):
            for row, more in zip(rows.to_pylist(), details_of(history, rows), strict=True):
                if more.marks and more.items != []:
                    marked = list(more.marked), more.items, list(more.marks)
                    batch = Marked(*marked, more.drew, more.dataset_epoch, row.get("keys"))
                    found.setdefault(row["rank"], []).append(batch)
    return [found.get(rank % attempt.world_size, []) for rank in ranks]


def draws_in(history: History, cursor: Cursor) -> dict[int, dict[str, str]]:
    """By rank, the generators that its sampler drew that pass from. Each attempt's first batch in the pass has them."""
    found: dict[int, dict[str, str]] = {}
    met: set[tuple[int, int]] = set()
    for rows in history.scan(BATCHES, epoch=cursor.epoch, columns=["attempt", "pass", "step", "rank", "seq", "serial"]):
        rows = rows.filter(rows["pass"].to_numpy() == cursor.passes)
        pairs, firsts = np.unique([rows["attempt"].to_numpy(), rows["rank"].to_numpy()], axis=1, return_index=True)
        new = sorted(
            at for pair, at in zip(map(tuple, pairs.T.tolist()), firsts.tolist(), strict=True) if pair not in met
        )
        met.update(map(tuple, pairs.T.tolist()))
        if new:
            ranks = zip((some := rows.take(new))["rank"].to_pylist(), details_of(history, some), strict=True)
            found |= {rank: more.draws for rank, more in ranks if more.draws}
    return found


def _first_batches(history: History, attempt: Attempt, cursor: Cursor) -> Iterator[pa.Table]:
    """The rows that may have marks."""
    stop = cursor.serial
    steps = range(max(attempt.first_step, cursor.step - cursor.batch), cursor.step + 1)
    columns = ["attempt", "pass", "step", "rank", "seq", "serial", *["keys"] * bool(attempt.excluded_keys_file)]
    for rows in history.scan(BATCHES, step=steps, columns=columns):
        serial = rows["serial"].to_numpy()
        is_due = (rows["attempt"].to_numpy() == attempt.number) & (rows["pass"].to_numpy() == cursor.passes)
        stop = int((serial[is_due] + MARKED).min(initial=stop))
        yield rows.filter(is_due & (serial < stop))
        if serial.max() >= stop:
            return


@dataclass(frozen=True)
class SampleCheck:
    """Loads samples again as the user's loader does."""

    loader: DataLoader[Any]
    lookup: Indexing
    key_finder: KeyFinder | None
    goes_by_content: bool = False
    """For keys that are only the rows' numbers, which stay the same when the rows change."""

    def other_samples(self, marked: Sequence[Marked], excluded: Ints) -> str | None:
        """A sentence on the indices that are other samples now, if any are."""
        loader, length = self.loader, len(self.loader.dataset)  # type: ignore[arg-type]
        left = [kept for batch in marked if (kept := _without(batch, excluded, length)).marks]
        if self.goes_by_content:
            left = [batch._replace(marks=[_without_key(mark) for mark in batch.marks]) for batch in left]
        if not any(any(batch.marks) for batch in left):
            return None
        reload = Reload(loader.dataset, self.lookup, self.key_finder, left)
        has_processes = loader.num_workers and not has_thread_workers(loader)
        try:
            found = in_worker(reload, loader, SECONDS) if has_processes else in_fork(reload, SECONDS)
        except Exception as error:  # the job may still be able to load them
            pass_on_if_signalled(error)
            warn(
                "The epoch's first samples could not be loaded in another process, so nothing shows that the dataset "
                "is in the recorded order. Pass keys= from now on: the states that you then save are checked without "
                f"loading. {str(error)[-300:]}"
            )
            return None
        if found is None:
            return None
        index, then, now = found
        return (
            f"The dataset's indices are other samples than this epoch has had: index {index} had the marks {then}, "
            f"and now has {now}."
        )


def _without_key(mark: Mark) -> Mark:
    return {name: value for name, value in mark.items() if name != KEY}


def _without(batch: Marked, excluded: Ints, length: int) -> Marked:
    """Those that cannot be asked for any more are left out."""
    is_kept = ~np.isin(batch.indices, excluded) & (np.array(batch.indices) < length)
    if len(batch.marks) != len(batch.indices):
        return batch if is_kept.all() else batch._replace(marks=[])
    places = np.flatnonzero(is_kept).tolist()
    items = batch.items and [batch.items[at] for at in places]
    return batch._replace(
        indices=[batch.indices[at] for at in places], items=items, marks=[batch.marks[at] for at in places]
    )


@dataclass
class Reload:
    """Loads the marked samples where it is called. It returns an index that is another sample, and both marks."""

    dataset: Any
    lookup: Indexing
    key_finder: KeyFinder | None
    marked: list[Marked]

    def __call__(self) -> tuple[int, str, str] | None:
        with DatasetEpoch.kept(self.dataset) as epoch:  # it may be in memory that is shared with the job
            return self._compare(BatchDataset(self.dataset, _no_batch, self.lookup, epoch, True, self.key_finder))

    def _compare(self, source: BatchDataset) -> tuple[int, str, str] | None:
        recorded = [mark for batch in self.marked for mark in batch.marks]
        loads: list[list[Mark]] = []
        for seed in range(_MOST_LOADS):
            load, draws = self._load(source, seed)
            loads.append(load)
            has_lost_augmentation = any(batch.drew for batch in self.marked) and not draws
            if has_lost_augmentation or not (others := differing(recorded, loads)):
                return None
        indices = [index for batch in self.marked for index in batch.indices[: len(batch.marks)]]
        return indices[others[0]], _printed(recorded[others[0]]), _printed(loads[0][others[0]])

    def _load(self, source: BatchDataset, seed: int) -> tuple[list[Mark], bool]:
        """The marks under that seed, and whether loading drew random numbers."""
        if (worker := get_worker_info()) is not None:  # a dataset may seed its augmentation from this frozen object
            object.__setattr__(worker, "seed", worker.seed + 1)
        marks, draws, failures = list[Mark](), False, list[Exception]()
        for number, batch in enumerate(self.marked):
            items = batch.indices if batch.items is None else plain_data.from_json(batch.items)[: len(batch.indices)]
            request = Request(items, seed * MARKED + number, repeats=(batch.dataset_epoch, (), False), marks=len(items))
            try:
                facts = source[replace(request, wanted=None if batch.wanted is None else frozenset(batch.wanted))][1]
            except Exception as error:
                failures.append(error)
                facts = None
            is_whole = facts is not None and len(facts.marks) == len(batch.marks)
            marks += facts.marks if facts and is_whole else [{}] * len(batch.marks)
            draws |= facts is not None and facts.drew
        if len(failures) == len(self.marked):
            raise failures[0]
        return marks, draws


def _no_batch(samples: Any) -> None:
    """The user's `collate_fn` has no part in this."""


def _printed(mark: Mark) -> str:
    return " ".join(f"{value:06x}" for value in mark.values())
