"""litdata and Mosaic Streaming: their own loaders, and the map-style recipes of docs/libraries.md."""

import os
from functools import partial
from itertools import islice

import litdata
import pytest
import streaming
import torch
import torch.distributed as dist
from streaming import LocalDataset
from torch.utils.data import DataLoader, DistributedSampler

import ledger
from tests.ecosystem import harness, stream_formats
from tests.ecosystem.harness import Job
from tests.ecosystem.killing import run_until_killed
from tests.ecosystem.stream_formats import SAMPLES, write_litdata, write_mosaic
from tests.helpers.ranks import run_ranks
from tests.project.test_docs import blocks


def litdata_view(folder):
    [recipe] = [text for _, text in blocks("docs/libraries.md") if "class LitView" in text]
    exec(recipe, namespace := {})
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


def own_loader(library, folder, workers):
    if library == "litdata":
        return litdata.StreamingDataLoader(
            litdata.StreamingDataset(str(folder), shuffle=True), batch_size=1, num_workers=workers
        )
    streaming.base.util.clean_stale_shared_memory()
    dataset = streaming.StreamingDataset(local=str(folder), shuffle=True, batch_size=1, shuffle_block_size=32)
    return streaming.StreamingDataLoader(dataset, batch_size=1, num_workers=workers)


def through_epochs(rank, library, folder, workers, path=None, state=None, steps=None):
    """Three epochs. Returns the batches, the state, and how many batches the library's loader has had to give."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(dist.get_world_size())))
    plain = own_loader(library, folder, workers)
    if path is None:
        return [batch["number"].tolist() for _ in range(3) for batch in plain]
    given, iterate = [], type(plain).__iter__
    type(plain).__iter__ = lambda self: (given.append(None) or batch for batch in iterate(self))
    with ledger.record(plain, path, key_of="number") as loader:
        if state:
            loader.load_state_dict(state)
        read_again = len(given)
        batches = [
            batch["number"].tolist() for batch in islice((one for _ in loader.epochs(3) for one in loader), steps)
        ]
        return batches, loader.state_dict(), read_again


def replayed(rank, library, folder, workers, path):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(dist.get_world_size())))
    return [
        batch["number"].tolist()
        for batch in ledger.replay(own_loader(library, folder, workers), path, start=20).forever()
    ]


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 2)])
@pytest.mark.parametrize("library", ["litdata", "mosaic"])
def test_the_librarys_own_loader_resumes_by_its_state(tmp_path, library, ranks, workers):
    getattr(stream_formats, f"write_{library}")(folder := tmp_path / "data")
    plain, epoch = run_ranks(ranks, through_epochs, library, folder, workers), stream_formats.SAMPLES // ranks
    batches, state = [[] for _ in range(ranks)], None
    for steps in 43, epoch - 43, 41, None:
        results = run_ranks(ranks, through_epochs, library, folder, workers, tmp_path / "run", state, steps)
        batches, state = [had + result[0] for had, result in zip(batches, results, strict=True)], results[0][1]
        assert results[0][2] < 24
    assert batches == plain
    assert run_ranks(ranks, replayed, library, folder, workers, tmp_path / "run") == [some[20:] for some in plain]
    assert not ledger.open(tmp_path / "run").verify()
