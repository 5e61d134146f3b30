"""Jobs of one rank: each bug gives its finding, and each job that only looks like one gives none."""

import itertools
import random
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
    random_split,
)

import ledger
from ledger.recording.agent.recovering import recover
from tests.helpers.audited_jobs import Learner, Noisy, Rows, Stream, findings, fit, points

CASES = {}


def finds(*expected):
    """Each is a kind, with its samples or None."""

    def note(job):
        CASES[job.__name__] = job, list(expected)
        return job

    return note


def shuffled(data, batch_size=4, **settings):
    return DataLoader(data, batch_size, shuffle=True, **settings)


# The order.


@finds(("same-order", 192))
def without_set_epoch():
    fit(DataLoader(data := points(), 4, sampler=DistributedSampler(data, 1, 0)), epochs=3, sets_epoch=False)


@finds(("same-order", 96))
def stream_with_one_seed():
    fit(DataLoader(Stream(order=lambda items: random.Random(0).sample(items, 96), seed=0), 4))


@finds(("same-order", 96))
def shuffling_lost_by_a_framework():
    fit(DataLoader(shuffled(points()).dataset, 4))


@finds()
def in_stored_order():
    fit(DataLoader(points(), 4), epochs=3)


@finds()
def in_a_given_order():
    fit(DataLoader(points(), 4, sampler=random.sample(range(96), 50)), epochs=3)


@finds()
def stream_in_stored_order():
    fit(DataLoader(Stream(), 4), epochs=3)


@finds()
def few_samples_for_many_epochs():
    fit(shuffled(points(5), 2), epochs=100)


@finds()
def dataset_that_shuffles_itself():
    data = Rows(list(points(98)))
    fit(DataLoader(data, 4, drop_last=True), epochs=3, after_epoch=lambda _: random.shuffle(data.rows))


# Random numbers.


class Holding(Rows):
    def __init__(self):
        super().__init__(points(32))
        self.generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return self.rows[index][0] * self.generator.uniform(), self.rows[index][1]


def reseed(_):
    get_worker_info().dataset.generator = np.random.default_rng(get_worker_info().seed)


@finds(("same-draws", 24), ("same-draws", 24))
def generator_copied_to_workers():
    fit(shuffled(Holding(), num_workers=2))


@finds()
def generator_seeded_in_each_worker():
    fit(shuffled(Holding(), num_workers=2, worker_init_fn=reseed))


class Cached(Noisy):
    def __init__(self):
        super().__init__()
        self.cache = {}

    def __getitem__(self, index):
        return self.cache[index] if index in self.cache else self.cache.setdefault(index, super().__getitem__(index))


@finds(("same-draws", 96))
def augmentation_cached():
    fit(shuffled(Cached()))


class SeededBySample(Noisy):
    epoch = 0

    def __getitem__(self, index):
        torch.manual_seed(1000 * self.epoch + index)
        return super().__getitem__(index)


@finds()
def seeded_by_sample_and_epoch():
    data = SeededBySample()
    loader = shuffled(data, num_workers=2, worker_init_fn=lambda _: torch.manual_seed(0))
    fit(loader, after_epoch=lambda _: setattr(data, "epoch", data.epoch + 1))


# Repeats, and samples that never come.


@finds(("repeats", 96))
def workers_on_one_stream():
    fit(DataLoader(Stream(), 4, num_workers=2), epochs=1)


@finds(("repeats", 96))
def workers_on_one_stream_that_goes_round():
    fit(DataLoader(Stream(order=itertools.cycle), 4, num_workers=2), epochs=1, limit=100)


@finds()
def split_stream_that_goes_round():
    stream = Stream(order=lambda items: itertools.cycle(items[get_worker_info().id :: 2]))
    fit(DataLoader(stream, 4, num_workers=2), epochs=1, limit=100)


@finds(("unseen", 2))
def last_batch_dropped_unshuffled():
    fit(DataLoader(points(98), 4, drop_last=True))


@finds()
def last_batch_dropped_after_shuffling():
    fit(shuffled(points(97), drop_last=True), epochs=4)


class Buckets:
    """It drops the short batch of each."""

    def __init__(self, *sizes):
        self.buckets = [bucket.tolist() for bucket in np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])]

    def __iter__(self):
        for bucket in self.buckets:
            yield from torch.utils.data.BatchSampler(SubsetRandomSampler(bucket), 2, drop_last=True)


