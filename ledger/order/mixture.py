"""The order of a mixture: which source each position has, and which of that source's samples. It is part of the format.

Each source gives a sample at regular times, more often the greater its weight, and the order is all samples sorted by
time. So the counts at any position follow from a division, and a piece of the order takes one sort. Times are whole
numbers, since floats could round differently on another machine.
"""

import bisect
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from ledger.arrays import Ints
from ledger.order import seeds
from ledger.order.permutations import ManyShuffles, Permutation

ENDLESS = 2**44
"""The length that stands for an epoch without an end."""
WHOLE_WAIT = 2**32
FIRST_WAIT = WHOLE_WAIT // 2
_TICKS = 2**40
"""The mean time from one position to the next."""
_RATE_SCALE = 2**160
_WINDOW = 1 << 16
"""The most positions that are sorted at once."""
_REACH = 1 << 21
"""How far apart the positions of one lookup may lie. Their times fit 64 bits."""
_CELLS = 1 << 18
"""The most sources times positions in a lookup of positions that lie far apart."""

Weights = tuple[float, ...]
Schedule = tuple[tuple[int, Weights], ...]
"""The weights, each with the position from which they hold."""


class Stage(NamedTuple):
    """A part of the order with one set of weights, and where the sources stand as it begins."""

    start: int
    weights: Weights
    counts: tuple[int, ...]
    """The samples that each source has given before."""
    waits: tuple[int, ...]
    """The part of its interval that each has yet to wait, out of `WHOLE_WAIT`. Since this is carried over from stage to
    stage, a tiny weight gets its share however short the stages are."""


