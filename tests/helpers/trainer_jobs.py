"""Ways to run the trainer for real, and the plug-ins that let a test stop it at a known step."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch

import ledger
from ledger.train.__main__ import main
from ledger.train.data import Synthetic
from ledger.train.models import MLP
from tests.helpers.ranks import FORKS, NO_DNS
from tests.helpers.stores import hurry

ROOT = Path(__file__).resolve().parents[2]
DEADLINE = 240
SMALL = [
    "data.samples=96",
    "batch_size=4",
    "epochs=2",
    "checkpoint.every=5",
    "loss._target_=tests.helpers.trainer_jobs.GatedLoss",
]
SETTLING_PASSES = 2


class GatedLoss(torch.nn.CrossEntropyLoss):
    """Waits at a `Gate`, if the working directory has one."""

    calls = 0

    def forward(self, outputs, targets):
        gate = Path("gate")
        if gate.exists() and gate.read_text() == str(self.calls - SETTLING_PASSES):
            Path(f"waiting-{torch.distributed.get_rank()}-{os.getpid()}").touch()
            wait_for(lambda: not gate.exists(), "the gate to open")
        self.calls += 1
        return super().forward(outputs, targets)


class Gate:
    """Holds each rank that works in `folder` while it has its batch number `batch` of this launch."""

    def __init__(self, folder, batch):
        self.folder = folder
        (folder / "gate").write_text(str(batch))

    def pids(self, ranks, alive):
        def arrived():
            assert alive(), "the job ended before the gate"
            return len(list(self.folder.glob("waiting-*"))) == ranks

        wait_for(arrived, f"{ranks} ranks at the gate")
        return dict(map(int, path.name.split("-")[1:]) for path in self.folder.glob("waiting-*"))

    def open(self):
        for path in [self.folder / "gate", *self.folder.glob("waiting-*")]:
            path.unlink()


class Poisoned(Synthetic):
    def __init__(self, bad, **settings):
        super().__init__(**settings)
        self.points[bad] = torch.nan


class Mislabelled(Synthetic):
    def __init__(self, bad, **settings):
        super().__init__(**settings)
        self.targets[bad] = 99


class Hurried(Synthetic):
    """With it, a killed job's lease runs out in seconds."""

    def __init__(self, **settings):
        super().__init__(**settings)
        hurry()


class Unlabelled(Synthetic):
    def __getitem__(self, index):
        return super().__getitem__(index)[0]


class OutOfMemory(MLP):
    def forward(self, inputs):
        raise torch.OutOfMemoryError("no room for the activations")


class Named(Synthetic):
    def __init__(self, **settings):
        super().__init__(**settings)
        self.samples = [(f"point-{index}.png", int(target)) for index, target in enumerate(self.targets)]


def normalised(features, hidden, classes, dropout):
    """A model with buffers, which a resume must restore and the settling passes must leave alone."""
    nn = torch.nn
    return nn.Sequential(
        nn.Linear(features, hidden), nn.BatchNorm1d(hidden), nn.Dropout(dropout), nn.Linear(hidden, classes)
    )


def wait_for(condition, what):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def environment(**more):
    return {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        **NO_DNS,
        "OMP_NUM_THREADS": "1",
        **{name: str(value) for name, value in more.items()},
    }


def weights(output):
    return re.findall(r"weights sha256 (\w+)", output)[-1]


def history(run):
    return ledger.open(run).batches().select(["epoch", "step", "rank", "indices", "seed"]).to_pylist()


class Outcome(NamedTuple):
    statuses: list[int]
    output: str

    @property
    def weights(self):
        return weights(self.output)


def _rank(folder, arguments, variables, log):
    os.setsid()
    os.chdir(folder)
    os.environ.update(variables)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["ledger.train", *arguments]
    main()


class Ranks:
    """The trainer's command line on gloo ranks, forked from a process that has paid for the imports."""

    def __init__(self, folder, arguments, ranks):
        self.log = folder / f"output-{time.monotonic_ns()}.log"
        self.log.touch()
        # As under torchrun, the launcher hosts the store.
        self._store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.processes = []
        for rank in range(ranks):
            variables = environment(
                RANK=rank,
                WORLD_SIZE=ranks,
                MASTER_ADDR="127.0.0.1",
                MASTER_PORT=self._store.port,
                TORCHELASTIC_USE_AGENT_STORE=True,
            )
            self.processes.append(FORKS.Process(target=_rank, args=(folder, arguments, variables, self.log)))
            self.processes[-1].start()

    def alive(self):
        assert all(process.is_alive() for process in self.processes), self.log.read_text()
        return True

    def wait(self):
        wait_for(lambda: not any(process.is_alive() for process in self.processes), "the ranks to end")
        return Outcome([process.exitcode for process in self.processes], self.log.read_text())

    def kill(self):
        for process in self.processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def train(folder, *arguments, ranks=1, status=0):
    with Ranks(folder, arguments, ranks) as job:
        outcome = job.wait()
    assert outcome.statuses == [status] * ranks, outcome.output
    return outcome


def refused(folder, *arguments, ranks=1):
    """The message of a launch that every rank must refuse."""
    output = train(folder, *arguments, ranks=ranks, status=2).output
    assert output.count("error: ") == ranks, output
    assert "Traceback" not in output
    return output


def kill_at(folder, batch, *arguments, ranks=1):
    gate = Gate(folder, batch)
    with Ranks(folder, arguments, ranks) as job:
        gate.pids(ranks, job.alive)
    gate.open()


class Script:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def alive(self):
        assert self.process.poll() is None, self.output
        return True

    def wait(self):
        try:
            return self.process.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"the script did not end:\n{self.output}") from None


@contextmanager
def script(folder, command, **variables):
    log = folder / f"output-{time.monotonic_ns()}.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=environment(**variables),
            stdout=file,
            stderr=file,
            start_new_session=True,
        )
    try:
        yield Script(process, log)
    finally:
        # torchrun's ranks have sessions of their own, so torchrun gets the chance to end them.
        for number in signal.SIGTERM, signal.SIGKILL:
            if process.poll() is None:
                os.killpg(process.pid, number)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(40)
