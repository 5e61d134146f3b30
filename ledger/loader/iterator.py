"""The iterator of a `LedgerLoader`: torch's own loads the batches, and the cursor counts them."""

import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from ledger.errors import LedgerError
from ledger.loader.cursor import Cursor
from ledger.loader.passes import Pass
from ledger.order.batches import BatchInfo

Loaded = Iterator[tuple[Any, int | None]]


class LoaderIterator(Iterator[Any]):
    """Torch's iterator keeps the order of what it is asked for, so the oldest dispatched draw is always
    the next batch. After any error that no longer holds for sure, and loading starts again from that draw."""

    def __init__(
        self,
        cursor: Cursor,
        load: Callable[[Pass, bool], Loaded],
        in_workers: bool,
        owner: int,
        after: Pass | None = None,
    ) -> None:
        self.pass_: Pass | None = None
        self._cursor, self._load, self._in_workers, self._after = cursor, load, in_workers, after
        self._threads = (owner, threading.main_thread().ident) if cursor.seeds_loading and not in_workers else None
        """Those that are taken to run the model, where it matters."""
        self._loaded: Loaded | None = None
        self._generation = -1
        self._broken = False

    def __len__(self) -> int:
        return length_of(self._cursor)

    def __next__(self) -> Any:
        cursor = self._cursor
        if self._threads is not None and threading.get_ident() not in self._threads and not cursor.any_thread:
            raise LedgerError(
                "This batch would be loaded on another thread of the training process, where seeding it races "
                'with the model\'s own random draws. Load it with num_workers > 0, or pass seeding="off".'
            )
        if (current := self.pass_) is None:
            current = self.pass_ = cursor.open(self._after)
            self._after = None
        if current.exhausted:
            raise StopIteration
        cursor.check(current)
        if self._loaded is None or self._generation != current.generation:
            if current.dispatched:  # the loop goes on after this batch failed, as torch lets it
                cursor.hand_out(current)
            self._loaded = None
            self._loaded, self._generation = self._load(current, self._broken), current.generation
            self._broken = False
        try:
            batch, digest = next(self._loaded)
        except StopIteration as stop:
            if current.dispatched:
                cause = RuntimeError("the dataset raised StopIteration").with_traceback(stop.__traceback__)
                raise self._failed(current, cause) from stop
            self._loaded = None
            cursor.exhaust(current)
            raise
        except Exception as error:
            if not current.dispatched:
                raise
            raise self._failed(current, error) from error
        except BaseException:
            self._give_up(current)
            raise
        try:
            if digest is not None:
                _take_digest(current.dispatched[0], digest)
            cursor.hand_out(current)
        except BaseException:
            current.call_back()
            raise
        return batch

    def _give_up(self, current: Pass) -> None:
        current.call_back()
        self._loaded, self._broken = None, True

    def _failed(self, current: Pass, error: Exception) -> LedgerError:
        draw = current.dispatched.popleft()
        if self._in_workers:  # these frames hold torch's iterator, whose workers would live as long as the error
            traceback.clear_frames(error.__traceback__)
        self._give_up(current)
        # It counts as failed only if the loop asks for another batch. A state saved before that resumes with it.
        draw.failed = True
        current.dispatched.append(draw)
        step, epoch = self._cursor.step_of(current, draw), current.opening.epoch
        return _of_both_kinds(
            error,
            f"Loading failed at step {step} (epoch {epoch}, batch {draw.batch}), which has the indices "
            f"{draw.indices.tolist()}. The batch is not recorded; exclude= leaves a bad sample out. "
            f"{type(error).__name__}: {error}",
        )


def length_of(cursor: Cursor) -> int:
    length = cursor.length()
    if length is None:
        raise _of_both_kinds(TypeError(), "The sampler has no length, so the loader has none.")
    return length


def _take_digest(draw: BatchInfo, digest: int) -> None:
    if draw.recorded is not None and draw.digest != digest:
        row = draw.recorded.row
        raise LedgerError(
            f"Step {row['step']} of rank {row['rank']} was recorded with the digest {draw.digest:016x}, and its "
            f"batch now has {digest:016x}. One of the samples {draw.indices.tolist()} has changed, or a transform, "
            "or it draws from a generator that the ledger does not seed. Replay with the data as it was."
        )
    draw.digest = digest


def _of_both_kinds(error: Exception, message: str) -> LedgerError:
    """A `LedgerError` that the `except` clause written for the plain loader's error still catches."""
    if isinstance(error, LedgerError):
        return LedgerError(message)
    members = {
        "__module__": LedgerError.__module__,
        "__init__": Exception.__init__,
        "__str__": lambda _: message,
        "__reduce__": lambda _: (LedgerError, (message,)),
    }
    try:
        both: LedgerError = type("LedgerError", (LedgerError, type(error)), members)(message)
    except Exception:
        return LedgerError(message)
    vars(both).update(vars(error))
    return both
