"""Saying in a few bytes where a random generator stands, and finding that state again.

The generators of torch, `random` and numpy are Mersenne Twisters. Their state is a table of 624 words and a position
in it, and each table follows from the one before. So a table's first two words are enough, if an earlier one is known.
"""

import ctypes
import random
import struct
from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from ledger import plain_data
from ledger.randomness.generators import as_tensor, twister_memory

TORCH, PYTHON, NUMPY, OTHER = "torch", "random", "numpy", "other"

_WORDS = 624
_TABLE_BYTES = 4 * _WORDS
_TORCH_BYTES, _TORCH_TABLE = 5056, slice(24, 24 + 8 * _WORDS)
"""The state of torch's generator for the CPU: its seed and position, the table in 64-bit words, and kept deviates."""
_POSITION_AND_DEVIATE = struct.Struct("<I?d")


class State(NamedTuple):
    """A generator's whole state."""

    kind: str
    table: bytes
    """Empty unless it is a Mersenne Twister."""
    rest: bytes


def words_of(table: bytes) -> int:
    return int.from_bytes(table[:8], "little")


class Reader:
    """Reads one generator and changes nothing in it. `look` runs twice for each batch, so it has to be quick."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def look(self) -> Any:
        """A value that changes with each draw, and from which `state_at` can make the state."""
        return _plain_state(self.generator)

    def has_moved(self, before: Any) -> bool:
        return self.state_at(before) != self.state_at(self.look())

    def state_at(self, look: Any) -> State:
        if isinstance(self.generator, random.Random):
            return _twister(PYTHON, array("I", look[1]).tobytes(), look[2])
        if isinstance(self.generator, np.random.RandomState) and look["bit_generator"] == "MT19937":
            words = np.append(look["state"]["key"], np.uint32(look["state"]["pos"]))
            return _twister(NUMPY, words.tobytes(), look["gauss"] if look["has_gauss"] else None)
        return State(OTHER, b"", msgspec.json.encode(plain_data.to_json(look)))


class _TorchReader(Reader):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__(generator)
        self._size = len(generator.get_state())

    def look(self) -> bytes:
        state = self.generator.get_state()
        return ctypes.string_at(state.data_ptr(), self._size)

    def has_moved(self, before: bytes) -> bool:
        return before != self.look()

    def state_at(self, look: bytes) -> State:
        if self._size != _TORCH_BYTES:
            return super().state_at(as_tensor(look))
        table = array("I", look[_TORCH_TABLE])[::2].tobytes()
        return State(TORCH, table, look[: _TORCH_TABLE.start] + look[_TORCH_TABLE.stop :])


class _PythonReader(Reader):
    """`getstate` takes 7 µs. The object holds its position and then its table, and a copy of those takes 0.1."""

    def __init__(self, generator: random.Random, memory: memoryview) -> None:
        super().__init__(generator)
        self._memory = memory

    def look(self) -> tuple[bytes, float | None]:
        return self._memory.tobytes(), self.generator.gauss_next

    def has_moved(self, before: tuple[bytes, float | None]) -> bool:
        return before != self.look()

    def state_at(self, look: tuple[bytes, float | None]) -> State:
        return _twister(PYTHON, look[0][4:] + look[0][:4], look[1])


class _GlobalNumpyReader(Reader):
    """Only `get_state` shows the normal deviate that numpy keeps, and it takes 30 µs. So it is asked only at the first
    batch, and once loading has drawn from this generator."""

    def __init__(self, generator: np.random.RandomState, bit_generator: Any, memory: memoryview) -> None:
        super().__init__(generator)
        self._memory, self._is_used = memory, True
        self._bit_generator = bit_generator  # it owns that memory, and the job may put another in its place

    def look(self) -> Any:
        return super().look() if self._is_used else self._memory.tobytes()

    def has_moved(self, before: Any) -> bool:
        if type(before) is bytes:
            self._is_used = before != self._memory.tobytes()
            return self._is_used
        self._is_used = super().has_moved(before) or bool(before.get("has_gauss"))
        return self._is_used

    def state_at(self, look: Any) -> State:
        return _twister(NUMPY, look, None) if type(look) is bytes else super().state_at(look)


def reader_of(generator: Any) -> Reader:
    if isinstance(generator, torch.Generator):
        return _TorchReader(generator)
    if type(generator) is random.Random and random.Random.__basicsize__ >= object.__basicsize__ + _TABLE_BYTES + 4:
        memory = memoryview((ctypes.c_char * (_TABLE_BYTES + 4)).from_address(id(generator) + object.__basicsize__))
        quick, plain = _PythonReader(generator, memory.cast("B")), Reader(generator)
        return quick if quick.state_at(quick.look()) == plain.state_at(plain.look()) else plain
    if generator is np.random.mtrand._rand:
        bit_generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if (words := twister_memory(bit_generator)) is not None:
            return _GlobalNumpyReader(generator, bit_generator, words)
    return Reader(generator)


def _plain_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def _twister(kind: str, table_and_position: bytes, deviate: float | None) -> State:
    position = int.from_bytes(table_and_position[_TABLE_BYTES:], "little")
    rest = _POSITION_AND_DEVIATE.pack(position, deviate is not None, deviate or 0.0)
    return State(kind, table_and_position[:_TABLE_BYTES], rest)


def as_argument(state: State) -> Any:
    """What the generator's own method takes to be in that state."""
    kind, table, rest = state
    if kind == OTHER:
        return plain_data.from_json(msgspec.json.decode(rest))
    words = np.frombuffer(table, "<u4")
    if kind == TORCH:
        return as_tensor(rest[: _TORCH_TABLE.start] + words.astype("<u8").tobytes() + rest[_TORCH_TABLE.start :])
    position, has_deviate, deviate = _POSITION_AND_DEVIATE.unpack(rest)
    if kind == PYTHON:
        return random.Random.VERSION, (*words.tolist(), position), deviate if has_deviate else None
    return "MT19937", words, position, int(has_deviate), deviate


def table_at_seed(torchs_rest: bytes) -> bytes:
    """The table that one of torch's generators had when it was last seeded."""
    reader = _TorchReader(torch.Generator("cpu").manual_seed(int.from_bytes(torchs_rest[:8], "little")))
    return reader.state_at(reader.look()).table


class Search:
    """Runs a Mersenne Twister of its own on from a table, at about 2 µs for each later one."""

    def __init__(self) -> None:
        self._twister = np.random.MT19937(0)
        self._memory = twister_memory(self._twister)

    def find(self, start: bytes, words: int, most: int) -> bytes | None:
        """The table that begins with those words, if it is `start` or among the `most` that follow."""
        wanted, draw, memory = words.to_bytes(8, "little"), self._twister.random_raw, self._memory
        if start[:8] == wanted:
            return start
        if memory is None:
            return None
        memory[:] = start + _WORDS.to_bytes(4, "little")
        first = memory[:8]
        for _ in range(most):
            draw(_WORDS, False)
            if first == wanted:
                return memory[:_TABLE_BYTES].tobytes()
        return None

    def find_from_any(self, starts: Iterable[bytes], words: int) -> bytes | None:
        """It looks near each start before it looks far from any, and gives up after about 2**31 draws from each."""
        starts = list(dict.fromkeys(starts))
        found = (self.find(start, words, 1 << bits) for bits in (6, 12, 16, 19, 22) for start in starts)
        return next(filter(None, found), None)