@finds(("unseen", 3))
def buckets_smaller_than_a_batch():
    fit(DataLoader(points(129), batch_sampler=Buckets(60, 41, 25, 1, 1, 1)), epochs=10)


@finds()
def buckets_with_remainders():
    fit(DataLoader(points(129), batch_sampler=Buckets(61, 43, 25)), epochs=5)


@finds(("unseen", 56))
def cut_short_unshuffled():
    fit(DataLoader(points(), 4), epochs=3, limit=10)


@finds()
def cut_short_after_shuffling():
    fit(shuffled(points()), epochs=3, limit=10)


@finds(("unseen", None))
def stream_cut_short():
    fit(DataLoader(Stream(), 4), epochs=3, limit=10)


@finds(("unseen", 93))
def weights_for_each_class():
    fit(DataLoader(points(), 4, sampler=WeightedRandomSampler([1, 2, 3], 96)), epochs=3)


@finds()
def weights_of_zero():
    fit(DataLoader(points(), 4, sampler=WeightedRandomSampler([1, 0, 0] * 32, 96)), epochs=5)


@finds()
def split_by_samplers():
    data, parts = points(), (range(72), range(72, 96))
    training, validation = (DataLoader(data, 4, sampler=SubsetRandomSampler(part)) for part in parts)
    fit(training, epochs=3, after_epoch=lambda learner: learner.evaluate(validation))


@finds(("repeats", 40))
def new_iterator_for_each_step():
    fit(shuffled(points()), epochs=10, limit=1)


# Batches and steps.


@finds(("untrained", 24))
def passing_over_batches():
    learner = Learner()
    for at, batch in enumerate(shuffled(points())):
        learner(batch) if at % 4 != 2 else None


@finds()
def breaking_after_a_batch_and_dropping_a_short_one():
    learner, loader = Learner(), shuffled(points(98))
    for limit in 10, 10, 100, 100, 5:
        for at, batch in enumerate(loader):
            if at == limit:
                break
            learner(batch) if len(batch[0]) == 4 else None


def accumulating(every, clears_each=False, size=96):
    learner = Learner()
    for at, batch in enumerate(shuffled(points(size)), 1):
        learner.optimizer.zero_grad() if clears_each or at % every == 1 else None
        learner.backward(*batch)
        learner.optimizer.step() if at % every == 0 else None


@finds()
def accumulation():
    accumulating(4)


@finds(("untrained", 60))
def cleared_for_each_batch():
    accumulating(4, clears_each=True)


@finds(("untrained", 8))
def last_batches_never_stepped():
    accumulating(4, size=104)


@finds()
def two_backward_passes_and_several_steps_on_each_batch():
    learner = Learner()
    for batch in itertools.chain.from_iterable([shuffled(points())] * 2):
        learner.backward(*batch)
        for _ in range(3):
            learner(batch)


@finds()
def fisher_information():
    learner = fit(loader := shuffled(points()))
    for batch in loader:
        learner.model.zero_grad()
        learner.backward(*batch)


@finds(("untrained", None))
def cycling():
    learner = Learner()
    for batch in itertools.islice(itertools.cycle(shuffled(points())), 60):
        learner(batch)


@finds()
def one_batch_of_all_samples():
    learner, batch = Learner(), next(iter(DataLoader(points(), 96)))
    for _ in range(20):
        learner(batch)


def with_two(second):
    learner, first, other = Learner(), shuffled(points()), shuffled(points(32, seed=1))
    for _ in range(3):
        for one, two in zip(first, second(other), strict=False):
            learner([torch.cat(fields) for fields in zip(one, two, strict=True)])


@finds(("unseen", 192))
def zipped_with_a_shorter_loader():
    with_two(iter)


@finds()
def zipped_with_one_that_starts_again():
    with_two(lambda loader: itertools.chain.from_iterable(itertools.repeat(loader)))


# Evaluation.


def validating(training, *others, epochs=2):
    loaders = [DataLoader(data, 4) for data in others]
    fit(shuffled(training), epochs=epochs, after_epoch=lambda learner: list(map(learner.evaluate, loaders)))


