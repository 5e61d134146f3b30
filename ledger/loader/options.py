"""The arguments of `record` and `LedgerSampler`, checked."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset
from xxhash import xxh3_64_hexdigest

from ledger.arrays import Ints
from ledger.errors import LedgerError, check_int, warn
from ledger.format.directory import PathLike, absolute
from ledger.loader.shards import grouped, locate
from ledger.order.adapters import SamplerAdapter, ShardArgument
from ledger.order.batches import Shard
from ledger.order.choosing import adapt_sampler
from ledger.order.dealing import Dealing
from ledger.order.wrapping import named_shard
from ledger.samples.keys import Keys, KeysArgument, keys_of, to_indices, unknown_keys
from ledger.samples.selection import rows_of, subset_of


class Naming(NamedTuple):
    """The user's `keys=` and `exclude=`, which are read again when the dataset changes."""

    keys: KeysArgument
    exclude: Iterable[Any]


@dataclass(frozen=True)
class Options:
    """What a loader is to record, and how."""

    path: Path
    dataset: Any
    sampler: Any
    """As the user has it, with any batch sampler around it."""
    adapter: SamplerAdapter
    accumulate: int
    seed: int | None
    seeding: str
    group: Any
    local: bool
    keys: Keys | None
    subset: str | None
    rows: tuple[str, str] | None
    digest: bool
    excluded_hash: str | None
    on_error: str
    adapts: Naming | None
    """None with resume="exact"."""
    trial: bool = False
    """Whether this process records its shard alone, as `ledger.check` does."""
    dealing: Dealing | None = None

    def rows_for(self, shard: Shard) -> tuple[str, str] | None:
        """Where the sampler splits itself, each rank may have a dataset of its own."""
        return None if self.adapter.splits_itself(shard) else self.rows

    @property
    def dataset_fingerprint(self) -> tuple[Any, ...]:
        keys, rows = self.keys and self.keys.fingerprint, self.rows and self.rows[0]
        return self.adapter.dataset_length, keys, self.subset, rows


def dataset_length(dataset: Any) -> int:
    if isinstance(dataset, IterableDataset):
        raise LedgerError(
            f"{type(dataset).__name__} is an IterableDataset: its samples have no indices to record or to resume "
            "from. Use a dataset with __getitem__ and __len__."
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
    *,
    accumulate: int,
    seed: int | None,
    seeding: str,
    shard: ShardArgument,
    group: Any,
    local: bool,
    keys: KeysArgument,
    digest: bool,
    exclude: Iterable[Any] | None,
    index_of: Callable[[Any], int] | None,
    on_error: str,
    resume: str,
    own_batch_sampler: Any = None,
) -> Options:
    """`own_batch_sampler` is the one that a `DataLoader` has made around `sampler`."""
    length = dataset_length(dataset)
    if index_of is not None and not callable(index_of):
        raise LedgerError(f"index_of must be a function, such as lambda item: item[0], not {index_of!r:.60}.")
    if seeding not in ("batch", "sample", "off"):
        raise LedgerError(f'seeding must be "batch", "sample" or "off", not {seeding!r}.')
    if on_error not in ("raise", "warn"):
        raise LedgerError(f'on_error must be "raise" or "warn", not {on_error!r}.')
    if resume not in ("exact", "adapt"):
        raise LedgerError(f'resume must be "exact" or "adapt", not {resume!r}.')
    if seed is not None:
        if not hasattr(seed, "__index__") or not -(2**63) <= operator.index(seed) < 2**64:
            raise LedgerError(f"seed must be a whole number that fits 64 bits, not {seed!r}.")
        seed = operator.index(seed)
    if batch_size is not None:
        batch_size = check_int("batch_size", batch_size, 1)
    naming = Naming(_lasting(keys), () if exclude is None else _lasting(exclude))
    excluded, facts = _read_dataset(dataset, naming, may_lack=resume == "adapt")
    if resume == "adapt" and (gone := unknown_keys(naming.exclude, facts["keys"])):
        warn(f"exclude has {len(gone)} key(s) that no sample has, such as {gone[0]!r}. They are taken to be gone.")
    adapter = adapt_sampler(sampler, length, batch_size, bool(drop_last), shard, excluded, index_of)
    if local or group is not None or grouped():
        adapter.check_shard(locate(named_shard(adapter.sampler), group, local))
    return Options(
        path=absolute(path),
        dataset=dataset,
        sampler=sampler if own_batch_sampler is None else own_batch_sampler,
        adapter=adapter,
        accumulate=check_int("accumulate", accumulate, 1),
        seed=seed,
        seeding=seeding,
        group=group,
        local=bool(local),
        on_error=on_error,
        digest=bool(digest),
        adapts=naming if resume == "adapt" else None,
        **facts,
    )


def _lasting(given: Any) -> Any:
    return list(given) if isinstance(given, Iterator) else given


def _read_dataset(dataset: Any, naming: Naming, may_lack: bool) -> tuple[Ints, dict[str, Any]]:
    """The excluded indices, and the fields of `Options` that depend on the dataset."""
    length, keys = len(dataset), keys_of(dataset, naming.keys)
    gone = set(unknown_keys(naming.exclude, keys)) if may_lack else set()
    named = [one for one in naming.exclude if one not in gone] if gone else naming.exclude
    excluded = np.unique(to_indices("exclude", named, length, keys))
    if length and excluded.size == length:
        raise LedgerError(f"exclude leaves out all {length} samples. Leave some in.")
    excluded_hash = xxh3_64_hexdigest(excluded.tobytes()) if excluded.size else None
    return excluded, {
        "keys": keys,
        "subset": subset_of(dataset),
        "rows": rows_of(dataset),
        "excluded_hash": excluded_hash,
    }


def with_present_dataset(options: Options) -> Options:
    """The same options, made anew from the dataset as it is now."""
    assert options.adapts is not None
    excluded, facts = _read_dataset(options.dataset, options.adapts, may_lack=True)
    old, length = options.adapter, len(options.dataset)
    adapter = adapt_sampler(old.sampler, length, old.batch_size, old.drop_last, old.split, excluded, old.index_of)
    if old.each_once and not adapter.each_once:
        raise LedgerError(
            f"The dataset now has {length} samples, and its {type(old.sampler).__name__} was built for "
            f"{old.dataset_length}. Take state = loader.state_dict(), call ledger.record again on a DataLoader with a "
            "new sampler, and load the state into that."
        )
    adapter.dealing = old.dealing
    return replace(options, adapter=adapter, **facts)
