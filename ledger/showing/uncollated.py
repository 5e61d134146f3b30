"""Loading a batch of a dataset with indices as its single samples, here or in a worker."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset

from ledger.format.extras import SampleKeys
from ledger.loading.dataset_epoch import DatasetEpoch
from ledger.loading.worker import BatchDataset, Hashing, Indexing, Request, WorkerStart, as_it_is
from ledger.order.batches import LoadFacts
from ledger.randomness.devices import new_generator, start_loading
from ledger.samples.key_of import KeyFinder
from ledger.showing.leaves import Leaves, leaves_of, rows_of
from ledger.showing.named import described


class Wish(NamedTuple):
    """What to load, and what to work out for a check against the record."""

    request: Request
    lookup: Indexing
    wants_keys: bool = False


@dataclass
class Samples:
    """What a `Wish` gives, for each sample that was asked for."""

    leaves: list[Leaves]
    digest: int | None = None
    keys: SampleKeys = ()
    failure: str | None = None


@dataclass
class _Uncollated(BatchDataset):
    """Gives `Samples` in place of the batch."""

    def _collated(self, samples: Any, request: Request) -> tuple[Samples, LoadFacts]:
        count = len(request.items)
        is_list = self.lookup == "each" and isinstance(samples, list) and len(samples) == count
        if is_list or self.lookup == "one":
            found = Samples([leaves_of(sample) for sample in (samples if is_list else [samples])])
        else:
            found = Samples(rows_of(samples, count))
        found.keys = self._keys(samples, count, is_list) or ()
        if request.recorded is not None:
            found.digest = super()._digest(super()._collated(samples, request)[0], request.hashing)
        return found, LoadFacts()

    def _digest(self, batch: Samples | None, hashing: Hashing) -> int | None:
        return None if batch is None else batch.digest


@dataclass
class _Answers(Dataset[Samples]):
    """A dataset whose indices are wishes."""

    batches: _Uncollated
    key_finder: KeyFinder | None

    def __getitem__(self, wish: Wish) -> Samples:
        batches = self.batches
        batches.lookup = wish.lookup
        batches.key_finder = self.key_finder if wish.wants_keys else None
        try:
            return batches[wish.request][0] or Samples([])
        except Exception as error:
            return Samples([], failure=described(error))


class SampleLoader:
    """Loads in this process, unless the user's `worker_init_fn` prepares the dataset. Then it starts one worker."""

    def __init__(self, plain: DataLoader[Any], epoch: DatasetEpoch | None, key_finder: KeyFinder | None) -> None:
        self._answers = _Answers(_Uncollated(plain.dataset, plain.collate_fn, "each", epoch), key_finder)
        self._wishes: list[Wish] = []
        self._worker: DataLoader[Any] | None = None
        if plain.num_workers and plain.worker_init_fn is not None:
            self._worker = DataLoader(
                self._answers,
                batch_size=None,
                sampler=self._wishes,
                collate_fn=as_it_is,
                num_workers=1,
                persistent_workers=True,
                worker_init_fn=WorkerStart(plain.dataset, plain.worker_init_fn),
                multiprocessing_context=plain.multiprocessing_context,
                generator=new_generator(),
            )

    def load(self, wish: Wish) -> Samples:
        if self._worker is None:
            return self._answers[wish]
        self._wishes[:] = [wish]
        try:
            samples: Samples = list(start_loading(self._worker))[0]  # noqa: RUF015 - the pass must end before the next begins
        except Exception as error:  # `worker_init_fn` has failed, or the worker has died
            return Samples([], failure=described(error))
        return samples

    def close(self) -> None:
        self._worker = None
