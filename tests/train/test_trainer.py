"""The trainer's command line, on real gloo ranks."""

import math
import os
import re
import shutil
import signal
import sys

import hydra
import pytest
import torch
import yaml

import ledger
from ledger.train.__main__ import CONF
from ledger.train.config import resolve
from ledger.train.data import Digits
from ledger.train.hydra_versions import VERSION_BASE
from tests.helpers.audited_jobs import findings
from tests.helpers.bad_paths import BAD_PATHS
from tests.helpers.trainer_jobs import ROOT, SMALL, Gate, Ranks, history, kill_at, refused, script, train


def files_in(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def checkpoint_steps(run):
    return sorted(int(path.stem.removeprefix("step-")) for path in run.glob("checkpoints/*.pt"))


def model_at(run, step):
    return torch.load(run / f"checkpoints/step-{step:08d}.pt", weights_only=True)["model"]


def indices_by_step(run):
    steps = {}
    for row in history(run):
        steps.setdefault(row["step"], []).append(row["indices"])
    return list(steps.values())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder / "a", train(folder, "run_dir=a", *SMALL, ranks=2).weights


@pytest.fixture
def run(finished, tmp_path):
    """24 steps on two ranks, with a checkpoint every five."""
    return shutil.copytree(finished[0], tmp_path / "a")


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_killed_run_and_its_replay_end_with_the_same_bits(tmp_path, ranks):
    # 100 samples give padding on three ranks, and a short last step on both.
    settings = [*SMALL, "data.samples=100", "batch_size=6", "accumulate=2" if ranks == 2 else "accumulate=4"]
    settings += ["epochs=4", "checkpoint.every=3", "model._target_=tests.helpers.trainer_jobs.normalised"]
    whole = train(tmp_path, "run_dir=whole", *settings, ranks=ranks)
    kill_at(tmp_path, 14, "run_dir=killed", "workers=1", *settings, ranks=ranks)
    resumed = train(tmp_path, "run_dir=killed", *settings, ranks=ranks)
    assert f"resuming from step {6 if ranks == 2 else 3}\n" in resumed.output
    assert resumed.weights == whole.weights
    assert history(tmp_path / "killed") == history(tmp_path / "whole")
    last = max((tmp_path / "killed/checkpoints").glob("step-*.pt"))
    assert ledger.open(tmp_path / "killed", checkpoint=last).steps == range(int(last.stem.removeprefix("step-")))
    assert findings(tmp_path / "killed") == []

    before = files_in(tmp_path / "killed")
    assert train(tmp_path, "replay=killed", ranks=ranks).weights == whole.weights
    assert files_in(tmp_path / "killed") == before


def test_with_resume_adapt_a_killed_run_goes_on_with_more_data_and_is_replayed_on_the_earlier(tmp_path):
    settings = [*SMALL, "run_dir=a", "epochs=2", "checkpoint.every=3"]
    kill_at(tmp_path, 8, *settings, "data.samples=100", ranks=2)
    assert 'resume="adapt"' in refused(tmp_path, *settings, "data.samples=130")
    assert "had 100 samples, and now has 130" in train(tmp_path, *settings, "data.samples=130", "resume=adapt").output
    run = ledger.open(tmp_path / "a")
    assert run.seen().tolist() == [2] * 130
    train(tmp_path, "replay=a", "run_dir=again", "stop=6", "data.samples=100", ranks=2)
    assert run.diff(tmp_path / "again", step=range(6)) is None


def test_accumulated_batches_train_as_one_larger_batch(tmp_path):
    # 20 samples: the last step is one batch of 4 in both runs.
    settings = [*SMALL, "data.samples=20", "data.noise=0", "model.dropout=0", "optimizer=sgd"]
    train(tmp_path, "run_dir=large", *settings, "batch_size=8")
    train(tmp_path, "run_dir=small", *settings, "batch_size=2", "accumulate=2", ranks=2)
    torch.testing.assert_close(model_at(tmp_path / "small", 6), model_at(tmp_path / "large", 6))
    assert not torch.equal(*(model_at(tmp_path / "large", step)["1.weight"] for step in (0, 6)))


def test_a_signal_to_one_rank_and_its_workers_stops_all_at_one_step(finished, tmp_path):
    gate = Gate(tmp_path, 7)
    with Ranks(tmp_path, ["run_dir=a", *SMALL, "workers=1"], ranks=2) as job:
        os.killpg(gate.pids(2, job.alive)[1], signal.SIGTERM)
        gate.open()
        stopped = job.wait()
    assert stopped.statuses == [143, 143], stopped.output
    assert checkpoint_steps(tmp_path / "a") == [0, 5, 8]
    assert train(tmp_path, "run_dir=a", *SMALL, ranks=2).weights == finished[1]
    assert not any(ledger.open(tmp_path / "a").batches(superseded=True)["superseded"].to_pylist())


def test_a_failure_with_workers_ends_the_job(tmp_path):
    broken = "model._target_=tests.helpers.trainer_jobs.OutOfMemory"
    output = train(tmp_path, "run_dir=a", *SMALL, "workers=1", broken, status=1).output
    assert "OutOfMemoryError" in output
    assert "fits data" not in output


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.features=3", r"model failed on inputs of shape \(4, 64\).*cannot be multiplied.*'features': 3"),
        ("model.classes=1", r"loss failed on outputs of shape \(4, 1\).*out of bounds.*'classes': 1.*'classes': 10"),
        ("data._target_=tests.helpers.trainer_jobs.Unlabelled", r"do not collate into two tensors.*\(input, target\)"),
    ],
    ids=["features", "classes", "no targets"],
)
def test_a_model_that_does_not_fit_the_data_is_named_and_can_be_corrected(finished, tmp_path, setting, message):
    assert re.search(message, refused(tmp_path, "run_dir=a", *SMALL, setting, ranks=2))
    assert train(tmp_path, "run_dir=a", *SMALL, ranks=2).weights == finished[1]
    assert history(tmp_path / "a") == history(finished[0])


