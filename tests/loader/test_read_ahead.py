"""`track`, `advance` and `LedgerSampler`: a batch counts when the loop gets it, not when it is read."""

import itertools
import queue
import threading
from collections import deque

import pytest
from torch.utils.data import DataLoader, WeightedRandomSampler

import ledger
from tests.helpers.loops import Watched, as_rows, got, indices, oracle, plain, recorded, refusal, take


def lazy(batches, depth=3):
    held = deque()
    for batch in batches:
        held.append(batch)
        if len(held) > depth:
            yield held.popleft()
    yield from held


def eager(batches, depth=3):
    """Reads ahead as it is made, before `track` is called."""
    source = iter(batches)
    return lazy(itertools.chain(list(itertools.islice(source, depth)), source), depth)


def threaded(batches):
    ready = queue.Queue(3)

    def fill():
        for batch in itertools.chain(itertools.islice(batches, 60), [None]):
            ready.put(batch)

    threading.Thread(target=fill, daemon=True).start()
    while (batch := ready.get(timeout=60)) is not None:
        yield batch


@pytest.mark.parametrize("ahead", [iter, lazy, eager, lambda batches: eager(batches, 99), threaded])
def test_track_counts_what_comes_out(run, tmp_path, ahead):
    with ledger.record(plain(30), tmp_path / "direct", seeding="off", accumulate=4) as direct:
        expected = [(got(direct, batch), direct.step) for _ in range(2) for batch in direct]
    with ledger.record(plain(30), run, seeding="off", accumulate=4) as loader:
        received = []
        for epoch in range(2):
            for batch in loader.track(ahead(loader)):
                received.append((got(loader, batch), loader.step))
                assert recorded(run) == as_rows(one for one, _ in received)
            assert (loader.epoch, loader.current) == (epoch + 1, None)
    assert received == expected


