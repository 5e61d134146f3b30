"""Data-parallel ranks must not share samples. Other ranks may, and so may a sampler that is meant to repeat them."""

import os
import random
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Sampler

import ledger
from tests.helpers.audited_jobs import Noisy, Rows, Stream, findings, fit, kinds, model_of, points
from tests.helpers.watched_jobs import watching


def on_ranks(rank, loader_of, wrap=DistributedDataParallel, seed_by_rank=False):
    torch.manual_seed(rank * seed_by_rank)
    fit(loader_of(rank), wrap(model_of()))


def unsplit(rank):
    return DataLoader(points(), 4, shuffle=True)


def unsplit_with_noise(rank):
    return DataLoader(Noisy(), 4)


def seeded_apart(rank):
    return DataLoader(data := points(), 4, sampler=DistributedSampler(data, seed=rank))


def listed_apart(rank):
    order = random.Random(rank).sample(range(96), 96)
    return DataLoader(data := Rows([points()[at] for at in order]), 4, sampler=DistributedSampler(data))


def unsplit_stream(rank):
    return DataLoader(Stream(), 4)


def unsplit_stream_with_noise(rank):
    return DataLoader(Stream(Noisy()), 4)


def stream_shuffled_apart(rank):
    return DataLoader(Stream(order=lambda items: random.Random(rank).sample(items, len(items))[rank::2]), 4)


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


@pytest.mark.parametrize(
    ("loader_of", "wrap", "seed_by_rank", "kind", "samples"),
    [
        (unsplit, DistributedDataParallel, False, "same-batches", 192),
        (unsplit, DistributedDataParallel, True, "same-batches", 192),
        (unsplit, sharded, False, "same-batches", 192),
        (unsplit_with_noise, DistributedDataParallel, True, "same-batches", 192),
        (unsplit_stream, DistributedDataParallel, False, "same-batches", 192),
        (unsplit_stream_with_noise, DistributedDataParallel, True, "same-batches", 32),
        (seeded_apart, DistributedDataParallel, False, "repeats", None),
        (listed_apart, DistributedDataParallel, False, "repeats", None),
        (stream_shuffled_apart, DistributedDataParallel, False, "repeats", None),
    ],
)
def test_ranks_that_share_samples_are_found(watch, run, loader_of, wrap, seed_by_rank, kind, samples):
    watch(run, 2, on_ranks, loader_of, wrap, seed_by_rank)
    found = findings(run)[0]
    assert found["kind"] == kind
    assert found["samples"] == samples or (samples is None and found["samples"] > 16)


def test_the_repeats_are_counted_as_summary_counts_them(watch, run):
    watch(run, 2, on_ranks, seeded_apart)
    assert findings(run)[0]["samples"] == sum(ledger.open(run).coverage()["repeated"].to_pylist())


class RepeatedAugmentation(Sampler):
    def __init__(self, rank, times):
        self.num_replicas, self.rank, self.epoch, self.times = 2, rank, 0, times

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = random.Random(self.epoch).sample(range(96), 96)
        return iter([index for index in order for _ in range(self.times)][self.rank :: 2][:48])


def padded(rank):
    return DataLoader(data := points(97), 4, sampler=DistributedSampler(data))


def with_replacement(rank):
    return DataLoader(data := points(), 4, sampler=RandomSampler(data, replacement=True))


def repeated_twice(rank):
    return DataLoader(Noisy(), 4, sampler=RepeatedAugmentation(rank, 2))


def repeated_thrice(rank):
    return DataLoader(Noisy(), 4, sampler=RepeatedAugmentation(rank, 3))


def own_datasets(rank):
    return DataLoader(points(seed=rank), 4, shuffle=True, generator=torch.Generator().manual_seed(0))


def own_noisy_datasets(rank):
    return DataLoader(Noisy(seed=rank), 4)


def split_stream(rank):
    return DataLoader(Stream(order=lambda items: items[rank::2]), 4)


def resampled_stream(rank):
    return DataLoader(Stream(order=lambda items: random.choices(items, k=96)), 4)


def prepared(rank):
    return Accelerator(cpu=True).prepare(DataLoader(points(97), 4, shuffle=True))


MEANT = [padded, with_replacement, repeated_twice, repeated_thrice, own_datasets, own_noisy_datasets, split_stream]


