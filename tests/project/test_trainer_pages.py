"""The commands of the trainer's pages run, and print what they show."""

import itertools
import re
import shlex

from tests.helpers.framework_oracle import blocks_of
from tests.helpers.shown_output import assert_shown
from tests.helpers.trainer_jobs import train

LAUNCH = re.compile(r"^(?:torchrun --nproc-per-node (\d+)|python) -m ledger\.train (.*)", re.MULTILINE)


def without_timed_lines(printed, shown):
    """The trainer also prints a step's line whenever two seconds have passed."""
    return re.sub(r"^(step \d+ ).*\n", lambda line: line[0] if line[1] in shown else "", printed, flags=re.MULTILINE)


def test_the_trainers_commands(tmp_path):
    """The launch scripts and buckets have tests of their own."""
    weights = {}
    for (_, text), (following, shown) in itertools.pairwise([*blocks_of("launching.md"), ("", "")]):
        for ranks, arguments in LAUNCH.findall(text):
            if "s3://" not in arguments:
                outcome = train(tmp_path, *shlex.split(arguments), ranks=int(ranks or 1))
                if following == "text":
                    assert_shown(shown, without_timed_lines(outcome.output, shown))
                weights[arguments] = outcome.weights
    assert weights["replay=runs/a"] == weights["run_dir=runs/a"]


def test_the_first_command_of_the_settings(tmp_path):
    ranks, arguments = LAUNCH.search(blocks_of("config.md")[0][1]).groups()
    train(tmp_path, *shlex.split(arguments), "stop=2", ranks=int(ranks))
