"""The seeds of loaders that were given none."""

from contextlib import ExitStack

import torch
from torch.utils.data import DataLoader

import ledger
from ledger.order import seeds
from ledger.resume import checkpoint


def test_each_of_many_loaders_has_its_own_seed_before_any_has_started(tmp_path):
    """As a simulation of federated learning makes them, which then starts with any one."""
    torch.manual_seed(5)
    expected = [5, *(seeds.derive(5, seeds.LOADER, turn) for turn in range(39))]
    with ExitStack() as stack:
        plain = DataLoader(range(8), 4, shuffle=True)
        loaders = [stack.enter_context(ledger.record(plain, tmp_path / str(number))) for number in range(40)]
        next(iter(loaders[-1]))
        assert [checkpoint.decode(loader.state_dict()).seed for loader in loaders] == expected
