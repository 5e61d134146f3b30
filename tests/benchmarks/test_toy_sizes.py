"""The benchmarks check their own answers, so running them at toy sizes tests them."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def rows_of(text):
    """The benchmark of each row of the tables and what it measures, without the sizes."""
    rows = [line.split(" | ") for line in text.splitlines() if line.startswith("| `")]
    return {(cells[0].strip("|` "), re.sub(r"\d[\d,e]*", "N", cells[1])) for cells in rows}


def test_every_benchmark_runs_matches_the_docs_and_cleans_up(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--toy"],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    measured, documented = rows_of(done.stdout), rows_of((ROOT / "docs/performance.md").read_text(encoding="utf-8"))
    assert {name for name, _ in measured} == {name for name, _ in documented}
    assert measured <= documented  # at toy sizes, fewer settings are tried
    assert not list(tmp_path.glob("ledger-bench-*"))
