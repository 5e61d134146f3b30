"""Collecting the overview of a run that the command line and the report show."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ledger.format.tables import METRICS, SKIPS
from ledger.format.unmatched import UNMATCHED, Why
from ledger.reading.queries.attempts import AttemptFacts, attempt_facts
from ledger.reading.queries.coverage import coverage
from ledger.reading.queries.metrics import metric_names
from ledger.reading.queries.sources import sources_by
from ledger.reading.scan.details import steps_made
from ledger.reading.scan.history import History
from ledger.reading.scan.loaders import attempts_by_loader
from ledger.reading.scan.sources import has_sources

_FIRST_STEPS = 16


@dataclass(frozen=True)
class Skipped:
    """The batches passed over just before a step, or those that failed to load at it."""

    step: int
    failed: bool
    batches: int
    samples: int


@dataclass(frozen=True)
class Changed:
    """A change of the data that `resume="adapt"` followed, just before a step."""

    step: int
    attempt: int
    what: str


@dataclass(frozen=True)
class LoaderSummary:
    """One loader of a watched job, as its newest history has it."""

    name: str
    is_chosen: bool
    dataset: str | None
    dataset_length: int | None
    sampler: str
    ranks: int
    steps: range


@dataclass(frozen=True)
class Summary:
    """A history's steps, attempts, logged names and skips, with the coverage of each pass in `epochs`."""

    path: str
    run_id: str
    attempt: int | None
    steps: range
    dataset_length: int | None
    """None for a stream."""
    has_keys: bool
    is_packed: bool
    """Whether the dataset's samples are packs that a framework has made from the user's rows."""
    metrics: list[str]
    no_sample_losses: str | None
    """Why the loss has no value for each sample, where the ledger has looked for those."""
    attempts: list[AttemptFacts]
    epochs: pa.Table
    skips: list[Skipped]
    changes: list[Changed]
    loaders: list[LoaderSummary]
    """Those of a watched job."""
    sources: pa.Table
    """Empty if it has none."""


def summarise(history: History) -> Summary:
    return Summary(
        path=str(history.path),
        run_id=history.snapshot.directory.run_id,
        attempt=history.attempt,
        steps=steps_made(history),
        dataset_length=None if history.is_stream else history.dataset_length,
        has_keys=history.has_keys,
        is_packed=history.is_packed,
        metrics=metric_names(history),
        no_sample_losses=_why_no_sample_losses(history),
        attempts=attempt_facts(history),
        epochs=coverage(history),
        skips=list(_skipped(history)),
        changes=[
            Changed(attempt.first_step, attempt.number, attempt.change.what)
            for attempt, _ in history.ancestors
            if attempt.change
        ],
        loaders=summarise_loaders(history),
        sources=sources_by(history, None).table if has_sources(history) else pa.table({}),
    )


def _why_no_sample_losses(history: History) -> str | None:
    """The ledger notes each cause at the first batch that has it."""
    if not history.ancestors:
        return None
    attempt, noted = history.ancestors[-1].attempt, []
    steps = attempt.first_step, attempt.first_step + _FIRST_STEPS
    for task in history.snapshot.tasks(METRICS, attempt.number, steps, columns=["name", "value", "values"]):
        for rows in task.read():
            if pc.any(pc.and_(pc.equal(rows["name"], "loss"), rows["values"].is_valid())).as_py():
                return None
            noted += rows["value"].filter(pc.equal(rows["name"], UNMATCHED)).to_pylist()
    return next((why.sentence for why in Why if why in noted), None)


def summarise_loaders(history: History) -> list[LoaderSummary]:
    found = []
    for name in attempts_by_loader(history.snapshot) if history.is_watched else ():
        own = history if name == history.ancestors[-1].attempt.loader else History(history.snapshot, None, name)
        attempt = own.ancestors[-1].attempt
        dataset = attempt.watched.journals[0].facts.dataset if attempt.watched else None
        ranks, length = len(attempt.processes), None if own.is_stream else own.dataset_length
        found.append(LoaderSummary(name, own is history, dataset, length, attempt.sampler, ranks, steps_made(own)))
    return found


def _skipped(history: History) -> Iterator[Skipped]:
    for rows in history.scan(SKIPS, columns=["step", "failed", "indices", "padding"]):
        sizes = pc.subtract(pc.list_value_length(rows["indices"]), rows["padding"])
        groups = rows.select(["step", "failed"]).append_column("size", sizes)
        totals = groups.group_by(["step", "failed"], use_threads=False).aggregate([("size", "count"), ("size", "sum")])
        # Even on one thread, Arrow gives the groups in the order of its hash table.
        for row in totals.sort_by([("step", "ascending"), ("failed", "ascending")]).to_pylist():
            yield Skipped(row["step"], row["failed"], row["size_count"], row["size_sum"])


def alike_epochs(epochs: pa.Table) -> list[dict[str, Any]]:
    """Fold neighbouring epochs with the same counts into one row, which gets a `last_epoch`."""

    def likeness(row: dict[str, Any]) -> list[object]:
        counts = [value for name, value in row.items() if name not in ("epoch", "pass", "first_step", "last_step")]
        return [row["epoch"] - row["pass"], *counts]

    groups = (list(group) for _, group in itertools.groupby(epochs.to_pylist(), likeness))
    return [rows[0] | {"last_epoch": rows[-1]["epoch"], "last_step": rows[-1]["last_step"]} for rows in groups]