def test_a_label_that_one_rank_meets_later_ends_all_without_a_traceback(finished, tmp_path):
    (late,) = ledger.open(finished[0]).batches(step=3, rank=1)["indices"].to_pylist()
    data = ["data._target_=tests.helpers.trainer_jobs.Mislabelled", f"+data.bad={late[0]}"]
    with Ranks(tmp_path, ["run_dir=a", *SMALL, *data], ranks=2) as job:
        statuses, output = job.wait()
    assert statuses == [1, 2], output
    assert "Target 99 is out of bounds" in output
    assert "lost contact with another" in output
    assert "Traceback" not in output


def test_the_traceback_is_there_on_request(tmp_path, monkeypatch):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    assert "linear.py" in train(tmp_path, "run_dir=a", *SMALL, "model.features=3", status=2).output


@pytest.mark.parametrize(("bad", "cause"), BAD_PATHS)
def test_an_unusable_path_is_named(finished, tmp_path, bad, cause):
    into = f"run_dir={bad}"
    for paths in (
        [into],
        [into, "start=5"],
        [f"replay={bad}"],
        [f"replay={finished[0]}", into],
        ["run_dir=a", f"exclude={bad}"],
    ):
        assert cause in refused(tmp_path, *paths, *SMALL)
    assert {path.suffix for path in tmp_path.iterdir()} == {".log"}


