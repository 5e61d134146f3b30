"""The included trainer on a GPU, with NCCL."""

from tests.helpers.trainer_jobs import SMALL, history, kill_at, train


def test_a_killed_run_and_its_replay_end_with_the_same_bits(tmp_path):
    settings = [*SMALL, "accumulate=2", "checkpoint.every=3"]
    whole = train(tmp_path, "run_dir=whole", *settings)
    assert "cuda:0" in whole.output
    kill_at(tmp_path, 14, "run_dir=killed", "workers=1", *settings)
    assert train(tmp_path, "run_dir=killed", *settings).weights == whole.weights
    assert history(tmp_path / "killed") == history(tmp_path / "whole")
    assert train(tmp_path, "replay=killed").weights == whole.weights
