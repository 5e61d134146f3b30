"""`python -m benchmarks [NAME ...]`: the table goes to stdout, and progress to stderr."""

import argparse
import os
import platform
import signal
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

from benchmarks.catalog import BENCHMARKS
from benchmarks.figures import HEADER
from benchmarks.sizes import FULL, TOY
from benchmarks.workspace import Workspace


def machine() -> str:
    models = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    processor = models[0].partition(":")[2].strip() if models else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "pyarrow", "torchdata", "grain"))
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores ({processor}) with {memory / 1e9:.0f} GB of memory: "
        f"Linux, Python {platform.python_version()}, {versions}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Measure the ledger beside its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)}; by default all")
    parser.add_argument("--toy", action="store_true", help="tiny sizes: checks the answers, and measures only noise")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}. Choose among {', '.join(BENCHMARKS)}.")
    if sys.platform != "linux":
        parser.error("the benchmarks read their memory from /proc, so they need Linux.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the large files are removed then too
    print(f"{machine()}\n\n{HEADER}", flush=True)
    with tempfile.TemporaryDirectory(prefix="ledger-bench-") as folder:
        workspace = Workspace(Path(folder), TOY if arguments.toy else FULL)
        for name in arguments.names or BENCHMARKS:
            began = time.monotonic()
            for figure in BENCHMARKS[name](workspace):
                print(figure.row(name), flush=True)
            print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
