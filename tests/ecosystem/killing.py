"""Kill every rank of a job with SIGKILL, at a place that the job chooses."""

import pickle
import signal
import time

import pytest

from tests.helpers.ranks import Ranks


def wait_to_be_killed(folder, rank, result):
    (folder / f"{rank}.result").write_bytes(pickle.dumps(result))
    (folder / f"{rank}.waits").touch()
    time.sleep(120)


def run_until_killed(folder, world_size, function, *args):
    """Runs `function(rank, *args)`, and returns what each rank gave to `wait_to_be_killed`."""
    everyone = range(world_size)
    with Ranks(world_size, function, *args) as ranks:
        ranks.wait_for(lambda: len(list(folder.glob("*.waits"))) == world_size or any(map(ranks.settled, everyone)))
        if any(map(ranks.settled, everyone)):
            pytest.fail(f"the job ended before it was killed: {ranks.results()}")
        ranks.kill()
        assert [process.exitcode for process in ranks.processes] == [-signal.SIGKILL] * world_size
    return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in everyone]
