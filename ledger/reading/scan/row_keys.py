"""The keys of rows of batches, whether `key_of=` recorded them in the rows or the dataset has one for each index.

A query reads the columns that `key_columns` names, and passes the rows to `keys_of_rows`.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Ints
from ledger.errors import LedgerError, warn
from ledger.format.storage import RESTORE
from ledger.reading.numbers.flat import Flat, as_lists, group_starts, list_lengths
from ledger.reading.scan.history import History
from ledger.reading.text.wording import shown


class RowKeys(NamedTuple):
    """The keys of some batches, in order. Each sample has at least one, which may be null, and a pack has several."""

    keys: pa.Array
    sample: Ints
    """For each key, the place of its sample among all the samples of those batches."""

    def by_sample(self) -> pa.ListArray:
        """A list for each sample, without nulls."""
        sizes = np.bincount(self.sample, np.asarray(self.keys.is_valid()))
        return as_lists(self.keys.drop_null(), np.append(0, np.cumsum(sizes)))

    def firsts(self) -> Ints:
        """Where each sample's keys begin."""
        return group_starts(self.sample)


def key_columns(history: History) -> tuple[str, ...]:
    """What `keys_of_rows` needs besides `attempt` and `indices`."""
    return ("keys", "key_counts") if history.records_keys else ()


def keys_of_rows(history: History, rows: pa.Table) -> RowKeys:
    flat, attempts = Flat.of(rows["indices"]), rows["attempt"].to_numpy()
    row = flat.rows()
    if not history.records_keys:
        return RowKeys(history.datasets.keys_then(flat.values, attempts[row]), np.arange(len(row)))
    has_keys, is_packed = rows["keys"].is_valid().to_numpy(), rows["key_counts"].is_valid().to_numpy()
    sample = np.repeat(np.arange(len(row)), _counts(history, rows, flat, has_keys, is_packed))
    keys, is_recorded = pc.list_flatten(rows["keys"]).combine_chunks(), has_keys[row[sample]]
    if not is_recorded.all():
        keys = keys.take(pa.array(np.cumsum(is_recorded) - 1, mask=~is_recorded))
    # A job may begin to use key_of= at a resume. The attempts before that have only the dataset's keys.
    without = [number for number in np.unique(attempts).tolist() if not history.snapshot.attempt(number).key_of]
    if without and history.datasets.has_keys:
        listed = history.datasets.keys_then(flat.values[sample], attempts[row[sample]])
        keys = pc.if_else(np.isin(attempts, without)[row[sample]], listed, keys)
    return RowKeys(keys, sample)


def _counts(history: History, rows: pa.Table, flat: Flat, has_keys: np.ndarray, is_packed: np.ndarray) -> Ints:
    """How many keys each sample has."""
    sizes, counts = np.diff(flat.offsets), np.ones(len(flat.values), np.int64)
    keys, packs = list_lengths(rows["keys"]), list_lengths(rows["key_counts"])
    if (packs == sizes * is_packed).all():
        counts[np.repeat(is_packed, sizes)] = pc.list_flatten(rows["key_counts"]).to_numpy()
        in_rows = np.diff(np.append(0, np.cumsum(counts))[flat.offsets])
        if counts.min(initial=1) > 0 and (in_rows == np.where(has_keys, keys, sizes)).all():
            return counts
    raise LedgerError(f"{history.path} is damaged: its keys do not fit their batches. {RESTORE}")


def sample_keys(history: History, batches: pa.Table) -> list[list[str | list[str] | None]]:
    """For each batch, the key of each of its samples, or a list of keys if the batch has packs."""
    found, edges = keys_of_rows(history, batches), Flat.of(batches["indices"]).offsets.tolist()
    singles, packs = found.keys.take(found.firsts()), found.by_sample()
    return [
        (packs if has_packs(batches[at : at + 1]) else singles)[edges[at] : edges[at + 1]].to_pylist()
        for at in range(len(batches))
    ]


def numbers_of(keys: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """The number that stands for each key, or null if none does."""
    return pc.if_else(pc.match_substring_regex(keys, "^(0|[1-9][0-9]{0,17})$"), keys, None).cast(pa.int64())


def all_keys(history: History, rows: pa.Table) -> pa.Array | pa.ChunkedArray:
    """The `keys` of `keys_of_rows`, but perhaps without some nulls. It is quicker where the rows hold them all."""
    return keys_of_rows(history, rows).keys if history.datasets.has_keys else pc.list_flatten(rows["keys"])


def steps_without_keys(history: History, stop: int | None) -> list[range]:
    return [steps for steps in history.steps_without_keys if stop is None or steps.start < stop]


def warn_of_missing_keys(history: History, stop: int | None = None) -> None:
    """For an answer that goes by the keys of the steps before `stop`."""
    if spans := steps_without_keys(history, stop):
        named = ", ".join(map(shown, spans[:3])) + ", ..." * (len(spans) > 3)
        warn(f"This answer is incomplete: steps {named} were recorded without keys, and may have had any of them.")


def steps_of_other_data(history: History) -> dict[int, range]:
    """By attempt: the steps whose samples cannot be followed into the present dataset."""
    if history.is_stream or history.records_keys or not history.datasets.is_renumbered:
        return {}
    unlinked = (attempt for attempt, _ in history.ancestors if not history.datasets.is_linked(attempt.number))
    return {attempt.number: steps for attempt in unlinked if (steps := history.steps_of(attempt))}


def warn_of_other_data(history: History, steps: range | None = None) -> None:
    """For an answer about the present dataset's samples in those steps."""
    for attempt, own in reversed(steps_of_other_data(history).items()):
        asked = history.steps if steps is None else steps
        if max(own.start, asked.start) < min(own.stop, asked.stop):
            warn(
                f"This answer leaves out steps before {own.stop}. The dataset has changed since, and without keys "
                f"nothing shows which samples are the same. To ask about those steps, choose attempt {attempt}."
            )
            return


def has_packs(rows: pa.Table) -> bool:
    return "key_counts" in rows.column_names and rows["key_counts"].null_count < len(rows)
