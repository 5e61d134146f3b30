"""The soak: real ranks, killed at random moments and resumed on random shapes. `python -m tests.helpers.soak --help`.

Meanwhile connections are reset, processes pause, clocks differ, and the helper fails to write or is killed. None of
that may stop a launch. In every other round, samples are also added, removed and reordered between launches.
In two rounds of four, the loop has real gradients, and reads ahead and accumulates without saying so.
With --streams the data is a stream, which keeps its shape in one round and changes it in the next.
With --mixtures the data is a mixture, and each launch has other weights, sources and ranks.
With --bucket the run is in an S3 server on loopback, which has outages, and kills can take the nodes' disks along.
With --watched the job does not know of the ledger, and resumes from checkpoints of its own.

A seed fixes a round's data, its shapes and where each kill aims. Where a kill lands also depends on the scheduler.
"""

import argparse
import itertools
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections import Counter, defaultdict
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch.utils.data import DistributedSampler

import ledger
from ledger.format.attempts import attempt_numbers
from ledger.format.storage import LocalStorage
from ledger.recording.recovery import recover
from tests.helpers import clock_soak, lost_batches, mixture_soak, stream_soak
from tests.helpers.audited_jobs import findings
from tests.helpers.clock_soak import ClockJob
from tests.helpers.fault_jobs import (
    NOTED,
    Job,
    by_step,
    journals_in,
    launch,
    recorded,
    shrink,
    steps,
    wait_until,
)
from tests.helpers.mixture_soak import MixtureJob
from tests.helpers.stream_soak import StreamJob
from tests.helpers.trained_loops import READERS
from tests.helpers.troubles import Proxy, Troubles, skew_clock

KILLS_A_ROUND = 4
_LOOPS = {StreamJob: stream_soak.steps, ClockJob: clock_soak.steps, MixtureJob: mixture_soak.steps}


def train(rank, job, pause=0.002):
    os.setpgid(0, 0)
    shrink()
    warnings.filterwarnings("ignore", ".*(the gather keeps trying|The gather has caught up)")
    rng = random.Random(f"{job.size} {job.launch} {rank}")
    skew_clock(rng.choice([0, 0.1, -1, 3600]))
    if rank:
        Proxy(lambda: _note_reset(job, rng.randint(0, 600)) if rng.random() < 0.1 else None)
    if rank == 0:
        mark(job, "start-up").touch()
    with job.record(rank) as loader:
        for _ in _LOOPS.get(type(job), steps)(rank, job, loader):
            time.sleep(pause)
        if rank == 0:
            mark(job, "close").touch()


def _note_reset(job, after):
    with open(job.home / "resets", "ab") as file:
        file.write(b".")
    return after


def mark(job, phase):
    return job.home / f"{phase}-{job.launch}"


def reshaped(job, rng):
    others = rng.randint(0, 3)
    nodes = [0] * others if rng.random() < 0.4 else [rng.randint(0, 2) for _ in range(others)]
    return replace(
        job,
        nodes=(0, *nodes),
        batch_size=rng.randint(1, 8),
        accumulate=rng.randint(1, 3),
        workers=rng.choice([0, 0, 1, 2]),
        save_every=rng.randint(1, 7),
        **({"reader": rng.choice(sorted(READERS)), "depth": rng.randint(1, 3)} if isinstance(job, ClockJob) else {}),
    )


def with_other_data(job, rng):
    keys = [key for key in job.keys if rng.random() < rng.choice([1, 0.7])] or list(job.keys)
    keys += [f"{job.launch}-{number}" for number in range(rng.randint(0, 40))]
    if rng.random() < 0.5:
        rng.shuffle(keys)
    return replace(job, size=len(keys), keys=tuple(keys))


def recover_absent(job):
    """A launch gathers from its own nodes. Returns whether other nodes had anything left."""
    absent = [job.directory(node) for node in range(3) if node not in job.nodes and journals_in(job.directory(node))]
    assert not absent or recover(job.run, absent).problems == []
    return bool(absent)


