"""Finding ranks that have the same batches. That is a fault if they are data-parallel, and meant if they are not."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ledger.arrays import Ints
from ledger.format.attempts import Attempt
from ledger.format.tables import BATCHES, METRICS
from ledger.reading.auditing.finding import Finding, counted, named, sentence
from ledger.reading.auditing.outline import ranks_of
from ledger.reading.auditing.window import Window, name_same_samples
from ledger.reading.numbers.flat import Flat, list_lengths
from ledger.reading.numbers.key_hashes import hashed
from ledger.reading.scan.history import History
from ledger.reading.scan.row_keys import key_columns

OPENING_STEPS = 8
_GOLDEN = np.int64(-7046029254386353131)
SPLIT_A_STREAM = "Let the stream take its part by the global rank, after a shuffle that all ranks seed alike."
SPLIT_A_DATASET = (
    "Give the loader a DistributedSampler that is built after init_process_group, with the global rank and the same "
    "seed on all ranks."
)

Signature = Callable[[pa.Table], Ints]
"""Gives a number for each batch, which is the same for the same samples, or -1."""


class Twins(NamedTuple):
    """The groups of an attempt's ranks that began with the same batches."""

    attempt: Attempt
    groups: list[list[int]]
    signature: Signature
    steps: range
    """Those in which that signature is a proof."""

    @property
    def followers(self) -> list[int]:
        return [rank for group in self.groups for rank in group[1:]]


def _by_digest(rows: pa.Table) -> Ints:
    return np.asarray(rows["digest"].fill_null(-1).to_numpy())


def _by_keys(rows: pa.Table) -> Ints:
    joined = pc.binary_join(rows["keys"], "\0")
    return np.where(joined.is_valid().to_numpy(), hashed(joined.fill_null("")), -1)


def _by_digest_and_keys(rows: pa.Table) -> Ints:
    digests, keys = _by_digest(rows), _by_keys(rows)
    return np.where(np.minimum(digests, keys) < 0, -1, digests ^ keys)


def _by_indices(rows: pa.Table) -> Ints:
    flat = Flat.of(rows["indices"])
    mixed = (flat.values + 1) * _GOLDEN
    sums = np.append(0, np.cumsum(mixed * (mixed >> 29)))
    return np.asarray(np.diff(sums[flat.offsets]) >> 1 & 2**62 - 1)


def opening_of(history: History, attempt: Attempt) -> Window:
    return Window.read(history, attempt, range(attempt.first_step, attempt.first_step + OPENING_STEPS))


def find_twins(opening: Window, has_one_dataset: bool) -> Twins:
    attempt, all_steps = opening.attempt, range(opening.attempt.first_step, 2**62)
    has_keys = opening.history.records_keys and not opening.rows["keys"].null_count
    proofs: list[tuple[Signature, range]] = [(_by_digest_and_keys if has_keys else _by_digest, all_steps)]
    if attempt.sampling.names and attempt.sampling.replicas == attempt.world_size and attempt.watched is None:
        proofs = []  # each rank has its own places in a mixture, which a tiny source may fill with the same samples
    elif attempt.stream is None:
        proofs += [(_by_indices, all_steps)] * (has_one_dataset and not may_repeat_augmentation(attempt))
    elif has_keys:
        proofs += [(_by_keys, all_steps)] * ((opening.drew or attempt.watched is None) and _name_samples(opening))
    elif name_same_samples([opening], among_ranks=True):  # a stream's indices only count its samples
        proofs += [(_by_indices, range(all_steps.start, int(opening.step[opening.printed[0].row[-1]]) + 1))]
    found = (Twins(attempt, _groups(opening, proof[0]), *proof) for proof in proofs)
    return max(found, key=lambda twins: len(twins.followers), default=Twins(attempt, [], _by_digest, all_steps))


def _name_samples(opening: Window) -> bool:
    """Whether the keys tell one rank's samples apart. Sound ranks share those of long documents or of shards."""
    keys = pc.list_flatten(opening.rows["keys"].filter(opening.rank == opening.rank.min(initial=2**62)))
    return 2 * len(pc.unique(keys)) > len(keys)


def may_repeat_augmentation(attempt: Attempt) -> bool:
    """A sampler of the user's that splits the data may give each sample to several ranks, to be augmented by each."""
    return attempt.sampling.each_once is None and attempt.sampling.replicas == attempt.world_size


def _groups(opening: Window, signature: Signature) -> list[list[int]]:
    """Batches that never change, as in a benchmark, show nothing."""
    by_rank: dict[int, list[int]] = defaultdict(list)
    for rank, number in zip(opening.rank.tolist(), signature(opening.rows).tolist(), strict=True):
        by_rank[rank].append(number)
    count, groups = max(2, min(map(len, by_rank.values()), default=0)), defaultdict(list)
    for rank, numbers in sorted(by_rank.items()):
        if len(set(first := tuple(numbers[:count]))) > 1 and -1 not in first:
            groups[first].append(rank)
    return [group for group in groups.values() if len(group) > 1]


