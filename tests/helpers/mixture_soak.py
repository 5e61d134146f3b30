"""The soak's rounds with a mixture: their job, how each launch changes it, and what they are checked against."""

import bisect
import itertools
import json
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, DataLoader

import ledger
from tests.helpers.fault_jobs import NOTED, Job, resume, save, together

NAMES = "web", "code", "math", "books", "papers", "chat"


@dataclass(frozen=True)
class MixtureJob(Job):
    """A mixture has no last epoch, so each launch trains on a little more than `size` samples."""

    lengths: tuple[int, ...] = (40, 13, 5, 21, 1, 90)
    """Those of all `NAMES`, whether this launch has them or not."""
    schedule: tuple[tuple[int, dict[str, float]], ...] = ((0, {"web": 3, "code": 1}),)
    num_samples: int | None = None
    seed: int = 0

    @property
    def sources(self):
        return list(self.schedule[0][1])

    def samples_of(self, name):
        return [(name, number) for number in range(self.lengths[NAMES.index(name)])]

    def plain(self, rank):
        data = ConcatDataset(map(self.samples_of, self.sources))
        sampler = ledger.MixtureSampler(data, self.schedule, self.num_samples, len(self.nodes), rank, self.seed)
        return DataLoader(data, self.batch_size, sampler=sampler, num_workers=self.workers, collate_fn=list)

    def record(self, rank):
        return super().record(rank, resume="adapt")


class Received(NamedTuple):
    """A sample that is not padding."""

    launch: int
    epoch: int
    source: str
    number: int


def draw_job(home, rng):
    lengths = tuple(rng.randint(1, rng.choice([5, 40, 300])) for _ in NAMES)
    job = MixtureJob(home, size=rng.randint(60, 400), lengths=lengths, seed=rng.randrange(1000))
    return remixed(replace(job, num_samples=_draw_num_samples(rng)), rng)


def remixed(job, rng):
    """The job with another set of sources, in any order, and new weights."""
    sources = job.sources
    while set(sources) == set(job.sources):
        sources = rng.sample(NAMES, rng.randint(1, len(NAMES)))
    later = rng.sample(range(1, job.size * (job.launch + 2) // 2), rng.choice([0, 0, 2, 8]))
    schedule = tuple((start, _draw_weights(sources, rng)) for start in [0, *sorted(later)])
    num_samples = _draw_num_samples(rng) if rng.random() < 0.3 else job.num_samples
    return replace(job, schedule=schedule, num_samples=num_samples)


def _draw_weights(sources, rng):
    weights = {name: rng.choice([0, 1, rng.randint(1, 9), rng.random(), 10 ** rng.uniform(-3, 1)]) for name in sources}
    return weights if any(weights.values()) else _draw_weights(sources, rng)


def _draw_num_samples(rng):
    return rng.choice([None, rng.randint(5, 150)])


def steps(rank, job, loader):
    """Train from the checkpoint, and yield after each batch. The notes' indices follow from what the batch holds."""
    warnings.filterwarnings("ignore", "The mixture has changed.* Each source goes on where it was")
    behind, batches = resume(job, loader), job.size // (job.batch_size * len(job.nodes)) + 5
    index_of = {sample: index for index, sample in enumerate(itertools.chain(*map(job.samples_of, job.sources)))}
    for count, batch in enumerate(loader.forever(), 1):
        current, indices = loader.current, [index_of[sample] for sample in batch]
        row = {name: getattr(current, name) for name in NOTED} | {"indices": indices, "content": batch}
        with open(job.notes_file(rank), "a") as file:
            file.write(json.dumps(row) + "\n")
        loader.log(total=sum(indices))
        if current.ends_step:
            together()
            if rank == 0 and loader.step % job.save_every == 0:
                save(job, loader, [*behind, [job.launch, count]])
        yield current
        if current.ends_step and count >= batches:
            return


def check(jobs, behind):
    """Goes by the loops' notes alone. Returns the figures."""
    received = [sample for launch, count in behind for sample in _in_global_order(jobs[launch], count)]
    rounds = _check_sources(jobs[0], received)
    stretches = _check_weights(jobs, received)
    _check_epochs(jobs, received)
    return {
        **_changes([jobs[launch] for launch, _ in behind]),
        "epochs": received[-1].epoch + 1,
        "rounds that a source finished": rounds,
        "stretches with one set of weights": stretches,
        "launches with a schedule": sum(len(job.schedule) > 1 for job in jobs),
        "launches with num_samples": sum(job.num_samples is not None for job in jobs),
        "launches with workers": sum(job.workers > 0 for job in jobs),
    }


def _in_global_order(job, count):
    for rows in zip(*(job.notes(rank)[:count] for rank in range(len(job.nodes))), strict=True):
        dealt = [sample for turn in zip(*(row["content"] for row in rows), strict=True) for sample in turn]
        padding = sum(row["padding"] for row in rows)
        assert padding < len(rows), f"launch {job.launch} has too much padding"
        yield from (Received(job.launch, rows[0]["epoch"], *sample) for sample in dealt[: len(dealt) - padding])


def _check_sources(job, received):
    """Each source has given what it gives when it is alone. Returns how many rounds the sources have finished."""
    rounds = 0
    for name, length in zip(NAMES, job.lengths, strict=True):
        given = [sample.number for sample in received if sample.source == name]
        alone = ledger.MixtureSampler(ConcatDataset([range(length)]), {name: 1}, None, 1, 0, job.seed)
        assert given == list(itertools.islice(alone, len(given))), f"{name} has lost or repeated a sample"
        for start in range(0, len(given), length):
            one_round = given[start : start + length]
            assert len(set(one_round)) == len(one_round), f"{name} has a sample twice in one round"
        rounds += len(given) // length
    return rounds


def _check_weights(jobs, received):
    """Every part of every stretch keeps to the weights that hold there. Returns the number of stretches."""
    stretches = defaultdict(list)
    for position, sample in enumerate(received):
        starts = [start for start, _ in jobs[sample.launch].schedule]
        stretches[sample.launch, bisect.bisect_right(starts, position) - 1].append(sample.source)
    for (launch, entry), sources in stretches.items():
        weights = jobs[launch].schedule[entry][1]
        for name, weight in weights.items():
            share = weight / sum(weights.values())
            ahead = np.cumsum([0, *((source == name) - share for source in sources)])
            # In any span of time, each source is within one sample of its rate. So all together are within one each.
            most = 1 + share * len(weights) if weight else 0
            assert np.ptp(ahead) <= most, f"launch {launch} does not keep to the weight of {name}"
    return len(stretches)


def _check_epochs(jobs, received):
    """An epoch ends at its `num_samples`, or where a launch finds that it has had as many already."""
    epoch, had = 0, 0
    for before, sample in zip([received[0], *received], received, strict=False):
        if any(jobs[each.launch].num_samples and had >= jobs[each.launch].num_samples for each in (before, sample)):
            epoch, had = epoch + 1, 0
        assert sample.epoch == epoch, f"launch {sample.launch} is in epoch {sample.epoch}, not {epoch}"
        had += 1


def _changes(jobs):
    """What happened to the sources from one launch of the history to the next."""
    figures, known = Counter(), set(jobs[0].sources)
    for before, after in itertools.pairwise(jobs):
        new = set(after.sources) - set(before.sources)
        figures["sources that came"] += len(new - known)
        figures["sources that came back"] += len(new & known)
        figures["sources that went"] += len(set(before.sources) - set(after.sources))
        known |= new
    return figures
