"""Each command's answer as text."""

import codecs
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from ledger.cli.terminal import complain, say, show_table
from ledger.errors import LIMIT
from ledger.format.attempts import RECORDED
from ledger.format.tables import BATCHES
from ledger.format.watched import TRAINED
from ledger.reading.queries.attempts import changes_of_weights
from ledger.reading.queries.diff import Difference, side_names
from ledger.reading.queries.diff_values import Parting, as_difference
from ledger.reading.queries.other_histories import other_histories, which_history
from ledger.reading.queries.sample_values import heading
from ledger.reading.queries.seen import Totals
from ledger.reading.queries.sources import readable
from ledger.reading.queries.step import Step
from ledger.reading.queries.summary import Summary, alike_epochs
from ledger.reading.scan.history import History
from ledger.reading.text.wording import shown, span
from ledger.reading.text.written_keys import cell_of

if TYPE_CHECKING:
    from ledger.reading.queries.status import Status

_WIDTH, _MOST_NAMES = 116, 10


def rows(table: pa.Table | Sequence[Mapping[str, object]], limit: int, title: str | None = None) -> None:
    first = table[: limit or None]
    if len(first):
        show_table(first.to_pylist() if isinstance(first, pa.Table) else first, title)
    _say_left_out(len(table), limit)


def _lines(lines: list[str], limit: int, title: str) -> None:
    if lines:
        say("", title, *lines[: limit or None])
    _say_left_out(len(lines), limit)


def _say_left_out(count: int, limit: int) -> None:
    if 0 < limit < count:
        say(f"... and {count - limit:,} more; --limit 0 shows all.")


def summary(found: Summary, limit: int) -> None:
    say(f"Run:      {found.path}")
    if found.attempt is None:
        say("It has no attempts yet.")
        return
    is_stream = found.dataset_length is None
    unit = "packs" if found.is_packed else "samples"
    dataset = "a stream" if is_stream else f"{found.dataset_length:,} {unit}"
    say(
        *(f"Loader:   {loader.name}" for loader in found.loaders if loader.is_chosen),
        f"Steps:    {shown(found.steps)}, in the history of attempt {found.attempt}",
        f"Dataset:  {dataset}{', with keys' * found.has_keys}",
        f"Logged:   {', '.join(found.metrics) or 'nothing'}",
        *[f"The loss has no value for each sample: {found.no_sample_losses}."] * bool(found.no_sample_losses),
    )
    loaders = [
        {
            "loader": loader.name,
            "dataset": loader.dataset,
            "samples": loader.dataset_length,
            **{name: getattr(loader, name) for name in ("sampler", "ranks", "steps")},
        }
        for loader in found.loaders
    ]
    rows(loaders if len(loaders) > 1 else [], limit, "Loaders, for --loader")
    attempts = [
        {
            "attempt": attempt.number,
            "parent": attempt.parent,
            "steps": attempt.steps,
            "rolled back": range(attempt.kept.stop, attempt.steps.stop) or None,
            "ranks": attempt.world_size,
            "batch": attempt.batch_size,
            "accumulate": attempt.accumulate,
            "excluded": attempt.excluded or None,
            "started": attempt.started,
        }
        for attempt in found.attempts
    ]
    rows(attempts[::-1], limit, "Attempts, newest first")
    mixes = [f"Attempt {number}: {text}" for number, text in changes_of_weights(found.attempts)]
    _lines(mixes[::-1], limit, "Weights, newest first")
    _lines([f"Step {change.step}: {change.what}" for change in found.changes], limit, "Changes of the data")
    epochs = [
        {
            "epoch": span(row["epoch"], row["last_epoch"]),
            "steps": span(row["first_step"], row["last_step"]),
            **{name: row[name] for name in ("seen", "missed", "repeated", "padded")},
            **{name: row[name] or None for name in ("skipped", "excluded")},
            "finished": row["finished"],
        }
        for row in alike_epochs(found.epochs)
    ]
    rows(epochs, limit, f"{'Keys' if is_stream and found.has_keys else unit.capitalize()} in each epoch")
    sources(found.sources, limit, "Sources")
    skips = [
        {
            "step": skip.step,
            "what": "failed to load" if skip.failed else "skipped before it",
            "batches": skip.batches,
            "samples": skip.samples,
        }
        for skip in found.skips
    ]
    rows(skips, limit, "Skips")


def sources(found: pa.Table, limit: int, title: str | None = None) -> None:
    rows(readable(found[: limit or None]), 0, title)
    _say_left_out(len(found), limit)


def extent(history: History) -> str:
    """The steps, epochs and ranks that a filter can match."""
    if not history.steps:
        return history.describe_steps()
    edges = (history.read(BATCHES, step=history.steps[at], columns=["epoch"])["epoch"].to_pylist() for at in (0, -1))
    epochs = [epoch for some in edges for epoch in some]
    ranks = range(max(attempt.world_size for attempt, _ in history.ancestors))
    return f"{history.describe_steps()}, epochs {span(min(epochs), max(epochs))} and ranks {shown(ranks)}"


def spikes(found: pa.Table, limit: int) -> None:
    if "keys" in found.column_names:
        has_packs = pc.any(pc.greater(pc.list_value_length(found["keys"]), 1)).as_py()
        found = found.drop_columns("key" if has_packs else "keys")
    rows(found, limit)


def index_lines(indices: list[int]) -> str:
    return "".join(f"{index}\n" for index in indices)


