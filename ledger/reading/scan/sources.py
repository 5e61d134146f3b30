"""The source of each sample: what `source_of=` has recorded, or else its part of a `ConcatDataset`."""

import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Ints
from ledger.format.attempts import Attempt
from ledger.reading.numbers.flat import Flat
from ledger.reading.scan.history import History


class Source(NamedTuple):
    """The name is None for samples that have no source, and the length where it is not known."""

    name: str | None
    length: int | None


_NO_SOURCE = Source(None, None)
_Part = tuple[str, int]
"""The class and the length of a part of a `ConcatDataset`."""


def _parts(attempt: Attempt) -> tuple[_Part, ...]:
    """Where each rank has a dataset of its own, rank 0's parts say nothing of the others'."""
    return () if attempt.parts or attempt.source_of else attempt.sampling.sources


def has_sources(history: History) -> bool:
    return any(attempt.source_of or _parts(attempt) for attempt, _ in history.ancestors)


class SourceCodes:
    """Numbers a history's sources. One whose length has changed has a code for each length."""

    def __init__(self, history: History) -> None:
        self.codes: dict[Source, int] = {}
        self._of_attempt: dict[int, tuple[Ints, Ints]] = {}
        """Where each part ends, and its code."""
        unnamed = _Unnamed()
        for attempt, _ in history.ancestors:
            if parts := _parts(attempt):
                lengths = [length for _, length in parts]
                sources = map(Source, attempt.sampling.names or unnamed.names(attempt), lengths)
                self._of_attempt[attempt.number] = np.cumsum(lengths), np.array(list(map(self._code, sources)))

    def _code(self, source: Source) -> int:
        return self.codes.setdefault(source, len(self.codes))

    def of(self, attempts: Ints, indices: Flat, recorded: pa.ChunkedArray | None) -> Ints:
        """The code of each sample of some batches. `recorded` has the lists of `source_of=`, which may be empty."""
        found, sizes = np.full(len(indices.values), -1), np.diff(indices.offsets)
        for number in self._of_attempt.keys() & set(np.unique(attempts).tolist()):
            ends, codes = self._of_attempt[number]
            own = slice(None) if (attempts == number).all() else np.repeat(attempts == number, sizes)
            found[own] = np.append(codes, -1)[_part_of(indices.values[own], ends)]
        if recorded is not None:
            fits = pc.list_value_length(recorded).to_numpy() == sizes
            names = pc.dictionary_encode(pc.list_flatten(recorded.filter(fits)).combine_chunks(), "encode")
            codes = np.array([self._code(Source(name, None)) for name in names.dictionary.to_pylist()], np.int64)
            found[np.repeat(fits, sizes)] = codes[names.indices.to_numpy()]
        return found if found.min(initial=0) >= 0 else np.where(found < 0, self._code(_NO_SOURCE), found)


def _part_of(indices: Ints, ends: Ints) -> Ints:
    """A search among many parts is slow, so a table answers for the blocks of indices that lie within one part."""
    shift = max(0, int(ends[-1]).bit_length() - (len(indices) // 8).bit_length())
    edges = ends.searchsorted(np.arange((int(ends[-1]) >> shift) + 2) << shift, "right")
    found = np.where(edges[:-1] == edges[1:], edges[:-1], -1).take(indices >> shift, mode="clip")
    unsure = np.flatnonzero(found < 0)
    found[unsure] = ends.searchsorted(indices[unsure], "right")
    return found


class _Unnamed:
    """Names the parts of a plain `ConcatDataset` by their class and a number, which a part keeps as others come and go.

    A part is known again by its class and its length. Failing that, it is the part of its class that had its place and
    has changed its length, if the dataset has as many parts as before or has only grown at its end.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._known: dict[_Part, list[str]] = defaultdict(list)
        self._last: list[tuple[_Part, str]] = []
        """The parts of the attempt before, with their names."""

    def names(self, attempt: Attempt) -> list[str]:
        parts, last = attempt.sampling.sources, self._last
        in_place = [(at, was, name) for at, (was, name) in enumerate(last[: len(parts)]) if was[0] == parts[at][0]]
        found = {at: name for at, was, name in in_place if was == parts[at]}
        taken = set(found.values())
        moved = ((at, name) for at, part in enumerate(parts) if at not in found for name in self._known[part])
        is_appended = len(found) == len(last) - 1 and len(last) - 1 not in found
        resized = [(at, name) for at, _, name in in_place if len(parts) == len(last) or is_appended]
        for at, name in itertools.chain(moved, resized):
            if at not in found and name not in taken:
                taken.add(found.setdefault(at, name))
        names = [found.get(at) or f"{kind}-{next(self._numbers)}" for at, (kind, _) in enumerate(parts)]
        self._last = list(zip(parts, names, strict=True))
        for part, name in self._last:
            self._known[part] += [name] * (name not in self._known[part])
        return names
