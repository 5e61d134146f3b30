"""`LedgerSampler`: a batch sampler that records, for a `DataLoader` that the ledger cannot wrap."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from torch.utils.data import Sampler

from ledger.errors import LedgerError
from ledger.format.paths import PathLike
from ledger.indexed.options import make_options
from ledger.indexed.setup import IndexedSetup
from ledger.loader.making import indexed_kind
from ledger.loader.mixin import LoaderMixin, attach_session
from ledger.loader.views import SamplerView
from ledger.passes.pass_state import Mode
from ledger.samplers.adapter import ShardArgument
from ledger.samplers.wrapping import layers
from ledger.samples.keys import KeysArgument
from ledger.session.startup import refusing_together, start_recording


class LedgerSampler(LoaderMixin, Sampler[list[int]]):
    """Records as the `batch_sampler=` of a plain `DataLoader`. It seeds nothing.

    It cannot see what the loop received, so the loop goes through `track` or calls `advance`.
    `batch_size=None` says that `sampler` gives batches. `dataset` defaults to the sampler's.
    The other arguments are those of `ledger.record`.
    """

    def __init__(
        self,
        sampler: Iterable[Any],
        path: PathLike,
        batch_size: int | None,
        drop_last: bool = False,
        *,
        dataset: Any = None,
        accumulate: int | None = None,
        seed: int | None = None,
        shard: ShardArgument = None,
        group: Any = None,
        local: bool = False,
        keys: KeysArgument = None,
        exclude: Iterable[Any] = (),
        index_of: Callable[[Any], int] | None = None,
        on_error: Literal["raise", "warn"] = "warn",
        resume: Literal["exact", "adapt"] = "exact",
    ) -> None:
        with refusing_together(local):
            checked = make_options(
                path,
                _dataset_of(sampler) if dataset is None else dataset,
                sampler,
                batch_size,
                drop_last,
                does_loading=False,
                accumulate=accumulate,
                seed=seed,
                seeding="off",
                shard=shard,
                group=group,
                local=local,
                keys=keys,
                digest=False,
                exclude=exclude,
                index_of=index_of,
                on_error=on_error,
                resume=resume,
            )
            setup = IndexedSetup(checked)
        attach_session(self, start_recording(indexed_kind(setup, None), local))
        setup.hold_seed_for(self)
        self._tracking.change_mode(Mode.MANUAL)
        self.sampler = SamplerView(self._session, checked.adapter.sampler, checked.dataset)
        self.batch_size, self.drop_last = checked.adapter.batch_size, checked.adapter.drop_last

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, since a DataLoader with workers makes an iterator that it never advances.
        feed, alive = self._session.feed, _Alive()
        opened = self._session.open(alive)
        for batch in opened.queue.requests():
            feed.pass_on(opened)
            yield (batch.indices if batch.items is None else batch.items).tolist()
            feed.poll(opened)
        if opened.queue.error is not None:
            raise opened.queue.error
        feed.exhaust(opened)


class _Alive:
    """Lives as long as the generator that holds it, which cannot refer to itself."""


def _dataset_of(sampler: Any) -> Any:
    for layer in layers(sampler):
        for name in "dataset", "data_source":
            if (dataset := getattr(layer, name, None)) is not None:
                return dataset
    raise LedgerError(f"{type(sampler).__name__} does not say which dataset it samples. Pass dataset=.")
