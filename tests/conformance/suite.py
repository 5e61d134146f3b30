"""The tests that every integration passes. The oracle is the same framework without the ledger."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import pytest

import ledger
from tests.conformance.job import EPOCHS, Job, run_job
from tests.conformance.randomness import RandomJob, run_jobs
from tests.helpers.devices import RANKS
from tests.helpers.framework_oracle import assert_recorded, since

SHAPES = {"1 rank": (1, False), "2 ranks": (2, False), "2 ranks, drop_last": (2, True)}


class Outcome(NamedTuple):
    """Each has one entry for each rank."""

    fed: tuple
    weights: tuple


def assert_record_is(path, fed):
    assert set(ledger.open(path).batches()["rank"].to_pylist()) == set(range(len(fed)))
    for rank, batches in enumerate(fed):
        assert_recorded(path, batches, rank)


class Conformance:
    """A subclass names its `adapter`, a module of `tests.conformance.adapters`."""

    adapter = None
    needs_process_group = False
    more_cases = ()
    """Those with other settings of Accelerate's for loaders, which change what is drawn."""
    options = {}  # noqa: RUF012
    """For `ledger.record`, with a loader that has no `DistributedSampler`."""

    @classmethod
    def run(cls, launch, job):
        killed = job.dies_in_step is not None
        ranks = launch(job.world_size, run_job, cls.adapter.train, job, grouped=cls.needs_process_group, killed=killed)
        return None if killed else Outcome(*zip(*ranks, strict=True))

    @pytest.fixture(scope="class", params=[name for name, (ranks, _) in SHAPES.items() if ranks in RANKS])
    @classmethod
    def shape(cls, request):
        return SHAPES[request.param]

    @pytest.fixture(scope="class")
    @classmethod
    def plain(cls, launch, shape, tmp_path_factory):
        outcome = cls.run(launch, Job(tmp_path_factory.mktemp("plain"), *shape))
        # An oracle that did not shuffle each epoch anew, or split the data, would let those faults pass.
        firsts = [tuple(one.indices) for fed in outcome.fed for one in fed[:: len(fed) // EPOCHS]]
        assert len(set(firsts)) == EPOCHS * shape[0]
        return outcome

    def test_it_trains_as_the_plain_framework_does(self, launch, shape, plain, tmp_path):
        job = Job(tmp_path, *shape, recorded=True)
        ours = self.run(launch, job)
        assert ours.fed == plain.fed
        assert ours.weights == plain.weights
        assert_record_is(job.run, plain.fed)

    @pytest.mark.parametrize("ranks", RANKS)
    def test_with_seeding_off_it_draws_as_the_plain_job_does(self, launch, tmp_path, ranks):
        cases = [*itertools.product([{}], ["shuffle", "own"], [0, 2]), *self.more_cases]
        options = {"seeding": "off"} | self.options
        plain = [
            RandomJob(tmp_path / str(at), ranks, False, config=config, order=order, workers=workers, epochs=2)
            for at, (config, order, workers) in enumerate(cases)
        ]
        jobs = plain + [replace(job, recorded=True, options=options, fed=[]) for job in plain]
        for outcomes in launch(ranks, run_jobs, self.adapter.train, jobs, grouped=self.needs_process_group):
            theirs, ours = outcomes[: len(cases)], outcomes[len(cases) :]
            assert [case for case, one, other in zip(cases, theirs, ours, strict=True) if one != other] == []
        for job, (fed, _) in zip(plain, theirs, strict=True):
            assert_recorded(job.run, fed, ranks - 1)

    def test_it_does_so_after_a_kill(self, launch, shape, plain, tmp_path):
        """The checkpoint is one step into the second epoch, and the kill loses a step and a half."""
        saved = (plain.fed[0][-1].step + 1) // EPOCHS + 1
        job = Job(tmp_path, *shape, recorded=True, save_every=saved)
        self.run(launch, replace(job, dies_in_step=saved + 1))
        for early, whole in zip(job.fed_before_death(), plain.fed, strict=True):
            assert early == whole[: len(early)]

        ours = self.run(launch, replace(job, resumes=True))
        assert ours.fed == tuple(since(fed, saved) for fed in plain.fed)
        assert ours.weights == plain.weights
        assert_record_is(job.run, plain.fed)
