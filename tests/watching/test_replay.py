"""A watched job's batches come again with their augmentation, from `replay`, `show` and `--replay`."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import ledger
from tests.helpers.watched_jobs import (
    Augmented,
    AugmentedStream,
    KeepingItsIterator,
    Net,
    both_ways,
    learn,
    loader_of,
    parts,
    seed_all,
    set_epoch,
    trained,
)


class Holding(Augmented):
    """It has generators of its own, which nobody has seeded."""

    def __init__(self):
        super().__init__()
        self.generators = np.random.default_rng(), random.Random(), torch.Generator()
        self.generators[2].seed()

    def __getitem__(self, index):
        x, y, _ = super().__getitem__(index)
        noise = self.generators[0].normal() + self.generators[1].random() + torch.rand(1, generator=self.generators[2])
        return x + noise, y, index


class Reseeding(Augmented):
    def __getitem__(self, index):
        seed_all(random.randrange(3) + index % 2)  # so that many batches leave the generators where they found them
        return super().__getitem__(index)


class ShuffledAtOnce(AugmentedStream):
    """Its `__iter__` is no generator, so it draws before torch asks for a batch."""

    def __iter__(self):
        return iter(list(super().__iter__()))


class Uneven(IterableDataset):
    """It has no keys, and its first worker runs out early."""

    def __iter__(self):
        worker, data = get_worker_info(), Augmented()
        return (data[index] for index in (range(4) if worker and not worker.id else range(4, 20)))


def seed_by_chance(_):
    np.random.seed()


JOBS = {
    "no workers": (Augmented, {}),
    "workers": (Augmented, {"num_workers": 2}),
    "persistent workers": (Augmented, {"num_workers": 2, "persistent_workers": True}),
    "workers that are seeded by chance": (Augmented, {"num_workers": 1, "worker_init_fn": seed_by_chance}),
    "generators in the dataset": (Holding, {}),
    "generators in the workers' datasets": (Holding, {"num_workers": 2}),
    "a dataset that seeds": (Reseeding, {}),
    "a loader that keeps its iterator": (Augmented, {"kind": KeepingItsIterator, "num_workers": 1}),
    "a stream": (AugmentedStream, {}),
    "a stream with workers": (AugmentedStream, {"num_workers": 2}),
    "a stream with persistent workers": (AugmentedStream, {"num_workers": 2, "persistent_workers": True}),
    "a stream that shuffles at once": (ShuffledAtOnce, {}),
    "a stream that shuffles at once in workers": (ShuffledAtOnce, {"num_workers": 2, "worker_init_fn": seed_by_chance}),
    "a stream with uneven workers": (Uneven, {"num_workers": 2}),
}


def loader_for(name):
    kind, settings = JOBS[name]
    return loader_of(kind(), **settings)


def unseeded(rank, name, epochs=2):
    seed_all(random.SystemRandom().randrange(1 << 30))
    net, loader = Net(), loader_for(name)
    optimizer = net.optimizer()
    if hasattr(loader.sampler, "seed"):
        loader.sampler.seed = random.randrange(1 << 30)
    if not isinstance(loader, KeepingItsIterator):
        next(iter(loader))
    for epoch in range(epochs):
        set_epoch(loader, epoch)
        for batch in loader:
            learn(net, optimizer, batch)
    return net.fed, net.contents


def contents(loader):
    with loader:
        return [parts(batch)[0].tolist() for batch in loader.forever()]


@pytest.mark.parametrize("name", JOBS)
def test_each_step_comes_again_with_its_augmentation(watch, run, name):
    [(_, had)] = watch(run, 1, unseeded, name)
    for _ in both_ways(run):
        assert contents(ledger.replay(loader_for(name), run)) == had
    for step in 1, len(had) - 2:
        assert contents(ledger.replay(loader_for(name), run, start=step, stop=step + 1)) == [had[step]]


def test_one_process_replays_a_rank_of_two(watch, run):
    _, (_, had) = watch(run, 2, unseeded, "workers")
    assert contents(ledger.replay(DataLoader(Augmented()), run, ranks=1)) == had


@pytest.mark.parametrize("name", ["no workers", "workers", "a stream", "a stream with workers"])
def test_show_has_the_values_that_the_model_was_fed(watch, run, name):
    [(_, had)] = watch(run, 1, unseeded, name)
    page = ledger.show(JOBS[name][0](), run, step=10)._repr_html_()
    assert all(f"{value:.7g}" in page for sample in had[10] for value in sample)
    assert "differs" not in page


class Scaled(Augmented):
    def __getitem__(self, index):
        x, y, _ = super().__getitem__(index)
        return 2 * x, y, index


def test_other_content_is_refused(watch, run):
    [(fed, _)] = watch(run, 1, unseeded, "no workers")
    with pytest.raises(ledger.LedgerError, match="exact=False"):
        contents(ledger.replay(DataLoader(Scaled()), run))
    with ledger.replay(DataLoader(Scaled()), run, exact=False) as loader:
        assert [batch[2].tolist() for batch in loader.forever()] == [indices for _, indices in fed]


def test_another_stream_is_refused(watch, run):
    watch(run, 1, unseeded, "a stream")
    with pytest.raises(ledger.LedgerError, match="The stream does not give what it gave"):
        contents(ledger.replay(loader_of(AugmentedStream(30)), run))


@pytest.mark.parametrize(
    ("name", "ranks"), [*((name, 1) for name in JOBS), ("no workers", 2), ("workers", 2), ("a stream with workers", 2)]
)
def test_an_unseeded_job_is_given_its_earlier_batches(watch, run, tmp_path, name, ranks):
    first = watch(run, ranks, unseeded, name)
    assert watch(tmp_path / "again", ranks, unseeded, name, replay=run) == first
    assert ledger.open(tmp_path / "again").diff(run) is None


def test_without_replay_that_job_has_other_batches(watch, run):
    assert watch(run, 1, unseeded, "no workers")[0][0] != watch(None, 1, unseeded, "no workers")[0][0]


def test_a_job_that_outlasts_the_replay_goes_on_with_its_own_batches(watch, run, tmp_path):
    [(first, _)] = watch(run, 1, unseeded, "workers", 1)
    [(fed, _)] = watch(tmp_path / "again", 1, unseeded, "workers", 2, replay=run)
    assert fed[:9] == first
    assert sorted(index for _, indices in fed[9:] for index in indices) == list(range(26))
    assert trained(ledger.open(tmp_path / "again")) == fed


def test_a_job_is_given_the_batches_of_a_recorded_loader(watch, run, tmp_path):
    with ledger.record(loader_of(), run, seed=1) as loader:
        had = [batch[0].tolist() for _ in range(2) for batch in loader]
    assert watch(tmp_path / "again", 1, unseeded, "workers", replay=run)[0][1] == had


@pytest.mark.parametrize(
    ("name", "ranks", "cause"),
    [
        ("no workers", 2, r"recorded on 1 rank\(s\), and this job has 2"),
        ("a dataset that seeds", 1, "has no such loader"),
    ],
)
def test_a_job_that_cannot_have_those_batches_is_stopped(watch, run, tmp_path, name, ranks, cause):
    watch(run, 1, unseeded, "no workers")
    with pytest.raises(AssertionError, match=cause):
        watch(tmp_path / "again", ranks, unseeded, name, replay=run)
