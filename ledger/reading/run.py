"""`ledger.open`, and the questions that a run answers."""

from pathlib import Path

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ledger.errors import warn
from ledger.format.paths import PathLike
from ledger.reading.auditing.audit import audit
from ledger.reading.queries import finding, metrics, samples, seen, spikes, worst
from ledger.reading.queries.attempts import AttemptFacts, attempt_facts
from ledger.reading.queries.coverage import coverage
from ledger.reading.queries.dashboard import dashboard
from ledger.reading.queries.diff import Difference, diff
from ledger.reading.queries.diff_values import as_difference, partings
from ledger.reading.queries.other_histories import have_other_samples, other_histories, which_history
from ledger.reading.queries.patterns import expanded
from ledger.reading.queries.sources import sources
from ledger.reading.queries.status import Status, status
from ledger.reading.queries.wanted import Samples, Wanted
from ledger.reading.scan.checkpoints import CheckpointArgument
from ledger.reading.scan.history import Filter, Selection, open_history
from ledger.reading.scan.loaders import attempts_by_loader
from ledger.reading.verifying.verify import verify


class Run:
    """A run as it was when it was opened, seen from the history of one attempt.

    The filters `epoch`, `step` and `rank` each take an int or a `range`. `superseded=True` adds the rows
    that are not in the history, and a `superseded` column.
    """

    def __init__(
        self,
        path: PathLike,
        attempt: int | None = None,
        loader: str | None = None,
        checkpoint: CheckpointArgument | None = None,
    ) -> None:
        self._history = open_history(path, attempt, loader, checkpoint)

    def __repr__(self) -> str:
        return f"<ledger.Run {str(self.path)!r}>"

    @property
    def path(self) -> Path | str:
        """Its directory, or its URL without any credentials."""
        path = self._history.path
        return path if isinstance(path, Path) else str(path)

    @property
    def attempt(self) -> int | None:
        """The attempt whose history answers; None if the run has none yet."""
        return self._history.attempt

    @property
    def loaders(self) -> list[str]:
        """The names of a watched job's loaders. A run that `record` has written has only `recorded`."""
        return list(attempts_by_loader(self._history.snapshot))

    @property
    def steps(self) -> range:
        """The steps of the history."""
        return self._history.steps

    @property
    def attempts(self) -> list[AttemptFacts]:
        """Every attempt's facts, with the host and device of each rank, oldest first."""
        return attempt_facts(self._history)

    def batches(
        self, epoch: Filter = None, step: Filter = None, rank: Filter = None, superseded: bool = False
    ) -> pa.Table:
        """One row per batch, by step, rank and order of delivery."""
        return pa.concat_tables(samples.scan_batches(self._history, Selection(epoch, step, rank, superseded)))

    def samples(
        self, epoch: Filter = None, step: Filter = None, rank: Filter = None, superseded: bool = False
    ) -> pa.Table:
        """One row per sample, or per key of a pack, in the order of `batches`, with a `key` if the run has keys."""
        return pa.concat_tables(samples.scan_samples(self._history, Selection(epoch, step, rank, superseded)))

    def find(self, index_or_key: Samples, *, superseded: bool = False, values: bool = False) -> pa.Table:
        """The `samples` rows of one sample, or of a list. A string is a key, a number an index.

        In a stream with keys, and for rows that a trainer has packed, a number stands for the key with those digits. A
        `range` names its numbers, and a string with `*` or `?` that is no key names the keys that match it. `values`
        adds a column for each name that was logged at those steps.
        """
        wanted = Wanted(self._history, expanded(self._history, index_or_key, superseded), superseded)
        return finding.find_and_count(self._history, wanted, superseded=superseded, values=values)[0]

    def seen(self, stop: int | None = None) -> npt.NDArray[np.int32] | pa.Table:
        """How often each index was received before step `stop`, padding included.

        For a stream, or rows that a trainer has packed, it is a table of each `key` that came, and the `times`.
        """
        history, counts = self._history, seen.counts(self._history, stop)
        others = other_histories(history, range(stop - 1, stop)) if stop else []
        if others := [other for other in others if have_other_samples(history, other, stop or 0)]:
            warn(
                f"{which_history(history, others, f'other samples before step {stop}')} Open the run with checkpoint=."
            )
        return counts

    def metrics(
        self,
        name: str | None = None,
        *,
        epoch: Filter = None,
        step: Filter = None,
        rank: Filter = None,
        superseded: bool = False,
        per_sample: bool = False,
    ) -> pa.Table:
        """What `log` was given: one row per batch and name, or with `per_sample` per sample and name."""
        scan = metrics.scan_sample_metrics if per_sample else metrics.scan_metrics
        return pa.concat_tables(scan(self._history, Selection(epoch, step, rank, superseded), name))

    def spikes(self, name: str = "loss", *, threshold: float = spikes.THRESHOLD) -> pa.Table:
        """The steps where a value was not finite, or rose by `threshold` times its usual scatter.

        Each row names the step's worst batch and, where values were logged per sample, its worst sample.
        """
        return spikes.spikes(self._history, name, threshold)

    def worst(self, name: str = "loss", top: int = worst.TOP, epoch: Filter = None) -> pa.Table:
        """The `top` samples whose logged values stayed highest for their time in training, worst first.

        It needs a value for each sample, such as a loss with `reduction="none"`. The columns are `index`, `key`,
        `score`, and of the sample's values their number (`times`), their `mean` and the `last`.
        """
        return worst.worst(self._history, name, top, epoch)

    def skips(
        self, epoch: Filter = None, step: Filter = None, rank: Filter = None, superseded: bool = False
    ) -> pa.Table:
        """The batches that `skip` passed over just before `step`, and those that `failed` to load at it."""
        return pa.concat_tables(samples.scan_skips(self._history, Selection(epoch, step, rank, superseded)))

    def excluded(self) -> npt.NDArray[np.int64] | npt.NDArray[np.object_]:
        """The indices that `exclude=` left out in this attempt, or the keys where it went by those, sorted."""
        ancestors = self._history.ancestors
        if ancestors and self._history.excludes_keys(ancestors[-1].attempt):
            return np.array(self._history.excluded_keys(ancestors[-1].attempt), object)
        return self._history.excluded(ancestors[-1].attempt).copy() if ancestors else np.empty(0, np.int64)

    def coverage(self) -> pa.Table:
        """For each pass over an epoch, the samples seen, missed, repeated, padded, skipped and excluded."""
        return coverage(self._history)

    def sources(self, every: int | None = None) -> pa.Table:
        """For each `source`: its `samples`, their `share`, its `passes`, its `tokens`, and each logged value's mean.

        With `every`, it has a row for each source in each stretch of so many steps, which begins at `step`.
        """
        return sources(self._history, every).table

    def dashboard(self, name: str | None = None, every: int | None = None, step_offset: int | None = None) -> pa.Table:
        """Losses by source, waits for data and each spike's samples, as rows to log to a dashboard.

        A row has `step`, `time`, `name`, and a `value` or a `text`. A value is for `every` steps. The steps have the
        framework's own numbers, or else the ledger's plus `step_offset`.
        """
        return dashboard(self._history, name, every, step_offset).table

    def diff(
        self, other: "Run | PathLike", *, step: Filter = None, samples_only: bool = False, values: bool = False
    ) -> Difference | None:
        """The first step where two histories differ, and how. `samples_only` overlooks order and split.

        With `values`, histories that have the same batches differ where their logged values part.
        """
        here, there = self._history, (other if isinstance(other, Run) else Run(other))._history  # noqa: SLF001
        found = diff(here, there, step=step, samples_only=samples_only)
        return found or (as_difference(partings(here, there, step), here, there) if values else None)

    def audit(self) -> pa.Table:
        """What the record proves to be wrong with the job's data: a `kind`, `steps`, `samples` and `message` each."""
        return audit(self._history)

    def status(self) -> Status:
        """Whether its job is live, has ended or is dead, and each rank's step, pace and wait for data."""
        return status(self._history)

    def verify(self) -> list[str]:
        """The problems found, a sentence or two each. A sound run has none."""
        return verify(self._history)


def open(
    path: PathLike, attempt: int | None = None, loader: str | None = None, checkpoint: CheckpointArgument | None = None
) -> Run:
    """Open a finished, live or crashed run for reading.

    Args:
        attempt: the attempt whose history answers; by default the newest.
        loader: for a watched job, one of `Run.loaders`; by default the one that it has trained on.
        checkpoint: answer for the history behind it. It is a file or a folder, or a loader's state.
    """
    return Run(path, attempt, loader, checkpoint)
