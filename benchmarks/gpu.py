"""`python -m benchmarks.gpu`: the wall time of a step on a GPU through each interface, beside the plain job's."""

import os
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


class _GpuClock:
    """A reading stands for when the GPU gets there. Only the difference of two waits for it."""

    def __init__(self) -> None:
        self._event = torch.cuda.Event(enable_timing=True)
        self._event.record()

    def __sub__(self, earlier: "_GpuClock") -> float:
        self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1000


_MODELS = {
    "large": (partial(Net, 1024, 8, 512, _GpuClock), 60),
    "tiny": (partial(Net, 16, 0, 1, time.perf_counter), 500),
}
"""With the steps that are timed. The large one keeps the GPU busy, and with the tiny one it waits for Python."""


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    print(f"Measured on {alone(torch.cuda.get_device_name)} with torch {torch.__version__}.\n\n{HEADER}", flush=True)
    with tempfile.TemporaryDirectory(prefix="ledger-bench-") as folder:
        workspace = Workspace(Path(folder), FULL)
        for name, interface in INTERFACES.items():
            for size, (make_net, steps) in _MODELS.items():
                times = alone(compare, interface, make_net, "cuda", steps, 2, workspace.folder)
                print(figure(f"{name}, {size} model", *times, size == "large").row("gpu"), flush=True)


if __name__ == "__main__":
    main()
