"""litdata and Mosaic Streaming, through the map-style recipes of docs/libraries.md."""

from functools import partial

import pytest
import torch
from streaming import LocalDataset
from torch.utils.data import DataLoader, DistributedSampler

import ledger
from tests.ecosystem import harness
from tests.ecosystem.harness import Job
from tests.ecosystem.killing import run_until_killed
from tests.ecosystem.stream_formats import SAMPLES, write_litdata, write_mosaic
from tests.helpers.ranks import run_ranks
from tests.project.test_docs import blocks


def litdata_view(folder):
    [recipe] = [text for _, text in blocks("docs/libraries.md") if "class LitView" in text]
    exec(recipe, namespace := {"Dataset": torch.utils.data.Dataset})
    return namespace["LitView"](folder)


def loader_over(view, folder):
    data = view(str(folder))
    return DataLoader(data, 8, sampler=DistributedSampler(data), num_workers=1)


def tensors(batch):
    return [batch["number"].float()]


@pytest.fixture(
    scope="module", params=[(write_litdata, litdata_view), (write_mosaic, LocalDataset)], ids=["litdata", "mosaic"]
)
def job(request, tmp_path_factory):
    write, view = request.param
    write(folder := tmp_path_factory.mktemp("shards"))
    return Job(partial(loader_over, view, folder), tensors, ranks=2)


class TestJobs(harness.JobTests):
    augments = False


def rest_of_the_epoch(rank, job, folder):
    with ledger.record(job.make(), folder / "run") as loader:
        with pytest.warns(ledger.LedgerWarning, match="An epoch had 6 steps, and now has 4"):
            loader.load_state_dict(torch.load(folder / "checkpoint.pt")["data"])
        numbers = []
        for batch in loader:
            assert batch["number"].tolist() == loader.current.indices
            numbers += batch["number"].tolist()[: len(batch["number"]) - loader.current.padding]
        return numbers


def test_a_killed_job_goes_from_two_ranks_to_three_with_nothing_lost_or_repeated(job, tmp_path):
    killed = run_until_killed(tmp_path, 2, harness.train, job, tmp_path, 1, "die")
    before = [index for seen in killed for one in seen[: harness.SAVED_AT] if one.epoch == 1 for index in one.indices]
    after = [number for numbers in run_ranks(3, rest_of_the_epoch, job, tmp_path) for number in numbers]
    assert before
    assert sorted(before + after) == list(range(SAMPLES))
