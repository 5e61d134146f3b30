"""Values that were logged for each key of a batch's packs.

The record has them in a row of their own, beside the row with each pack's mean. Readers never see that row: one that
asks for the column `KEY_VALUES` finds them there, in the row of the means.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Floats, Ints
from ledger.format.extras import BY_KEY
from ledger.format.tables import METRICS
from ledger.reading.numbers.flat import Flat

KEY_VALUES = pa.field("key_values", METRICS.schema.field("values").type)


def without_key_rows(metrics: pa.Table) -> pa.Table:
    is_by_key = pc.ends_with(metrics["name"], BY_KEY)
    return metrics.filter(pc.invert(is_by_key)) if pc.any(is_by_key).as_py() else metrics


def with_key_values(metrics: pa.Table) -> pa.Table:
    """The rows must be in the table's order, in which a row by key comes right after that of its means."""
    is_by_key = pc.ends_with(metrics["name"], BY_KEY).to_numpy()
    if not is_by_key.any():
        return metrics.append_column(KEY_VALUES, pa.nulls(len(metrics), KEY_VALUES.type))
    own = np.flatnonzero(~is_by_key)
    rows, following = metrics.take(own), metrics.take(np.minimum(own + 1, len(metrics) - 1))
    is_pair = pc.equal(following["name"], pc.binary_join_element_wise(rows["name"], BY_KEY, ""))
    for name in "attempt", "rank", "serial":
        is_pair = pc.and_(is_pair, pc.equal(following[name], rows[name]))
    is_pair = pc.and_(is_pair, rows["values"].is_valid())  # a scalar may have been logged in their place
    return rows.append_column(KEY_VALUES, pc.if_else(is_pair, following["values"], None))


def finest_values(metrics: pa.Table) -> pa.ChunkedArray:
    """Each row's values for its keys, or else those for its samples."""
    by_key = metrics[KEY_VALUES.name]
    return metrics["values"] if by_key.null_count == len(metrics) else pc.coalesce(by_key, metrics["values"])


def value_places(metrics: pa.Table, sample: Ints) -> Ints:
    """Where each key's value is in `finest_values`. `sample` is that of the `RowKeys` of the rows' batches."""
    if metrics[KEY_VALUES.name].null_count == len(metrics):
        return sample
    has_own = metrics[KEY_VALUES.name].is_valid().to_numpy()[Flat.of(metrics["values"]).rows()[sample]]
    return np.asarray(np.cumsum(has_own | (np.diff(sample, prepend=-1) != 0)) - 1)


def values_of_keys(metrics: pa.Table, sample: Ints | slice) -> Floats:
    """For each key its own value, or else that of its pack. A slice says that there are no packs."""
    places = sample if isinstance(sample, slice) else value_places(metrics, sample)
    return np.asarray(Flat.of(finest_values(metrics)).values[places], np.float64)
