"""Rank 0 gathering and sealing for a large job, on one core.

The other ranks are simulated in one more process. Each has the real journal and sender. One thread
takes all the senders' turns, over one connection, since a thousand would only fight over the GIL.
"""

import heapq
import os
import resource
import socket
import time
from collections.abc import Callable, Iterator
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
from ledger.recording.collector import Collector
from ledger.recording.drift import Progress
from ledger.recording.journal import Journal
from ledger.recording.sender import Sender

_BATCH_SIZE, _STEPS_PER_SECOND, _BEHIND = 32, 10, 5.0
_LOOPBACK = "127.0.0.1"
# Longer than a job's, since here one thread removes all the ranks' journals from one disk.
_CLOSE_SECONDS = 120.0


@dataclass(frozen=True)
class _Job:
    path: Path
    other_nodes: Path
    ranks: int
    steps: int
    port: int
    attempt_id: str = ""

    @property
    def samples(self) -> int:
        return self.steps * self.ranks * _BATCH_SIZE

    def batches(self) -> Ints:
        """Indices by step and rank."""
        return np.random.default_rng(0).permutation(self.samples).reshape(self.steps, self.ranks, _BATCH_SIZE)


class _Rank:
    def __init__(self, job: _Job, directory: RunDirectory, rank: int, batches: Ints) -> None:
        self.journal, self.progress = Journal(directory, rank, 0, job.attempt_id), Progress()
        self._frames = [_frame(job, rank, step, indices) for step, indices in enumerate(batches)]

    def deliver(self, step: int) -> None:
        self.journal.append(self._frames[step])
        self.progress.note(0, step)


def _frame(job: _Job, rank: int, step: int, indices: Ints) -> bytes:
    fields = dict.fromkeys(frames.FIELDS[frames.BATCH], 0) | dict.fromkeys(("step", "batch", "serial", "seq"), step)
    fields |= {"rank": rank, "world_size": job.ranks, "position": step * job.ranks * _BATCH_SIZE + rank}
    fields["seed"] = fields["load_seed"] = hash((step, rank)) & 0xFFFFFFFF
    flags = frames.SEEDED | frames.ENDS_STEP | frames.ENDS_PASS * (step == job.steps - 1)
    return frames.encode(frames.BATCH, flags, list(fields.values()), indices.tobytes())


class _SteppedSender(Sender):
    """A sender that its caller runs, in place of its own thread."""

    def leave(self) -> None:
        self._closing = True

    @property
    def gone(self) -> bool:
        return self._stopped

    @property
    def unconfirmed(self) -> float:
        """The share of the journal for which rank 0's receipt has not come."""
        return sum(file.size - self._confirmed.get(file, 0) for file in self._journal.files) / self._journal.written


def figures(workspace: Workspace) -> Iterator[Figure]:
    sizes = workspace.sizes
    with socket.create_server((_LOOPBACK, 0), backlog=4096) as listener:
        port = listener.getsockname()[1]
        job = _Job(workspace.folder(), workspace.folder(), sizes.gather_ranks, sizes.gather_steps, port)
        job = replace(job, attempt_id=alone(_create_run, job))
        (running, closing), (stepped, behind) = together(partial(_rank_0, job, listener), partial(_other_ranks, job))
    alone(_check, job)
    # Sealing what is left at the end is part of keeping up, so it is charged to the steps too.
    load, rate = (running.cpu + closing.cpu) / stepped, job.steps / stepped
    yield Figure(
        f"rank 0 gathers {count(job.ranks)} ranks of batch {_BATCH_SIZE}",
        f"{load:.0%} of a core at {rate:.1f} steps a second, {duration(behind)} behind",
        f"memory {megabytes(running.memory)}",
        f"< 100% at {_STEPS_PER_SECOND}, ≤ {duration(_BEHIND)}",
        load < 1 and round(rate, 1) >= _STEPS_PER_SECOND and behind <= _BEHIND,
    )


