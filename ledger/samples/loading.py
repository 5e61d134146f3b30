"""Loading one batch under its seeds. This is all of the ledger that runs in a worker."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch.utils.data import Dataset, get_worker_info

from ledger.errors import LedgerError
from ledger.order import generators, seeds
from ledger.samples.digest import digest_of

Request = tuple[list[int], int | None, list[int] | None, bool]
"""Indices, their seed, their offsets if each sample is seeded, and whether to hash the batch."""
Lookup = Literal["each", "one", "list"]
"""How a batch's indices reach the dataset. The last two are for a loader with `batch_size=None`."""


@dataclass
class BatchDataset(Dataset[tuple[Any, int | None]]):
    """A dataset whose items are whole batches: it answers a request with the collated batch and its digest."""

    dataset: Any
    collate: Callable[[Any], Any]
    lookup: Lookup

    def __getitem__(self, request: Request) -> tuple[Any, int | None]:
        indices, seed, offsets, hashed = request
        if seed is None:
            batch = self.collate(self.samples(indices))
        else:
            # A worker's generators are nobody else's.
            saved = generators.save_rng() if get_worker_info() is None else None
            try:
                if offsets is None:
                    generators.seed_all(seed)
                    samples = self.samples(indices)
                else:
                    samples = self._seeded_samples(indices, offsets, seed)
                    generators.seed_all(seeds.derive(seed, seeds.COLLATE, offsets[0]))
                batch = self.collate(samples)
            finally:
                if saved is not None:
                    generators.restore_rng(saved)
        return batch, digest_of(batch) if hashed else None

    def samples(self, indices: list[int]) -> Any:
        dataset = self.dataset
        if self.lookup != "each":
            return dataset[indices[0] if self.lookup == "one" else indices]
        if together := getattr(dataset, "__getitems__", None):
            return together(indices)
        return [dataset[index] for index in indices]

    def _seeded_samples(self, indices: list[int], offsets: list[int], seed: int) -> Any:
        samples = []
        for index, offset in zip(indices, offsets, strict=True):
            generators.seed_all(seeds.derive(seed, seeds.SAMPLE, offset))
            loaded = self.samples([index])
            if self.lookup == "one":
                return loaded
            if self.lookup == "list" or not isinstance(loaded, list) or len(loaded) != 1:
                raise LedgerError(
                    'seeding="sample" loads samples one by one, and this dataset puts whole batches together '
                    'itself. Use seeding="batch".'
                )
            samples.append(loaded[0])
        return samples


@dataclass
class WorkerStart:
    """The workers' `worker_init_fn`, around the user's own."""

    dataset: Any
    users: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        # Users reach their dataset through this frozen object, which would otherwise give them `BatchDataset`.
        object.__setattr__(get_worker_info(), "dataset", self.dataset)
        if self.users is not None:
            self.users(worker)


def as_it_is(loaded: Any) -> Any:
    return loaded
