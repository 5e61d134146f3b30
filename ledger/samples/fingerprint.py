"""Fingerprints that tell a dataset without keys from the same one in another order."""

import copy
import sys
from collections.abc import Sized
from typing import Any, cast

import numpy as np
import pyarrow as pa
from torch.utils.data import ConcatDataset, Subset
from xxhash import xxh3_64

from ledger.errors import if_possible
from ledger.randomness.devices import to_numpy

_ROWS_PROBED = 16


def _is_arrow_dataset(dataset: Any) -> bool:
    """Whether it is a `Dataset` of Hugging Face's `datasets`."""
    with if_possible():  # it may be any attribute of a dataset, such as a dead weak proxy
        return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))
    return False


def subset_of(dataset: Any) -> str | None:
    """A hash of the rows that the dataset picks from what is under it. A `random_split` or a `shuffle` changes it."""
    # PyTorch Geometric shuffles and slices without a Subset. Inside a Subset that is not hashed, since the states of
    # earlier releases would no longer match. Its public `indices()` calls `len()`, which a subclass need not have.
    is_graphs = isinstance(dataset, getattr(sys.modules.get("torch_geometric.data"), "Dataset", ()))
    if is_graphs and (picked := getattr(dataset, "_indices", None)) is not None:
        return _hash_of_picked(picked, None)
    return _subsets_of(dataset)


def _subsets_of(dataset: Any) -> str | None:
    if isinstance(dataset, ConcatDataset):
        parts = [_subsets_of(part) for part in dataset.datasets]
        return xxh3_64(repr(parts).encode()).hexdigest() if any(parts) else None
    return _hash_of_picked(dataset.indices, _subsets_of(dataset.dataset)) if isinstance(dataset, Subset) else None


def _hash_of_picked(picked: Any, inner: str | None) -> str:
    if isinstance(picked, range) and len(picked) > 1 << 24:  # too long to write out
        picked = [picked.start, picked.stop, picked.step]
    return xxh3_64(to_numpy(picked, np.int64).tobytes() + repr(inner).encode()).hexdigest()


def _arrow_datasets(dataset: Any) -> list[Any]:
    """The `datasets.Dataset` that this is, or those that it holds, as a thin wrapper or a `Subset` does."""
    if _is_arrow_dataset(dataset):
        return [dataset]
    if isinstance(dataset, ConcatDataset | Subset):
        parts = dataset.datasets if isinstance(dataset, ConcatDataset) else [dataset.dataset]
        return [arrow for part in parts for arrow in _arrow_datasets(part)]
    return list(filter(_is_arrow_dataset, getattr(dataset, "__dict__", {}).values()))


def rows_of(dataset: Any) -> tuple[str, str] | None:
    """For `datasets.Dataset`s: a hash of the rows that `shuffle`, `select` and the like have picked, and a hash of
    a few rows as they are stored. The first is certain. The second also changes with the preprocessing."""
    if not (found := _arrow_datasets(dataset)):
        return None
    picked, stored = xxh3_64(), xxh3_64()
    for arrow in found:
        # The public `info` and `cache_files` say nothing about it, and its fingerprint changes with any transform.
        for chunk in () if arrow._indices is None else arrow._indices.column(0).chunks:
            picked.update(chunk.to_numpy().astype(np.int64).tobytes())
        stored.update(ascii(_probed_columns(arrow)).encode())
    return picked.hexdigest(), stored.hexdigest()


def _probed_columns(dataset: Any) -> list[str]:
    places = np.linspace(0, len(dataset) - 1, min(len(dataset), _ROWS_PROBED), dtype=int).tolist()
    # A struct is an image or a sound, with a path that differs from node to node.
    columns = [column for column in dataset.with_format("arrow")[places].columns if not pa.types.is_struct(column.type)]
    return sorted(ascii(column.to_pylist()) for column in columns)


def begins_as(dataset: Any, length: int, subset: str | None, rows: tuple[str, str] | None) -> bool:
    """Whether its first `length` samples have those fingerprints. A dataset that has none is taken on trust."""
    if len(dataset) < length:
        return False
    start = _start_of(dataset, length)
    bare = start.datasets[0] if isinstance(start, ConcatDataset) and len(start.datasets) == 1 else start
    return any(
        subset == subset_of(candidate) and (not rows or rows_of(candidate) in (None, rows))
        for candidate in (start, bare)
    )


def _start_of(dataset: Any, length: int) -> Any:
    """A dataset with the fingerprints that this one had while it was that long."""
    if len(dataset) == length:
        return dataset
    if _is_arrow_dataset(dataset):
        start = dataset.select(range(length))
        # Appending a filtered dataset gives the rows before it a list of indices that picks each in its place.
        is_in_place = start._indices is not None and np.array_equal(start._indices.column(0), np.arange(length))
        return type(start)(start.data).select(range(length)) if is_in_place else start
    if isinstance(dataset, ConcatDataset):
        starts = [0, *dataset.cumulative_sizes]
        parts = zip(dataset.datasets, starts, dataset.cumulative_sizes, strict=False)
        return ConcatDataset(
            [_start_of(part, min(end, length) - start) for part, start, end in parts if start < length]
        )
    shorter = copy.copy(dataset) if hasattr(dataset, "__dict__") else dataset
    for name, value in getattr(shorter, "__dict__", {}).items():
        picks_rows = name in ("indices", "_indices") and isinstance(value, Sized) and len(value) == len(dataset)
        if picks_rows:
            vars(shorter)[name] = cast(Any, value)[:length]
        elif _is_arrow_dataset(value) and len(value) == len(dataset) and not isinstance(dataset, Subset):
            vars(shorter)[name] = _start_of(value, length)
    return shorter
