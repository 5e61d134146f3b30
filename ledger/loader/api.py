"""`ledger.record` and `ledger.replay`."""

import copy
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from ledger.errors import LedgerError
from ledger.format.directory import PathLike, absolute
from ledger.loader.fetch import Fetcher
from ledger.loader.loader import LedgerLoader, plain_of, wrap
from ledger.loader.mixin import session_of
from ledger.loader.options import Options, dataset_length, make_options
from ledger.loader.recorded_steps import RecordedSteps
from ledger.loader.replay_plan import ReplayPlan
from ledger.loader.sampler import LedgerSampler
from ledger.loader.shards import ShardSpec
from ledger.loader.startup import start_recording, start_replay
from ledger.order import generators
from ledger.order.adapters import named_shard
from ledger.samples.keys import KeysArgument, keys_of
from ledger.samples.loading import Lookup

T = TypeVar("T")


def record(
    loader: DataLoader[T],
    path: PathLike,
    *,
    accumulate: int = 1,
    seed: int | None = None,
    seeding: Literal["batch", "sample", "off"] = "batch",
    shard: bool | None = None,
    group: Any = None,
    local: bool = False,
    keys: KeysArgument = None,
    digest: bool = False,
    exclude: Iterable[Any] = (),
) -> LedgerLoader[T]:
    """A loader that gives the same batches as `loader`, and records each under `path`. Every rank calls this.

    Args:
        accumulate: batches to an optimizer step.
        seed: the run's seed; by default that of the sampler's generator, or else `torch.initial_seed()`, on
            rank 0. A loaded state brings its own.
        seeding: seed the global generators around each "batch", around each "sample", or "off".
        shard: for a sampler without `num_replicas` on several ranks: True to have it split, False if it
            splits itself.
        group: the data-parallel process group, where that is not the whole job.
        local: record as a world of one, for a loader that a single rank uses.
        keys: a lasting name for each sample, as a sequence or a function of the index. False for none.
        digest: store a hash of each batch's content, which a replay checks.
        exclude: indices or keys to leave out.
    """
    lookup: Lookup = "each"

    def options() -> Options:
        nonlocal lookup
        plain = _plain(loader)
        if isinstance(plain.batch_sampler, LedgerSampler):
            raise LedgerError("This loader's batch sampler is a LedgerSampler, which records already. Use one of them.")
        if plain.num_workers and not getattr(plain, "in_order", True):
            raise LedgerError(
                "With in_order=False, workers deliver batches as they finish, in an order that no resume could "
                "repeat. Leave in_order at True."
            )
        lookup = _lookup(plain)
        if lookup == "list" and seeding == "sample":
            raise LedgerError('seeding="sample" needs a loader that looks samples up one by one. Use "batch".')
        return make_options(
            *(path, plain.dataset, _sampler(plain), 1 if lookup == "one" else None, False),
            accumulate=accumulate,
            seed=seed,
            seeding=seeding,
            shard=shard,
            group=group,
            local=local,
            keys=keys,
            digest=digest,
            exclude=exclude,
        )

    session, checked = start_recording(options, local)
    return wrap(_plain(loader), session, checked.adapter.sampler, Fetcher(lookup, checked.digest))


def replay(
    loader: DataLoader[T],
    path: PathLike,
    *,
    start: int = 0,
    stop: int | None = None,
    ranks: Iterable[int] | int | None = None,
    attempt: int | None = None,
    into: PathLike | None = None,
) -> LedgerLoader[T]:
    """A loader with the dataset and settings of `loader` that gives the batches recorded under `path`.

    Args:
        start: the first step; by default the history's first.
        stop: the step to stop before.
        ranks: the recorded ranks that this process plays; by default its share of them.
        attempt: the attempt whose history is played; by default the newest.
        into: a directory in which the replay, and what it logs, is recorded as a run of its own.
    """
    plain = _plain(loader)
    if isinstance(loader, LedgerLoader):
        keys, shard_spec = session_of(loader).plan.keys, session_of(loader).plan.shard_spec
    else:
        keys, shard_spec = keys_of(plain.dataset, None), ShardSpec(named_shard(_sampler(plain)))
    steps = RecordedSteps(path, start, stop, ranks, attempt)
    plan = ReplayPlan(steps, plain.dataset, keys, None if into is None else absolute(into), shard_spec)
    return wrap(plain, start_replay(plan), plain.sampler, Fetcher(_lookup(plain), hashed=False))


def _plain(loader: DataLoader[T]) -> DataLoader[T]:
    if isinstance(loader, LedgerLoader):
        return plain_of(loader)
    if not isinstance(loader, DataLoader):
        raise LedgerError(f"A torch DataLoader is needed here, not a {type(loader).__name__}. Wrap the dataset in one.")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise LedgerError(
            f"{type(loader).__name__} has an __iter__ of its own, which would be left out. Record a plain "
            "DataLoader with the same settings, and wrap the recorded one."
        )
    dataset_length(loader.dataset)
    return loader


def _sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _lookup(loader: DataLoader[Any]) -> Lookup:
    if loader.batch_sampler is not None:
        return "each"
    if isinstance(loader.sampler, BatchSampler | DistributedSampler):
        return "list" if isinstance(loader.sampler, BatchSampler) else "one"
    # With batch_size=None, only what the sampler gives tells whether the dataset takes lists.
    saved = generators.save_rng()
    try:
        generators.seed_all(0)
        first = next(iter(copy.copy(loader.sampler)), 0)
    except TypeError:  # it cannot be copied, and is refused later
        first = 0
    finally:
        generators.restore_rng(saved)
    return "list" if isinstance(first, Iterable) and getattr(first, "ndim", None) != 0 else "one"
