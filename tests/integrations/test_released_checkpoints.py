"""A checkpoint of release 0.1.0, which dealt batches its own way, finishes its epoch with every sample once."""

import json
from pathlib import Path

from tests.helpers.framework_oracle import as_launched
from tests.helpers.ranks import run_ranks
from tests.released.frameworks import JOBS, SAVED_STEP, SIZE, STEPS_IN_EPOCH

FROZEN = json.loads((Path(__file__).parents[1] / "released/0.1.0/frameworks.json").read_text())


def unbroken_and_resumed(rank, folder):
    as_launched(rank, 2)
    return {
        name: [job(folder / name, variant, entry)[0] for entry in (None, FROZEN[name]["entry"])]
        for name, (job, variant) in JOBS.items()
    }


def test_the_epoch_is_finished_and_the_next_is_the_frameworks(tmp_path):
    ranks = run_ranks(2, unbroken_and_resumed, tmp_path, deadline=270)
    left = 2 * STEPS_IN_EPOCH - SAVED_STEP
    for name, frozen in FROZEN.items():
        epoch = [fed[STEPS_IN_EPOCH:] + rank[name][1][:left] for fed, rank in zip(frozen["fed"], ranks, strict=True)]
        assert sorted(index for fed in epoch for batch in fed for index in batch) == list(range(SIZE)), name
        for unbroken, resumed in (rank[name] for rank in ranks):
            assert resumed[left:] == unbroken[2 * STEPS_IN_EPOCH :], name