def aim(job, rng):
    """Returns the ranks to kill, whether it is time, how long to wait from then, and how long the others live on."""
    everyone = range(len(job.nodes))
    victims = rng.choice([[0], [rng.choice(everyone)], [rng.choice(everyone)], everyone])
    phase = rng.choices(["start-up", "training", "close"], [2, 12, 1])[0]
    batches = rng.randint(1, max(1, job.size // (job.batch_size * len(job.nodes))))
    delay, grace = rng.uniform(0, 0.3 if phase == "start-up" else 0.01), rng.uniform(0, 0.1)

    def due():
        return len(job.notes(0)) >= batches if phase == "training" else mark(job, phase).exists()

    return victims, due, delay, grace


def phase_of(job):
    return "close" if mark(job, "close").exists() else "training" if job.notes(0) else "start-up"


def kill(job, rng, figures):
    """Launch, and kill one rank or all. Returns the phase that rank 0 was in, or None if the job ended first."""
    everyone = range(len(job.nodes))
    victims, due, delay, grace = aim(job, rng)
    with launch(job, train) as ranks:
        with Troubles(ranks, rng.random()) as troubles:
            wait_until(lambda: due() or any(map(ranks.settled, everyone)), 90)
            time.sleep(delay)
        figures.update(troubles.made)
        if any(map(ranks.settled, everyone)):
            ranks.results()
            return None
        landed = phase_of(job)
        for victim in victims:
            ranks.processes[victim].kill()
        time.sleep(grace)  # a launcher takes a moment to stop the others
        ranks.kill()
        for process in ranks.processes:  # a worker that was just starting never notices that it is an orphan
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert all(ranks.processes[victim].exitcode in (-signal.SIGKILL, 0) for victim in victims)
    return landed


def first_job(home, seed, rng, streams, kind=Job):
    if streams:
        return reshaped(stream_soak.draw_job(home, rng, adapts=bool(seed % 2)), rng)
    if kind is MixtureJob:
        return reshaped(mixture_soak.draw_job(home, rng), rng)
    job = reshaped(kind(home, size=rng.randint(5, 400), epochs=rng.randint(3, 5)), rng)
    return replace(job, keys=tuple(f"first-{number}" for number in range(job.size))) if seed % 2 else job


def on_other_ranks(job, rng):
    while len((other := reshaped(job, rng)).nodes) == len(job.nodes):
        pass
    return other


def next_job(job, rng):
    if isinstance(job, MixtureJob):
        return mixture_soak.remixed(on_other_ranks(job.next(), rng), rng)
    is_stream = isinstance(job, StreamJob)
    if is_stream and (not job.adapts or rng.random() < 0.3):  # an exact resume can also follow one that adapted
        return job.next()
    job = reshaped(job.next(), rng)
    if job.keys or is_stream:
        recover_absent(job)  # the rest of an epoch is worked out from its whole record
    return with_other_data(job, rng) if job.keys and rng.random() < 0.7 else job


def play(home, seed, kills, streams, mixtures=False):
    """One round: a run that is killed `kills` times and then ends. Returns its launches and its figures."""
    rng = random.Random(seed)
    job = first_job(home, seed, rng, streams, MixtureJob if mixtures else ClockJob if seed % 4 > 1 else Job)
    launches, figures = [], Counter(rounds=1)
    for _ in range(kills):
        landed = kill(job, rng, figures)
        launches.append((job, attempt_numbers(LocalStorage(job.run))))
        if landed:
            figures.update(["kills", f"kills in {landed}"])
        if (job.run / "ledger.json").exists():
            ledger.open(job.run).batches(superseded=True)
        job = next_job(job, rng)
    behind = (job.saved() or {"behind": []})["behind"]
    with launch(job, train) as ranks, Troubles(ranks, rng.random()) as troubles:
        ranks.results()
    figures.update(troubles.made)
    figures["connections set to be reset"] += (home / "resets").stat().st_size if (home / "resets").exists() else 0
    launches.append((job, attempt_numbers(LocalStorage(job.run))))
    assert not [file for node in job.nodes for file in journals_in(job.directory(node))], "journals were left"
    figures["rounds that needed recover"] += recover_absent(job)
    return launches, [*behind, [job.launch, None]], figures


def check(launches, behind, wiped=()):
    """Compare the ledger with the loops' notes, and those with torch's sampler or loader. Returns the figures.

    Only the launches in `wiped`, of which a lost disk held something, may have gaps.
    """
    jobs = [job for job, _ in launches]
    run = ledger.open(jobs[0].run)
    assert wiped or run.verify() == [], run.verify()
    assert wiped or not (found := findings(run.path)), found
    # Each entry is what all ranks of a launch received at one time.
    history = [
        together
        for number, count in behind
        for together in zip(*(jobs[number].notes(rank)[:count] for rank in range(len(jobs[number].nodes))), strict=True)
    ]
    own_figures = {}
    if isinstance(jobs[0], MixtureJob):
        own_figures = mixture_soak.check(jobs, behind)
    elif isinstance(jobs[0], StreamJob):
        stream_soak.check(jobs, history, run)
    elif jobs[0].keys:
        _check_epochs_by_keys(jobs, behind, run)
    else:
        _check_epochs(jobs[0], history)
    noted = _as_noted(by_step(itertools.chain(*history)))
    rows = run.batches(superseded=True).select(["attempt", *NOTED]).to_pylist()
    if wiped:
        missing = lost_batches.check(jobs, behind, wiped, run)
    else:
        missing, totals = 0, [sum(row["indices"]) for row in noted]
        assert recorded(run.path) == noted, "the history is not what the loops received"
        assert run.metrics("total")["value"].to_pylist() == totals, "logged values differ"
    earlier = []
    for job, attempts in launches:
        for rank in range(len(job.nodes)):
            if isinstance(job, ClockJob):
                clock_soak.check_launch(job, rank, attempts[len(earlier) :])
                continue
            own = [row for row in rows if row["rank"] == rank and row["attempt"] in attempts[len(earlier) :]]
            if isinstance(job, StreamJob):  # a row that turns out to end its pass is taken back, and written anew
                own = [row for row, _ in itertools.groupby(own)]
            notes = job.notes(rank)
            if job.launch in wiped:
                notes = [row for row in notes if row in _as_noted(own)]
            # A rank can die between the journal and its note.
            assert len(own) - len(notes) in (0, 1), f"launch {job.launch}, rank {rank}: batches lost or repeated"
            assert _as_noted(own[: len(notes)]) == _as_noted(notes)
        earlier = attempts
    return {
        "launches": len(jobs),
        "launches that read ahead unasked": sum(getattr(job, "reader", "direct") != "direct" for job in jobs),
        "launches that accumulate unasked": sum(isinstance(job, ClockJob) and job.accumulate > 1 for job in jobs),
        "epochs": jobs[0].epochs,
        "changes of the data": sum(attempt.change is not None for attempt in run.attempts),
        "batches in histories": len(noted),
        "batches rolled back": len(rows) + missing - len(noted),
        **({"batches in named gaps": missing} if wiped else {}),
        "samples in histories": sum(len(row["indices"]) for row in noted),
        "finished files": jobs[0].count_files(),
        **own_figures,
    }


def _as_noted(rows):
    return [{name: row[name] for name in NOTED} for row in rows]


def _check_epochs(job, history):
    sampler = DistributedSampler(range(job.size), 1, 0)
    epochs = [(epoch, list(group)) for epoch, group in itertools.groupby(history, lambda rows: rows[0]["epoch"])]
    assert [epoch for epoch, _ in epochs] == list(range(job.epochs)), "an epoch was lost or repeated"
    for epoch, group in epochs:
        sampler.set_epoch(epoch)
        dealt = [i for rows in group for turn in zip(*(row["indices"] for row in rows), strict=True) for i in turn]
        padding = sum(row["padding"] for row in group[-1])
        assert padding < len(group[-1]), f"epoch {epoch} has too much padding"
        assert dealt[: len(dealt) - padding] == list(sampler), f"epoch {epoch} does not have each sample once, in order"


def _check_epochs_by_keys(jobs, behind, run):
    received, last, keys = defaultdict(list), {}, []
    for turn, (number, count) in enumerate(behind):
        job = jobs[number]
        rows = by_step(row for rank in range(len(job.nodes)) for row in job.notes(rank)[:count])
        keys += [job.keys[index] for row in rows for index in row["indices"]]
        for row in rows:
            received[row["epoch"]] += [
                job.keys[index] for index in row["indices"][: len(row["indices"]) - row["padding"]]
            ]
            last[row["epoch"]] = turn
    assert list(received) == list(range(jobs[0].epochs)), "an epoch was lost or repeated"
    assert run.samples()["key"].to_pylist() == keys, "the record has other keys than the loops received"
    for epoch, some in received.items():
        assert len(some) == len(set(some)), f"epoch {epoch} has a sample twice"
        # The next launch's data is the epoch's last if that left nothing of it.
        datasets = [jobs[number].keys for number, _ in behind[last[epoch] : last[epoch] + 2]]
        assert any(set(some) >= set(dataset) for dataset in datasets), f"epoch {epoch} lacks samples"
    assert set(run.coverage()["missed"].to_pylist()) == {0}


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="make chaos", description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="go on until so many kills have landed (200)")
    parser.add_argument("--seed", type=int, default=0, help="the first round's seed; each round takes the next (0)")
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--streams", action="store_true", help="train on streams instead of map-style data")
    kind.add_argument("--mixtures", action="store_true", help="train on a mixture that each launch changes")
    kind.add_argument("--bucket", action="store_true", help="record to a bucket, with outages and lost disks")
    kind.add_argument("--watched", action="store_true", help="kill jobs that are recorded as by `ledger run`")
    options = parser.parse_args(arguments)
    from tests.helpers import bucket_soak, watched_soak  # the first builds on this module

    if options.watched:
        _soak(options, watched_soak.play, watched_soak.check)
        return
    in_a_folder = partial(play, streams=options.streams, mixtures=options.mixtures)
    with bucket_soak.rounds() if options.bucket else nullcontext(in_a_folder) as play_round:
        _soak(options, play_round, check)


def _soak(options, play_round, check):
    totals, began = Counter(), time.monotonic()
    for seed in itertools.count(options.seed):
        if totals["kills"] >= options.kills:
            break
        home = Path(tempfile.mkdtemp(prefix="ledger-chaos-"))
        try:
            kills = min(KILLS_A_ROUND, options.kills - totals["kills"])
            *outcome, figures = play_round(home, seed, kills)
            totals.update(figures)
            totals.update(check(*outcome))
        except BaseException:
            print(f"The round with seed {seed} failed. Its files are in {home}.", file=sys.stderr)
            raise
        shutil.rmtree(home)
        print(f"seed {seed}: sound; {totals['kills']} of {options.kills} kills", flush=True)
    for name, value in sorted(totals.items()):
        print(f"{name:<40}{value:>9,}")
    but = " outside the gaps that verify names" * options.bucket
    print(f"Nothing was lost or repeated{but}, in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    # By its own name, so that the ranks can import what they are to run.
    from tests.helpers import soak

    soak.main()
