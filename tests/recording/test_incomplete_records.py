"""Records that lack something say so, and a run goes on when rank 0's node is lost."""

import shutil
import time
import warnings
from dataclasses import replace

import pytest

import ledger
from ledger.cli import main
from ledger.format.directory import RunDirectory
from ledger.format.reach import read_reach
from ledger.recording.options import OPTIONS
from ledger.recording.recovery import recover
from tests.helpers.fault_jobs import (
    Job,
    be_refused,
    crash,
    finish,
    hold_back_the_gather,
    launch,
    recorded,
    shrink,
    steps,
    together,
    wait_until,
)
from tests.helpers.loops import plain, refusal


def stop_early(rank, job, last_steps):
    warnings.simplefilter("ignore")
    shrink()
    loader = job.record(rank)
    for _ in loader.forever():
        if loader.step > last_steps[rank]:
            break
    loader.close(timeout=60)


@pytest.mark.parametrize(("last_steps", "gap"), [((20, 5), "rank 1 has no record of steps 6 to 20"), ((20, 19), None)])
def test_a_tail_that_is_missing_from_a_closed_run_is_a_gap(tmp_path, last_steps, gap, capsys):
    job = Job(tmp_path, nodes=(0, 1))
    finish(job, stop_early, last_steps)
    run = ledger.open(job.run)
    assert [gap in problem for problem in run.verify()] == [True] * bool(gap)
    for question in (run.seen, run.coverage, lambda: run.find(3)) if gap else ():
        with pytest.warns(ledger.LedgerWarning, match=f"incomplete record: {gap}"):
            question()
    assert run.seen(6).sum() == 6 * 8
    with pytest.raises(SystemExit):
        main(["step", str(job.run), "20"])
    assert "rank 1 has no record of step 20" in capsys.readouterr().err


def train_unheard(rank, job, moments):
    pytest.MonkeyPatch().setattr(OPTIONS, "last_moments_seconds", moments)
    pytest.MonkeyPatch().setattr(OPTIONS, "send_seconds", 0.005)
    if rank:
        hold_back_the_gather()
    list(steps(rank, job, job.record(rank)))
    together()
    if rank == 0:
        wait_until(lambda: moments > 1 or read_reach(RunDirectory.open(job.run), 0) == 25)
        (job.home / "trained").touch()
    time.sleep(600)


@pytest.mark.parametrize(("moments", "is_gap"), [(0.05, True), (600, False)])
def test_only_the_last_moments_of_a_live_or_crashed_run_may_be_missing(tmp_path, moments, is_gap):
    job = Job(tmp_path, nodes=(0, 1))
    with launch(job, train_unheard, moments) as ranks:
        ranks.wait_for(lambda: (tmp_path / "trained").exists() or ranks.settled(0))
        live = ledger.open(job.run).verify()
        ranks.kill()
    assert live == ledger.open(job.run).verify()
    assert ["rank 1 has no record of steps 0 to 25" in problem for problem in live] == [True] * is_gap
    recover(job.run, [job.directory(1)])
    assert ledger.open(job.run).verify() == []


def gather_and_crash(rank, job, last_step):
    """Some is sealed, some is copied, and some is in the journals only."""
    shrink()
    loader = job.record(rank, keys=[f"{index}.png" for index in range(job.size)])
    for current in steps(rank, job, loader):
        if current.step == 14 and rank == 0:
            wait_until(lambda: list(job.run.glob("batches/*.arrow")))
        if current.step == last_step - 2:
            hold_back_the_gather()
        if current.step == last_step:
            together()
            job.notes_file(rank).with_suffix(".done").touch()
            time.sleep(600)


def take_over(rank, job):
    shrink()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ledger.LedgerWarning)
        with job.record(rank) as loader:
            list(steps(rank, job, loader))
    return [str(one.message) for one in caught]


@pytest.mark.parametrize("survivors", [(1,), (1, 2), (3, 2)], ids=["one", "two", "a new node as rank 0"])
@pytest.mark.parametrize("into_lost", [False, True])
def test_the_survivors_resume_and_the_two_parts_can_be_joined(tmp_path, survivors, into_lost):
    first = Job(tmp_path, nodes=(0, 1, 2), size=200)
    crash(first, 22, gather_and_crash)
    second = first.next(nodes=survivors)
    assert any("another node was rank 0" in message for message in finish(second, take_over)[0])
    new, lost = second.directory(survivors[0]), first.run
    run = ledger.open(new)
    assert [attempt.parent for attempt in run.attempts] == [None, 0]
    assert recorded(new, step=range(20, 999)) == second.all_notes()
    assert run.verify()
    assert all("There is a gap" in problem for problem in run.verify())
    target = lost if into_lost else new
    others = [path for node in range(4) if (path := first.directory(node)) != target and path.exists()]
    assert recover(target, others).problems == []
    assert recover(target, others).files == []
    run = ledger.open(target)
    assert run.verify() == []
    history = [row for row in first.all_notes() if row["step"] < 20] + second.all_notes()
    assert recorded(target) == history
    assert len(run.batches(superseded=True)) == len(first.all_notes() + second.all_notes())
    assert run.metrics()["value"].to_pylist() == [sum(row["indices"]) for row in history]
    assert (len(run.attempts[0].processes), run.find("7.png")["index"].to_pylist()[:1]) == (3, [7])


def test_parts_that_went_different_ways_are_not_joined(tmp_path):
    first = Job(tmp_path, nodes=(0, 1))
    crash(first, 7)
    saved = first.checkpoint.read_text()
    for node in 0, 1:
        first.checkpoint.write_text(saved)
        finish(first.next(nodes=(node,)), take_over)
    assert "each has an attempt 1 of its own" in refusal(recover, first.run, [first.directory(1)])
    assert ledger.open(first.directory(1)).attempt == ledger.open(first.run).attempt == 1


def test_a_node_that_has_only_journals_cannot_take_over(tmp_path):
    """Release 0.1.0 kept no copies of the attempts."""
    job = Job(tmp_path, nodes=(0, 1))
    crash(job, 7)
    shutil.rmtree(job.directory(1) / "attempts")
    finish(replace(job, nodes=(1,)), be_refused, "a journal of attempt 0.*use a new path")


def lag_behind(rank, job):
    shrink()
    pytest.MonkeyPatch().setattr(OPTIONS, "last_moments_seconds", 1.5)
    with job.record(rank) as loader:
        batches = iter(loader)
        for _ in range((10, 3)[rank]):
            next(batches)
        if rank == 0:
            wait_until(lambda: read_reach(RunDirectory.open(job.run), 0))
            problems = ledger.open(job.run).verify()
        together()
        list(batches)
    return None if rank else problems


def test_a_rank_that_is_only_slower_has_no_gap(tmp_path):
    assert finish(Job(tmp_path, nodes=(0, 1)), lag_behind)[0] == []


def test_a_damaged_note_of_the_reach_is_named_and_blocks_nothing(tmp_path):
    job = Job(tmp_path)
    finish(job)
    (job.run / "attempts/000000.reach.json").write_text("")
    (problem,) = ledger.open(job.run).verify()
    assert "000000.reach.json is damaged" in problem
    assert len(list(ledger.replay(job.plain(0), job.run, stop=3))) == 6


def test_a_run_that_was_opened_earlier_lacks_nothing_of_what_came_later(tmp_path):
    with ledger.record(plain(40), tmp_path) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        early = ledger.open(tmp_path)
        assert early.steps == range(2)
        list(batches)
    assert early.verify() == []
