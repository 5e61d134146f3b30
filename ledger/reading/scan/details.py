"""Finding the details that belong to rows of batches."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Bools, Ints
from ledger.format import details
from ledger.format.details import Details
from ledger.format.tables import BATCHES, DETAILS
from ledger.reading.numbers.flat import Flat
from ledger.reading.scan.history import History, row_ids

_NONE = Details()
_ROW = "attempt", "rank", "seq"


def details_of(history: History, batches: pa.Table) -> list[Details]:
    """The details of each batch. The rows must be sorted by step, and have `attempt`, `step`, `rank` and `seq`."""
    if not len(batches):
        return []
    rows = history.read(DETAILS, step=_steps_of(batches))
    if not len(rows):
        return [_NONE] * len(batches)
    texts = dict(zip(_names(rows), rows["details"].to_pylist(), strict=True))
    return [details.decode(texts[name]) if name in texts else _NONE for name in _names(batches)]


class Untrained:
    """The batches that the loop did not train on. There are few, so no details are decoded."""

    def __init__(self, history: History, steps: range | None = None, superseded: bool = False) -> None:
        self.has_dropped = False
        """Whether `collate_fn` has dropped any sample in those steps. An audit asks both, and reads them once."""
        found = defaultdict(list)
        for task in history.tasks(DETAILS, step=steps, superseded=superseded):
            for rows in task.read():
                rare = rows.filter(pc.match_substring_regex(rows["details"], '"(untrained|dropped)":'))
                self.has_dropped |= bool(pc.any(pc.match_substring(rare["details"], '"dropped":')).as_py())
                if len(own := rare.filter(pc.match_substring(rare["details"], '"untrained":true'))):
                    found[task.attempt].append(row_ids(own))
        self._ids = {attempt: np.concatenate(ids) for attempt, ids in found.items()}

    def among(self, batches: pa.Table) -> Bools:
        found, attempts = np.zeros(len(batches), bool), batches["attempt"].to_numpy()
        for number in np.unique(attempts).tolist() if self._ids else ():
            if number in self._ids:
                found |= (attempts == number) & np.isin(row_ids(batches), self._ids[number])
        return found


def were_trained_on(history: History, batches: pa.Table, superseded: bool) -> Bools:
    """For rows like those of `details_of`: whether the loop trained on each."""
    if history.is_only_read or not len(batches):
        return np.zeros(len(batches), bool)
    return ~Untrained(history, _steps_of(batches), superseded).among(batches)


class LeftOut(NamedTuple):
    """The samples that were drawn and had an excluded key, by step."""

    indices: Ints
    attempt: Ints
    epoch: Ints
    step: Ints
    rank: Ints

    def within(self, steps: range, epoch: int | None = None) -> "LeftOut":
        at = np.arange(*self.step.searchsorted([steps.start, steps.stop]))
        return LeftOut(*(column[at if epoch is None else at[self.epoch[at] == epoch]] for column in self))


def left_out(history: History) -> LeftOut:
    pieces = [np.empty((len(LeftOut._fields), 0), np.int64)]
    has_any = any(attempt.excluded_keys_file for attempt, _ in history.ancestors)
    for rows in history.scan(DETAILS) if has_any else ():
        rows = rows.filter(pc.match_substring(rows["details"], '"left_out":'))
        lists = [details.decode(text).left_out for text in rows["details"].to_pylist()]
        flat = Flat.of(pa.chunked_array([lists], pa.list_(pa.int64())))
        pieces.append(np.array([flat.values, *(rows[name].to_numpy()[flat.rows()] for name in LeftOut._fields[1:])]))
    return LeftOut(*np.concatenate(pieces, axis=1))


def steps_made(history: History) -> range:
    """A watched job's last step may have only batches that it passed over, and then it was never made."""
    if not (steps := history.steps) or not history.is_watched or history.is_only_read:
        return steps
    last = history.read(BATCHES, step=steps[-1], columns=["step", *_ROW])
    return steps if were_trained_on(history, last, False).any() else steps[:-1]


def _steps_of(batches: pa.Table) -> range:
    return range(batches["step"][0].as_py(), batches["step"][-1].as_py() + 1)


def _names(rows: pa.Table) -> list[tuple[int, ...]]:
    return list(zip(*(rows[name].to_pylist() for name in _ROW), strict=True))
