"""Loading the batches that a pass requests, in order, with the settings of the user's loader."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ledger.loader.batch_queue import BatchQueue
from ledger.samples.loading import BatchDataset, Lookup, Request, WorkerStart, as_it_is

Loaded = Iterator[tuple[Any, int | None]]
"""Collated batches, each with its digest if one was asked for."""

_WORKER_SETTINGS = "num_workers", "timeout", "multiprocessing_context", "prefetch_factor", "persistent_workers"
SETTINGS = *_WORKER_SETTINGS, "pin_memory", "collate_fn", "worker_init_fn", "generator"
"""The attributes of a `DataLoader` that say how it loads, as against what."""


class _Requests:
    """The sampler of the inner loader: whatever the pass under way requests."""

    def __init__(self, hashed: bool) -> None:
        self.hashed = hashed
        self.queue: BatchQueue | None = None

    def __iter__(self) -> Iterator[Request]:
        for batch in self.queue.requests() if self.queue else ():
            offsets = batch.offsets.tolist() if batch.per_sample else None
            yield batch.indices.tolist(), batch.load_seed, offsets, self.hashed or batch.digest is not None


class Fetcher:
    """Has torch do the loading, through an inner `DataLoader` whose items are whole batches.

    Each method takes the loader whose dataset and settings to use, so that a setting which the user changes
    applies from the next pass on.
    """

    def __init__(self, lookup: Lookup, hashed: bool) -> None:
        self.lookup = lookup
        self._requests = _Requests(hashed)
        self._inner: tuple[list[Any], DataLoader[Any]] | None = None
        """The inner loader and the settings that it was made with. It is kept for its persistent workers."""

    def open(self, loader: DataLoader[Any], queue: BatchQueue, worker_seed: int) -> Loaded:
        """Start loading the queue's batches."""
        self._requests.queue = queue
        if not (loader.num_workers or loader.pin_memory):
            # All that torch's iterator would add here is its profiler label, at a tenth of a small batch's cost.
            return map(self._batches_of(loader).__getitem__, self._requests)
        settings = [getattr(loader, name) for name in SETTINGS]
        if self._inner is None or self._inner[0] != settings:
            self._inner = settings, self._inner_loader(loader)
        inner = self._inner[1]
        if loader.generator is None and inner.generator is not None:
            # Its own generator keeps `iter` from drawing on the global one. It gives the workers' seeds.
            inner.generator.manual_seed(worker_seed)
        return iter(inner)

    def load_one(self, loader: DataLoader[Any], request: Request) -> Any:
        """One batch, loaded in this process and apart from any pass."""
        single: DataLoader[Any] = DataLoader(
            self._batches_of(loader),
            batch_size=None,
            sampler=[request],
            collate_fn=as_it_is,
            pin_memory=loader.pin_memory,
            generator=torch.Generator(),
        )
        return next(iter(single))[0]

    def close(self) -> None:
        """Let the persistent workers go. The next `open` starts new ones."""
        self._inner = None

    def _batches_of(self, loader: DataLoader[Any]) -> BatchDataset:
        return BatchDataset(loader.dataset, loader.collate_fn, self.lookup)

    def _inner_loader(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        return DataLoader(
            self._batches_of(loader),
            batch_size=None,
            sampler=self._requests,
            collate_fn=as_it_is,
            pin_memory=loader.pin_memory,
            worker_init_fn=WorkerStart(loader.dataset, loader.worker_init_fn),
            generator=loader.generator or torch.Generator(),
            **{name: getattr(loader, name) for name in _WORKER_SETTINGS if loader.num_workers},
        )
