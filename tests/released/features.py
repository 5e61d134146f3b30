"""A small run for each thing that a run or a state can hold. `python -m tests.released.features NAME` writes them.

Each run has two launches. The first closes, so its rows are in finished files. The second resumes and is killed, so its
rows are in journals. Released folders were written with these cases, so add to this file and change nothing in it.
"""

import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler, default_collate, get_worker_info

import ledger
from ledger.loader.framework import Dealing, FrameworkDriver, Shard, record_dealt, record_options
from ledger.loader.making import record_with
from ledger.reading.indexing import build_index
from ledger.reading.scan.history import open_history
from ledger.recording.recovery import recover
from tests.helpers.loops import seat
from tests.helpers.ranks import run_ranks
from tests.helpers.stores import Server
from tests.released.jobs import HERE, KEYS, Data

BEFORE_SAVE, AFTER_SAVE = 6, 3
"""The batches that each launch takes on each rank."""


class Told(Data):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return super().__getitem__(index) + 1000 * self.epoch


class Holed(Data):
    def __getitem__(self, index):
        return None if index % 5 == 0 else super().__getitem__(index)


class Scaled(Data):
    def __getitem__(self, item):
        return super().__getitem__(item[0]) * item[1]


class LookedUp(Data):
    def __init__(self):
        self.indices = list(range(seat()[1], len(KEYS), 2)) * 2

    def __getitem__(self, index):
        return super().__getitem__(self.indices[index])


class Scales(DistributedSampler):
    def __iter__(self):
        return ((index, 1 + (index + self.epoch) % 3) for index in super().__iter__())


class Remembering(Sampler):
    """Each epoch's order depends on how many there have been."""

    def __init__(self):
        self.epochs = 0

    def __len__(self):
        return 14

    def __iter__(self):
        self.epochs += 1
        return iter([(at * 3 + self.epochs * 7) % len(KEYS) for at in range(14)])


class OwnPart(Sampler):
    def __init__(self):
        self.num_replicas, self.rank = seat()
        torch.manual_seed(self.rank)

    def __iter__(self):
        return (2 * at + self.rank for at in torch.randperm(12).tolist())


class RememberingWithState(Remembering):
    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class Lines(IterableDataset):
    def __init__(self, count=70, splits=True):
        self.count, self.splits = count, splits

    def numbers(self):
        (size, rank), worker = seat() if self.splits else (1, 0), get_worker_info()
        own = range(self.count)[rank::size]
        return own[worker.id :: worker.num_workers] if worker else own

    def __iter__(self):
        return ({"__key__": f"line-{number}", "x": Data()[number]} for number in self.numbers())


class LinesWithState(Lines):
    start = at = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for at, number in enumerate(self.numbers()[start:], start + 1):
            self.at = at
            yield {"__key__": f"line-{number}", "x": torch.tensor([number, 0])}

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class Packs(Lines):
    def __iter__(self):
        numbers = [number for number in self.numbers() if ledger.unseen(f"line-{number}") for _ in range(3)]
        for at in range(0, len(numbers) - 3, 4):
            pack = numbers[at : at + 4]
            yield {"__key__": [f"line-{number}" for number in dict.fromkeys(pack)], "x": torch.tensor(pack)}


def only_x(samples):
    return default_collate([sample["x"] for sample in samples])


def without_holes(samples):
    return default_collate([sample for sample in samples if sample is not None])


def sampled(data, kind=DistributedSampler, **options):
    return DataLoader(data, 3, sampler=kind(data, *seat(), seed=3), **options)


def streamed(data, batch_size=3, **options):
    return DataLoader(data, batch_size, collate_fn=only_x, **options)


def table():
    from datasets import Dataset

    data = Dataset.from_dict({"x": [[at, 0] for at in range(41)]}).select(range(40, 0, -1))
    return sampled(data.with_format("torch"), collate_fn=only_x)


def roll_back_often(loader):
    for _ in range(4):
        state = loader.state_dict()
        list(itertools.islice(loader, 2))
        loader.load_state_dict(state)


def go_back_an_epoch(loader):
    if loader.step == 4:
        loader.set_epoch(0)


def save_after_peek(loader):
    next(iter(loader))
    return loader.state_dict()


