"""Runs for the reading tests, written by the real recorder. Each loop notes by itself what it received."""

import os
import shutil
import signal
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import ledger
from tests.helpers.ranks import run_ranks

SIZE = 97
KEYS = [f"img/{index:03d}.png" for index in range(SIZE)]
HOSTILE_KEYS = [
    "=HYPERLINK(A1)",
    "+1",
    "-2",
    "@cell",
    "'=quoted",
    "[bold red]markup[/]",
    "\x1b[2Jescape",
    "</code><script>document.title='ran'</script>",
]


def plain_loader(size=SIZE, batch_size=4, seed=0):
    data = list(range(size))
    sampler = DistributedSampler(data, seed=seed) if torch.distributed.is_initialized() else None
    return DataLoader(data, batch_size, sampler=sampler or DistributedSampler(data, 1, 0, seed=seed))


def note(loader, batch):
    current = loader.current
    place = {name: getattr(current, name) for name in ("epoch", "step", "batch", "rank", "padding")}
    return place | {"indices": batch.tolist()}


def by_step(ranks):
    return sorted((row for notes in ranks for row in notes), key=lambda row: (row["step"], row["rank"]))


def as_samples(notes):
    return [
        {name: row[name] for name in ("epoch", "step", "batch", "rank")}
        | {"index": index, "padding": at >= len(row["indices"]) - row["padding"], "key": KEYS[index]}
        for row in notes
        for at, index in enumerate(row["indices"])
    ]


def sample_loss(step, indices):
    return (2 + indices % 7 / 64) / (1 + step / 32)


def train(path, epochs=1, size=SIZE, batch_size=4, sampler_seed=0, stop=None, **options):
    """Record with or without a process group."""
    notes = []
    with ledger.record(plain_loader(size, batch_size, sampler_seed), path, **{"seed": 1} | options) as loader:
        for _ in range(epochs):
            for batch in loader:
                notes.append(note(loader, batch))
                if len(notes) == stop:
                    return notes
    return notes


def log_series(path, values, name="loss", keys=None):
    """One step for each value, on batches of two samples."""
    with ledger.record(plain_loader(len(keys or range(64)), 2), path, keys=keys, seeding="off") as loader:
        for value, _ in zip(values, loader.forever(), strict=False):
            loader.log(**{name: value})
    return ledger.open(path)


def _train_and_die(rank, steps, path):
    loader = ledger.record(plain_loader(), path)
    for _ in loader.forever():
        loader.log(loss=1.0)
        if loader.current.step == steps - 1:
            os.kill(os.getpid(), signal.SIGKILL)


def killed_after(steps, path):
    """A run whose batches are still in the journal."""
    assert run_ranks(1, _train_and_die, steps, path, may_die=True) == [None]


def _roll_back(rank, path):
    first, second, state = [], [], None
    with ledger.record(plain_loader(), path, keys=KEYS) as loader:
        for batch in loader.forever():
            step = loader.current.step
            first.append(note(loader, batch))
            loss = sample_loss(step, batch)
            if step == 17 and rank == 0:
                loss[1] = 60
            if step == 31 and rank == 1:
                loss[2] = torch.nan
            loader.log(loss=loss * torch.nan if step > 31 else loss, lr=0.5)
            if step == 19:
                state = loader.state_dict()
            if step == 33:
                break
    with ledger.record(plain_loader(), path, keys=KEYS) as loader:
        loader.load_state_dict(state)
        loader.skip(5)
        for _ in range(loader.epoch, 3):
            for batch in loader:
                second.append(note(loader, batch))
                loader.log(loss=sample_loss(loader.current.step, batch))
    return first, second, state


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """97 samples on 2 ranks, 13 steps an epoch. The loss jumps at step 17 and is NaN from step 31 on;
    a second attempt rolls back to step 20, skips 5 steps and finishes epoch 2."""
    return _record_story(tmp_path_factory.getbasetemp() / "story")


@cache  # each module that imports the fixture would record it again
def _record_story(path):
    firsts, seconds, states = zip(*run_ranks(2, _roll_back, path), strict=True)
    first, second = by_step(firsts), by_step(seconds)
    history = [row for row in first if row["step"] < 20] + second
    return SimpleNamespace(path=path, first=first, second=second, history=history, state=states[0])


def copy_of(path, folder):
    return Path(shutil.copytree(path, folder / "copy"))


def flip_bit(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 4
    path.write_bytes(data)


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}
