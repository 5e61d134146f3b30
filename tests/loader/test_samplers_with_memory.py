"""Samplers whose order depends on what they have given before. The oracle is the plain loader, or an unbroken run."""

import itertools
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import ledger
from ledger.samplers.running import run as runs
from tests.helpers.loops import indices, launch, refusal, samples, seat, take, train


class OwnGenerator:
    def __init__(self, size, seed=0):
        self.size, self.random = size, np.random.default_rng(seed)

    def __len__(self):
        return self.size

    def __iter__(self):
        return iter(self.random.permutation(self.size).tolist())


class InnerSampler:
    def __init__(self, size):
        self.parts = [OwnGenerator(size)]

    def __iter__(self):
        yield from self.parts[0]


class InPlace(OwnGenerator):
    def __init__(self, size):
        self.size, self.order = size, torch.arange(size)

    def __iter__(self):
        self.order[:] = self.order.roll(3)
        return iter(self.order.tolist())


class Counting(OwnGenerator):
    """Like Megatron's: the count of samples that it has given decides the epoch and the place in it."""

    def __init__(self, size, consumed=0):
        self.size, self.consumed = size, consumed

    def __iter__(self):
        epoch, at = divmod(self.consumed, self.size)
        for index in random.Random(epoch).sample(range(self.size), self.size)[at:]:
            self.consumed += 1
            yield index


class WarmsUp(OwnGenerator):
    """Two epochs in order, and then shuffled. Its count is in a helper."""

    def __init__(self, size):
        self.size, self.state = size, SimpleNamespace(passes=0)

    def __iter__(self):
        self.state.passes += 1
        order = range(self.size)
        return iter(order if self.state.passes <= 2 else random.Random(self.state.passes).sample(order, self.size))


class CountingWithState(Counting):
    def state_dict(self):
        return {"consumed": self.consumed}

    def load_state_dict(self, state):
        self.consumed = state["consumed"]


class SkipsAfterLoad(OwnGenerator):
    """Like torchdata's: a state from an epoch's end makes the next epoch empty."""

    def __init__(self, size):
        self.size, self.given, self.skip, self.epoch = size, 0, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.given, self.skip = self.skip, 0
        for index in random.Random(self.epoch).sample(range(self.size), self.size)[self.given :]:
            self.given += 1
            yield index

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.skip = state["given"]


class GeneratorInState(OwnGenerator):
    def state_dict(self):
        return self.random.bit_generator.state

    def load_state_dict(self, state):
        self.random.bit_generator.state = state


class Running(OwnGenerator):
    """Each epoch is the next stretch of one generator."""

    def __init__(self, size):
        self.size, self.stream = size, (index * index % size for index in itertools.count())

    def __iter__(self):
        return itertools.islice(self.stream, self.size - 1)

    def __len__(self):
        return self.size - 1


class Endless(OwnGenerator):
    """Like mmengine's InfiniteSampler."""

    def __init__(self, size):
        self.size, self.stream = size, (index * 7 % size for index in itertools.count())

    def __iter__(self):
        yield from self.stream


KINDS = [OwnGenerator, InnerSampler, InPlace, Counting, CountingWithState, SkipsAfterLoad, GeneratorInState, Running]
KINDS += [WarmsUp]


def loader_of(kind, size=40, batch_size=4, **options):
    return DataLoader(range(size), batch_size, sampler=kind(size, **options))


def plain_batches(loader):
    for epoch in itertools.count():
        getattr(loader.sampler, "set_epoch", lambda _: None)(epoch)
        yield from (batch.tolist() for batch in loader)


