"""The datasets of a history. With `resume="adapt"` there can be several, and an index means what it meant at its step.

Attempts share a *numbering* as long as each index keeps its sample, which it does while a dataset only grows at its
end. From one numbering to another, samples are followed by their keys, or in a mixture by their source's
name and their place in it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache

import numpy as np
import pyarrow as pa

from ledger.arrays import Ints
from ledger.format.attempts import Attempt
from ledger.reading.numbers.flat import group_starts
from ledger.reading.scan.key_list import KeyList
from ledger.reading.scan.key_lookup import root_of
from ledger.reading.scan.key_matching import match

# Each takes 8 bytes a sample, and a job can have new data in every epoch.
_MATCHES_KEPT = 4


@dataclass(frozen=True)
class Numbering:
    """Which sample each index stands for, during one or more attempts."""

    first_attempt: int
    length: int
    """The dataset's length at the last of those attempts, which is the greatest."""
    keys_file: str | None
    keys_fingerprint: str | None
    """Unlike the keys themselves, it stays the same when a folder of samples is moved."""
    keys_given: bool
    sources: tuple[tuple[str, int], ...] = field(default=(), compare=False)
    """In a mixture, the name and the length of each."""

    @classmethod
    def of(cls, attempts: Sequence[Attempt]) -> "Numbering":
        keyed = next((attempt for attempt in reversed(attempts) if attempt.keys_file), attempts[-1])
        fingerprint = keyed.keys_fingerprint if keyed.keys_file else None
        first, last = attempts[0], attempts[-1]
        return cls(first.number, last.dataset_length, keyed.keys_file, fingerprint, keyed.keys_given, _mixed(last))


