"""Warnings about loops that take batches and do not train on them, and silence for healthy ones."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, Subset
from tqdm import tqdm

import ledger
from tests.helpers.loops import indices, oracle, plain, refusal, take, told

sizes = st.integers(33, 80)
few = settings(max_examples=6)


class Model:
    def __init__(self):
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.optimizer = torch.optim.SGD([self.weight], 1e-6)

    def learn(self, batch, step=True):
        (self.weight * batch).mean().backward()
        if step:
            self.optimizer.step()
            self.optimizer.zero_grad()


def ahead(batches, depth):
    waiting = []
    for batch in batches:
        waiting.append(batch)
        if len(waiting) > depth:
            yield waiting.pop(0)
    yield from waiting


def run_loop(loop, path, size, epochs=2, **options):
    model = Model()
    with told() as said, ledger.record(plain(size), path, **options) as loader:
        for _ in range(epochs):
            loop(loader, model)
            loader.state_dict()
    return said


def reads_ahead(loader, model):
    for batch in ahead(loader, 2):
        model.learn(batch)


def fast_forwards(loader, model):
    for batch in itertools.islice(loader, 3, None):
        model.learn(batch)


def evaluates(loader, model):
    plainly(loader, model)
    with torch.no_grad():
        sum(model.weight * batch.sum() for batch in loader)


def takes_statistics_first(loader, model):
    sum(batch.sum() for batch in loader)
    plainly(loader, model)


def leaves_a_batch_out(loader, model):
    for number, batch in enumerate(loader):
        if number != 4:
            model.learn(batch)


def breaks_before_training(loader, model):
    for number, batch in enumerate(loader):
        if number == 5:
            break
        model.learn(batch)
    loader.set_epoch(loader.epoch + 1)


def accumulates_unannounced(loader, model):
    for number, batch in enumerate(loader):
        model.learn(batch, step=number % 2)


def steps_on_each_batch(loader, model):
    for batch in loader:
        assert loader.current.ends_step in (True, False)
        model.learn(batch)


@pytest.mark.parametrize(
    ("loop", "options", "remedy"),
    [
        (reads_ahead, {}, "loader.track("),
        (fast_forwards, {}, "fast-forwards"),
        (evaluates, {}, "loader.unrecorded()"),
        (takes_statistics_first, {}, "loader.unrecorded()"),
        (leaves_a_batch_out, {}, "loader.skip("),
        (breaks_before_training, {}, "not before"),
        (accumulates_unannounced, {}, "accumulate="),
        (steps_on_each_batch, {"accumulate": 2}, "ends_step"),
    ],
)
@few
@given(size=sizes)
def test_each_fault_is_named_once_with_its_remedy(tmp_path_factory, loop, options, remedy, size):
    (message,) = run_loop(loop, tmp_path_factory.mktemp("run"), size, **options)
    assert remedy in message


def plainly(loader, model):
    for batch in loader:
        model.learn(batch, loader.current.ends_step)


def tracked(loader, model):
    for batch in loader.track(ahead(loader, 2)):
        model.learn(batch, loader.current.ends_step)


def advanced_afterwards(loader, model):
    for batch in loader:
        model.learn(batch)
        loader.advance()
        assert loader.current.ends_step in (True, False)


def with_a_bar_and_a_peek(loader, model):
    next(iter(loader))
    for batch in tqdm(loader, disable=False, delay=60):
        model.learn(batch, loader.current.ends_step)


def with_a_scaler(loader, model):
    model.scaler = getattr(model, "scaler", None) or torch.amp.GradScaler("cpu")
    for number, batch in enumerate(loader):
        overflows = number in (0, 1, 2, 4, 5, len(loader) - 1)
        model.scaler.scale((model.weight * batch).mean() * (torch.inf if overflows else 1)).backward()
        if loader.current.ends_step:
            model.scaler.step(model.optimizer)
            model.scaler.update()
            model.optimizer.zero_grad()


def with_two_optimizers(loader, model):
    critic = Model()
    for batch in loader:
        critic.learn(batch)
        model.learn(batch, loader.current.ends_step)


def by_windows(loader, model):
    window = []
    for batch in loader:
        window.append(batch)
        if loader.current.ends_step:
            model.learn(torch.cat(window))
            window = []


def validates(loader, model):
    model.learn(torch.ones(1))
    with torch.no_grad():
        for _ in loader:
            assert loader.current.ends_step in (True, False)


def validates_on_a_few(loader, model):
    batches = loader.forever()
    for _ in range(4):
        model.learn(torch.ones(1))
        next(batches), next(batches), next(batches)
        assert loader.current.ends_step in (True, False)


def evaluates_unrecorded(loader, model):
    plainly(loader, model)
    assert sum(len(batch) for batch in loader.unrecorded()) == len(loader.dataset)


def breaks_after_training(loader, model):
    for batch in itertools.islice(loader, 6):
        model.learn(batch, loader.current.ends_step)
    loader.set_epoch(loader.epoch + 1)


HEALTHY = [
    *(plainly, tracked, advanced_afterwards, with_a_bar_and_a_peek, with_a_scaler, with_two_optimizers, by_windows),
    *(validates, validates_on_a_few, evaluates_unrecorded, breaks_after_training),
]


@pytest.mark.parametrize("loop", HEALTHY)
@few
@given(size=sizes, accumulate=st.integers(1, 3))
def test_a_healthy_loop_hears_nothing(tmp_path_factory, loop, size, accumulate):
    accumulate = 1 if loop is validates_on_a_few else accumulate
    assert run_loop(loop, tmp_path_factory.mktemp("run"), size, 3, accumulate=accumulate) == []


def unhashable(base):
    """As a subclass is that defines `__eq__`, such as a dataclass."""
    return type(base.__name__, (base,), {"__eq__": lambda one, other: one is other})


def test_nothing_of_the_users_has_to_be_hashable(run):
    model, data = Model(), unhashable(Subset)(range(40), range(40))
    model.optimizer = unhashable(torch.optim.SGD)([model.weight], 1e-6)
    source, got = unhashable(DataLoader)(data, 4, sampler=unhashable(DistributedSampler)(data, 1, 0)), []
    with ledger.record(source, run) as loader:
        for batch in loader:
            model.learn(batch)
            got.append(batch.tolist())
    assert got == [batch.tolist() for batch in source] == [batch.tolist() for batch in ledger.replay(source, run)]


def test_nor_has_a_subclass_of_the_ledgers_sampler(run):
    source = DistributedSampler(range(8), 1, 0)
    with unhashable(ledger.LedgerSampler)(source, run, batch_size=4) as sampler:
        got = [batch.tolist() for batch in sampler.track(DataLoader(range(8), batch_sampler=sampler))]
    assert got == [batch.tolist() for batch in DataLoader(range(8), 4, sampler=source)]


def test_a_last_step_may_be_taken_after_the_pass(run):
    def loop(loader, model):
        for number, batch in enumerate(loader):
            model.learn(batch, number % 2 and loader.current.ends_step)
        model.optimizer.step()

    assert run_loop(loop, run, 36, accumulate=2) == []


def test_a_compiled_loop_hears_nothing_and_compiles_once(run):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = Model()
    loss = torch.compile(lambda batch: (model.weight * batch).mean(), backend=backend, fullgraph=True)
    step = torch.compile(lambda: model.optimizer.step(), backend=backend)
    with ledger.record(plain(80), run) as loader:
        for batch in loader:
            loss(batch).backward()
            step()
            if loader.step == 3:
                compiled = len(graphs)
    assert len(graphs) == compiled


@few
@given(batches=st.integers(3, 9), counts_on=st.booleans())
def test_a_loop_that_counts_needs_the_loaders_number_after_a_resume(tmp_path_factory, batches, counts_on):
    run, size, model = tmp_path_factory.mktemp("run"), (2 * batches + 1) * 4, Model()
    with ledger.record(plain(size), run, accumulate=2) as loader:
        take(loader, 2)
        state = loader.state_dict()
    with told() as said, ledger.record(plain(size), run, accumulate=2) as loader:
        loader.load_state_dict(state)
        for number, batch in enumerate(loader, loader.batch if counts_on else 0):
            model.learn(batch, step=number % 2 or number == len(loader) - 1)
    assert len(said) == (not counts_on)


def test_batch_is_the_number_of_the_batch_that_comes_next(run):
    def numbers_agree(count=None):
        batches = itertools.islice(enumerate(loader, loader.batch), count)
        return all(number == loader.current.batch == loader.batch - 1 for number, _ in batches)

    with ledger.record(plain(40), run) as loader:
        next(iter(loader))
        assert numbers_agree()
        assert numbers_agree(3)
        state = loader.state_dict()
        assert (loader.batch, numbers_agree(2)) == (0, True)
        loader.load_state_dict(state)
        loader.skip(2)
        assert (loader.batch, numbers_agree()) == (5, True)
        for number, _ in enumerate(loader.track(ahead(loader, 3))):
            assert loader.batch == number + 1
    with ledger.replay(plain(40), run, start=4, stop=8) as loader:
        assert (loader.batch, [loader.current.batch for _ in loader]) == (4, [4, 5, 6, 7])


def evaluate_alone(rank, path):
    with ledger.record(plain(40), path) as loader:
        received = take(loader, 0)
        for batch in loader:
            received.append(batch.tolist())
            if rank == 0 and loader.step == 2:
                state, current = loader.state_dict(), loader.current
                assert [one.tolist() for one in loader.unrecorded()] == oracle(1, 40)
                assert (loader.state_dict(), loader.current, len(loader.unrecorded())) == (state, current, 5)
        return received + indices(take(loader)) == oracle(2, 40)


def test_one_rank_may_make_an_unrecorded_pass_in_the_middle_of_an_epoch(crews, run):
    assert crews(2, evaluate_alone, run) == [True, True]
    assert len(ledger.open(run).batches(superseded=True)) == 20


def zipped_job(path, sizes, count, states=(), zipper=ledger.zip, accumulate=1):
    loaders = [ledger.record(plain(size), path / str(at), accumulate=accumulate) for at, size in enumerate(sizes)]
    for loader, state in zip(loaders, states, strict=False):
        loader.load_state_dict(state)
    model, received = Model(), []
    while len(received) < count:
        for batches in itertools.islice(zipper(*loaders), count - len(received)):
            assert len({loader.current.ends_step for loader in loaders}) == 1
            model.learn(torch.cat(batches), loaders[0].current.ends_step)
            received.append([batch.tolist() for batch in batches])
    states = [loader.state_dict() for loader in loaders]
    for loader in loaders:
        loader.close()
    return received, states


@settings(max_examples=25)
@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=3),
    st.lists(st.integers(1, 9), min_size=2, max_size=3),
    st.integers(1, 3),
)
def test_zipped_loaders_give_what_the_plain_ones_give_through_resumes(tmp_path_factory, sizes, counts, accumulate):
    path, received, states = tmp_path_factory.mktemp("run"), [], ()
    for count in counts:
        batches, states = zipped_job(path, sizes, count, states, accumulate=accumulate)
        received += batches
    epochs = (zip(*(oracle([epoch], size) for size in sizes), strict=False) for epoch in itertools.count())
    assert received == list(map(list, itertools.islice(itertools.chain.from_iterable(epochs), len(received))))
    for at in range(len(sizes)):
        assert ledger.open(path / str(at)).batches()["indices"].to_pylist() == [row[at] for row in received]
    replays = [ledger.replay(plain(size), path / str(at)) for at, size in enumerate(sizes)]
    passes = len(set(ledger.open(path / "0").batches()["pass"].to_pylist()))
    assert [[batch.tolist() for batch in row] for _ in range(passes) for row in ledger.zip(*replays)] == received


@pytest.mark.parametrize("sizes", [(16, 16), (16, 24), (24, 16)])
def test_the_built_in_zip_is_warned_of(tmp_path, sizes):
    with told() as said:
        zipped_job(tmp_path, sizes, 9, zipper=zip)
    assert said
    assert all("ledger.zip" in message for message in said)


def test_a_loader_that_goes_round_beside_another_is_healthy(tmp_path):
    model = Model()
    with ledger.record(plain(16), tmp_path / "a") as short, ledger.record(plain(28), tmp_path / "b") as long:
        endless = long.forever()
        for _ in range(3):
            for first, second in zip(short, endless, strict=False):
                model.learn(torch.cat([first, second]))
            long.state_dict()
        assert (short.step, long.step, len(ledger.zip(short, long))) == (12, 12, 4)
        assert "not a DataLoader" in refusal(ledger.zip, short, plain())
        assert "different loaders" in refusal(ledger.zip, short, short)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_a_recorded_validation_loader_hears_nothing_beside_training(tmp_path, with_gradients):
    model = Model()
    with ledger.record(plain(80), tmp_path / "a") as training, ledger.record(plain(40), tmp_path / "b") as validation:
        for epoch in range(3):
            some = iter(validation)
            for number, batch in enumerate(itertools.islice(training, 10)):
                model.learn(batch)
                if number % 3 == 0:
                    next(some)
            with torch.set_grad_enabled(with_gradients and epoch == 0):
                assert sum(model.weight * batch.sum() for batch in validation) > 0
            training.set_epoch(epoch + 1)
            training.state_dict()
    assert training.step == 30


def with_cut_epochs(run, sets_epoch, state=None, saves=True, cut=5):
    """Two epochs that are cut after some batches. Returns each batch with the state after it, and the warnings."""
    model, trained = Model(), []
    with told() as said, ledger.record(plain(40), run) as loader:
        if state:
            loader.load_state_dict(state)
        for epoch in range(loader.epoch, 2):
            for batch in loader:
                model.learn(batch)
                is_last = loader.current.batch >= cut - 1
                if is_last and sets_epoch:
                    loader.set_epoch(epoch + 1)
                trained.append((batch.tolist(), saves and loader.state_dict()))
                if is_last:
                    break
    return trained, said


def test_a_loop_that_cuts_its_epochs_and_says_so_resumes_from_every_step(run):
    whole, said = with_cut_epochs(run, True)
    assert (len(whole), said) == (10, [])
    for done, (_, state) in enumerate(whole, 1):
        rest, said = with_cut_epochs(run, True, state, saves=False)
        assert ([batch for batch, _ in rest], said) == ([batch for batch, _ in whole[done:]], [])


def test_a_loop_that_cuts_its_epochs_without_saying_so_is_warned(run):
    whole, [said] = with_cut_epochs(run, False)
    assert "saved in epoch 0, and the loop then left that epoch early" in said
    _, [said] = with_cut_epochs(run, False, whole[3][1], saves=False)
    assert "taken for a peek" in said


def test_epochs_that_are_cut_to_one_step_are_warned_of_too(run):
    _, [said] = with_cut_epochs(run, False, cut=1)
    assert "saved in epoch 0, and the loop then left that epoch early" in said


class Prefetcher:
    """It takes a batch as it is made, starts anew at `reset`, and is not iterable."""

    def __init__(self, loader):
        self.loader = loader
        self.reset()

    def reset(self):
        self.batches = iter(self.loader)
        self.batch = next(self.batches, None)

    def next(self):
        batch, self.batch = self.batch, next(self.batches, None)
        return batch


class Counting(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.arange(16))


def prefetched(run, make, counts_by, state=None):
    model, trained = Model(), []
    with told() as said, ledger.record(make(), run, seed=0) as loader:
        if state:
            loader.load_state_dict(state)
        first = loader.epoch
        prefetcher = Prefetcher(loader)
        for epoch in range(first, 3):
            loader.set_epoch(epoch)
            prefetcher.reset()
            batches = iter(prefetcher.next, None)
            for batch in loader.track(batches) if counts_by == "track" else batches:
                if counts_by == "advance":
                    loader.advance()
                model.learn(batch)
                trained.append(((loader.current.epoch, loader.current.step, batch.tolist()), loader.state_dict()))
    assert said == []
    return trained


@pytest.mark.parametrize("counts_by", ["track", "advance"])
@pytest.mark.parametrize("make", [lambda: plain(16), lambda: torch.utils.data.DataLoader(Counting(), 4)])
def test_a_prefetcher_that_looks_at_the_loader_as_it_is_made_resumes_from_every_step(run, make, counts_by):
    whole = prefetched(run, make, counts_by)
    assert len(whole) == 12
    for done, (_, state) in enumerate(whole, 1):
        assert [one for one, _ in prefetched(run, make, counts_by, state)] == [one for one, _ in whole[done:]]
        assert ledger.open(run).verify() == []


def test_the_saved_epoch_is_not_repeated_in_silence(run):
    with ledger.record(plain(16), run) as loader:
        first = take(loader, 4)
        state = loader.state_dict()
    with ledger.record(plain(16), run) as loader:
        loader.load_state_dict(state)
        loader.set_epoch(0)
        assert list(loader) == []
        with pytest.warns(ledger.LedgerWarning, match="starts that whole epoch again"):
            loader.set_epoch(0)
        assert [got.indices for got in take(loader, 4)] == [got.indices for got in first]


def test_a_look_before_the_loop_spares_it_the_empty_pass(run):
    with ledger.record(plain(16), run) as loader:
        whole = [(batch.tolist(), loader.state_dict()) for _ in range(2) for batch in loader]
    for done, (_, state) in enumerate(whole, 1):
        with ledger.record(plain(16), run) as loader:
            loader.load_state_dict(state)
            next(iter(loader), None)
            passes = []
            for epoch in range(loader.epoch, 2):
                loader.set_epoch(epoch)
                passes.append([batch.tolist() for batch in loader])
        assert all(passes)
        assert list(itertools.chain(*passes)) == [batch for batch, _ in whole[done:]]


@pytest.mark.parametrize("saves_after", [0, 1, 2])
def test_a_save_among_several_steps_on_one_batch_is_warned_of(run, saves_after):
    model = Model()
    with told() as said, ledger.record(plain(24, 6), run) as loader:
        for group in loader:
            for number, batch in enumerate(group.split(2)):
                model.learn(batch)
                if number == saves_after:
                    loader.state_dict()
    assert ["between two optimizer steps" in message for message in said] == [True] * (saves_after < 2)
