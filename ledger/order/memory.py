"""Samplers that remember what they have given: by a counter, a generator of their own or a running iterator.

Running such a sampler changes it, so each pass runs it once, and a `Tape` keeps what it gave. A state holds a
`SavedSampler`, from which a later launch brings its sampler to the same point.
"""

import itertools
import pickle
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import msgspec

from ledger.errors import disk
from ledger.order import plain_data
from ledger.order.copies import can_copy, detached
from ledger.order.sampler_reader import Block, SamplerReader
from ledger.order.wrapping import layers

# A prefetcher can be a pass ahead of the loop, and a state between two passes needs the earlier one.
_TAPES_KEPT = 3
Runs = tuple[tuple[int, int, int | None], ...]


@dataclass(frozen=True)
class SavedSampler:
    """How far a sampler has been run. A state holds this."""

    number: int
    """Of its latest pass."""
    epoch: int
    blocks: int
    """How many were read of that pass."""
    finished: bool
    fingerprint: int | None
    """Of those blocks. None where each rank has its own order."""
    before: str | None
    """The sampler's own state before that pass."""
    now: str | None
    earlier: Runs
    """The runs before that pass, in stretches: the first epoch, how many epochs, and the blocks read of each, or None
    for all. It stays short, since most jobs treat every epoch alike."""


def stateful_layer(sampler: Any) -> Any:
    """The sampler, or the one inside a batch sampler, if it has `state_dict` and `load_state_dict`."""
    names = "state_dict", "load_state_dict"
    return next((one for one in layers(sampler) if all(callable(getattr(one, name, None)) for name in names)), None)


def state_of(sampler: Any) -> str | None:
    """Its own state as JSON, if it has one and that is plain data."""
    if (layer := stateful_layer(sampler)) is not None:
        with suppress(Exception):  # some have no state before their first pass, or need arguments
            return msgspec.json.encode(plain_data.to_json(layer.state_dict())).decode()
    return None


def _load(sampler: Any, state: str) -> None:
    stateful_layer(sampler).load_state_dict(plain_data.from_json(msgspec.json.decode(state)))


class Tape:
    """One run of a sampler, which can be read again. It may be endless, so its blocks go to a temporary file."""

    def __init__(self, reader: SamplerReader, earlier: Runs) -> None:
        self.epoch, self.before, self.earlier = reader.epoch, state_of(reader.sampler), earlier
        self.ordering, self.count, self.finished = reader.ordering, 0, False
        self.fingerprint: int | None = None
        self.source = reader.blocks()
        self._error: BaseException | None = None
        with disk("keep the sampler's order in", tempfile.gettempdir()):
            self._file = tempfile.SpooledTemporaryFile(1 << 22)  # noqa: SIM115 (it lasts as long as the tape)

    def __del__(self) -> None:
        self._file.close()

    def blocks(self, trial: bool = False) -> Iterator[Block]:
        at = 0
        for number in itertools.count():
            if number == self.count and not self.extend():
                return
            self._file.seek(at)
            block = pickle.load(self._file)
            at = self._file.tell()
            yield block

    def runs(self) -> Runs:
        """The earlier runs and this one."""
        blocks = None if self.finished else self.count
        if self.earlier and (last := self.earlier[-1])[2] == blocks and last[0] + last[1] == self.epoch:
            return *self.earlier[:-1], (last[0], last[1] + 1, blocks)
        return *self.earlier, (self.epoch, 1, blocks)

    def extend(self) -> bool:
        """Read one more block from the sampler, if it has one."""
        if self._error is not None:
            raise self._error
        try:
            block = next(self.source, None)
        except Exception as error:
            self._error = error
            raise
        if block is None:
            self.finished = True
            return False
        with disk("keep the sampler's order in", tempfile.gettempdir()):
            self._file.seek(0, 2)
            pickle.dump(block, self._file)
        self.count, self.fingerprint = self.count + 1, block.fingerprint
        return True


class Way(Enum):
    """How a sampler may be brought to the start of the saved pass."""

    FROM_ITS_STATE = auto()
    AFTER_THE_EARLIER_RUNS = auto()
    AS_IT_IS = auto()