@dataclass(frozen=True)
class Case:
    plain: Callable
    options: dict = field(default_factory=dict)
    ranks: int = 1
    start: Callable = lambda loader: None
    """What the first launch does before it trains. It may return a state."""
    after_batch: Callable = lambda loader: None
    earlier: "Case | None" = None
    """The first launch, if the second has to adapt."""
    dispatch: str | None = None
    place: str = "folder"
    replays: Path | None = None

    def record(self, path):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        if self.replays:
            return ledger.replay(self.plain(), self.replays, stop=2 * BEFORE_SAVE + AFTER_SAVE, into=path)
        if self.dispatch:
            dealing = Dealing(Shard(*reversed(seat())), dispatch=self.dispatch)
            return record_dealt(self.plain(), path, dealing, seed=5, **self.options)
        return record_with(self.plain(), path, record_options() | {"seed": 5} | self.options)


def mixed(weights):
    data = torch.utils.data.ConcatDataset([range(4 * len(name)) for name in weights])
    return DataLoader(data, 3, sampler=ledger.MixtureSampler(data, weights, 60))


def train_on_it(loader):
    weight = torch.ones((), requires_grad=True)
    weight.square().backward()
    torch.optim.SGD([weight]).step()


def grow_after_an_epoch(loader):
    loader.dataset.extend(range(len(loader.dataset), 30) if loader.step == 3 else ())


def number_as_a_framework(loader):
    FrameworkDriver(loader, "loader").number_upcoming(100)


CASES = {
    "dataset-epoch": Case(lambda: sampled(Told()), start=lambda loader: loader.dataset.set_epoch(4)),
    "dropped-samples": Case(lambda: sampled(Holed(), collate_fn=without_holes)),
    "sampler-items": Case(lambda: sampled(Scaled(), Scales), {"index_of": lambda item: item[0]}),
    "sampler-memory": Case(lambda: DataLoader(Data(), 3, sampler=Remembering())),
    "sampler-state": Case(lambda: DataLoader(Data(), 3, sampler=RememberingWithState())),
    "own-parts": Case(lambda: DataLoader(Data(), 3, sampler=OwnPart()), ranks=2),
    "ranks-differ": Case(lambda: sampled(LookedUp()), {"key_of": lambda sample: KEYS[sample[0]]}, ranks=2),
    "large-order": Case(lambda: sampled(range(5_000_000))),
    "table-rows": Case(table),
    "subset": Case(lambda: sampled(torch.utils.data.Subset(Data(), range(40, 5, -1)))),
    "recorded-replay": Case(lambda: sampled(Data()), replays=HERE / "0.1.0/ordered"),
    "epoch-again": Case(lambda: sampled(torch.utils.data.Subset(Data(), range(6))), after_batch=go_back_an_epoch),
    "joined": Case(lambda: sampled(Data()), start=lambda loader: loader.start_at(1, 4, 18)),
    "rollbacks": Case(lambda: sampled(Data()), start=roll_back_often),
    "saved-peek": Case(lambda: sampled(Data()), ranks=2, start=save_after_peek),
    "loaded-keys": Case(lambda: sampled(Data()), {"key_of": lambda sample: KEYS[sample[0]]}, place="indexed folder"),
    "changed-data": Case(
        lambda: sampled(range(60, 4, -1)),
        {"keys": [f"n{number}" for number in range(60, 4, -1)], "resume": "adapt"},
        earlier=Case(lambda: sampled(range(50)), {"keys": [f"n{number}" for number in range(50)]}),
    ),
    "mixture": Case(
        lambda: mixed({"second": 1, "third": 2}),
        {"resume": "adapt"},
        earlier=Case(lambda: mixed({"first": 3, "second": 1})),
    ),
    "drawn-keys": Case(
        lambda: sampled(Data()),
        {"keys": lambda index: [f"doc-{index // 4}"], "exclude": ["doc-2"], "source_of": lambda sample: sample[0] % 2},
    ),
    "trained": Case(lambda: sampled(Data()), after_batch=train_on_it),
    "own-datasets": Case(lambda: DataLoader(range(seat()[1], 30), 3, shuffle=True), {"shard": False}, ranks=2),
    "changed-in-place": Case(
        lambda: DataLoader(list(range(30)), 3, shuffle=True),
        earlier=Case(lambda: DataLoader(list(range(9)), 3, shuffle=True), after_batch=grow_after_an_epoch),
    ),
    "named-rows": Case(
        lambda: sampled(Data()),
        {"keys": KEYS, "numbers_are_keys": True, "rows_have_names": True},
        start=number_as_a_framework,
    ),
    "stream": Case(lambda: streamed(Lines(), num_workers=2), {"exclude": ["line-4"], "digest": True}),
    "stream-snapshots": Case(lambda: streamed(LinesWithState())),
    "stream-own-epochs": Case(lambda: streamed(LinesWithState(25)), {"accumulate": 2}, ranks=2),
    "stream-packs": Case(lambda: streamed(Packs())),
    "stream-dispatched": Case(lambda: streamed(Lines(100, splits=False)), ranks=2, dispatch="batches"),
    "stream-adapted": Case(lambda: streamed(Lines(), 4), {"resume": "adapt"}, earlier=Case(lambda: streamed(Lines()))),
    "bucket": Case(lambda: sampled(Data()), {"keys": KEYS}, ranks=2, place="bucket"),
    "two-nodes": Case(lambda: sampled(Data()), {"keys": KEYS}, ranks=2, place="two nodes"),
}


