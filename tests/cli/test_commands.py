"""The `ledger` command: its text, its JSON and its exit status."""

import csv
import json
import os
import pty
import socket
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import duckdb
import polars
import pyarrow as pa
import pyarrow.parquet
import pytest

import ledger
from tests.helpers.reading_runs import (
    HOSTILE_KEYS,
    KEYS,
    SIZE,
    as_samples,
    contents,
    copy_of,
    flip_bit,
    killed_after,
    log_series,
    plain_loader,
    train,
)
from tests.helpers.reading_runs import story as story

COMMAND = [sys.executable, "-m", "ledger"]


def test_summary(command, story):
    lines = command("summary", story.path).lines
    assert "Steps: 0 to 33, in the history of attempt 1" in lines
    assert any(line.startswith("0 0 to 33 20 to 33 2 4 1") for line in lines)
    assert "1 13 to 20 57 0 0 1 40 yes" in lines
    assert "20 skipped before it 10 40" in lines
    answer = command("summary", story.path, "--json").json
    assert answer["epochs"] == ledger.open(story.path).coverage().to_pylist()
    assert [attempt["kept"] for attempt in answer["attempts"]] == [
        {"start": 0, "stop": 20},
        {"start": 20, "stop": 34},
    ]
    assert answer["skips"] == [{"step": 20, "failed": False, "batches": 10, "samples": 40}]
    assert answer["metrics"] == ["loss", "lr"]


def test_summary_folds_epochs_that_are_alike_and_shows_exclusions(command, tmp_path):
    train(tmp_path, epochs=30, size=9, exclude=[4])
    assert "0 to 29 0 to 59 8 0 0 0 1 yes" in command("summary", tmp_path).lines
    assert command("step", tmp_path, 3).lines[0] == "Step 3, with indices excluded: 1"


def test_summary_lists_many_skips_in_the_order_of_their_steps(command, tmp_path):
    with ledger.record(plain_loader(3000, 1), tmp_path, seeding="off") as loader:
        for _ in loader:
            loader.skip(1)
    assert [skip["step"] for skip in command("summary", tmp_path, "--json").json["skips"]] == list(range(1, 1501))


def test_step(command, story):
    expected = [row for row in story.history if row["step"] == 20]
    answer = command("step", story.path, 20, "--json").json
    for batch, row in zip(answer["batches"], expected, strict=True):
        assert (batch["rank"], batch["indices"]) == (row["rank"], row["indices"])
        assert (batch["host"], batch["device"]) == (socket.gethostname(), "cpu")
        assert batch["keys"] == [KEYS[index] for index in row["indices"]]
    assert len(answer["skips"]) == 10
    text = command("step", story.path, 20, "--rank", 1, "--samples").out
    assert " ".join(map(str, expected[1]["indices"])) in text
    assert KEYS[expected[1]["indices"][0]] in text
    assert KEYS[expected[0]["indices"][0]] not in text
    assert "Skipped before this step" in text


def test_a_narrow_terminal_wraps_lists_and_cuts_no_value(command, story, tmp_path, monkeypatch):
    wide = command("spikes", story.path).lines
    (batch,) = train(tmp_path, batch_size=SIZE)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setenv("TERM", "dumb")
    assert command("spikes", story.path).lines == wide
    lines = command("step", tmp_path, 0).lines
    assert len(lines) > 6
    assert " ".join(lines).split()[-SIZE:] == list(map(str, batch["indices"]))


def test_find(command, story, tmp_path):
    expected = [row for row in as_samples(story.history) if row["index"] in (3, 42)]
    (tmp_path / "wanted.csv").write_bytes(b"\xef\xbb\xbfindex\r\n3\r\n\r\n42\r\n")
    for given in [3, 42], ["42,3"], [KEYS[42], 3], ["--file", tmp_path / "wanted.csv"]:
        assert command("find", story.path, *given, "--json").json == expected
    lines = command("find", story.path, 3, 42, "--limit", 1).lines
    assert lines[2:] == [
        "{epoch} {step} {batch} {rank} {index} no {key}".format(**expected[0]),
        f"... and {len(expected) - 1} more; --limit 0 shows all.",
    ]


def test_find_of_a_key_that_is_a_number_and_of_a_sample_never_received(command, tmp_path):
    train(tmp_path, size=4, keys=["3", "2", "1", "0"], exclude=[1])
    assert [row["index"] for row in command("find", tmp_path, 3, "--keys", "--json").json] == [0]
    assert command("find", tmp_path, 1).out.startswith("Never received")
    assert command("find", tmp_path, 1, "--json").json == []


