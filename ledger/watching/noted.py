"""`ledger.note` in a watched job that has no loader. Each call passes through a loader of our own, as one batch."""

import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ledger.samples.noting import note
from ledger.watching.process import harmless, this, thread


class Noted(IterableDataset[None]):
    """Its batches have keys and no content."""

    def __init__(self) -> None:
        self.due: deque[Any] = deque()

    def __iter__(self) -> Iterator[None]:
        while True:
            note(self.due.popleft())
            yield ()  # type: ignore[misc]


_loaders: dict[bool, tuple[Noted, Iterator[Any]]] = {}
"""By whether gradients are on, since an evaluation often calls the very function that training does."""
os.register_at_fork(after_in_child=_loaders.clear)


@harmless
def hear(keys: Any) -> None:
    if thread.is_loading or get_worker_info() is not None:
        return
    with this.lock:
        if (mode := torch.is_grad_enabled()) not in _loaders:
            if this.watcher is not None and this.watcher.has_loader_besides(Noted.__name__):
                return  # the job is looking at a sample of a dataset that it reads through a loader
            # With a generator of its own, it draws nothing from the job's.
            loader = DataLoader(noted := Noted(), None, generator=torch.Generator(torch.get_default_device()))
            _loaders[mode] = noted, iter(vars(noted).setdefault("loader", loader))
        noted, batches = _loaders[mode]
        noted.due.append(keys)
        next(batches)