@pytest.mark.parametrize("loader_of", [*MEANT, resampled_stream, prepared])
def test_what_a_job_means_is_no_finding(watch, run, loader_of):
    watch(run, 2, on_ranks, loader_of, DistributedDataParallel, True)
    assert findings(run) == []


def tensor_parallel(model):
    return parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})


def with_weights_of_its_own(model):
    torch.nn.init.normal_(model[0].weight, dist.get_rank())
    return model


@pytest.mark.parametrize("wrap", [tensor_parallel, with_weights_of_its_own])
@pytest.mark.parametrize("loader_of", [unsplit, unsplit_with_noise, unsplit_stream])
def test_ranks_that_split_the_model_may_share_their_batches(watch, run, loader_of, wrap):
    watch(run, 2, on_ranks, loader_of, wrap)
    assert findings(run) == []


def with_one_replica(rank, takes_a_piece):
    loader = DataLoader(data := points(), 4, sampler=DistributedSampler(data, 1, 0))
    fit(loader, DistributedDataParallel(model_of()), prepare=lambda x: x * (1 + rank * takes_a_piece))


@pytest.mark.parametrize(("takes_a_piece", "expected"), [(True, []), (False, ["same-batches"])])
def test_a_sampler_for_fewer_ranks_is_meant_if_each_does_other_work_on_a_batch(watch, run, takes_a_piece, expected):
    watch(run, 2, with_one_replica, takes_a_piece)
    assert kinds(run) == expected


def with_one_seed(rank):
    return DataLoader(data := Noisy(), 4, sampler=DistributedSampler(data))


def test_ranks_with_one_seed_have_the_same_augmentation(watch, run):
    watch(run, 2, on_ranks, with_one_seed)
    [found] = findings(run)
    assert (found["kind"], found["message"][:15]) == ("same-draws", "Different ranks")


def recording(rank, path, loader_of, options, waits):
    """Returns the warnings before the loader is closed, and all."""
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        with ledger.record(loader_of(rank), path, **options) as loader:
            for _ in loader:
                pass
            end = time.monotonic() + 20
            while waits and not rank and not warned and time.monotonic() < end:
                time.sleep(0.02)
            early = [str(one.message) for one in warned]
    return early, [str(one.message) for one in warned]


@pytest.mark.parametrize(
    ("loader_of", "options", "waits"),
    [(unsplit_stream, {}, True), (unsplit_stream, {}, False), (unsplit_with_noise, {"shard": False}, True)],
)
def test_record_says_at_once_that_ranks_have_the_same_batches(crews, run, loader_of, options, waits):
    (early, [warning]), others = crews(2, recording, run, loader_of, options, waits)
    assert warning.startswith("Ranks 0 and 1 have the same batches")
    assert early == [warning] or not waits
    assert others == ([], [])
    assert kinds(run) == ["same-batches"]


@pytest.mark.parametrize(("loader_of", "options"), [(split_stream, {}), (own_noisy_datasets, {"shard": False})])
def test_it_says_nothing_of_ranks_with_data_of_their_own(crews, run, loader_of, options):
    assert crews(2, recording, run, loader_of, options, False) == [([], [])] * 2
    assert findings(run) == []


def recording_with_errors(rank, path):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ledger.LedgerWarning)
        with ledger.record(unsplit_stream(rank), path) as loader:
            return len(list(loader))


def test_a_job_that_makes_errors_of_warnings_survives_it_however_short_it_is(crews, run):
    first, second = crews(2, recording_with_errors, run)
    assert first == second > 0
    assert kinds(run) == ["same-batches"]


def going_on_until_told(rank, run, said):
    os.dup2(os.open(said, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)  # before the agent can start and inherit it
    with watching(run, agent=True):
        on_ranks(rank, unsplit)
        end = time.monotonic() + 30
        while "have the same batches" not in said.read_text() and time.monotonic() < end:
            time.sleep(0.05)
        return said.read_text()


def test_ledger_run_says_so_too_while_the_job_lives(watch, run, tmp_path):
    said, _ = watch(None, 2, going_on_until_told, run, tmp_path / "said")
    assert said.count("Ranks 0 and 1 have the same batches") == 1
