"""`record` of what is no DataLoader. The oracle is the same source without the ledger."""

import gc
import itertools
import weakref
from functools import partial

import grain
import numpy as np
import pytest
import torch

import ledger
from ledger import LedgerError

TOKENS = torch.arange(5000)


def get_batch():
    starts = torch.randint(len(TOKENS) - 5, (3,))
    ledger.note(starts // 100)
    get_batch.calls += 1
    return torch.stack([TOKENS[start : start + 4] for start in starts]), starts + 1


class ShardReader:
    def __init__(self):
        self.shard, self.position, self.tokens = 0, 0, self.load(0)

    @staticmethod
    def load(shard):
        return np.arange(300_000) + shard * 10**6  # too long to be followed

    def next_batch(self):
        get_batch.calls += 1
        if self.position == 25 * 8:
            self.shard, self.position, self.tokens = self.shard + 1, 0, self.load(self.shard + 1)
        self.position += 8
        return torch.tensor(self.tokens[self.position - 8 : self.position]).view(2, 4)

    def __iter__(self):
        return self

    __next__ = next_batch


class Stateful:
    """Like torchtitan's loader: every `iter` gives the one iterator."""

    def __init__(self):
        self._batches = iter(grained())

    def __iter__(self):
        return self._batches

    def state_dict(self):
        return {"rank 0": self._batches.get_state()}

    def load_state_dict(self, state):
        self._batches.set_state(state["rank 0"])


def counted(number):
    get_batch.calls += 1
    return {"id": number, "tokens": np.arange(number, number + 4)}


def grained():
    rows = grain.MapDataset.range(50).shuffle(seed=1).repeat().map(counted)
    return rows.to_iter_dataset(grain.ReadOptions(0, 0)).batch(2)


def generate():
    shuffler = np.random.default_rng(3)
    while True:
        yield get_batch()[0] + int(shuffler.integers(9))


def counting_in_a_variable():
    count = 0

    def next_batch():
        nonlocal count
        count += 1
        return get_batch()[0] + count

    return next_batch


def counting_in_a_dict():
    place = {"count": 0}

    def next_batch():
        place["count"] += 1
        return get_batch()[0] + place["count"]

    return next_batch


def counting_in_an_array():
    place = np.zeros(1, int)

    def next_batch():
        place[0] += 1
        return get_batch()[0] + int(place[0])

    return next_batch


def through_a_global_reader():
    globals()["reader"], globals()["shuffler"] = ShardReader(), np.random.default_rng(5)
    return lambda: from_the_reader()


def from_the_reader():
    return reader.next_batch() + int(shuffler.integers(9))  # noqa: F821


WITH_STATE = {
    "get_batch": lambda: get_batch,
    "grain's iterator": lambda: iter(grained()),
    "grain's dataset": grained,
    "state_dict": Stateful,
}
SOURCES = WITH_STATE | {
    "generator": generate,
    "generator function": lambda: generate,
    "reader": ShardReader,
    "reader's method": lambda: ShardReader().next_batch,
    "global reader": through_a_global_reader,
    "variable": counting_in_a_variable,
    "dict": counting_in_a_dict,
    "next": lambda: partial(next, generate()),
    "numpy": lambda: lambda: get_batch()[0].numpy(),
    "array": counting_in_an_array,
    "list": lambda: [torch.full((2, 2), number) for number in range(99)],
}


@pytest.fixture(autouse=True)
def _calls():
    get_batch.calls = 0


def fresh(name):
    torch.manual_seed(0)
    return SOURCES[name]()


def taken(batches, count):
    return [repr(batch) for batch in itertools.islice(batches, count)]


def unrecorded(name, count):
    source = fresh(name)
    if name == "generator function":
        return taken(source(), count)
    return taken((source() for _ in range(count)) if callable(source) else source, count)


@pytest.mark.parametrize("name", SOURCES)
def test_it_is_recorded_resumed_and_replayed(run, name):
    expected, batches, state = unrecorded(name, 75), [], None
    for count in 2, 20, 41, 12:
        with ledger.record(fresh(name), run) as loader:
            if state:
                loader.load_state_dict(state)
            coming = iter(loader)
            batches += taken(coming, count)
            state = loader.state_dict()
            taken(coming, 3)  # what a kill loses
    assert batches == expected
    assert taken(ledger.replay(fresh(name), run, stop=75), 99) == expected
    assert taken(ledger.replay(fresh(name), run, start=58, stop=61), 99) == expected[58:61]
    assert not ledger.open(run).verify()


@pytest.mark.parametrize("name", WITH_STATE)
def test_a_late_resume_does_not_read_it_all_again_and_a_rollback_works(run, name):
    expected = unrecorded(name, 405)
    with ledger.record(fresh(name), run) as loader:
        coming = iter(loader)
        taken(coming, 2)
        early = loader.state_dict()
        taken(coming, 398)
        state = loader.state_dict()
    with ledger.record(fresh(name), run) as loader:
        get_batch.calls = 0
        loader.load_state_dict(state)
        assert taken(loader, 5) == expected[400:]
        assert get_batch.calls < 50
        loader.load_state_dict(early)
        assert taken(loader, 5) == expected[2:7]


@pytest.mark.parametrize("name", ["get_batch", "generator", "grain's iterator", "state_dict", "reader"])
def test_it_is_read_no_further_than_the_loop_asks_and_goes_on_after_a_break(run, name):
    expected = unrecorded(name, 12)
    plain_calls, get_batch.calls = get_batch.calls, 0
    with ledger.record(fresh(name), run) as loader:
        assert taken(loader, 4) + taken(loader, 5) + taken(loader, 3) == expected
    assert get_batch.calls == plain_calls


def test_a_generator_that_ends(run):
    with ledger.record((torch.ones(2, 2) * number for number in range(3)), run) as loader:
        assert [int(next(loader).max()), *(int(batch.max()) for batch in loader), *loader] == [0, 1, 2]
    assert ledger.open(run).coverage().select(["seen", "finished"]).to_pylist() == [{"seen": 6, "finished": True}]


def test_a_used_generator_refuses_a_load_and_goes_on(run):
    expected = unrecorded("generator", 9)
    with ledger.record(fresh("generator"), run) as loader:
        taken(loader, 2)
        state = loader.state_dict()
        taken(loader, 4)
        with pytest.raises(LedgerError, match="Make a new one"):
            loader.load_state_dict(state)
        with pytest.raises(LedgerError, match="Make a second one"):
            next(iter(loader.unrecorded()))
        assert taken(loader, 3) == expected[6:]


def test_a_generator_that_gives_other_batches_is_refused(run):
    with ledger.record((torch.ones(2, 2) * number for number in range(9)), run) as loader:
        taken(loader, 5)
        state = loader.state_dict()
    other = (torch.ones(2, 2) * min(number, 2) for number in range(9))
    with ledger.record(other, run) as loader, pytest.raises(LedgerError, match=r"batch 3 of epoch 0.*other content"):
        loader.load_state_dict(state)


def prefetching(path, steps, checkpoint=None, **options):
    """As in nanoGPT, the next batch is fetched between the forward and the backward pass, and two make a step."""
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    with ledger.record(get_batch, path, **options) as loader:
        if checkpoint:
            model.load_state_dict(checkpoint[0])
            loader.load_state_dict(checkpoint[1])
        (x, y), trained = next(loader), []
        for _ in range(steps):
            for _ in range(2):
                loss = model(x.float()).square().mean()
                assert (x[:, 0] + 1).equal(y)
                trained += (x[:, 0] // 100).tolist()
                x, y = next(loader)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return trained, (model.state_dict(), loader.state_dict())


def test_a_loop_that_prefetches_resumes_to_the_same_weights(run, tmp_path):
    whole, (weights, _) = prefetching(tmp_path / "whole", 30)
    before, checkpoint = prefetching(run, 17)
    after, (resumed, _) = prefetching(run, 13, checkpoint)
    assert before + after == whole
    assert resumed["weight"].equal(weights["weight"])
    samples = ledger.open(run).samples(step=range(30))
    assert samples["key"].to_pylist() == list(map(str, whole))
    assert samples["step"].to_pylist() == [step for step in range(30) for _ in range(6)]


def test_a_noted_document_is_excluded_from_whole_batches_and_no_other_row_moves(run, tmp_path):
    whole, _ = prefetching(tmp_path / "whole", 60)
    _, checkpoint = prefetching(run, 10)
    after, _ = prefetching(run, 50, checkpoint, exclude=["7", "8"])
    assert {7, 8} <= set(whole[60:])
    samples = ledger.open(run).samples(step=range(10, 60))
    assert samples["key"].to_pylist() == list(map(str, after))
    real = [int(row["key"]) for row in samples.to_pylist() if not row["padding"]]
    assert real == [document for document in whole[60:] if document not in (7, 8)]
    torch.manual_seed(0)
    again = [
        document for x, _ in ledger.replay(get_batch, run, start=10, stop=60) for document in (x[:, 0] // 100).tolist()
    ]
    assert again == after


def test_each_row_is_a_sample_and_a_loader_that_is_let_go_is_freed(run):
    loader = ledger.record(fresh("reader's method"), run)
    next(loader)
    loader.log(loss=torch.tensor([1.0, 2.0]))
    gc.disable()
    try:
        gone, loader = weakref.ref(loader), None
        assert gone() is None
    finally:
        gc.enable()
    assert ledger.open(run).metrics(per_sample=True)["value"].to_pylist() == [1, 2]


@pytest.mark.parametrize(("source", "words"), [(lambda split: 0, "without arguments"), ("text", "iterable of batches")])
def test_what_gives_no_batches_is_refused(run, source, words):
    with pytest.raises(LedgerError, match=words):
        ledger.record(source, run)


class Trainer:
    def __init__(self):
        torch.manual_seed(0)
        self.model, self.generator = torch.nn.Linear(2, 1), np.random.default_rng(0)
        self.optimizer, self.progress = torch.optim.Adam(self.model.parameters()), {"step": 0, "losses": []}

    def get_batch(self):
        return torch.tensor(self.generator.random((4, 2)), dtype=torch.float32)

    def train(self, path, steps, checkpoint=None):
        with ledger.record(self.get_batch, path) as loader:
            if checkpoint:
                self.model.load_state_dict(checkpoint[0])
                self.optimizer.load_state_dict(checkpoint[1])
                self.progress.update(checkpoint[2])
                loader.load_state_dict(checkpoint[3])
            while self.progress["step"] < steps:
                self.optimizer.zero_grad()
                (loss := self.model(next(loader)).square().mean()).backward()
                self.optimizer.step()
                self.progress["step"] += 1
                self.progress["losses"].append(loss.item())
            return self.model.state_dict(), self.optimizer.state_dict(), self.progress, loader.state_dict()


def test_a_resume_leaves_alone_all_else_that_a_method_can_reach(run, tmp_path):
    assert Trainer().train(run, 60, Trainer().train(run, 50))[2] == Trainer().train(tmp_path / "whole", 60)[2]


def growing():
    size = 2
    for number in itertools.count():
        size = (yield torch.full((2, size), number)) or size


def test_what_a_generator_is_sent_is_recorded_and_sent_again_in_a_resume(run):
    def send(batches, steps):
        return [batches.send(3 + step if step in (4, 6, 9) else None).tolist() for step in steps]

    with ledger.record(growing(), run) as loader:
        before, state = send(loader, range(6)), loader.state_dict()
    with ledger.record(growing(), run) as loader:
        loader.load_state_dict(state)
        assert before + send(loader, range(6, 12)) == send(growing(), range(12))
    assert ledger.open(run).steps == range(12)


@pytest.mark.parametrize("more", [torch.arange(4), torch.zeros(7)], ids=["positions", "no rows"])
def test_a_batch_that_cannot_be_taken_apart_is_passed_over(run, more):
    def batches():
        for number in range(4):
            ledger.note([f"{number}-{row}" for row in range(4)])
            yield torch.full((4, 4), number), more

    with ledger.record(batches, run, exclude=["2-1"]) as loader:
        assert [(int(rows.max()), other.tolist()) for rows, other in loader] == [(n, more.tolist()) for n in (0, 1, 3)]
