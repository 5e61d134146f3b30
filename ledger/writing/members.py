"""What `LedgerLoader` and `LedgerSampler` have in common."""

from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType
from typing import Any, Self, TypeVar

from torch.utils.data import DistributedSampler

from ledger.errors import LedgerError
from ledger.order.sources import named_shard
from ledger.writing import registry
from ledger.writing.current import Current
from ledger.writing.cursor import Cursor
from ledger.writing.iterator import length_of

T = TypeVar("T")

TAKEN_APART = (
    "A recorded loader was taken apart and rebuilt, as accelerator.prepare(loader) and some trainers do, so its "
    "batches would not be recorded. Use the module for your framework in ledger.integrations, or iterate over "
    "the loader itself. To look at the order, iterate over your own sampler."
)


class Members:
    _cursor: Cursor

    @property
    def current(self) -> Current | None:
        """The batch last received; None before a pass and once it has ended."""
        return self._cursor.current

    @property
    def epoch(self) -> int:
        """The epoch under way, or the next one once a pass has ended."""
        return self._cursor.standing().epoch

    @property
    def step(self) -> int:
        """The step of the next batch."""
        return self._cursor.standing().step

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Without this call, epochs advance by themselves."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, str]:
        """Where the loader stands. It is the same on every rank, and one rank may call this alone."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, on any number of ranks. Every rank calls this."""
        self._cursor.load_state_dict(state)

    def track(self, iterable: Iterable[T]) -> Iterator[T]:
        """Count each batch when it comes out of `iterable`, which may read ahead."""
        return self._cursor.track(iterable)

    def advance(self) -> None:
        """Count the oldest batch that was handed out: the loop has it now."""
        self._cursor.advance()

    def log(self, /, **values: Any) -> None:
        """Record numbers or tensors for the current batch: a scalar, or one value per sample."""
        self._cursor.log(values)

    def set_order(self, batches: Iterable[int], epoch: int | None = None) -> None:
        """Let the next pass deliver these batch numbers of `epoch` (default: its own), in this order."""
        self._cursor.set_order(batches, epoch)

    def skip(self, steps: int) -> None:
        """Pass over the data of that many steps without loading it. Step numbers go on unbroken."""
        self._cursor.skip(steps)

    def close(self, timeout: float = registry.CLOSE_SECONDS) -> None:
        """Gather and seal what is left, waiting up to `timeout` seconds for the other ranks."""
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 <= timeout < 1e9:
            raise LedgerError(f"timeout must be a number of seconds, not {timeout!r}.")
        self._cursor.close(timeout)

    def __len__(self) -> int:
        return length_of(self._cursor)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        failing = error is not None and not (isinstance(error, SystemExit) and not error.code)
        self._cursor.close(registry.FAILING_SECONDS if failing else registry.CLOSE_SECONDS, failing)


class SamplerView(DistributedSampler[int]):
    """`loader.sampler`. Frameworks leave a loader alone if its sampler is a `DistributedSampler`, and call
    `set_epoch` on it. Whatever iterates over it has gone around the ledger."""

    def __init__(self, cursor: Cursor, sampler: Any, dataset: Any) -> None:
        self._cursor, self._sampler, self.dataset = cursor, sampler, dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("rank", "num_replicas"):
            return self._cursor.shard[name == "num_replicas"]
        return self._cursor.standing().epoch if name == "epoch" else getattr(self._sampler, name)

    def set_epoch(self, epoch: int) -> None:
        self._cursor.set_epoch(epoch)

    def __len__(self) -> int:
        if named_shard(self._sampler):
            return len(self._sampler)
        return -(-len(self._sampler) // self._cursor.shard.world_size)

    def __iter__(self) -> Iterator[int]:
        raise LedgerError(TAKEN_APART)