@finds(("overlap", 6))
def subsets_that_overlap():
    validating(Subset(data := Noisy(), range(70)), Subset(data, range(64, 96)))


@finds(("overlap", 6))
def copies_that_overlap():
    validating(TensorDataset(*points()[:70]), TensorDataset(*points()[64:]))


class Files(Noisy):
    def __init__(self, numbers):
        super().__init__(len(numbers))
        self.samples = [(f"/data/images/{number}.png", 0) for number in numbers]


@finds(("overlap", 6))
def files_that_overlap():
    validating(Files(range(70)), Files(range(64, 96)))


@finds(("overlap", 96))
def validating_on_the_training_data():
    validating(data := points(), data)


@finds(("overlap", 96))
def validating_on_the_training_loader():
    loaders = [shuffled(points(seed=seed)) for seed in range(2)]
    fit(loaders[0], after_epoch=lambda learner: learner.evaluate(loaders[0]))


@finds()
def updating_statistics_after_each_epoch():
    loader = shuffled(points())
    fit(loader, after_epoch=lambda learner: learner.evaluate(loader))


@finds()
def measuring_on_both():
    training, validation = random_split(points(), [64, 32])
    validating(training, training, validation)


@finds()
def embedding_the_training_data_once():
    fit(shuffled(data := points())).evaluate(DataLoader(data, 8))


@finds()
def few_distinct_samples():
    x = torch.randint(2, (128, 4)).float()
    validating(TensorDataset(x[:96], x[:96].sum(1)), TensorDataset(x[96:], x[96:].sum(1)))


@finds()
def cross_validation():
    data, order = points(), np.arange(96)
    for fold in range(3):
        validating(Subset(data, order[order % 3 != fold]), Subset(data, order[order % 3 == fold]))


@finds()
def active_learning():
    data, learner = points(), Learner()
    for size in 32, 48, 64:
        for batch in shuffled(Subset(data, range(size))):
            learner(batch)
        learner.evaluate(DataLoader(Subset(data, range(size, 96)), 4)) if size < 64 else None


def running(rank, name):
    torch.manual_seed(0)
    random.seed(0)
    CASES[name][0]()


@pytest.mark.parametrize("name", CASES)
def test_the_findings(watch, run, name):
    watch(run, 1, running, name)
    recover(run)
    assert [(row["kind"], row["samples"]) for row in findings(run)] == CASES[name][1], findings(run)


def test_each_fold_of_a_cross_validation_is_audited_with_its_own_validation(watch, run):
    watch(run, 1, running, "cross_validation")
    recover(run)
    assert [findings(run, attempt=attempt.number) for attempt in ledger.open(run).attempts] == [[]] * 3


class Slow(Rows):
    def __getitem__(self, index):
        time.sleep(0.015)
        return self.rows[index]


def waiting(rank):
    fit(DataLoader(Slow(points()), 4), epochs=1)


def test_a_loop_that_waits_for_data(watch, run, tmp_path):
    watch(run, 1, waiting)
    with ledger.record(DataLoader(Slow(points()), 4), tmp_path / "recorded") as loader:
        fit(loader, epochs=1)
    for path in run, tmp_path / "recorded":
        assert ledger.open(path).audit()["kind"].to_pylist() == ["stalls"]
        assert ledger.open(path).status().ranks[0].waiting > 0.5


def test_the_command_and_the_report_show_the_findings(watch, run, command, tmp_path):
    watch(run, 1, running, "without_set_epoch")
    heading, first, *_ = command("audit", run, status=1).lines
    assert heading == "same-order, in steps 24 to 71:"
    opening = ", ".join(map(str, list(DistributedSampler(range(96), 1, 0))[:3]))
    assert first.startswith(
        f"Epochs 0 to 2 had one order: each began with the indices {opening}. Call sampler.set_epoch"
    )
    [row] = command("audit", run, "--json", status=1).json
    assert (row["kind"], row["steps"], row["samples"]) == ("same-order", {"start": 24, "stop": 72}, 192)
    command("report", run, page := tmp_path / "page.html")
    assert page.read_text().index(row["message"]) < page.read_text().index('id="loss"')


def test_the_runs_of_earlier_releases_have_no_findings(command):
    for path in Path(__file__).parents[1].glob("released/*/run"):
        assert command("audit", path).out.startswith("No findings")
