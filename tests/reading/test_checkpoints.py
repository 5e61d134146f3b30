"""Queries for the history behind a checkpoint, and the statement that ties the two together."""

import base64
import gzip
import hashlib
import itertools
import json
import pickle
import zlib

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.utils.data import ConcatDataset, DataLoader

import ledger
from tests.helpers.audited_jobs import Stream
from tests.released.jobs import HERE

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:An epoch had")


def recorded(path, **options):
    return ledger.record(DataLoader(ConcatDataset([range(30), range(30, 40)]), 4, shuffle=True), path, **options)


@pytest.fixture
def job(run, tmp_path):
    """It saves at steps 2 and 5, goes back to the first, leaves the next batch's samples out, and goes on to step 7."""
    with recorded(run) as loader:
        batches = []
        for batch in itertools.islice(loader, 6):
            loader.log(loss=batch.float())
            batches.append(batch.tolist())
            torch.save(
                {"weight": torch.full((3,), loader.step), "data": loader.state_dict()}, tmp_path / f"{len(batches)}.pt"
            )
    with recorded(run, exclude=batches[2]) as loader:
        loader.load_state_dict(torch.load(tmp_path / "2.pt")["data"])
        later = [batch.tolist() for batch in itertools.islice(loader, 5)]
        torch.save({"weight": torch.ones(3), "data": loader.state_dict()}, tmp_path / "7.pt")
    return batches, later


def test_a_checkpoint_that_was_rolled_back_has_seen_its_own_samples(job, run, tmp_path, command):
    (batches, later), checkpoint = job, tmp_path / "5.pt"
    behind, sample = ledger.open(run, checkpoint=checkpoint), batches[2][0]
    assert (behind.attempt, behind.batches()["indices"].to_pylist()) == (0, batches[:5])
    assert (behind.seen()[sample], behind.metrics()["step"].to_pylist()) == (1, list(range(5)))
    assert behind.verify() == []
    assert ledger.open(run, checkpoint=tmp_path / "7.pt").batches()["indices"].to_pylist() == batches[:2] + later
    answer = command("seen", run, sample, "--checkpoint", checkpoint, "--json")
    assert (answer.json, answer.err) == ([{"index": sample, "times": 1}], "")
    assert command("step", run, "last", "--checkpoint", checkpoint, "--json").json["step"] == 4
    assert (
        "the history of the checkpoint has steps 0 to 4"
        in command("step", run, 5, "--checkpoint", checkpoint, status=2).err
    )


@pytest.mark.parametrize("words", ["summary", "find 3", "seen", "spikes", "worst", "verify", "audit", "step 1"])
def test_each_query_answers_as_for_a_run_that_ended_there(job, run, tmp_path, command, words):
    with recorded(tmp_path / "short", seed=ledger.open(run).attempts[0].seed) as loader:
        for batch in itertools.islice(loader, 5):
            loader.log(loss=batch.float())
    name, *rest = words.split()
    ours = command(name, run, *rest, "--checkpoint", tmp_path / "5.pt", "--json").json
    theirs = command(name, tmp_path / "short", *rest, "--json").json
    assert (
        (ours["epochs"], ours["steps"]) == (theirs["epochs"], theirs["steps"]) if name == "summary" else ours == theirs
    )
    command("diff", run, tmp_path / "short", "--checkpoint", tmp_path / "5.pt")
    command("diff", tmp_path / "short", run, "--other-checkpoint", tmp_path / "5.pt")


def test_an_answer_by_step_says_which_history_it_is_for(job, run, command):
    note = "note: This is for the history of attempt 1. Attempt 0 has had step 4 in another."
    assert command("seen", run, "--stop", 5).err.startswith(note)
    assert command("step", run, 4, "--json").err.startswith(note)
    for words in ["step", run, 1], ["step", run, 6], ["seen", run, "--stop", 2], ["step", run, 4, "--attempt", 1]:
        assert command(*words).err == ""
    with pytest.warns(ledger.LedgerWarning, match="history of attempt 1. Attempt 0 has had other samples"):
        ledger.open(run).seen(5)


def test_python_does_not_warn_where_both_histories_have_the_same_samples(run):
    with recorded(run) as loader:
        next(batches := iter(loader))
        state = loader.state_dict()
        list(batches)
        loader.load_state_dict(state)
        list(loader)
    assert (ledger.open(run).attempt, ledger.open(run).seen(5).sum()) == (1, 20)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


