"""The oracle for a run that has lost disks: its record is what the loops received, but for the gaps that it names."""

import re

from tests.helpers.fault_jobs import NOTED, by_step

_GAP = re.compile(r"There is a gap: rank (\d+) has no record of steps? (\d+)(?: to (\d+))?\.")


def named_gaps(run):
    """Each rank and step that `verify` says is missing. It must say nothing else."""
    named = set()
    for problem in run.verify():
        gap = _GAP.match(problem)
        assert gap, problem
        named |= {(int(gap[1]), step) for step in range(int(gap[2]), int(gap[3] or gap[2]) + 1)}
    return named


def _place(row):
    return row["step"], row["rank"], row["epoch"], row["batch"]


def check(jobs, behind, wiped, run):
    """Returns the number of batches that the history lacks."""
    found = run.batches().select(NOTED).to_pylist()
    held, noted, may_lack_value = set(map(_place, found)), [], set()
    for number, count in behind:
        for rank in range(len(jobs[number].nodes)):
            noted += (notes := jobs[number].notes(rank)[:count])
            is_held = [_place(row) in held for row in notes]
            assert number in wiped or all(is_held), f"launch {number} has a gap, though its disks were kept"
            # A value is logged after its batch, so a gap can begin between the two.
            for at, row in enumerate(notes if number in wiped else ()):
                if is_held[at : at + 2] != [True, True]:
                    may_lack_value.add(_place(row))
    noted = by_step(noted)
    assert found == [row for row in noted if _place(row) in held], "the history is not what the loops received"
    missing, named = {(row["rank"], row["step"]) for row in noted if _place(row) not in held}, named_gaps(run)
    assert named == missing, f"verify omits {sorted(missing - named)}, and wrongly names {sorted(named - missing)}"
    logged = [(_place(row), row["value"]) for row in run.metrics("total").to_pylist()]
    absent = may_lack_value - dict(logged).keys()
    totals = [(_place(row), sum(row["indices"])) for row in noted if _place(row) not in absent]
    assert logged == totals, "logged values differ"
    return len(noted) - len(found)
