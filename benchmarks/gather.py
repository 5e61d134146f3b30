"""Rank 0 and its helper in a large job: what the training thread loses, and whether the gather keeps up.

The other ranks are simulated in one more process. Each has the real journal and sender, and logs a loss for each
sample. A few threads take all the senders' turns, since thousands would only fight over the GIL. A rank journals the
steps that are due just before its turn, which sends rank 0 the same messages.
"""

import heapq
import multiprocessing
import os
import resource
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import ledger
from benchmarks.answers import Ints, expect, indices_in
from benchmarks.figures import Figure, count, duration
from benchmarks.processes import alone, together
from benchmarks.trivial_data import numbers_loader
from benchmarks.workspace import Workspace
from ledger.format import frames
from ledger.format.attempts import read_attempt, write_attempt
from ledger.format.directory import RunDirectory
from ledger.recording.drift import Progress
from ledger.recording.helper import Helper
from ledger.recording.journal import Journal
from ledger.recording.leader import Leader
from ledger.recording.messages import Receipt
from ledger.recording.options import OPTIONS
from ledger.recording.sender import Sender

_BATCH_SIZE, _STEPS_PER_SECOND, _LONGEST_STALL = 32, 10, 0.005
_BEHIND = OPTIONS.last_moments_seconds
"""A record that lags by more than this has a gap."""
_DESCRIPTORS, _THREADS = 1024, 16
# Longer than a job's, since here one process removes all the ranks' journals from one disk.
_CLOSE_SECONDS = 240.0
_LOSSES = np.random.default_rng(0).random(_BATCH_SIZE * 1024).astype(np.float32).astype("<f8").reshape(1024, -1)


@dataclass(frozen=True)
class _Job:
    path: Path
    other_nodes: Path
    ranks: int
    steps: int
    trains: bool
    """Whether rank 0's training thread is busy, on a core of its own. Otherwise the helper has that core."""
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
        self._frames = [_frames(job, rank, step, indices) for step, indices in enumerate(batches)]

    def deliver(self, step: int) -> None:
        """The batches up to that step's."""
        if due := self._frames[self.progress.reached[1] : step + 1]:
            self.journal.append(b"".join(due))
            self.progress.reached = 0, self.progress.reached[1] + len(due)


def _frames(job: _Job, rank: int, step: int, indices: Ints) -> bytes:
    fields = dict.fromkeys(frames.FIELDS[frames.BATCH], 0) | dict.fromkeys(("step", "batch", "serial", "seq"), step)
    fields |= {"rank": rank, "world_size": job.ranks, "position": step * job.ranks * _BATCH_SIZE + rank}
    fields["seed"] = fields["load_seed"] = hash((step, rank)) & 0xFFFFFFFF
    flags = frames.SEEDED | frames.ENDS_STEP | frames.ENDS_PASS * (step == job.steps - 1)
    losses = (_LOSSES[fields["seed"] % len(_LOSSES)] * np.float32(fields["seed"] / 2**32)).astype(np.float32)
    loss = frames.encode(
        frames.METRIC, frames.PER_SAMPLE, (0, step, step, rank, step), losses.astype("<f8").tobytes(), b"loss"
    )
    return frames.encode(frames.BATCH, flags, list(fields.values()), indices.tobytes()) + loss


class _SteppedSender(Sender):
    """A sender that its caller runs, in place of its own thread."""

    confirmed_steps = 0

    def leave(self) -> None:
        self._journal.close()
        self._closing = True

    @property
    def gone(self) -> bool:
        return self._stopped

    def _after_report(self, receipt: Receipt, closing: bool) -> float:
        self.confirmed_steps = self._progress.reached[1]
        return super()._after_report(receipt, closing)


class _TimedLeader(Leader):
    longest_turn = 0.0

    def run_once(self) -> float:
        began = time.thread_time()
        pause = super().run_once()
        self.longest_turn = max(self.longest_turn, time.thread_time() - began)
        return pause


class _Rank0(NamedTuple):
    lost: float
    """The share of the time in which the training thread did not run."""
    stolen: float
    """The share of the time in which the hypervisor gave its core to another machine. It is part of `lost`."""
    stall: float
    longest_turn: float
    """The most CPU time of the gather's thread at a stretch. Nothing else of the ledger's runs on that core."""
    helper_cpu: float
    unsealed: float
    """The share of the steps that was not in finished files when the last step ended."""


