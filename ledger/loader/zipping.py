"""`ledger.zip`: several recorded loaders side by side, whose epochs end together."""

from collections.abc import Iterator
from typing import Any

from ledger.errors import LedgerError
from ledger.loader.loader import LedgerLoader
from ledger.loader.mixin import session_of


class _Member:
    """One of the loaders. Under a track, a batch waits until it is counted. One that finds no partner never is."""

    def __init__(self, loader: LedgerLoader[Any]) -> None:
        session = session_of(loader)
        rules = session.rules
        self._guard, self._tracking, self._states = session.guard, session.tracking, session.states
        self._counter, self._declared, self._readahead = rules.counter, rules.declared, rules.context.readahead
        self._track, self._loads = self._readahead.start_track(), 0

    def is_at_last_batch(self) -> bool:
        pending = self._guard.apply(self._counter.oldest_pending)
        return pending is not None and pending[0].last

    def cut_epoch(self) -> None:
        """The coming batch is the last of one loader. It has to be the last of all, so that it ends their steps."""
        self._guard.apply(self._declared.cut_epoch)

    def count(self) -> None:
        self._tracking.count_for(self._track)
        self._loads = self._states.loads

    @property
    def has_rolled_back(self) -> bool:
        return self._states.loads != self._loads

    def wait_for_batch(self) -> None:
        self._readahead.wait_for_batch(self._track)

    def end_epoch(self) -> None:
        self._guard.apply(self._counter.end_epoch)

    def leave(self) -> None:
        self._readahead.leave_track(self._track)


class Zipped:
    """Several loaders side by side. Each loop over it is one pass over them all."""

    def __init__(self, loaders: tuple[LedgerLoader[Any], ...]) -> None:
        self._loaders = loaders

    def __len__(self) -> int:
        return min(map(len, self._loaders))

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        members = [_Member(loader) for loader in self._loaders]
        try:
            iterators, is_last = [iter(loader) for loader in self._loaders], False
            # A row ends at the first loader that has run out. The built-in `zip` would keep an old one in memory.
            while not is_last and len(row := tuple(map(next, iterators))) == len(iterators):
                is_last = any(member.is_at_last_batch() for member in members)
                for member in members if is_last else ():
                    member.cut_epoch()
                for member in members:
                    member.count()
                yield row
                is_last &= not any(member.has_rolled_back for member in members)
                for member in members:
                    member.wait_for_batch()
            for member in members:
                member.end_epoch()
        finally:
            for member in members:
                member.leave()


def zip(*loaders: LedgerLoader[Any]) -> Zipped:
    """The built-in `zip`, for recorded loaders. They count only the batches that come out of it, and end their
    epochs together with the shortest. It has a length, and can be looped over once for each epoch."""
    if odd := [type(loader).__name__ for loader in loaders if not isinstance(loader, LedgerLoader)]:
        raise LedgerError(
            f"ledger.zip takes loaders from ledger.record or ledger.replay, not a {odd[0]}, which would not resume. "
            "Record it to a directory of its own. For a loader that goes round, zip with one b.forever()."
        )
    if not loaders or len({id(session_of(loader)) for loader in loaders}) < len(loaders):
        raise LedgerError("ledger.zip needs one or more different loaders. Record each to a directory of its own.")
    return Zipped(loaders)
