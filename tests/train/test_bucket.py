"""The trainer with its run at a URL. The oracle is an unbroken run in a folder."""

import os
import shutil
import signal
from contextlib import suppress
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

import ledger
from ledger.buckets.urls import url_in
from ledger.train import backlog
from ledger.train.bucket_checkpoints import checkpoints_of
from tests.helpers.stores import KEY, SECRET, only_on
from tests.helpers.trainer_jobs import SMALL, Gate, Ranks, history, train, wait_for
from tests.helpers.troubles import helpers_of

SETTINGS = [*SMALL, "epochs=1", "data._target_=tests.helpers.trainer_jobs.Hurried"]


def saved_in(store, url):
    return [name for name in store.names(f"{url}/checkpoints") if name.endswith(".pt")]


def test_a_run_that_loses_every_disk_resumes_and_replays_with_the_same_bits(store, url, tmp_path):
    whole = train(tmp_path, "run_dir=whole", *SETTINGS)
    given = url.replace("s3://", f"s3://{KEY}:{SECRET}@") + "?region=us-east-1"
    arguments = [f"run_dir={given}", *SETTINGS, "checkpoint.keep=2", "hydra.output_subdir=.hydra"]
    gate = Gate(tmp_path, 12)
    with Ranks(tmp_path, [*arguments, "workers=1"], ranks=1) as job:
        pid = gate.pids(1, job.alive)[0]
        newest = [f"step-{step:08d}-attempt-000000.pt" for step in (5, 10)]
        wait_for(lambda: saved_in(store, url) == newest and ledger.open(url).steps.stop > 10, "the uploads")
        for one in pid, *helpers_of(pid, b"ledger."):
            with suppress(ProcessLookupError):
                os.kill(one, signal.SIGKILL)
    gate.open()
    shutil.rmtree(tmp_path / "spool")

    resumed = train(tmp_path, *arguments)
    assert "resuming from step 10\n" in resumed.output
    assert resumed.weights == whole.weights
    assert saved_in(store, url) == [f"step-{step:08d}-attempt-000001.pt" for step in (20, 24)]
    assert not any((tmp_path / "spool").iterdir())
    replayed = train(tmp_path, f"replay={given}", "start=21", "run_dir=again")
    assert f"replaying {url} from step 20\n" in replayed.output
    assert replayed.weights == whole.weights

    copy = store.download(url, tmp_path / "copy")
    assert history(copy) == history(tmp_path / "whole")
    assert train(tmp_path, "run_dir=copy", *SETTINGS, "start=22").weights == whole.weights
    assert (tmp_path / ".hydra/overrides.yaml").exists()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert not list(tmp_path.rglob("s3:*"))


@only_on("s3")
def test_a_launch_discards_the_parts_that_a_killed_job_has_sent(store, url, tmp_path):
    s3, place = store.s3, url_in(url)
    for name in "checkpoints/step-00000005-attempt-000000.pt", "the user's own":
        s3.create_multipart_upload(Bucket=place.host, Key=f"{place.prefix}/{name}")
    ledger.record(DataLoader(range(4)), url, local=True).close()
    files = checkpoints_of(place)
    files.begin(SimpleNamespace(checkpoint=SimpleNamespace(keep=None), to_yaml=str), None, 0)
    with store.outage():
        files.save({"step": 1, "model": {}, "optimizer": {}, "data": {}, "settings": {}}, None)
        assert [path.stat().st_mode & 0o777 for path in (tmp_path / "spool").iterdir()] == [0o700]
    assert files.finish(lambda: False) is None
    still_open = s3.list_multipart_uploads(Bucket=place.host)["Uploads"]
    assert [upload["Key"] for upload in still_open] == [f"{place.prefix}/the user's own"]


def test_checkpoints_outlast_an_outage_and_a_paused_job_cannot_change_them(store, url, monkeypatch, capsys):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0.2")
    for name, value in {"MOST_FILES": 2, "MOST_BYTES": 0, "RETRY_SECONDS": 0.05, "END_SECONDS": 60}.items():
        monkeypatch.setattr(backlog, name, value)
    config = SimpleNamespace(checkpoint=SimpleNamespace(keep=None), to_yaml=str)

    def launch(attempt, resumed):
        ledger.record(DataLoader(range(4)), url, local=True).close()
        files = checkpoints_of(url_in(url))
        assert files.begin(config, resumed, attempt) == (resumed is not None)
        return files

    def save(files, step, keep=None):
        files.save({"step": step, "model": {}, "optimizer": {}, "data": {}, "settings": {}}, keep)

    first = launch(0, None)
    with store.outage():
        save(first, 1)
        wait_for(lambda: "Cannot upload" in capsys.readouterr().err, "a warning")
        for step in 2, 3, 4, 5:
            save(first, step)
        assert "too far behind" in capsys.readouterr().err
        assert "step-00000005-attempt-000000.pt, in " in first.finish(lambda: True)
    reader = checkpoints_of(url_in(url))
    left = reader.steps()
    assert len(left) == 2  # on this node, the spool's count too

    paused = launch(1, 5)
    wait_for(lambda: len(saved_in(store, url)) == 2, "what was left")
    successor = launch(2, left[0])  # it goes back
    save(paused, 9, keep=1)
    assert "taken over" in paused.finish(lambda: False)
    store.put(f"{url}/checkpoints/step-00000008-attempt-000001.pt", b"one that was under way")
    with store.outage():
        save(successor, 6)
        wait_for(lambda: "Cannot upload" in capsys.readouterr().err, "a warning")
    assert successor.finish(lambda: False) is None
    assert "caught up" in capsys.readouterr().err
    assert reader.steps() == [left[0], 6]
    assert reader.load(6)["step"] == 6
    assert "step-00000005-attempt-000000.pt" in saved_in(store, url)
    with pytest.raises(ledger.LedgerError, match="Another job has recorded"):
        reader.begin(config, 6, 1)
