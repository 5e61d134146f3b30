"""Reading batches and skips with the columns that users see, and expanding batches into one row per sample."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ledger.arrays import Ints
from ledger.format.tables import BATCHES, SKIPS
from ledger.reading.numbers.flat import Flat
from ledger.reading.scan.details import were_trained_on
from ledger.reading.scan.history import History, Selection
from ledger.reading.scan.row_keys import key_columns, keys_of_rows, numbers_of

PLACE = ("epoch", "step", "batch", "rank")
BATCH_COLUMNS = ("attempt", *PLACE, "indices", "padding", "seed", "pass", "position", "ends_step")
SKIP_COLUMNS = ("attempt", *PLACE, "indices", "padding", "failed")
SAMPLE_SOURCE = ("attempt", *PLACE, "indices", "padding")
ORIGIN = ("attempt", "serial", "place", "key_place")
"""With `rank`, these tell a sample's batch from all others, and give its place and its key's in that batch."""


def sample_source(history: History) -> tuple[str, ...]:
    """The columns of a batch that are needed to make its sample rows."""
    return *SAMPLE_SOURCE, *key_columns(history)


def with_keys(history: History, columns: tuple[str, ...]) -> tuple[str, ...]:
    return (*columns, "keys") if history.records_keys else columns


def unpadded(rows: pa.Table) -> Ints:
    """The indices of these batches without their padding."""
    return Flat.of(rows["indices"]).without(rows["padding"].to_numpy())


def present_indices(history: History, batches: pa.Table) -> Ints:
    """The samples of a history's batches by their index in the present dataset; -1 for those that it lacks."""
    datasets, flat = history.datasets, Flat.of(batches["indices"])
    if history.is_stream or not datasets.is_renumbered:
        return flat.values
    return datasets.translate_each(flat.values, batches["attempt"].to_numpy()[flat.rows()], datasets.present)


def index_now(history: History, indices: Ints, attempts: Ints) -> dict[str, pa.Array]:
    """The column `index_now`, with each sample's index in the present dataset, if the run's indices have changed."""
    datasets = history.datasets
    if history.counts_keys or not datasets.follows_renumbering:
        return {}
    now = datasets.translate_each(indices, attempts, datasets.present)
    return {"index_now": pa.array(now, mask=now < 0)}


def by_rows(history: History, samples: pa.Table) -> pa.Table:
    """Where a framework has packed the user's rows, `index` becomes the number of the `key`, and `pack` the index."""
    if not history.is_packed:
        return samples
    at = samples.column_names.index("index")
    return samples.set_column(at, "index", numbers_of(samples["key"])).add_column(at + 1, "pack", samples["index"])


def loaded_index(history: History) -> str:
    """The column of sample rows that has what the dataset was asked for."""
    return "pack" if history.is_packed else "index"


def placed_sample_rows(history: History, batches: pa.Table) -> tuple[pa.Table, Ints | slice]:
    """A row for each sample, or for each key of a pack, and a selector.

    The selector turns any array with an entry for each sample into one with an entry for each of those rows.
    """
    flat, found = Flat.of(batches["indices"]), keys_of_rows(history, batches) if history.has_keys else None
    sample = found.sample if found and len(found.sample) > len(flat.values) else slice(None)
    row, indices = flat.rows()[sample], flat.values[sample]
    columns = {name: batches[name].to_numpy()[row] for name in PLACE}
    columns |= {"index": indices, "padding": flat.is_padding(batches["padding"].to_numpy())[sample]}
    if found:
        columns["key"] = found.keys
    if history.datasets.is_renumbered:
        columns |= index_now(history, indices, batches["attempt"].to_numpy()[row])
    if "superseded" in batches.column_names:
        columns["superseded"] = batches["superseded"].take(row)
    return by_rows(history, pa.table(columns)), sample


def traced_sample_rows(history: History, batches: pa.Table) -> pa.Table:
    """The sample rows with the columns of `ORIGIN`. The batches need their `serial`."""
    (rows, sample), flat = placed_sample_rows(history, batches), Flat.of(batches["indices"])
    row = flat.rows()[sample]
    for name in "attempt", "serial":
        rows = rows.append_column(name, [batches[name].to_numpy()[row]])
    rows = rows.append_column("place", [np.arange(len(flat.values))[sample] - flat.offsets[row]])
    return rows.append_column("key_place", [np.arange(len(row)) - row.searchsorted(np.arange(len(batches)))[row]])


def scan_batches(history: History, selection: Selection) -> Iterator[pa.Table]:
    for rows in history.pieces(BATCHES, (*with_keys(history, BATCH_COLUMNS), "seq"), selection):
        trained = pa.array(were_trained_on(history, rows, selection.superseded))
        yield rows.drop_columns("seq").add_column(len(BATCH_COLUMNS), "trained", trained)


def scan_skips(history: History, selection: Selection) -> Iterator[pa.Table]:
    return history.pieces(SKIPS, with_keys(history, SKIP_COLUMNS), selection)


def scan_samples(history: History, selection: Selection) -> Iterator[pa.Table]:
    for batches in history.pieces(BATCHES, sample_source(history), selection):
        yield placed_sample_rows(history, batches)[0]
