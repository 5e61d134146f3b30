"""Lasting names for a dataset's samples."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch.utils.data import ConcatDataset, Subset
from xxhash import xxh3_64

from ledger.arrays import Ints
from ledger.errors import LedgerError
from ledger.order.batches import NO_INDICES
from ledger.randomness.devices import to_numpy
from ledger.reading.scan.key_lookup import indices_by_key, root_of
from ledger.samples.key_of import storable

KeysArgument = Iterable[Any] | Callable[[int], Any] | Literal[False] | None
_FILE_NAME = re.compile(r"[^\s@]{1,1024}\.\w{1,8}")
_SPOT_CHECKS = 16
MOST_LISTED = 1 << 20
_TEXT = pa.large_string()


@dataclass(frozen=True)
class Keys:
    """The key of each index, as given to `record` or found in the dataset."""

    values: pa.Array
    given: bool
    fingerprint: str
    spot_checks: list[tuple[Any, int, Any]] = field(default_factory=list)
    """A few of the paths that were found: the dataset, the place in its `samples`, and the path."""

    def have_moved(self) -> bool:
        """Whether the dataset's `samples` are in another order by now."""
        return any(_path(dataset.samples[at]) != path for dataset, at, path in self.spot_checks)


def is_drawn(dataset: Any, given: KeysArgument, needs_table: bool) -> bool:
    """Whether `keys=` is a function to call for each sample as it is drawn, instead of for all of them at once."""
    if not callable(given) or not (length := len(dataset)):
        return False
    return isinstance(given(0), list | range | np.ndarray) or (length > MOST_LISTED and not needs_table)


def keys_of(dataset: Any, given: KeysArgument) -> Keys | None:
    if given is False:
        return None
    if given is None:
        spot_checks: list[tuple[Any, int, Any]] = []
        found = _found(dataset, spot_checks)
        return found and Keys(found[0], False, _fingerprint(found[1]), spot_checks)
    if callable(given):
        given = [given(index) for index in range(len(dataset))]
        if at := next((at for at, key in enumerate(given) if isinstance(key, list)), 0):
            raise LedgerError(f"keys gives a list for index {at}, and none for index 0. Give a list for every index.")
    if isinstance(given, str | bytes | set | frozenset | dict) or not isinstance(given, Iterable):
        raise LedgerError(f"keys must be a sequence with a name for each sample, or a function, not {given!r:.60}.")
    values = _fitted(_text(given), dataset)
    return Keys(values, True, _fingerprint(values))


