"""Spikes in losses that fall, are noisy, or are not finite."""

import math

import numpy as np
import pytest
import torch

from ledger.format import finished
from tests.helpers.reading_runs import log_series

STEPS = np.arange(900)
noise = np.random.default_rng(0)
CALM = {
    "falling and noisy": (3 * np.exp(-STEPS / 80) + 0.05) * noise.lognormal(0, 0.2, 900),
    "falling at once": (2 / (1 + STEPS / 3) + 0.1) * noise.normal(1, 0.1, 900),
    "smooth": 1 / (1 + STEPS),
    "constant": np.full(900, 0.7),
    "through zero": 3 - STEPS / 100 + noise.normal(0, 0.2, 900),
}


@pytest.mark.parametrize("shape", CALM)
def test_exactly_the_planted_jumps_are_found(tmp_path, shape):
    values, planted = CALM[shape].copy(), [30, 255, 256, 700, 899]
    values[planted] += 4 if shape == "through zero" else 7 * values[planted]
    found = log_series(tmp_path, values.tolist()).spikes()
    assert found["step"].to_pylist() == planted
    assert found["value"].to_pylist() == values[planted].tolist()
    assert found["index"].null_count == len(planted)


@pytest.mark.parametrize(
    "values",
    [
        noise.lognormal(-4, 1.2, 900),
        np.zeros(900),
        np.where(STEPS < 400, 2.0, 0.2) * noise.normal(1, 0.05, 900),
        1 + 0.3 * np.sin(STEPS / 20),
        np.array([2.3, 2.0, 2.4]),
    ],
    ids=["a long tail", "all zero", "a sudden drop", "waves", "three steps"],
)
def test_a_calm_run_has_none(tmp_path, values):
    assert log_series(tmp_path, values.tolist()).spikes().to_pylist() == []


def test_a_jump_that_stays_is_found_where_it_began(tmp_path):
    values = CALM["falling and noisy"] * np.where(STEPS < 500, 1, 9)
    steps = log_series(tmp_path, values.tolist()).spikes()["step"].to_pylist()
    assert steps[0] == 500
    assert steps[-1] < 515


def test_the_threshold_decides(tmp_path):
    values = CALM["falling and noisy"].copy()
    values[600] *= 8
    run = log_series(tmp_path, values.tolist(), name="gradient")
    (score,) = run.spikes("gradient")["score"].to_pylist()
    assert len(run.spikes("gradient", threshold=score + 0.1)) == 0
    assert len(run.spikes("gradient", threshold=2)) > 1


@pytest.mark.parametrize("record_batch_bytes", [1 << 20, 500])
def test_values_that_stay_not_finite_are_one_spike(tmp_path, monkeypatch, record_batch_bytes):
    monkeypatch.setattr(finished, "_RECORD_BATCH_BYTES", record_batch_bytes)
    values = [math.inf, *CALM["smooth"][1:50].tolist(), -math.inf, 0.02, 0.02, 1.0, *[math.nan] * 40]
    found = log_series(tmp_path, values).spikes()
    assert found.select(["step", "last_step"]).to_pydict() == {
        "step": [0, 50, 53, 54],
        "last_step": [0, 50, 53, 93],
    }


def test_bad_samples_in_neighbouring_steps_are_two_spikes(tmp_path):
    pairs = [[1, 1], [1, math.nan], [math.inf, 1], [math.nan, math.nan], [1, 1]]
    run = log_series(tmp_path, map(torch.tensor, ([float(a), float(b)] for a, b in pairs)))
    batches = run.batches()["indices"].to_pylist()
    found = run.spikes().select(["step", "last_step", "index"]).to_pydict()
    assert found == {"step": [1, 2], "last_step": [1, 3], "index": [batches[1][1], batches[2][0]]}
