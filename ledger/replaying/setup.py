"""The setup of a loader that replays: which steps and ranks it plays, and what it tells the run of `into=`."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ledger.errors import LedgerError
from ledger.format.attempts import Attempt, Replayed
from ledger.format.directory import Location
from ledger.format.sampling import Sampling
from ledger.order.batches import Shard
from ledger.order.cursor import Cursor
from ledger.order.dealing import Dealing
from ledger.plans import shards
from ledger.plans.setup import Setup
from ledger.plans.shuffling import ShufflingByPass
from ledger.recording.recording import Recording, StartupInfo
from ledger.replaying.recorded_steps import RecordedSteps
from ledger.replaying.replayed_dataset import attempt_with
from ledger.resume import compatibility
from ledger.samples.keys import Keys

_COPIED_FACTS = (
    *("world_size", "batch_size", "drop_last", "accumulate", "batches_per_epoch", "sampler", "each_once"),
    *("seed", "seeding", "digest", "excluded", "seeds_held", "notes_loading", "key_of", "stream", "threads"),
    *("numbers_are_keys", "rows_have_names"),
    *("parts", "sampling"),
)
_DATASET_FACTS = "dataset_length", "keys_fingerprint", "keys_given", "subset", "rows"


class ReplaySetup(Setup):
    """In a replay's cursors, `passes` counts the passes played, and `microbatch` this process's batches of a step."""

    is_replay = True
    dealt_length: int | None = None
    """The batches of an epoch as a framework counts them, for a run that has no such number, as a watched one."""

    def __init__(
        self,
        recorded: RecordedSteps,
        dataset: Any,
        keys: Keys | None,
        into: Location | None,
        shard_spec: shards.ShardSpec,
    ) -> None:
        if into == recorded.path:
            raise LedgerError(f"into= is the run that is replayed, {into}. Give the replay a directory of its own.")
        self.recorded, self.first, self._dataset = recorded, recorded.passes[0].attempt, dataset
        self.path, self.shard_spec, self.keys, self.accumulate = into, shard_spec, keys, self.first.accumulate
        self.seeds_loading = any(attempt.seeding != "off" for attempt in recorded.attempts.values())
        self.shufflings = ShufflingByPass()
        self.given = self._attempt_with_dataset()
        recorded.check_world(self.shard.world_size)

    def _attempt_with_dataset(self) -> Attempt:
        """The attempt that had the dataset which this replay is given."""
        return attempt_with(self.recorded, self._dataset, self.keys)

    @property
    def seed(self) -> int:
        return self.first.seed

    @property
    def shard(self) -> Shard:
        """This process's place in the replaying job. A sampler left over from a larger one has no say."""
        named, group, local = self.shard_spec
        if named is None and group is None and not local:
            named = self._shared_as_recorded()
        fits = named and shards.grouped() and shards.launched_size() % named.world_size == 0
        return shards.locate(named if fits and group is None and not local else None, group, local)

    def _shared_as_recorded(self) -> Shard | None:
        """A job as large as the recorded one shares its shards as that did, under tensor parallelism for example."""
        first = self.first
        if first.world_size < len(first.processes) == shards.launched_size():
            return Shard(first.processes[shards.locate(None, None, False).rank].rank, first.world_size)
        return None

    @property
    def has_peers(self) -> bool:
        return not self.is_alone and shards.launched_size() > 1

    @property
    def name(self) -> str:
        history, steps = self.recorded.history, self.recorded.steps
        run_id = history.snapshot.directory.run_id
        return f"steps {steps.start} to {steps[-1]} of attempt {history.attempt} of run {run_id}"

    def playing(self, cursor: Cursor) -> tuple[Attempt, int]:
        """The attempt behind that pass, and how many of its ranks this process plays."""
        attempt, ranks = self.recorded.pass_at(cursor).attempt, self.recorded.ranks
        return attempt, len(ranks) if ranks else max(1, attempt.world_size // self.shard.world_size)

    # Start-up, which only a replay with `into=` makes.

    def check_job(self, recording: Recording | None) -> None:
        if not self.shard_spec.local and (self.recorded.ranks is None or self.path is not None):
            shards.require_group()
        self.recorded.check_world(self.shard.world_size)

    def startup_info(self) -> StartupInfo:
        recorded, first = self.recorded, self.first
        facts = {name: getattr(first, name) for name in _COPIED_FACTS}
        facts |= {name: getattr(self.given, name) for name in _DATASET_FACTS}
        facts |= {"first_step": recorded.steps.start, "first_serial": recorded.passes[0].first_serial}
        facts["sampling"] = Sampling(sources=first.sampling.sources, names=first.sampling.names)
        datasets = recorded.history.datasets
        keys = datasets.keys(datasets.of(first.number))
        columns = {} if keys is None else {"key": keys[: self.given.dataset_length]}
        if first.excluded_keys_file is not None:
            columns["excluded_key"] = recorded.history.column(first.excluded_keys_file).combine_chunks()
        if first.excluded_file is not None and first.stream is None:
            columns["index"] = pa.array(recorded.history.excluded(first))
        return StartupInfo(
            shard=self.shard,
            settings={"replay": self.name, "use of ranks=": recorded.ranks is not None},
            facts=facts,
            seed=None,
            default_seed=first.seed,
            columns=columns,
        )

    def start(self, recording: Recording) -> None:
        mine = (self.recorded.ranks or ()) if recording.owns_shard else ()
        recording.ask("start-up", lambda: mine, lambda all_: self._note_ranks(recording, all_))

    def _note_ranks(self, recording: Recording, offers: list[Sequence[int]]) -> None:
        """On rank 0: write into the attempt which ranks of which run are played."""
        ranks = sorted(rank for offer in offers for rank in offer)
        if len(set(ranks)) != len(ranks):
            raise LedgerError(f"into= would record a rank twice: the processes play {offers}. Give each its own.")
        history = self.recorded.history
        played = Replayed(history.snapshot.directory.run_id, history.attempt or 0, tuple(ranks) or None)
        recording.write_branch(False, None, replay_of=played)

    # Changes.

    def check_unchanged(self) -> None:
        if len(self._dataset) not in self.given.parts:
            compatibility.check_length(self.given.dataset_length, len(self._dataset))

    def deal(self, dealing: Dealing, start: Cursor) -> bool:
        """Take on the framework's shard. The rest of its dealing is in the record already."""
        before, (_, group, local) = self.shard, self.shard_spec
        self.shufflings.follow(dealing.shuffling)  # for what the plain sampler draws
        if group is None and not local and shards.grouped():
            self.shard_spec = shards.ShardSpec(dealing.shard)
        self.recorded.check_world(self.shard.world_size)
        return self.shard != before
