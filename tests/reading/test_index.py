"""`ledger index`: the answers are those of a scan, whatever has happened to the run or the index since."""

import shutil
import warnings

import numpy as np
import pytest
from torch.utils.data import DataLoader

import ledger
from ledger.format.tables import BATCHES
from ledger.reading import indexing
from tests.helpers import streams
from tests.helpers.reading_runs import KEYS, SIZE, copy_of, flip_bit, killed_after, plain_loader, train
from tests.helpers.reading_runs import story as story


@pytest.fixture(autouse=True)
def small_lookups(monkeypatch):
    """So that a small run has several, each with several blocks."""
    monkeypatch.setattr(indexing, "_BLOCK", 8)
    monkeypatch.setattr(indexing, "_FULL", 64)


def answers(path, samples, attempt=None):
    run = ledger.open(path, attempt)
    each = [run.find(sample, superseded=superseded) for sample in samples for superseded in (False, True)]
    return [table.to_pylist() for table in (*each, run.find(samples), run.samples(step=run.steps[-1]))]


def files_read(path, sample):
    run, read = ledger.open(path), set()
    run._history.snapshot.on_open = lambda table, file: table is BATCHES and read.add(file.number)
    assert len(run.find(sample))
    return read


def test_each_sample_by_index_and_key_in_each_history(story, tmp_path, command):
    path, samples = copy_of(story.path, tmp_path), [*range(0, SIZE, 7), *KEYS[3::11], "096.png"]
    command("index", path)
    assert len(list(path.glob("index/v1-batches-*"))) > 1 < len(list(path.glob("index/v1-keys*")))
    for attempt in 0, 1:
        assert answers(path, samples, attempt) == answers(story.path, samples, attempt)
    assert command("verify", path).out.startswith("No problems")


def test_only_what_is_newer_is_read(run, command):
    state = None
    for number in range(7):
        with ledger.record(plain_loader(), run, keys=KEYS) as loader:
            if state:
                loader.load_state_dict(state)
            list(loader)
            state = loader.state_dict()
        if number == 4:
            assert command("index", run, "--json").json["read"] == 6
    for file in run.glob("keys/*.arrow"):
        file.write_bytes(b"not to be read")
    assert files_read(run, KEYS[5]) == {4, 5, 6}
    assert ledger.open(run).find(KEYS[5])["epoch"].to_pylist() == list(range(7))
    assert [command("index", run, "--json").json["read"] for _ in range(2)] == [2, 0]
    assert files_read(run, 5) == {6}


def test_recorded_keys_of_packs(run, tmp_path, command):
    with ledger.record(DataLoader(streams.Packs(), 3, collate_fn=list), run) as loader:
        list(loader), list(loader)
    keys = [*ledger.open(run).seen()["key"].to_pylist()[::5], "never"]
    scanned = answers(run, keys)
    command("index", run)
    assert answers(run, keys) == scanned


def test_rows_that_are_sealed_after_it_was_built_come_once(run, command):
    killed_after(60, run)
    scanned = answers(run, [1, 2, 3])
    opened = ledger.open(run)
    for step in "index", "recover", "index":
        command(step, run)
        assert answers(run, [1, 2, 3]) == scanned
    assert opened.find(1).to_pylist() == scanned[0]


def test_a_damaged_or_foreign_lookup_is_named_passed_over_and_built_again(story, tmp_path, command):
    path, scanned = copy_of(story.path, tmp_path), answers(story.path, [*range(SIZE), *KEYS][::9])
    command("index", path)
    for file in path.glob("index/*.lookup"):
        for at in np.linspace(0, file.stat().st_size - 1, 6, dtype=int):
            flip_bit(file, at)
            assert file.name in ledger.open(path).verify()[0]
            with warnings.catch_warnings(action="ignore"):
                assert ledger.open(path).find([*range(SIZE), *KEYS][::9]).to_pylist() == scanned[-2]
            flip_bit(file, at)
    train(tmp_path / "other")
    command("index", tmp_path / "other")
    shutil.copytree(tmp_path / "other/index", path / "index", dirs_exist_ok=True)
    flip_bit(max(path.glob("index/v1-keys*")), 0)
    assert "Run `ledger index`" in command("find", path, 3).err
    command("index", path)
    assert ledger.open(path).verify() == []


def test_a_lookup_that_is_replaced_under_a_reader(story, tmp_path, command):
    path = copy_of(story.path, tmp_path)
    command("index", path)
    opened = ledger.open(path)
    before = opened.find(KEYS[3])
    shutil.rmtree(path / "index")
    assert opened.find(KEYS[3]) == before


def test_a_gap_is_still_warned_of_until_it_is_filled(run, tmp_path, command):
    state = None
    for _ in range(4):
        with ledger.record(plain_loader(), run) as loader:
            if state:
                loader.load_state_dict(state)
            list(loader)
            state = loader.state_dict()
    lost = sorted(run.glob("batches/*.arrow"))[1]
    lost.rename(tmp_path / lost.name)
    (run / "manifest.txt").unlink()
    command("index", run)
    assert "no record of steps 25 to 49" in command("find", run, 3).err
    (tmp_path / lost.name).rename(lost)
    assert ledger.open(run).find(3)["epoch"].to_pylist() == [0, 1, 2, 3]


def test_in_a_bucket(url, command):
    train(url, epochs=2, keys=KEYS)
    scanned = answers(url, [3, KEYS[90]])
    assert [command("index", url, "--json").json["read"] > 0 for _ in range(2)] == [True, False]
    assert answers(url, [3, KEYS[90]]) == scanned
    with pytest.warns(ledger.LedgerWarning, match="starts again"):
        train(url, keys=KEYS)
    assert ledger.open(url).verify() == []
    assert command("index", url, "--json").json["read"] == 1
