"""`python -m benchmarks.gpu`: the wall time of a step on a GPU through each interface, beside the plain job's."""

import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.figures import HEADER
from benchmarks.interfaces import INTERFACES, Net, compare, figure
from benchmarks.processes import alone
from benchmarks.sizes import FULL
from benchmarks.workspace import Workspace

_MODELS = {
    "large": (partial(Net, 1024, 8, 512, time.perf_counter), 60),
    "tiny": (partial(Net, 16, 0, 1, time.perf_counter), 500),
}
"""With the steps that are timed. The large one keeps the GPU busy, and with the tiny one it waits for Python."""


def main() -> None:
    print(f"Measured on {alone(torch.cuda.get_device_name)} with torch {torch.__version__}.\n\n{HEADER}", flush=True)
    with tempfile.TemporaryDirectory(prefix="ledger-bench-") as folder:
        workspace = Workspace(Path(folder), FULL)
        for name, interface in INTERFACES.items():
            for size, (make_net, steps) in _MODELS.items():
                times = alone(compare, interface, make_net, "cuda", steps, 2, workspace.folder)
                print(figure(f"{name}, {size} model", *times, size == "large").row("gpu"), flush=True)


if __name__ == "__main__":
    main()
