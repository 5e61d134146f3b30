"""Finding one sample in a long run, beside a scan of the same record as gzipped text."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import ledger
from benchmarks.answers import expect
from benchmarks.figures import Figure, count, duration, megabytes, times
from benchmarks.gzipped_text import scan_text, write_text
from benchmarks.meter import Cost, interleave, measure, relative, typical
from benchmarks.processes import alone
from benchmarks.workspace import Workspace

_SPEEDUP, _MEMORY = 6, 300e6


def figures(workspace: Workspace) -> Iterator[Figure]:
    run, text = workspace.long_run, workspace.folder() / "record.txt.gz"
    alone(write_text, run.path, text)
    index = run.length * 3 // 7
    contenders = {"find": partial(alone, _find, run.path, index), "scan": partial(alone, _scan, text, index)}
    results = interleave(contenders, workspace.sizes.rounds)
    text.unlink()
    for (_, found), (_, scanned) in zip(results["find"], results["scan"], strict=True):
        expect(f"the steps with sample {index}", found, scanned)
        expect(f"the epochs with sample {index}", [step // run.steps_per_epoch for step in found], range(run.epochs))
    finds, scans = ([cost for cost, _ in results[name]] for name in contenders)
    ours, theirs, gain = typical(finds), typical(scans), relative(scans, finds)
    for clock, name in ("cpu", "CPU time"), ("wall", "wall time"):
        yield Figure(
            f"`open` and `find`, {count(run.samples)} samples: {name}",
            f"{duration(getattr(ours, clock))}, {times(getattr(gain, clock))} faster",
            f"gzipped text {duration(getattr(theirs, clock))}",
            f"≥ {times(_SPEEDUP)}",
            getattr(gain, clock) >= _SPEEDUP,
        )
    yield Figure("the same: memory", megabytes(ours.memory), "", f"< {megabytes(_MEMORY)}", ours.memory < _MEMORY)


def _find(path: Path, index: int) -> tuple[Cost, list[int]]:
    return measure(lambda: ledger.open(path).find(index)["step"].to_pylist())


def _scan(path: Path, index: int) -> tuple[Cost, list[int]]:
    return measure(lambda: scan_text(path, index))
