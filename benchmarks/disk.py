"""The bytes that a sample takes on disk."""

import math
from collections.abc import Iterator
from pathlib import Path

import ledger
from benchmarks.answers import expect, indices_in, torch_order
from benchmarks.figures import Figure, count, times
from benchmarks.gzipped_text import write_text
from benchmarks.processes import alone
from benchmarks.workspace import Workspace

_LIMIT = 1.30


def figures(workspace: Workspace) -> Iterator[Figure]:
    run, text = workspace.short_run, workspace.folder() / "record.txt.gz"
    alone(_check, run.path, run.length)
    alone(write_text, run.path, text)
    size = size_of(run.path) / run.samples
    entropy = math.lgamma(run.length + 1) / math.log(256) / run.length
    yield Figure(
        f"size on disk, {count(run.samples)} samples",
        f"{size:.2f} bytes a sample, {times(size / entropy)} the entropy",
        f"entropy {entropy:.2f}; gzipped text {text.stat().st_size / run.samples:.2f}",
        f"≤ {times(_LIMIT)}",
        size / entropy <= _LIMIT,
    )


def size_of(run: Path) -> int:
    return sum(path.stat().st_size for path in run.rglob("*") if path.is_file())


def _check(path: Path, length: int) -> None:
    expect("the record", indices_in(ledger.open(path).batches()), torch_order(length))
