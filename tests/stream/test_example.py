"""examples/packed_stream.py, as a user runs it."""

import runpy
import sys
from pathlib import Path

import torch

import ledger
from tests.helpers.audited_jobs import findings

EXAMPLE = Path(__file__).parents[2] / "examples/packed_stream.py"


def test_it_is_killed_resumes_bit_for_bit_and_names_the_junk(tmp_path, monkeypatch, capsys, request, command):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    before, _, named = capsys.readouterr().out.partition("in training:\n")
    assert "Killed at step 50.\nResuming at step 40.\nThe weights are bit for bit" in before
    assert named.split()[0] == "part-2.jsonl:18"
    killed, unbroken = (ledger.open(f"runs/packed_stream/{name}") for name in ("killed", "unbroken"))
    assert findings(killed.path) == findings(unbroken.path) == []
    assert killed.batches(superseded=True).num_rows == 100
    columns = ["step", "key", "value"]
    assert killed.metrics(per_sample=True).select(columns) == unbroken.metrics(per_sample=True).select(columns)

    data = "--data", f"{EXAMPLE}:make_loader", "--tokenizer", "bytes"
    command("show", killed.path, "--step", "26", "--output", tmp_path / "samples.html", *data)
    command("report", killed.path, tmp_path / "report.html", *data)
    assert all("part-2.jsonl:18" in (tmp_path / name).read_text() for name in ("samples.html", "report.html"))
