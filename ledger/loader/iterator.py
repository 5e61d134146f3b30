"""The iterator of a `LedgerLoader`: it has the fetcher load each batch, and the session count it."""

import threading
import traceback
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace
from torch.utils.data import DataLoader

from ledger.errors import LedgerError
from ledger.format.extras import keys_in
from ledger.loader import refusals
from ledger.loader.fetch import Fetcher
from ledger.loader.load_errors import of_both_kinds
from ledger.loader.passes import Pass, PassOrigin
from ledger.loader.session import Session
from ledger.loader.subclass_fetch import Unpaired
from ledger.order import seeds
from ledger.samples.loading import Loaded, LoadFacts


class LoaderIterator(Iterator[Any]):
    """One pass over a loader. Making it does nothing: the pass opens when its first batch is asked for."""

    def __init__(
        self, loader: DataLoader[Any], session: Session, fetcher: Fetcher, owner: int, after: Pass | None = None
    ) -> None:
        """`owner` is the thread that made the loader, and `after` the pass before this one in `forever`."""
        self.pass_: Pass | None = None
        self._loader, self._session, self._fetcher, self._after = loader, session, fetcher, after
        fetcher.follow_settings(loader)
        self._in_workers = loader.num_workers > 0
        seeds_this_process = session.plan.seeds_loading and not self._in_workers
        self._model_threads = (owner, threading.main_thread().ident) if seeds_this_process else None
        """The threads on which seeded loading cannot race with the model. None if no loading is seeded here."""
        self._loaded: Iterator[Loaded] | None = None
        self._generation = -1
        """The queue's generation when `_loaded` was opened."""
        self._finished = False

    def __len__(self) -> int:
        return length_of(self._session)

    def __next__(self) -> Any:
        session = self._session
        if self._model_threads and threading.get_ident() not in self._model_threads and not session.any_thread:
            raise LedgerError(
                "This batch would be loaded on another thread of the training process, where seeding it races "
                'with the model\'s own random draws. Load it with num_workers > 0, or pass seeding="off".'
            )
        if self._finished:
            raise StopIteration
        if (one := self.pass_) is None:
            one = self.pass_ = session.open(self, self._after)
            self._after = None
            self._fetcher.end_with(self, one.queue)
        session.poll(one)
        payload, facts = self._load(one)
        try:
            if facts is not None:
                _note_facts(one, facts)
                if facts.habits:
                    session.note_habits(facts.habits)
            session.apply(session.tracker.deliver, one)
        except BaseException:
            one.queue.requeue()
            raise
        return payload

    def _load(self, one: Pass) -> Loaded:
        """The batch for the oldest request. At the pass's end it raises `StopIteration`."""
        queue, session = one.queue, self._session
        if self._loaded is None or self._generation != queue.generation:
            if queue.requested:  # the loop goes on after this batch failed, as torch lets it
                session.apply(session.tracker.deliver, one)
            self._loaded = None  # its workers end before the next ones start
            self._loaded = self._fetcher.open(self._loader, queue.requests(), self._worker_seed(one))
            self._generation = queue.generation
        try:
            return next(self._loaded)
        except StopIteration as stop:
            if queue.requested:
                cause = RuntimeError("the dataset raised StopIteration").with_traceback(stop.__traceback__)
                raise self._failed(one, cause) from stop
            self._loaded = None
            if queue.error is not None:
                raise queue.error from queue.error.__cause__
            self._finished = True
            session.apply(session.tracker.exhaust, one)
            if one.origin is PassOrigin.RESUMED and not (one.counted or one.pending):
                raise refusals.nothing_left(one.start.epoch) from None
            raise
        except Unpaired as error:
            queue.requeue()
            self._drop_workers()
            raise LedgerError(str(error)) from None
        except Exception as error:
            if not queue.requested:
                raise
            raise self._failed(one, error) from error
        except BaseException:
            queue.requeue()
            self._drop_workers()
            raise

    def _worker_seed(self, one: Pass) -> int:
        plan = self._session.plan
        return seeds.derive(plan.seed, seeds.WORKERS, one.start.serial + one.counted, plan.shard.rank)

    def _drop_workers(self) -> None:
        """After an error, it is no longer certain which batch torch's iterator gives next."""
        self._loaded = None
        self._fetcher.drop_workers()

    def _failed(self, one: Pass, error: Exception) -> LedgerError:
        """Mark the oldest request as failed, and return the error to raise.

        The batch counts as failed only if the loop asks for another. A state saved before that resumes with it.
        """
        if self._in_workers:  # these frames hold torch's iterator, whose workers would live as long as the error
            traceback.clear_frames(error.__traceback__)
        batch = one.queue.fail_oldest()
        self._drop_workers()
        plan, position = self._session.plan, self._session.tracker.position_in(one)
        step = position.step + (position.microbatch + len(one.pending)) // plan.accumulate
        row = plan.row(batch, replace(position, step=step))
        samples = f", which has the indices {batch.indices.tolist()}" * (batch.stream is None)
        return of_both_kinds(
            error,
            f"Loading failed at step {row.step} (epoch {one.start.epoch}, batch {batch.number}){samples}. "
            f"The batch is not recorded; exclude= leaves a bad sample out. {type(error).__name__}: {error}",
        )


def length_of(session: Session) -> int:
    length = session.length()
    if length is None:
        raise of_both_kinds(TypeError(), "The sampler or the stream has no length, so the loader has none.")
    return length


def _note_facts(one: Pass, facts: LoadFacts) -> None:
    """Add what loading has shown to the oldest request. In a replay, hold it against the record."""
    batch = one.queue.requested[0]
    if (row := batch.recorded) is not None:
        if batch.repeats_loading and (lost := sorted(set(facts.dropped) - set(batch.dropped))):
            raise LedgerError(
                f"Step {row.step} of rank {row.rank} had the sample {batch.indices[lost[0]]}, which is now None. "
                "Replay with the data as it was."
            )
        if batch.digest != facts.digest:
            raise LedgerError(
                f"Step {row.step} of rank {row.rank} was recorded with the digest {batch.digest:016x}, and its batch "
                f"now has {facts.digest:016x}. One of the samples {batch.indices.tolist()} has changed, or a "
                "transform, or it draws from a generator that the ledger does not seed. Replay with the data as it "
                "was. A transform may also round differently on another number of threads. If the job loaded its data "
                "in workers or on several ranks of torchrun, it had one, so call torch.set_num_threads(1)."
            )
        if facts.keys and batch.keys and keys_in(facts.keys) != keys_in(batch.keys):
            raise LedgerError(
                f"Step {row.step} of rank {row.rank} had the keys {keys_in(batch.keys)!r:.200}, and its samples now "
                f"have {keys_in(facts.keys)!r:.200}. Replay with the data as it was."
            )
    one.queue.amend(
        digest=facts.digest,
        dropped=facts.dropped,
        is_none=facts.is_none,
        dataset_epoch=facts.dataset_epoch,
        keys=facts.keys or batch.keys,
    )
