"""Keeping the identity of the user's rows while a trainer of TRL's filters, shuffles and packs them.

The rows get a column with their numbers, which goes through the trainer's own preparation and is taken out again.
"""

import itertools
import operator
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import Dataset

import ledger
from ledger import hooks
from ledger.arrays import Ints
from ledger.errors import LedgerError

_ROW = "ledger_row"
_TOKENS, _LENGTHS = "input_ids", "seq_lengths"
_PACKS_AT_A_TIME = 1024


@dataclass(frozen=True)
class Layout:
    """Which rows each prepared sample has. A *piece* is all that one sample has of one row."""

    edges: Ints
    """Where each sample's pieces begin, and where the last one's end."""
    rows: Ints
    lengths: Ints | None
    """The tokens of each piece, if the samples are packs."""
    count: int
    """Of the user's rows."""
    names: pa.Array | None = None

    def keys_of(self, index: int) -> list[str]:
        rows = self.rows[self.edges[index] : self.edges[index + 1]]
        return list(map(str, rows.tolist() if self.names is None else self.names.take(rows).to_pylist()))

    def lengths_of(self, index: int) -> list[int]:
        assert self.lengths is not None
        return self.lengths[self.edges[index] : self.edges[index + 1]].tolist()  # type: ignore[no-any-return]

    def as_keys(self, samples: Iterable[Any]) -> list[str]:
        """For `exclude=`. A number is a row's number, unless a row has it as its name."""
        given = [(sample, str(getattr(sample, "key", sample))) for sample in _as_list(samples)]
        texts = pa.array([text for _, text in given], pa.large_string())
        are_names = [False] * len(given) if self.names is None else pc.is_in(texts, self.names).to_pylist()
        return [
            text if is_name else self._key_of_row(sample)
            for (sample, text), is_name in zip(given, are_names, strict=True)
        ]

    def _key_of_row(self, sample: Any) -> str:
        with suppress(TypeError, ValueError):
            row = int(sample) if isinstance(sample, str) and self.names is None else operator.index(sample)
            if 0 <= row < self.count:
                return str(row if self.names is None else self.names[row])
        named = "" if self.names is None else f", and have names such as {str(self.names[0])!r}"
        raise LedgerError(f"exclude has {sample!r:.60}, and the dataset's rows are 0 to {self.count - 1}{named}.")


def _as_list(samples: Any) -> list[Any]:
    if isinstance(samples, str | bytes) or not isinstance(samples, Iterable):
        raise LedgerError(f"exclude needs a list of rows or keys, not {samples!r:.60}.")
    return list(samples.tolist() if hasattr(samples, "tolist") else samples)


def prepare(dataset: Any, preparation: Callable[[Any], Any], options: Mapping[str, Any]) -> tuple[Any, Layout | None]:
    """What `preparation` makes of the dataset, and where the rows are in that. None if each is where it was."""
    import datasets  # TRL depends on it

    if isinstance(dataset, datasets.IterableDataset) and isinstance(field := options.get("key_of"), str):
        return _prepare_stream(dataset, preparation, field), None
    if not isinstance(dataset, datasets.Dataset):
        return preparation(dataset), None
    with hooks.instead_of_select_columns(datasets.Dataset, _numbering_tokens):
        prepared = preparation(dataset.add_column(_ROW, np.arange(len(dataset))))
    if _ROW not in prepared.column_names:
        return prepared, None
    layout, prepared = _layout_of(prepared, len(dataset)), prepared.remove_columns(_ROW)
    if layout.lengths is None and np.array_equal(layout.rows, np.arange(len(dataset))):
        return prepared, None
    return prepared, replace(layout, names=_names_of(dataset, options))


def _numbering_tokens(select: Callable[..., Any]) -> Callable[..., Any]:
    """Before it packs, TRL drops all columns but those with a value for each token. Ours becomes one of those."""

    def select_columns(dataset: Any, column_names: Any, *args: Any, **kwargs: Any) -> Any:
        if _TOKENS not in column_names or _ROW in column_names or _ROW not in dataset.column_names:
            return select(dataset, column_names, *args, **kwargs)
        numbered = select(dataset, [*column_names, _ROW], *args, **kwargs)
        form = {name: numbered.format[name] for name in ("type", "output_all_columns")}
        return numbered.with_format("arrow").map(_for_each_token, batched=True).with_format(**form)

    return select_columns


def _for_each_token(rows: pa.Table) -> pa.Table:
    tokens = rows[_TOKENS].combine_chunks()
    numbers = rows[_ROW].combine_chunks().take(pc.list_parent_indices(tokens))
    offsets = pc.subtract(tokens.offsets, tokens.offsets[0])
    return rows.set_column(rows.column_names.index(_ROW), _ROW, type(tokens).from_arrays(offsets, numbers))


