"""The trainer on a mixture, on real gloo ranks."""

import re
import shlex
from collections import Counter

import numpy as np
import pytest
import torch

import ledger
from ledger.train.data import Mixture, Synthetic
from tests.helpers.trainer_jobs import ROOT, SMALL, history, kill_at, refused, script, train, weights

MIXTURE = ["data=mixture", *SMALL]
ENDS = {"clean": 4096, "noisy": 4096 + 2048, "rare": 4096 + 2048 + 128}


def sources_of(indices):
    return np.array(list(ENDS))[np.searchsorted(list(ENDS.values()), indices, "right")]


def test_a_killed_mixture_resumes_under_torchrun_to_the_same_bits(tmp_path):
    settings = [*MIXTURE, "data.weights.rare=4"]
    whole = train(tmp_path, "run_dir=whole", *settings, ranks=2)
    kill_at(tmp_path, 8, "run_dir=killed", *settings, ranks=2)
    torchrun = shlex.split("torchrun --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1")
    with script(tmp_path, [*torchrun, "--nproc-per-node=2", "-m", "ledger.train", "run_dir=killed", *settings]) as job:
        assert job.wait() == 0, job.output
    assert "resuming from step 5\n" in job.output
    assert weights(job.output) == whole.weights
    assert history(tmp_path / "killed") == history(tmp_path / "whole")


def test_the_docs_example_changes_the_weights_and_replays(tmp_path):
    first, second = map(
        str.split, re.findall(r"-m ledger.train (run_dir=runs/m .*)", (ROOT / "docs/config.md").read_text())
    )
    train(tmp_path, *first, ranks=2)
    assert "'noisy' had the weight 3, and now has 0" in refused(tmp_path, *second, "resume=exact")
    adapted = train(tmp_path, *second, ranks=2)
    run = ledger.open(tmp_path / "runs/m")
    for steps, shares in (range(100), (0.6, 0.3, 0.1)), (range(100, 192), (0.75, 0, 0.25)):
        counts = Counter(sources_of(run.samples(step=steps)["index"]))
        assert [counts[name] for name in ENDS] == pytest.approx([share * 64 * len(steps) for share in shares], abs=2)
    times = np.bincount(run.samples()["index"], minlength=ENDS["rare"])
    assert all(np.ptp(own) <= 1 for own in np.split(times, list(ENDS.values())[:-1]))

    losses = run.metrics("loss", per_sample=True)
    values, sources = losses["value"].to_numpy(), sources_of(losses["index"])
    assert len(values) == 3 * 4096
    assert values[sources == "noisy"].mean() > 1.5 * values[sources == "clean"].mean()
    assert train(tmp_path, "replay=runs/m", ranks=2).weights == adapted.weights


def test_weights_go_by_name_and_each_source_needs_one():
    sources = {"a": Synthetic(5, seed=1), "b": Synthetic(5, seed=2)}
    assert not torch.equal(sources["a"].points, sources["b"].points)
    assert sorted(Mixture(sources, {"b": 0, "a": 1}, 5).sampler(0)) == [0, 1, 2, 3, 4]
    with pytest.raises(ledger.LedgerError, match=r"data\.sources has a, b, and data\.weights has a, c\."):
        Mixture(sources, {"a": 1, "c": 1}, 5)
