"""What the tests of all frameworks share: data that names its samples, and the ledger beside what a model was fed."""

import io
import itertools
import os
import re
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import ledger
from ledger.format.directory import RunDirectory
from ledger.format.tables import BATCHES
from ledger.reading.scan.history import History
from ledger.reading.scan.snapshot import Snapshot
from tests.helpers.shown_output import assert_shown, run_console

ROOT = Path(__file__).parents[2]
SIZE = 26


class Crash(Exception):
    pass


class Fed(NamedTuple):
    """A batch, as the model noted it. `step` is the framework's own count."""

    step: int
    indices: list
    loss: float


class Noisy(Dataset):
    """Each sample is (features with random noise, target, index)."""

    def __init__(self, size=SIZE):
        self.features = torch.randn(size, 3, generator=torch.Generator().manual_seed(1))

    def __len__(self):
        return len(self.features)

    def __getitem__(self, index):
        return self.features[index] + 0.1 * torch.randn(3), self.features[index].sum(0, keepdim=True), index


def plain(batch_size=2, size=SIZE, **settings):
    return DataLoader(Noisy(size), batch_size, shuffle=True, **settings)


def flat(model):
    return torch.cat([weights.detach().flatten() for weights in model.parameters()]).tolist()


def steps_taken(adam):
    """By the optimizer's own count, which its checkpoint holds."""
    return int(next(iter(adam.state.values()), {"step": 0})["step"])


def assert_recorded(path, fed, rank=0):
    """The run's history is sound, and is what the model was fed: the same steps, samples and losses."""
    run = ledger.open(path)
    assert fed
    assert run.verify() == []
    rows = run.batches(rank=rank).to_pylist()
    assert [(row["step"], row["indices"]) for row in rows] == [(one.step, one.indices) for one in fed]
    losses = run.metrics("loss", rank=rank)["value"].to_pylist()
    assert losses == pytest.approx([one.loss for one in fed], rel=1e-4)


def rows_of(path):
    """The run's batches with their keys, as rank 0 would have dealt them out."""
    rows = History(Snapshot(RunDirectory.open(path)), None).read(BATCHES, columns=BATCHES.full_schema.names)
    return sorted(rows.to_pylist(), key=lambda row: (row["serial"], row["rank"]))


def since(fed, step):
    return [one for one in fed if one.step >= step]


def before(fed, step):
    return [one for one in fed if one.step < step]


def assert_whole_epochs(path, epochs, size=SIZE):
    samples = ledger.open(path).samples().to_pylist()
    seen = sorted((row["epoch"], row["index"]) for row in samples if not row["padding"])
    assert seen == [(epoch, index) for epoch in range(epochs) for index in range(size)]


def as_launched(rank, world_size):
    """The variables that torchrun sets, and that frameworks go by. The process group needs none of them."""
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}


def blocks_of(name, section=None):
    """With `section`, only the blocks before the page's first section, and those under that heading."""
    text = (ROOT / "docs" / name).read_text()
    if section:
        opening, *sections = text.split("\n## ")
        [chosen] = [one for one in sections if one.startswith(f"{section}\n")]
        text = opening + chosen
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE)


def run_page(name, section=None):
    """Run a page's Python blocks and commands in order, in the working directory, and check the output that it shows.

    A `text` block is what the Python block before it prints.
    """
    blocks = blocks_of(name, section)
    assert blocks
    names = {"__name__": "page"}
    for (language, text), (following, shown) in itertools.pairwise([*blocks, ("", "")]):
        if language == "console":
            run_console(text)
        elif language == "python" and following == "text":
            with redirect_stdout(io.StringIO()) as printed:
                exec(compile(text, name, "exec"), names)
            assert_shown(shown, printed.getvalue())
        elif language == "python":
            exec(compile(text, name, "exec"), names)
    return names
