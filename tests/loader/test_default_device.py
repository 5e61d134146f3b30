"""The loader under another default device than the CPU. `test_cuda.py` runs the same jobs on a real GPU."""

import pytest
import torch

import ledger
from tests.helpers.default_device import LOADERS, DefaultDeviceTests
from tests.helpers.false_gpu import false_gpu


class TestOnAStandIn(DefaultDeviceTests):
    @pytest.fixture(autouse=True)
    def _with_a_gpu(self):
        with false_gpu():
            yield


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_workers_that_a_gpu_has_seeded_are_not_replayed_without_one(run):
    plain = LOADERS["stream"](num_workers=1)
    with false_gpu(), torch.device("cuda"), ledger.record(plain, run) as loader:
        list(loader)
    with pytest.raises(ledger.LedgerError, match="no such GPU"), ledger.replay(plain, run) as replay:
        list(replay)
