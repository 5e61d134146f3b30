"""The commands of the trainer's page run."""

import re
import shlex

import ledger
from tests.helpers.framework_oracle import blocks_of
from tests.helpers.trainer_jobs import train

LAUNCH = re.compile(r"^(?:torchrun --nproc-per-node (\d+)|python) -m ledger\.train (.*)", re.MULTILINE)
RUN_ELSEWHERE = re.compile(r"bisect=|--config-dir|data=mixture")


def test_the_trainers_commands(tmp_path):
    """The blocks on bisecting, on a model of one's own and on mixtures are run in `tests/train/`."""
    first, resumed, replayed, one_step = (
        train(tmp_path, *shlex.split(arguments), ranks=int(ranks or 1))
        for _, text in blocks_of("config.md")
        if not RUN_ELSEWHERE.search(text)
        for ranks, arguments in LAUNCH.findall(text)
    )
    assert "finished at step 100," in first.output
    assert "resuming from step 100\n" in resumed.output
    assert replayed.weights == resumed.weights
    assert "replaying runs/a from step 100\n" in one_step.output
    assert re.findall(r"^step 131  epoch 2  batch 3  rank (\d)", one_step.output, re.MULTILINE) == ["0", "1"]

    train(tmp_path, "run_dir=runs/a", "start=100", "stop=110", "exclude=[3,17]", ranks=2)
    assert ledger.open(tmp_path / "runs/a").excluded().tolist() == [3, 17]
