"""SIGKILL at the points where a writer touches the disk. A first run lists them, and each chosen one gets a run."""

import itertools
import shutil
import signal
import warnings
from dataclasses import replace

import pytest

import ledger
from ledger.format.attempts import attempt_numbers
from ledger.format.storage import LocalStorage
from ledger.recording.collector import Collector
from ledger.recording.recovery import recover
from tests.helpers.fault_jobs import (
    NOTED,
    Job,
    crash,
    files_in,
    finish,
    journals_in,
    launch,
    note,
    recorded,
    resume,
    shrink,
    steps,
    wait_until,
)
from tests.helpers.kill_points import Trap, chosen
from tests.helpers.ranks import Ranks

pytestmark = pytest.mark.timeout(1800)  # for LEDGER_KILL_POINTS=all; each launch has a deadline of its own

SIZE = 21
EVERY_FILE = {"keys": [f"{index}.png" for index in range(SIZE)], "exclude": [3], "seed": 7}


def whole_file(folder):
    calls = "open", "write", "torn write", "fsync", "replace"
    return {f"{call} {folder}*.tmp" for call in calls}


def appends(place):
    return {f"{call} {place}" for call in ("open", "write", "torn write")}


SEALING = whole_file("batches/") | whole_file("metrics/") | appends("manifest.txt") | {"unlink journal/*.journal"}


def train_with_every_table(job, patch=None):
    """One rank. It peeks, skips and logs, and loads its state twice: before its first batch and after."""
    shrink(patch, file_bytes=1200)
    with warnings.catch_warnings(), job.record(0, local=True, **EVERY_FILE) as loader:
        resume(job, loader)
        for batch in itertools.islice(loader, 1):
            note(job, loader, batch)
        for current in steps(0, job, loader):
            if current.step == 2:
                loader.skip(1)
            elif current.step == 6 and patch is None:  # so that a sealing beside the loop is among the points
                wait_until(lambda: list(job.run.glob("batches/*.arrow")))


def trapped_alone(_rank, _init, job, fatal):
    trap = Trap(job.run, fatal)
    train_with_every_table(job)
    return trap.points


def trapped_once_saved(rank, init, job, fatal):
    """A sealing is due just before the first checkpoint, so the gather waits for that."""
    seal_if_due = Collector.seal_if_due
    Collector.seal_if_due = lambda self: job.checkpoint.exists() and seal_if_due(self)
    return trapped_alone(rank, init, job, fatal)


def trapped_rank(rank, job, victim, fatal):
    trap = Trap(job.directory(job.nodes[rank]), fatal if rank == victim else None)
    shrink()
    with job.record(rank) as loader:
        for _ in steps(rank, job, loader):
            pass
    return trap.points


def trapped_recovery(_rank, _init, job, fatal):
    trap = Trap(job.run, fatal)
    shrink(file_bytes=1200)
    recover(job.run, [job.directory(1)])
    return trap.points


def until_it_dies(ranks, victim=0):
    """The points that the victim passed, or None if it was killed. The others are killed after it."""
    with ranks:
        everyone = range(len(ranks.processes))
        ranks.wait_for(lambda: any(map(ranks.settled, everyone)))
        ranks.wait_for(lambda: ranks.settled(victim))
        if ranks.processes[victim].exitcode != -signal.SIGKILL:
            return ranks.results()[victim]
        ranks.kill()
    return None


def at_each_point(tmp_path, start, run_to, required, wanted=lambda point: True):
    """Yield a copy of the job `start` after each kill. Threads vary the count of later points, never the first."""

    def copy(name):
        return replace(start, home=shutil.copytree(start.home, tmp_path / name))

    points = run_to(copy("unharmed"), None)
    hit = set()
    for number, point in enumerate(chosen(list(filter(wanted, points)))):
        job = copy(str(number))
        if run_to(job, point) is None:
            hit.add(point.kind)
            print("killed at", point)
            yield job
        shutil.rmtree(job.home)
    assert required <= hit, required - hit


def assert_all_received_is_there_once(job, attempts_before):
    if not (job.run / "ledger.json").exists():
        assert job.all_notes() == []
        return
    run = ledger.open(job.run)
    assert run.verify() == []
    rows = run.batches(superseded=True).select(["attempt", *NOTED]).to_pylist()
    rows = sorted((row for row in rows if row["attempt"] >= attempts_before), key=lambda row: row["attempt"])
    for rank in range(len(job.nodes)):
        own, notes = [{name: row[name] for name in NOTED} for row in rows if row["rank"] == rank], job.notes(rank)
        assert own[: len(notes)] == notes
        assert len(own) <= len(notes) + 1


def answers(path):
    run = ledger.open(path)
    tables = run.batches(), run.metrics(), run.skips()
    return [table.drop_columns("attempt").to_pylist() for table in tables], run.excluded().tolist()