def _fitted(values: pa.Array, dataset: Any) -> pa.Array:
    """The keys of a `Subset` may be given as those of the dataset under it."""
    lengths = [len(dataset)]
    subsets = []
    while len(values) != lengths[-1] and isinstance(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
        lengths.append(len(dataset))
    if len(values) != lengths[-1]:
        raise LedgerError(f"keys has {len(values)} names, and the dataset has {lengths[0]} samples. Give one each.")
    for subset in reversed(subsets):
        values = _taken(values, subset)
    return values


def _taken(values: pa.Array, subset: Subset[Any]) -> pa.Array:
    return values.take(to_numpy(subset.indices, np.int64) % max(1, len(values)))


def _path(sample: Any) -> Any:
    return sample[0] if isinstance(sample, list | tuple) and sample else sample


def _found(dataset: Any, spot_checks: list[tuple[Any, int, Any]]) -> tuple[pa.Array, pa.Array] | None:
    """The paths in an `ImageFolder`-like `samples`, and the same without their common folder, which may
    differ from node to node and after a move."""
    if isinstance(dataset, Subset):
        inner = _found(dataset.dataset, spot_checks)
        return inner and (_taken(inner[0], dataset), _taken(inner[1], dataset))
    if isinstance(dataset, ConcatDataset):
        parts = [_found(part, spot_checks) for part in dataset.datasets]
        if not any(parts):
            return None
        sizes = np.diff(dataset.cumulative_sizes, prepend=0).tolist()
        filled = [part or (pa.nulls(size, _TEXT),) * 2 for part, size in zip(parts, sizes, strict=True)]
        return pa.concat_arrays([part[0] for part in filled]), pa.concat_arrays([part[1] for part in filled])
    owner = dataset if hasattr(dataset, "samples") else getattr(dataset, "reader", None)  # timm's has a reader
    samples = getattr(owner, "samples", None)
    if not isinstance(samples, list | tuple) or not samples or len(samples) != len(dataset):
        return None
    paths = list(map(_path, samples))
    if not all(issubclass(kind, str | os.PathLike) for kind in set(map(type, paths))):
        return None
    some = [(owner, at, paths[at]) for at in range(0, len(paths), -(-len(paths) // _SPOT_CHECKS))]
    # A list of texts has the same shape, and must not be copied into the run. Nor must a URL with a password.
    if not all(not isinstance(path, str) or _is_path(path, getattr(owner, "root", None)) for *_, path in some):
        return None
    spot_checks += some
    values = _text(paths)
    return values, pc.utf8_slice_codeunits(values, len(root_of(values)))


def _is_path(text: str, root: Any) -> bool:
    whole = os.path.join(root, text) if isinstance(root, str | os.PathLike) else text
    return bool(_FILE_NAME.fullmatch(text)) or os.path.exists(text) or os.path.exists(whole)


def _text(names: Iterable[Any]) -> pa.Array:
    if isinstance(names, pa.ChunkedArray):
        names = names.combine_chunks()
    elif not isinstance(names, list | pa.Array):
        names = names.tolist() if hasattr(names, "tolist") else list(names)
    try:
        return names.cast(_TEXT) if isinstance(names, pa.Array) else pa.array(names, _TEXT)
    except (pa.ArrowException, UnicodeError):
        texts = (os.fsdecode(name) if isinstance(name, bytes | os.PathLike) else str(name) for name in names)
        return pa.array(list(map(storable, texts)), _TEXT)


def _fingerprint(values: pa.Array) -> str:
    values = values.fill_null("")
    _, offsets, data = values.buffers()
    edges = np.frombuffer(offsets, "<i8")[values.offset : values.offset + len(values) + 1]
    hasher = xxh3_64(np.diff(edges).data)
    hasher.update(memoryview(data or b"")[edges[0] : edges[-1]])
    return hasher.hexdigest()


def to_indices(name: str, samples: Iterable[Any], length: int, keys: Keys | None) -> Ints:
    """Indices from indices or keys, in their order. A key that several samples have stands for them all."""
    if isinstance(samples, str | bytes) or not isinstance(samples, Iterable):
        raise LedgerError(f"{name} needs a list of indices or keys, not {samples!r:.60}.")
    items: Sequence[Any] = samples.tolist() if hasattr(samples, "tolist") else list(samples)
    if not isinstance(items, list):
        raise LedgerError(f"{name} needs a list of indices or keys, not the single {items!r:.60}.")
    if not items:
        return NO_INDICES
    if all(isinstance(item, str | os.PathLike) for item in items):
        return _by_key(name, _text(items), keys)
    for item in items:
        if not _is_index(item, length):
            raise LedgerError(
                f"{name} has {item!r:.60}, and the dataset's indices are 0 to {length - 1}. "
                "Give indices only, or keys only."
            )
    return np.array([int(item) for item in items], np.int64)


def _is_list(samples: Any) -> bool:
    return isinstance(samples, Iterable) and not isinstance(samples, str | bytes) and getattr(samples, "ndim", 1) > 0


def only_keys(samples: Any) -> frozenset[str]:
    """The keys in a list that has nothing else. Any other is left for `to_indices` to judge."""
    items = samples.to_pylist() if isinstance(samples, pa.Array | pa.ChunkedArray) else samples
    are_keys = _is_list(samples) and all(isinstance(item, str | os.PathLike) for item in items)
    return frozenset(_text(list(items)).to_pylist() if are_keys else ())


def unknown_keys(samples: Any, keys: Keys | None) -> list[Any]:
    """Those in a list of keys that name no sample. Anything else is left for `to_indices` to judge."""
    if keys is None or not _is_list(samples):
        return []
    if not (named := [sample for sample in samples if isinstance(sample, str | os.PathLike)]):
        return []
    texts = _text(named).to_pylist()
    found = indices_by_key(keys.values, texts)
    return [sample for sample, text in zip(named, texts, strict=True) if text not in found]


def _is_index(item: Any, length: int) -> bool:
    try:
        return not isinstance(item, bool) and 0 <= operator.index(item) < length
    except TypeError:
        return False


def _by_key(name: str, wanted: pa.Array, keys: Keys | None) -> Ints:
    if keys is None:
        raise LedgerError(f"{name} has the key {wanted[0].as_py()!r}, and the dataset has no keys. Pass keys=.")
    by_key = indices_by_key(keys.values, wanted.to_pylist())
    try:
        return np.array([index for key in wanted.to_pylist() for index in by_key[key]], np.int64)
    except KeyError as error:
        raise LedgerError(
            f"{name} has the key {error.args[0]!r}, which no sample has. Keys look like {keys.values[0].as_py()!r}."
        ) from None
