"""What a dead job leaves on its nodes: gathered by the next attempt, sealed by `recover`, or lost and named."""

import shutil
from dataclasses import replace

import pytest

import ledger
from ledger.cli import main
from ledger.recording.recovery import recover
from tests.helpers.fault_jobs import NOTED, Job, crash, files_in, finish, journals_in, recorded

LAST_STEP, SAVED_STEP = 7, 5


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("crashed"), nodes=(0, 1, 1))
    crash(job, LAST_STEP)
    assert job.all_notes() == job.expected()[: 3 * (LAST_STEP + 1)]
    return job


@pytest.fixture
def job(original, tmp_path):
    """Three ranks on two nodes, all killed. Rank 0's disk has none of the others' batches."""
    return copy(original, tmp_path / "job")


def copy(job, home):
    return replace(job, home=shutil.copytree(job.home, home))


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 4
    file.write_bytes(data)


def test_the_next_attempt_gathers_what_is_left_on_each_node(job):
    finish(job.next())
    assert recorded(job.run) == job.expected()
    assert ledger.open(job.run, 0).batches().select(NOTED).to_pylist() == job.all_notes()
    assert not journals_in(job.home)


def test_a_node_that_comes_back_later_brings_its_journals_with_fewer_ranks(job):
    alone = job.next(nodes=(0,), epochs=1)
    finish(alone)
    assert len(ledger.open(job.run).verify()) == 2
    finish(alone.next(nodes=(0, 1), epochs=2))
    assert ledger.open(job.run).verify() == []
    assert recorded(job.run, step=range(SAVED_STEP)) == job.expected()[: 3 * SAVED_STEP]
    assert not journals_in(job.home)


def test_a_lost_node_leaves_a_named_gap_that_its_journal_mends(job):
    resumed = job.next(nodes=(0, 2, 2))
    finish(resumed)
    assert resumed.all_notes() == job.expected()[3 * SAVED_STEP :]
    problems = ledger.open(job.run).verify()
    assert len(problems) == 2
    for rank, problem in enumerate(problems, 1):
        assert f"rank {rank} has no record of steps 0 to {SAVED_STEP - 1}" in problem

    def replayed(**options):
        with ledger.replay(job.plain(0), job.run, **options) as loader:
            return list(loader.forever())

    batches = [row["indices"] for row in job.expected()]
    with pytest.raises(ledger.LedgerError, match=r"cannot cross a gap.*rank 1.*ledger recover"):
        replayed()
    assert replayed(start=SAVED_STEP) == batches[3 * SAVED_STEP :]
    assert replayed(ranks=0) == batches[::3]
    assert recover(job.run, [job.directory(1)]).batches == 2 * (LAST_STEP + 1)
    assert ledger.open(job.run).verify() == []
    assert recorded(job.run) == job.expected()
    assert replayed() == batches


@pytest.mark.parametrize("given", ["run", "journal folder", "loose files", "twice"])
def test_recover_seals_each_batch_once_and_leaves_the_copies_alone(job, given):
    node = job.directory(1)
    folders = {
        "run": [node],
        "journal folder": [node / "journal"],
        "loose files": [shutil.copytree(node / "journal", job.home / "rescued")],
        "twice": [node, job.home / "rescued", job.run],
    }[given]
    before = files_in(node)
    sealed = recover(job.run, folders)
    assert (sealed.batches, sealed.problems) == (len(job.all_notes()), [])
    assert recorded(job.run, superseded=True) == job.all_notes()
    assert not journals_in(job.run)
    assert files_in(node) == before
    after = files_in(job.run)
    assert recover(job.run, folders).files == []
    assert files_in(job.run) == after


def test_a_journal_that_was_recovered_is_not_gathered_again(job):
    recover(job.run, [job.directory(1)])
    finish(job.next())
    assert len(recorded(job.run, superseded=True)) == len(job.expected()) + 3 * (LAST_STEP + 1 - SAVED_STEP)
    assert recorded(job.run) == job.expected()
    assert not journals_in(job.home)


