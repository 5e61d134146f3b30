"""Putting a loader together from the parts of its kind of data. A new kind gets a function here."""

from collections.abc import Callable, Iterable
from typing import Any

from ledger.errors import LedgerError
from ledger.format.directory import absolute
from ledger.format.paths import PathLike
from ledger.indexed.fetcher import IndexedFetcher
from ledger.indexed.options import Options, dataset_length, make_options
from ledger.indexed.plain_draws import IndexedDraws
from ledger.indexed.plan import IndexedPlan
from ledger.indexed.resumer import IndexedResumer
from ledger.indexed.sample_check import SampleCheck
from ledger.indexed.setup import IndexedSetup
from ledger.indexed.single_samples import SingleSamples
from ledger.loader.loader import LedgerLoader, key_finder_of, users_of, wrap
from ledger.loader.mixin import LoaderMixin, session_of
from ledger.loader.stream_loader import stream_of, wrap_stream
from ledger.loading.fetcher import check_seeding
from ledger.loading.users_loader import UsersLoader, examine
from ledger.loading.worker import Hashing, Indexing
from ledger.order.dealing import Dealing
from ledger.plans.schedule import RecordingSchedule
from ledger.plans.setup import RecordingSetup
from ledger.plans.shards import ShardSpec
from ledger.reading.scan.history import History
from ledger.replaying.altered import Alter, AlteredPlan
from ledger.replaying.plain_draws import ReplayDraws
from ledger.replaying.plan import ReplayPlan
from ledger.replaying.recorded_steps import RecordedSteps
from ledger.replaying.resumer import ReplayResumer
from ledger.replaying.schedule import ReplaySchedule
from ledger.replaying.setup import ReplaySetup
from ledger.samplers.choosing import is_torch_batch_sampler
from ledger.samplers.wrapping import named_shard
from ledger.samples.key_of import KeyFinder, KeyOfArgument
from ledger.samples.keys import keys_of
from ledger.samples.prints import PRINTED_PASSES
from ledger.session.session import DataKind, Session
from ledger.session.startup import refusing_together, start_recording, start_replay
from ledger.stream.options import make_stream, make_stream_options
from ledger.stream.plain_draws import StreamDraws
from ledger.stream.plan import StreamPlan
from ledger.stream.replaying.plan import StreamReplayPlan
from ledger.stream.replaying.resumer import StreamReplayResumer
from ledger.stream.replaying.setup import StreamReplaySetup, stream_steps
from ledger.stream.replaying.watched_plan import WatchedStreamPlan
from ledger.stream.resuming.resumer import StreamResumer
from ledger.stream.schedule import StreamSchedule
from ledger.stream.setup import StreamSetup


def record_with(
    loader: Any, path: PathLike, arguments: dict[str, Any], trial: bool = False, dealing: Dealing | None = None
) -> LedgerLoader[Any]:
    """`record`, with all its keyword arguments in a dict. In a `trial`, this process records its shard alone."""
    is_alone = arguments["local"] or trial
    with refusing_together(is_alone):
        users = _examine(loader)
        if users.plain.num_workers and not getattr(users.plain, "in_order", True):
            raise LedgerError(
                "With in_order=False, workers deliver batches as they finish, in an order that no resume could "
                "repeat. Leave in_order at True."
            )
        prepare = _stream_recorder if users.is_stream else _indexed_recorder
        setup, kind, wrap_session = prepare(users, path, arguments | {"trial": trial, "dealing": dealing})
    recorded = wrap_session(start_recording(kind, is_alone))
    setup.hold_seed_for(recorded)
    return recorded


_Recorder = tuple[RecordingSetup, DataKind, Callable[[Session], LedgerLoader[Any]]]
"""A loader whose arguments are checked, and what makes it once its session has started."""


def _indexed_recorder(users: UsersLoader, path: PathLike, arguments: dict[str, Any]) -> _Recorder:
    lookup = users.lookup(arguments["index_of"] is not None)
    options = _sampler_options(path, users, lookup, arguments)
    setup = IndexedSetup(options)

    def wrap_session(session: Session) -> LedgerLoader[Any]:
        hashing: Hashing = "whole" if options.digest else "small"
        fetcher = IndexedFetcher(users, lookup, hashing, options.key_finder, marks=options.keys is None)
        fetcher.source_finder, fetcher.excluded = options.source_finder, options.drawn_keys.excluded
        fetcher.passes_to_print = PRINTED_PASSES * options.adapter.splits_itself(setup.shard)
        draws = IndexedDraws(setup, users)
        draws.is_on = not setup.seeds_loading
        return wrap(session, draws, SingleSamples(setup, fetcher, arguments["index_of"]), setup.sampler)

    check = SampleCheck(users.plain, lookup, options.key_finder, goes_by_content=options.numbers_are_keys)
    return setup, indexed_kind(setup, check), wrap_session


def indexed_kind(setup: IndexedSetup, sample_check: SampleCheck | None) -> DataKind:
    plan = IndexedPlan(setup)
    return DataKind(setup, plan, RecordingSchedule(setup), IndexedResumer(setup, plan, sample_check))


