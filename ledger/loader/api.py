"""`ledger.record` and `ledger.replay`."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from torch.utils.data import DataLoader

from ledger.format.paths import PathLike
from ledger.loader.loader import LedgerLoader
from ledger.loader.making import record_with, replay_of
from ledger.reading.scan.history import open_history
from ledger.samplers.adapter import ShardArgument
from ledger.samples.key_of import KeyOfArgument
from ledger.samples.keys import KeysArgument

T = TypeVar("T")


def record(
    loader: DataLoader[T] | Iterable[Any] | Callable[[], Any],
    path: PathLike,
    *,
    accumulate: int | None = None,
    seed: int | None = None,
    seeding: Literal["batch", "sample", "off"] = "batch",
    shard: ShardArgument = None,
    group: Any = None,
    local: bool = False,
    keys: KeysArgument = None,
    digest: bool = False,
    exclude: Iterable[Any] = (),
    index_of: Callable[[Any], int] | None = None,
    on_error: Literal["raise", "warn"] = "warn",
    resume: Literal["exact", "adapt"] = "exact",
    key_of: KeyOfArgument = None,
    uneven: Literal["warn", "raise", "stop"] = "warn",
    source_of: KeyOfArgument = None,
) -> LedgerLoader[T]:
    """Wrap `loader`, so that each batch that the loop receives is recorded under `path`. Every rank calls this.

    The batches are those of your sampler. `shuffle=True` gets the order of a `DistributedSampler`, and the random
    draws of samplers and transforms come from the run's seed, so that a resume or a replay can repeat them.

        loader = ledger.record(DataLoader(data, 32, sampler=DistributedSampler(data)), "runs/first")
        for epoch in loader.epochs(10):
            for batch in loader:
                loader.log(loss=train_step(batch))

    Args:
        loader: a `DataLoader`, a subclass of it, or a wrapper that holds one, such as a prefetcher. Or any
            iterable of batches, or a function that makes the next one, which is recorded as a stream.
        accumulate: batches to an optimizer step. Without it, a step ends where the optimizer steps.
        seed: the run's seed; by default that of the sampler's generator, or else `torch.initial_seed()`, on
            rank 0. A second loader of the job gets another. A loaded state brings its own.
        seeding: seed the global generators around each "batch" or around each "sample". With "off", all random
            numbers are the job's own, as without the ledger.
        shard: needed on several ranks if the sampler has no `num_replicas`: True to deal out its samples, "batches"
            to deal out whole batches, False to leave each rank all that its loader gives.
        group: the data-parallel process group, where that is not the whole job.
        local: record as a world of one, for a loader that a single rank uses.
        keys: a lasting name for each sample, as a sequence or a function of the index. A function may give a list,
            such as the documents under a window of tokens. False for none.
        digest: hash all of each batch for a replay to check, and not only a bounded part of it.
        exclude: indices or keys to leave out.
        index_of: gives the index inside what the sampler yields, if that is more than an index.
        on_error: with "raise", a rank that cannot write its journal stops, where it would keep the rows in memory.
        resume: with "adapt", training goes on when the dataset or its order has changed, with the samples that the
            epoch has not had.
        key_of: a field of each loaded sample, or a function of it, that gives its key, or a list of keys for a
            packed sequence. A stream's default is `__key__`.
        uneven: with "stop", a pass over a stream ends on all ranks as soon as one runs dry. Otherwise ranks
            that run dry at different steps get a warning, or with "raise" an error.
        source_of: a field of each loaded sample, or a function of it, that names its source. The default is its part
            of a `ConcatDataset`.
    """
    options = {"accumulate": accumulate, "seed": seed, "seeding": seeding, "shard": shard, "group": group}
    options |= {"local": local, "keys": keys, "digest": digest, "exclude": exclude, "index_of": index_of}
    options |= {"on_error": on_error, "resume": resume, "key_of": key_of, "uneven": uneven, "source_of": source_of}
    return record_with(loader, path, options)


def replay(
    loader: DataLoader[T] | Iterable[Any] | Callable[[], Any],
    path: PathLike,
    *,
    start: int = 0,
    stop: int | None = None,
    ranks: Iterable[int] | int | None = None,
    attempt: int | None = None,
    into: PathLike | None = None,
    key_of: KeyOfArgument = None,
    exact: bool = True,
    of: str | None = None,
) -> LedgerLoader[T]:
    """A loader with the dataset and settings of `loader` that gives the batches recorded under `path`.

    Args:
        start: the first step; by default the history's first.
        stop: the step to stop before.
        ranks: the recorded ranks that this process plays; by default its share of them.
        attempt: the attempt whose history is played; by default the newest.
        into: a directory in which the replay, and what it logs, is recorded as a run of its own.
        key_of: the function that the run was recorded with, if it was one and `loader` does not have it.
        exact: with False, a batch whose content is not the recorded one is given all the same.
        of: for a watched job, the name of the loader to replay; by default the one that it has trained on.
    """
    history = open_history(path, attempt, of, quiet=True)
    return replay_of(loader, history, start, stop, ranks, into, key_of, exact)