def _layout_of(prepared: Any, count: int) -> Layout:
    column = prepared.select_columns(_ROW).with_format("arrow")
    if not pa.types.is_nested(column.data.schema.field(_ROW).type):
        return Layout(np.arange(len(column) + 1), column[:][_ROW].to_numpy(), None, count)
    pieces, rows, lengths = ([np.zeros(size, np.int64)] for size in (1, 0, 0))
    for some in column.iter(_PACKS_AT_A_TIME):
        packs = some[_ROW].combine_chunks()
        numbers, owners = packs.flatten().to_numpy(), pc.list_parent_indices(packs).to_numpy()
        starts = np.flatnonzero(np.diff(numbers, prepend=-1) | np.diff(owners, prepend=-1))
        pieces.append(np.bincount(owners[starts], minlength=len(packs)))
        rows.append(numbers[starts])
        lengths.append(np.diff(starts, append=len(numbers)))
    return Layout(np.concatenate(pieces).cumsum(), np.concatenate(rows), np.concatenate(lengths), count)


def _names_of(dataset: Any, options: Mapping[str, Any]) -> pa.Array | None:
    """From `keys=` or `key_of=`, which speak of the rows as the user has them."""
    keys, key_of = options.get("keys"), options.get("key_of")
    if isinstance(key_of, str):
        if key_of not in dataset.column_names:
            raise LedgerError(f"key_of names the column {key_of!r}, and the dataset has {dataset.column_names}.")
        keys = dataset.select_columns(key_of).with_format("arrow")[:][key_of]
    elif callable(key_of) or callable(keys):
        keys = list(map(key_of, dataset) if key_of else map(keys, range(len(dataset))))  # type: ignore[arg-type]
    elif keys is None or keys is False:
        return None
    names = [os.fspath(key) if isinstance(key, os.PathLike) else str(key) for key in _as_list(_plain(keys))]
    if len(names) != len(dataset):
        raise LedgerError(f"keys has {len(names)} names, and the dataset has {len(dataset)} rows. Give one each.")
    return pa.array(names, pa.large_string())


def _plain(keys: Any) -> Any:
    return keys.to_pylist() if isinstance(keys, pa.Array | pa.ChunkedArray) else keys


class Rows(Dataset[Any]):
    """The prepared dataset. It notes each sample's rows, and takes the excluded ones out of their packs."""

    def __init__(self, prepared: Any, layout: Layout) -> None:
        self.prepared, self.layout = prepared, layout

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "prepared":
            raise AttributeError(name)
        return getattr(self.prepared, name)

    def __len__(self) -> int:
        return len(self.prepared)

    def __getitem__(self, index: Any) -> Any:
        return self.__getitems__([index])[0] if hasattr(index, "__index__") else self.prepared[index]

    def __getitems__(self, indices: list[int]) -> list[Any]:
        samples, noted = self.prepared.__getitems__(indices), list[str | list[str]]()
        for at, index in enumerate(indices):
            keys = self.layout.keys_of(index := index % len(self))
            if self.layout.lengths is not None:
                samples[at], keys = _without_excluded(samples[at], keys, self.layout.lengths_of(index))
            noted.append(keys if self.layout.lengths is not None else keys[0])
        ledger.note(noted if len(noted) > 1 else noted[0])
        return samples  # type: ignore[no-any-return]

    def lengths_in(self, indices: list[int], keys: list[Any]) -> list[list[int]] | None:
        """For each pack of a batch, the tokens of each row that it has been left with."""
        if self.layout.lengths is None:
            return None
        packs = (zip(self.layout.keys_of(index), self.layout.lengths_of(index), strict=True) for index in indices)
        return [[length for key, length in pack if key in kept] for pack, kept in zip(packs, keys, strict=True)]


def _without_excluded(pack: dict[str, Any], keys: list[str], lengths: list[int]) -> tuple[dict[str, Any], list[str]]:
    """A pack that has only excluded rows stays as it is, for the loader to leave out."""
    are_wanted = list(map(ledger.unseen, keys))
    if all(are_wanted) or not any(are_wanted):
        return pack, keys
    masks = dict.fromkeys(pack, np.repeat(are_wanted, lengths)) | {_LENGTHS: np.array(are_wanted)}
    kept = {
        name: list(itertools.compress(values, masks[name])) if isinstance(values, list) else values[masks[name]]
        for name, values in pack.items()
    }
    return kept, list(itertools.compress(keys, are_wanted))


def _prepare_stream(dataset: Any, preparation: Callable[[Any], Any], field: str) -> Any:
    """A stream's rows have no numbers, so their keys go through the packing. Each pack gets the list of them."""
    is_packed = []

    def naming_tokens(select: Callable[..., Any]) -> Callable[..., Any]:
        def select_columns(stream: Any, column_names: Any) -> Any:
            if _TOKENS not in column_names or field in column_names:
                return select(stream, column_names)
            is_packed.append(True)
            named = stream.map(_name_each_token, fn_kwargs={"field": field})
            return select(named, [*column_names, _ROW])

        return select_columns

    with hooks.instead_of_select_columns(type(dataset), naming_tokens):
        prepared = preparation(dataset)
    return prepared.map(_named_pack, fn_kwargs={"field": field}, remove_columns=_ROW) if is_packed else prepared


def _name_each_token(row: dict[str, Any], field: str) -> dict[str, Any]:
    return {_ROW: [str(row[field])] * len(row[_TOKENS])}


def _named_pack(pack: dict[str, Any], field: str) -> dict[str, Any]:
    pieces = [(key, len(list(tokens))) for key, tokens in itertools.groupby(pack[_ROW])]
    kept, keys = _without_excluded(pack, [key for key, _ in pieces], [length for _, length in pieces])
    return kept | {field: keys}
