"""Collecting all that a run recorded about one step, for `ledger step`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ledger.errors import LedgerError, check_int
from ledger.format.tables import BATCHES, METRICS, SKIPS
from ledger.reading.queries.sample_values import heading
from ledger.reading.queries.samples import PLACE, SKIP_COLUMNS, loaded_index, with_keys
from ledger.reading.scan.details import details_of
from ledger.reading.scan.gaps import warn_of_gaps
from ledger.reading.scan.history import History
from ledger.reading.scan.key_values import KEY_VALUES
from ledger.reading.scan.row_keys import key_columns, keys_of_rows, sample_keys

_LOGGED = "rank", "serial", "name", "value", "values", KEY_VALUES.name


@dataclass(frozen=True)
class StepBatch:
    """One batch of a step: its samples, where it was delivered, and what was logged for it."""

    attempt: int
    epoch: int
    batch: int
    rank: int
    host: str | None
    device: str | None
    indices: list[int]
    keys: list[str | list[str] | None] | None
    """One for each sample. A pack has a list."""
    padding: int
    seed: int
    metrics: dict[str, float]
    sample_metrics: dict[str, list[float]]
    key_metrics: dict[str, list[list[float]]]
    """Under each name that was logged for each key: a list for each pack, in the order of its `keys`."""
    dropped: list[int]
    """The samples that `collate_fn` left out."""
    trained: bool
    """False if the loop passed over the batch."""


@dataclass(frozen=True)
class Step:
    """A step's batches on all ranks, with the batches that were skipped just before it or failed to load at it."""

    step: int
    batches: list[StepBatch]
    skips: list[dict[str, object]]
    excluded: int
    """How many indices or keys `exclude=` left out at the time."""


def describe_step(history: History, step: int, rank: int | None = None) -> Step:
    step = check_int("step", step)
    columns = ["attempt", *PLACE, "indices", "padding", "seed", "serial", "seq"]
    rows = history.read(BATCHES, step=step, rank=rank, columns=[*columns, *key_columns(history)])
    skips = history.read(SKIPS, step=step, rank=rank, columns=with_keys(history, SKIP_COLUMNS))
    if not len(rows) and not len(skips):
        raise _not_recorded(history, step, rank)
    if rank is None:
        warn_of_gaps(history, range(step, step + 1), also_recent=True)
    logged = defaultdict(list)
    for metric in history.read(METRICS, step=step, rank=rank, columns=_LOGGED).to_pylist():
        logged[metric["rank"], metric["serial"]].append(metric)
    numbers = {*rows["attempt"].to_pylist(), *skips["attempt"].to_pylist()}
    # Of the processes that share a shard, the first is the one that records.
    places = {(n, at.rank): at for n in numbers for at in reversed(history.snapshot.attempt(n).processes)}
    batches, keys = [], sample_keys(history, rows) if history.has_keys else None
    for at, (row, more) in enumerate(zip(rows.to_pylist(), details_of(history, rows), strict=True)):
        place, metrics = places.get((row["attempt"], row["rank"])), logged[row["rank"], row["serial"]]
        batches.append(
            StepBatch(
                **{name: row[name] for name in columns if name not in ("step", "serial", "seq")},
                host=place.host if place else None,
                device=place.device if place else None,
                keys=keys[at] if keys else None,
                metrics={metric["name"]: metric["value"] for metric in metrics},
                sample_metrics={metric["name"]: metric["values"] for metric in metrics if metric["values"]},
                key_metrics=_by_key(history, rows[at : at + 1], metrics),
                dropped=[more.asked[gone] for gone in more.dropped],
                trained=not (more.untrained or history.is_only_read),
            )
        )
    return Step(step, batches, skips.to_pylist(), history.snapshot.attempt(max(numbers)).excluded)


def _by_key(history: History, batch: pa.Table, metrics: list[dict[str, Any]]) -> dict[str, list[list[float]]]:
    if not (flat := {metric["name"]: metric[KEY_VALUES.name] for metric in metrics if metric[KEY_VALUES.name]}):
        return {}
    keys = keys_of_rows(history, batch)
    is_named = np.asarray(keys.keys.is_valid())
    packs = [places[is_named[places]] for places in np.split(np.arange(len(is_named)), keys.firsts()[1:])]
    return {name: [[values[at] for at in pack] for pack in packs] for name, values in flat.items()}


def sample_lines(history: History, found: Step) -> Iterator[dict[str, object]]:
    """A row for each sample, with what was logged for it. A pack whose keys have values has a row for each key."""
    names = sorted({name for batch in found.batches for name in batch.sample_metrics})
    for batch in found.batches:
        for at, index in enumerate(batch.indices):
            key = batch.keys[at] if batch.keys else None
            row = {"rank": batch.rank, "batch": batch.batch, loaded_index(history): index, "key": key}
            row["padding"] = at >= len(batch.indices) - batch.padding or None
            values = dict.fromkeys(names) | {name: each[at] for name, each in batch.sample_metrics.items()}
            whole: dict[str, object] = {**row, **{heading(name): value for name, value in values.items()}}
            if not (batch.key_metrics and key):
                yield whole
                continue
            for place, one in enumerate([key] if isinstance(key, str) else key):
                yield whole | {"key": one} | {heading(name): own[at][place] for name, own in batch.key_metrics.items()}


def _not_recorded(history: History, step: int, rank: int | None) -> LedgerError:
    if step not in history.steps:
        hint = " Give one of those, or another attempt." if history.steps else ""
        return LedgerError(f"{history.path} has no step {step}: {history.describe_steps()}.{hint}")
    if ranks := sorted(set(history.read(BATCHES, step=step, columns=["rank"])["rank"].to_pylist())):
        return LedgerError(
            f"{history.path} has no batch of rank {rank} at step {step}. "
            f"It has {len(ranks)} of the ranks from {ranks[0]} to {ranks[-1]} there."
        )
    return LedgerError(f"{history.path} has a gap at step {step}. Run `ledger verify` on it.")
