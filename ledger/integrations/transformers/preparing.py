"""Following the user's rows while a trainer of TRL's filters, shuffles and packs them.

The rows get a column with their numbers, which goes through the trainer's own preparation and is taken out again. No
function that maps the rows gets to see it.
"""

import itertools
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger import hooks
from ledger.errors import LedgerError
from ledger.integrations.transformers.rows import LENGTHS, TOKENS, Layout, as_list, without_excluded

_ROW = "ledger_row"
_PACKS_AT_A_TIME, _PROBES = 1024, 64


class Prepared(NamedTuple):
    """What the trainer has made of a dataset."""

    dataset: Any
    layout: Layout | None
    """None if each row is where it was."""

    def is_order_of(self, other: Any) -> bool:
        """Whether that has the same samples in the same order, as after a `map` that adds a column."""
        if other is self.dataset:
            return True
        if type(other) is not type(self.dataset) or len(other) != len(self.dataset) or not len(other):
            return False
        places = np.linspace(0, len(other) - 1, _PROBES, dtype=int).tolist()
        own, others = (dataset.with_format("arrow")[places].to_pydict() for dataset in (self.dataset, other))
        return all(own[name] == others[name] for name in own.keys() & others.keys() if name.endswith("_ids"))


def prepare(dataset: Any, preparation: Callable[[Any], Any], naming: Mapping[str, Any]) -> Prepared:
    """`naming` has the user's `keys` and `key_of`."""
    import datasets  # TRL depends on it

    if isinstance(dataset, datasets.IterableDataset) and isinstance(field := naming.get("key_of"), str):
        return Prepared(_prepare_stream(dataset, preparation, field), None)
    if not isinstance(dataset, datasets.Dataset):
        return Prepared(preparation(dataset), None)
    with (
        hooks.instead_of_datasets_method(datasets.Dataset, "map", _hiding_numbers),
        hooks.instead_of_datasets_method(datasets.Dataset, "select_columns", _numbering_tokens),
    ):
        prepared = preparation(dataset.add_column(_ROW, np.arange(len(dataset))))
    if _ROW not in prepared.column_names:
        return Prepared(prepared, None)
    layout, prepared = _layout_of(prepared, len(dataset)), prepared.remove_columns(_ROW)
    if layout.lengths is None and np.array_equal(layout.rows, np.arange(len(dataset))):
        return Prepared(prepared, None)
    return Prepared(prepared, replace(layout, names=_names_of(dataset, layout, naming)))


def _has_numbers(dataset: Any) -> bool:
    """Whether it has our column, with one number for each row."""
    return _ROW in dataset.column_names and not pa.types.is_nested(dataset.data.schema.field(_ROW).type)


def _numbers_of(dataset: Any) -> pa.ChunkedArray:
    return dataset.with_format("arrow", [_ROW])[:][_ROW]


def _hiding_numbers(plain: Callable[..., Any]) -> Callable[..., Any]:
    def map(dataset: Any, function: Any = None, *args: Any, **kwargs: Any) -> Any:
        if function in (None, _for_each_token) or not _has_numbers(dataset):
            return plain(dataset, function, *args, **kwargs)
        if isinstance(removed := kwargs.get("remove_columns"), list):
            kwargs["remove_columns"] = [name for name in removed if name != _ROW]
        mapped = plain(dataset.remove_columns(_ROW), function, *args, **kwargs)
        is_filter = mapped.column_names == ["indices"]  # `filter` is a `map` to the indices that stay
        return mapped if is_filter or len(mapped) != len(dataset) else mapped.add_column(_ROW, _numbers_of(dataset))

    return map


def _numbering_tokens(select: Callable[..., Any]) -> Callable[..., Any]:
    """Before it packs, TRL drops all columns but those with a value for each token. Ours becomes one of those."""

    def select_columns(dataset: Any, column_names: Any, *args: Any, **kwargs: Any) -> Any:
        if TOKENS not in column_names or _ROW in column_names or _ROW not in dataset.column_names:
            return select(dataset, column_names, *args, **kwargs)
        numbered = select(dataset, [*column_names, _ROW], *args, **kwargs)
        form = {name: numbered.format[name] for name in ("type", "output_all_columns")}
        return numbered.with_format("arrow").map(_for_each_token, batched=True).with_format(**form)

    return select_columns