def figures(workspace: Workspace) -> Iterator[Figure]:
    sizes = workspace.sizes
    first, _, _ = _run(workspace, sizes.gather_ranks, trains=True)
    what = f"{count(sizes.gather_ranks)} ranks of batch {_BATCH_SIZE} at {_STEPS_PER_SECOND} steps a second"
    idle = alone(_idle_thread, sizes.gather_steps / _STEPS_PER_SECOND)
    lost, beside = f"{first.lost:.2%}", f"without the ledger {idle[0]:.2%}; taken by the hypervisor {first.stolen:.2%}"
    yield Figure(f"time that rank 0's training thread loses, {what}", lost, beside, "< 1%", first.lost < 0.01)
    beside, target = f"without the ledger {duration(idle[1])}", f"≤ {duration(_LONGEST_STALL)}"
    yield Figure("its longest stall", duration(first.stall), beside, target, first.stall <= _LONGEST_STALL)
    yield Figure("the longest turn of rank 0's gather thread", duration(first.longest_turn))
    stall = alone(_one_rank, workspace.folder(), sizes.gather_steps * 300)
    yield Figure(
        "the longest stall in a job of one rank that seals as it runs",
        duration(stall),
        beside,
        target,
        stall <= _LONGEST_STALL,
    )
    ranks = 16 * sizes.gather_ranks
    large, stepped, behind = _run(workspace, ranks, trains=False)
    load = large.helper_cpu / stepped
    yield Figure(
        f"the helper gathers {count(ranks)} ranks, with {count(_DESCRIPTORS)} descriptors",
        f"{load:.0%} of a core, {duration(behind)} behind",
        f"not sealed yet: {duration(large.unsealed * stepped)}",
        f"< 100%, ≤ {duration(_BEHIND)}",
        load < 1 and behind <= _BEHIND,
    )


def _run(workspace: Workspace, ranks: int, trains: bool) -> tuple[_Rank0, float, float]:
    job = _Job(workspace.folder(), workspace.folder(), ranks, workspace.sizes.gather_steps, trains)
    job = replace(job, attempt_id=alone(_create_run, job))
    here, there = multiprocessing.Pipe()
    first, (stepped, behind) = together(partial(_rank_0, job, here), partial(_other_ranks, job, there))
    alone(_check, job)
    return first, stepped, behind


def _create_run(job: _Job) -> str:
    """Returns the id of its attempt."""
    ledger.record(numbers_loader(job.samples), job.path, local=True).close()
    directory = RunDirectory.open(job.path)
    attempt = read_attempt(directory, 0)
    processes = tuple(replace(attempt.processes[0], rank=rank, process=rank) for rank in range(job.ranks))
    shape = {"world_size": job.ranks, "batch_size": _BATCH_SIZE, "batches_per_epoch": job.steps}
    write_attempt(directory, replace(attempt, processes=processes, each_once=False, **shape))
    RunDirectory.create(job.other_nodes, directory.run_id)
    return attempt.id


def _cores() -> tuple[list[int], list[int]]:
    """The first, and the rest."""
    cores = sorted(os.sched_getaffinity(0))
    return cores[:1], cores[1:] or cores


def _pin(pid: int, cores: list[int]) -> None:
    for thread in os.listdir(f"/proc/{pid}/task"):
        os.sched_setaffinity(int(thread), cores)


def _cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _stolen_seconds(core: int) -> float:
    (line,) = (line for line in Path("/proc/stat").read_text().splitlines() if line.startswith(f"cpu{core} "))
    return int(line.split()[8]) / os.sysconf("SC_CLK_TCK")


def _train(until: float) -> float:
    """Small torch calls, as a training thread makes them. Returns the longest time between two."""
    weights, longest, last = torch.ones(8), 0.0, time.monotonic()
    while last < until:
        weights.mul_(1.0)
        longest, last = max(longest, (now := time.monotonic()) - last), now
    return longest


def _idle_thread(seconds: float) -> tuple[float, float]:
    _pin(os.getpid(), _cores()[0])
    cpu = time.thread_time()
    stall = _train(time.monotonic() + seconds)
    return max(0.0, 1 - (time.thread_time() - cpu) / seconds), stall


def _one_rank(path: Path, batches: int) -> float:
    """The longest time between two batches of a real loader, from its second on."""
    losses = torch.rand(_BATCH_SIZE)
    with ledger.record(numbers_loader(batches * _BATCH_SIZE, batch_size=_BATCH_SIZE), path, local=True) as loader:
        times = np.fromiter(((loader.log(loss=losses), time.monotonic())[1] for _ in loader), float, batches)
        sealed = list(path.glob("batches/*.arrow"))
    expect("whether it sealed as it ran", [bool(sealed)], [batches > 60_000])
    return float(np.diff(times).max())