def test_find_takes_a_key_that_is_a_url_letter_for_letter(command, tmp_path):
    keys = ["s3://data/clip", "s3://data/clip/", "s3://data//clip"]
    train(tmp_path, size=3, keys=keys)
    assert [command("find", tmp_path, key, "--json").json[0]["index"] for key in keys] == [0, 1, 2]


@pytest.mark.parametrize("stop", [5, 18])
def test_seen(command, story, stop):
    times = Counter(row["index"] for row in as_samples(story.history) if row["step"] < stop)
    seen = ["seen", story.path, "--stop", stop]
    assert command(*seen, "--json").json == {
        "stop": stop,
        "dataset_length": SIZE,
        "received": times.total(),
        "seen": len(times),
        "unseen": SIZE - len(times),
        "more_than_once": sum(count > 1 for count in times.values()),
    }
    assert f"Seen: {len(times)} of 97" in command(*seen).lines
    assert [row["times"] for row in command(*seen, *range(SIZE), "--json").json] == [times[n] for n in range(SIZE)]
    assert command(*seen, "--list", "seen").lines == list(map(str, sorted(times)))
    assert command(*seen, "--list", "unseen").lines == [str(n) for n in range(SIZE) if n not in times]


def test_spikes(command, story):
    answer = command("spikes", story.path, "--attempt", 0, "--json").json
    assert [(row["step"], row["rank"], row["sample_value"]) for row in answer] == [
        (17, 0, 60),
        (31, 1, "NaN"),
    ]
    assert answer[1]["key"] in command("spikes", story.path, "--attempt", 0).out
    assert command("spikes", story.path, "--name", "lr").lines[0] == "No spikes in lr."


def test_diff(command, story):
    both = "diff", story.path, story.path
    assert command(*both, "--json").json == {"difference": None, "values": []}
    assert command(*both, "--other-attempt", 0, "--step", ":20").out == "No difference.\n"
    text = command(*both, "--other-attempt", 0, status=1).out
    assert "part at step 20: the samples differ (1 only in attempt 1, 8 in attempt 0)" in text
    found = command(*both, "--attempt", 0, "--json", status=1).json["difference"]
    assert found["only_here"] == sorted(story.first[40]["indices"] + story.first[41]["indices"])


def test_diff_mentions_other_seeds(command, tmp_path):
    for seed in 1, 2:
        train(tmp_path / str(seed), seed=seed)
    assert "seeds are 1 and 2" in command("diff", tmp_path / "1", tmp_path / "2").out


def test_verify(command, story, tmp_path):
    assert command("verify", story.path, "--json").json == {"problems": []}
    path = copy_of(story.path, tmp_path)
    flip_bit(file := min((path / "batches").iterdir()))
    assert file.name in command("verify", path, status=1).out
    assert file.name in command("summary", path, status=2).err
    command("export", path, tmp_path / "out.csv", status=2)
    assert os.listdir(tmp_path) == [path.name]


def test_recover(command, tmp_path):
    killed_after(6, tmp_path)
    before = ledger.open(tmp_path).batches()
    unsealed = 6 - sum(len(polars.read_ipc(file)) for file in tmp_path.glob("batches/*.arrow"))
    assert command("recover", tmp_path, "--json").json["batches"] == unsealed
    assert polars.read_ipc(tmp_path / "batches/*.arrow")["indices"].to_list() == before["indices"].to_pylist()
    assert command("recover", tmp_path).out == "Nothing was left to seal.\n"


def test_a_damaged_journal_is_one_warning(command, tmp_path):
    killed_after(6, tmp_path)
    flip_bit(max((tmp_path / "journal").glob("*.journal"), key=lambda file: file.stat().st_size))
    (line,) = command("summary", tmp_path).err.splitlines()
    assert line.startswith("warning: ")
    assert command("verify", tmp_path, status=1).err == ""


@pytest.mark.parametrize("rows", ["batches", "samples", "metrics", "skips"])
def test_export(command, story, tmp_path, rows):
    expected = getattr(ledger.open(story.path), rows)(step=range(18, 25), rank=1)
    for suffix in "parquet", "arrow", "csv":
        command("export", story.path, tmp_path / f"out.{suffix}", "--rows", rows, "--step", "18:25", "--rank", 1)
    assert len(expected)
    assert pa.parquet.read_table(tmp_path / "out.parquet").to_pylist() == expected.to_pylist()
    assert polars.read_ipc(tmp_path / "out.arrow").to_dicts() == expected.to_pylist()
    name = {"samples": "key", "metrics": "value"}.get(rows, "indices")
    column = "indices::BIGINT[]" if name == "indices" else name
    found = duckdb.sql(f"select {column} from '{tmp_path / 'out.csv'}'").fetchall()
    assert [value for (value,) in found] == expected[name].to_pylist()


