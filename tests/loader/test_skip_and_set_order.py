"""`skip` and `set_order`: passes that the user changes are recorded, resumed and replayed like any other."""

import time
import warnings

import pytest
from torch.utils.data import DataLoader

import ledger
from tests.helpers.loops import (
    Noisy,
    Watched,
    as_rows,
    got,
    indices,
    launch,
    oracle,
    plain,
    recorded,
    refusal,
    take,
    train,
)
from tests.helpers.ranks import run_ranks


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [0, 2, 7, 25])
def test_skip_in_the_middle_of_a_pass(run, workers, steps):
    with ledger.record(plain(40, num_workers=workers), run) as loader:
        batches = []
        for batch in loader.forever():
            batches.append(got(loader, batch))
            if loader.step == 3:
                loader.skip(steps)
            if loader.step == 8:
                break
    assert [(batch.step, batch.content) for batch in batches] == list(
        enumerate(oracle(4, 40)[:3] + oracle(4, 40)[3 + steps : 8 + steps])
    )
    assert recorded(run) == as_rows(batches) == as_rows(take(ledger.replay(plain(40), run), 99))
    assert ledger.open(run).verify() == []


def test_skipped_data_is_not_loaded_and_a_pending_skip_is_saved(run):
    _, state = train(0, run, 4, accumulate=2)
    data = Watched()
    with ledger.record(plain(data), run, accumulate=2) as loader:
        loader.load_state_dict(state)
        loader.skip(1), loader.skip(2)
        pending = loader.state_dict()
        next(iter(loader))
        batches = take(loader)
    assert (batches[0].step, indices(batches)) == (2, oracle()[10:])
    assert not set(data.read) & {index for batch in oracle()[:10] for index in batch}
    assert train(0, run, None, pending, accumulate=2)[0] == batches


def test_a_skip_waits_for_the_end_of_the_step(run):
    with ledger.record(plain(40), run, accumulate=2) as loader:
        batches = iter(loader)
        first = next(batches).tolist()
        loader.skip(1)
        assert [first] + [batch.tolist() for batch in batches] == oracle(1, 40)[:2] + oracle(1, 40)[4:]


def in_own_order(rank, path, state, count):
    with ledger.record(plain(Noisy(320)), path, seed=0) as loader:
        if state:
            loader.load_state_dict(state)
        else:
            take(loader)
            loader.set_order([9, 27, 35, 9], epoch=0)
            next(iter(loader))
        return take(loader, count), loader.state_dict()


@pytest.mark.parametrize("count", [1, 4])
def test_a_set_order_pass_is_recorded_resumed_and_replayed(crews, tmp_path, count):
    whole = crews(2, in_own_order, tmp_path / "whole", None, 6)
    before = crews(2, in_own_order, tmp_path / "run", None, count)
    after = crews(2, in_own_order, tmp_path / "run", before[0][1], 6 - count)
    for rank in 0, 1:
        batches = whole[rank][0]
        first, third = (oracle([epoch], 320, at=(2, rank)) for epoch in (0, 2))
        assert indices(batches) == [first[9], first[27], first[35], first[9], *third[:2]]
        assert [batch[:3] for batch in batches[:4]] == [(1, 40, 9), (1, 41, 27), (1, 42, 35), (1, 43, 9)]
        assert before[rank][0] + after[rank][0] == batches
        assert take(ledger.replay(plain(Noisy(320)), tmp_path / "run", start=40, ranks=[rank]), 99) == batches
    assert ledger.open(tmp_path / "run").verify() == []


def test_a_pending_order_is_saved_and_refuses_another_shape(crews, run):
    with ledger.record(plain(), run, seed=7) as loader:
        take(loader, 22)
        loader.set_order([2, 0])
        state = loader.state_dict()
    batches, under_way = train(0, run, 3, state)
    assert indices(batches) == [*oracle()[22:], oracle([1])[2]]
    for saved in state, under_way:
        assert "batch size 8" in refusal(train, 0, run, None, saved, loader={"batch_size": 8})
    assert "exclude" in refusal(train, 0, run, None, under_way, exclude=[1])
    assert "not the one that was saved" in refusal(train, 0, run, None, under_way, loader={"seed": 1})
    _, between = train(0, run, None, under_way)
    assert indices(launch(crews, 2, run, None, between)[0][1]) == oracle([2], at=(2, 1))


def test_set_order_with_a_sampler_of_the_users(run):
    with ledger.record(DataLoader(list(range(9)), batch_sampler=[[0], [1, 2], [3, 4, 5]]), run) as loader:
        loader.set_order([2, 0])
        assert indices(take(loader)) == [[3, 4, 5], [0]]
        loader.set_order([3])
        assert "batch 3" in refusal(take, loader)
        loader.set_order([1])
        assert indices(take(loader)) == [[1, 2]]


@pytest.mark.parametrize(("order", "cause"), [([24], "24 batches"), ([], "no batch"), ([-1], "-1"), (3, "list")])
def test_a_bad_order_is_refused(run, order, cause):
    with ledger.record(plain(), run) as loader:
        assert cause in refusal(loader.set_order, order)
        assert "-1" in refusal(loader.skip, -1)
        assert indices(take(loader)) == oracle()


def test_an_epoch_that_was_skipped_whole_replays_as_an_empty_pass(run):
    with ledger.record(plain(20), run) as loader:
        passes = [take(loader)]
        loader.skip(6)
        passes += [take(loader), take(loader)]
    with ledger.replay(plain(20), run) as loader:
        assert [take(loader) for _ in range(3)] == passes
    assert list(map(len, passes)) == [5, 0, 4]


def skip_on_rank_0(rank, path):
    def steps():
        for _ in loader:
            loader.skip(2 * (rank == 0 and loader.step == 3))
            time.sleep(0.01)

    warnings.simplefilter("ignore")
    with ledger.record(plain(100_000), path) as loader:
        return refusal(steps)


def test_a_skip_on_one_rank_alone_is_noticed(run):
    assert all("was at position" in message for message in run_ranks(2, skip_on_rank_0, run))
    # The ranks hear of it at different steps, so one may also have a gap at its end.
    assert any("at their batches 5 and 3" in problem for problem in ledger.open(run).verify())