def _rank_0(job: _Job, pipe: Connection) -> _Rank0:
    first, rest = _cores()
    resource.setrlimit(resource.RLIMIT_NOFILE, (_DESCRIPTORS, _DESCRIPTORS))
    _pin(os.getpid(), first)
    directory, helper = RunDirectory.open(job.path), Helper(job.ranks, loopback_only=True)
    rank = _Rank(job, directory, 0, job.batches()[:, 0])
    leader = _TimedLeader(helper, job.ranks, directory, rank.journal, rank.progress, checks_early=True)
    pipe.send(helper.endpoint())
    assert helper.process is not None
    _pin(pid := helper.process.pid, rest if job.trains else first)
    leader.start()
    pipe.recv()
    stolen = _stolen_seconds(first[0])
    began, cpu, helper_cpu, stall = time.monotonic(), time.thread_time(), _cpu_seconds(pid), 0.0
    for step in range(job.steps):
        rank.deliver(step)
        until = began + (step + 1) / _STEPS_PER_SECOND
        stall = max(stall, _train(until)) if job.trains else time.sleep(max(0, until - time.monotonic())) or 0.0
    lost = 1 - (time.thread_time() - cpu) / (time.monotonic() - began)
    stolen = (_stolen_seconds(first[0]) - stolen) / (time.monotonic() - began)
    pipe.recv()
    helper_cpu, longest_turn = _cpu_seconds(pid) - helper_cpu, leader.longest_turn
    sealed = max((int(file.name.split("-")[-2]) + 1 for file in job.path.glob("batches/*.arrow")), default=0)
    rank.journal.close()
    expect("what the gather left undone", [leader.finish(_CLOSE_SECONDS, patient=True)], [None])
    return _Rank0(lost, stolen, stall, longest_turn, helper_cpu, 1 - sealed / job.steps)


def _other_ranks(job: _Job, pipe: Connection) -> tuple[float, float]:
    """Returns the seconds that the steps took, and by how many rank 0 then lagged the rank that it knew least of."""
    _pin(os.getpid(), _cores()[1])
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, job.ranks + 200), hard))
    directory, batches = RunDirectory.open(job.other_nodes), job.batches()
    ranks = {number: _Rank(job, directory, number, batches[:, number]) for number in range(1, job.ranks)}
    endpoint = pipe.recv()
    senders = [_SteppedSender(endpoint, number, job.ranks, one.journal, one.progress) for number, one in ranks.items()]

    def take_turns(own: list[tuple[_Rank, _SteppedSender]]) -> None:
        turns = [(began + at / len(own) * own[at][1]._interval, at) for at in range(len(own))]
        while turns:
            due, at = heapq.heappop(turns)
            time.sleep(max(0, due - time.monotonic()))
            rank, sender = own[at]
            rank.deliver(int((time.monotonic() - began) * _STEPS_PER_SECOND))
            if is_over.is_set():
                sender.leave()
            pause = sender.run_once()
            if not sender.gone:
                heapq.heappush(turns, (time.monotonic() + pause, at))

    for rank in ranks.values():
        rank.deliver(0)  # which makes its file
    pairs, is_over, began = list(zip(ranks.values(), senders, strict=True)), threading.Event(), time.monotonic()
    with ThreadPoolExecutor(_THREADS) as pool:
        sending = [pool.submit(take_turns, pairs[at::_THREADS]) for at in range(min(_THREADS, len(pairs)))]
        pipe.send("all are ready")
        time.sleep(stepped := job.steps / _STEPS_PER_SECOND)
        behind = stepped - min(sender.confirmed_steps for sender in senders) / _STEPS_PER_SECOND
        pipe.send("all have stepped")
        is_over.set()
        for one in sending:
            one.result(_CLOSE_SECONDS)
    return stepped, behind


def _check(job: _Job) -> None:
    expect("the journals left", [*job.path.rglob("*.journal"), *job.other_nodes.rglob("*.journal")], [])
    run = ledger.open(job.path)
    expect("the samples gathered", indices_in(run.batches()), job.batches().ravel())
    expect("the losses gathered", [len(run.metrics("loss"))], [job.steps * job.ranks])
    expect("the problems of the gathered run", run.verify(), [])
