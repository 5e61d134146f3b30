"""What the user has passed to `record` or `replay`: a `DataLoader`, a subclass, or a wrapper around one."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler, SequentialSampler

from ledger.errors import LedgerError
from ledger.loading.iterables import Batches, StatefulBatches, as_dataset, keeps_its_streams_state
from ledger.loading.worker import Indexing, as_it_is
from ledger.randomness import generators
from ledger.samplers.choosing import is_torch_batch_sampler
from ledger.samplers.wrapping import torch_twin

_WHAT_IS_LOADED = "dataset", "sampler", "batch_sampler"


@dataclass(frozen=True)
class UsersLoader:
    """The user's object, and the `DataLoader` at its heart."""

    outer: Any
    """The object itself. It is `plain`, unless it is a wrapper."""
    plain: DataLoader[Any]
    attribute: str | None = None
    """The wrapper's name for `plain`."""

    @property
    def is_stream(self) -> bool:
        return isinstance(self.plain.dataset, IterableDataset)

    @property
    def is_bare(self) -> bool:
        """Whether the job loops over an iterable of batches itself. `plain` is then ours, and only passes it on."""
        return self.outer is self.plain.dataset or isinstance(self.plain.dataset, Batches)

    @property
    def _index_sampler(self) -> Any:
        return self.plain.sampler if self.plain.batch_sampler is None else self.plain.batch_sampler

    @property
    def keeps_workers(self) -> bool:
        """Whether it is timm's `MultiEpochsDataLoader` or one of its many copies. Those repeat their sampler for ever
        only to keep their workers from one epoch to the next, as `persistent_workers` does."""
        return type(self._index_sampler).__name__ == "_RepeatSampler" and hasattr(self._index_sampler, "sampler")

    @property
    def kept_iterators(self) -> dict[str, Any]:
        """Torch's iterators that such a loader holds, by name. It makes new ones to restart its workers."""
        held = vars(self.plain).items() if self.keeps_workers else ()
        return {name: value for name, value in held if name != "_iterator" and isinstance(value, Iterator)}

    @property
    def sampler(self) -> Any:
        """What gives the batches' indices: the batch sampler, or with `batch_size=None` the sampler."""
        return self._index_sampler.sampler if self.keeps_workers else self._index_sampler

    @property
    def batches_by_torch(self) -> bool:
        return is_torch_batch_sampler(self.sampler)

    @property
    def subclass_iterates(self) -> bool:
        """Whether the `DataLoader` is of a subclass that has a part in making the batches."""
        bases = type(self.plain).__mro__
        owners = (next(base for base in bases if name in vars(base)) for name in ("__iter__", "_get_iterator"))
        return any(torch_twin(owner) is not DataLoader for owner in owners)

    @property
    def iterates_itself(self) -> bool:
        return self.attribute is not None or self.subclass_iterates

    def lookup(self, has_index_of: bool) -> Indexing:
        sampler = self.sampler
        if self.plain.batch_sampler is not None:
            return "each"
        if is_torch_batch_sampler(sampler):
            return "list"
        if isinstance(sampler, DistributedSampler) or torch_twin(type(sampler)) in (SequentialSampler, RandomSampler):
            return "one"
        # With batch_size=None, only what the sampler gives tells whether the dataset takes lists.
        with generators.kept():
            try:
                generators.seed_all(0)
                first = next(iter(copy.deepcopy(sampler, {id(self.plain.dataset): self.plain.dataset})), 0)
            except TypeError:  # it holds a running iterator. The pass says so, if it gives anything but single indices
                first = 0
        is_many = isinstance(first, list if has_index_of else Iterable) and getattr(first, "ndim", None) != 0
        return "list" if is_many else "one"


def _only_wraps(outer: DataLoader[Any], inner: DataLoader[Any]) -> bool:
    """Whether `outer` is a `DataLoader` only to pass for one, as Ray Train's is: it has no data or order of its own."""
    return all(vars(outer)[name] is getattr(inner, name) for name in _WHAT_IS_LOADED if name in vars(outer))


def examine(given: Any) -> UsersLoader:
    """Find the `DataLoader` in what the user has passed, or make one around a bare stream."""
    if isinstance(given, IterableDataset) and not isinstance(given, DataLoader):
        # webdataset's WebLoader is a pipeline whose first stage is a DataLoader, and often its only one.
        stages = getattr(given, "pipeline", None)
        if isinstance(stages, list) and len(stages) == 1 and type(stages[0]) is DataLoader and given.repetitions == 1:  # type: ignore[attr-defined]
            return UsersLoader(given, stages[0])
        return _bare(given, given)
    if isinstance(given, DataLoader) and keeps_its_streams_state(given):
        return _bare(given, StatefulBatches(given))
    inside = [name for name, value in getattr(given, "__dict__", {}).items() if isinstance(value, DataLoader)]
    if issubclass(type(given), DataLoader):
        if not (inside and UsersLoader(given, given).subclass_iterates):
            return UsersLoader(given, given)
        if len(inside) == 1 and _only_wraps(given, getattr(given, inside[0])):
            return UsersLoader(given, getattr(given, inside[0]), inside[0])
    if isinstance(given, DataLoader):  # also Accelerate's, which only claims to be one
        raise LedgerError(
            f"{type(given).__name__} iterates over another loader inside it. Record that loader before it is wrapped, "
            "and for a framework use its module in ledger.integrations."
        )
    if len(inside) == 1 and hasattr(type(given), "__iter__"):
        return UsersLoader(given, getattr(given, inside[0]), inside[0])
    if (batches := as_dataset(given)) is None:
        raise LedgerError(
            f"A torch DataLoader, or an iterable of batches, is needed here, not a {type(given).__name__}. "
            "Wrap the dataset in a DataLoader."
        )
    return _bare(given, batches)


def _bare(given: Any, batches: IterableDataset[Any]) -> UsersLoader:
    return UsersLoader(given, DataLoader(batches, batch_size=None, collate_fn=as_it_is))