def data_parallel(attempt: Attempt, ranks: list[int]) -> list[int]:
    """The most of those ranks that are proven to be data-parallel to each other."""
    if attempt.watched is None or attempt.sampling.replicas == attempt.world_size:
        return ranks
    replicas = {bound.rank: bound.replica for bound in attempt.watched.journals}
    groups = defaultdict(list)
    for rank in ranks:
        if (replica := replicas.get(rank)) is not None:
            groups[replica].append(rank)
    return max(groups.values(), key=len, default=[])


def _do_the_same_work(history: History, attempt: Attempt, group: list[int]) -> list[int]:
    """Under context parallelism, ranks share both weights and batches, and each takes a piece of every sequence."""
    ranks = data_parallel(attempt, group)
    if len(ranks) < 2 or attempt.watched is None or attempt.sampling.replicas == attempt.world_size:
        return ranks
    is_sharded = any(bound.replica and bound.replica.is_sharded for bound in attempt.watched.journals)
    if not is_sharded and attempt.sampling.replicas is None:
        return ranks
    losses: dict[int, float] = {}
    for row in history.read(METRICS, step=attempt.first_step, columns=["rank", "name", "value"]).to_pylist():
        if row["name"] == "loss":
            losses[row["rank"]] = row["value"]
    return [rank for rank in ranks if rank in losses and losses[rank] == losses.get(ranks[0])]


def _faulty(history: History, twins: Twins) -> list[list[int]]:
    return [ranks for group in twins.groups if len(ranks := _do_the_same_work(history, twins.attempt, group)) > 1]


def _remedy(attempt: Attempt) -> str:
    if attempt.stream is not None:
        return SPLIT_A_STREAM
    return SPLIT_A_DATASET if attempt.watched else "Pass shard=True to record, or give each rank data of its own."


def same_batches(history: History, all_twins: list[Twins]) -> Iterator[Finding]:
    faulty = [(twins, groups) for twins in all_twins if (groups := _faulty(history, twins))]
    steps, samples = list[int](), 0
    for twins, groups in faulty:
        leaders = np.full(twins.attempt.world_size, -1)
        for group in groups:
            leaders[group] = group[0]
        columns = ["attempt", "step", "rank", "indices", "digest", *key_columns(history)]
        stop = min(twins.steps.stop, cut.step + 1) if (cut := history.cuts[twins.attempt.number]) else twins.steps.stop
        for rows in history.scan(BATCHES, step=range(twins.steps.start, stop), columns=columns):
            leader, step = leaders[rows["rank"].to_numpy() % len(leaders)], rows["step"].to_numpy()
            numbers = twins.signature(rows)
            own = np.flatnonzero((leader >= 0) & (numbers >= 0) & (rows["attempt"].to_numpy() == twins.attempt.number))
            order = own[np.lexsort((numbers[own], leader[own], step[own]))]
            again = order[1:][~np.any([np.diff(column[order]) for column in (numbers, leader, step)], axis=0)]
            if len(again):
                steps = [steps[0] if steps else int(step[again[0]]), int(step[again[-1]])]
                samples += int(list_lengths(rows["indices"])[again].sum())
    if steps:
        twins, groups = faulty[0]
        others = f", and so did {counted(len(groups) - 1, 'more group')} of ranks" * (len(groups) > 1)
        yield Finding(
            "same-batches",
            range(steps[0], steps[1] + 1),
            samples,
            f"{sentence(named('rank', groups[0]))} had the same batches, as at step {steps[0]}{others}. So "
            f"{counted(samples, 'sample')} only repeated another rank's work. {_remedy(twins.attempt)}",
        )


def early_warning(history: History) -> tuple[bool, str | None]:
    """For a job that has just begun: whether its record is long enough to tell, and what to tell the user."""
    attempt = history.ancestors[-1].attempt
    if len(ranks := ranks_of(attempt)) < 2 or attempt.each_once or attempt.replay_of or history.is_only_read:
        return True, None
    opening = opening_of(history, attempt)
    is_long_enough = np.bincount(opening.rank, minlength=ranks[-1] + 1)[ranks].min() >= 2
    has_one_dataset = bool(attempt.keys_fingerprint or name_same_samples([opening], among_ranks=True))
    if not is_long_enough or not (groups := _faulty(history, find_twins(opening, has_one_dataset))):
        return bool(is_long_enough and len(opening.flat.values) >= 32 * len(ranks)), None
    ranks_named = sentence(named("rank", groups[0]))
    return True, f"{ranks_named} have the same batches, so they repeat each other's work. {_remedy(attempt)}"
