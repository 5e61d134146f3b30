"""`bisect=STEP`: the trial that `ledger.bisect` needs, made of the trainer's own parts."""

import copy
from typing import Any, TextIO

import torch
import torch.distributed as dist

import ledger
from ledger.train.config import Config
from ledger.train.console import say
from ledger.train.launch import plan_launch
from ledger.train.learner import Learner
from ledger.train.ranks import from_rank_0
from ledger.train.trainer import key_of_samples, plain_loader


def bisect(config: Config, device: torch.device, output: TextIO) -> None:
    """Find the cause of the spike at step `config.bisect`. Rank 0 writes it to `output`."""
    assert config.replay is not None
    assert config.bisect is not None
    launch = from_rank_0(lambda: plan_launch(config))
    say(f"bisecting steps {launch.step} to {config.bisect} of {config.replay}")

    def trial(batches: ledger.LedgerLoader[Any]) -> float:
        learner = Learner(config, device)
        if launch.checkpoint:
            learner.restore(copy.deepcopy(launch.checkpoint))  # an optimizer trains the very tensors that it loads
        last_losses = []
        for batch in batches.forever():
            current = batches.current
            assert current is not None
            losses = learner.learn(batch, current.seed, current.ends_step)
            if current.step == config.bisect:
                last_losses.append(losses.mean())
        return _mean_of_all_ranks(last_losses)

    plain = plain_loader(config, device)
    found = ledger.bisect(
        trial, plain, config.replay, start=launch.step, step=config.bisect, key_of=key_of_samples(plain)
    )
    if dist.get_rank() == 0:
        print(found, file=output, flush=True)


def _mean_of_all_ranks(losses: list[torch.Tensor]) -> float:
    """Each batch counts alike, as in the record, although ranks may play different numbers of them."""
    totals = torch.tensor([sum(loss.item() for loss in losses), len(losses)], dtype=torch.float64)
    dist.all_reduce(totals)
    return float(totals[0] / totals[1])
