"""`loader.fetch` and `loader.explain`: loading samples that the user names, apart from any pass."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader
from xxhash import xxh3_64_intdigest

from ledger.errors import LedgerError
from ledger.indexed.fetcher import IndexedFetcher
from ledger.loading.explain import Explanation, compare
from ledger.loading.worker import Request
from ledger.order import seeds
from ledger.plans.setup import Setup
from ledger.randomness import generators
from ledger.samples.keys import to_indices


@dataclass
class SingleSamples:
    """Nothing is recorded, and no cursor moves."""

    setup: Setup
    fetcher: IndexedFetcher
    index_of: Callable[[Any], int] | None

    def fetch(self, loader: DataLoader[Any], indices: Iterable[Any]) -> Any:
        return self.fetcher.load_one(loader, self._request("fetch", indices)[1])

    def explain(self, loader: DataLoader[Any], index: int | str) -> Explanation:
        indices, request = self._request("explain", [index], first_only=True)
        items, seed = request.items, request.seed
        with generators.kept():
            generators.seed_all(seed or 0)
            # Loaded on its own, since a collate_fn may take fields out of the samples that it is given.
            sample = self.fetcher.dataset[items if self.fetcher.lookup == "list" else items[0]]
        return compare(indices[0], sample, self.fetch(loader, items))

    def _request(self, caller: str, samples: Iterable[Any], first_only: bool = False) -> tuple[list[int], Request]:
        """The samples' indices, and the request for them. With `index_of`, samples are what the sampler gives."""
        setup, items = self.setup, None
        if self.index_of is not None:
            items = list(samples)
            try:
                samples = [self.index_of(item) for item in items]
            except (TypeError, LookupError, AttributeError) as error:
                raise LedgerError(
                    f"With index_of, {caller} takes what the sampler gives, and not {items!r:.60}: {error}."
                ) from error
        indices = to_indices(caller, samples, len(self.fetcher.dataset), setup.keys)[: 1 if first_only else None]
        if not indices.size or (self.fetcher.lookup == "one" and indices.size > 1):
            wanted = "one index, as the loader has batch_size=None" if indices.size else "at least one index"
            raise LedgerError(f"{caller} needs {wanted}, and got {indices.size}.")
        seed = seeds.derive(xxh3_64_intdigest(indices.tobytes()), seeds.FETCH)
        return indices.tolist(), Request(items or indices.tolist(), seed if setup.seeds_loading else None)
