"""The bytes that a job sends to a bucket, beside those that the run keeps there. The store is moto, on loopback.

The job and all of the ledger's intervals run `_HASTE` times faster than usual, which leaves each upload as it would be.
"""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

import ledger
from benchmarks.answers import expect
from benchmarks.figures import TIMES, Figure, count, times
from benchmarks.processes import alone
from benchmarks.workspace import Workspace
from ledger.recording.options import OPTIONS
from tests.helpers.stores import Server, bytes_sent, is_write

_LIMIT, _HASTE = 2.0, 20


class _Job(NamedTuple):
    batch_size: int
    steps_a_second: float
    logs: str
    is_stream: bool = False


_JOBS = [
    _Job(256, 20, "each sample's loss"),
    _Job(256, 20, "nothing"),
    _Job(32, 20, "the batch's loss"),
    _Job(256, 20, "the batch's loss", is_stream=True),
    _Job(32, 1, "the batch's loss"),
]


class _Documents(IterableDataset):
    def __iter__(self) -> Iterator[str]:
        return (f"shard-{number // 1000:05d}/{number % 1000:06d}" for number in torch.randperm(10**6).tolist())


def figures(workspace: Workspace) -> Iterator[Figure]:
    seconds = workspace.sizes.upload_seconds
    for job in _JOBS if seconds > 100 else _JOBS[:1]:
        sent, kept, idle = alone(_measure, job, seconds, workspace.folder())
        kind = "a stream with keys" if job.is_stream else "indices"
        pace = f"{job.steps_a_second:g} {TIMES} {job.batch_size} samples a second"
        yield Figure(
            f"bytes uploaded: {kind}, {pace}, logging {job.logs}",
            f"{times(sent / kept)} those kept; {idle} while idle",
            f"{count(kept)} kept after {seconds:g} s",
            f"≤ {times(_LIMIT)}; 0",
            sent <= _LIMIT * kept and not idle,
        )


def _measure(job: _Job, seconds: float, spool: os.PathLike) -> tuple[int, int, int]:
    """The bytes sent, the bytes kept, and those sent during a pause of the job."""
    with closing(Server()) as server:
        os.environ |= server.environment | {"LEDGER_SPOOL": str(spool)}
        for name in "upload", "send", "last_moments", "tiny_epoch", "unsealed":
            setattr(OPTIONS, f"{name}_seconds", getattr(OPTIONS, f"{name}_seconds") / _HASTE)
        url, steps = f"{server.new_bucket()}/run", round(seconds * job.steps_a_second)
        data, options = (_Documents(), {"key_of": str}) if job.is_stream else (range(10**6), {})
        plain = DataLoader(data, job.batch_size, shuffle=not job.is_stream, collate_fn=len)
        with server.requests() as in_all, ledger.record(plain, url, **options) as loader:
            began = time.monotonic()
            for step, size in zip(range(steps), loader.forever(), strict=False):
                if job.logs != "nothing":
                    loader.log(loss=torch.rand(size if job.logs == "each sample's loss" else ()))
                time.sleep(max(0.0, began + (step + 1) / job.steps_a_second / _HASTE - time.monotonic()))
            time.sleep(seconds / 10 / _HASTE)  # the job notes for some seconds more how far it has got
            with server.requests() as while_idle:
                time.sleep(seconds / 10 / _HASTE)
        expect("the steps in the bucket", len(ledger.open(url).batches()), steps)
        return bytes_sent(in_all), sum(server.sizes(url).values()), bytes_sent(filter(is_write, while_idle))