WAYS = {
    "torch": lambda state, path: torch.save({"trap": Trap(), "deep": [{"loader": state}]}, path),
    "torch, as before 1.6": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "pickle": lambda state, path: path.write_bytes(pickle.dumps([Trap(), state])),
    "JSON": lambda state, path: path.write_text(json.dumps({"data": json.dumps(state)}, indent=2)),
    "a sharded folder": lambda state, path: dcp.save({"w": torch.ones(9), "data": state, "z": 1}, checkpoint_id=path),
    "safetensors": lambda state, path: path.mkdir() or save_file({"w": torch.ones(9)}, path / "a.safetensors", state),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_state_is_found_without_unpickling(job, run, tmp_path, way):
    WAYS[way](torch.load(tmp_path / "5.pt")["data"], tmp_path / "saved")
    assert ledger.open(run, checkpoint=tmp_path / "saved").steps == range(5)


def test_a_state_or_a_loaded_checkpoint_will_do(job, run, tmp_path):
    loaded = torch.load(tmp_path / "5.pt")
    assert [ledger.open(run, checkpoint=given).steps for given in (loaded, loaded["data"])] == [range(5)] * 2


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_so_does_the_state_of_a_release(release):
    state = json.loads((HERE / release / "facts.json").read_text())["state"]
    run, step = HERE / release / "run", json.loads(state["ledger"])["place"]["step"]
    assert ledger.open(run, checkpoint=state).batches(step=range(step)) == ledger.open(run).batches(step=range(step))
    assert ledger.open(run, checkpoint=state).steps.stop in (step, step + 1)


def test_what_is_no_checkpoint_of_the_run_is_refused(job, run, tmp_path):
    torch.save({"weight": torch.ones(3)}, tmp_path / "weights")
    (tmp_path / "zipped").write_bytes(gzip.compress((tmp_path / "5.pt").read_bytes()))
    damaged = {"ledger": torch.load(tmp_path / "5.pt")["data"]["ledger"].replace('"step":5', '"step":4')}
    with recorded(tmp_path / "other") as loader:
        fresh = loader.state_dict()
        next(iter(loader))
        foreign = loader.state_dict()
    refused = [
        (tmp_path / "weights", "has no state of a ledger's loader"),
        (tmp_path / "zipped", "has no state of a ledger's loader"),
        (damaged, "is damaged"),
        (tmp_path / "missing", "Cannot read"),
        (tmp_path, "fits several places in the run, from step 1 to step 7"),
        (fresh, "before the loader's first batch"),
        (foreign, "is from another run"),
        ("s3://bucket/step-5.pt", "Download the checkpoint"),
    ]
    for given, message in refused:
        with pytest.raises(ledger.LedgerError, match=message):
            ledger.open(run, checkpoint=given)
    with pytest.raises(ledger.LedgerError, match="Give one of the two"):
        ledger.open(run, 0, checkpoint=tmp_path / "5.pt")


def unpacked(statement):
    return zlib.decompress(base64.b64decode(statement["predicate"]["samples"]["seen"]["data"]))


def test_the_statement(job, run, tmp_path, command):
    (batches, later), checkpoint = job, tmp_path / "7.pt"
    statement, had = json.loads(command("attest", run, "--checkpoint", checkpoint).out), np.ravel(batches[:2] + later)
    assert statement["_type"] == "https://in-toto.io/Statement/v1"
    sha256 = hashlib.sha256(checkpoint.read_bytes()).hexdigest()
    assert statement["subject"] == [{"name": "7.pt", "digest": {"sha256": sha256}}]
    predicate = statement["predicate"]
    assert [(one["steps"], one["excluded"]) for one in predicate["attempts"]] == [
        ({"start": 0, "stop": 2}, []),
        ({"start": 2, "stop": 7}, sorted(batches[2])),
    ]
    bits = np.unpackbits(np.frombuffer(unpacked(statement), np.uint8), bitorder="little")
    assert np.flatnonzero(bits).tolist() == sorted(had)
    assert [one["received"] for one in predicate["sources"]] == [(had < 30).sum(), (had >= 30).sum()]
    assert (predicate["step"], predicate["samples"]["received"], predicate["gaps"]) == (7, 28, [])


def test_it_stays_true_as_the_run_goes_on_and_each_change_is_named(job, run, tmp_path, command):
    words, file = ["attest", run, "--checkpoint", tmp_path / "5.pt"], tmp_path / "statement.json"
    command(*words, "-o", file)
    text = file.read_text()
    with recorded(run) as loader:
        loader.load_state_dict(torch.load(tmp_path / "6.pt")["data"])
        list(loader)
    envelope = {"payloadType": "application/vnd.in-toto+json", "payload": base64.b64encode(text.encode()).decode()}
    for data in text.encode(), text.encode("utf-16"), text.encode("utf-8-sig"), json.dumps(envelope).encode():
        file.write_bytes(data)
        assert "agrees with" in command(*words, "--verify", file).out
    file.write_text(text.replace('"received": 20', '"received": 16'))
    assert command(*words, "--verify", file, status=1).lines == ["predicate.samples.received is 16, and should be 20."]
    other = base64.b64encode(zlib.compress(bytes(5))).decode()
    file.write_text(text.replace(json.loads(text)["predicate"]["samples"]["seen"]["data"], other))
    assert "predicate.samples.seen.data is" in command(*words, "--verify", file, status=1).out
    file.write_text(text)
    torch.save(torch.load(tmp_path / "5.pt") | {"weight": torch.zeros(3)}, tmp_path / "5.pt")
    assert command(*words, "--verify", file, status=1).out.startswith("subject[0].digest.sha256 is")
    file.write_text("[]")
    assert "is no statement" in command(*words, "--verify", file, status=2).err


def test_it_names_the_steps_that_the_record_lacks(job, run, tmp_path, command):
    with recorded(tmp_path / "other") as loader:
        loader.load_state_dict(torch.load(tmp_path / "5.pt")["data"])
        next(iter(loader))
        torch.save(loader.state_dict(), tmp_path / "last")
    statement = json.loads(command("attest", tmp_path / "other", "--checkpoint", tmp_path / "last").out)
    assert [(gap["first_step"], gap["last_step"]) for gap in statement["predicate"]["gaps"]] == [(0, 4)]


def test_a_stream_has_its_keys_in_it(run, tmp_path, command):
    data = [{"__key__": f"doc\n{number}", "x": number} for number in range(12)]
    with ledger.record(DataLoader(Stream(data), 4), run) as loader:
        list(itertools.islice(loader, 2))
        torch.save(loader.state_dict(), tmp_path / "last")
    statement = json.loads(command("attest", run, "--checkpoint", tmp_path / "last").out)
    assert list(map(json.loads, unpacked(statement).splitlines())) == [sample["__key__"] for sample in data[:8]]


def test_an_open_range_of_steps_is_named_as_such(job, run, tmp_path, command):
    assert "Attempt 0 has had steps from 3 on in" in command("export", run, tmp_path / "a.csv", "--step", "3:").err
