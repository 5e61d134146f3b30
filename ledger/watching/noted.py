"""`ledger.note` in a watched job that has no loader. Each call passes through a loader of our own, as one batch."""

import os
from collections import deque
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ledger.samples.noting import note
from ledger.watching.process import harmless, this, thread


class Noted(IterableDataset[Any]):
    """Its batches have keys and no content."""

    def __init__(self) -> None:
        self.due: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        while True:
            note(self.due.popleft())
            yield ()


_loaders: dict[bool, tuple[DataLoader[Any], Iterator[Any]]] = {}
"""By whether gradients are on, since an evaluation often calls the very function that training does."""
os.register_at_fork(after_in_child=_loaders.clear)


@harmless
def hear(keys: Any) -> None:
    if thread.is_loading or get_worker_info() is not None:
        return
    with this.lock:
        if this.watcher is not None and this.watcher.has_keyed_loader(besides=Noted.__name__):
            return  # the job is looking at a sample of a dataset that it reads through that loader
        if (mode := torch.is_grad_enabled()) not in _loaders:
            # With a generator of its own, it draws nothing from the job's.
            loader = DataLoader(Noted(), None, generator=torch.Generator(torch.get_default_device()))
            _loaders[mode] = loader, iter(loader)
        loader, batches = _loaders[mode]
        cast(Noted, loader.dataset).due.append(keys)
        next(batches)
