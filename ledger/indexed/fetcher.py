"""Loading batches by their indices, with the settings of the user's loader."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, cast

from msgspec.structs import replace
from torch.utils.data import DataLoader

from ledger.errors import warn
from ledger.loading.dataset_epoch import DatasetEpoch
from ledger.loading.fetcher import SETTINGS, Fetcher, WorkerSeed, has_thread_workers
from ledger.loading.relay import Relay
from ledger.loading.users_loader import UsersLoader
from ledger.loading.worker import (
    WORKER_SETTINGS,
    BatchDataset,
    Hashing,
    Indexing,
    Loaded,
    Request,
    WorkerStart,
    as_it_is,
    request_for,
)
from ledger.order.batches import BatchInfo
from ledger.randomness.devices import new_generator, start_loading
from ledger.samples.key_of import KeyFinder
from ledger.samples.marks import MARKED
from ledger.samples.prints import PRINTED


class _Requests:
    """The sampler of the inner loader: whatever the pass under way requests."""

    current: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.current)


class IndexedFetcher(Fetcher):
    """Has torch do the loading, through an inner `DataLoader` whose items are whole batches."""

    def __init__(
        self, users: UsersLoader, lookup: Indexing, hashing: Hashing, key_finder: KeyFinder | None, marks: bool = False
    ) -> None:
        """With `marks`, the first samples of each pass get marks. Without `hashing`, it is for a look."""
        super().__init__(users, key_finder, for_passes=hashing is not None)
        self.lookup, self._hashing, self._marks = lookup, hashing, marks
        self._kept_iterators, self._epoch = users.kept_iterators, DatasetEpoch.of(users.plain.dataset)
        self._requests = _Requests()
        self._inner: tuple[list[Any], DataLoader[Any]] | None = None
        """The inner loader and the settings that it was made with. It is kept for its persistent workers."""
        self._warned_of_thread = False
        self.passes_to_print = 0
        self.source_finder: KeyFinder | None = None
        self.excluded: frozenset[str] = frozenset()
        """The keys to look for in the loaded samples."""

    def for_a_look(self) -> Fetcher:
        look = IndexedFetcher(self.users, self.lookup, None, self.key_finder if self.excluded else None)
        look.excluded = self.excluded
        return look

    def open(
        self, loader: DataLoader[Any], batches: Iterator[BatchInfo], worker_seed: WorkerSeed, beside_model: bool = False
    ) -> Iterator[Loaded]:
        if (kept := self.users.kept_iterators) != self._kept_iterators:
            self._kept_iterators = kept
            self.drop_workers()
        if loader.num_workers:  # the sampler may pass its epoch on to the dataset, which the workers are about to copy
            batches = itertools.chain(list(itertools.islice(batches, 1)), batches)
        requests: Iterator[Request] = map(partial(request_for, self._hashing), batches)
        if self._marks:
            requests = itertools.chain(_changing(requests, MARKED, lambda left: {"marks": left}), requests)
        if self.passes_to_print:
            self.passes_to_print -= 1
            requests = itertools.chain(_changing(requests, PRINTED, lambda _: {"prints": True}), requests)
        if self._epoch is not None:
            self._epoch.note_effect()
        if not self.users.iterates_itself:
            return self._load(loader, worker_seed, requests, beside_model)
        return Relay(self.users, requests, partial(self._load, loader, worker_seed), self._for_passes).outputs()

    def _load(
        self, loader: DataLoader[Any], worker_seed: WorkerSeed, requests: Iterator[Request], beside_model: bool
    ) -> Iterator[Loaded]:
        seeds_globals = not (has_thread_workers(loader) or (beside_model and not loader.num_workers))
        if not seeds_globals:
            requests = map(self._warn_of_thread, requests)
        if not (loader.num_workers or loader.pin_memory):
            # All that torch's iterator would add here is its profiler label, at a tenth of a small batch's cost.
            return map(self._batches_of(loader, seeds_globals).__getitem__, requests)
        settings = [seeds_globals, *(getattr(loader, name) for name in SETTINGS)]
        if self._inner is None or self._inner[0] != settings:
            self._inner = settings, self._inner_loader(loader, seeds_globals)
        inner, self._requests.current = self._inner[1], requests
        self.workers_lent += inner.persistent_workers
        # With pin_memory alone, or with a worker that is a thread, this very object has loaded the pass before.
        cast(BatchDataset, inner.dataset).forget_generators()
        # A generator of its own keeps `iter` from drawing on the global one. It gives the workers' seeds.
        if isinstance(worker_seed, int):
            worker_seed = loader.generator or new_generator().manual_seed(worker_seed)
        inner.generator = worker_seed
        try:
            return start_loading(inner)
        finally:
            self._requests.current = ()  # torch has its iterator, and the pass need not outlive that

    def _warn_of_thread(self, request: Request) -> Request:
        if request.seed is not None and not self._warned_of_thread:
            self._warned_of_thread = True
            warn(
                f"{type(self.users.outer).__name__} loads on a thread of the training process, so the ledger seeds "
                "only the generators that the dataset holds. What draws from the global ones of torch, random or "
                "numpy will not repeat in a resume or a replay. For that, load in worker processes."
            )
        return request

    def load_one(self, loader: DataLoader[Any], request: Request) -> Any:
        """One batch, loaded in this process and apart from any pass."""

        def load(requests: Iterator[Request], beside_model: bool = False) -> Iterator[Loaded]:
            options = {"collate_fn": as_it_is, "pin_memory": loader.pin_memory, "generator": new_generator()}
            return start_loading(DataLoader(self._batches_of(loader, True), None, sampler=requests, **options))  # type: ignore[arg-type]

        if not self.users.iterates_itself:
            return next(load(iter([request])))[0]
        return next(Relay(self.users, iter([request]), load, False).outputs())[0]

    def drop_workers(self) -> None:
        self._inner = None

    def recover(self) -> None:
        """It is no longer certain which batch torch's iterator gives next."""
        self.drop_workers()

    def close(self) -> None:
        self.drop_workers()
        if self._epoch is not None:
            self._epoch.stop()

    def _batches_of(self, loader: DataLoader[Any], seeds_globals: bool) -> BatchDataset:
        naming = self.key_finder, self.source_finder, self.excluded
        return BatchDataset(loader.dataset, loader.collate_fn, self.lookup, self._epoch, seeds_globals, *naming)

    def _inner_loader(self, loader: DataLoader[Any], seeds_globals: bool) -> DataLoader[Any]:
        settings = {name: getattr(loader, name) for name in WORKER_SETTINGS if loader.num_workers}
        if loader.num_workers and self.users.keeps_workers:
            settings["persistent_workers"] = True
        return DataLoader(
            self._batches_of(loader, seeds_globals),
            batch_size=None,
            sampler=self._requests,
            collate_fn=as_it_is,
            pin_memory=loader.pin_memory,
            worker_init_fn=WorkerStart(loader.dataset, loader.worker_init_fn),
            **settings,
        )


def _changing(requests: Iterator[Request], left: int, fields: Callable[[int], dict[str, Any]]) -> Iterator[Request]:
    """Those with the first `left` samples, each with the fields for the number that is still left."""
    while left > 0 and (request := next(requests, None)) is not None:
        yield replace(request, **fields(left))
        left -= len(request.items)
