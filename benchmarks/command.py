"""A small `ledger` command as a whole process, beside a process that only imports what any reader of Arrow needs."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median

import ledger
from benchmarks.answers import expect
from benchmarks.figures import Figure, duration, times
from benchmarks.meter import interleave
from benchmarks.trivial_data import numbers_loader
from benchmarks.workspace import Workspace

_LIMIT = 0.5


def figures(workspace: Workspace) -> Iterator[Figure]:
    path = workspace.folder()
    with ledger.record(numbers_loader(2000, batch_size=32), path) as loader:
        for _ in loader:
            loader.log(loss=1.0)
    commands = {"step": (["7"], "Step 7"), "find": (["42"], " 42 "), "summary": ([], "2,000 samples")}
    contenders = {
        name: partial(wall_time, workspace, ["-m", "ledger", name, str(path), *more], said)
        for name, (more, said) in commands.items()
    }
    contenders["imports"] = partial(wall_time, workspace, ["-c", "import numpy, pyarrow.compute"], "")
    seconds = {name: median(each) for name, each in interleave(contenders, 3 * workspace.sizes.rounds - 2).items()}
    for name in commands:
        yield Figure(
            f"`ledger {name}` on a small run, the whole process: wall time",
            f"{duration(seconds[name])}, {times(seconds[name] / seconds['imports'])}",
            f"importing numpy and pyarrow {duration(seconds['imports'])}",
            f"≤ {duration(_LIMIT)}",
            seconds[name] <= _LIMIT,
        )


@cache
def _with_bytecode(folder: Path) -> dict[str, str]:
    """An installed package has its bytecode. A checkout gets it here, before anything is timed."""
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    subprocess.run([sys.executable, "-m", "ledger", "step", folder, "0"], capture_output=True, env=variables)
    return variables


def wall_time(workspace: Workspace, arguments: list[str], said: str) -> float:
    """Of Python with those arguments, whose output must have `said` in it."""
    variables = _with_bytecode(workspace.path)
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True, env=variables)
    seconds = time.perf_counter() - began
    expect(f"whether it says {said!r}", said in done.stdout, True)
    return seconds
