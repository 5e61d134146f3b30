"""The setup of a loader that records a stream: its dataset, and how the ranks keep together."""

from typing import Any, NamedTuple

import pyarrow as pa
import torch
from xxhash import xxh3_64_hexdigest

from ledger.errors import LedgerError
from ledger.format.attempts import Streamed
from ledger.format.bookmarks import Cut
from ledger.order.cursor import Cursor
from ledger.order.dealing import Dealing
from ledger.plans.setup import RanksShare, RecordingSetup
from ledger.recording import shared_files
from ledger.recording.recording import Recording, StartupInfo
from ledger.resume.epoch_so_far import cut_at
from ledger.samples.held_generators import sampling_of_stream
from ledger.samples.prints import PRINTED_PASSES
from ledger.stream.iterating.key_hashes import HadKeys
from ledger.stream.options import StreamOptions, make_stream
from ledger.stream.ranks.dispatch import Dispatch, Scatter
from ledger.stream.ranks.together import Together


class ShapePeriod(NamedTuple):
    """The part of the history in which the streams are read on one shape."""

    since: Cursor = Cursor()
    had_until: int | None = None
    had: dict[int, HadKeys] = {}  # noqa: RUF012 (it is never changed)
    """By pass: what it had had before `since`."""

    def cut_for(self, number: int) -> Cut | None:
        return cut_at(self.since) if number in self.had else None


class StreamSetup(RecordingSetup):
    """In a stream's cursors, `position` counts batches."""

    def __init__(self, options: StreamOptions) -> None:
        super().__init__(options, None, options.users.plain.generator or torch.default_generator)
        self.options, self.stream = options, make_stream(options.users, options.key_finder, options.digest)
        self.stream.excluded, self.stream.keeps_draws_apart = options.excluded, self.seeds_loading
        self.stream.source_finder = options.source_finder
        self._excluded = sorted(options.excluded)
        self.excluded_hash = xxh3_64_hexdigest(repr(self._excluded).encode()) if self._excluded else None
        self.period = ShapePeriod()
        self.own_epochs = False
        """Whether the epoch, the pass and the batch are each rank's own, as under `forever`."""
        self.own_epochs_in: dict[int, bool] = {}
        """The same for the latest passes, by their numbers. A peek within `forever` says nothing of the loop."""
        self.together: Together | None = None
        self.scatter: Scatter | None = None
        if options.dealing is not None:
            self.deal(options.dealing, Cursor())

    @property
    def ranks_share(self) -> RanksShare:
        return "length" if self.has_peers and not (self.own_epochs or self.together) else None

    @property
    def ranks_share_passes(self) -> bool:
        """Whether all ranks end each pass together, even under `forever`.

        Accelerate ends a step with each pass, so with accumulation they have to.
        """
        steps_by_pass = self.dealing is not None and self.dealing.whole_batches and self.accumulate > 1
        return self.options.stops_together or self.scatter is not None or steps_by_pass

    def has_own_epochs(self, cursor: Cursor) -> bool:
        return self.own_epochs_in.get(cursor.passes - (cursor.phase == "fresh"), self.own_epochs)

    def use_own_epochs(self, own_epochs: bool) -> None:
        self.own_epochs = own_epochs
        if self.recording is not None:
            self.recording.progress.own_epochs |= own_epochs

    def startup_info(self) -> StartupInfo:
        options, stream = self.options, self.stream
        source = options.users.outer if options.users.is_bare else stream.dataset
        facts: dict[str, Any] = {
            "batch_size": stream.batch_size,
            "drop_last": stream.drop_last,
            "accumulate": self.accumulate,
            "seeding": options.seeding,
            "digest": options.digest,
        }
        settings = {name.replace("_", " "): value for name, value in facts.items()}
        settings |= {"exclude": self.excluded_hash, "uneven=": options.stops_together, "kind of dataset": "a stream"}
        facts |= dict.fromkeys(("keys_fingerprint", "subset")) | dict.fromkeys(("each_once", "keys_given"), False)
        facts |= {
            "dataset_length": 0,
            "sampler": f"a stream from {type(source).__name__}",
            "notes_loading": True,
            "sampling": sampling_of_stream(stream.dataset, stream.workers),
            "excluded": len(self._excluded),
            "key_of": stream.key_finder.described,
            "source_of": options.source_finder and options.source_finder.described,
            "stream": Streamed(bool(self.scatter), bool(self.scatter and self.scatter.rounds.splits_batches)),
        }
        columns = {"excluded_key": pa.array(self._excluded, pa.string())} if self._excluded else {}
        return StartupInfo(
            self.shard,
            settings,
            facts,
            options.seed,
            self._default_seed.value(),
            trial=options.trial,
            columns=columns,
        )

    def start(self, recording: Recording) -> None:
        super().start(recording)
        recording.progress.must_be_even = self.options.must_be_even
        self.stream.passes_to_print = PRINTED_PASSES * (self.has_peers or self.stream.workers > 1)
        if self.options.stops_together and self.has_peers:
            self.together = Together()
        else:
            self._level_ranks()
        self._connect(self.together, self.scatter)

    def _connect(self, *parts: Together | Scatter | None) -> None:
        """Before start-up this does nothing, and `start` makes up for it."""
        if self.recording is not None and self.has_peers:
            for part in filter(None, parts):
                part.connect(self.recording.coordinator)

    def deal(self, dealing: Dealing, start: Cursor) -> bool:
        if dealing == self.dealing or self.shard_spec.local:
            return False
        before, self.dealing = (self.shard, self.stream.dispatcher), dealing
        if self.shard_spec.group is not None and (dealing.dispatch or dealing.own_part):
            raise LedgerError("The framework splits this stream among its own ranks, so record it without group=.")
        if self.scatter is not None:
            self.scatter.close()
        rounds = Dispatch(dealing.shard.world_size, dealing.dispatch == "rows", self.stream.drop_last)
        self.stream.dispatcher = self.scatter = Scatter(rounds) if dealing.dispatch and rounds.world_size > 1 else None
        self._connect(self.scatter)
        self.stream.read_part(dealing.own_part)
        return before != (self.shard, self.stream.dispatcher)

    def close(self) -> None:
        super().close()
        self.stream.close()
        for part in self.together, self.scatter:
            if part is not None:
                part.close()
        if self.period.had and self.recording is not None:
            shared_files.remove(self.recording.directory.run_id)
