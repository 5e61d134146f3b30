"""The jobs behind the released runs. `python -m tests.released.jobs NAME` writes a new folder of them.

Released folders were written with these datasets and samplers, so add to this file and change nothing in it.
"""

import json
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler, WeightedRandomSampler

import ledger
from tests.helpers.loops import got, new_step_count_expected, seat, take
from tests.helpers.ranks import run_ranks

HERE = Path(__file__).parent
KEYS = [f"sample-{index}" for index in range(41)]


class Data(Dataset):
    def __len__(self):
        return len(KEYS)

    def __getitem__(self, index):
        draws = torch.randint(1000, ()).item(), int(random.random() * 1000), np.random.randint(1000)
        return torch.tensor([index, *draws])


def main_loader(path):
    sampler = DistributedSampler(Data(), *seat(), seed=3)
    return ledger.record(DataLoader(Data(), 3, sampler=sampler), path, seed=5, keys=KEYS, digest=True, exclude=[7])


def weighted_loader(path):
    sampler = WeightedRandomSampler([1.0 + index % 3 for index in range(len(KEYS))], 30)
    return ledger.record(DataLoader(Data(), 3, sampler=sampler), path, seed=5, seeding="sample", accumulate=2)


def shuffled_loader(path):
    data = range(10**10)
    return ledger.record(DataLoader(data, 3, sampler=ledger.ShuffleSampler(data, 1, 0, seed=3)), path, seed=5)


def ordered_loader(path):
    loader = ledger.record(DataLoader(Data(), 3, shuffle=True), path, seed=5)
    loader.set_order([5, 1, 4, 0, 2], epoch=2)
    return loader


SMALL = {"weighted": weighted_loader, "shuffled": shuffled_loader, "ordered": ordered_loader}


def main_launch(rank, folder, number, state, count, save_after, skip):
    loader = main_loader(folder / "run")
    if state:
        with new_step_count_expected():
            loader.load_state_dict(state)
    loader.skip(skip)
    next(iter(loader))
    batches = []
    for batch in loader.forever():
        batches.append(got(loader, batch))
        loader.log(loss=batch[:, 1], rate=0.5)
        if len(batches) == save_after:
            state = loader.state_dict()
        if len(batches) == count:
            break
    (folder / f"{number}-{rank}.notes").write_text(json.dumps([batches, state]))
    dist.barrier()
    if number == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    loader.close()


def write(folder):
    folder.mkdir()
    state, history = None, []
    # Each launch goes past its save; the last is killed, and leaves its journals unsealed.
    for number, (world_size, count, save_after, skip) in enumerate([(2, 9, 2, 0), (3, 6, 4, 1), (2, 9, 2, 0)]):
        run_ranks(world_size, main_launch, folder, number, state, count, save_after, skip, may_die=True)
        ranks = []
        for notes in sorted(folder.glob("*.notes")):
            batches, state = json.loads(notes.read_text())
            ranks.append(batches)
            notes.unlink()
        history += [
            batch for step in list(zip(*ranks, strict=True))[: None if number == 2 else save_after] for batch in step
        ]
    facts = {
        "history": history,
        "state": state,
        "after_state": [batches[save_after:] for batches in ranks],
        "small": {},
    }
    for name, make in SMALL.items():
        with make(folder / name) as loader:
            batches = loader.forever()
            before = [got(loader, next(batches)) for _ in range(4)]
            state = loader.state_dict()
            after = [got(loader, next(batches)) for _ in range(12)]
        facts["small"][name] = {"history": before + after, "state": state, "after_state": after}
    (folder / "facts.json").write_text(json.dumps(facts) + "\n")


def resume(rank, make, path, state, count):
    with make(path) as loader:
        loader.load_state_dict(state)
        return take(loader, count)


if __name__ == "__main__":
    write(HERE / sys.argv[1])
