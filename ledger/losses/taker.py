"""Taking the samples' losses for one loader. Nothing here waits for a GPU, or raises into the job."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from ledger.errors import pass_on_if_signalled
from ledger.format import extras
from ledger.format.unmatched import UNMATCHED, Why
from ledger.losses.glimpse import Glimpse, glimpse_of, is_kept_whole, thinned
from ledger.losses.graph import Elements, NoLosses, elements_in
from ledger.losses.matching import Arrived, SampleLosses, Shape, match
from ledger.losses.trust import Trust
from ledger.order.batches import BatchInfo, in_order
from ledger.recording.values import Value, is_quick_to_capture, sent_to_cpu

Owner = TypeVar("Owner")
LOSS, TOKENS = "loss", "tokens"
_MOST_KEPT, _MOST_BYTES = 1024, 32 << 20
_PATIENCE = 16
"""The ledger stops looking once so many batches have failed, unless one has worked."""


class _Due(NamedTuple):
    """A batch's elements, on their way to the CPU."""

    owner: Any
    glimpse: Glimpse
    shape: Shape
    copies: list[np.ndarray | None]
    event: Any
    are_classes: bool
    is_thinned: bool
    ignored: int | None


class LossTaker(Generic[Owner]):
    """Call `note` as each batch leaves the loader, `take` at its first backward pass, and `results` now and then."""

    def __init__(self) -> None:
        self.why: Why | None = None
        """Why the latest batch has no losses, if it has none."""
        self._glimpses: deque[tuple[np.ndarray, Glimpse]] = deque()
        self._due: deque[_Due | tuple[Owner, Why]] = deque()
        self._bytes = self._unused = self._failed = 0
        self._has_worked = False
        self._trust, self._noted = Trust(), set[Why]()
        self._held: deque[tuple[Owner, dict[str, Value]]] = deque(maxlen=_MOST_KEPT)
        """The results that wait for that trust."""
        self._path: Any = None

    @property
    def is_on(self) -> bool:
        return self._has_worked or self._failed < _PATIENCE

    @property
    def has_due(self) -> bool:
        return bool(self._due)

    def note(self, batch: BatchInfo, payload: Any) -> None:
        if self._unused >= _MOST_KEPT or not self.is_on:  # the former is a loader that is not trained on
            self._glimpses.clear()
            self._bytes = 0
            return
        try:
            glimpse = glimpse_of(payload, self._path)
        except Exception as error:  # a batch may hold anything
            pass_on_if_signalled(error)
            return
        self._glimpses.append((batch.indices, glimpse))
        self._bytes, self._unused = self._bytes + glimpse.size, self._unused + 1
        while self._bytes > _MOST_BYTES and len(self._glimpses) > 1:
            self._bytes -= self._glimpses.popleft()[1].size

    def take(self, owner: Owner, batch: BatchInfo, loss: Any, lengths: Sequence[Sequence[int]] | None = None) -> None:
        """`loss` is what the backward pass starts from, or else `Elements`. The result will come with `owner`."""
        self._unused = 0
        if (glimpse := self._glimpse_of(batch)) is None:
            return
        try:
            with torch.no_grad():
                elements = loss if isinstance(loss, Elements) else elements_in(loss)
                self._due.append(_sent(owner, elements, glimpse, Shape(_pieces_of(batch), lengths)))
        except Exception as error:  # no graph may end a job by being of a kind that we do not know
            pass_on_if_signalled(error)
            self._due.append((owner, error.args[0] if isinstance(error, NoLosses) else Why.UNKNOWN))

    def _glimpse_of(self, batch: BatchInfo) -> Glimpse | None:
        """It is given only once, and those of earlier batches go with it."""
        if not any(indices is batch.indices for indices, _ in self._glimpses):
            return None
        while True:
            indices, glimpse = self._glimpses.popleft()
            self._bytes -= glimpse.size
            if indices is batch.indices:
                return glimpse

    def results(self, but: Owner | None = None) -> Iterator[tuple[Owner, dict[str, Value]]]:
        """The values of each batch whose elements have arrived, oldest first, up to that owner's."""
        while self._due and (due := self._due[0])[0] is not but:
            if isinstance(due, _Due) and due.event is not None and not due.event.query():
                return
            self._due.popleft()
            found = self._matched(due) if isinstance(due, _Due) else due[1]
            if isinstance(found, Why):
                self.why, self._failed = found, self._failed + 1
            else:
                self.why, self._has_worked = None, True
                named = {LOSS: found.losses, LOSS + extras.BY_KEY: found.by_key, TOKENS: found.tokens}
                self._held.append((due[0], {name: _value(name, one) for name, one in named.items() if one is not None}))
            while self._held and self._trust.is_earned:
                yield self._held.popleft()
            if (why := self.why or (Why.ALIKE if self._held else None)) and why not in self._noted:
                self._noted.add(why)
                yield due[0], {UNMATCHED: _value(UNMATCHED, np.array([float(why)]))._replace(per_sample=False)}

    def _matched(self, due: _Due) -> SampleLosses | Why:
        losses, targets, counted = (None if copy is None else copy.ravel() for copy in due.copies)
        assert losses is not None
        assert targets is not None
        counted = counted if due.ignored is None else targets != due.ignored
        try:
            found = match(Arrived(losses, targets, counted, due.are_classes, due.is_thinned), due.glimpse, due.shape)
        except NoLosses:
            self._path = None
            self._trust.lose()
            self._held.clear()
            return Why.UNMATCHED
        self._trust.add(found.targets, due.are_classes)
        self._path = found.path if self._trust.is_earned else None
        return found

    def forget(self) -> None:
        self._due.clear()
        self._held.clear()


def _value(name: str, values: np.ndarray) -> Value:
    return Value(name.encode(), True, values.astype("<f8").tobytes())


def _pieces_of(batch: BatchInfo) -> list[int]:
    facts = batch.facts
    if facts.unmatched_rows:
        raise NoLosses(Why.UNMATCHED)
    if facts.keys is None or b"[" not in facts.keys[1:] or (facts.order and batch.padding):
        return [1] * (len(batch.indices) - len(facts.dropped))
    return [
        len(key) or 1 if isinstance(key, list) else 1 for key in in_order(extras.decode_keys(facts.keys), facts.order)
    ]


def _sent(owner: Any, elements: Elements, glimpse: Glimpse, shape: Shape) -> _Due:
    if not is_quick_to_capture(elements.losses):
        raise NoLosses(Why.UNKNOWN)
    is_thinned = not is_kept_whole(elements.targets.shape, not elements.targets.is_floating_point())
    losses, targets, counted, are_classes, ignored = elements.weighted() if is_thinned else elements
    if is_thinned:
        if len(targets) != len(shape.pieces):
            raise NoLosses(Why.UNMATCHED)
        rows = losses.float().reshape(len(targets), -1)
        weights = None if counted is None else counted.reshape(len(targets), -1)
        losses, counted = (rows.mean(1), None) if weights is None else ((rows * weights).sum(1), weights.sum(1))
        targets = thinned(targets)
    tensors, event = [_known_to_numpy(tensor) for tensor in (losses, targets, counted)], None
    if not losses.is_cpu:
        tensors, event = sent_to_cpu(tensors)
    copies = [None if tensor is None else tensor.numpy() for tensor in tensors]
    return _Due(owner, glimpse, shape, copies, event, are_classes, is_thinned, ignored)


def _known_to_numpy(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A copy, since the job may fill its own again before the result is read."""
    if tensor is None:
        return None
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor.clone() if tensor.is_cpu else tensor