def _sampler_options(path: PathLike, users: UsersLoader, lookup: Indexing, arguments: dict[str, Any]) -> Options:
    plain, sampler = users.plain, users.sampler
    if isinstance(sampler, LoaderMixin):
        raise LedgerError("This loader's batch sampler is a LedgerSampler, which records already. Use one of them.")
    if lookup == "list" and arguments["seeding"] == "sample":
        raise LedgerError('seeding="sample" needs a loader that looks samples up one by one. Use "batch".')
    check_seeding(plain, arguments["seeding"])
    if plain.batch_size is not None and is_torch_batch_sampler(sampler):  # the loader has made it itself
        batching = sampler.sampler, sampler.batch_size, sampler.drop_last
        return make_options(path, plain.dataset, *batching, own_batch_sampler=sampler, **arguments)
    return make_options(path, plain.dataset, sampler, 1 if lookup == "one" else None, False, **arguments)


def _stream_recorder(users: UsersLoader, path: PathLike, arguments: dict[str, Any]) -> _Recorder:
    setup = StreamSetup(make_stream_options(path, users, arguments))
    plan = StreamPlan(setup)
    kind = DataKind(setup, plan, StreamSchedule(setup), StreamResumer(setup, plan))
    draws = StreamDraws(setup, users, plan.note_iter)

    def wrap_session(session: Session) -> LedgerLoader[Any]:
        session.on_close.append(plan.forget_load)
        return wrap_stream(session, draws, setup.stream, users)

    return setup, kind, wrap_session


def replay_of(
    loader: Any,
    history: History,
    start: int,
    stop: int | None,
    ranks: Iterable[int] | int | None,
    into: PathLike | None,
    key_of: KeyOfArgument,
    exact: bool = True,
    alter: Alter | None = None,
) -> LedgerLoader[Any]:
    """`replay`, of a run that is open already. Each batch goes through `alter`, if that is given."""
    users, key_finder = _examine(loader), KeyFinder.of(key_of)
    into = None if into is None else absolute(into)
    if isinstance(loader, LedgerLoader):
        earlier = session_of(loader).setup
        keys, shard_spec, key_finder = earlier.keys, earlier.shard_spec, key_finder or key_finder_of(loader)
    elif users.is_stream:
        keys, shard_spec = None, ShardSpec(None)
    else:
        keys, shard_spec = keys_of(users.plain.dataset, None), ShardSpec(named_shard(users.sampler))
    if users.is_stream:
        steps = stream_steps(history, start, stop, ranks, shard_spec)
    else:
        steps = RecordedSteps(history, start, stop, ranks)
        steps.require_kind(is_stream=False)
    steps.is_exact, key_finder = bool(exact), key_finder or _recorded_key_finder(steps)
    if not users.is_stream:
        return _indexed_replay(
            ReplaySetup(steps, users.plain.dataset, keys, into, shard_spec), users, key_finder, alter
        )
    stream = make_stream(users, key_finder, hashes_all=False)
    if (earlier_stream := stream_of(loader)) is not None:
        stream.share_baseline(earlier_stream)
    return _stream_replay(StreamReplaySetup(steps, stream, into, shard_spec), users, alter)


def _indexed_replay(
    setup: ReplaySetup, users: UsersLoader, key_finder: KeyFinder | None, alter: Alter | None
) -> LedgerLoader[Any]:
    plan, lookup = ReplayPlan(setup), users.lookup(setup.recorded.has_items)
    fetcher = IndexedFetcher(users, lookup, "whole" if setup.first.digest else "small", key_finder)
    session = start_replay(_replay_kind(setup, plan, ReplayResumer(setup), alter))
    return wrap(session, ReplayDraws(setup, users, plan), SingleSamples(setup, fetcher, None), users.plain.sampler)


def _stream_replay(setup: StreamReplaySetup, users: UsersLoader, alter: Alter | None) -> LedgerLoader[Any]:
    plan = (WatchedStreamPlan if setup.first.watched else StreamReplayPlan)(setup)
    session = start_replay(_replay_kind(setup, plan, StreamReplayResumer(setup), alter))
    return wrap_stream(session, StreamDraws(setup, users, plan.note_iter), setup.stream, users)


def _replay_kind(setup: ReplaySetup, plan: ReplayPlan, resumer: ReplayResumer, alter: Alter | None) -> DataKind:
    return DataKind(setup, AlteredPlan(plan, alter) if alter else plan, ReplaySchedule(setup, plan), resumer)


def _recorded_key_finder(steps: RecordedSteps) -> KeyFinder | None:
    """A dataset with indices is replayed without it too, but a stream is checked by its keys."""
    attempt = steps.passes[0].attempt
    if attempt.stream is not None and attempt.key_of is not None and attempt.key_of.field is None:
        raise LedgerError(f"{steps.path} was recorded with a function as key_of. Pass the same as key_of= here.")
    return KeyFinder.of(attempt.key_of.field if attempt.key_of else None)


def _examine(loader: Any) -> UsersLoader:
    users = examine(loader)
    if isinstance(users.plain, LedgerLoader):
        if users.attribute is not None:
            raise LedgerError(
                f"This {type(loader).__name__} holds a loader that is recorded already. Loop over "
                "loader.track(wrapper), or record the wrapper around the plain loader."
            )
        return users_of(users.plain)
    if not users.is_stream:
        dataset_length(users.plain.dataset)
    return users
