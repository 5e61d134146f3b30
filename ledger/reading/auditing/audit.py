"""Running the checks, for `Run.audit` and `ledger audit`."""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import get_args

import pyarrow as pa

from ledger.format.attempts import Attempt
from ledger.format.watched import is_trained
from ledger.reading.auditing.counting import count
from ledger.reading.auditing.draws import same_draws
from ledger.reading.auditing.evidence import Evidence, time_at
from ledger.reading.auditing.finding import Finding, Kind
from ledger.reading.auditing.order import same_order
from ledger.reading.auditing.overlap import overlap
from ledger.reading.auditing.repeats import repeats
from ledger.reading.auditing.resumes import resumes
from ledger.reading.auditing.side_by_side import side_by_side
from ledger.reading.auditing.stalls import stalls
from ledger.reading.auditing.twins import same_batches
from ledger.reading.auditing.unseen import unseen
from ledger.reading.auditing.untrained import untrained
from ledger.reading.scan.gaps import warn_of
from ledger.reading.scan.history import History
from ledger.reading.scan.loaders import attempts_by_loader

_STEPS = pa.struct([("start", pa.int64()), ("stop", pa.int64())])
_SCHEMA = pa.schema(
    [
        ("kind", pa.string()),
        ("steps", _STEPS),
        ("samples", pa.int64()),
        ("message", pa.string()),
        ("loader", pa.string()),
    ]
)
_MOST_LOADERS = 16


class _Job:
    """The loaders that a watched job has used beside a history's own, in that history's last launch."""

    def __init__(self, history: History) -> None:
        self._history, self._last = history, history.ancestors[-1].attempt
        self._attempts: dict[str, list[Attempt]] = {}
        if (watched := self._last.watched) is not None:
            for name, attempts in attempts_by_loader(history.snapshot).items():
                if own := [other for other in attempts if other.watched and other.watched.launch == watched.launch]:
                    self._attempts[name] = own

    def others(self, are_trained: bool) -> list[Evidence]:
        names = [name for name in self._attempts if name != self._last.loader and is_trained(name) == are_trained]
        numbers = [self._attempts[name][-1].number for name in names[-_MOST_LOADERS:]]
        histories = (History(self._history.snapshot, number).without_warnings() for number in numbers)
        return [Evidence(history) for history in histories]

    @cached_property
    def next_model_at(self) -> float:
        """When the launch began another history, as it does for each fold of a cross-validation."""
        later = (other for other in self._attempts.get(self._last.loader, ()) if other.number > self._last.number)
        first = next(later, None)
        return math.inf if first is None else time_at(History(self._history.snapshot, first.number), first.first_step)

    def shares_dataset(self, evidence: Evidence) -> bool:
        attempt = evidence.history.ancestors[-1].attempt
        others = (other for name, some in self._attempts.items() if name != attempt.loader for other in some)
        return any(other.dataset_length == attempt.dataset_length for other in others)


def audit(history: History) -> pa.Table:
    """Unless the history was asked for by its loader or its checkpoint, it covers all that the job trains on."""
    found = sorted(_findings(history), key=lambda entry: get_args(Kind).index(entry[0].kind))
    rows = (
        finding._asdict() | {"steps": {"start": finding.steps.start, "stop": finding.steps.stop}, "loader": loader}
        for finding, loader in found
    )
    return pa.Table.from_pylist(list(rows), _SCHEMA)


def _findings(history: History) -> Iterator[tuple[Finding, str]]:
    if not history.ancestors or history.is_only_read:
        return
    job, is_cut = _Job(history), history.until is not None
    trained = [Evidence(history), *([] if is_cut else job.others(are_trained=True))]
    warn_of(trained[0].gaps)
    evaluations = job.others(are_trained=False)
    for evidence in trained[:1] if history.is_of_chosen_loader else trained:
        counts = count(evidence)
        checks = (
            same_batches(evidence.history, list(evidence.twins.values())),
            same_order(evidence),
            same_draws(evidence),
            repeats(evidence),
            unseen(evidence, counts, job.shares_dataset(evidence)),
            resumes(evidence),
            untrained(evidence, counts),
            *(side_by_side(evidence, other) for other in trained if other is not evidence),
            overlap(evidence, evaluations, job.next_model_at) if history.is_watched else (),
            stalls(evidence.history),
        )
        loader = evidence.history.ancestors[-1].attempt.loader
        yield from ((finding, loader) for check in checks for finding in check)
