"""A replay gives the recorded batches from the files alone."""

import pytest
import torch
from torch.utils.data import DataLoader

import ledger
from tests.helpers.loops import (
    Folder,
    Noisy,
    as_rows,
    files,
    launch,
    plain,
    recorded,
    refusal,
    refused,
    take,
    train,
)


class Untouchable:
    def __iter__(self):
        raise AssertionError("a replay asked the sampler")


def source(data=None, **options):
    return DataLoader(data or Noisy(37), 99, sampler=Untouchable(), **options)


def play(rank, path, workers=0, **options):
    with ledger.replay(source(num_workers=workers), path, **options) as loader:
        return take(loader, 10**6)


def in_turn(ranks):
    """The ranks' batches as one process plays them."""
    batches = sorted((batch for batches in ranks for batch in batches), key=lambda batch: (batch.step, batch.rank))
    later = [batch.step for batch in batches[1:]] + [None]
    return [batch._replace(ends_step=batch.step != step) for batch, step in zip(batches, later, strict=True)]


@pytest.fixture(scope="module", params=["batch", "sample"])
def job(request, crews, tmp_path_factory):
    """Two epochs on 4 ranks, rolled back once."""
    path = tmp_path_factory.mktemp("job")
    options = {"loader": {"data": Noisy(37), "batch_size": 2}, "accumulate": 2, "digest": True}
    before, state = launch(crews, 4, path, 2, seeding=request.param, **options)
    launch(crews, 4, path, 2, state, seeding=request.param, exclude=range(10), **options)
    after, _ = launch(crews, 4, path, 8, state, seeding=request.param, **options)
    return path, [first + second for first, second in zip(before, after, strict=True)]


def test_each_rank_plays_itself_and_nothing_is_written(crews, job):
    path, ranks = job
    before = files(path)
    assert crews(4, play, path, workers=1) == ranks
    assert files(path) == before


def test_fewer_processes_play_the_ranks_in_turn(crews, job):
    path, ranks = job
    assert play(0, path) == in_turn(ranks)
    assert crews(2, play, path) == [in_turn(ranks[:2]), in_turn(ranks[2:])]
    assert all("on 4 rank(s), and this job has 3" in message for message in crews(3, refused, play, path))


def test_steps_ranks_and_attempts_can_be_picked(job):
    path, ranks = job
    assert play(0, path, start=2, stop=4, ranks=[3, 1]) == [one for one in in_turn(ranks[1::2]) if 2 <= one.step < 4]
    assert play(0, path, ranks=2) == ranks[2]
    assert as_rows(play(0, path, attempt=1, ranks=[0])) == recorded(path, 0, attempt=1) != recorded(path, 0)[:4]


def test_the_loop_stays_as_it_is(job):
    path, ranks = job
    with ledger.replay(source(), path, ranks=[0]) as loader:
        next(iter(loader))
        batches = []
        for epoch in range(loader.epoch, 2):
            assert (loader.epoch, len(loader)) == (epoch, 5)
            loader.set_epoch(9), loader.skip(1), loader.set_order([1])
            batches += take(loader)
        assert batches == ranks[0]
        assert "replay is over" in refusal(take, loader)
        assert list(loader.forever()) == []


def test_closing_early_warns(job):
    loader = ledger.replay(source(), job[0])
    take(loader)
    with pytest.warns(ledger.LedgerWarning, match="1 of its 2"):
        loader.close()


@pytest.mark.parametrize("count", [1, 3, 20, 21])
def test_a_replay_resumes_and_its_state_fits_nothing_else(job, run, count):
    path, ranks = job
    first, second = ledger.replay(source(), path), ledger.replay(source(), path)
    batches = take(first, count)
    second.load_state_dict(first.state_dict())
    assert batches + take(second, 99) == in_turn(ranks)
    with ledger.record(plain(37), run) as recording:
        assert "this loader is a recording" in refusal(recording.load_state_dict, first.state_dict())
        assert "that of a recording" in refusal(second.load_state_dict, recording.state_dict())
    assert "steps 1 to" in refusal(ledger.replay(source(), path, start=1).load_state_dict, first.state_dict())


