"""A run of a job that knows nothing of the ledger. `python -m tests.released.watched NAME` writes it.

The first launch is sealed. The second goes on from its checkpoint and is killed, so its rows are in loose journals.
Released folders were written with this job, so change nothing in it.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

import ledger
from ledger.recording.agent.recovering import recover
from tests.helpers.launcher import Launcher
from tests.helpers.watched_jobs import Watch, seed_all
from tests.released.features import answers
from tests.released.jobs import HERE, Data

RANKS, CHECKPOINT = 2, "checkpoint.pt"


class Labelled(Data):
    def __getitem__(self, index):
        return super().__getitem__(index).float(), index % 3


def plain(rank=0):
    return DataLoader(data := Labelled(), 4, sampler=DistributedSampler(data, RANKS, rank))


def train(rank, folder, epoch):
    seed_all(10 * epoch + rank)
    model, loader, fed = torch.nn.Linear(len(Labelled()[0][0]), 3), plain(rank), []
    if epoch:
        model.load_state_dict(torch.load(folder / CHECKPOINT))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    loader.sampler.set_epoch(epoch)
    for inputs, labels in loader:
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        fed.append(inputs.tolist())
    (folder / f"{epoch}-{rank}.fed").write_text(json.dumps(fed))
    if not (epoch or rank):
        torch.save(model.module.state_dict(), folder / CHECKPOINT)
    dist.barrier()
    if epoch:
        time.sleep(2)  # for what is written once a second
        os.kill(os.getpid(), signal.SIGKILL)


def replayed(path, rank):
    with ledger.replay(plain(), path, ranks=rank) as loader:
        return [inputs.tolist() for inputs, _ in loader.forever()]


def write(folder):
    launcher, fed = Launcher(), [[] for _ in range(RANKS)]
    for epoch in 0, 1:
        Watch(launcher)(folder / "run", RANKS, train, folder, epoch, killed=bool(epoch))
        if not epoch:
            recover(folder / "run")
        for rank, own in enumerate(fed):
            own += json.loads((notes := folder / f"{epoch}-{rank}.fed").read_text())
            notes.unlink()
    launcher.close()
    (folder / "facts.json").write_text(json.dumps({"fed": fed, "answers": answers(folder / "run")}) + "\n")


if __name__ == "__main__":
    from tests.released import watched

    with tempfile.TemporaryDirectory() as scratch:  # the run notes where its checkpoint was
        watched.write(Path(scratch))
        shutil.copytree(scratch, HERE / sys.argv[1] / "watched")
