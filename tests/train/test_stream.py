"""The trainer on a stream, on real gloo ranks."""

import ledger
from tests.helpers.trainer_jobs import SMALL, history, kill_at, refused, train

STREAM = ["data=stream", *SMALL, "checkpoint.every=3"]


def keys_of(run, epoch):
    return ledger.open(run).samples(epoch=epoch)["key"].to_pylist()


def test_a_killed_stream_and_its_replay_end_with_the_same_bits(tmp_path):
    settings = [*STREAM, "workers=2", "data.samples=97"]  # rank 0 has a batch more
    whole = train(tmp_path, "run_dir=whole", *settings, ranks=2)
    kill_at(tmp_path, 7, "run_dir=killed", *settings, ranks=2)
    kill_at(tmp_path, 7, "run_dir=killed", *settings, ranks=2)
    resumed = train(tmp_path, "run_dir=killed", *settings, ranks=2)
    assert "resuming from step 12\n" in resumed.output  # between the epochs
    assert resumed.weights == whole.weights
    assert history(tmp_path / "killed") == history(tmp_path / "whole")
    assert keys_of(tmp_path / "killed", 1) == keys_of(tmp_path / "whole", 1) != keys_of(tmp_path / "whole", 0)
    assert train(tmp_path, "replay=killed", ranks=2).weights == whole.weights


def test_with_resume_adapt_a_stream_goes_on_on_another_shape(tmp_path):
    settings = [*STREAM, "run_dir=a"]
    kill_at(tmp_path, 7, *settings, ranks=2)
    assert 'resume="adapt"' in refused(tmp_path, *settings, "batch_size=8")
    output = train(tmp_path, *settings, "resume=adapt", "batch_size=8", "exclude=[point-5]", ranks=3).output
    assert "without the 48 keys" in output
    everything = {f"point-{number}" for number in range(96)}
    first, second = keys_of(tmp_path / "a", 0), keys_of(tmp_path / "a", 1)
    assert sorted(first) == sorted(everything - {"point-5"} | set(first[:48]))
    assert sorted(second) == sorted(everything - {"point-5"})
