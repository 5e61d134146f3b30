"""The arguments of `record` and `LedgerSampler`, checked."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset
from xxhash import xxh3_64_hexdigest

from ledger.arrays import Ints
from ledger.errors import LedgerError, check_int, warn
from ledger.format.paths import PathLike
from ledger.indexed.drawn_keys import DrawnKeys
from ledger.order.batches import NO_INDICES, Shard
from ledger.order.mixture_sampler import MixtureSampler
from ledger.plans.options import CommonOptions, check_common
from ledger.plans.shards import grouped, launched_size, locate
from ledger.samplers.adapter import SamplerAdapter
from ledger.samplers.builtin import is_builtin
from ledger.samplers.choosing import adapt_sampler, is_torch_batch_sampler
from ledger.samplers.wrapping import layers, named_shard
from ledger.samples.fingerprint import rows_of, subset_of
from ledger.samples.keys import Keys, KeysArgument, is_drawn, keys_of, only_keys, to_indices, unknown_keys


class Naming(NamedTuple):
    """The user's `keys=` and `exclude=`, which are read again when the dataset changes."""

    keys: KeysArgument
    exclude: Iterable[Any]
    is_drawn: bool
    """Whether `keys` is a function that is called for each sample as it is drawn."""
    finds_keys: bool
    """Whether loading is known to give keys."""
    does_loading: bool
    """A `LedgerSampler` leaves that to the user's loader."""
    excluded_indices: Ints
    """Those that an integration has worked out from `exclude`."""


@dataclass(frozen=True, kw_only=True)
class Options(CommonOptions):
    """What a loader over a dataset with indices is to record, and how."""

    dataset: Any
    sampler: Any
    """As the user has it, with any batch sampler around it."""
    adapter: SamplerAdapter
    keys: Keys | None
    subset: str | None
    rows: tuple[str, str] | None
    drawn_keys: DrawnKeys
    excluded_hash: str | None
    unknown_keys: list[str]
    """Those of `exclude=` that no sample has, where that may be."""
    naming: Naming

    def common_rows(self, shard: Shard) -> tuple[str, str] | None:
        """None if the sampler splits itself, since each rank may then have a dataset of its own."""
        return None if self.adapter.splits_itself(shard) else self.rows

    def has_changed(self) -> bool:
        """Whether the job has changed its dataset or its batching in place, as far as that shows at a glance."""
        adapter, outer = self.adapter, self.sampler
        if is_torch_batch_sampler(outer):
            has_other_size = (outer.batch_size, bool(outer.drop_last)) != (adapter.batch_size, adapter.drop_last)
            if has_other_size or outer.sampler is not adapter.sampler:
                return True
        if len(self.dataset) != adapter.dataset_length or (self.keys is not None and self.keys.have_moved()):
            return True
        return adapter.each_once and not is_builtin(adapter.sampler, adapter.dataset_length)

    @property
    def dataset_fingerprint(self) -> tuple[Any, ...]:
        keys, rows = self.keys and self.keys.fingerprint, self.rows and self.rows[0]
        return self.adapter.dataset_length, keys, self.subset, rows


def dataset_length(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset):
        raise LedgerError(
            f"{type(dataset).__name__} is an IterableDataset: it has no indices for a sampler to give. "
            "Pass its DataLoader to ledger.record."
        )
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        raise LedgerError(
            f"The dataset, a {type(dataset).__name__}, has no length, so a change to it would go unnoticed. "
            "Give it a __len__."
        ) from None


