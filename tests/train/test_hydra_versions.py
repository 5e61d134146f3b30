"""The trainer on the Hydra that is installed. These are the tests in which its versions differ."""

import sys

import hydra
import pytest
import torch
from packaging.version import Version

import ledger
from ledger.train.config import build
from tests.helpers.trainer_jobs import SMALL, script


def fail():
    raise ValueError("the reason") from KeyError("a detail")


def test_a_launch_with_the_users_targets_gets_no_warning(tmp_path):
    own_model = "model._target_=tests.helpers.trainer_jobs.normalised"
    command = [sys.executable, "-W", "always", "-m", "ledger.train", "run_dir=a", *SMALL, own_model, "stop=2"]
    with script(tmp_path, command) as job:
        assert job.wait() == 0, job.output
    assert ledger.open(tmp_path / "a").steps == range(2)
    assert not [word for word in ("hydra", "omegaconf") if word in job.output.lower()], job.output


@pytest.mark.filterwarnings("error")
def test_nested_and_partial_targets_are_built():
    layers = [{"_target_": "torch.nn.Linear", "in_features": 2, "out_features": 3}, {"_target_": "torch.nn.ReLU"}]
    model = build("model", {"_target_": "torch.nn.Sequential", "_args_": layers})
    loss = build("loss", {"_target_": "torch.nn.functional.cross_entropy", "_partial_": True, "reduction": "none"})
    assert loss(model(torch.zeros(5, 2)), torch.zeros(5, dtype=torch.int64)).shape == (5,)


def test_what_a_target_raises_is_named():
    with pytest.raises(ledger.LedgerError, match=r"Cannot make the data from data._target_=\S+fail: the reason$"):
        build("data", {"_target_": f"{__name__}.fail"})


@pytest.mark.skipif(Version(hydra.__version__) < Version("1.3.8"), reason="it may refuse no target")
@pytest.mark.parametrize("target", ["os.remove", "builtins.eval"])
def test_hydra_still_refuses_dangerous_targets(tmp_path, target):
    (path := tmp_path / "kept").touch()
    argument = str(path) if target == "os.remove" else f"__import__('os').remove({str(path)!r})"
    with pytest.raises(ledger.LedgerError, match="Cannot make the data"):
        build("data", {"_target_": target, "_args_": [argument]})
    assert path.exists()