def described(loader, batch):
    now = loader.current
    return [now.epoch, now.step, now.batch, now.rank, now.indices, now.keys, now.seed, batch.tolist()]


def take(loader, count):
    return [described(loader, batch) for batch in itertools.islice(loader.forever(), count)]


def other_node(path):
    return path.with_name(f"{path.name}-other")


def launch(rank, name, path, notes, state):
    """The first launch has no state."""
    case = CASES[name] if state else CASES[name].earlier or CASES[name]
    if case.place == "two nodes" and bool(state) == bool(rank):  # the nodes swap their ranks
        path = other_node(path)
    loader, batches, saves = case.record(path), [], []
    if state:
        loader.load_state_dict(state)
    elif early := case.start(loader):
        saves.append([0, early])
    for batch in itertools.islice(loader.forever(), BEFORE_SAVE + AFTER_SAVE):
        batches.append(described(loader, batch))
        loader.log(loss=[float(at + loader.step) for at in range(len(batch))])
        case.after_batch(loader)
        if len(batches) == BEFORE_SAVE:
            saves.append([BEFORE_SAVE, loader.state_dict()])
    (notes / f"{rank}.json").write_text(json.dumps([batches, saves]))
    dist.barrier()
    if state:
        time.sleep(2)  # for the gather
        os.kill(os.getpid(), signal.SIGKILL)
    loader.close()


def answers(path):
    """What the run says of itself, as JSON would hold it."""
    run = ledger.open(path)
    found = {
        "batches": run.batches(superseded=True).to_pylist(),
        "samples": run.samples().to_pylist(),
        "metrics": run.metrics().to_pylist(),
        "coverage": run.coverage().to_pylist(),
        "attempts": [{"number": one.number, "parent": one.parent, "change": one.change} for one in run.attempts],
    }
    return json.loads(json.dumps(found))


def expecting_warnings(function, *args):
    with warnings.catch_warnings():
        for start in (
            "The dataset had",
            "The state was saved on",
            "Until attempt",
            "The replay was closed",
            "The mixture",
            "OwnPart uses",
        ):
            warnings.filterwarnings("ignore", start, ledger.LedgerWarning)
        return function(*args)


def write_case(name, path, scratch, server):
    case, history, saves = CASES[name], [[] for _ in range(CASES[name].ranks)], []
    where = f"{server.new_bucket()}/run" if case.place == "bucket" else path
    for is_last in False, True:
        state, done = saves[-1][1] if saves else None, len(history[0])
        run_ranks(case.ranks, partial(expecting_warnings, launch), name, where, scratch, state, may_die=True)
        for rank, own in enumerate(history):
            batches, saved = json.loads((scratch / f"{rank}.json").read_text())
            own += batches if is_last else batches[:BEFORE_SAVE]
        saves += [[done + count, state] for count, state in saved]
    time.sleep(5 if case.place == "bucket" else 1)  # for the helper and the uploader, which outlive the ranks
    if case.place == "bucket":
        server.download(where, path)
    if case.place == "indexed folder":
        build_index(open_history(path))
    whole = shutil.copytree(path, scratch / name)
    if case.place == "two nodes":
        recover(whole, [other_node(path)])
    return {"history": history, "saves": saves, "answers": answers(whole)}


def write(folder):
    folder.mkdir()
    server = Server()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ |= server.environment | {"LEDGER_SPOOL": f"{scratch}/spool"}
            for name in CASES:
                facts = write_case(name, folder / name, Path(scratch), server)
                (folder / f"{name}.json").write_text(json.dumps(facts) + "\n")
    finally:
        server.close()


def resume(rank, name, path, state, count):
    with CASES[name].record(path) as loader:
        expecting_warnings(loader.load_state_dict, state)
        return expecting_warnings(take, loader, count)


def replay(rank, name, path, start):
    with ledger.replay(CASES[name].plain(), path, start=start, key_of=CASES[name].options.get("key_of")) as loader:
        return take(loader, None)


if __name__ == "__main__":
    from tests.released import features

    features.write(HERE / sys.argv[1] / "features")