class SamplerMemory:
    """The tapes of a sampler's latest passes."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.can_copy = sampler, can_copy(sampler)
        self._tapes: dict[int, Tape] = {}
        self._earlier: Runs = ()
        self._unfinished: list[Iterator[Block]] = []
        """Kept, since closing one would also close a running iterator that it yields from."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tapes": {}, "_unfinished": []}

    def find(self, number: int, reader: SamplerReader) -> Tape | None:
        if (tape := self._tapes.get(number)) is None:
            return None
        # What a running iterator gave to a peek is not to be had again, so the pass gets it in any epoch.
        return tape if (tape.epoch, tape.ordering) == (reader.epoch, reader.ordering) or not self.can_copy else None

    def tape(self, number: int, reader: SamplerReader) -> Tape:
        if (tape := self.find(number, reader)) is None:
            if self._tapes:
                latest = self._tapes[max(self._tapes)]
                left_no_trace = reader.ordering.own_draws and not latest.ordering.own_draws  # on its generators
                self._earlier = latest.earlier if left_no_trace else latest.runs()
                self._unfinished += [latest.source] * (not self.can_copy and not latest.finished)
            self._tapes = {at: one for at, one in self._tapes.items() if number - _TAPES_KEPT < at < number}
            self._tapes[number] = tape = Tape(replace(reader, sampler=self.sampler), self._earlier)
        return tape

    def save(self, number: int) -> SavedSampler:
        """For a state in that pass, or at its start."""
        now = state_of(self.sampler)
        if (at := max((at for at in self._tapes if at <= number), default=None)) is None:
            return SavedSampler(0, 0, 0, False, None, None, now, ())
        tape, now = self._tapes[at], now if at == max(self._tapes) else None
        return SavedSampler(at, tape.epoch, tape.count, tape.finished, tape.fingerprint, tape.before, now, tape.earlier)

    def restored(self, saved: SavedSampler, reader: SamplerReader) -> tuple["SamplerMemory", Callable[[], Any]] | None:
        """A memory that stands at `saved`, to try out, and a function that takes this one there. None if no way does.

        No rule says what loading a state means to a sampler: after a finished epoch, some go on with the next, and
        others give an empty one. So each way is tried on a copy, and held against what the sampler gave then.
        """
        if not self.can_copy:
            return (self, lambda: None) if self._catch_up_in_place(saved, reader) else None
        for way in Way:
            trial = SamplerMemory(detached(self.sampler))
            with suppress(Exception):  # the user's `load_state_dict` may refuse
                if trial.go_to(saved, reader, way):
                    return trial, partial(self.go_to, saved, reader, way)
        return None

    def _catch_up_in_place(self, saved: SavedSampler, reader: SamplerReader) -> bool:
        if (tape := self._tapes.get(saved.number)) is None:
            has_state = saved.before is not None and stateful_layer(self.sampler) is not None
            way = Way.FROM_ITS_STATE if has_state else Way.AFTER_THE_EARLIER_RUNS
            return (has_state or not self._tapes) and self.go_to(saved, reader, way)
        read = list(itertools.islice((block.fingerprint for block in tape.blocks()), saved.blocks))
        return saved.fingerprint is None or read[-1:] == [saved.fingerprint]

    def go_to(self, saved: SavedSampler, reader: SamplerReader, way: Way) -> bool:
        """Returns whether that way has led there."""
        reader = replace(reader, sampler=self.sampler, epoch=saved.epoch)
        self._unfinished += [tape.source for tape in self._tapes.values() if not self.can_copy]
        self._tapes, self._earlier = {}, saved.earlier
        if saved.blocks or saved.finished:
            if way is Way.FROM_ITS_STATE:
                if saved.before is None:
                    return False
                _load(self.sampler, saved.before)
            elif way is Way.AFTER_THE_EARLIER_RUNS:
                self._repeat(saved.earlier, reader)
            tape = self.tape(saved.number, reader)
            while tape.count < saved.blocks + saved.finished and tape.extend():
                pass
            if saved.fingerprint not in (None, tape.fingerprint) or (saved.blocks and not tape.count):
                return False
        if saved.now is not None and saved.now != state_of(self.sampler):  # the job changed it, as a curriculum does
            _load(self.sampler, saved.now)
        return True

    def _repeat(self, runs: Runs, reader: SamplerReader) -> None:
        for first, count, blocks in runs:
            for epoch in range(first, first + count):
                source = replace(reader, epoch=epoch).blocks()
                deque(itertools.islice(source, blocks), maxlen=0)
                self._unfinished += [source] * (not self.can_copy and blocks is not None)
