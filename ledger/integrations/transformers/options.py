"""Getting a Trainer's plain loader, and choosing how to record it."""

import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_pt_utils import BatchRebalanceSampler

from ledger import LedgerLoader
from ledger.errors import LedgerError
from ledger.format.attempts import KeyOf
from ledger.format.paths import PathLike
from ledger.integrations.common.accelerate_dealing import is_stream
from ledger.integrations.common.helpers import replaced
from ledger.integrations.transformers.rows import Layout, Rows
from ledger.loader.framework import has_num_replicas, recorded_key_of

_meant_for_accelerate: weakref.WeakValueDictionary[int, DataLoader[Any]] = weakref.WeakValueDictionary()
"""By id, since a subclass need not be hashable."""


@dataclass(frozen=True)
class LedgerArguments:
    """The arguments that `LedgerTrainerMixin` adds."""

    directory: PathLike | None
    replay: PathLike | LedgerLoader[Any] | None
    options: dict[str, Any]
    log_samples: bool

    @property
    def naming(self) -> dict[str, Any]:
        """The options, with the `key_of` of the run that is replayed, if that is a column."""
        key_of = self.options.get("key_of") or (recorded.field if (recorded := self._recorded_key_of) else None)
        return self.options | {"key_of": key_of}

    @property
    def _recorded_key_of(self) -> KeyOf | None:
        return recorded_key_of(self.replay) if isinstance(self.replay, str | os.PathLike) else None

    def notes_rows(self, layout: Layout) -> bool:
        """Whether the keys of prepared samples come from the rows that they are made of."""
        if layout.lengths is None and self.naming["key_of"] is not None:
            return False
        return self.replay is None or layout.names is not None

    def needed_for_keys(self, columns: list[str]) -> list[str]:
        """Those of the columns that `key_of` or `source_of` may read."""
        finders = self.options.get("key_of"), self.options.get("source_of")
        if finders[0] is None and (recorded := self._recorded_key_of):
            return [name for name in columns if recorded.field in (name, None)]
        return [name for name in columns if name in finders or any(map(callable, finders))]


def unprepared(trainer: Trainer, make: Callable[[], DataLoader[Any]], settings: LedgerArguments) -> DataLoader[Any]:
    """Call `make`, which builds the Trainer's loader, and get that loader as it is before Accelerate prepares it.

    The Trainer does both in one method, and a prepared loader cannot be recorded. That method also takes the unused
    columns out of a `datasets.Dataset`. Those that `key_of` reads stay in it here, and are taken out at collation.
    """
    remove, spared = trainer._remove_unused_columns, list[str]()  # noqa: SLF001

    def sparing_keys(dataset: Any, *args: Any, **kwargs: Any) -> Any:
        smaller = remove(dataset, *args, **kwargs)
        unused = [name for name in dataset.column_names if name not in smaller.column_names]
        spared.extend(settings.needed_for_keys(unused) if unused else ())
        return dataset.remove_columns([name for name in unused if name not in spared]) if spared else smaller

    def as_it_is(loader: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(loader, DataLoader):
            _meant_for_accelerate[id(loader)] = loader
        return loader

    with (
        replaced(trainer.accelerator, "prepare", as_it_is),
        replaced(trainer.accelerator, "prepare_data_loader", as_it_is),
        replaced(trainer, "_remove_unused_columns", sparing_keys),
    ):
        loader = make()
    if spared:
        loader.collate_fn = partial(_collate_without, spared, loader.collate_fn)
    return loader


def _collate_without(columns: list[str], collate: Callable[[Any], Any], samples: list[Any]) -> Any:
    return collate([{name: value for name, value in sample.items() if name not in columns} for sample in samples])


def was_prepared(loader: Any) -> bool:
    """Whether the plain Trainer would have given it to Accelerate."""
    return id(loader) in _meant_for_accelerate


def options_for(trainer: Trainer, plain: DataLoader[Any], given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `ledger.record` that fit the Trainer's settings. Those that the user has `given` win."""
    args = trainer.args
    if trainer.get_sp_size() > 1:
        raise LedgerError(
            "Under DeepSpeed's sequence parallelism, each rank trains on a part of several ranks' batches, which "
            "the ledger cannot record. Use context parallelism, or the plain Trainer."
        )
    common = {"accumulate": args.gradient_accumulation_steps}
    common["seed"] = args.seed if args.data_seed is None else args.data_seed
    if is_stream(plain):
        return common | given
    if isinstance(rows := getattr(plain, "dataset", None), Rows):
        given = rows.layout.options(given)
    batches = getattr(plain, "batch_sampler", None)
    sampler = getattr(plain, "sampler", None) if batches is None else batches
    if has_num_replicas(sampler) or not was_prepared(plain):
        return common | given
    return common | {"shard": not isinstance(sampler, BatchRebalanceSampler)} | given
