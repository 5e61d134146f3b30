"""Batches that were taken and not trained on, and steps that had no batch."""

from collections import Counter
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ledger.format.tables import BATCHES, METRICS, SKIPS
from ledger.format.watched import CLEARED, STEPS
from ledger.reading.auditing.counting import Counts, PassedOver
from ledger.reading.auditing.evidence import Evidence
from ledger.reading.auditing.finding import Finding, counted, sentence
from ledger.reading.auditing.outline import Part, ranks_of
from ledger.reading.numbers.flat import list_lengths
from ledger.reading.queries.pace import has_closed, latest_notes


def untrained(evidence: Evidence, counts: Counts) -> Iterator[Finding]:
    if evidence.parts:
        values = _noted_values(evidence)
        found = _passed_over(evidence, counts), _failed(evidence), _never_stepped(evidence)
        yield from filter(None, (*found, _cleared(values), _without_batch(values)))


def _is_meant(evidence: Evidence, run: PassedOver) -> bool:
    """A loop takes a batch before it sees that it is to stop, drops a short last one, and skips to its place."""
    part, own = run.part, evidence.of_attempt[run.part.attempt.number]
    is_first, is_last = run.batches.start <= part.first_batch, run.batches.stop > part.last_batch
    is_short = len(run.batches) == 1 and run.samples * len(ranks_of(part.attempt)) < part.round
    skips_to_place = is_first and part is own[0] and part.attempt.watched and part.attempt.parent
    return bool(skips_to_place) or (is_last and (is_first or is_short or not part.is_finished or part is own[-1]))


def _passed_over(evidence: Evidence, counts: Counts) -> Finding | None:
    if not (runs := [run for run in counts.passed_over if not _is_meant(evidence, run)]):
        return None
    first, samples = runs[0], sum(run.samples for run in runs)
    return Finding(
        "untrained",
        range(first.steps.start, max(run.steps.stop for run in runs)),
        samples,
        f"The loop took at least {counted(sum(len(run.batches) for run in runs), 'batch')} with "
        f"{counted(samples, 'sample')} and had no backward pass for them, such as batch {first.batches.start} of rank "
        f"{first.rank} at step {first.steps.start}. Look for a continue, an except or a second next.",
    )


def _failed(evidence: Evidence) -> Finding | None:
    skips = evidence.history.read(SKIPS, columns=["step", "rank", "indices", "failed"])
    if not len(failed := skips.filter(skips["failed"])):
        return None
    steps, samples = failed["step"].to_pylist(), int(list_lengths(failed["indices"]).sum())
    return Finding(
        "untrained",
        range(steps[0], steps[-1] + 1),
        samples,
        f"{sentence(counted(len(failed), 'batch'))} with {counted(samples, 'sample')} failed to load, as at step "
        f"{steps[0]} of rank {failed['rank'][0]}, and the loop went on. Leave the bad samples out with exclude=.",
    )


def _never_stepped(evidence: Evidence) -> Finding | None:
    history, last = evidence.history, evidence.parts[-1]
    if not last.is_finished or len(last.steps) < 2 or history.until:  # a pass with no step at all is a look
        return None
    if not has_closed(latest_notes(history, last.attempt)):
        return None
    rows = history.read(BATCHES, step=last.last_step, columns=["attempt", "rank", "seq", "indices", "ends_step"])
    rows = rows.filter(~evidence.untrained.among(rows))
    if not len(rows) or pc.any(rows["ends_step"]).as_py():
        return None
    samples = int(list_lengths(rows["indices"]).sum())
    return Finding(
        "untrained",
        range(last.last_step, last.last_step + 1),
        samples,
        f"The job ended with the gradients of {counted(len(rows), 'batch')} and {counted(samples, 'sample')} waiting "
        f"for step {last.last_step}. An epoch is no whole number of steps, so step on its last batch too.",
    )


_Noted = dict[str, list[tuple[Part, dict[str, int]]]]


def _noted_values(evidence: Evidence) -> _Noted:
    """The rows of the lowest rank that have one of the values which `ledger run` notes for an audit."""
    history, names = evidence.history, pa.array([STEPS, CLEARED])
    found: _Noted = {STEPS: [], CLEARED: []}
    for task in history.tasks(METRICS, columns=["name", "batch"]) if history.is_watched else ():
        parts = evidence.of_attempt.get(task.attempt, [])
        for rows in task.read() if parts else ():
            own = rows.filter(pc.is_in(rows["name"], names))
            own = own.filter(pc.equal(own["rank"], ranks_of(parts[0].attempt)[0])).drop_null()
            near = [part for part in parts if part.first_step <= rows["step"][-1].as_py()] if len(own) else []
            for row in own.to_pylist():
                while len(near) > 1 and near[1].first_step <= row["step"] and _is_over(near[0], row):
                    near.pop(0)
                found[row["name"]].append((near[0], row))
    return found


def _is_over(part: Part, row: dict[str, int]) -> bool:
    """Two passes can have batches in one step."""
    return part.last_step < row["step"] or 2 * row["batch"] < part.last_batch


def _cleared(values: _Noted) -> Finding | None:
    """A whole pass without a step is a look at the gradients, as for their Fisher information."""
    counts = Counter(part for part, _ in values[CLEARED])
    if not (found := [(part, row) for part, row in values[CLEARED] if counts[part] < part.last_batch]):
        return None
    first = found[0][1]
    return Finding(
        "untrained",
        range(first["step"], found[-1][1]["step"] + 1),
        sum(part.round for part, _ in found),
        f"zero_grad cleared the gradients of {counted(len(found), 'batch')} on a rank before any step, such as batch "
        f"{first['batch']} at step {first['step']}. Call it once for each step, and not for each batch.",
    )


def _without_batch(values: _Noted) -> Finding | None:
    """Many loops make several steps on each batch. So only what a pass's last batch has beyond the others counts."""
    steps = {(part, row["batch"]): (int(row["value"]), row["step"]) for part, row in values[STEPS]}
    usual = max((count for (part, batch), (count, _) in steps.items() if batch != part.last_batch), default=1)
    extra = [
        (count - usual, step)
        for (part, batch), (count, step) in steps.items()
        if count > usual and (batch or not part.is_finished)
    ]
    if not extra:
        return None
    return Finding(
        "untrained",
        range(extra[0][1], extra[-1][1] + 1),
        None,
        f"The optimizer made {counted(sum(count for count, _ in extra), 'step')} without a new batch, as after step "
        f"{extra[0][1]}. The loop trains on batches that it has kept, with their order and augmentation, as "
        "itertools.cycle does. Make a new iterator when one runs out, and take the next batch from that.",
    )
