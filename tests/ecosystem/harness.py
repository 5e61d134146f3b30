"""What every library is put through: beside its plain loader, `ledger.check`, and a kill, a resume and a replay."""

import hashlib
import itertools
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image

import ledger
from tests.ecosystem.killing import run_until_killed, wait_to_be_killed
from tests.helpers.ranks import run_ranks

# A job's epochs have 5 to 7 batches, so the checkpoint is inside the second, and the job ends in the third or later.
SAVED_AT, KILLED_AT, STEPS = 8, 11, 17


@dataclass(frozen=True)
class Job:
    """A use of a library. Its functions go to other processes, so they must be importable."""

    make: Callable
    """Builds the dataset and the loader, on each rank of each launch."""
    tensors: Callable = tuple
    """The content of a batch. The model trains on the first tensor."""
    ranks: int = 1
    options: dict = field(default_factory=dict)
    """For `ledger.record`."""
    make_plain: Callable | None = None
    """For the comparison with the plain loader, where `make` leaves the order to the global generators."""
    warning: str | None = None
    """The one that the manual announces. Any other `LedgerWarning` is an error on the ranks."""


class Seen(NamedTuple):
    epoch: int
    step: int
    indices: list
    content: str


def content(job, batch):
    arrays = [tensor.numpy() for tensor in job.tensors(batch)]
    return hashlib.sha256(repr([(one.dtype, one.shape, one.tobytes()) for one in arrays]).encode()).hexdigest()


def seed_globals(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def expected_warning(job):
    return pytest.warns(ledger.LedgerWarning, match=job.warning) if job.warning else nullcontext()


def set_epoch(loader, epoch):
    """As timm's training script does."""
    for sampler in loader.batch_sampler, loader.sampler:
        if hasattr(sampler, "set_epoch"):
            return sampler.set_epoch(epoch)


def batches_of(loader, first_epoch=0):
    for epoch in itertools.count(first_epoch):
        set_epoch(loader, epoch)
        yield from loader


def train(rank, job, folder, launch, mode="record"):
    """One launch. Forked ranks inherit their generators, so each launch is given other ones, as a new process has."""
    seed_globals(100 * launch + rank)
    model = torch.nn.Linear(8, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if mode == "replay":
        loader = ledger.replay(job.make(), folder / "run")
    else:  # a resume has to take the seed from the state
        loader = ledger.record(job.make(), folder / "run", seed=None if mode == "resume" else 7, **job.options)
    if mode == "resume":
        checkpoint = torch.load(folder / "checkpoint.pt")
        model.load_state_dict(checkpoint["model"])
        loader.load_state_dict(checkpoint["data"])
    seen = []
    with expected_warning(job), loader:
        for batch in batches_of(loader, loader.epoch):
            now = loader.current
            seen.append(Seen(now.epoch, now.step, now.indices, content(job, batch)))
            features = torch.nn.functional.adaptive_avg_pool1d(job.tensors(batch)[0].float().reshape(1, -1), 8)
            loss = model(features.sin()).square().mean()
            optimizer.zero_grad()
            loss.backward()
            dist.all_reduce(model.weight.grad)
            optimizer.step()
            loader.log(loss=loss)
            if loader.step == SAVED_AT and mode == "die" and rank == 0:
                torch.save({"model": model.state_dict(), "data": loader.state_dict()}, folder / "checkpoint.pt")
            if loader.step == KILLED_AT and mode == "die":
                wait_to_be_killed(folder, rank, seen)
            if loader.step == STEPS:
                return seen, model.weight.tolist()


def assert_survives_a_kill(job, folder):
    """Returns what each rank of the unbroken run received."""
    unbroken = run_ranks(job.ranks, train, job, folder / "unbroken", 1)
    killed = run_until_killed(folder, job.ranks, train, job, folder, 2, "die")
    resumed = run_ranks(job.ranks, train, job, folder, 3, "resume")
    replayed = run_ranks(job.ranks, train, job, folder, 4, "replay")
    run = ledger.open(folder / "run")
    for rank, (seen, weights) in enumerate(unbroken):
        assert seen[SAVED_AT - 1].epoch == seen[SAVED_AT].epoch, "the checkpoint is meant to be inside an epoch"
        assert killed[rank] == seen[:KILLED_AT]
        assert resumed[rank] == (seen[SAVED_AT:], weights)
        assert replayed[rank] == (seen, weights)
        assert run.batches(rank=rank)["indices"].to_pylist() == [one.indices for one in seen]
    return [seen for seen, _ in unbroken]


def beside_plain(rank, job, folder):
    def contents(wrap, count=STEPS):
        seed_globals(rank if job.options.get("shard") != "batches" else 0)
        loader = (job.make_plain or job.make)()
        getattr(loader, "loader", loader).generator = torch.Generator().manual_seed(rank)  # for the workers' seeds
        with wrap(loader) as loader:
            return [content(job, batch) for batch in itertools.islice(batches_of(loader), count)]

    def recorded(name, **options):
        return contents(lambda loader: ledger.record(loader, folder / name, **job.options | options))

    if job.options.get("shard") == "batches":
        plain = contents(nullcontext, STEPS * job.ranks)[rank :: job.ranks]
    else:
        plain = contents(nullcontext)
    unseeded = recorded("unseeded", seeding="off")
    with expected_warning(job):
        return plain, unseeded, recorded("one", seed=1), recorded("two", seed=2)


def assert_equals_plain(job, folder, augments):
    """Unseeded, the recorded loader draws what the plain one draws. Seeded, its augmentation follows the run's seed."""
    for plain, unseeded, one, two in run_ranks(job.ranks, beside_plain, job, folder):
        assert len(set(plain)) == STEPS
        assert unseeded == plain
        if augments:
            assert len({*plain, *one, *two}) == 3 * STEPS
        else:
            assert one == two == plain


def findings(rank, job):
    return ledger.check(job.make, **job.options).findings


def assert_passes_check(job):
    for found in run_ranks(job.ranks, findings, job):
        assert [bool(job.warning) and job.warning in one for one in found] == [True] * bool(job.warning), found


class JobTests:
    """A library's file subclasses this, and has a `job` fixture that gives each of its jobs."""

    augments = True

    def test_it_equals_the_plain_loader(self, job, tmp_path):
        assert_equals_plain(job, tmp_path, self.augments)

    def test_it_passes_check(self, job):
        assert_passes_check(job)

    def test_it_survives_a_kill(self, job, tmp_path):
        assert_survives_a_kill(job, tmp_path)


def picture(index, side=24):
    return np.random.default_rng(index).integers(256, size=(side, side, 3), dtype=np.uint8)


def write_pictures(root):
    """48 of them, in a folder for each of 4 classes."""
    for index in range(48):
        (folder := root / str(index % 4)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(index)).save(folder / f"{index}.png")
