"""Every way in refuses an unusable path by its cause, and leaves nothing behind."""

import os

import pytest

import ledger
from ledger.cli import main
from tests.helpers.bad_paths import BAD_PATHS
from tests.helpers.loops import plain, refusal, train


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("good") / "run"
    train(0, path)
    return path


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("bad", "cause"), [*BAD_PATHS, pytest.param("\ud800", "its characters", id="surrogate")])
def test_the_library(good, bad, cause):
    assert cause in refusal(ledger.record, plain(), bad)
    assert cause in refusal(ledger.replay, plain(), bad)
    assert cause in refusal(ledger.replay, plain(), good, into=bad)
    assert cause in refusal(ledger.open, bad)
    assert cause in refusal(ledger.open(good).diff, bad)
    assert cause in refusal(ledger.read_indices, bad)
    assert os.listdir() == []


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # as outside pytest
@pytest.mark.parametrize(("bad", "cause"), BAD_PATHS)
def test_the_commands(good, bad, cause, capsys):
    alone = [[name, bad] for name in ("summary", "seen", "spikes", "verify", "report", "recover")]
    second = [[name, good, bad] for name in ("diff", "export", "report", "recover")]
    for arguments in *alone, *second, ["step", bad, 0], ["find", good, "--file", bad]:
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        (line,) = capsys.readouterr().err.splitlines()
        assert (ended.value.code, cause in line, len(line) < 300) == (2, True, True), line
    assert os.listdir() == []


def test_a_run_needs_room_for_the_names_of_its_files(tmp_path):
    def of_length(length):
        path = (str(tmp_path) + ("/" + "n" * 99) * 50)[:length]
        return path[:-1] + "n"

    limit = os.pathconf(tmp_path, "PC_PATH_MAX")
    assert "too long for the file system" in refusal(ledger.record, plain(), of_length(limit - 30))
    assert os.listdir() == []
    train(0, of_length(limit - 130))
    assert ledger.open(of_length(limit - 130)).steps == range(24)


def test_a_tilde_is_the_home_directory_or_a_name_that_exists(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    train(0, "~/run")
    assert ledger.open(tmp_path / "home/run").steps == range(24)
    (tmp_path / "~draft.txt").write_text("3\n")
    assert ledger.read_indices("~draft.txt") == [3]


def test_a_link_to_itself_and_a_removed_working_directory(tmp_path):
    os.symlink("loop", "loop")
    assert "symbolic links" in refusal(ledger.open, "loop")
    os.remove("loop")
    tmp_path.rmdir()
    assert "working directory" in refusal(ledger.open, "run")
