"""What the messages about a run's files, a bucket and the trainer advise does lead to a whole record."""

import itertools
import os
import re
import shutil
import tempfile

import pytest
import torch.distributed as dist

import ledger
from ledger.recording.recovery import recover
from ledger.recording.sealing import Sealer
from tests.helpers import trainer_jobs
from tests.helpers.loops import indices, oracle, plain, recorded, refusal, take, told, train


def batches_in(path):
    return [row[4] for row in recorded(path)]


def test_recover_seals_what_close_could_not(run, monkeypatch):
    def on_a_full_disk(*_):
        raise ledger.LedgerError("No space is left.")

    take(loader := ledger.record(plain(), run))
    with monkeypatch.context() as patch:
        patch.setattr(Sealer, "seal", on_a_full_disk)
        with pytest.warns(ledger.LedgerWarning, match="`ledger recover` seals them"):
            loader.close()
    assert not list(run.glob("batches/*"))
    assert recover(run, []).problems == []
    shutil.rmtree(run / "journal", ignore_errors=True)
    assert batches_in(run) == oracle()


def test_recover_after_the_damaged_file_is_restored(run, tmp_path):
    with ledger.record(plain(), tmp_path / "live") as loader:
        take(loader)
        shutil.copytree(tmp_path / "live", run)
    (sound,) = tmp_path.glob("live/batches/*")
    (run / "batches").mkdir(exist_ok=True)
    (run / "batches" / sound.name).write_bytes(sound.read_bytes()[:100])
    assert re.search("stay as they are.*Restore it from a copy", " ".join(recover(run, []).problems))
    shutil.copy(sound, run / "batches")
    assert recover(run, []).problems == []
    assert (batches_in(run), ledger.open(run).verify()) == (oracle(), [])


def test_urls_of_another_form_and_a_spool_of_another_user(url, tmp_path, monkeypatch):
    assert "with s3://, gs:// or abfs://" in refusal(train, 0, f"hdfs://{url.partition('://')[2]}")
    assert "Remove them" in refusal(train, 0, f"{url}?colour=red")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.delenv("LEDGER_SPOOL")
        patch.setattr(os, "getuid", lambda: os.geteuid() + 1)
        assert "Set LEDGER_SPOOL to a folder of your own" in refusal(train, 0, url)
    assert indices(train(0, url)[0]) == oracle() == batches_in(url)


def in_a_step(rank, path, count):
    train(rank, path, accumulate=2)
    dist.barrier()  # nothing else makes this rank wait until the other has trained
    with told(), ledger.replay(plain(), path) as loader:
        list(itertools.islice(loader, count))
        return loader.state_dict()


@pytest.mark.parametrize("count", [3, 4])
def test_a_replay_goes_on_in_one_process_from_a_state_at_a_steps_end(crews, run, count):
    state = crews(2, in_a_step, run, count)[0]
    with told(), ledger.replay(plain(), run) as loader:
        if count % 2:
            assert "when current.ends_step is true" in refusal(loader.load_state_dict, state)
        else:
            loader.load_state_dict(state)
            assert sorted(indices(take(loader))) == sorted(oracle(at=(2, 0))[count:] + oracle(at=(2, 1))[count:])


def test_the_trainer_replays_once_its_damaged_settings_are_removed(tmp_path):
    settings = [*trainer_jobs.SMALL, "stop=2"]
    weights = trainer_jobs.train(tmp_path, "run_dir=a", *settings).weights
    (tmp_path / "a/config.yaml").write_text("data: [")
    assert "Restore it, or remove it" in trainer_jobs.refused(tmp_path, "replay=a", *settings)
    (tmp_path / "a/config.yaml").unlink()
    assert trainer_jobs.train(tmp_path, "replay=a", *settings).weights == weights
