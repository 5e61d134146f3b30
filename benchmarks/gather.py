"""Rank 0 gathering and sealing for a large job, on one core.

The other ranks are simulated in one more process. Each has the real journal, sender thread and
connection to the store; only its loader is left out.
"""

import os
import resource
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch.distributed as dist

import ledger
from benchmarks.answers import Ints, expect, indices_in
from benchmarks.figures import Figure, count, duration, megabytes
from benchmarks.meter import Cost, measure
from benchmarks.processes import alone, together
from benchmarks.trivial_data import numbers_loader
from benchmarks.workspace import Workspace
from ledger.format import frames
from ledger.format.attempts import read_attempt, write_attempt
from ledger.format.directory import RunDirectory
from ledger.writing.background import Background
from ledger.writing.collector import Collector
from ledger.writing.drift import Progress
from ledger.writing.journal import Journal
from ledger.writing.registry import CLOSE_SECONDS
from ledger.writing.sender import Sender

_BATCH_SIZE, _STEPS_PER_SECOND = 32, 10
_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class _Job:
    path: Path
    other_nodes: Path
    ranks: int
    steps: int
    port: int

    @property
    def samples(self) -> int:
        return self.steps * self.ranks * _BATCH_SIZE

    def batches(self) -> Ints:
        """Indices by step and rank."""
        return np.random.default_rng(0).permutation(self.samples).reshape(self.steps, self.ranks, _BATCH_SIZE)


class _Rank:
    def __init__(self, job: _Job, directory: RunDirectory, rank: int) -> None:
        self.journal, self.progress = Journal(directory, rank, 0), Progress()
        self._job, self._rank = job, rank

    def deliver(self, step: int, indices: Ints) -> None:
        job, rank = self._job, self._rank
        fields = dict.fromkeys(frames.FIELDS[frames.BATCH], 0) | dict.fromkeys(("step", "batch", "serial", "seq"), step)
        fields |= {"rank": rank, "world_size": job.ranks, "position": step * job.ranks * _BATCH_SIZE + rank}
        fields["seed"] = fields["load_seed"] = hash((step, rank)) & 0xFFFFFFFF
        flags = frames.SEEDED | frames.ENDS_STEP | frames.ENDS_PASS * (step == job.steps - 1)
        self.journal.append(frames.encode(frames.BATCH, flags, list(fields.values()), indices.tobytes()))
        self.progress.note(0, step)

    def close(self, gather: Background) -> None:
        self.journal.close()
        expect("what the gather left undone", [gather.finish(CLOSE_SECONDS), gather.alarm], [None, None])


def figures(workspace: Workspace) -> Iterator[Figure]:
    sizes = workspace.sizes
    with socket.create_server((_LOOPBACK, 0), backlog=4096) as listener:
        port = listener.getsockname()[1]
        job = _Job(workspace.folder(), workspace.folder(), sizes.gather_ranks, sizes.gather_steps, port)
        alone(_create_run, job)
        (running, closing), stepped = together(partial(_rank_0, job, listener), partial(_other_ranks, job))
    alone(_check, job)
    # Sealing what is left at the end is part of keeping up, so it is charged to the steps too.
    load, rate = (running.cpu + closing.cpu) / stepped, job.steps / stepped
    yield Figure(
        f"rank 0 gathers {count(job.ranks)} ranks of batch {_BATCH_SIZE}",
        f"{load:.0%} of a core at {rate:.1f} steps a second",
        f"{megabytes(running.memory)}; `close` waits {duration(closing.wall)}",
        f"< 100% at {_STEPS_PER_SECOND}",
        load < 1 and round(rate, 1) >= _STEPS_PER_SECOND,
    )


def _create_run(job: _Job) -> None:
    ledger.record(numbers_loader(job.samples), job.path, local=True).close()
    directory = RunDirectory.open(job.path)
    attempt = read_attempt(directory, 0)
    processes = tuple(replace(attempt.processes[0], rank=rank, process=rank) for rank in range(job.ranks))
    shape = {"world_size": job.ranks, "batch_size": _BATCH_SIZE, "batches_per_epoch": job.steps}
    write_attempt(directory, replace(attempt, processes=processes, **shape))
    RunDirectory.create(job.other_nodes, directory.run_id)


def _settle(job: _Job, cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)
    needed, (soft, hard) = 4 * job.ranks + 100, resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))


def _paced(steps: int) -> Iterator[int]:
    """Steps at the job's pace. It ends when the last step's time is up."""
    began = time.monotonic()
    for step in range(steps):
        yield step
        time.sleep(max(0.0, began + (step + 1) / _STEPS_PER_SECOND - time.monotonic()))


def _rank_0(job: _Job, listener: socket.socket) -> tuple[Cost, Cost]:
    _settle(job, sorted(os.sched_getaffinity(0))[:1])
    server = dist.TCPStore(
        _LOOPBACK, job.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    directory, batches = RunDirectory.open(job.path), job.batches()[:, 0].copy()
    rank = _Rank(job, directory, 0)
    collector = Collector(dist.TCPStore(_LOOPBACK, job.port), job.ranks, directory, rank.journal, rank.progress)
    server.set("rank 0 is ready", "")
    server.wait(["all are ready"])

    def train() -> None:
        collector.start()
        for step in _paced(job.steps):
            rank.deliver(step, batches[step])
        server.wait(["all have stepped"])

    return measure(train)[0], measure(partial(rank.close, collector))[0]


def _other_ranks(job: _Job) -> float:
    """Returns the seconds that the steps took."""
    cores = sorted(os.sched_getaffinity(0))
    _settle(job, cores[1:] or cores)
    store = dist.TCPStore(_LOOPBACK, job.port)
    store.wait(["rank 0 is ready"])
    directory, batches = RunDirectory.open(job.other_nodes), job.batches()
    ranks = {number: _Rank(job, directory, number) for number in range(1, job.ranks)}
    senders = [
        Sender(dist.TCPStore(_LOOPBACK, job.port), number, rank.journal, rank.progress)
        for number, rank in ranks.items()
    ]
    for sender in senders:
        sender.start()
    store.set("all are ready", "")
    began = time.monotonic()
    for step in _paced(job.steps):
        for number, rank in ranks.items():
            rank.deliver(step, batches[step, number])
    stepped = time.monotonic() - began
    store.set("all have stepped", "")
    with ThreadPoolExecutor(job.ranks) as pool:
        list(pool.map(_Rank.close, ranks.values(), senders))
    return stepped


def _check(job: _Job) -> None:
    expect("the journals left", [*job.path.rglob("*.journal"), *job.other_nodes.rglob("*.journal")], [])
    run = ledger.open(job.path)
    expect("the samples gathered", indices_in(run.batches()), job.batches().ravel())
    expect("the problems of the gathered run", run.verify(), [])
