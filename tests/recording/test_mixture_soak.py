"""A round of the soak with a mixture, proof that its checks can fail, and more ranks than it can start."""

from dataclasses import replace

import numpy as np
import pytest

from ledger.order.mixture import Mixture
from ledger.samplers.mixture import MixtureAdapter
from tests.helpers import mixture_soak, soak
from tests.helpers.fault_jobs import finish


def test_no_source_loses_or_repeats_a_sample(capsys):
    soak.main(["--mixtures", "--kills", "2"])
    assert "Nothing was lost or repeated" in capsys.readouterr().out


@pytest.mark.parametrize("sources", [1, 3, 300])
@pytest.mark.parametrize("start", [0, 9 * 10**9])
def test_a_rank_of_many_has_its_part_of_the_whole_order(sources, start):
    """Equal weights make all sources due at once, which puts samples far from their average times."""
    uneven = (*np.random.default_rng(0).lognormal(sigma=4, size=sources - 1).tolist(), 1e-30)
    schedule = (0, uneven), (start + 50_000, (1.0,) * sources), (start + 150_000, uneven[::-1])
    mixture = Mixture(list(map(str, range(sources))), [10**7] * sources, schedule, 0)
    positions = start + np.arange(250_000)
    whole = mixture.at(positions)
    for rank, ranks in (0, 1024), (126, 127), (5, 16):
        assert mixture.at(positions[rank::ranks]).tolist() == whole[rank::ranks].tolist()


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
