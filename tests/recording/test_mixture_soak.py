"""A round of the soak with a mixture, and proof that its checks can fail."""

from dataclasses import replace

import pytest

from ledger.order.mixture import Mixture
from ledger.samplers.mixture import MixtureAdapter
from tests.helpers import mixture_soak, soak
from tests.helpers.fault_jobs import finish


def test_no_source_loses_or_repeats_a_sample(capsys):
    soak.main(["--mixtures", "--kills", "2"])
    assert "Nothing was lost or repeated" in capsys.readouterr().out


def forget_the_sources_that_are_gone():
    adapted = MixtureAdapter.adapted
    MixtureAdapter.adapted = lambda adapter, saved, cursor: adapted(adapter, replace(saved, gone=()), cursor)


def keep_to_equal_weights():
    Mixture.weights_at = lambda mixture, _: (1.0,) * len(mixture.names)


def train(rank, job, fault):
    if fault:
        fault()
    with job.record(rank) as loader:
        for _ in mixture_soak.steps(rank, job, loader):
            pass


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (forget_the_sources_that_are_gone, "code has lost or repeated a sample"),
        (keep_to_equal_weights, "launch 2 does not keep to the weight of code"),
    ],
)
def test_it_finds_a_fault_that_was_put_in(tmp_path, fault, finding):
    jobs = [mixture_soak.MixtureJob(tmp_path, nodes=(0,))]
    for weights in {"math": 1, "web": 2}, {"code": 4, "web": 1}:
        finish(jobs[-1], train, None)
        jobs.append(jobs[-1].next(schedule=((0, weights),)))
    behind = jobs[-1].saved()["behind"]
    finish(jobs[-1], train, fault)
    with pytest.raises(AssertionError, match=finding):
        soak.check([(job, list(range(job.launch + 1))) for job in jobs], [*behind, [2, None]])