def key_lines(keys: pa.ChunkedArray) -> Iterator[str]:
    """The keys as a table of one column, for `read_indices`. That reads UTF-8, so other outputs get only ASCII."""
    ascii_only = codecs.lookup(sys.stdout.encoding).name != "utf-8"
    yield "key\n"
    for some in keys.chunks:
        yield "".join(f"{cell_of(key, ascii_only=ascii_only)}\n" for key in some.to_pylist())


def step(found: Step, history: History, limit: int) -> None:
    samples = ["indices"] * (not history.goes_by_keys) + ["keys"] * history.records_keys
    attempts = (history.snapshot.attempt(batch.attempt) for batch in found.batches)
    by_keys = history.counts_keys or any(map(history.excludes_keys, attempts))
    excluded = f", with {'keys' if by_keys else 'indices'} excluded: {found.excluded:,}"
    say(f"Step {found.step}{excluded if found.excluded else ''}")
    names = sorted({name for batch in found.batches for name in batch.metrics})
    batches = [
        {
            **{name: getattr(batch, name) for name in ("rank", "host", "device", "epoch", "batch")},
            **{heading(name): _value(history, name, batch.metrics.get(name)) for name in names},
            "padding": batch.padding or None,
            "trained": None if batch.trained else "no",
            **{name: getattr(batch, name) for name in samples},
            "dropped by collate_fn": batch.dropped or None,
        }
        for batch in found.batches
    ]
    rows(batches, limit)
    for failed, title in (False, "Skipped before this step"), (True, "Failed to load"):
        columns = "rank", "epoch", "batch", *samples
        rows([{name: row[name] for name in columns} for row in found.skips if row["failed"] == failed], limit, title)


def _value(history: History, name: str, value: float | None) -> float | str | None:
    is_moment = history.is_watched and name == "time"
    return f"{datetime.fromtimestamp(value, UTC):%Y-%m-%d %H:%M:%S}" if is_moment and value else value


def seen(totals: Totals, history: History) -> None:
    unit, keys = ("packs", "rows") if history.is_packed else ("samples", "keys")
    say(f"Before step {totals.stop}, the loop received {totals.received:,} {unit}.")
    if totals.dataset_length is None:
        counts = {f"Distinct {keys}:": totals.seen, "More than once:": totals.more_than_once}
        say(*(f"{name:<17}{count:,}" for name, count in counts.items() if count is not None))
        return
    say(
        f"Seen:            {totals.seen:,} of {totals.dataset_length:,}",
        f"More than once:  {totals.more_than_once:,}",
        f"Never:           {totals.unseen:,}",
    )


def say_which_history(history: History, steps: range | None) -> None:
    """On standard error, so that it goes with JSON and lists too."""
    if others := other_histories(history, range(LIMIT) if steps is None else steps):
        if steps is None:
            what = "other steps"
        else:
            what = f"steps from {steps.start} on" if steps.stop == LIMIT else _steps(steps)
        complain("note", f"{which_history(history, others, what)} To choose, add --checkpoint PATH or --attempt N.")


def findings(found: pa.Table, history: History) -> Iterator[str]:
    if history.is_only_read:
        yield f"The job has not trained on {history.ancestors[-1].attempt.loader}, so there is nothing to audit."
    elif not len(found):
        yield f"No findings; {history.describe_steps()}."
    for at, row in enumerate(found.to_pylist()):
        yield from [""] * bool(at)
        yield finding_heading(row)
        yield from textwrap.wrap(
            row["message"], _WIDTH, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False
        )


def finding_heading(row: Mapping[str, Any]) -> str:
    steps, loader = range(row["steps"]["start"], row["steps"]["stop"]), row["loader"]
    whose = "" if loader in (TRAINED, RECORDED) else f" of the loader {loader}"
    return f"{row['kind']}, in {_steps(steps)}{whose}:"


def _steps(steps: range) -> str:
    return f"step{'s' * (len(steps) > 1)} {shown(steps)}"


def status(found: "Status", limit: int) -> None:
    how = {"live": "is live", "ended": "has ended", "dead": "is dead: it never closed its record"}[found.state]
    where = "It has no batch yet." if found.step is None else f"Attempt {found.attempt} has come to step {found.step}."
    say(f"The job {how}. {where}")
    # Where not all fit, those come first that are behind or wait most.
    is_cut = 0 < limit < len(found.ranks)
    ranks = sorted(found.ranks, key=lambda one: (one.step or 0, -(one.waiting or 0)) if is_cut else (0, 0))
    table = [
        {
            **{name: getattr(one, name) for name in ("rank", "host", "epoch", "step")},
            "steps/s": one.steps_per_second,
            "waits for data": None if one.waiting is None else f"{one.waiting:.0%}",
            "last batch": None if one.silent_seconds is None else f"{timedelta(seconds=int(one.silent_seconds))} ago",
        }
        for one in ranks
    ]
    rows(table, limit)


def difference(found: Difference | None, values: list[Parting], here: History, there: History) -> None:
    if found is None:
        say("No difference in the batches." if values else "No difference.")
        for at, parting in enumerate(values[:_MOST_NAMES]):
            say(f"{parting.name} parts at step {parting.step}." if at else str(as_difference(values, here, there)))
        seeds = [side.ancestors[-1].attempt.seed for side in (here, there) if side.ancestors]
        if len(set(seeds)) > 1:
            say(f"The runs' seeds are {seeds[0]} and {seeds[1]}, so augmentation and current.seed may differ.")
        return
    say(found.message)
    for name, indices in zip(side_names(here, there), (found.only_here, found.only_there), strict=True):
        if indices and found.kind == "samples":
            are_packs = here.is_packed and not isinstance(indices[0], str)
            say(f"Only in {name}: {'packs ' * are_packs}{shown(indices[:64])}{' ...' * (len(indices) > 64)}")
