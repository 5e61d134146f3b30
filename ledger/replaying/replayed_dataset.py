"""Checking that a replay is given the dataset that its steps had."""

from typing import Any

from ledger.errors import DataChanged, LedgerError, warn
from ledger.format.attempts import Attempt
from ledger.format.tables import BATCHES
from ledger.reading.scan.history import History
from ledger.replaying.recorded_steps import RecordedSteps
from ledger.resume import compatibility
from ledger.resume.compatibility import DatasetFingerprint
from ledger.samples.fingerprint import rows_of, subset_of
from ledger.samples.keys import Keys

_MOST_LISTED = 6


def attempt_with(recorded: RecordedSteps, dataset: Any, keys: Keys | None) -> Attempt:
    """The attempt that had this dataset. It may be a later one than the steps', if the dataset only grew since."""
    history, played = recorded.history, sorted(recorded.attempts.values(), key=lambda attempt: attempt.number)
    datasets, last = history.datasets, played[-1]
    if len({datasets.of(attempt.number) for attempt in played}) > 1:
        raise LedgerError(f"Those steps had different datasets. {_which(recorded)} Replay them with start= and stop=.")
    grown = [
        attempt
        for attempt, _ in history.ancestors
        if attempt.dataset_length == len(dataset) > last.dataset_length
        and datasets.of(attempt.number) == datasets.of(last.number)
    ]
    alike = grown or [attempt for attempt in played if attempt.dataset_length == last.dataset_length]
    # Attempts that agree on their dataset are compared once, since that reads from it.
    distinct = {
        (attempt.keys_fingerprint, attempt.keys_given, attempt.subset, attempt.rows): attempt for attempt in alike
    }
    try:
        for compared in distinct.values():
            _compare(compared, dataset, keys)
    except DataChanged as error:
        has_changed = datasets.is_renumbered or history.ancestors[0].attempt.dataset_length != history.dataset_length
        raise LedgerError(f"{error} {_which(recorded)}" if has_changed else str(error)) from None
    if datasets.is_renumbered and last.keys_given and not (keys and keys.given) and not _checks_content(recorded):
        _warn_of_same_length(recorded, last)
    return alike[0]


def check_is_latest(history: History, dataset: Any, keys: Keys | None) -> None:
    """Raise unless the history's last attempt had this dataset."""
    _compare(history.ancestors[-1].attempt, dataset, keys)


def _compare(attempt: Attempt, dataset: Any, keys: Keys | None) -> None:
    """Raise if the attempt had another dataset, as far as that shows without loading from it."""
    length = len(dataset) if len(dataset) in attempt.parts else attempt.dataset_length
    recorded = DatasetFingerprint(length, attempt.keys_fingerprint, attempt.subset, attempt.rows)
    # Keys that were given to `record` say nothing about the paths found in a dataset.
    fingerprint = keys.fingerprint if keys is not None and (keys.given or not attempt.keys_given) else None
    compatibility.check_dataset(
        recorded, DatasetFingerprint(len(dataset), fingerprint, subset_of(dataset), rows_of(dataset))
    )


def _checks_content(recorded: RecordedSteps) -> bool:
    """Whether each batch will be held against a digest. The runs of earlier releases may have none."""
    found = recorded.history.scan(BATCHES, step=recorded.steps, columns=["digest"])
    return recorded.is_exact and not any(rows["digest"].null_count for rows in found)


def _warn_of_same_length(recorded: RecordedSteps, played: Attempt) -> None:
    datasets = recorded.history.datasets
    others = (
        attempt
        for attempt, _ in recorded.history.ancestors
        if datasets.of(attempt.number) != datasets.of(played.number)
    )
    if all(attempt.dataset_length != played.dataset_length for attempt in others):
        return
    warn(
        f"This run had several datasets of {played.dataset_length} samples, and without their keys nothing shows that "
        f"the one given is right. {_which(recorded)} To have it checked, replay a loader from ledger.record with keys=."
    )


def _which(recorded: RecordedSteps) -> str:
    """The steps that are replayed, by the dataset that they need."""
    history, stretches = recorded.history, list[tuple[Attempt, int, int]]()
    for attempt, cut in history.ancestors:
        first = max(attempt.first_step, recorded.steps.start)
        stop = min(cut.step, recorded.steps.stop) if cut else recorded.steps.stop
        earlier = stretches[-1][0] if stretches else None
        keeps_indices = attempt.change is None or attempt.change.keeps_indices
        if earlier and earlier.dataset_length == attempt.dataset_length and keeps_indices:
            stretches[-1] = earlier, stretches[-1][1], max(stop, stretches[-1][2])
        elif first < stop:
            stretches.append((attempt, first, stop))
    parts = [
        f"steps {first} to {stop - 1} need the dataset of {attempt.dataset_length} samples "
        f"that attempt {attempt.number} had, on {attempt.started[:10]}"
        for attempt, first, stop in stretches[:_MOST_LISTED]
    ]
    return f"In {history.path}, {'; '.join(parts)}{', and so on' * (len(stretches) > _MOST_LISTED)}."