def test_a_path_needs_no_quotes_for_hydra(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train(tmp_path, "run_dir=~/Zoë's run", *SMALL, "stop=1")
    assert checkpoint_steps(tmp_path / "Zoë's run") == [0, 1]


AS_ON_PYTHON_3_14 = """
import argparse, multiprocessing, runpy

multiprocessing.set_start_method("forkserver")
Parser = argparse.ArgumentParser
add_argument = Parser.add_argument

def add_and_check(self, *args, **kwargs):
    action = add_argument(self, *args, **kwargs)
    self._check_help(action)
    return action

if not hasattr(Parser, "_check_help"):
    Parser._check_help = lambda self, action: "%" in (action.help or "")
    Parser.add_argument = add_and_check
runpy.run_module("ledger.train", run_name="__main__", alter_sys=True)
"""


def test_the_trainer_starts_and_stops_with_the_argparse_and_start_method_of_python_3_14(tmp_path):
    gate = Gate(tmp_path, 1)
    command = [sys.executable, "-c", AS_ON_PYTHON_3_14, "run_dir=a", *SMALL, "workers=1", "accumulate=16"]
    with script(tmp_path, command) as job:
        os.killpg(gate.pids(1, job.alive)[0], signal.SIGTERM)
        gate.open()
        assert job.wait() == 143, job.output
    assert checkpoint_steps(tmp_path / "a") == [0, 1]


def test_a_finished_run_trains_only_what_is_added(run, finished, tmp_path):
    assert train(tmp_path, "run_dir=a", *SMALL, ranks=2).weights == finished[1]
    frozen = train(tmp_path, "run_dir=a", *SMALL, "epochs=3", "optimizer.lr=0.0", "checkpoint.keep=2", ranks=2)
    assert "finished at step 36" in frozen.output
    assert frozen.weights == finished[1], "the new learning rate must win over the checkpoint's"
    assert checkpoint_steps(run) == [35, 36]
    assert yaml.safe_load((run / "config.yaml").read_text())["optimizer"]["lr"] == 0.0


def test_the_logged_loss_names_the_bad_sample_and_the_run_goes_on_without_it(tmp_path):
    settings = ["run_dir=a", *SMALL, "data._target_=tests.helpers.trainer_jobs.Poisoned", "+data.bad=40"]
    train(tmp_path, *settings)
    recorded = ledger.open(tmp_path / "a")
    step = recorded.find(40)["step"][0].as_py()
    (logged,) = recorded.metrics(step=step).to_pylist()
    (indices,) = recorded.batches(step=step)["indices"].to_pylist()
    assert [index for index, loss in zip(indices, logged["values"], strict=True) if math.isnan(loss)] == [40]

    train(tmp_path, *settings, f"start={step}", "exclude=[40]")
    assert len(ledger.open(tmp_path / "a").find(40)) == 0
    last = model_at(tmp_path / "a", checkpoint_steps(tmp_path / "a")[-1])
    assert all(value.isfinite().all() for value in last.values())


@pytest.mark.parametrize("content", ["\ufeffindex\r\n3\r\n\r\n17\r\n", "point-3.png\npoint-17.png\n"])
def test_exclude_reads_a_file(tmp_path, content):
    (tmp_path / "bad.txt").write_bytes(content.encode())
    train(tmp_path, "run_dir=a", *SMALL, "data._target_=tests.helpers.trainer_jobs.Named", "exclude=bad.txt", ranks=2)
    assert ledger.open(tmp_path / "a").seen().tolist() == [0 if i in (3, 17) else 2 for i in range(96)]


def test_start_and_skip_apply_once_through_restarts(run, finished, tmp_path):
    original = indices_by_step(run)
    settings = ["run_dir=a", *SMALL, "start=7", "skip=3"]
    kill_at(tmp_path, 3, *settings, ranks=2)  # just after the skip
    kill_at(tmp_path, 4, *settings, ranks=2)  # after the next checkpoint
    last = train(tmp_path, *settings, ranks=2)
    assert "resuming from step 10\n" in last.output
    assert indices_by_step(run) == original[:7] + original[10:]
    assert checkpoint_steps(run) == [0, 5, 7, 10, 15, 20, 21]
    assert len(list(run.glob("checkpoints/superseded-*/*.pt"))) == 4
    assert train(tmp_path, "replay=a", "start=16", ranks=2).weights == last.weights != finished[1]


def test_one_process_replays_a_range_from_the_checkpoint_before_it(run, tmp_path):
    output = train(tmp_path, "replay=a", "start=13", "stop=15", "run_dir=again").output
    assert "replaying a from step 10\n" in output
    assert "step 13  epoch 1  batch 1  rank 1  loss" in output
    assert history(tmp_path / "again") == [row for row in history(run) if 10 <= row["step"] < 15]
    torch.testing.assert_close(model_at(tmp_path / "again", 15), model_at(run, 15))
    assert "holds a replay" in refused(tmp_path, "run_dir=again", *SMALL)


def test_a_replay_takes_the_runs_settings_unless_told_otherwise(run, tmp_path):
    train(tmp_path, "replay=a", "stop=2", "run_dir=again", "optimizer.lr=0.0", "data.noise=2.0", "exact=False")
    settings = yaml.safe_load((tmp_path / "again/config.yaml").read_text())
    assert (settings["data"]["samples"], settings["optimizer"]["lr"]) == (96, 0.0)
    torch.testing.assert_close(model_at(tmp_path / "again", 2), model_at(run, 0), rtol=0, atol=0)


def test_a_replay_without_checkpoints_starts_from_the_seed_or_not_at_all(run, finished, tmp_path):
    shutil.rmtree(run / "checkpoints")
    assert train(tmp_path, "replay=a", ranks=2).weights == finished[1]
    assert "start=13 needs a checkpoint at or before" in refused(tmp_path, "replay=a", "start=13", ranks=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["replay=a", "run_dir=a"], "a new directory outside a"),
        (["replay=a", "run_dir=a/inside"], "a new directory outside a"),
        (["replay=a", "start=24"], "has no step 24"),
        (["replay=nowhere"], "nowhere is not a run"),
        (["run_dir=a", *SMALL, "start=5", "model.hidden=7"], "'hidden': 128"),
        (["run_dir=a", *SMALL, "optimizer=sgd"], "was trained with torch.optim.AdamW"),
        (["run_dir=a", *SMALL, "exclude=missing.txt"], "missing.txt"),
        (["run_dir=a", *SMALL, "exclude=/dev/zero"], "more than 64 MiB"),
        (["run_dir=a", *SMALL, "data._target_=no.such.Class"], "data._target_=no.such.Class"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(run, tmp_path, arguments, message):
    before = files_in(run)
    assert message in refused(tmp_path, *arguments)
    assert files_in(run) == before


def test_a_rollback_that_the_ledger_refuses_keeps_the_checkpoints(run, tmp_path):
    before = history(run), checkpoint_steps(run), (run / "config.yaml").read_text()
    assert "120" in refused(tmp_path, "run_dir=a", *SMALL, "start=5", "data.samples=120")
    assert (history(run), checkpoint_steps(run), (run / "config.yaml").read_text()) == before


def test_a_damaged_checkpoint_is_named_on_every_rank(run, finished, tmp_path):
    newest = run / "checkpoints/step-00000024.pt"
    content = bytearray(newest.read_bytes())
    content[content.index(model_at(run, 24)["1.weight"].numpy().tobytes())] ^= 1
    newest.write_bytes(content)
    assert refused(tmp_path, "run_dir=a", *SMALL, ranks=2).count(newest.name) == 2
    newest.unlink()
    assert train(tmp_path, "run_dir=a", *SMALL, ranks=2).weights == finished[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run_dir=a", "batch_size=0"], ">= 1 - at `batch_size`"),
        (["run_dir=a", "checkpoint.every=often"], "got `str` - at `checkpoint.every`"),
        (["run_dir=a", "+epoch=3"], "unknown field `epoch`"),
        (["run_dir=a", "skip=5"], "skip=5 needs start=STEP"),
        (["replay=a", "start=5", "stop=5"], "stop=5 leaves no step"),
        (["replay=a", "exclude=[1]"], "neither skip nor exclude"),
        ([], "run_dir=runs/a"),
        (["bisect=5"], "needs one run to read"),
        (["bisect=5", "run_dir=a", "replay=b"], "needs one run to read"),
        (["bisect=5", "run_dir=a", "exclude=[1]"], "takes none of skip, exclude"),
        (["bisect=5", "run_dir=a", "start=6"], "start=6 is after the spike"),
        (["bisect=-1", "run_dir=a"], ">= 0 - at `bisect`"),
    ],
)
def test_a_bad_setting_is_named(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with hydra.initialize_config_dir(str(CONF), **VERSION_BASE):
        composed = hydra.compose("config", arguments)
    with pytest.raises(ledger.LedgerError, match=re.escape(message)):
        resolve(composed, arguments)


def test_the_docs_example_plugs_in_a_model(tmp_path):
    page = (ROOT / "docs/config.md").read_text()
    name, recipe = re.search(r"```yaml\n# (\S+)\n(.*?)```", page, re.DOTALL).groups()
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(recipe)
    arguments = re.search(r"python -m ledger.train (--config-dir .*)", page)[1].split()
    train(tmp_path, *arguments, "stop=2")
    assert model_at(tmp_path / "runs/linear", 2)["weight"].shape == (10, 64)


def test_the_digits_are_augmented_from_the_global_generator():
    digits = Digits()
    assert len(digits) == 1797
    with torch.random.fork_rng():
        torch.manual_seed(0)
        (first, target), (second, _) = digits[7], digits[7]
        torch.manual_seed(0)
        assert torch.equal(digits[7][0], first)
    assert (first.shape, target) == ((8, 8), 7)
    assert not torch.equal(first, second)