def _for_each_token(rows: pa.Table) -> pa.Table:
    tokens = rows[TOKENS].combine_chunks()
    numbers = rows[_ROW].combine_chunks().take(pc.list_parent_indices(tokens))
    offsets = pc.subtract(tokens.offsets, tokens.offsets[0])
    return rows.set_column(rows.column_names.index(_ROW), _ROW, type(tokens).from_arrays(offsets, numbers))


def _layout_of(prepared: Any, count: int) -> Layout:
    column = prepared.select_columns(_ROW).with_format("arrow")
    if _has_numbers(column):
        return Layout(np.arange(len(column) + 1), _numbers_of(column).to_numpy(), None, count)
    pieces, rows, lengths = ([np.zeros(size, np.int64)] for size in (1, 0, 0))
    for some in column.iter(_PACKS_AT_A_TIME):
        packs = some[_ROW].combine_chunks()
        numbers, owners = packs.flatten().to_numpy(), pc.list_parent_indices(packs).to_numpy()
        starts = np.flatnonzero(np.diff(numbers, prepend=-1) | np.diff(owners, prepend=-1))
        pieces.append(np.bincount(owners[starts], minlength=len(packs)))
        rows.append(numbers[starts])
        lengths.append(np.diff(starts, append=len(numbers)))
    return Layout(np.concatenate(pieces).cumsum(), np.concatenate(rows), np.concatenate(lengths), count)


def _names_of(dataset: Any, layout: Layout, naming: Mapping[str, Any]) -> pa.Array | None:
    """Those of the user's rows. A sample that is no pack still has its columns, so the loader applies `key_of`."""
    keys, key_of = naming.get("keys"), None if layout.lengths is None else naming.get("key_of")
    if isinstance(key_of, str):
        if key_of not in dataset.column_names:
            raise LedgerError(f"key_of names the column {key_of!r}, and the dataset has {dataset.column_names}.")
        keys = dataset.with_format("arrow", [key_of])[:][key_of]
    elif callable(key_of) or callable(keys):
        keys = list(map(key_of, dataset) if key_of else map(keys, range(len(dataset))))  # type: ignore[arg-type]
    elif keys is None or keys is False:
        return None
    keys = as_list("keys", keys)
    if any(isinstance(key, list) for key in keys):
        raise LedgerError("A row that is to be packed needs a single key, and here is a list. Give each row one name.")
    names = pa.array([os.fspath(key) if isinstance(key, os.PathLike) else str(key) for key in keys], pa.large_string())
    if len(names) != len(dataset):
        raise LedgerError(f"keys has {len(names)} names, and the dataset has {len(dataset)} rows. Give one each.")
    return names


def _prepare_stream(dataset: Any, preparation: Callable[[Any], Any], field: str) -> Any:
    """A stream's rows have no numbers, so their keys go through the packing. Each pack gets the list of them."""
    is_packed = []

    def naming_tokens(select: Callable[..., Any]) -> Callable[..., Any]:
        def select_columns(stream: Any, column_names: Any) -> Any:
            if TOKENS not in column_names or field in column_names:
                return select(stream, column_names)
            is_packed.append(True)
            named = stream.map(_name_each_token, fn_kwargs={"field": field})
            return select(named, [*column_names, _ROW])

        return select_columns

    with hooks.instead_of_datasets_method(type(dataset), "select_columns", naming_tokens):
        prepared = preparation(dataset)
    return prepared.map(_named_pack, fn_kwargs={"field": field}, remove_columns=_ROW) if is_packed else prepared


def _name_each_token(row: dict[str, Any], field: str) -> dict[str, Any]:
    return {_ROW: [str(row[field])] * len(row[TOKENS])}


def _named_pack(pack: dict[str, Any], field: str) -> dict[str, Any]:
    lengths = pack.get(LENGTHS) or [len(list(tokens)) for _, tokens in itertools.groupby(pack[_ROW])]
    kept, keys = without_excluded(pack, [pack[_ROW][end - 1] for end in itertools.accumulate(lengths)], lengths)
    return kept | {field: keys}
