"""Two torchrun agents record to a bucket, lose every process and every disk, and a job on a new shape goes on.

This file is also the agents' script. With LEDGER_TEST_LEASE=30 and -s, it has the default lease and prints its figures.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import ledger
from ledger.recording.options import OPTIONS
from ledger.recording.recovery import recover
from ledger.recording.spool import Upload
from tests.helpers.fault_jobs import Job, die, together, wait_until
from tests.helpers.loops import Noisy, told
from tests.helpers.lost_batches import named_gaps
from tests.helpers.ranks import NO_DNS, run_ranks
from tests.helpers.troubles import freeze, helpers_of, is_running, signal_all

SIZE, STEP = 240, 12
"""The samples of an epoch, and those of a step on any shape."""
PACE, STEPS_BEFORE, STEPS_AFTER = 0.05, 120, 30
"""The job runs for well over the five seconds that it may lose."""


def record(path, rank, ranks):
    data = Noisy(SIZE)
    plain = DataLoader(data, STEP // ranks, sampler=DistributedSampler(data, ranks, rank))
    return ledger.record(plain, path, seed=1, seeding="sample")


def train(job, url, steps=None):
    """Without `steps`, it keeps a steady pace and saves after each step, until it is killed."""
    OPTIONS.lease_seconds = float(os.environ.get("LEDGER_TEST_LEASE", 2))
    rank = dist.get_rank()
    with record(url, rank, dist.get_world_size()) as loader:
        started = time.monotonic()
        if saved := job.saved() if steps else None:
            loader.load_state_dict(saved)
        for batch in loader.forever():
            row = {"step": loader.current.step, "rank": rank, "batch": batch.tolist(), "time": time.monotonic()}
            with open(job.notes_file(rank), "a") as file:
                print(json.dumps(row), file=file)
            together()
            if loader.step == steps:
                break
            if not steps:
                if rank == 0:
                    (draft := job.home / "draft").write_text(json.dumps(loader.state_dict()))
                    draft.replace(job.checkpoint)
                time.sleep(PACE)
    return started


def go_on(rank, job, url, environment, steps):
    os.environ |= environment | {"LEDGER_SPOOL": str(job.directory(job.nodes[rank]))}
    return train(job, url, steps)


def start_agent(job, url, node, port):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    command += [f"--log-dir={job.directory(node)}-logs", "-m", "tests.buckets.test_lost_disks", str(job.home), url]
    variables = NO_DNS | {"LEDGER_SPOOL": str(job.directory(node)), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | variables)


def train_and_lose_everything(job, url):
    """Returns the time of the kill."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    agents = [start_agent(job, url, node, port) for node in job.nodes]

    def reach(steps):
        def is_there():
            assert all(agent.poll() is None for agent in agents)
            time.sleep(PACE)
            return len(job.notes(0)) >= steps

        wait_until(is_there, 120)

    try:
        reach(STEPS_BEFORE)
        # The uploader goes a few steps ahead of the rest, so that the last checkpoint is sure to be past the record.
        (rank_0,) = helpers_of(agents[0].pid, b"test_lost_disks")
        assert freeze(*helpers_of(rank_0, b"ledger.buckets.remote"))
        reach(len(job.notes(0)) + 3)
    finally:
        signal_all(family := freeze(*(agent.pid for agent in agents)), signal.SIGKILL)
        killed = time.monotonic()
        for agent in agents:
            agent.wait(30)
    wait_until(lambda: not any(map(is_running, family)))
    for node in job.nodes:
        shutil.rmtree(job.directory(node))
    return killed


def test_a_job_that_loses_every_process_and_disk_resumes_on_a_new_shape(store, url, run, tmp_path):
    first = Job(tmp_path, nodes=(0, 1))
    killed = train_and_lose_everything(first, url)
    second, end = first.next(nodes=(2, 3, 3)), len(first.notes(0)) + STEPS_AFTER
    started = run_ranks(3, go_on, second, url, store.environment, end)[0]

    resumed_at = second.notes(0)[0]["step"]
    assert resumed_at >= len(first.notes(0)) - 1
    received = [row for row in first.all_notes() if row["step"] < resumed_at] + second.all_notes()
    with record(run, 0, 1) as unbroken:
        for step, whole in zip(range(end), unbroken.forever(), strict=False):
            shards = [row["batch"] for row in received if row["step"] == step]
            assert [sample for turn in zip(*shards, strict=True) for sample in turn] == whole.tolist(), step

    opened = ledger.open(url)
    gap = named_gaps(opened)
    assert [(row["step"], row["rank"], row["indices"]) for row in opened.batches().to_pylist()] == [
        (row["step"], row["rank"], [sample[0] for sample in row["batch"]])
        for row in received
        if (row["rank"], row["step"]) not in gap
    ]
    lost = [row for row in received if (row["rank"], row["step"]) in gap]
    assert len(lost) == len(gap)
    assert {(0, resumed_at - 1), (1, resumed_at - 1)} <= gap
    assert all(row["step"] < resumed_at for row in lost)
    seconds = killed - min(row["time"] for row in lost)
    print(f"{seconds:.1f} s of steps are missing. The next job had started {started - killed:.1f} s after the kill.")
    assert seconds <= 5


def die_in_start_up(rank, job, url, environment):
    Upload.publish = lambda *_: die()
    go_on(rank, job, url, environment, 1)


def test_a_job_that_died_in_start_up_leaves_nothing_in_the_way(store, url, tmp_path, monkeypatch):
    """A job on another node gives its attempt's number to another attempt."""

    def launch_on(node):
        monkeypatch.setenv("LEDGER_SPOOL", str(job.directory(node)))
        with told() as said, record(url, 0, 1) as loader:
            if states:
                loader.load_state_dict(states[-1])
            assert len(list(loader)) == SIZE // STEP
            states.append(loader.state_dict())
        assert not said

    job, states = Job(tmp_path, nodes=(0,)), []
    launch_on(0)
    assert run_ranks(1, die_in_start_up, job, url, store.environment, may_die=True) == [None]
    launch_on(1)
    (left,) = job.directory(0).glob("*/*")
    assert recover(url, [left]).problems == []
    launch_on(0)
    assert not os.listdir(job.directory(0))
    assert (len(ledger.open(url).batches()), ledger.open(url).verify()) == (3 * SIZE // STEP, [])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Job(Path(sys.argv[1])), sys.argv[2])
