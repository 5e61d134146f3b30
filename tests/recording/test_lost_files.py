"""Whatever becomes of a run's files, the next launch resumes from its checkpoint."""

import itertools
import json
import shutil
import time
import warnings

import pytest
from torch.utils.data import DataLoader

import ledger
from ledger.format.documents import VERSION
from ledger.recording.options import OPTIONS
from tests.helpers import fault_jobs, streams
from tests.helpers.fault_jobs import Job, crash, die, finish, recorded, steps, together
from tests.helpers.loops import told
from tests.released import jobs

KEYS = [f"{index}.png" for index in range(100)]


class Backwards:
    """It splits itself, so a resume compares its order with the record."""

    rank, num_replicas = 0, 1

    def __len__(self):
        return len(KEYS)

    def __iter__(self):
        return reversed(range(len(KEYS)))


LOADERS = {
    "shuffled": lambda: (DataLoader(range(100), 4, shuffle=True, collate_fn=list), {"keys": KEYS, "exclude": [5]}),
    "own sampler": lambda: (DataLoader(range(100), 4, sampler=Backwards(), collate_fn=list), {}),
    "stream": lambda: (streams.Job(noisy=False).loader(), {}),
}


def train(kind, path, state, count):
    plain, options = LOADERS[kind]()
    with ledger.record(plain, path, seed=0, **options) as loader:
        if state is not None:
            loader.load_state_dict(state)
        return list(itertools.islice(loader.forever(), count)), loader.state_dict()


@pytest.mark.parametrize("kept", [0.5, None], ids=["cut short", "removed"])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_resume_needs_none_of_the_files(run, tmp_path, kind, kept):
    state = train(kind, run, train(kind, run, None, 5)[1], 5)[1]
    expected = train(kind, tmp_path / "unbroken", None, 15)[0][10:]
    for number, path in enumerate(path for path in run.rglob("*") if path.is_file() and path.suffix != ".lock"):
        file = shutil.copytree(run, copy := tmp_path / str(number)) / path.relative_to(run)
        file.unlink() if kept is None else file.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
        with told():
            first, later = train(kind, copy, state, 3)
            assert first + train(kind, copy, later, 2)[0] == expected, file
            assert ledger.open(copy).batches(step=range(10, 15))["step"].to_pylist() == list(range(10, 15)), file


def test_a_history_is_whole_again_once_its_parent_is_restored(run):
    state = train("shuffled", run, None, 5)[1]
    sound = (parent := run / "attempts/000000.json").read_bytes()
    parent.write_bytes(sound[:100])
    train("shuffled", run, state, 5)
    with pytest.warns(ledger.LedgerWarning, match=r"lacks the steps before 5: .*000000\.json is damaged"):
        assert ledger.open(run).steps == range(5, 10)
    parent.write_bytes(sound)
    assert (ledger.open(run).steps, ledger.open(run).verify()) == (range(10), [])


def test_a_file_of_the_users_own_is_not_replaced(run):
    run.mkdir()
    (run / "ledger.json").write_text(json.dumps({"accounts": []}))
    with pytest.raises(ledger.LedgerError, match="not a ledger's file"):
        train("shuffled", run, None, 1)
    assert json.loads((run / "ledger.json").read_text()) == {"accounts": []}


def lose_the_run(rank, job, removed_at, dies_at):
    warnings.simplefilter("ignore", ledger.LedgerWarning)
    pytest.MonkeyPatch().setattr(OPTIONS, "send_seconds", 0.01)
    for current in steps(rank, job, job.record(rank)):
        together()
        if current.step == removed_at and rank == 0:
            shutil.rmtree(job.run, ignore_errors=True)
        time.sleep(0.03)
        if current.step == dies_at:
            together()
            die()


def go_on(rank, job):
    warnings.simplefilter("ignore", ledger.LedgerWarning)
    fault_jobs.train(rank, job)


@pytest.mark.parametrize("nodes", [(0,), (0, 0), (0, 1)])
@pytest.mark.parametrize("dies_at", [12, 20])
def test_a_run_that_is_removed_in_mid_job(tmp_path, nodes, dies_at):
    crash(first := Job(tmp_path, nodes=nodes), 6)
    with fault_jobs.launch(second := first.next(), lose_the_run, 12, dies_at) as ranks:
        ranks.results(may_die=True)
    finish(third := second.next(), go_on)
    resumed_at = 10 if dies_at == 12 else 20
    assert third.all_notes() == [row for row in third.expected() if row["step"] >= resumed_at]
    with told():
        since = 5 if dies_at == 20 else resumed_at  # a job that goes on writes its own attempt again
        assert recorded(third.run, step=range(since, 99)) == [row for row in third.expected() if row["step"] >= since]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_run_that_is_removed_after_the_last_batch_stays_away(run, is_replaced):
    with ledger.record(DataLoader(range(8), 4), run, local=True) as loader:
        list(loader)
        shutil.rmtree(run)
        time.sleep(0.7)
        if is_replaced:
            crash(other := Job(run.parent, nodes=(0,)), 3)
            other.run.rename(run)
        files = fault_jobs.files_in(run)
    assert (run.exists(), fault_jobs.files_in(run)) == (is_replaced, files)


def test_a_launch_marks_an_older_run_with_the_present_version(run):
    shutil.copytree(jobs.HERE / "0.1.0" / "run", run)
    before = json.loads((run / "ledger.json").read_text())
    ledger.record(DataLoader(range(8), 4), run, local=True).close()
    assert (before["version"], json.loads((run / "ledger.json").read_text())) == (1, before | {"version": VERSION})
