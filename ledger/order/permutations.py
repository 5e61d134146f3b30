"""Global orders in which any position can be looked up."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from xxhash import xxh3_64_intdigest

from ledger.arrays import Ints
from ledger.order import seeds

Shuffled = npt.NDArray[np.integer]
_PROBES = 1024


class Permutation(ABC):
    """All indices of a dataset, each once, in some order."""

    size: int
    span = 2**62
    """A lookup's cost goes by how far its positions lie apart, and not by their number, if this is small."""

    @abstractmethod
    def at(self, positions: Ints) -> Ints: ...

    @abstractmethod
    def positions_of(self, indices: Ints) -> Ints:
        """Where those indices stand, sorted."""

    def fingerprint(self) -> int:
        """What a state knows this order by."""
        return self._hash(np.arange(0, self.size, max(1, self.size // _PROBES)))

    def _hash(self, positions: Ints) -> int:
        return xxh3_64_intdigest(self.at(positions).tobytes(), self.size) >> 1


class Unshuffled(Permutation):
    """The order without shuffling."""

    def __init__(self, size: int) -> None:
        self.size = size

    def at(self, positions: Ints) -> Ints:
        return positions

    def positions_of(self, indices: Ints) -> Ints:
        return indices


def torch_table(size: int, seed: int) -> Shuffled:
    # int32 gives the same order as int64. numpy asks for huge pages, which speeds the random writes up.
    table: Shuffled = np.empty(size, np.int32 if size < 2**31 else np.int64)
    generator = torch.Generator(device="cpu").manual_seed(seed % 2**64)
    torch.randperm(size, generator=generator, out=torch.from_numpy(table), device="cpu")
    return table


def positions_in(table: Shuffled, indices: Ints) -> Ints:
    wanted = np.zeros(table.size, bool)
    wanted[indices] = True
    piece = 1 << 20
    return np.concatenate([at + np.flatnonzero(wanted[table[at : at + piece]]) for at in range(0, table.size, piece)])


class Randperm(Permutation):
    """The order of torch's `DistributedSampler`, without its Python list of the whole epoch. Another device than the
    CPU shuffles in another way."""

    def __init__(self, size: int, seed: int, device: torch.device | None = None) -> None:
        self.size = size
        if device is None:
            self._table = torch_table(size, seed)
        else:
            generator = torch.Generator(device).manual_seed(seed % 2**64)
            self._table = torch.randperm(size, generator=generator, device=device).numpy(force=True)

    def at(self, positions: Ints) -> Ints:
        return self._table[positions].astype(np.int64, copy=False)

    def positions_of(self, indices: Ints) -> Ints:
        return positions_in(self._table, indices)


Words = npt.NDArray[np.uint64]
_ROUNDS = 8
_SMALL = 4096
_HALF = np.uint64(32)
_ODD = np.uint64(0xD1342543DE82EF95), np.uint64(0xAF251AF3B0F025B5)


def _mix(values: Words, key: np.uint64 | Words) -> Words:
    """A keyed hash whose upper 32 bits are good."""
    mixed = values + key
    mixed *= _ODD[0]
    mixed ^= mixed >> _HALF
    mixed *= _ODD[1]
    return mixed


class Feistel(Permutation):
    """A keyed bijection in constant memory. Released runs depend on every constant in it.

    A position is a cell of a near-square grid. Each round shifts one coordinate by a hash of the other,
    which can be undone. The few cells past `size` are stepped over by applying the rounds again.
    """

    def __init__(self, size: int, seed: int, epoch: int) -> None:
        self.size = size
        self._keys = [np.uint64(seeds.derive(seed, seeds.SHUFFLE, epoch, turn)) for turn in range(_ROUNDS)]
        self._sides = list(map(np.uint64, _grid(size)))
        # A small grid has too few shifts to mix well, and a table for it costs nothing.
        self._table = None
        if size <= _SMALL:
            hashes = _mix(_mix(np.arange(size, dtype=np.uint64), self._keys[0]), self._keys[1])
            self._table = np.argsort(hashes, kind="stable")

    def at(self, positions: Ints) -> Ints:
        return self._walk(positions, forward=True) if self._table is None else self._table[positions]

    def positions_of(self, indices: Ints) -> Ints:
        return np.sort(self._walk(indices, False) if self._table is None else np.argsort(self._table)[indices])

    def _walk(self, values: Ints, forward: bool) -> Ints:
        result = _rounds(values, self._sides, self._keys, forward)
        while (outside := np.flatnonzero(result >= self.size)).size:
            result[outside] = _rounds(result[outside], self._sides, self._keys, forward)
        return result


class ManyShuffles:
    """A bijection like `Feistel` for each of some datasets and each round through it. One call looks up in all."""

    def __init__(self, sizes: Sequence[int], keys: Sequence[int]) -> None:
        self._sizes, self._keys = np.array(sizes, np.int64), np.array(keys, np.uint64)
        self._sides = np.array(list(map(_grid, sizes)), np.uint64).T.copy()

    def at(self, datasets: Ints, rounds: Ints, positions: Ints) -> Ints:
        return self._walk(datasets, rounds, positions, forward=True)

    def places_of(self, datasets: Ints, rounds: Ints, indices: Ints) -> Ints:
        return self._walk(datasets, rounds, indices, forward=False)

    def _walk(self, datasets: Ints, rounds: Ints, values: Ints, forward: bool) -> Ints:
        key = _mix(_mix(rounds.view(np.uint64), self._keys[datasets]), _ODD[0])
        keys = [key + np.uint64(turn * int(_ODD[1]) % 2**64) for turn in range(_ROUNDS)]
        result = _rounds(values, [side[datasets] for side in self._sides], keys, forward)
        if (outside := np.flatnonzero(result >= self._sizes[datasets])).size:
            result[outside] = self._walk(datasets[outside], rounds[outside], result[outside], forward)
        return result


def _grid(size: int) -> tuple[int, int]:
    side = math.isqrt(max(size - 1, 0)) + 1
    return side, -(-size // side)


def _rounds(values: Ints, sides: Sequence[Any], keys: Sequence[Any], forward: bool) -> Ints:
    """Each side and each key is one number for all the values, or an array with one for each."""
    words = values.astype(np.uint64)
    row = words // sides[1]
    cell: list[Words] = [row, words - row * sides[1]]
    for turn in range(_ROUNDS) if forward else reversed(range(_ROUNDS)):
        axis = turn & 1
        side = sides[axis]
        shift = _mix(cell[1 - axis], keys[turn])
        shift >>= _HALF
        shift *= side
        shift >>= _HALF
        moved = cell[axis] + (shift if forward else side - shift)
        cell[axis] = np.minimum(moved, moved - side)  # modulo: below `side`, the difference wraps around
    cell[0] *= sides[1]
    cell[0] += cell[1]
    return cell[0].view(np.int64)