def play_into(rank, path, into, count=10**6, state=None, **options):
    with ledger.replay(source(), path, into=into, **options) as loader:
        if state:
            loader.load_state_dict(state)
        saved = None
        for done, batch in enumerate(loader.forever(), 1):
            loader.log(index=batch[:, 0])
            saved = loader.state_dict() if done == count else saved
        return saved


def test_into_records_the_replay_as_a_run(crews, job, run):
    path, ranks = job
    state, _ = crews(2, play_into, path, run, 4)
    play_into(0, path, run, state=state)
    assert recorded(run) == recorded(path)
    opened = ledger.open(run)
    assert opened.verify() == []
    assert opened.diff(ledger.open(path)) is None
    assert opened.metrics()["values"].to_pylist() == opened.batches()["indices"].to_pylist()
    assert play(0, run) == in_turn(ranks)


def test_into_with_some_steps_of_one_rank(job, run):
    play_into(0, job[0], run, start=2, stop=4, ranks=[3])
    assert recorded(run) == [row for row in recorded(job[0], 3) if 2 <= row[1] < 4]
    assert ledger.open(run).verify() == []
    assert as_rows(play(0, run)) == recorded(run)


def test_a_history_whose_world_size_changed(crews, run, tmp_path):
    before, state = launch(crews, 2, run, 2, loader={"data": Noisy(37)})
    after, _ = launch(crews, 4, run, 4, state, loader={"data": Noisy(37)})
    assert play(0, run) == in_turn(before + after)
    assert crews(2, play, run) == [before[0] + in_turn(after[:2]), before[1] + in_turn(after[2:])]
    assert crews(4, play, run, start=2) == after
    assert all("on 2 rank(s), and this job has 4" in message for message in crews(4, refused, play, run))
    assert play(0, run, ranks=[3]) == after[3]
    play_into(0, run, tmp_path / "into")
    assert recorded(tmp_path / "into") == recorded(run)
    assert ledger.open(tmp_path / "into").verify() == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"start": 6}, "steps 0 to 5"),
        ({"stop": 7}, "steps 0 to 5"),
        ({"start": 3, "stop": 3}, "steps 0 to 5"),
        ({"start": -1}, "start"),
        ({"ranks": [4]}, "recorded on 4"),
        ({"ranks": []}, "ranks=[]"),
        ({"attempt": 3}, "no attempt 3"),
    ],
)
def test_what_was_never_recorded_is_refused(job, options, cause):
    assert cause in refusal(ledger.replay, source(), job[0], **options)


def test_another_dataset_or_path_is_refused(job, run):
    assert "had 37 samples, and now has 38" in refusal(ledger.replay, source(Noisy(38)), job[0])
    assert "not a run" in refusal(ledger.replay, source(), run)
    assert "directory of its own" in refusal(ledger.replay, source(), job[0], into=job[0])
    train(0, run, loader={"data": Folder("/data", "abc")})
    assert "another order" in refusal(ledger.replay, source(Folder("/data", "acb")), run)


class Edited(Noisy):
    def __getitem__(self, index):
        return super().__getitem__(index) + (index == 5)


def test_a_digest_catches_a_changed_sample(job):
    path, ranks = job
    first = next(batch for batch in in_turn(ranks) if 5 in batch.indices)
    message = refusal(take, ledger.replay(source(Edited(37)), path), 99)
    assert f"Step {first.step} of rank {first.rank}" in message
    assert str(first.indices) in message


def test_a_recorded_loader_can_replay_while_it_records(run):
    with ledger.record(plain(Noisy()), run) as loader:
        batches = iter(loader)
        received = [next(batches) for _ in range(3)]
        (again,) = ledger.replay(loader, run, start=1, stop=2)
        assert torch.equal(again, received[1])
        next(batches)
        assert loader.current.step == 3
