"""Any sequence of training, breaks, peeks, saves, loads and new shapes, on real ranks, against a simple model."""

import copy
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import ledger
from tests.helpers.loops import got, new_step_count_expected, oracle, plain

SIZE = 23
shapes = st.tuples(st.integers(1, 3), st.integers(2, 5), st.integers(1, 3))


class Rank:
    """The loader of the rank that this process is."""

    loader = batches = None


def start(rank, path, shape):
    world_size, batch_size, accumulate = shape
    Rank.loader, Rank.batches = ledger.record(plain(SIZE, batch_size), path, accumulate=accumulate), None
    assert Rank.loader.sampler.num_replicas == world_size


def act(rank, action, argument=None):
    loader = Rank.loader
    if action == "next":
        Rank.batches = Rank.batches or iter(loader)
        batch = next(Rank.batches, None)
        if batch is None:
            Rank.batches = None
            return None
        loader.log(loss=0.0)
        return got(loader, batch)
    if action == "save":
        return loader.state_dict()
    Rank.batches = None
    if action == "load":
        with new_step_count_expected():
            loader.load_state_dict(argument)
    elif action == "peek" and rank in argument:
        return next(iter(loader)).tolist()
    elif action == "close":
        loader.close()


@dataclass
class Model:
    """An epoch is a list, and each batch takes from its front."""

    shape: tuple
    epoch: int = 0
    left: list | None = None
    step: int = 0
    micro: int = 0
    history: list = field(default_factory=list)

    def next_epoch(self):
        if self.left is not None:
            self.epoch, self.left, self.step, self.micro = self.epoch + 1, None, self.step + (self.micro > 0), 0

    def draw(self):
        world_size, batch_size, accumulate = self.shape
        (order,) = oracle([self.epoch], SIZE, SIZE)
        left = order if self.left is None else self.left
        if not left:
            return self.next_epoch()
        taken, self.left = left[: world_size * batch_size], left[world_size * batch_size :]
        taken = taken + order[: -len(taken) % world_size]
        rows = [(self.epoch, self.step, rank, taken[rank::world_size]) for rank in range(world_size)]
        self.history += rows
        self.micro = (self.micro + 1) % accumulate if self.left else 0
        self.step += self.micro == 0
        return rows


def test_the_loader_follows_the_model(crews, tmp_path_factory):
    class Machine(RuleBasedStateMachine):
        model = None

        def call(self, *args):
            return crews(self.model.shape[0], act, *args)

        @initialize(shape=shapes)
        def launch(self, shape):
            self.path, self.saves, self.peeks = tmp_path_factory.mktemp("model"), [], 0
            self.model, self.running, self.goes_on = Model(shape), False, True
            crews(shape[0], start, self.path, shape)
            self.train(1)

        @rule(count=st.integers(1, 6))
        def train(self, count):
            for _ in range(count):
                if not (self.running or self.goes_on):
                    self.model.next_epoch()
                expected, batches = self.model.draw(), self.call("next")
                assert expected == (batches[0] and [(one.epoch, one.step, one.rank, one.content) for one in batches])
                self.running, self.goes_on, self.peeks, self.peeked = expected is not None, False, 0, False

        @rule()
        def leave(self):
            self.call("break")
            self.running = False

        def peek_result(self):
            model = copy.deepcopy(self.model)
            if not self.goes_on:
                model.next_epoch()
            rows = model.draw()
            return rows if model.left and self.peeks < 8 else None

        @precondition(lambda self: not self.running and self.peek_result())
        @rule(ranks=st.sampled_from([(0,), (0, 1, 2)]))
        def peek(self, ranks):
            expected = [row[3] if row[2] in ranks else None for row in self.peek_result()]
            assert self.call("peek", ranks) == expected
            self.peeks, self.peeked = self.peeks + 1, True

        @precondition(lambda self: not self.peeked)
        @rule()
        def save(self):
            states = self.call("save")
            assert states == states[:1] * len(states)
            self.saves.append((states[0], copy.deepcopy(self.model)))

        @precondition(lambda self: self.saves)
        @rule(data=st.data(), shape=st.none() | shapes)
        def load(self, data, shape):
            state, saved = data.draw(st.sampled_from(self.saves))
            if shape:
                self.call("close")
                crews(shape[0], start, self.path, shape)
            shape, self.model = shape or self.model.shape, copy.deepcopy(saved)
            if shape != saved.shape:
                self.model.shape, self.model.step, self.model.micro = shape, saved.step + (saved.micro > 0), 0
            self.call("load", state)
            self.running, self.goes_on, self.peeks, self.peeked = False, True, 0, False

        def teardown(self):
            if self.model is None:
                return
            self.train(2)  # so that the model's history is the newest, and no peek is left open
            self.call("close")
            run = ledger.open(self.path)
            rows = [(row["epoch"], row["step"], row["rank"], row["indices"]) for row in run.batches().to_pylist()]
            assert rows == sorted(self.model.history, key=lambda row: row[1:3])
            assert run.verify() == []

    run_state_machine_as_test(Machine, settings=settings(max_examples=30, stateful_step_count=25))
