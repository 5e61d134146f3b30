"""`LedgerLoader`, which `ledger.record` and `ledger.replay` return."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import DataLoader
from xxhash import xxh3_64_intdigest

from ledger.errors import LedgerError
from ledger.loader.fetch import SETTINGS, Fetcher
from ledger.loader.iterator import LoaderIterator
from ledger.loader.mixin import LoaderMixin
from ledger.loader.passes import Pass
from ledger.loader.registry import CLOSE_SECONDS
from ledger.loader.session import Session
from ledger.loader.views import TAKEN_APART, BatchSamplerView, SamplerView
from ledger.order import generators, seeds
from ledger.samples.explain import Explanation, compare
from ledger.samples.keys import to_indices
from ledger.samples.loading import Request

T = TypeVar("T")


class LedgerLoader(LoaderMixin, DataLoader[T]):
    """A `DataLoader` that knows which batch the loop has. `ledger.record` and `ledger.replay` make it."""

    _plain: DataLoader[T]
    _fetcher: Fetcher
    _thread: int
    """The one that made the loader."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise LedgerError(f"A LedgerLoader is made by ledger.record or ledger.replay. {TAKEN_APART}")

    def __iter__(self) -> LoaderIterator:  # type: ignore[override]
        return self._new_iterator(None)

    def _new_iterator(self, after: Pass | None) -> LoaderIterator:
        return LoaderIterator(self, self._session, self._fetcher, self._thread, after)

    def forever(self) -> Iterator[Any]:
        """Batches through epoch after epoch, for loops that count steps. In a replay, they end with its steps."""
        session, ended = self._session, None
        while session.has_pass_after(ended):
            batches, loads = self._new_iterator(ended), session.loads
            for batch in batches:
                yield batch
                if session.loads != loads and batches.pass_ and not batches.pass_.deferred:
                    ended = None  # the loop has rolled back, and goes on from that state
                    break
            else:
                ended = batches.pass_

    def fetch(self, indices: Iterable[Any]) -> Any:
        """Those samples, by index or key, as one collated batch. Nothing is recorded and no position moves."""
        return self._fetcher.load_one(self, self._request("fetch", indices))

    def explain(self, index: int | str) -> Explanation:
        """`dataset[index]` beside the batch made from it, and what `collate_fn` dropped or added."""
        indices, seed, _, _ = self._request("explain", [index], first_only=True)
        saved = generators.save_rng()
        try:
            generators.seed_all(seed or 0)
            # Loaded on its own, since a collate_fn may take fields out of the samples that it is given.
            sample = self.dataset[indices if self._fetcher.lookup == "list" else indices[0]]
        finally:
            generators.restore_rng(saved)
        return compare(indices[0], sample, self.fetch(indices))

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Gather and seal what is left, waiting up to `timeout` seconds for the other ranks."""
        super().close(timeout)
        self._fetcher.close()

    def _request(self, caller: str, samples: Iterable[Any], first_only: bool = False) -> Request:
        plan = self._session.plan
        indices = to_indices(caller, samples, len(self.dataset), plan.keys)[: 1 if first_only else None]  # type: ignore[arg-type]
        if not indices.size or (self._fetcher.lookup == "one" and indices.size > 1):
            wanted = "one index, as the loader has batch_size=None" if indices.size else "at least one index"
            raise LedgerError(f"{caller} needs {wanted}, and got {indices.size}.")
        seed = seeds.derive(xxh3_64_intdigest(indices.tobytes()), seeds.FETCH)
        return indices.tolist(), seed if plan.seeds_loading else None, None, False


def wrap(plain: DataLoader[T], session: Session, sampler: Any, fetcher: Fetcher) -> LedgerLoader[T]:
    """A `LedgerLoader` with the dataset and the settings of `plain`."""
    loader: LedgerLoader[T] = LedgerLoader.__new__(LedgerLoader)
    view = SamplerView(session, sampler, plain.dataset)
    settings = {name: getattr(plain, name) for name in SETTINGS}
    DataLoader.__init__(loader, plain.dataset, batch_sampler=BatchSamplerView(view, plain.batch_sampler), **settings)
    # DataLoader takes either a batch sampler or these, and frameworks read all of them.
    vars(loader).update(sampler=view, batch_size=plain.batch_size, drop_last=plain.drop_last)
    vars(loader).update(_plain=plain, _session=session, _fetcher=fetcher, _thread=threading.get_ident())
    return loader


def plain_of(loader: LedgerLoader[T]) -> DataLoader[T]:
    """The user's own loader, which `loader` was made from."""
    return loader._plain  # noqa: SLF001
