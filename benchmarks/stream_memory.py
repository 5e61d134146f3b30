"""A node's memory while it records a stream, and while it leaves out the keys that an epoch has had."""

import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from warnings import catch_warnings, simplefilter

import torch.distributed as dist
from torch.utils.data import DataLoader

import ledger
from benchmarks.answers import expect
from benchmarks.figures import Figure, count, duration, megabytes, times
from benchmarks.node_memory import peak_during
from benchmarks.processes import alone, on_ranks
from benchmarks.stream_data import Counter
from benchmarks.trivial_data import BATCH_SIZE
from benchmarks.workspace import Workspace

_FLAT, _MOST_BYTES = 1.5, 1e9
_WORKERS, _RANKS_BEFORE, _RANKS_AFTER = 2, 2, 3
_LARGE_BATCH = 1000
_NEW_KEYS = 2 * _LARGE_BATCH * _WORKERS * _RANKS_AFTER
# A page holds 512 hashes, so looking up this share of the keys reads every page of them.
_OFFERED_EVERY = 50


def recording(workspace: Workspace) -> Iterator[Figure]:
    short, long = workspace.sizes.samples * 3 // 10, workspace.sizes.samples * 3
    peaks = {}
    for length in short, long:
        path = workspace.folder()
        peaks[length], (steps, received) = peak_during(partial(alone, _record_all, length, path))
        expect("the samples received", received, length)
        expect("the steps recorded", len(ledger.open(path).steps), steps)
    ratio = peaks[long] / peaks[short]
    measured, beside = f"{megabytes(peaks[long])}, {times(ratio)}", f"{count(short)} samples: {megabytes(peaks[short])}"
    what = f"recording {count(long)} samples with keys: a node's memory"
    yield Figure(what, measured, beside, f"≤ {times(_FLAT)}", ratio <= _FLAT)


def leaving_out(workspace: Workspace) -> Iterator[Figure]:
    few, many = _RANKS_BEFORE * _LARGE_BATCH, 10 * workspace.sizes.samples
    (baseline, _), (peak, seconds) = _adapt(workspace.folder(), few), _adapt(workspace.folder(), many)
    yield Figure(
        f"leaving out {count(many)} keys on {_RANKS_AFTER} ranks of {_WORKERS} workers: a node's memory",
        f"{megabytes(peak - baseline)} more; the load takes {duration(seconds)}",
        f"the same job with {count(few)} keys {megabytes(baseline)}",
        f"≤ {megabytes(_MOST_BYTES)}",
        peak - baseline <= _MOST_BYTES,
    )


def _record_all(length: int, path: Path) -> tuple[int, int]:
    plain = DataLoader(Counter(range(length)), BATCH_SIZE, num_workers=_WORKERS, collate_fn=len)
    with ledger.record(plain, path) as loader:
        received = sum(loader)
        return loader.step, received


def _adapt(path: Path, had: int) -> tuple[int, float]:
    state = on_ranks(_RANKS_BEFORE, _train, had, path)[0]
    peak, ranks = peak_during(partial(on_ranks, _RANKS_AFTER, _resume, had, path, state))
    expect("the rest of the epoch", sorted(n for _, numbers in ranks for n in numbers), range(had, had + _NEW_KEYS))
    return peak, ranks[0][0]


def _train(had: int, path: Path) -> dict[str, str]:
    with ledger.record(DataLoader(Counter(range(had + _NEW_KEYS)), _LARGE_BATCH, collate_fn=len), path) as loader:
        deque(islice(loader, had // _LARGE_BATCH // _RANKS_BEFORE), maxlen=0)
        dist.barrier()
        return loader.state_dict()


def _resume(had: int, path: Path, state: Any) -> tuple[float, list[int]]:
    data = Counter(range(0, had, _OFFERED_EVERY), range(had, had + _NEW_KEYS))
    plain = DataLoader(data, _LARGE_BATCH, num_workers=_WORKERS)
    with catch_warnings(record=True) as warnings, ledger.record(plain, path, resume="adapt") as loader:
        simplefilter("always")
        began = time.perf_counter()
        loader.load_state_dict(state)
        seconds, numbers = time.perf_counter() - began, []
        for batch in loader:
            numbers += batch["cls"].tolist()
            dist.barrier()  # so that all workers are there at once
    if dist.get_rank() == 0:
        expect("the count of keys", any(f"without the {had:,} keys" in str(one.message) for one in warnings), True)
    return seconds, numbers