class _Period(NamedTuple):
    """The sources' times from some moment on, in 64 bits. Those past the period's end are cut to that."""

    firsts: Ints
    intervals: Ints

    def samples(self, numbers: Ints, edges: Ints) -> tuple[Ints, Ints] | None:
        """The source and its turn for the period's samples with those numbers, if all lie in the spans of time that are
        sorted. `edges` has the start and the end of each span."""
        given = edges + (self.intervals - self.firsts - 1)[:, None]
        given //= self.intervals[:, None]
        totals = np.maximum(given, 0, out=given).sum(0)
        passed = np.searchsorted(totals, numbers, "right")
        if not (passed & 1).all():
            return None
        sizes = (given[:, 1::2] - given[:, ::2]).ravel()
        cells = np.flatnonzero(sizes > 0)
        sizes = sizes[cells]
        places = np.repeat(cells // (len(edges) // 2), sizes)
        turns = np.arange(len(places)) + np.repeat(given.ravel()[2 * cells] - np.cumsum(sizes) + sizes, sizes)
        order = np.argsort(self.firsts[places] + turns * self.intervals[places], kind="stable")
        skipped = totals[1::2] - np.cumsum(totals[1::2] - totals[::2])
        order = order[numbers - skipped[passed >> 1]]
        return places[order], turns[order]


class _Timetable:
    """The times of one stage. The arrays hold Python's integers, since the interval of a tiny weight has no bound."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._sources = np.flatnonzero(stage.weights)
        weights = [Fraction(stage.weights[source]) for source in self._sources]
        total = sum(weights) * _TICKS
        self._intervals = np.array([total // weight for weight in weights], object)
        self._firsts = np.array(stage.waits, object)[self._sources] * self._intervals // WHOLE_WAIT
        self._rate = int((_RATE_SCALE // self._intervals).sum())
        self._counts = np.array(stage.counts, np.int64)[self._sources]
        self._leeway = math.isqrt(2 * len(self._sources)) + 1
        """How many positions from its average time a sample is looked for. It grows as needed, and changes no order."""

    def _time_of(self, position: int) -> int:
        """When that many samples are due on average. Each source is within one sample of its average."""
        return max(0, position) * _RATE_SCALE // self._rate

    def _sorted(self, positions: Ints) -> tuple[Ints, Ints]:
        """For the first of those rising positions, as many as one lookup takes: the source's place in `_sources`, and
        how many samples it has given in this stage."""
        some = positions[: min(np.searchsorted(positions, positions[0] + _REACH), _CELLS // len(self._sources) + 1)]
        # One rank of many has positions so far apart that it pays not to sort what lies between them.
        are_apart = some[-1] - some[0] > 4 * self._leeway * len(some)
        if not are_apart:
            some = positions[: np.searchsorted(positions, positions[0] + _WINDOW)]
        some = some - self.stage.start
        first, last, margin = int(some[0]), int(some[-1]), len(self._sources) + 1
        early, late = self._time_of(first - margin), self._time_of(last + 1 + margin)
        before, edges = self._given_before(early), np.array([0, late - early])
        times = self._firsts + before.astype(object) * self._intervals - early, self._intervals
        period = _Period(*(np.minimum(each, late - early).astype(np.int64) for each in times))
        if are_apart:
            around = (some - first)[:, None] + [-self._leeway, self._leeway]
            edges = np.maximum.accumulate(np.clip(self._time_of(first) - early + around.ravel() * _TICKS, *edges))
        if (found := period.samples(some - int(before.sum()), edges)) is None:
            self._leeway *= 2
            return self._sorted(positions)
        places, turns = found
        return places, turns + before[places]

    def _given_before(self, time: int) -> Ints:
        return np.maximum(-((self._firsts - time) // self._intervals), 0).astype(np.int64)  # type: ignore[no-any-return]

    def samples(self, positions: Ints) -> tuple[Ints, Ints]:
        """For the first of those rising positions: the source, and how many samples it has given before."""
        places, turns = self._sorted(positions)
        return self._sources[places], turns + self._counts[places]

    def stage_from(self, position: int, weights: Weights) -> Stage:
        """The stage that begins at that position."""
        if position == self.stage.start:
            return self.stage._replace(weights=weights)
        (place,), (turn,) = self._sorted(np.array([position]))
        now = self._firsts[place] + int(turn) * self._intervals[place]
        # Of the samples that are due at one time, those of earlier sources come first.
        given = np.where(np.arange(len(self._sources)) < place, self._given_before(now + 1), self._given_before(now))
        counts, waits = np.array(self.stage.counts), np.array(self.stage.waits)
        counts[self._sources] += given
        due = self._firsts + given.astype(object) * self._intervals
        waits[self._sources] = (due - now) * WHOLE_WAIT // self._intervals
        return Stage(position, weights, tuple(counts.tolist()), tuple(waits.tolist()))


class Mixture:
    """The endless order of some sources, which lie one after another in a dataset."""

    def __init__(
        self, names: Sequence[str], lengths: Sequence[int], schedule: Schedule, seed: int, resumed: Stage | None = None
    ) -> None:
        """From the start of `resumed` on, the order follows that stage, and then the schedule's later ones."""
        self.names, self.lengths, self.schedule, self.seed = tuple(names), tuple(lengths), schedule, seed
        self._lengths = np.array(lengths, np.int64)
        self._offsets = np.cumsum(self._lengths) - self._lengths
        # A source is shuffled by its name, so that others can come and go.
        hashes = (xxh3_64_intdigest(name.encode(errors="backslashreplace")) >> 1 for name in names)
        self._shuffles = ManyShuffles(lengths, [seeds.derive(seed, seeds.SOURCE, hashed) for hashed in hashes])
        self._weights = dict(schedule)
        self._stages = {0: Stage(0, schedule[0][1], (0,) * len(names), (FIRST_WAIT,) * len(names))}
        if resumed is not None:
            self._stages[resumed.start] = resumed
        self._starts = sorted({*self._weights, *self._stages})
        self._latest: _Timetable | None = None

    def _timetable(self, position: int) -> _Timetable:
        """That of the stage which has the position. Each stage is worked out from the one before."""
        last = first = bisect.bisect_right(self._starts, position) - 1
        if (timetable := self._latest) is None or timetable.stage.start != self._starts[last]:
            while self._starts[first] not in self._stages:
                first -= 1
            timetable = _Timetable(self._stages[self._starts[first]])
            for start in self._starts[first + 1 : last + 1]:
                self._stages[start] = timetable.stage_from(start, self._weights[start])
                timetable = _Timetable(self._stages[start])
            self._latest = timetable
        return timetable

    def stage_at(self, position: int) -> Stage:
        return self._timetable(position).stage

    def weights_at(self, position: int) -> Weights:
        """As the schedule has them."""
        return self.schedule[bisect.bisect_right(self.schedule, position, key=lambda entry: entry[0]) - 1][1]

    def at(self, positions: Ints) -> Ints:
        """The dataset's index at each of those positions."""
        sources, given = np.empty_like(positions), np.empty_like(positions)
        left = np.argsort(positions, kind="stable")
        rising = positions[left]
        while len(left):
            later = bisect.bisect_right(self._starts, start := int(rising[0]))
            in_stage = np.searchsorted(rising, self._starts[later]) if later < len(self._starts) else len(rising)
            found = self._timetable(start).samples(rising[:in_stage])
            done, left, rising = left[: len(found[0])], left[len(found[0]) :], rising[len(found[0]) :]
            sources[done], given[done] = found
        rounds, places = np.divmod(given, self._lengths[sources])
        return self._offsets[sources] + self._shuffles.at(sources, rounds, places)

    def times_before(self, indices: Ints, position: int) -> int:
        """How often those samples come before that position, all together."""
        sources = self.sources_of(indices)
        counts = np.array(standing(self.stage_at(position), position).counts, np.int64)
        rounds, given = np.divmod(counts[sources], self._lengths[sources])
        places = self._shuffles.places_of(sources, rounds, indices - self._offsets[sources])
        return int(rounds.sum()) + int(np.count_nonzero(places < given))

    def sources_of(self, indices: Ints) -> Ints:
        return np.searchsorted(self._offsets, indices, "right") - 1


def standing(stage: Stage, position: int) -> Stage:
    """Where the sources stand at a position within that stage."""
    return _Timetable(stage).stage_from(position, stage.weights)


class MixtureEpoch(Permutation):
    """`size` positions of a mixture. Unlike any other permutation, it may have a sample several times or not at all."""

    span = _REACH

    def __init__(self, mixture: Mixture, start: int, size: int) -> None:
        self.size, self._mixture, self._start = size, mixture, start

    def at(self, positions: Ints) -> Ints:
        return self._mixture.at(positions + self._start)

    def positions_of(self, indices: Ints) -> Ints:
        raise NotImplementedError("an order with exclusions is walked")

    def fingerprint(self) -> int:
        """A state has the mixture's settings, which are compared instead."""
        return 0
