"""What the loader asks of the job's sampler and generators. The oracle is the same job without the ledger."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, SubsetRandomSampler, WeightedRandomSampler

import ledger
from tests.helpers.loops import Noisy, refusal, seat, told


class Curriculum:
    """The loop raises `level`. It notes how often it was started, and how far it was read."""

    def __init__(self, size, batches=None):
        self.size, self.batches, self.level, self.starts, self.given = size, batches, 0, 0, 0

    def __iter__(self):
        self.starts += 1
        for number in range(self.size):
            self.given, draws = self.given + 1, random.Random(number)
            indices = [100 * self.level + draws.randrange(100) for _ in range(1 + self.level % (self.batches or 1))]
            yield indices if self.batches else indices[0]


class SizedCurriculum(Curriculum):
    def __len__(self):
        return self.size


class CurriculumWithState(SizedCurriculum):
    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class SplitCurriculum(CurriculumWithState):
    def __init__(self, size, batches=None):
        super().__init__(size, batches)
        self.num_replicas, self.rank = seat()

    def __iter__(self):
        return (index - index % 2 + self.rank for index in super().__iter__())


def curriculum(kind, size, batch_size, workers=0):
    """Without a batch size, the sampler gives batches."""
    sampler = kind(size, None if batch_size else 3)
    batching = {"sampler": sampler, "batch_size": batch_size} if batch_size else {"batch_sampler": sampler}
    return sampler, DataLoader(range(1000), num_workers=workers, **batching)


@settings(max_examples=25)
@given(
    kind=st.sampled_from([Curriculum, SizedCurriculum]),
    size=st.integers(1, 40),
    batch_size=st.none() | st.integers(1, 5),
    every=st.integers(1, 4),
    workers=st.sampled_from([0, 0, 0, 1]),
)
def test_a_change_to_the_sampler_acts_when_it_would_have(tmp_path_factory, kind, size, batch_size, every, workers):
    def job(path):
        sampler, loader = curriculum(kind, size, batch_size, workers)
        loader, seen = ledger.record(loader, path) if path else loader, []
        for _ in range(2):
            for batch in loader:
                seen.append((batch.tolist(), sampler.starts, sampler.given))
                sampler.level = len(seen) // every % 10
        if path:
            loader.close()
        return seen

    path = tmp_path_factory.mktemp("run")
    assert job(path) == job(None)
    assert ledger.open(path).coverage()["finished"].to_pylist() == [True, True]


def raise_level(rank, path, count, state, kind, size, batch_size, workers=0, **options):
    sampler, source = curriculum(kind, size, batch_size, workers)
    with ledger.record(source, path, seed=0, **options) as loader:
        if state:
            loader.load_state_dict(state)
        received = []
        for batch in itertools.islice(loader.forever(), count):
            received.append(batch.tolist())
            sampler.level = (sampler.level + (loader.step % 2 == 0)) % 10
        return received, loader.state_dict()


@settings(max_examples=15)
@given(
    size=st.integers(2, 40),
    batch_size=st.none() | st.integers(1, 4),
    workers=st.sampled_from([0, 0, 1]),
    counts=st.lists(st.integers(1, 12), min_size=2, max_size=3),
)
def test_its_state_dict_resumes_what_the_loop_has_changed(tmp_path_factory, size, batch_size, workers, counts):
    folder, shape = tmp_path_factory.mktemp("runs"), (CurriculumWithState, size, batch_size, workers)
    received, state = [], None
    for count in counts:
        batches, state = raise_level(0, folder / "run", count, state, *shape)
        received += batches
    assert received == raise_level(0, folder / "whole", sum(counts), None, *shape)[0]


@pytest.mark.parametrize(("kind", "options"), [(CurriculumWithState, {"shard": True}), (SplitCurriculum, {})])
def test_and_so_it_does_on_two_ranks(crews, tmp_path, kind, options):
    whole = crews(2, raise_level, tmp_path / "whole", 14, None, kind, 41, 2, **options)
    before = crews(2, raise_level, tmp_path / "run", 5, None, kind, 41, 2, **options)
    after = crews(2, raise_level, tmp_path / "run", 9, before[0][1], kind, 41, 2, **options)
    assert [first[0] + second[0] for first, second in zip(before, after, strict=True)] == [one[0] for one in whole]


def test_without_a_state_dict_such_a_resume_is_refused(run):
    _, state = raise_level(0, run, 5, None, SizedCurriculum, 40, 2)
    assert "order is not the one that was saved" in refusal(raise_level, 0, run, 5, state, SizedCurriculum, 40, 2)


def test_an_epoch_may_be_left_after_a_last_batch_that_gave_no_sign(run):
    with ledger.record(curriculum(Curriculum, 8, 4)[1], run) as loader:
        state = [loader.state_dict() for _ in loader][-1]
    with ledger.record(curriculum(Curriculum, 8, 4)[1], run) as loader:
        loader.load_state_dict(state)
        loader.set_epoch(1)
        assert [(loader.current.epoch, loader.current.step) for _ in loader] == [(1, 2), (1, 3)]


# With seeding="off".


class ShufflesInPlace:
    """A batch sampler that draws as `iter` is called."""

    def __init__(self, size):
        self.order = list(range(size))

    def __iter__(self):
        random.shuffle(self.order)
        return iter([self.order[at : at + 3] for at in range(0, len(self.order), 3)])


class DrawsAsItGoes:
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        left = list(range(self.size))
        while left:
            yield left.pop(int(torch.randint(len(left), ())) * np.random.randint(2))


class DrawsInSetEpoch(ShufflesInPlace):
    def set_epoch(self, epoch):
        self.order = torch.randperm(len(self.order)).tolist()

    def __iter__(self):
        return iter(self.order)


ORDERS = {
    "in set_epoch": lambda data: {"batch_size": 3, "sampler": DrawsInSetEpoch(len(data))},
    "in order": lambda data: {"batch_size": 3},
    "shuffled": lambda data: {"batch_size": 3, "shuffle": True},
    "generator": lambda data: {"batch_size": 3, "shuffle": True, "generator": torch.Generator().manual_seed(5)},
    "weighted": lambda data: {"batch_size": 3, "sampler": WeightedRandomSampler([1] * len(data), len(data), False)},
    "subset": lambda data: {"batch_size": 3, "sampler": SubsetRandomSampler(range(len(data)))},
    "distributed": lambda data: {"batch_size": 3, "sampler": DistributedSampler(data, *seat())},
    "in place": lambda data: {"batch_sampler": ShufflesInPlace(len(data))},
    "as it goes": lambda data: {"batch_sampler": BatchSampler(DrawsAsItGoes(len(data)), 3, False)},
}


@dataclass(frozen=True)
class Job:
    order: str
    size: int
    workers: int = 0
    persistent: bool = False
    peeks: bool = False
    first_epoch: int = 0

    def start(self, path):
        for seed in torch.manual_seed, random.seed, np.random.seed:
            seed(seat()[1])
        data = Noisy(self.size)
        options = {"num_workers": self.workers, "persistent_workers": self.persistent and self.workers > 0}
        loader = DataLoader(data, **ORDERS[self.order](data), **options)
        return loader.sampler, ledger.record(loader, path, seeding="off", shard=False) if path else loader


def weights_of(rank, job, path):
    sampler, loader = job.start(path)
    model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1)).double()
    optimizer, fed = torch.optim.SGD(model.parameters(), 1e-3), []
    if job.peeks:
        getattr(sampler, "set_epoch", lambda _: None)(job.first_epoch)
        fed.append(next(iter(loader)).tolist())
    for epoch in range(job.first_epoch, job.first_epoch + 3):
        getattr(sampler, "set_epoch", lambda _: None)(epoch)
        batches, scale = iter(loader), torch.rand(()) + random.random()
        for batch in itertools.islice(batches, 2 if epoch == 1 else None):
            optimizer.zero_grad()
            (scale * model(batch)).square().mean().backward()
            optimizer.step()
            fed.append(batch.tolist())
        del batches
    if path:
        loader.close()
    return fed, model[1].weight.tolist(), (torch.rand(()).item(), random.random(), np.random.rand())


@pytest.mark.parametrize("order", ORDERS)
@settings(max_examples=4)
@given(data=st.data())
def test_with_seeding_off_the_weights_are_the_plain_jobs(tmp_path_factory, order, data):
    parts = st.integers(4, 30), st.sampled_from([0, 0, 2]), st.booleans(), st.booleans(), st.integers(0, 1)
    job = data.draw(st.builds(Job, st.just(order), *parts))
    assert weights_of(0, job, tmp_path_factory.mktemp("run")) == weights_of(0, job, None)


@pytest.mark.parametrize("order", ["shuffled", "distributed", "in place"])
def test_and_so_they_are_on_two_ranks(crews, run, order):
    job = Job(order, 20)
    with_ledger = crews(2, weights_of, job, run)
    assert with_ledger == crews(2, weights_of, job, None)
    assert with_ledger[0] != with_ledger[1]


def go_on(rank, job, path, count, state):
    _, loader = job.start(path)
    with loader, told() as said:
        if state:
            torch.manual_seed(99)
            loader.load_state_dict(state)
        batches = itertools.islice(loader.forever(), count)
        received = [(loader.current.epoch, batch[:, 0].int().tolist(), torch.rand(()))[:2] for batch in batches]
        return received, loader.state_dict(), said


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("order", ["shuffled", "generator", "weighted", "subset", "distributed"])
def test_with_seeding_off_a_resume_has_the_rest_of_the_epoch_in_its_order(crews, tmp_path, order, ranks):
    job, launch = Job(order, 30 * (ranks if order == "distributed" else 1)), crews if ranks > 1 else alone
    whole, received, state = launch(ranks, go_on, job, tmp_path / "whole", 20, None), [[]] * ranks, None
    for count in 13, 3, 4:
        results = launch(ranks, go_on, job, tmp_path / "run", count, state)
        received, state = [had + result[0] for had, result in zip(received, results, strict=True)], results[0][1]
        assert [result[2] for result in results] == [[]] * ranks
    assert received == [result[0] for result in whole]


class DrawsEachBatch:
    def __len__(self):
        return 8

    def __iter__(self):
        return ([np.random.randint(40), random.randrange(40), torch.randint(40, ()).item()] for _ in range(8))


@pytest.mark.parametrize("restores_first", [False, True])
@pytest.mark.parametrize("done", [1, 11, 15])
def test_with_seeding_off_a_job_that_restores_its_generators_has_the_later_epochs_too(run, done, restores_first):
    def job(state=None, drawn=None):
        with ledger.record(DataLoader(range(40), batch_sampler=DrawsEachBatch()), run, seeding="off") as loader:
            for restore in (True, False)[:: 1 if restores_first else -1] if state else ():
                if restore:
                    np.random.set_state(drawn[0]), random.setstate(drawn[1]), torch.set_rng_state(drawn[2])
                else:
                    loader.load_state_dict(state)
            return [
                (batch.tolist(), loader.state_dict(), (np.random.get_state(), random.getstate(), torch.get_rng_state()))
                for _ in loader.epochs(3)
                for batch in loader
            ]

    unbroken = job()
    assert [batch for batch, *_ in job(*unbroken[done - 1][1:])] == [batch for batch, *_ in unbroken[done:]]


def test_with_seeding_off_workers_that_are_added_between_epochs_draw_as_the_plain_loaders(run):
    def job(wrap):
        torch.manual_seed(0)
        source = DataLoader(range(8), 2, shuffle=True)
        loader = wrap(source)
        first = [batch.tolist() for batch in loader]
        source.num_workers, source.prefetch_factor = 1, 2
        batches = iter(loader)
        return first, torch.rand(()).item(), [batch.tolist() for batch in batches]

    assert job(lambda source: ledger.record(source, run, seeding="off")) == job(lambda source: source)


def alone(ranks, function, *args):
    return [function(0, *args)]


@pytest.mark.parametrize("order", ["in place", "as it goes"])
def test_an_order_that_cannot_be_drawn_again_goes_on_with_the_other_samples(run, order):
    received, state = [], None
    for count in 13, 3, 20:
        batches, state, _ = go_on(0, Job(order, 30), run, count, state)
        received += batches
    assert sorted(index for epoch, batch in received if epoch == 1 for index in batch) == list(range(30))


def test_ranks_whose_own_draws_the_record_lacks_are_refused_with_a_remedy(crews, tmp_path):
    job = Job("shuffled", 30)
    (_, within, _), _ = crews(2, go_on, job, tmp_path / "run", 3, None)
    assert "directory of the run that saved" in crews(2, refused_to_go_on, job, tmp_path / "other", within)[1]
    assert [len(result[0]) for result in crews(2, go_on, job, tmp_path / "run", 7, within)] == [7, 7]


def refused_to_go_on(rank, job, path, state):
    return refusal(go_on, rank, job, path, 1, state)
