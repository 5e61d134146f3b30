"""Ranges and patterns in `find` and `seen`. The oracles are slices and `fnmatch`."""

import itertools
from fnmatch import fnmatchcase

import pytest
from torch.utils.data import DataLoader

import ledger
from ledger import LedgerError, LedgerWarning, ShuffleSampler
from ledger.reading.queries import patterns

KEYS = [f"{folder}/{number}.png" for folder in ("cats", "dogs (old)") for number in range(12)]
KEYS += ["3:17", "page?id=1", "page-id=1", "two\nlines.png"]


@pytest.fixture(scope="module", params=["listed", "recorded"])
def keyed(request, tmp_path_factory):
    path = tmp_path_factory.mktemp(request.param) / "run"
    naming = {"keys": KEYS} if request.param == "listed" else {"key_of": "name"}
    with ledger.record(DataLoader([{"name": key} for key in KEYS], 4), path, **naming) as loader:
        list(loader)
    return path


@pytest.mark.parametrize("pattern", ["cats/*", "*/1?.png", "dogs (old)/?.*", "*.png", "*", "page?id=?"])
def test_a_pattern_names_the_keys_that_match(keyed, command, pattern):
    expected = [key for key in KEYS if fnmatchcase(key, pattern)]
    assert ledger.open(keyed).find(pattern)["key"].to_pylist() == expected
    assert sorted(row["key"] for row in command("seen", keyed, pattern, "--json").json) == sorted(expected)


def test_a_key_wins_over_its_reading_as_a_range_or_a_pattern(keyed, command):
    def found(*words):
        return [row["key"] for row in command("find", keyed, *words, "--json").json]

    assert found("3:17", "page?id=1") == ["3:17", "page?id=1"]
    assert found("3:16") == KEYS[3:16]
    assert found(":2", "26:") == KEYS[:2] + KEYS[26:]
    assert ledger.open(keyed).find([range(0, 9, 4), "cats/1?.png"])["index"].to_pylist() == [0, 4, 8, 10, 11]
    assert "empty" in command("find", keyed, "9:3", status=2).err
    with pytest.raises(LedgerError, match="no index"):
        ledger.open(keyed).find(range(10**15))


def test_a_pattern_that_matches_nothing_says_so(keyed):
    is_listed = "listed" in keyed.parent.name
    with pytest.raises(LedgerError, match="matches") if is_listed else pytest.warns(LedgerWarning, match="matches"):
        assert not len(ledger.open(keyed).find("birds/*"))


def test_a_huge_range_names_what_was_received(run, command, monkeypatch):
    data = range(9 * 10**9)
    with ledger.record(DataLoader(data, 8, sampler=ShuffleSampler(data, 1, 0)), run) as loader:
        had = [int(index) for batch in itertools.islice(loader, 10) for index in batch]
    for numbers in range(10**9, 5 * 10**9), range(8 * 10**9, 0, -3):
        assert ledger.open(run).find(numbers)["index"].to_pylist() == [index for index in had if index in numbers]
    assert sum(row["times"] for row in command("seen", run, "0:", "--json").json) == len(had)
    monkeypatch.setattr(patterns, "_MOST_NAMED", 50)
    assert "ledger export" in command("find", run, "0:", status=2).err
