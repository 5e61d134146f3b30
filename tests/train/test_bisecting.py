"""The trainer's `bisect=STEP`, on runs with a planted cause."""

import re
import shutil

import pytest
from hydra import compose, initialize_config_dir

import ledger
from ledger.train.__main__ import CONF
from ledger.train.config import resolve
from ledger.train.data import Synthetic, SyntheticStream
from ledger.train.hydra_versions import VERSION_BASE
from ledger.train.launch import plan_launch
from tests.helpers.trainer_jobs import ROOT, refused, script, train
from tests.train.test_trainer import files_in

BAD, BAD_IN_STREAM = 110, 55
"""Both come in the middle of the epoch."""
SETTINGS = ["data.samples=256", "batch_size=4", "epochs=1", "checkpoint.every=5", "optimizer=sgd", "optimizer.lr=0.01"]
PLANTED = [*SETTINGS, f"data._target_={__name__}.Unscaled"]


def spoil(data, index):
    data.points[index] *= 300
    data.targets[index] = (data.targets[index] + 1) % 10


class Unscaled(Synthetic):
    def __init__(self, **settings):
        super().__init__(**settings)
        spoil(self, BAD)
        print("a dataset's own line")


class UnscaledStream(SyntheticStream):
    def __init__(self, **settings):
        super().__init__(**settings)
        spoil(self.points, BAD_IN_STREAM)


def first_spike(run):
    return ledger.open(run).spikes()["step"][0].as_py()


def named_in(output):
    """Only one rank prints the result."""
    (lines,) = re.findall(r"^# Without these samples.*\n((?:\S+\n)+)", output, re.MULTILINE)
    return lines.split()


@pytest.fixture(scope="module")
def spiked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spiked")
    train(folder, "run_dir=a", *PLANTED, ranks=2)
    return folder / "a"


@pytest.fixture
def run(spiked, tmp_path):
    return shutil.copytree(spiked, tmp_path / "runs/a")


def test_the_docs_commands_name_the_sample_and_train_without_it(run, tmp_path):
    page = (ROOT / "docs/config.md").read_text()
    finding, going_back = re.search(r"(-m ledger.train .* bisect=.*)\n.* ledger.train (.*)", page).groups()
    step, before = first_spike(run), files_in(run)
    with script(tmp_path, ["sh", "-c", f"exec python {finding.replace('131', str(step))}"]) as job:
        assert job.wait() == 0, job.output
    assert f"bisecting steps 0 to {step} " in job.output
    assert "a dataset's own line" in job.output
    assert re.fullmatch(rf"# Without these samples.*\n{BAD}\n", (tmp_path / "bad.txt").read_text())
    assert files_in(run) == before
    train(tmp_path, *going_back.split(), *PLANTED, ranks=2)
    assert len(ledger.open(run).find(BAD)) == len(ledger.open(run).spikes()) == 0


def test_a_cause_from_before_the_newest_checkpoint_is_found(run, tmp_path):
    newest = (first_spike(run) // 5 + 1) * 5
    later = newest + 1
    assert named_in(train(tmp_path, "replay=runs/a", f"bisect={later}").output) == [str(BAD)]
    too_late = train(tmp_path, "replay=runs/a", f"bisect={later}", f"start={newest}")
    assert "# The data since the checkpoint is not the cause" in too_late.output
    shutil.rmtree(run / "checkpoints")
    assert named_in(train(tmp_path, "replay=runs/a", f"bisect={later}", "start=0", ranks=2).output) == [str(BAD)]


@pytest.mark.parametrize(("keep", "start"), [("null", 20), (3, 120)])
def test_trials_begin_100_steps_back_or_at_the_oldest_checkpoint(tmp_path, keep, start):
    train(tmp_path, "run_dir=a", *SETTINGS, "batch_size=2", f"checkpoint.keep={keep}")
    with initialize_config_dir(str(CONF), **VERSION_BASE):
        config = resolve(compose("config", [f"run_dir={tmp_path / 'a'}", "bisect=124"]), [])
    assert plan_launch(config).step == start


def test_a_streams_sample_is_named_by_its_key(tmp_path):
    train(tmp_path, "run_dir=a", "data=stream", *SETTINGS, f"data._target_={__name__}.UnscaledStream")
    output = train(tmp_path, "run_dir=a", f"bisect={first_spike(tmp_path / 'a')}").output
    assert named_in(output) == ["key", f"point-{BAD_IN_STREAM}"]


def test_a_step_that_the_run_does_not_have(run, tmp_path):
    assert "has no step 32" in refused(tmp_path, "run_dir=runs/a", "bisect=32")