def assert_tidy(job, finished_before):
    assert ledger.open(job.run).verify() == []
    assert not journals_in(job.run)
    assert not list(job.run.rglob("*.tmp"))
    assert finished_before.items() <= files_in(job.run).items(), "a finished file changed"


def finished_files(job):
    return {path: data for path, data in files_in(job.run).items() if path.suffix == ".arrow"}


@pytest.fixture
def start(tmp_path):
    (tmp_path / "start").mkdir()
    return Job(tmp_path / "start", size=SIZE, save_every=2)


def kill_alone(job, point):
    return until_it_dies(Ranks(1, trapped_alone, job, point, join=False))


def check_one_rank(tmp_path, start, required, wanted=lambda point: True):
    undisturbed = replace(start, home=tmp_path / "undisturbed")
    undisturbed.home.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        train_with_every_table(undisturbed, patch)
    expected, before = answers(undisturbed.run), len(attempt_numbers(LocalStorage(start.run)))
    for job in at_each_point(tmp_path, start, kill_alone, required, wanted):
        assert_all_received_is_there_once(job, before)
        finished = finished_files(job)
        with pytest.MonkeyPatch.context() as patch:
            train_with_every_table(job.next(), patch)
        assert answers(job.run) == expected
        assert_tidy(job, finished)


def test_a_new_run_killed_at_each_point(tmp_path, start):
    folders = "", "attempts/", "keys/", "excluded/", "peeks/", "skips/"
    required = SEALING.union(appends("journal/*.journal"), *map(whole_file, folders), {"flock ledger.lock"})
    check_one_rank(tmp_path, replace(start, nodes=(0,)), required)


def test_a_resume_killed_at_each_point(tmp_path, start):
    """Its start-up seals what a crash left, and each of its two loads writes an attempt."""
    crashed = replace(start, nodes=(0,))
    assert until_it_dies(Ranks(1, trapped_once_saved, crashed, ("fsync", "batches/*.tmp", 1), join=False)) is None
    assert crashed.saved() is not None
    required = SEALING | whole_file("attempts/") | {"unlink batches/*.tmp"}
    check_one_rank(tmp_path, crashed.next(), required, lambda point: point.kind in required)


@pytest.mark.parametrize(
    ("victim", "nodes", "required"),
    [
        (0, (0, 1), appends("journal/gathered/*.journal") | {"fsync journal/gathered/*.journal"}),
        (0, (0, 0), {"unlink journal/gathered/*.journal", "replace batches/*.tmp", "write manifest.txt"}),
        (1, (0, 1), appends("journal/*.journal") | {"unlink journal/*.journal", "replace *.tmp", "flock ledger.lock"}),
        (1, (0, 0), {"torn write journal/*.journal", "unlink journal/*.journal"}),
    ],
    ids=["rank 0 copying", "rank 0 sealing", "rank 1 on its own disk", "rank 1 on a shared disk"],
)
def test_one_of_two_ranks_killed_at_each_point(tmp_path, start, victim, nodes, required):
    def run_to(job, point):
        return until_it_dies(launch(job, trapped_rank, victim, point), victim)

    start = replace(start, nodes=nodes, size=2 * SIZE - 1)
    for job in at_each_point(tmp_path, start, run_to, required, lambda point: point.kind in required):
        finished = finished_files(job)
        ledger.open(job.run).batches(superseded=True)
        finish(job.next())
        assert recorded(job.run) == job.expected()
        assert_tidy(job, finished)
        rows = ledger.open(job.run).batches(superseded=True).select(["attempt", *NOTED]).to_pylist()
        for rank in range(2):
            own = [{name: row[name] for name in NOTED} for row in rows if (row["attempt"], row["rank"]) == (0, rank)]
            assert own[: len(job.notes(rank))] == job.notes(rank)
            assert len(own) <= len(job.notes(rank)) + 1


def test_a_recovery_killed_at_each_point(tmp_path, start):
    start = replace(start, nodes=(0, 1), size=97)
    crash(start, last_step=7)

    def run_to(job, point):
        return until_it_dies(Ranks(1, trapped_recovery, job, point, join=False))

    for job in at_each_point(tmp_path, start, run_to, SEALING):
        so_far, finished = recorded(job.run), finished_files(job)
        assert so_far == [row for row in job.all_notes() if row["rank"] == 0 or row in so_far]
        assert recover(job.run, [job.directory(1)]).problems == []
        assert recorded(job.run, superseded=True) == job.all_notes() == job.expected()[:16]
        assert ledger.open(job.run).metrics()["value"].to_pylist() == [sum(row["indices"]) for row in job.all_notes()]
        assert_tidy(job, finished)