def _create_run(job: _Job) -> str:
    """Returns the id of its attempt."""
    ledger.record(numbers_loader(job.samples), job.path, local=True).close()
    directory = RunDirectory.open(job.path)
    attempt = read_attempt(directory, 0)
    processes = tuple(replace(attempt.processes[0], rank=rank, process=rank) for rank in range(job.ranks))
    shape = {"world_size": job.ranks, "batch_size": _BATCH_SIZE, "batches_per_epoch": job.steps}
    write_attempt(directory, replace(attempt, processes=processes, **shape))
    RunDirectory.create(job.other_nodes, directory.run_id)
    return attempt.id


def _settle(job: _Job, cores: list[int]) -> None:
    os.sched_setaffinity(0, cores)
    needed, (soft, hard) = job.ranks + 100, resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, needed), hard))


def _paced(steps: int, pass_time: Callable[[float], None]) -> Iterator[int]:
    """Steps at the job's pace. It ends when the last step's time is up."""
    began = time.monotonic()
    for step in range(steps):
        yield step
        pass_time(began + (step + 1) / _STEPS_PER_SECOND)


def _sleep_until(moment: float) -> None:
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)


def _rank_0(job: _Job, listener: socket.socket) -> tuple[Cost, Cost]:
    _settle(job, sorted(os.sched_getaffinity(0))[:1])
    server = dist.TCPStore(
        _LOOPBACK, job.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    directory = RunDirectory.open(job.path)
    rank = _Rank(job, directory, 0, job.batches()[:, 0])
    collector = Collector(dist.TCPStore(_LOOPBACK, job.port), job.ranks, directory, rank.journal, rank.progress)
    server.set("rank 0 is ready", "")
    server.wait(["all are ready"])

    def train() -> None:
        collector.start()
        for step in _paced(job.steps, _sleep_until):
            rank.deliver(step)
        server.wait(["all have stepped"])

    def close() -> None:
        rank.journal.close()
        expect("what the gather left undone", [collector.finish(_CLOSE_SECONDS), collector.error], [None, None])

    return measure(train)[0], measure(close)[0]


def _other_ranks(job: _Job) -> tuple[float, float]:
    """Returns the seconds that the steps took, and by how many rank 0 then lagged the rank that it knew least of."""
    cores = sorted(os.sched_getaffinity(0))
    _settle(job, cores[1:] or cores)
    store = dist.TCPStore(_LOOPBACK, job.port)
    store.wait(["rank 0 is ready"])
    directory, batches = RunDirectory.open(job.other_nodes), job.batches()
    ranks = {number: _Rank(job, directory, number, batches[:, number]) for number in range(1, job.ranks)}
    senders = {number: _SteppedSender(store, number, rank.journal, rank.progress) for number, rank in ranks.items()}
    turns = [(0.0, number) for number in senders]

    def take_turns(until: float) -> None:
        while turns and max(turns[0][0], time.monotonic()) < until:
            due, number = heapq.heappop(turns)
            _sleep_until(due)
            pause = senders[number].run_once()
            if not senders[number].gone:
                heapq.heappush(turns, (time.monotonic() + pause, number))
        if turns:
            _sleep_until(until)

    store.set("all are ready", "")
    began = time.monotonic()
    for step in _paced(job.steps, take_turns):
        for rank in ranks.values():
            rank.deliver(step)
    stepped = time.monotonic() - began
    behind = stepped * max(sender.unconfirmed for sender in senders.values())
    store.set("all have stepped", "")
    for number, rank in ranks.items():
        rank.journal.close()
        senders[number].leave()
    turns[:] = [(0.0, number) for number in senders]
    take_turns(time.monotonic() + _CLOSE_SECONDS)
    expect("the senders' errors", [sender.error for sender in senders.values() if sender.error], [])
    return stepped, behind


def _check(job: _Job) -> None:
    expect("the journals left", [*job.path.rglob("*.journal"), *job.other_nodes.rglob("*.journal")], [])
    run = ledger.open(job.path)
    expect("the samples gathered", indices_in(run.batches()), job.batches().ravel())
    expect("the problems of the gathered run", run.verify(), [])