def make_options(
    path: PathLike,
    dataset: Any,
    sampler: Any,
    batch_size: int | None,
    drop_last: bool,
    own_batch_sampler: Any = None,
    does_loading: bool = True,
    **arguments: Any,
) -> Options:
    """Check the arguments of `record`. `own_batch_sampler` is the one that a `DataLoader` made around `sampler`."""
    dataset_length(dataset)
    common = check_common(path, arguments)
    shard, group, local, keys, exclude, index_of, resume = (
        arguments[name] for name in ("shard", "group", "local", "keys", "exclude", "index_of", "resume")
    )
    if index_of is not None and not callable(index_of):
        raise LedgerError(f"index_of must be a function, such as lambda item: item[0], not {index_of!r:.60}.")
    if batch_size is not None:
        batch_size = check_int("batch_size", batch_size, 1)
    # To follow samples through a change of the data takes all their keys. A mixture goes by its sources' names.
    needs_table = resume == "adapt" and not any(isinstance(layer, MixtureSampler) for layer in layers(sampler))
    exclude, indices = () if exclude is None else _lasting(exclude), arguments.get("excluded_indices", NO_INDICES)
    finds_keys = common["key_finder"] is not None or common["numbers_are_keys"]
    naming = Naming(_lasting(keys), exclude, is_drawn(dataset, keys, needs_table), finds_keys, does_loading, indices)
    is_part = shard is False and not local and launched_size() > 1  # another rank may have the sample
    excluded, facts = _read_dataset(dataset, naming, may_lack=resume == "adapt" or is_part)
    if not is_part and (gone := facts["unknown_keys"]):
        warn(f"exclude has {len(gone)} key(s) that no sample has, such as {gone[0]!r}. They are taken to be gone.")
    adapter = adapt_sampler(sampler, dataset, batch_size, bool(drop_last), shard, excluded, index_of)
    if local or group is not None or grouped():
        locate(named_shard(adapter.sampler), group, local)
    return Options(
        dataset=dataset,
        sampler=sampler if own_batch_sampler is None else own_batch_sampler,
        adapter=adapter,
        naming=naming,
        **common,
        **facts,
    )


def _lasting(given: Any) -> Any:
    """The argument in a form that can be read more than once."""
    return list(given) if isinstance(given, Iterator) else given


def _read_dataset(dataset: Any, naming: Naming, may_lack: bool) -> tuple[Ints, dict[str, Any]]:
    """The excluded indices, and the fields of `Options` that depend on the dataset."""
    length, keys = len(dataset), None if naming.is_drawn else keys_of(dataset, naming.keys)
    # Without any other keys, those of `exclude=` can still come from `ledger.note`.
    checks_loaded = naming.finds_keys or (naming.does_loading and keys is None and not naming.is_drawn)
    sought = only_keys(naming.exclude) if checks_loaded or naming.is_drawn else frozenset()
    gone = set(unknown_keys(naming.exclude, keys)) if may_lack or sought else set()
    named = [sample for sample in naming.exclude if sample not in gone] if gone else naming.exclude
    named = () if sought and keys is None else named
    excluded = np.union1d(to_indices("exclude", named, length, keys), naming.excluded_indices)
    if length and excluded.size == length:
        raise LedgerError(f"exclude leaves out all {length} samples. Leave some in.")
    listed = excluded.tobytes() + (ascii(sorted(sought)).encode() if sought and (gone or keys is None) else b"")
    function = naming.keys if naming.is_drawn and callable(naming.keys) else None
    return excluded, {
        "keys": keys,
        "subset": subset_of(dataset),
        "rows": rows_of(dataset),
        "drawn_keys": DrawnKeys(function, sought, checks_loaded and bool(sought)),
        "excluded_hash": xxh3_64_hexdigest(listed) if listed else None,
        "unknown_keys": [] if sought else sorted(map(str, gone)),
    }


def as_they_are_now(options: Options) -> Options:
    """The same options, made anew from the dataset and the batch sampler as they are now."""
    excluded, facts = _read_dataset(options.dataset, options.naming, may_lack=True)
    old, outer = options.adapter, options.sampler
    batching = (outer.sampler, outer.batch_size, outer.drop_last) if is_torch_batch_sampler(outer) else None
    sampler, batch_size, drop_last = batching or (old.sampler, old.batch_size, old.drop_last)
    new = adapt_sampler(sampler, options.dataset, batch_size, bool(drop_last), old.split, excluded, old.index_of)
    new.dealing = old.dealing
    return replace(options, adapter=old.take_over(new), **facts)
