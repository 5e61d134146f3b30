"""On rank 0: reading from the record which samples of the present dataset an epoch has had."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import pyarrow as pa

from ledger.errors import LedgerError
from ledger.format.attempts import Attempt
from ledger.order.cursor import Cursor
from ledger.order.rest import Mask
from ledger.reading.numbers.index_set import inside
from ledger.reading.queries.samples import unpadded
from ledger.reading.scan.datasets import Numbering
from ledger.reading.scan.gaps import find_gaps
from ledger.reading.scan.history import History
from ledger.resume.epoch_so_far import cut_at, rows_before

# Each rank is sent a bit for each sample, in one message.
_MOST_SAMPLES = 10**9
_COLUMNS = "attempt", "world_size", "indices", "padding"
BETWEEN_EPOCHS = "resume from a state that was saved between two epochs"


def samples_had(history: History | None, cursor: Cursor, present: Attempt, numbering: Numbering | None) -> Mask:
    """A mask of the samples that the epoch received or skipped before `cursor`, by their index in `present`.

    `history` leads to the state. `numbering` is that of `present`, if it is not the history's own.
    """
    if present.dataset_length > _MOST_SAMPLES:
        raise LedgerError(
            f"The rest of an epoch can be worked out for up to {_MOST_SAMPLES:,} samples, and the dataset has "
            f"{present.dataset_length:,}. Finish the epoch on the earlier data, or {BETWEEN_EPOCHS}."
        )
    if history is None:
        raise LedgerError(
            f"Only the record says which samples epoch {cursor.epoch} has had, and the state is from another run "
            f"than this directory's. Record to that run's directory or to a copy of it, or {BETWEEN_EPOCHS}."
        )
    datasets, had = history.datasets, np.zeros(present.dataset_length, bool)
    target = numbering or datasets.present
    rounds = Fraction()
    for rows in _rows_before(history, cursor):
        rounds += _rounds_in(rows)
        for attempt in np.unique(attempts := rows["attempt"].to_numpy()).tolist():
            source = datasets.of(attempt)
            indices = unpadded(rows if (attempts == attempt).all() else rows.filter(attempts == attempt))
            if source != target and not datasets.can_follow(indices, source, target):
                raise LedgerError(
                    "The dataset has not only grown at its end, and without a key for each sample nothing says which "
                    f"of them epoch {cursor.epoch} has had. Resume once with the earlier dataset and keys=, train a "
                    f"step and save, and then change the data. Or {BETWEEN_EPOCHS}."
                )
            indices = datasets.translate(indices, source, target)
            had[inside(indices if source == target else indices[indices >= 0], len(had))] = True
    if rounds != cursor.batch:
        raise _incomplete(history, cursor)
    return had


def count_had(history: History | None, cursor: Cursor) -> int | None:
    """How many samples the epoch received or skipped before `cursor`, repeats too. None if the record lacks some."""
    count, rounds = 0, Fraction()
    for rows in () if history is None else _rows_before(history, cursor):
        count, rounds = count + len(unpadded(rows)), rounds + _rounds_in(rows)
    return count if rounds == cursor.batch else None


def _rounds_in(rows: pa.Table) -> Fraction:
    """Each round of batches has a row for each of its ranks."""
    sizes, counts = np.unique(rows["world_size"].to_numpy(), return_counts=True)
    return sum(map(Fraction, counts.tolist(), sizes.tolist()), Fraction())


def _rows_before(history: History, cursor: Cursor) -> Iterator[pa.Table]:
    return (rows for _, rows in rows_before(history, cut_at(cursor), cursor.epoch, cursor.passes, _COLUMNS))


def _incomplete(history: History, cursor: Cursor) -> LedgerError:
    needs = f"Only the record says which samples epoch {cursor.epoch} has had"
    first_step = max(history.steps.start, cursor.step - cursor.batch)
    if gaps := find_gaps(history, range(first_step, cursor.step + bool(cursor.microbatch))):
        return LedgerError(
            f"{needs}, and it has a gap: {gaps[-1]}. If that node's journal is left, pass it to `ledger recover`. "
            f"Otherwise resume from a state before the gap, or {BETWEEN_EPOCHS}."
        )
    return LedgerError(
        f"{needs}, and it lacks some of that epoch's {cursor.batch} batches: it has steps {history.steps.start} to "
        f"{history.steps.stop - 1}. Finish the epoch on the earlier data, or {BETWEEN_EPOCHS}."
    )
