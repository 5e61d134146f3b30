"""Samples that the epochs should have had, and did not."""

import math
from collections.abc import Iterator

import numpy as np

from ledger.reading.auditing.counting import Counts, Reach
from ledger.reading.auditing.evidence import Evidence
from ledger.reading.auditing.finding import Finding, counted, named, sentence
from ledger.reading.auditing.order import CHANCE
from ledger.reading.auditing.outline import Part, steps_of
from ledger.reading.auditing.window import name_same_samples
from ledger.reading.scan.details import left_out

_MUCH = 0.25
"""A batch sampler may drop a remainder of each of its buckets, but not this share of the dataset."""
_CUT_SHORT = "The loop leaves each epoch early, and the next starts over. Shuffle each anew, or keep one iterator."


def unseen(evidence: Evidence, counts: Counts, is_split_by_sampler: bool) -> Iterator[Finding]:
    """`is_split_by_sampler` says that another loader reads the same dataset, such as for validation."""
    if not evidence.parts or not evidence.is_complete or evidence.parts[-1].attempt.sampling.chooses:
        return
    if counts.reach is None:
        found = _same_start(evidence)
    else:
        is_meant = is_split_by_sampler and not evidence.parts[-1].attempt.sampling.each_once
        found = None if is_meant else _same_ones(evidence, counts, counts.reach) or _short_epochs(evidence, counts)
    yield from filter(None, [found])


def _same_ones(evidence: Evidence, counts: Counts, reach: Reach) -> Finding | None:
    met, parts = reach.met, [part for epoch in reach.epochs for part in epoch]
    attempt, last = parts[-1].attempt, reach.epochs[-1]
    idle = reach.epochs[len(reach.epochs) - reach.idle :]
    idle = idle[:-1] if not last[-1].is_finished else idle
    if not idle or met.count in (0, met.length) or (attempt.excluded and not evidence.has_one_dataset(attempt)):
        return None
    had = met.count
    met.add(evidence.history.excluded(attempt))
    drawn = left_out(evidence.history)
    met.add(drawn.indices[np.isin(drawn.attempt, [part.attempt.number for part in parts])])
    if not (missed := met.length - met.count):
        return None
    if len({epoch[0].opening for epoch in reach.epochs}) > 1:  # a sound shuffle could have done that by chance
        if all(epoch[-1].missed == met.length - had and not epoch[-1].repeats for epoch in idle):
            ways = math.lgamma(had + missed + 1) - math.lgamma(had + 1) - math.lgamma(missed + 1)
            chance = -ways * len(idle)
        else:
            chance = math.log(had / (had + missed)) * sum(part.samples for epoch in idle for part in epoch)
        if chance > CHANCE:
            return None
    heads = [evidence.head(epoch[0]) for epoch in reach.epochs[:2]]
    if name_same_samples(heads, among_ranks=False) is False:  # the dataset shuffles itself
        return None
    example = int(next(met.listed(False))[0])
    index = f", such as {'pack' if evidence.history.is_packed else 'index'} {example}" * evidence.has_one_dataset(
        attempt
    )
    return Finding(
        "unseen",
        steps_of(parts),
        missed,
        f"{sentence(counted(missed, 'sample'))} of {met.length:,} were never trained on{index}, in any of "
        f"{counted(len(reach.epochs), 'epoch')}. {_why_never(idle[-1][-1], missed, counts)}",
    )


def _why_never(part: Part, missed: int, counts: Counts) -> str:
    if not part.is_finished:
        return _CUT_SHORT
    if part.attempt.sampling.each_once is None and missed < _MUCH * part.samples:
        return "The sampler never gives them. If it drops short batches, such as that of a small bucket, keep those."
    if missed - sum(run.samples for run in counts.passed_over if run.part is part) < part.round:
        return "The same remainder is dropped each time. Shuffle before it is cut off, or keep the last batch."
    if part.attempt.sampling.each_once is False:
        return "The sampler draws from fewer samples than there are. Give it a weight for each sample, not each class."
    return _why_short(part)


def _why_short(part: Part) -> str:
    if part.attempt.parts and part.attempt.sampling.replicas:
        return "Each rank has another dataset, and its sampler takes only a share of that. Give all the same dataset."
    if part.attempt.world_size == 1 and (part.attempt.sampling.replicas or 1) == 1:
        return "Build the sampler on the very dataset that the loader reads."
    return (
        "The data is split twice, or among ranks that the job does not have. Leave the splitting either to the sampler "
        "or to the framework, by the global rank and the number of all ranks."
    )


def _short_epochs(evidence: Evidence, counts: Counts) -> Finding | None:
    """Each misses others."""
    with_untrained = {run.part for run in counts.passed_over}
    whole = (epoch[0] for epoch in evidence.epochs if len(epoch) == 1 and epoch[0].is_finished)
    short = [
        part
        for part in whole
        if part.attempt.sampling.each_once and not (part.first_batch or part in with_untrained)
        if not part.attempt.each_once and not part.attempt.excluded
        if part.missed - part.repeats >= max(part.round, _MUCH * (part.missed + part.samples))
        if part is not evidence.of_attempt[part.attempt.number][0] or part.attempt.parent is None
    ]
    if not short:
        return None
    first = short[0]
    return Finding(
        "unseen",
        steps_of(short),
        sum(part.missed for part in short),
        f"{sentence(named('epoch', (part.epoch for part in short)))} ended without much of the data: epoch "
        f"{first.epoch} lacked {first.missed:,} of {first.missed + first.samples - first.repeats:,} samples. "
        f"{_why_short(first)}",
    )


def _same_start(evidence: Evidence) -> Finding | None:
    parts = [epoch[0] for epoch in evidence.epochs[:-1] if len(epoch) == 1]
    openings = {part.opening for part in parts}
    if len(parts) < 2 or len(openings) > 1 or any(part.ends for part in evidence.parts) or -1 in parts[0].opening:
        return None
    if len(set(parts[0].opening)) < min(2, parts[0].batches):  # its batches never change, as in a benchmark
        return None
    return Finding(
        "unseen",
        steps_of(evidence.parts),
        None,
        f"{sentence(counted(len(parts), 'epoch'))} began with the same batches, as at steps {parts[0].first_step} and "
        f"{parts[1].first_step}, and none came to the stream's end. What follows its first "
        f"{counted(max(part.samples for part in parts), 'sample')} never came. {_CUT_SHORT}",
    )
