"""What a dataset carries from one pass to the next: its cursor, and what it does as a pass ends or is left."""

import itertools
import shutil
from collections import deque

import numpy as np
import pytest
from torch.utils.data import DataLoader, IterableDataset

import ledger

UNSET = "unset"
CURSORS = {
    "tuple": ((0, 0), lambda at: (at[0] + at[1] // 4, (at[1] + 1) % 5)),
    "None at first": (None, lambda at: (at or 0) + 1),
    "unset at first": (UNSET, lambda at: (at or 0) + 1),
    "None now and then": (0, lambda at: {0: 1, 1: 2, 2: None, None: 7, 7: 0}[at]),
    "flag": (False, lambda at: not at),
    "numpy number": (np.int64(0), lambda at: at + 1),
    "array": (np.zeros(2, int), lambda at: np.add(at, [1, 2], out=at)),
    "nested": ({"a": [0]}, lambda at: at["a"].append(len(at["a"])) or at),
}


class Moves(IterableDataset):
    """Each sample tells where its cursor is. A pass has three, and the next goes on from there."""

    def __init__(self, kind):
        self.kind, first = kind, CURSORS[kind][0]
        if first is not UNSET:
            self.at = {"a": [0]} if kind == "nested" else first.copy() if kind == "array" else first

    def __iter__(self):
        for _ in range(3):
            self.at = CURSORS[self.kind][1](getattr(self, "at", None))
            yield repr(self.at)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def train(loader, path, state=None, cut=None):
    """Three epochs, as each batch with the state after it."""
    with ledger.record(loader, path, key_of=str) as loader:
        if state:
            loader.load_state_dict(state)
        return [(batch, loader.state_dict()) for _ in range(loader.epoch, 3) for batch in itertools.islice(loader, cut)]


def assert_as_plain(make, run, resumes, cut=None):
    loader = make()
    plain = [batch for _ in range(3) for batch in itertools.islice(loader, cut)]
    batches, states = zip(*train(make(), run, cut=cut), strict=True)
    assert list(batches) == plain
    with ledger.replay(make(), run, key_of=str) as replay:
        assert list(replay.forever()) == plain
    for done in resumes:
        copy = shutil.copytree(run, run.with_name(f"after {done}"))
        assert [batch for batch, _ in train(make(), copy, states[done - 1])][: 9 - done] == plain[done:]


@pytest.mark.parametrize(("kind", "workers"), [*itertools.product(CURSORS, [0]), ("unset at first", 1), ("tuple", 1)])
def test_a_cursor_goes_on_after_a_resume(run, kind, workers):
    assert_as_plain(lambda: DataLoader(Moves(kind), num_workers=workers, persistent_workers=workers), run, [3, 4, 6])


class OpensOnce(Moves):
    """Its flag and its name say what this process has opened, and are no part of its state."""

    def __init__(self):
        super().__init__("tuple")
        self.is_open, self.opened, self.source = False, None, None

    def __iter__(self):
        if not self.is_open and self.opened is None:
            self.is_open, self.opened, self.source = True, "file", str.upper
        return map(self.source, super().__iter__())


def test_what_says_that_something_is_open_is_left_alone(run):
    assert_as_plain(lambda: DataLoader(OpensOnce()), run, [3, 4])


class OwnIterator(IterableDataset):
    """As lhotse's wrapper, it starts over only after it has run out."""

    left = None

    def __iter__(self):
        self.left = deque("abc") if self.left is None else self.left
        return self

    def __next__(self):
        if not self.left:
            self.left = None
            raise StopIteration
        return self.left.popleft()


def test_a_replay_lets_each_pass_run_out(run):
    assert_as_plain(lambda: DataLoader(OwnIterator()), run, [3, 4])


class TidiesUp(IterableDataset):
    def __init__(self):
        self.epoch, self.is_busy = 0, False

    def __iter__(self):
        assert not self.is_busy
        self.is_busy = True
        try:
            yield from (f"{self.epoch}-{number}" for number in range(10))
        finally:
            self.epoch, self.is_busy = self.epoch + 1, False


@pytest.mark.filterwarnings("error::ledger.LedgerWarning")
def test_a_pass_that_is_left_early_runs_its_finally_before_the_next_begins(run):
    assert_as_plain(lambda: DataLoader(TidiesUp()), run, [7], cut=3)


def test_that_finally_comes_before_what_the_loop_does_next(run):
    def stretches(loader):
        found = []
        for epoch in 10, 20, 30:
            loader.dataset.epoch = epoch
            found += itertools.islice(loader, 3)
        return found

    with ledger.record(DataLoader(TidiesUp()), run) as loader:
        assert stretches(loader) == stretches(DataLoader(TidiesUp()))


def test_a_place_that_is_stored_as_the_pass_is_left_is_warned_of(run):
    class Stores(IterableDataset):
        at = 0

        def __iter__(self):
            at = self.at
            try:
                while True:
                    yield (at := at + 1)
            finally:
                self.at = at

    with pytest.warns(ledger.LedgerWarning, match="stores something as its iterator is closed"):
        train(DataLoader(Stores()), run, cut=3)
