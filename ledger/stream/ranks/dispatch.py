"""A stream that rank 0 reads for all ranks. Its batches are dealt out as Accelerate does it.

A round has one batch for each rank, or with `split_batches` one for all. Its rows are cut into equal shares, and those
that are left over are lost. In the last round they are filled up with the pass's first rows instead.
"""

import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from ledger.errors import LedgerError
from ledger.format.extras import decode_keys, keys_in
from ledger.recording.coordinator import Coordinator
from ledger.samples.digest import digest_of
from ledger.samples.key_of import encoded
from ledger.samples.small_digest import small_digest_of
from ledger.stream.iterating.worker import Piece
from ledger.stream.ranks.links import Link, link_ranks

_REMEDY = "Pad all batches to one shape, or set split_batches=True or dispatch_batches=False."


class Dispatch(NamedTuple):
    """How the batches of a whole stream become those of the ranks."""

    world_size: int
    splits_batches: bool
    drop_last: bool

    @property
    def _batches(self) -> int:
        return 1 if self.splits_batches else self.world_size

    def count(self, batches: int) -> int:
        """The rounds that so many batches make."""
        return batches // self._batches if self.drop_last else -(-batches // self._batches)

    def share_of(self, rank: int, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """For a process that reads the whole stream by itself, as a replay does."""
        return (shares[rank] for shares in self.shares(pieces))

    def shares(self, pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
        """Each round as one piece for each rank. A batch that failed is a round of its own, which fails on all."""
        rounds, first = self._rounds(pieces), None
        ahead: list[list[Piece]] = []
        while some := ahead.pop() if ahead else next(rounds, None):
            if some[0].error is not None:
                yield some * self.world_size
                continue
            counts = [_row_count(piece) for piece in some]
            first = first or [_head(piece, self.world_size) for piece in some]
            if len(some) == self.world_size and len(set(counts)) == 1:
                yield [replace(piece, turn=some[-1].turn, note=None) for piece in some]
                continue
            is_filled = bool(sum(counts) % self.world_size) and not self.drop_last
            if is_filled and (coming := next(rounds, None)):
                ahead, is_filled = [coming], False
            yield self._cut(some, first if is_filled else [])

    def _rounds(self, pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
        some: list[Piece] = []
        for piece in pieces:
            if piece.error is not None:
                yield [piece]
                continue
            some.append(piece)
            if len(some) == self._batches:
                yield some
                some = []
        if some and not self.drop_last:
            yield some

    def _cut(self, some: list[Piece], first: list[Piece]) -> list[Piece]:
        keys = [key for piece in some for key in _row_keys(piece)]
        own, size = len(keys), len(keys) // self.world_size + bool(first)
        keys += [key for piece in first for key in _row_keys(piece)][: self.world_size]
        if len(keys) <= size * (self.world_size - 1) or not size:
            raise LedgerError(
                f"A round has {own} row(s) for {self.world_size} ranks, so a rank would get an empty batch. Set "
                "drop_last=True or dispatch_batches=False."
            )
        try:
            batch = _mapped(torch.cat, [piece.payload for piece in some + first])
        except (RuntimeError, TypeError, LookupError) as error:
            raise LedgerError(f"The batches of one round cannot be joined and cut: {error}. {_REMEDY}") from error
        sources = tuple(source for piece in some + first for source in piece.sources)
        is_hashed, shares = any(piece.content is not None for piece in some), []
        for start in (rank * size for rank in range(self.world_size)):
            named = keys[start : start + size]
            rows = _rows(batch, start, start + len(named))
            content = digest_of(rows) if is_hashed else None
            share = Piece(some[-1].worker, some[-1].round, len(named), encoded(named), content, turn=some[-1].turn)
            share.digest = content if is_hashed and some[0].digest == some[0].content else small_digest_of(rows)
            share.sources = sources[start : start + len(named)]
            shares.append(replace(share, payload=rows, padding=len(named) - len(keys[start:own][:size])))
        return shares


class Scatter:
    """A `Dispatcher` that sends each rank its share. It has connections of its own, so it never touches a GPU."""

    def __init__(self, rounds: Dispatch) -> None:
        self.rounds = rounds
        self._reads = False
        self._links: list[Link] = []

    def connect(self, coordinator: Coordinator) -> None:
        """Every rank calls this, before the first batch."""
        self._reads, self._links = not coordinator.process, link_ranks(coordinator)

    def __call__(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        return self._deal_out(pieces) if self._reads else self._receive()

    def _deal_out(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        rounds, others = self.rounds.shares(pieces), self.rounds.world_size - 1
        while True:
            try:
                own, *theirs = next(rounds, [None] * (1 + others))
            except Exception as error:
                self._send([_heard_of(error)] * others)
                raise
            self._send([share and replace(share, error=share.error and _heard_of(share.error)) for share in theirs])
            if own is None:
                return
            yield own

    def _send(self, shares: list[Any]) -> None:
        with self._together():
            for link, share in zip(self._links, map(pickle.dumps, shares), strict=True):
                link.receive()  # or else a pass that rank 0 takes alone would reach the others as their next
                link.send(share)

    def _receive(self) -> Iterator[Piece]:
        while isinstance(received := self._ask(), Piece):
            yield received
        if received is not None:
            raise received

    def _ask(self) -> Any:
        with self._together():
            self._links[0].send(b"")
            share = self._links[0].receive()
        return pickle.loads(share)

    @contextmanager
    def _together(self) -> Iterator[None]:
        try:
            if not self._links:
                raise ConnectionError("their start-up has failed")
            yield
        except OSError as error:
            self.close()  # so that the ranks which wait for their share fail too
            raise LedgerError(
                "Rank 0 reads this stream for all, so the ranks take each batch together, and one has not "
                f"({error.strerror or error}). For a look at the data on one rank, use loader.unrecorded(). "
                "LEDGER_TIMEOUT sets the deadline."
            ) from error

    def close(self) -> None:
        for link in self._links:
            link.close()


def _heard_of(error: Exception) -> Exception:
    """The error itself need not survive pickling."""
    return LedgerError(f"Rank 0 has failed to read the stream. {type(error).__name__}: {error}")


def _row_count(piece: Piece) -> int:
    """As in Accelerate, that of the first field."""
    field = piece.payload
    while isinstance(field, Mapping | list | tuple) and field:
        field = next(iter(field.values() if isinstance(field, Mapping) else field))
    if not isinstance(field, torch.Tensor) or not field.ndim:
        raise _has_no_rows(field)
    return len(field)


def _row_keys(piece: Piece) -> list[Any]:
    """If `collate_fn` has made another number of rows than there were samples, each row has the keys of all."""
    count = _row_count(piece)
    if piece.keys is None:
        return [None] * count
    keys = decode_keys(piece.keys)
    return keys if len(keys) == count else [keys_in(piece.keys)] * count


def _head(piece: Piece, count: int) -> Piece:
    """A copy of its first rows, since the loop may change a batch in place."""
    return replace(piece, payload=_rows(piece.payload, 0, count), keys=encoded(_row_keys(piece)[:count]))


def _rows(batch: Any, start: int, stop: int) -> Any:
    """Copies, since a pickled view takes all of its storage along."""
    return _mapped(lambda tensors: tensors[0][start:stop].clone(), [batch])


def _mapped(function: Callable[[list[torch.Tensor]], torch.Tensor], batches: list[Any]) -> Any:
    """One batch of the same structure, from each field's tensors. Torch's pytree does not enter a `BatchEncoding`."""
    first, kind = batches[0], type(batches[0])
    if isinstance(first, Mapping):
        return kind({name: _mapped(function, [batch[name] for batch in batches]) for name in first})
    if isinstance(first, list | tuple):
        fields = [_mapped(function, list(field)) for field in zip(*batches, strict=False)]
        return kind(*fields) if hasattr(first, "_fields") else kind(fields)
    if not isinstance(first, torch.Tensor) or not first.ndim:
        raise _has_no_rows(first)
    return function(batches)


def _has_no_rows(field: Any) -> LedgerError:
    return LedgerError(
        f"Rank 0 deals out a stream's batches by the rows of their tensors, and this one has {field!r:.60}. Let "
        "collate_fn give only tensors, or set dispatch_batches=False."
    )
