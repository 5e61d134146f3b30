"""What the checks share: a history's epochs with their counts, and windows on some of them."""

import itertools
from functools import cached_property, lru_cache

import numpy as np

from ledger.format.attempts import Attempt
from ledger.format.tables import METRICS, SKIPS
from ledger.format.watched import TIMINGS
from ledger.reading.auditing.outline import Epoch, Part, outline, ranks_of
from ledger.reading.auditing.twins import Twins, find_twins, opening_of
from ledger.reading.auditing.window import MOST_SAMPLES, Window, name_same_samples
from ledger.reading.scan.details import Untrained
from ledger.reading.scan.gap import Gap
from ledger.reading.scan.gaps import find_gaps
from ledger.reading.scan.history import History

_FIRST_PARTS, _FIRST_ATTEMPTS, _LAST_ATTEMPTS = 3, 2, 6
_HEAD_SAMPLES = 2048


class Evidence:
    """Only counts cover all of a history. Checks that need more look at the first passes of some attempts."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.epochs: list[Epoch] = outline(history)
        self.parts = [part for epoch in self.epochs for part in epoch]
        self.of_attempt = {
            number: list(parts) for number, parts in itertools.groupby(self.parts, lambda part: part.attempt.number)
        }
        self.untrained = Untrained(history)
        self.head = lru_cache(2 * _FIRST_PARTS)(self._head)
        self._one_dataset: dict[int, bool] = {}
        self.twins: dict[int, Twins] = {}
        for attempt in (parts[0].attempt for parts in self.of_attempt.values()):
            if len(ranks_of(attempt)) > 1 and not attempt.each_once:
                self.twins[attempt.number] = find_twins(opening_of(history, attempt), self.has_one_dataset(attempt))

    @cached_property
    def gaps(self) -> list[Gap]:
        return [gap for gap in find_gaps(self.history) if not gap.is_recent]

    @cached_property
    def is_complete(self) -> bool:
        """Whether a sample that the record lacks is one that the sampler has not given."""
        history = self.history
        is_partial = any(attempt.replay_of or attempt.joined for attempt, _ in history.ancestors)
        return not (is_partial or history.tasks(SKIPS) or self.untrained.has_dropped or self.gaps)

    @property
    def sampled(self) -> list[list[Part]]:
        """The first parts of the first and the latest attempts."""
        firsts = [parts[:_FIRST_PARTS] for parts in self.of_attempt.values()]
        return firsts[:_FIRST_ATTEMPTS] + firsts[_FIRST_ATTEMPTS:][-_LAST_ATTEMPTS:]

    def followers(self, attempt: Attempt) -> list[int]:
        """The ranks that have the batches of a lower one. No other check counts those."""
        return self.twins[attempt.number].followers if attempt.number in self.twins else []

    def window(self, part: Part, most: int = MOST_SAMPLES) -> Window:
        found = Window.read(self.history, part.attempt, part.steps, part.number, most)
        return found.where(~self.untrained.among(found.rows) & ~np.isin(found.rank, self.followers(part.attempt)))

    def _head(self, part: Part) -> Window:
        """A window that is just long enough for the part's prints."""
        return self.window(part, min(MOST_SAMPLES, _HEAD_SAMPLES * len(ranks_of(part.attempt))))

    def has_one_dataset(self, attempt: Attempt) -> bool:
        """Whether an index is the same sample on all ranks."""
        if attempt.number not in self._one_dataset:
            self._one_dataset[attempt.number] = attempt.stream is None and self._find_one_dataset(attempt)
        return self._one_dataset[attempt.number]

    def _find_one_dataset(self, attempt: Attempt) -> bool:
        ranks, parts = len(ranks_of(attempt)), self.of_attempt[attempt.number]
        if ranks == 1 or attempt.each_once or attempt.keys_fingerprint:
            return True
        if len(set(attempt.parts)) > 1 or (attempt.parts and attempt.watched):
            return False
        heads = [self._head(part) for part in parts[:_FIRST_PARTS]]
        if (verdict := name_same_samples(heads, among_ranks=True)) is not None:
            return verdict
        # Ranks that split a dataset each take only a part of it.
        finished, size = [part.batches for part in parts if part.is_finished], int(heads[0].sizes.max(initial=0))
        is_split = bool(finished) and 4 * max(finished) * size < 3 * ranks * attempt.dataset_length
        return is_split or (attempt.sampling.replicas or 1) > 1


def time_at(history: History, step: int) -> float:
    """When a watched loader gave the last batch of that step. It is not a number if the record lacks that."""
    values = history.read(METRICS, step=step, columns=["name", "value"]).to_pylist()
    return max((row["value"] for row in values if row["name"] == TIMINGS[0]), default=float("nan"))
