"""Each thing that a release can put into a run or a state opens, resumes and replays as it did then."""

import json
import shutil
from dataclasses import fields
from types import SimpleNamespace

import pytest

import ledger
from ledger.format.attempts import Attempt
from ledger.format.states import State
from ledger.format.tables import TABLES
from ledger.recording.agent import recovering
from ledger.recording.recovery import recover
from tests.released import features, watched
from tests.released.features import BEFORE_SAVE, CASES
from tests.released.jobs import HERE

FROZEN = {f"{path.parents[1].name}/{path.stem}": path for path in sorted(HERE.glob("*/features/*.json"))}


def thaw(which, tmp_path):
    frozen = FROZEN[which]
    name, facts = frozen.stem, json.loads(frozen.read_text())
    if name == "table-rows":
        pytest.importorskip("datasets")
    path = shutil.copytree(frozen.with_suffix(""), tmp_path / name)
    if CASES[name].place == "two nodes":
        recover(path, [shutil.copytree(features.other_node(frozen.with_suffix("")), tmp_path / "other")])
    return SimpleNamespace(name=name, case=CASES[name], path=path, **facts)


@pytest.fixture(params=FROZEN)
def released(request, tmp_path):
    return thaw(request.param, tmp_path)


def on_ranks(crews, released, function, *args):
    if released.case.ranks == 1:
        return [function(0, released.name, *args)]
    return crews(released.case.ranks, function, released.name, *args)


def assert_answers(path, frozen):
    """A later release may add columns."""
    for name, rows in features.answers(path).items():
        assert [{key: row[key] for key in frozen[name][0]} for row in rows] == frozen[name], name
    assert ledger.open(path).verify() == []


def test_every_case_is_frozen():
    assert {path.stem for path in FROZEN.values()} == set(CASES)


UNRELEASED = set()
"""The fields and tables that no release has written yet. The next release's fixtures must have them."""


def test_every_table_and_field_is_frozen():
    def in_use(documents):
        return {name for document in documents for name, value in document.items() if value}

    attempts = [json.loads(path.read_text()) for path in HERE.glob("*/**/attempts/??????.json")]
    states = [
        json.loads(state["ledger"]) for path in FROZEN.values() for _, state in json.loads(path.read_text())["saves"]
    ]
    assert {field.name for field in fields(State)} - in_use(states) <= UNRELEASED
    assert {field.name for field in fields(Attempt)} - in_use(attempts) <= {"drop_last", *UNRELEASED}
    assert {table.name for table in TABLES} - UNRELEASED <= {path.parent.name for path in HERE.glob("*/**/*.arrow")}


def test_it_opens_whole_before_and_after_its_journals_are_sealed(released):
    for rank, history in enumerate(released.history):
        rows = ledger.open(released.path).batches(rank=rank).select(["epoch", "step", "batch", "rank", "indices"])
        assert [list(row.values()) for row in rows.to_pylist()] == [batch[:5] for batch in history]
    assert_answers(released.path, released.answers)
    assert recover(released.path).batches or released.case.place == "two nodes"
    assert_answers(released.path, released.answers)


@pytest.mark.parametrize("frozen", sorted(HERE.glob("*/watched")), ids=lambda path: path.parent.name)
def test_a_watched_run_opens_and_replays_before_and_after_its_journals_are_sealed(frozen, tmp_path):
    path, facts = shutil.copytree(frozen / "run", tmp_path / "run"), json.loads((frozen / "facts.json").read_text())
    for is_sealed in False, True:
        assert bool(list(path.glob("loose/*/journal/*"))) != is_sealed
        assert_answers(path, facts["answers"])
        assert [watched.replayed(path, rank) for rank in range(watched.RANKS)] == facts["fed"]
        assert len(ledger.open(path, checkpoint=frozen / watched.CHECKPOINT).steps) == len(facts["fed"][0]) // 2
        recovering.recover(path)


def test_each_state_resumes(crews, released):
    for done, state in released.saves:
        expected = [history[done:] for history in released.history]
        assert on_ranks(crews, released, features.resume, released.path, state, len(expected[0])) == expected


def test_it_replays(crews, released):
    first = BEFORE_SAVE if released.case.earlier else 0
    replayed = on_ranks(crews, released, features.replay, released.path, released.history[0][first][1])
    for batches, history in zip(replayed, released.history, strict=True):
        # A replay of a plain loader does not have the keys that were given to `record`.
        assert [batch[:5] + batch[6:] for batch in batches] == [batch[:5] + batch[6:] for batch in history[first:]]


@pytest.mark.parametrize("which", [which for which in FROZEN if which.endswith("/loaded-keys")])
def test_an_indexed_run_finds_its_samples(which, tmp_path):
    released = thaw(which, tmp_path)
    assert list(released.path.glob("index/*.lookup"))
    key = released.history[0][0][5][0]
    expected = [row["step"] for row in released.answers["samples"] if row["key"] == key]
    assert ledger.open(released.path).find(key)["step"].to_pylist() == expected


@pytest.mark.parametrize("which", [which for which in FROZEN if which.endswith("/bucket")])
def test_a_run_in_a_bucket_opens_there_and_is_written_to_again(which, tmp_path, store, url):
    released = thaw(which, tmp_path)
    assert_answers(store.upload(released.path, url), released.answers)
    assert recover(url).batches
    assert_answers(url, released.answers)
