"""The batches of a watched stream's replay. Its record has no bookmarks, so each epoch is read from its start."""

import random
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch.utils.data import get_worker_info

from ledger import hooks
from ledger.format.bookmarks import Opening
from ledger.order.batches import BatchInfo, BatchRow
from ledger.order.cursor import Cursor
from ledger.randomness import devices
from ledger.replaying.recorded_steps import RecordedSteps
from ledger.samples.held_generators import GeneratorFinder
from ledger.samples.noted_generators import States, set_to
from ledger.stream.dataset_state.values import as_text
from ledger.stream.iterating.reader import StreamReader
from ledger.stream.iterating.worker import Instructions
from ledger.stream.replaying.plan import StreamReplayPlan, row_of


@dataclass
class _AsItBegan:
    """The workers' `worker_init_fn`, around the user's own."""

    seed: int
    users: Callable[[int], None] | None
    collate: Any
    states: list[States]

    def __call__(self, worker: int) -> None:
        seed, for_numpy = hooks.reseed_worker(self.seed)
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(for_numpy)
        if self.users is not None:
            self.users(worker)
        if worker < len(self.states) and (info := get_worker_info()) is not None:
            set_to(self.states[worker], GeneratorFinder(info.dataset, self.collate, will_seed=False), ()).pop_all()


class WatchedStreamPlan(StreamReplayPlan):
    """Workers start as the job's did. Without workers the model has drawn in between, so each batch gets its states."""

    def _play(self, start: Cursor) -> Iterator[BatchInfo]:
        wanted, stream = self.recorded_batches(start), self._stream
        coming, settings = next(wanted, None), stream.settings
        try:
            while coming is not None:
                for loaded, batch in self._read_again(row_of(coming)):
                    if row_of(batch).serial == row_of(coming).serial:
                        batch, coming = coming, next(wanted, None)
                        yield replace(self._checked(loaded, batch, row_of(batch)), last=coming is None)
                        if coming is None:
                            return
        finally:
            stream.settings = settings

    def _read_again(self, row: BatchRow) -> Iterator[tuple[BatchInfo | None, BatchInfo]]:
        """What the stream gives now, with what it gave, for each batch that one launch had of that row's pass."""
        attempt, history, stream = self._attempt_at(row.serial), self._recorded.history, self._stream
        since = RecordedSteps(history, attempt.first_step, self._recorded.steps.stop, row.rank)
        steps = range(next(one.first_step for one in since.passes if one.number == row.pass_number), since.steps.stop)
        recorded = (
            batch
            for batch in since.batches(steps, self._setup.shard, row.pass_number)
            if self._attempt_at(row_of(batch).serial) is attempt
        )
        first = next(recorded)
        workers, seed = first.facts.workers or (0, 0)
        firsts = [first, *islice(recorded, max(0, workers - 1))]
        stream.batch_size, stream.drop_last = attempt.batch_size, attempt.drop_last
        if stream.epoch is not None:
            stream.epoch.put_in(first.facts.dataset_epoch)
        reader = self._reader(workers, seed, [_states(batch) for batch in firsts if not first.number])
        finder = GeneratorFinder(stream.dataset, stream.settings["collate_fn"], will_seed=False)
        try:
            for batch in chain(firsts, recorded):
                while reader.count < batch.number and reader.take() is not None:  # the job has passed over it
                    pass
                with nullcontext() if workers else set_to(_states(batch), finder, ()):
                    loaded = reader.take()
                yield loaded, batch
        finally:
            reader.close()

    def _reader(self, workers: int, seed: int, states: list[States]) -> StreamReader:
        stream, own = self._stream, self._stream.settings
        users = own["worker_init_fn"]
        users = users.users if isinstance(users, _AsItBegan) else users
        start = _AsItBegan(seed, users, own["collate_fn"], states)
        stream.settings = own | {"num_workers": workers, "persistent_workers": False, "worker_init_fn": start}
        stream.keeps_draws_apart = False
        opening = Opening(workers, {}, as_text(devices.new_generator().get_state()), [], 0)
        return stream.read(opening, Instructions([(0, frozenset())]), None, is_trial=True)

    def _is_recorded(self, loaded: BatchInfo, recorded: BatchInfo) -> bool:
        keys = recorded.facts.keys
        return len(loaded.indices) == len(recorded.indices) and keys in (None, loaded.facts.keys)


def _states(batch: BatchInfo) -> States:
    return (batch.recorded and batch.recorded.generators) or ()