class Datasets:
    """Knows each attempt's numbering, and translates between them.

    The history's last numbering is called `present`. An index that a user gives is always one of that.
    """

    def __init__(
        self,
        ancestors: Sequence[Attempt],
        attempt: Callable[[int], Attempt],
        column: Callable[[str], pa.ChunkedArray],
        key_list: Callable[[str], KeyList],
    ) -> None:
        stretches: list[list[Attempt]] = []
        for ancestor in ancestors:
            if not stretches or _renumbers(ancestor):
                stretches.append([])
            stretches[-1].append(ancestor)
        self.numberings = [Numbering.of(stretch) for stretch in stretches] or [Numbering(0, 0, None, None, False)]
        self.present = self.numberings[-1]
        self._of = {
            attempt.number: found
            for found, stretch in zip(self.numberings, stretches, strict=False)
            for attempt in stretch
        }
        self._ancestors, self._attempt, self._column = ancestors, attempt, column
        self._key_list = cache(key_list)
        self.root = cache(self._root)
        """The folder that a numbering's keys lie in, if they are paths that were found in the dataset."""
        self._shared: dict[frozenset[Numbering], int] = {}
        """How many of their first indices two numberings are known to have in common."""
        self._matched = lru_cache(_MATCHES_KEPT)(self._match)

    @property
    def has_keys(self) -> bool:
        return any(numbering.keys_file for numbering in self.numberings)

    @property
    def is_renumbered(self) -> bool:
        return len(self.numberings) > 1

    @property
    def follows_renumbering(self) -> bool:
        """Whether it is renumbered, and has something to follow its samples by."""
        return self.is_renumbered and (self.has_keys or bool(self.present.sources))

    def is_linked(self, attempt: int) -> bool:
        """Whether anything shows where that attempt's samples are in the present dataset."""
        then, now = self.of(attempt), self.present
        return then == now or bool((then.keys_file and now.keys_file) or (then.sources and now.sources))

    def of(self, attempt: int) -> Numbering:
        """The attempt's numbering. One outside the history shares that of an ancestor with the same dataset."""
        if attempt not in self._of:
            other = self._attempt(attempt)
            alike = (
                self._of[ancestor.number]
                for ancestor in reversed(self._ancestors)
                if _may_share_dataset(ancestor, other)
            )
            self._of[attempt] = next(alike, None) or self._outside(other)
        return self._of[attempt]

    def _outside(self, attempt: Attempt) -> Numbering:
        """A numbering of its own for an attempt that was rolled back.

        If its dataset only grew from one of the history, the two have their first indices in common, even without keys.
        """
        numbering, earlier = Numbering.of([attempt]), attempt
        while earlier.parent is not None and earlier.parent.attempt is not None and not _renumbers(earlier):
            earlier = self._attempt(earlier.parent.attempt)
            if earlier in self._ancestors:
                self._shared[frozenset([numbering, self._of[earlier.number]])] = earlier.dataset_length
                break
        return numbering

    def keys(self, numbering: Numbering) -> pa.ChunkedArray | None:
        return self._column(numbering.keys_file) if numbering.keys_file else None

    def key_list(self, numbering: Numbering) -> KeyList | None:
        return self._key_list(numbering.keys_file) if numbering.keys_file else None

    def _root(self, numbering: Numbering) -> str:
        keys = self.keys(numbering)
        return "" if keys is None or numbering.keys_given or keys.null_count == len(keys) else root_of(keys)

    def keys_of(self, indices: Ints, numbering: Numbering) -> pa.Array:
        """The key of each index, null where there is none."""
        listed = self.key_list(numbering)
        return pa.nulls(len(indices), pa.string()) if listed is None else listed.take(indices)

    def keys_then(self, indices: Ints, attempts: Ints) -> pa.Array:
        """The key that each index had in its attempt."""
        groups = self._grouped(attempts)
        found = [self.keys_of(indices[at], numbering) for numbering, at in groups]
        if len(found) < 2:
            return found[0] if found else pa.array([], pa.string())
        return pa.concat_arrays(found).take(np.argsort(np.concatenate([at for _, at in groups])))

    def translate(self, indices: Ints, source: Numbering, target: Numbering) -> Ints:
        """What those samples' indices are in `target`; -1 for one that it lacks, or that has no key to tell."""
        if source == target:
            return indices
        if source.sources and target.sources:
            return _by_source(indices, source, target)
        known = self._matched(source, target)
        return np.asarray(known[np.where((indices >= 0) & (indices < len(known)), indices, -1)])

    def can_follow(self, indices: Ints, source: Numbering, target: Numbering) -> bool:
        """Whether each of those samples is either found in `target`, or has a key that shows it to be gone."""
        if source.sources and target.sources:
            return True
        lost = indices[self.translate(indices, source, target) < 0]
        return bool(source.keys_file and target.keys_file) and not self.keys_of(lost, source).null_count

    def translate_each(self, indices: Ints, attempts: Ints, target: Numbering) -> Ints:
        """`translate` for indices that each come with their own attempt."""
        groups = self._grouped(attempts)
        if all(numbering == target for numbering, _ in groups):
            return indices
        found = np.empty_like(indices)
        for numbering, at in groups:
            found[at] = self.translate(indices[at], numbering, target)
        return found

    def _grouped(self, attempts: Ints) -> list[tuple[Numbering, Ints]]:
        """Each numbering that occurs among `attempts`, with the places in that array where it does."""
        numbers: dict[Numbering, list[int]] = {}
        for number in np.unique(attempts[group_starts(attempts)]).tolist():
            numbers.setdefault(self.of(number), []).append(number)
        return [(numbering, np.flatnonzero(np.isin(attempts, some))) for numbering, some in numbers.items()]

    def _match(self, source: Numbering, target: Numbering) -> Ints:
        """The index in `target` of each index in `source`. A -1 follows, which `translate` takes for all beyond."""
        old, new = self.keys(source), self.keys(target)
        if old is None or new is None:
            return np.append(np.arange(self._shared.get(frozenset([source, target]), 0)), -1)
        return np.append(match(old, new, are_paths=not (source.keys_given or target.keys_given)), -1)


def _mixed(attempt: Attempt) -> tuple[tuple[str, int], ...]:
    return tuple(zip(attempt.sampling.names, (length for _, length in attempt.sampling.sources), strict=False))


def _by_source(indices: Ints, old: Numbering, new: Numbering) -> Ints:
    """A source that has kept its name and its length has kept its samples."""
    old_starts, new_starts = (np.cumsum([0, *(length for _, length in each.sources)]) for each in (old, new))
    start_of = dict(zip(new.sources, new_starts.tolist(), strict=False))
    # The last entry is for an index beyond the dataset, and for -1.
    starts = np.array([*(start_of.get(source, -1) for source in old.sources), -1])
    part = old_starts.searchsorted(indices, "right") - 1
    return np.where(starts[part] < 0, -1, indices - old_starts[part] + starts[part])


def _may_share_dataset(attempt: Attempt, other: Attempt) -> bool:
    """Whether they have the same length and, if both have keys or named sources, the same of those."""
    fingerprints = {attempt.keys_fingerprint, other.keys_fingerprint} - {None}
    mixtures = {_mixed(attempt), _mixed(other)} - {()}
    return attempt.dataset_length == other.dataset_length and len(fingerprints) < 2 and len(mixtures) < 2


def _renumbers(attempt: Attempt) -> bool:
    """Whether a change of the data has given the indices other samples than they had in the attempt's parent."""
    return attempt.change is not None and not attempt.change.keeps_indices