@pytest.mark.parametrize("ahead", [lazy, eager, lambda batches: lazy(batches, 12)])
def test_track_follows_forever_across_epochs(run, ahead):
    with ledger.record(plain(20), run) as loader:
        received = [got(loader, batch) for batch in itertools.islice(loader.track(ahead(loader.forever())), 17)]
        state = loader.state_dict()
        assert [batch[:2] for batch in received] == [(step // 5, step) for step in range(17)]
        loader.load_state_dict(state)
        received += take(loader)
    assert indices(received) == [batch.content for batch in received] == oracle(4, 20)
    assert recorded(run) == as_rows(received)


def test_advance_counts_one_batch(run):
    with ledger.record(plain(20), run) as loader:
        received = []
        for _ in range(2):
            for batch in lazy(loader):
                loader.advance()
                received.append(got(loader, batch))
        assert "no batch to count" in refusal(loader.advance)
    assert indices(received) == oracle(2, 20)
    assert recorded(run) == as_rows(received)


def test_a_wrapper_that_drops_batches_is_noticed(run):
    with ledger.record(plain(20), run) as loader:
        assert "2 batch(es)" in refusal(list, loader.track(itertools.islice(loader, 0, None, 2)))


def test_skip_cannot_call_back_what_was_read_ahead(run):
    with ledger.record(plain(40), run) as loader:
        loader.skip(2)
        batches = loader.track(lazy(loader))
        assert next(batches).tolist() == loader.current.indices == oracle(1, 40)[2]
        assert "read ahead" in refusal(loader.skip, 1)


def test_a_failed_batch_does_not_shift_what_is_tracked(run):
    def tolerant(batches):
        while True:
            try:
                yield next(batches)
            except OSError:
                continue
            except StopIteration:
                return

    with ledger.record(plain(Watched(40, broken=[7])), run) as loader:
        received = [got(loader, batch) for batch in loader.track(lazy(tolerant(iter(loader))))]
    expected = [(step, batch, batch) for step, batch in enumerate(oracle(1, 40)) if 7 not in batch]
    assert [(batch.step, batch.indices, batch.content) for batch in received] == expected


def through_sampler(rank, path, state, count):
    source = plain()
    with ledger.LedgerSampler(source.sampler, path, 4, seed=1) as sampler:
        loader = DataLoader(source.dataset, batch_sampler=sampler, num_workers=2, persistent_workers=True)
        if state:
            sampler.load_state_dict(state)
        iter(loader)
        assert (len(loader), sampler.current) == (12, None)
        passes = (sampler.track(loader) for _ in range(sampler.epoch, 2))
        batches = [got(sampler, batch) for batch in itertools.islice(itertools.chain.from_iterable(passes), count)]
        return batches, sampler.state_dict()


def test_ledger_sampler_records_and_resumes_under_a_plain_loader(crews, run):
    before = crews(2, through_sampler, run, None, 5)
    after = crews(2, through_sampler, run, before[0][1], None)
    for rank in 0, 1:
        batches = before[rank][0] + after[rank][0]
        assert indices(batches) == [batch.content for batch in batches] == oracle(2, at=(2, rank))
        assert recorded(run, rank) == as_rows(batches)


def test_ledger_sampler_with_advance(run):
    source = plain(20)
    with ledger.LedgerSampler(source.sampler, run, 4) as sampler:
        for batch in DataLoader(source.dataset, batch_sampler=sampler):
            sampler.advance()
            sampler.log(loss=batch.float())
        assert sampler.epoch == 1
    assert [row[4] for row in recorded(run)] == oracle(1, 20)


def test_batches_that_are_never_counted_are_an_error(run):
    source = plain(20)
    sampler = ledger.LedgerSampler(source.sampler, run, 4)
    loader = DataLoader(source.dataset, batch_sampler=sampler)
    list(loader)
    assert "never counted" in refusal(sampler.state_dict)
    assert "never counted" in refusal(list, loader)
    list(loader)
    assert "never counted" in refusal(sampler.close)
    assert recorded(run) == []


def test_ledger_sampler_asks_for_a_dataset_that_it_cannot_find(run):
    assert "dataset=" in refusal(ledger.LedgerSampler, WeightedRandomSampler([1, 2], 2), run, 4)


def cycle(loader, epochs=()):
    for epoch in epochs or itertools.repeat(None):
        epoch is None or loader.set_epoch(epoch)
        yield from loader


@pytest.mark.parametrize("ahead", [lazy, threaded])
def test_set_epoch_by_what_reads_ahead_is_for_the_pass_that_it_starts(run, ahead):
    with ledger.record(plain(20), run, seeding="off") as loader:
        received, states = [], []
        for batch in loader.track(ahead(cycle(loader, [0, 10, 20]))):
            received.append(got(loader, batch))
            states.append(loader.state_dict())
        assert indices(received) == [batch.content for batch in received] == oracle([0, 10, 20], 20)
        loader.load_state_dict(states[2])
        assert take(loader) == received[3:5]


def test_advance_refuses_to_guess_at_an_epochs_end(run):
    def train():
        for batch in lazy(cycle(loader)):
            loader.advance()
            assert loader.current.indices == batch.tolist()

    with ledger.record(plain(40), run) as loader:
        assert "3 batch(es) from the end" in refusal(train)


def test_a_track_that_is_left_alive_does_not_shift_the_next(run):
    with ledger.record(plain(40), run) as loader:
        received = []
        for _ in range(3):
            batches = loader.track(eager(loader))
            received += [got(loader, next(batches)) for _ in range(8)]
    assert indices(received) == [batch.content for batch in received]
    assert recorded(run) == as_rows(received)


def test_a_load_makes_what_was_read_ahead_an_error(run):
    with ledger.record(plain(40), run) as loader:
        batches = loader.track(iter(list(itertools.islice(loader, 5))))
        next(batches)
        loader.load_state_dict(loader.state_dict())
        assert "no longer due" in refusal(next, batches)
        assert "iterate over" in refusal(loader.track, 3)


def test_skip_works_once_the_loop_has_left_the_track(run):
    with ledger.record(plain(40), run) as loader:
        for _ in loader.track(lazy(loader)):
            if loader.step == 2:
                break
        loader.skip(1)
        assert indices(take(loader)) == oracle([1], 40)[1:]