@pytest.mark.parametrize("kind", [*KINDS, Endless])
@settings(max_examples=8)
@given(size=st.integers(5, 40) | st.just(9000), data=st.data())
def test_it_gives_the_plain_batches_through_peeks_and_launches(tmp_path_factory, kind, size, data):
    run, batch_size = tmp_path_factory.mktemp("run"), data.draw(st.integers(size // 6 + 1, size // 2))
    received, state = [], None
    for count in data.draw(st.lists(st.integers(1, 9), min_size=2, max_size=4)):
        with ledger.record(loader_of(kind, size, batch_size), run) as loader:
            if state is None:
                next(iter(loader))
            else:
                loader.load_state_dict(state)
            received += indices(take(loader, count))
            state = loader.state_dict()
    assert received == list(itertools.islice(plain_batches(loader_of(kind, size, batch_size)), len(received)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_between_epochs_goes_on_with_the_plain_order(run, kind):
    received, state = [], None
    for _ in range(3):
        batches, state = train(0, run, None, state, make=loader_of, loader={"kind": kind})
        received += indices(batches)
    assert received == list(itertools.islice(plain_batches(loader_of(kind)), 30))


@pytest.mark.parametrize("kind", [CountingWithState, GeneratorInState, Endless])
def test_a_rollback_in_one_process_repeats_the_batches(run, kind):
    with ledger.record(loader_of(kind), run) as loader:
        take(loader, 3 if kind is not Endless else 0)
        batches = loader.forever()
        list(itertools.islice(batches, 12))
        state, first = loader.state_dict(), [batch.tolist() for batch in itertools.islice(batches, 35)]
        loader.load_state_dict(state)
        assert indices(take(loader, 35)) == first


def test_a_sampler_resumes_through_its_state_although_it_is_built_with_another_seed(run):
    options = {"make": loader_of, "loader": {"kind": GeneratorInState}}
    whole, _ = train(0, run / "whole", 35, **options)
    _, state = train(0, run, 13, **options)
    assert train(0, run, 22, state, make=loader_of, loader={"kind": GeneratorInState, "seed": 9})[0] == whole[13:]


class Curriculum:
    """The job raises `limit` as it trains. An epoch's order is drawn at its start."""

    def __init__(self, size):
        self.limit = 4

    def __iter__(self):
        return iter(torch.randint(self.limit, (16,)).tolist())

    def state_dict(self):
        return {"limit": torch.tensor(self.limit)}

    def load_state_dict(self, state):
        self.limit = int(state["limit"])


def test_what_the_job_has_changed_in_a_sampler_comes_back(tmp_path):
    def job(path, count, state=None):
        source, received = loader_of(Curriculum), []
        with ledger.record(source, path, seed=1) as loader:
            if state:
                loader.load_state_dict(state)
            for batch in itertools.islice(loader.forever(), count):
                received.append(batch.tolist())
                source.sampler.limit += 2
            return received, loader.state_dict()

    before, state = job(tmp_path / "run", 6)
    assert before + job(tmp_path / "run", 8, state)[0] == job(tmp_path / "whole", 14)[0]


def test_a_count_that_the_user_restores_too_is_refused_with_a_remedy_that_works(run):
    whole, _ = train(0, run / "whole", 20, make=loader_of, loader={"kind": Counting})
    _, state = train(0, run, 13, make=loader_of, loader={"kind": Counting})
    message = refusal(train, 0, run, 7, state, make=loader_of, loader={"kind": Counting, "consumed": 52})
    assert "any count of samples at 0" in message
    assert train(0, run, 7, state, make=loader_of, loader={"kind": Counting, "consumed": 0})[0] == whole[13:]


def test_another_seed_between_epochs_warns(run):
    _, state = train(0, run, make=loader_of, loader={"kind": OwnGenerator})
    with pytest.warns(ledger.LedgerWarning, match="not those of an unbroken run"):
        train(0, run, 1, state, make=loader_of, loader={"kind": OwnGenerator, "seed": 1})


def test_a_sampler_that_cannot_repeat_itself_is_refused_within_an_epoch_and_adapts(run):
    class Entropy:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(40).tolist())

    def make():
        return DataLoader(range(40), 4, sampler=Entropy())

    before, state = train(0, run, 3, make=make)
    assert 'resume="adapt"' in refusal(train, 0, run, None, state, make=make)
    with pytest.warns(ledger.LedgerWarning, match="the samples that it has not had"):
        after, _ = train(0, run, None, state, make=make, resume="adapt")
    assert sorted(samples(before + after)) == list(range(40))


def seeded_by_rank(kind):
    return loader_of(kind, seed=seat()[1])


@pytest.mark.parametrize(
    "options",
    [
        {"make": seeded_by_rank, "loader": {"kind": OwnGenerator}, "shard": False},
        {"make": seeded_by_rank, "loader": {"kind": GeneratorInState}, "shard": False},
        {"make": loader_of, "loader": {"kind": CountingWithState}, "shard": True},
        {"make": loader_of, "loader": {"kind": Endless}, "shard": "batches"},
    ],
)
def test_one_ranks_state_resumes_them_all(crews, tmp_path, options):
    whole, _ = launch(crews, 2, tmp_path / "whole", 28, **options)
    received, state = [[], []], None
    for count in 3, 7, 13, 5:
        ranks, state = launch(crews, 2, tmp_path / "run", count, state, **options)
        received = [before + after for before, after in zip(received, ranks, strict=True)]
    assert received == whole
    assert indices(whole[0]) != indices(whole[1])


@pytest.mark.parametrize("kind", [Endless, Counting, OwnGenerator])
def test_epochs_that_are_cut_short_resume_as_they_would_have_gone_on(tmp_path, kind):
    def job(path, epochs, state=None):
        with ledger.record(loader_of(kind, 10_000), path, seed=0) as loader:
            if state:
                loader.load_state_dict(state)
            received = []
            for epoch in epochs:
                loader.set_epoch(epoch)
                received += [batch.tolist() for batch in itertools.islice(loader, 3)]
            loader.set_epoch(epoch + 1)
            return received, loader.state_dict()

    before, state = job(tmp_path / "run", range(1, 7))
    assert before + job(tmp_path / "run", range(7, 9), state)[0] == job(tmp_path / "whole", range(1, 9))[0]
    source = loader_of(kind, 10_000)
    assert len(state["ledger"]) < 1000
    if kind is not Endless:  # a break would close the plain one's running iterator
        assert before == [batch.tolist() for _ in range(6) for batch in itertools.islice(source, 3)]


def test_an_endless_sampler_loses_nothing_at_a_break(run):
    with ledger.record(loader_of(Endless), run) as loader:
        received = [batch.tolist() for _ in range(4) for batch in itertools.islice(loader, 3)]
    assert received == list(itertools.islice(plain_batches(loader_of(Endless)), 12))


def test_a_count_that_the_job_restores_between_epochs_is_left_as_it_is(run):
    whole, _ = train(0, run / "whole", 30, make=loader_of, loader={"kind": Counting})
    _, state = train(0, run, None, make=loader_of, loader={"kind": Counting})
    _, state = train(0, run, None, state, make=loader_of, loader={"kind": Counting, "consumed": 40})
    assert train(0, run, None, state, make=loader_of, loader={"kind": Counting, "consumed": 80})[0] == whole[20:]


class ShufflesAtItsEnd(OwnGenerator):
    def __init__(self, size):
        self.size, self.order = size, list(range(size))

    def __iter__(self):
        yield from self.order
        random.shuffle(self.order)


@pytest.mark.parametrize("kind", [ShufflesAtItsEnd, OwnGenerator, Running])
def test_a_pass_that_is_longer_than_what_is_kept_resumes(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(runs, "_KEPT", 100)
    options = {"make": loader_of, "loader": {"kind": kind, "size": 9001, "batch_size": 500}}
    whole, _ = train(0, tmp_path / "whole", 60, **options)
    before, state = train(0, tmp_path / "run", 52, **options)
    assert before + train(0, tmp_path / "run", 8, state, **options)[0] == whole


class TakesALoadForARest(OwnGenerator):
    """Like flash-attention's: any load makes the next pass skip what the state counts."""

    def __init__(self, size):
        self.size, self.epoch, self.given, self.restarts = size, 0, 0, False

    def set_epoch(self, epoch):
        self.epoch = epoch

    def state_dict(self):
        return {"epoch": self.epoch, "given": self.given}

    def load_state_dict(self, state):
        self.epoch, self.given, self.restarts = state["epoch"], state["given"], True

    def __iter__(self):
        self.given, self.restarts = self.given * self.restarts, False
        for index in random.Random(self.epoch).sample(range(self.size), self.size)[self.given :]:
            self.given += 1
            yield index
        self.given = 0


class CountsItsRounds:
    """Like dinov2's: it is endless, and changes only as it starts over."""

    def __init__(self, size):
        self.size, self.rounds = size // 4, 0

    def __iter__(self):
        while True:
            yield from random.Random(self.rounds).sample(range(self.size), self.size)
            self.rounds += 1


class ShufflesAsItStartsOver:
    def __init__(self, size):
        self.order = list(range(size // 4))

    def __iter__(self):
        while True:
            yield from self.order
            random.shuffle(self.order)


def cut_epochs(rank, path, kind, state=None, **options):
    """Returns each batch with the state after it."""
    source, steps = loader_of(kind), []
    with ledger.record(source, path, seed=0, **options) as loader:
        if state:
            loader.load_state_dict(state)
        for epoch in range(loader.epoch, 3):
            for batch in loader:
                if is_cut := loader.current.batch == 5:
                    getattr(source.sampler, "set_epoch", loader.set_epoch)(epoch + 1)
                steps.append((batch.tolist(), loader.state_dict()))
                if is_cut:
                    break
    return steps


@pytest.mark.parametrize("kind", [TakesALoadForARest, CountsItsRounds, ShufflesAsItStartsOver])
def test_every_state_of_epochs_that_are_cut_resumes(run, kind):
    steps = cut_epochs(0, run, kind)
    for done in 4, 6, 8, 12, 15:
        assert [batch for batch, _ in cut_epochs(0, run, kind, steps[done - 1][1])] == [one[0] for one in steps[done:]]


def test_and_so_it_does_where_only_the_samplers_own_state_can_tell(crews, run):
    steps = crews(2, cut_epochs, run, TakesALoadForARest, shard=False)[1]
    for done in 8, 12:
        resumed = crews(2, cut_epochs, run, TakesALoadForARest, steps[done - 1][1], shard=False)[1]
        assert [batch for batch, _ in resumed] == [batch for batch, _ in steps[done:]]


class Caches(OwnGenerator):
    def __iter__(self):
        self.order = random.sample(range(self.size), self.size)
        return iter(self.order)


@pytest.mark.parametrize("kind", [Caches, Running, OwnGenerator, Counting])
def test_a_rollback_to_an_earlier_pass_is_exact_or_refused(run, kind):
    with ledger.record(loader_of(kind), run) as loader:
        batches = loader.forever()
        list(itertools.islice(batches, 13))
        state, first = loader.state_dict(), [batch.tolist() for batch in itertools.islice(batches, 12)]
        if kind in (OwnGenerator, Counting):
            assert "cannot be brought" in refusal(loader.load_state_dict, state)
        else:
            loader.load_state_dict(state)
            assert indices(take(loader, 12)) == first


def from_inference():
    """It is sparse, which is looked at as a tensor on a GPU is."""
    with torch.inference_mode():
        return torch.ones(3).to_sparse()


UNREADABLE = {
    "an inference tensor": from_inference,
    "a masked array": lambda: np.ma.array([1, 2], mask=[False, True]),
    "a lazy module": lambda: torch.nn.LazyLinear(2),
    "a dead proxy": lambda: weakref.proxy(OwnGenerator(1)),
}


class Holds(OwnGenerator):
    def __init__(self, size, what):
        self.size, self.held = size, UNREADABLE[what]()
        self.state = {"held": self.held, "passes": 0}

    def __iter__(self):
        self.state["passes"] += 1
        return iter(random.Random(self.state["passes"]).sample(range(self.size), self.size))


@pytest.mark.parametrize("what", UNREADABLE)
def test_a_member_that_cannot_be_read_stops_nothing_and_hides_no_other(run, what):
    options = {"make": loader_of, "loader": {"kind": Holds, "what": what}}
    first, state = train(0, run, 13, **options)
    rest, _ = train(0, run, 12, state, **options)
    assert indices(first + rest) == list(itertools.islice(plain_batches(loader_of(Holds, what=what)), 25))
