"""Runs and states that releases wrote open, verify, resume and replay. Their folders are never written again."""

import json
import shutil

import pytest
from torch.utils.data import DataLoader

import ledger
from ledger.recording.recovery import recover
from tests.helpers.loops import Got, as_rows, recorded, take
from tests.released import jobs


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def release(request, tmp_path):
    folder = shutil.copytree(jobs.HERE / request.param, tmp_path / "release")
    return folder, json.loads((folder / "facts.json").read_text())


def batches(rows):
    return [Got(*row) for row in rows]


def test_the_run_opens_whole_before_and_after_its_journals_are_sealed(release):
    folder, facts = release
    history = batches(facts["history"])
    for sealed in False, True:
        assert bool(list(folder.glob("run/journal/*.journal"))) != sealed
        run = ledger.open(folder / "run")
        assert run.verify() == []
        assert recorded(folder / "run") == as_rows(history)
        assert [(one.parent, one.world_size) for one in run.attempts] == [(None, 2), (0, 3), (1, 2)]
        assert run.samples()["key"].to_pylist() == [jobs.KEYS[index] for one in history for index in one.indices]
        assert run.metrics("loss")["values"].to_pylist() == [[row[1] for row in one.content] for one in history]
        assert (run.skips()["step"].to_pylist(), run.excluded().tolist()) == ([2, 2, 2], [7])
        assert len(run.batches(superseded=True)) == 2 * 10 + 3 * 7 + 2 * 10
        recover(folder / "run")


def test_the_run_replays(release):
    folder, facts = release
    replayed = take(ledger.replay(DataLoader(jobs.Data()), folder / "run"), 999)
    assert [one._replace(ends_step=True) for one in replayed] == batches(facts["history"])


def test_the_state_resumes(crews, release):
    folder, facts = release
    expected = [batches(rank) for rank in facts["after_state"]]
    assert crews(2, jobs.resume, jobs.main_loader, folder / "run", facts["state"], len(expected[0])) == expected
    assert recorded(folder / "run") == as_rows(batches(facts["history"]))
    assert [one.parent for one in ledger.open(folder / "run").attempts] == [None, 0, 1, 2]


@pytest.mark.parametrize("name", jobs.SMALL)
def test_other_orders_resume_and_replay(release, name):
    folder, facts = release[0] / name, release[1]["small"][name]
    assert jobs.resume(0, jobs.SMALL[name], folder, facts["state"], 12) == batches(facts["after_state"])
    data = range(10**10) if name == "shuffled" else jobs.Data()
    assert take(ledger.replay(DataLoader(data), folder, attempt=0), 999) == batches(facts["history"])