def test_journals_may_come_in_any_order_and_in_part(job):
    files = journals_in(job.directory(1))
    assert len(files) > 4
    for number, file in enumerate([*files[::-2], *files]):
        folder = job.home / f"part-{number}"
        folder.mkdir()
        data = file.read_bytes()
        for end in len(data) // 2, len(data):
            (folder / file.name).write_bytes(data[:end])
            assert recover(job.run, [folder]).problems == []
    assert recorded(job.run, superseded=True) == job.all_notes()
    assert ledger.open(job.run).metrics()["value"].to_pylist() == [sum(row["indices"]) for row in job.all_notes()]


def test_a_damaged_copy_gives_what_is_sound_and_a_sound_one_the_rest(job):
    damaged = shutil.copytree(job.directory(1), job.home / "damaged")
    file = journals_in(damaged)[0]
    flip(file, 400)
    (problem,) = recover(job.run, [damaged]).problems
    assert f"{file} is damaged" in problem
    rows = recorded(job.run)
    assert rows == [row for row in job.all_notes() if row in rows] != job.all_notes()
    assert any("rank 1 has no record" in problem for problem in ledger.open(job.run).verify())
    assert recover(job.run, [job.directory(1)]).problems == []
    assert recorded(job.run, superseded=True) == job.all_notes()


def test_a_damaged_journal_of_the_run_is_set_aside_and_never_removed(job):
    sound = shutil.copytree(job.run / "journal", job.home / "sound")
    file = journals_in(job.run)[0]
    flip(file, 400)
    damaged = file.read_bytes()
    with pytest.warns(ledger.LedgerWarning, match=file.name):
        ledger.open(job.run)
    (problem,) = recover(job.run, [job.directory(1)]).problems
    assert file.name in problem
    (kept,) = job.run.rglob("*.damaged")
    assert kept.read_bytes() == damaged
    assert any(kept.name in problem for problem in ledger.open(job.run).verify())
    recover(job.run, [sound])
    assert recorded(job.run, superseded=True) == job.all_notes()


def test_recover_refuses_what_is_not_of_this_run_and_changes_nothing(job, tmp_path):
    other = Job(tmp_path, nodes=(0, 1))
    crash(other, 2)
    (tmp_path / "empty").mkdir()
    loose = shutil.copytree(other.directory(1) / "journal", tmp_path / "loose")
    before = files_in(tmp_path)
    for run, folder, message in [
        (job.run, other.directory(1), "belongs to run"),
        (job.run, loose, "journal of another run"),
        (job.run, tmp_path / "empty", "holds no journals"),
        (job.run, tmp_path / "absent", "not a directory"),
        (job.directory(1), job.run, "not rank 0's directory"),
        (tmp_path / "empty", job.directory(1), "not a run"),
    ]:
        with pytest.raises(ledger.LedgerError, match=message):
            recover(run, [job.directory(1), folder])
        assert files_in(tmp_path) == before


def test_recover_refuses_the_journals_of_a_copy_that_went_its_own_way(job, tmp_path):
    fork = copy(job, tmp_path / "fork")
    crash(fork.next(nodes=(0, 2), batch_size=3), LAST_STEP)
    before = files_in(job.run)
    with pytest.raises(ledger.LedgerError, match="attempt 1"):
        recover(job.run, [fork.directory(2)])
    assert files_in(job.run) == before
    crash(job.next(nodes=(0, 2)), LAST_STEP)
    before = files_in(job.run)
    for folder in fork.run, fork.directory(2):  # both runs now have an attempt 1
        with pytest.raises(ledger.LedgerError):
            recover(job.run, [folder])
        assert files_in(job.run) == before


def test_the_command_recovers(job, capsys):
    with pytest.raises(SystemExit) as ended:
        main(["recover", str(job.run), str(job.directory(1))])
    assert ended.value.code == 0
    assert f"{len(job.all_notes())} batches" in capsys.readouterr().out
    assert recorded(job.run) == job.all_notes()
