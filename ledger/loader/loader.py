"""`LedgerLoader`."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader
from xxhash import xxh3_64_intdigest

from ledger.errors import LedgerError
from ledger.loader.cursor import Cursor
from ledger.loader.iterator import Loaded, LoaderIterator
from ledger.loader.mixin import LoaderMixin
from ledger.loader.passes import Pass
from ledger.loader.registry import CLOSE_SECONDS
from ledger.loader.views import TAKEN_APART, BatchSamplerView, SamplerView
from ledger.order import generators, seeds
from ledger.samples.explain import Explanation, compare
from ledger.samples.keys import to_indices
from ledger.samples.loading import BatchDataset, Lookup, Request, WorkerStart, as_it_is

T = TypeVar("T")

_WORKER_SETTINGS = (
    "num_workers",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)
_SETTINGS = *_WORKER_SETTINGS, "pin_memory", "collate_fn", "worker_init_fn", "generator"


class _Requests:
    """The sampler of the inner loader: whatever the pass under way dispatches."""

    def __init__(self, hashed: bool) -> None:
        self.hashed = hashed
        self.source: Pass | None = None

    def __iter__(self) -> Iterator[Request]:
        for draw in self.source.dispatch() if self.source else ():
            positions = draw.positions.tolist() if draw.per_sample else None
            yield draw.indices.tolist(), draw.load_seed, positions, self.hashed or draw.digest is not None


class LedgerLoader(LoaderMixin, DataLoader[T]):
    """A `DataLoader` that knows which batch the loop has. `ledger.record` and `ledger.replay` make it."""

    _plain: DataLoader[T]
    _lookup: Lookup
    _requests: _Requests
    _inner: tuple[list[Any], DataLoader[Any]] | None
    """The loader that does the work, and the settings that it was made with."""
    _thread: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise LedgerError(f"A LedgerLoader is made by ledger.record or ledger.replay. {TAKEN_APART}")

    @classmethod
    def _around(
        cls, plain: DataLoader[T], cursor: Cursor, sampler: Any, lookup: Lookup, hashed: bool
    ) -> "LedgerLoader[T]":
        self = cls.__new__(cls)
        view = SamplerView(cursor, sampler, plain.dataset)
        settings = {name: getattr(plain, name) for name in _SETTINGS}
        batches = BatchSamplerView(view, plain.batch_sampler)
        DataLoader.__init__(self, plain.dataset, batch_sampler=batches, **settings)
        # DataLoader takes either a batch sampler or these, and frameworks read all of them.
        vars(self).update(sampler=view, batch_size=plain.batch_size, drop_last=plain.drop_last)
        self._plain, self._cursor, self._lookup = plain, cursor, lookup
        self._requests = _Requests(hashed)
        self._inner = None
        self._thread = threading.get_ident()
        return self

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return self._batches(None)

    def forever(self) -> Iterator[Any]:
        """Batches through epoch after epoch, for loops that count steps. A replay's end with its steps."""
        cursor, ended = self._cursor, None
        while cursor.has_pass_after(ended):
            batches, loads = self._batches(ended), cursor.loads
            for batch in batches:
                yield batch
                if cursor.loads != loads and batches.pass_ and not batches.pass_.deferred:
                    ended = None  # the loop has rolled back, and goes on from that state
                    break
            else:
                ended = batches.pass_

    def fetch(self, indices: Iterable[Any]) -> Any:
        """Those samples, by index or key, as one collated batch. Nothing is recorded and no position moves."""
        request = self._request("fetch", indices)
        single: DataLoader[Any] = DataLoader(
            self._loading(),
            batch_size=None,
            sampler=[request],
            collate_fn=as_it_is,
            pin_memory=self.pin_memory,
            generator=torch.Generator(),
        )
        return next(iter(single))[0]

    def explain(self, index: int | str) -> Explanation:
        """`dataset[index]` beside the batch made from it, and what `collate_fn` dropped or added."""
        indices, seed, _, _ = self._request("explain", [index], first_only=True)
        saved = generators.save_rng()
        try:
            generators.seed_all(seed or 0)
            # Loaded on its own, since a collate_fn may take fields out of the samples that it is given.
            sample = self.dataset[indices if self._lookup == "list" else indices[0]]
        finally:
            generators.restore_rng(saved)
        return compare(indices[0], sample, self.fetch(indices))

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Gather and seal what is left, waiting up to `timeout` seconds for the other ranks."""
        super().close(timeout)
        self._inner = None

    def _request(self, caller: str, samples: Iterable[Any], first_only: bool = False) -> Request:
        indices = to_indices(caller, samples, len(self.dataset), self._cursor.keys)[: 1 if first_only else None]  # type: ignore[arg-type]
        if not indices.size or (self._lookup == "one" and indices.size > 1):
            wanted = "one index, as the loader has batch_size=None" if indices.size else "at least one index"
            raise LedgerError(f"{caller} needs {wanted}, and got {indices.size}.")
        seed = seeds.derive(xxh3_64_intdigest(indices.tobytes()), seeds.FETCH)
        return indices.tolist(), seed if self._cursor.seeds_loading else None, None, False

    def _batches(self, after: Pass | None) -> LoaderIterator:
        return LoaderIterator(self._cursor, self._load, self.num_workers > 0, self._thread, after)

    def _loading(self) -> BatchDataset:
        return BatchDataset(self.dataset, self.collate_fn, self._lookup)

    def _load(self, source: Pass, afresh: bool) -> Loaded:
        self._requests.source = source
        if not (self.num_workers or self.pin_memory):
            # All that torch's iterator would add here is its profiler label, at a tenth of a small batch's cost.
            return map(self._loading().__getitem__, self._requests)
        settings = [getattr(self, name) for name in _SETTINGS]
        if afresh or self._inner is None or self._inner[0] != settings:
            self._inner = settings, self._inner_loader()
        inner = self._inner[1]
        if self.generator is None and inner.generator is not None:
            # Its own generator keeps `iter` from drawing on the global one. It gives the workers' seeds.
            inner.generator.manual_seed(self._cursor.worker_seed(source))
        return iter(inner)

    def _inner_loader(self) -> DataLoader[Any]:
        return DataLoader(
            self._loading(),
            batch_size=None,
            sampler=self._requests,
            collate_fn=as_it_is,
            pin_memory=self.pin_memory,
            worker_init_fn=WorkerStart(self.dataset, self.worker_init_fn),
            generator=self.generator or torch.Generator(),
            **{name: getattr(self, name) for name in _WORKER_SETTINGS if self.num_workers},
        )
