"""Any sequence of training, reading ahead, steering, peeks, saves and loads, on real ranks, against a simple model."""

import copy
from collections import deque
from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import ledger
from tests.helpers.loops import got, new_step_count_expected, oracle, plain

SIZE = 23
shapes = st.tuples(st.integers(1, 3), st.integers(2, 5), st.integers(1, 3))
# How a launch takes its batches. Once it has called `advance`, it has to go on counting them.
styles = st.sampled_from([("plain",), ("plain", "track"), ("advance",), ("advance", "track")])


class Rank:
    """The loader of the rank that this process is."""

    loader = batches = None


def start(rank, path, shape):
    world_size, batch_size, accumulate = shape
    Rank.loader, Rank.batches = ledger.record(plain(SIZE, batch_size), path, accumulate=accumulate), None
    assert Rank.loader.sampler.num_replicas == world_size


def two_ahead(batches):
    ahead = deque()
    for batch in batches:
        ahead.append(batch)
        if len(ahead) > 2:
            yield ahead.popleft()
    yield from ahead


def act(rank, action, *arguments):
    loader = Rank.loader
    if action == "next":
        (style,) = arguments
        Rank.batches = Rank.batches or (loader.track(two_ahead(loader)) if style == "track" else iter(loader))
        batch = next(Rank.batches, None)
        if batch is None:
            Rank.batches = None
            return None
        if style == "advance":
            loader.advance()
        loader.log(loss=0.0)
        return got(loader, batch)
    if action in ("state_dict", "skip", "set_order"):  # the pass goes on
        return getattr(loader, action)(*arguments)
    Rank.batches = None
    if action == "peek":
        return next(iter(loader)).tolist() if rank in arguments else None
    if action != "break":
        with new_step_count_expected():
            getattr(loader, action)(*arguments)


@dataclass
class Model:
    """An epoch is a list, and each batch takes from its front."""

    shape: tuple
    epoch: int = 0
    left: list | None = None
    step: int = 0
    micro: int = 0
    to_skip: int = 0
    next_order: list | None = None
    reordered: bool = False
    history: list = field(default_factory=list)

    def next_epoch(self):
        if self.left is not None:
            self.epoch, self.left, self.step, self.micro = self.epoch + 1, None, self.step + (self.micro > 0), 0
            self.reordered = False

    def draw(self):
        world_size, batch_size, accumulate = self.shape
        size, (order,) = world_size * batch_size, oracle([self.epoch], SIZE, SIZE)
        if self.left is None:
            self.reordered, numbers, self.next_order = bool(self.next_order), self.next_order or (), None
            self.left = [index for number in numbers for index in order[number * size :][:size]] or order
        while self.to_skip and self.left and not self.micro:
            self.left, self.to_skip = self.left[size * accumulate :], self.to_skip - 1
        if not self.left:
            return self.next_epoch()
        taken, self.left = self.left[:size], self.left[size:]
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

        @initialize(shape=shapes, styles=styles)
        def launch(self, shape, styles):
            self.path, self.saves, self.peeks = tmp_path_factory.mktemp("model"), [], 0
            self.model, self.running, self.goes_on, self.styles = Model(shape), None, True, styles
            crews(shape[0], start, self.path, shape)
            self.train(1, 0)

        @rule(count=st.integers(1, 6), choice=st.integers(0, 1))
        def train(self, count, choice):
            for _ in range(count):
                if not (self.running or self.goes_on):
                    self.model.next_epoch()
                is_first, style = not self.running, self.running or self.styles[choice % len(self.styles)]
                expected, batches = self.model.draw(), self.call("next", style)
                assert expected == (batches[0] and [(one.epoch, one.step, one.rank, one.content) for one in batches])
                self.running, self.goes_on, self.peeks, self.peeked = expected and style, False, 0, False
            if is_first and self.running and self.model.shape[0] > 1:  # there, a lone batch is a peek even if logged
                self.train(1, choice)

        @rule()
        def leave(self):
            self.call("break")
            self.running = None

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
            assert self.call("peek", *ranks) == expected
            self.peeks, self.peeked = self.peeks + 1, True

        @precondition(lambda self: not self.peeked and self.running != "track")
        @rule(steps=st.integers(1, 3))
        def skip(self, steps):
            self.call("skip", steps)
            self.model.to_skip += steps

        @precondition(lambda self: not (self.peeked or self.goes_on))
        @rule(later=st.integers(1, 3))
        def set_epoch(self, later):
            epoch, self.running = self.model.epoch + later, None
            self.call("set_epoch", epoch)
            self.model.next_epoch()
            self.model.epoch = epoch

        @precondition(lambda self: not self.peeked)
        @rule(data=st.data())
        def set_order(self, data):
            full_batches = SIZE // (self.model.shape[0] * self.model.shape[1])
            self.model.next_order = data.draw(st.lists(st.integers(0, full_batches - 1), min_size=1, max_size=4))
            self.call("set_order", self.model.next_order)

        @precondition(lambda self: not self.peeked)
        @rule()
        def save(self):
            states = self.call("state_dict")
            assert states == states[:1] * len(states)
            self.saves.append((states[0], copy.deepcopy(self.model)))

        @precondition(lambda self: self.saves)
        @rule(data=st.data(), shape=st.none() | shapes, styles=styles)
        def load(self, data, shape, styles):
            state, saved = data.draw(st.sampled_from(self.saves))
            if saved.next_order or saved.reordered:  # its batch numbers are those of that shape
                shape = saved.shape
            if shape:
                self.call("close")
                crews(shape[0], start, self.path, shape)
                self.styles = styles
            shape, self.model = shape or self.model.shape, copy.deepcopy(saved)
            if shape != saved.shape:
                self.model.shape, self.model.step, self.model.micro = shape, saved.step + (saved.micro > 0), 0
            self.call("load_state_dict", state)
            self.running, self.goes_on, self.peeks, self.peeked = None, True, 0, False

        def teardown(self):
            if self.model is None:
                return
            rows = len(self.model.history)
            while len(self.model.history) == rows:  # so that the model's history is the newest, with no open peek
                self.train(1, 0)
            self.call("close")
            run = ledger.open(self.path)
            rows = [(row["epoch"], row["step"], row["rank"], row["indices"]) for row in run.batches().to_pylist()]
            assert rows == sorted(self.model.history, key=lambda row: row[1:3])
            assert run.verify() == []

    run_state_machine_as_test(Machine, settings=settings(max_examples=60, stateful_step_count=30))
