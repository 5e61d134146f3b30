"""`ledger.record` and `ledger.replay`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Literal, TypeVar

from torch.utils.data import DataLoader

from ledger.errors import LedgerError
from ledger.format.directory import PathLike, absolute
from ledger.loader.fetch import Fetcher, check_seeding
from ledger.loader.loader import LedgerLoader, users_of, wrap
from ledger.loader.mixin import session_of
from ledger.loader.options import Options, dataset_length, make_options
from ledger.loader.recorded_steps import RecordedSteps
from ledger.loader.replay_plan import ReplayPlan
from ledger.loader.sampler import LedgerSampler
from ledger.loader.shards import ShardSpec
from ledger.loader.startup import start_recording, start_replay
from ledger.loader.users_loader import UsersLoader, examine
from ledger.order.adapters import ShardArgument
from ledger.order.choosing import is_torch_batch_sampler
from ledger.order.dealing import Dealing
from ledger.order.wrapping import named_shard
from ledger.samples.keys import KeysArgument, keys_of
from ledger.samples.loading import Lookup

T = TypeVar("T")


def record(
    loader: DataLoader[T] | Iterable[Any],
    path: PathLike,
    *,
    accumulate: int = 1,
    seed: int | None = None,
    seeding: Literal["batch", "sample", "off"] = "batch",
    shard: ShardArgument = None,
    group: Any = None,
    local: bool = False,
    keys: KeysArgument = None,
    digest: bool = False,
    exclude: Iterable[Any] = (),
    index_of: Callable[[Any], int] | None = None,
    on_error: Literal["raise", "warn"] = "raise",
    resume: Literal["exact", "adapt"] = "exact",
) -> LedgerLoader[T]:
    """A loader that gives the same batches as `loader`, and records each under `path`. Every rank calls this.

    Args:
        loader: a `DataLoader`, a subclass of it, or a wrapper that holds one, such as a prefetcher.
        accumulate: batches to an optimizer step.
        seed: the run's seed; by default that of the sampler's generator, or else `torch.initial_seed()`, on
            rank 0. A second loader of the job gets another. A loaded state brings its own.
        seeding: seed the global generators around each "batch", around each "sample", or "off".
        shard: for a sampler without `num_replicas` on several ranks: True to deal out its samples, "batches" to
            deal out whole batches, False if it splits itself.
        group: the data-parallel process group, where that is not the whole job.
        local: record as a world of one, for a loader that a single rank uses.
        keys: a lasting name for each sample, as a sequence or a function of the index. False for none.
        digest: store a hash of each batch's content, which a replay checks.
        exclude: indices or keys to leave out.
        index_of: gives the index inside what the sampler yields, if that is more than an index.
        on_error: with "warn", a rank that cannot write its journal trains on, and the record has a gap.
        resume: with "adapt", training goes on when the dataset or its order has changed, with the samples that the
            epoch has not had.
    """
    options = {"accumulate": accumulate, "seed": seed, "seeding": seeding, "shard": shard, "group": group}
    options |= {"local": local, "keys": keys, "digest": digest, "exclude": exclude, "index_of": index_of}
    return record_with(loader, path, options | {"on_error": on_error, "resume": resume})


def record_with(
    loader: Any, path: PathLike, arguments: dict[str, Any], trial: bool = False, dealing: Dealing | None = None
) -> LedgerLoader[Any]:
    """`record`, with all its keyword arguments in a dict. In a `trial`, this process records its shard alone."""
    found: list[tuple[UsersLoader, Lookup]] = []

    def options() -> Options:
        users = _examine(loader)
        plain, sampler, lookup = users.plain, users.sampler, users.lookup(arguments["index_of"] is not None)
        found.append((users, lookup))
        if isinstance(sampler, LedgerSampler):
            raise LedgerError("This loader's batch sampler is a LedgerSampler, which records already. Use one of them.")
        if plain.num_workers and not getattr(plain, "in_order", True):
            raise LedgerError(
                "With in_order=False, workers deliver batches as they finish, in an order that no resume could "
                "repeat. Leave in_order at True."
            )
        if lookup == "list" and arguments["seeding"] == "sample":
            raise LedgerError('seeding="sample" needs a loader that looks samples up one by one. Use "batch".')
        check_seeding(plain, arguments["seeding"])
        if plain.batch_size is not None and is_torch_batch_sampler(sampler):  # the loader has made it itself
            batching = sampler.sampler, sampler.batch_size, sampler.drop_last
            made = make_options(path, plain.dataset, *batching, own_batch_sampler=sampler, **arguments)
        else:
            made = make_options(path, plain.dataset, sampler, 1 if lookup == "one" else None, False, **arguments)
        return replace(made, trial=trial, dealing=dealing)

    session, plan, checked = start_recording(options, arguments["local"] or trial)
    recorded = wrap(session, checked.adapter.sampler, Fetcher(*found[0], checked.digest), arguments["index_of"])
    plan.default_seed.hold(recorded)
    return recorded


def replay(
    loader: DataLoader[T] | Iterable[Any],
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
    users = _examine(loader)
    plain = users.plain
    if isinstance(loader, LedgerLoader):
        keys, shard_spec = session_of(loader).plan.keys, session_of(loader).plan.shard_spec
    else:
        keys, shard_spec = keys_of(plain.dataset, None), ShardSpec(named_shard(users.sampler))
    steps = RecordedSteps(path, start, stop, ranks, attempt)
    plan = ReplayPlan(steps, plain.dataset, keys, None if into is None else absolute(into), shard_spec)
    lookup = users.lookup(steps.has_items)
    return wrap(start_replay(plan), plain.sampler, Fetcher(users, lookup, hashed=False))


def _examine(loader: Any) -> UsersLoader:
    users = examine(loader)
    if isinstance(users.plain, LedgerLoader):
        if users.attribute is not None:
            raise LedgerError(
                f"This {type(loader).__name__} holds a loader that is recorded already. Loop over "
                "loader.track(wrapper), or record the wrapper around the plain loader."
            )
        return users_of(users.plain)
    dataset_length(users.plain.dataset)
    return users
