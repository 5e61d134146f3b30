"""The `LedgerLoader` for a stream."""

import copy
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from torch.utils.data import DataLoader

from ledger.errors import LedgerError
from ledger.loader.loader import LedgerLoader, attach
from ledger.loader.mixin import session_of
from ledger.loading.fetcher import SETTINGS
from ledger.loading.iterables import Batches, Generated
from ledger.loading.users_loader import UsersLoader
from ledger.session.session import Session
from ledger.stream.fetcher import StreamFetcher
from ledger.stream.iterating.stream import Stream
from ledger.stream.plain_draws import StreamDraws

T = TypeVar("T")


class StreamLoader(LedgerLoader[T]):
    """The loader for an `IterableDataset`. It has no sampler, and cannot reach a sample by its index."""

    _stream: Stream

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, and pass it on to the dataset if that has `set_epoch`.

        Under a framework, the integration tells the dataset what that framework would.
        """
        super().set_epoch(epoch)
        if not (self._users.is_bare or self._controls.is_under_framework):
            self._stream.set_epoch(epoch)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state. Every rank calls this, and it returns once all their streams stand there."""
        self._fetcher.follow_settings(self)
        super().load_state_dict(state)

    def fetch(self, indices: Iterable[Any]) -> NoReturn:
        raise _no_indices("fetch")

    def explain(self, index: int | str) -> NoReturn:
        raise _no_indices("explain")


class IteratorLoader(StreamLoader[T]):
    """The loader for an iterator or a function. `next(loader)` gives its batches too."""

    _batches: tuple[int, Iterator[Any]] | None = None
    """The pass that `next` reads, and how many states had been loaded when it began."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._stream.dataset.is_one_pass and not (self._standby.acts_as_plain or self._standby.has_iterator):
            return self
        self._batches = None
        return super().__iter__()

    def __next__(self) -> Any:
        if self._batches is None or self._batches[0] != self._states.loads:
            # Through a proxy, so that a loader which the job lets go of is freed at once.
            self._batches = self._states.loads, LedgerLoader._new_iterator(weakref.proxy(self), None)  # noqa: SLF001
        try:
            return next(self._batches[1])
        except StopIteration:
            if not self._stream.dataset.is_one_pass:
                self._batches = None
            raise

    def send(self, value: Any) -> Any:
        """As a generator's. A state holds what was sent, so that a resume can send it again."""
        dataset = self._stream.dataset
        if not isinstance(dataset, Generated):
            raise LedgerError(
                f"Only a generator can be sent a value, and this is a {type(self._users.outer).__name__}."
            )
        number = dataset.sent.given or 0
        if value is not None and number and self._stream.is_ahead:
            raise LedgerError(
                "With accumulate=, the next batch of a step has been made already. Leave accumulate= out."
            )
        dataset.sent.values.pop(number, None)
        if value is not None:
            dataset.sent.values[number] = copy.deepcopy(value)
        return next(self)

    def forever(self) -> Iterator[Any]:
        return self if self._stream.dataset.is_one_pass else super().forever()


def _no_indices(caller: str) -> LedgerError:
    return LedgerError(
        f"A stream cannot be asked for a sample, so it has no {caller}. To get a step's batch again, use "
        "ledger.replay(loader, path, start=step, stop=step + 1)."
    )


def wrap_stream(session: Session, draws: StreamDraws, stream: Stream, users: UsersLoader) -> LedgerLoader[Any]:
    plain = users.plain
    is_iterator = isinstance(plain.dataset, Batches) and (
        plain.dataset.is_one_pass or isinstance(users.outer, Iterator)
    )
    kind = IteratorLoader if is_iterator else StreamLoader
    loader: StreamLoader[Any] = kind.__new__(kind)
    settings = {name: getattr(plain, name) for name in (*SETTINGS, "batch_size", "drop_last")}
    DataLoader.__init__(loader, plain.dataset, **settings)
    dataset = getattr(users.outer, "dataset", plain.dataset) if isinstance(plain.dataset, Batches) else plain.dataset
    vars(loader).update(_stream=stream, dataset=dataset)
    attach(loader, session, StreamFetcher(users, stream), draws)
    return loader


def stream_of(loader: Any) -> Stream | None:
    """The stream that a loader from `record` or `replay` reads."""
    return loader._stream if isinstance(loader, StreamLoader) else None  # noqa: SLF001


def has_other_content(replay: LedgerLoader[Any]) -> bool:
    """Whether the current batch of a stream's replay differs from the recorded one."""
    batch = session_of(replay).controls.received_batch
    return batch is not None and batch.stream is not None and batch.stream.has_other_content