def test_a_key_stays_text(command, tmp_path):
    run, out = tmp_path / "run", tmp_path / "out.csv"
    keys = log_series(run, [1.0] * 4, "[blink]\x07", HOSTILE_KEYS).samples()["key"].to_pylist()
    text = command("find", run, *range(8)).out + command("step", run, 0, "--samples").out + command("summary", run).out
    text += command("find", run, "\x1b[1m", status=2).err
    assert all(line.isprintable() for line in text.split("\n"))
    for literal in "[bold red]markup[/]", r"\x1b[2Jescape", r"[blink]\x07":
        assert literal in text
    command("export", run, out, "--rows", "samples")
    with open(out, newline="") as file:
        cells = [row["key"] for row in csv.DictReader(file)]
    assert cells == [f"'{key}" if key in HOSTILE_KEYS[:5] else key for key in keys]
    out.write_text(out.read_text().replace('"index"', '"number"'))
    assert ledger.read_indices(out) == keys


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("summary {tmp}", "is not a run"),
        ("summary {run} --attempt 7", "no attempt 7"),
        ("step {run} 34", "no step 34: the history of attempt 1 has steps 0 to 33"),
        ("step {run} 3 --rank 2", "no batch of rank 2"),
        ("find {run}", "Give the indices"),
        ("find {run} 97 --json", "no index 97"),
        ("find {run} --file {tmp}/absent", "Cannot read"),
        ("seen {run} 3 --list seen", "--list prints"),
        ("spikes {run} --threshold 0", "threshold must be"),
        ("diff {run} {run} --step 5-9", "--step takes"),
        ("export {run} {tmp}/out.xlsx", "names no format"),
        ("export {run} {tmp}/absent/out.csv", "Cannot write"),
        ("export {run} {run}/batches/all.arrow", "among the files of the run"),
        ("report {run} {run}/ledger.json", "among the files of the run"),
        ("report {run} {run}/ledger.lock", "among the files of the run"),
        ("export {run} {run}/subsets/picked.arrow", "among the files of the run"),
        ("report {run} {tmp}", "not a plain file"),
        ("report {run} {tmp}/out.html --name los", "no logged value"),
        ("recover {run} {tmp}/absent", "not a directory"),
    ],
)
def test_bad_input_is_one_message_and_changes_nothing(command, story, tmp_path, arguments, message):
    before = contents(story.path)
    result = command(*arguments.format(run=story.path, tmp=tmp_path).split(), status=2)
    (line,) = result.err.splitlines()
    assert message in line
    assert (result.out, os.listdir(tmp_path), contents(story.path)) == ("", [], before)


def test_a_run_without_batches(command, tmp_path):
    run = tmp_path / "run"
    ledger.record(plain_loader(), run, local=True).close()
    for arguments in (
        ["summary"],
        ["seen"],
        ["verify"],
        ["report", tmp_path / "a.html"],
        ["export", tmp_path / "a.csv"],
    ):
        assert command(arguments[0], run, *arguments[1:]).out
    assert "no batches yet" in command("step", run, 0, status=2).err


def test_the_command_never_imports_torch(story):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "summary", story.path],
        capture_output=True,
        text=True,
        timeout=120,
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "ledger.reading.queries.summary" in imported
    assert not imported & {"torch", "matplotlib", "pandas.core", "ledger.recording"}


def test_a_closed_pipe_is_quiet_and_keeps_the_status(story):
    reading, writing = os.pipe()
    os.close(reading)
    arguments = [*COMMAND, "diff", story.path, story.path, "--attempt", "0"]
    done = subprocess.run(arguments, stdout=writing, stderr=subprocess.PIPE, timeout=120)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, b"")


def test_progress_goes_to_a_terminal_and_stays_out_of_the_answer(story):
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, "seen", story.path, "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as job:
        os.close(theirs)
        shown = b""
        with suppress(OSError):
            while piece := os.read(ours, 4096):
                shown += piece
        os.close(ours)
        assert json.loads(job.communicate(timeout=120)[0])["seen"] == SIZE
    assert b"Reading batches" in shown
