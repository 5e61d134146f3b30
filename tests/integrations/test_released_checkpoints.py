"""The checkpoints that releases wrote under the frameworks resume."""

import json

from tests.helpers.framework_oracle import as_launched
from tests.helpers.ranks import run_ranks
from tests.released.frameworks import JOBS, SAVED_STEP, SIZE, STEPS_IN_EPOCH
from tests.released.jobs import HERE

FIRST, *LATER = (json.loads(path.read_text()) for path in sorted(HERE.glob("*/frameworks.json")))


def unbroken_and_resumed(rank, folder):
    as_launched(rank, 2)
    return {
        name: [
            job(folder / name, variant, entry)[0] for entry in (None, *(one[name]["entry"] for one in (FIRST, *LATER)))
        ]
        for name, (job, variant) in JOBS.items()
    }


def test_released_checkpoints_resume(tmp_path):
    ranks = run_ranks(2, unbroken_and_resumed, tmp_path, deadline=270)
    check_the_epoch_is_finished_and_the_next_is_the_frameworks(ranks)
    check_the_job_goes_on_as_the_unbroken_one(ranks)


def check_the_epoch_is_finished_and_the_next_is_the_frameworks(ranks):
    """Release 0.1.0 dealt batches its own way."""
    left = 2 * STEPS_IN_EPOCH - SAVED_STEP
    for name, frozen in FIRST.items():
        epoch = [fed[STEPS_IN_EPOCH:] + rank[name][1][:left] for fed, rank in zip(frozen["fed"], ranks, strict=True)]
        assert sorted(index for fed in epoch for batch in fed for index in batch) == list(range(SIZE)), name
        for unbroken, resumed, *_ in (rank[name] for rank in ranks):
            assert resumed[left:] == unbroken[2 * STEPS_IN_EPOCH :], name


def check_the_job_goes_on_as_the_unbroken_one(ranks):
    for at, release in enumerate(LATER, 2):
        for name, frozen in release.items():
            for fed, rank in zip(frozen["fed"], ranks, strict=True):
                assert fed + rank[name][at] == rank[name][0], name
