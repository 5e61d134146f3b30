"""`start_at`: a job that began without the ledger goes on with the batches that it would have had."""

import itertools
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import ledger
from tests.helpers.framework_oracle import run_page
from tests.helpers.loops import Watched, indices, oracle, plain, refusal, seat, take, train


def joined(rank, path, start, count=None, *, make=plain, loader=None, **options):
    with ledger.record(make(**(loader or {})), path, seed=7, **options) as recording:
        recording.start_at(*start)
        return take(recording, count), recording.state_dict()


@settings(max_examples=25)
@given(st.integers(1, 60), st.integers(1, 7), st.integers(1, 3), st.integers(0, 2), st.data())
def test_it_goes_on_as_a_job_recorded_from_its_start(size, batch_size, accumulate, epoch, data):
    length = -(-size // batch_size)
    batch, shape = data.draw(st.integers(0, length)), {"data": size, "batch_size": batch_size}
    with tempfile.TemporaryDirectory() as folder:
        whole, _ = train(0, Path(folder, "whole"), 4 * length, loader=shape, accumulate=accumulate)
        rest = whole[epoch * length + batch :]
        path = Path(folder, "run")
        got, _ = joined(0, path, (epoch, batch, rest[0].step), len(rest), loader=shape, accumulate=accumulate)
        assert got == rest
        assert indices(got) == oracle(4, size, batch_size)[epoch * length + batch :]
        run = ledger.open(path)
        assert run.steps == range(rest[0].step, whole[-1].step + 1)
        assert run.verify() == []
        assert run.skips().num_rows == sum(run.coverage()["missed"].to_pylist()) == 0


def test_nothing_before_it_is_loaded_and_what_is_lost_after_it_counts_as_missed(run):
    data = Watched(40)
    got, _ = joined(0, run, (1, 6, 16), 2, loader={"data": data})
    assert data.read == [index for batch in indices(got) for index in batch]
    assert [(row["seen"], row["missed"]) for row in ledger.open(run).coverage().to_pylist()] == [(8, 8)]


def test_a_state_from_before_the_first_batch_keeps_where_it_joined(run):
    _, state = joined(0, run, (1, 6, 16), 0, loader={"data": 40})
    got, _ = train(0, run, state=state, loader={"data": 40})
    assert indices(got) == oracle([1], 40)[6:]
    assert ledger.open(run).coverage()["missed"].to_pylist() == [0]
    with ledger.replay(plain(40), run) as again:
        assert take(again) == got


def test_samples_that_are_excluded_on_joining_do_not_shift_the_epoch(run):
    order = [index for batch in oracle(1, 40) for index in batch]
    got, _ = joined(0, run, (0, 5, 5), loader={"data": 40}, exclude=[order[3], order[22]])
    assert [index for batch in indices(got) for index in batch] == order[20:22] + order[23:]
    assert ledger.open(run).coverage().select(["seen", "excluded", "missed"]).to_pylist() == [
        {"seen": 19, "excluded": 2, "missed": 0}
    ]


class Counting:
    """Its order depends on how often it has been run."""

    runs = 0

    def __len__(self):
        return 24

    def __iter__(self):
        self.runs += 1
        return iter(torch.randperm(24, generator=torch.Generator().manual_seed(self.runs)).tolist())


@pytest.mark.parametrize("batch", [0, 4, 6])
def test_a_sampler_with_a_memory_is_run_through_the_earlier_epochs(run, batch):
    def make():
        return DataLoader(range(24), 4, sampler=Counting())

    unbroken = make()
    rest = [one.tolist() for _ in range(5) for one in unbroken][12 + batch :]
    first, state = joined(0, run, (2, batch, 12 + batch), 8, make=make)
    later, _ = train(0, run, len(rest) - 8, state, make=make)
    assert indices(first + later) == rest


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": WeightedRandomSampler([1.0] * 24, 24)}])
def test_an_order_that_cannot_be_made_again_warns_within_an_epoch_only(tmp_path, order):
    def make():
        return DataLoader(range(24), 4, **order)

    with pytest.warns(ledger.LedgerWarning, match="cannot be made again.*join between two epochs"):
        joined(0, tmp_path / "within", (1, 2, 8), make=make)
    assert len(joined(0, tmp_path / "between", (2, 0, 12), make=make)[0]) == 6


def test_refusals_change_nothing(run):
    with ledger.record(plain(40), run) as loader:
        assert "epoch 0 has 10 batches on each rank" in refusal(loader.start_at, 0, 11, 11)
        assert "step must be a whole number" in refusal(loader.start_at, 0, 1, -1)
        assert "call loader.start_at" in refusal(loader.load_state_dict, {"_num_yielded": 3})
        assert not run.exists()
        assert indices(take(loader)) == oracle(1, 40)
    assert "Pass start=3" in refusal(ledger.replay(plain(40), run).start_at, 0, 3, 3)
    with pytest.warns(ledger.LedgerWarning, match="joining the job anew supersedes it"):
        joined(0, run, (0, 3, 3), loader={"data": 40})
    assert ledger.open(run).steps == range(3, 10)


class Halves(DistributedSampler):
    """The ledger cannot compute this order, so the sampler splits itself."""

    def __iter__(self):
        return reversed(list(super().__iter__()))


def through_distributed_checkpoint(rank, folder, kind):
    """The plain job saves its counters, and the recorded one reads them and then saves its state beside them."""
    dcp.save({"epoch": 1, "batch": 3, "step": 9}, checkpoint_id=folder / "plain")
    counters = dict.fromkeys(["epoch", "batch", "step"], 0)
    dcp.load(counters, checkpoint_id=folder / "plain")
    with ledger.record(plain(45, kind=kind), folder / "run") as loader:
        loader.start_at(**counters)
        got = take(loader, 2)
        dcp.save({"data": loader}, checkpoint_id=folder / "recorded")
    with ledger.record(plain(45, kind=kind), folder / "run") as loader:
        dcp.load({"data": loader}, checkpoint_id=folder / "recorded")
        assert indices(got + take(loader, 7)) == oracle([1, 2], 45, kind=kind)[3:]


@pytest.mark.parametrize("kind", [DistributedSampler, Halves])
def test_from_a_distributed_checkpoint_on_two_ranks(crews, tmp_path, kind):
    crews(2, through_distributed_checkpoint, tmp_path, kind)
    run = ledger.open(tmp_path / "run")
    assert (run.steps, run.verify(), run.coverage()["missed"].to_pylist()) == (range(9, 18), [], [0, 0])


def at_its_own_batch(rank, path):
    with ledger.record(plain(40), path) as loader:
        return refusal(loader.start_at, 0, rank + 1, 2)


def test_ranks_that_join_at_different_places_are_refused(crews, run):
    assert all("The ranks differ" in message for message in crews(2, at_its_own_batch, run))


@pytest.mark.parametrize("workers", [0, 2])
def test_from_the_state_of_a_stateful_data_loader(run, workers, monkeypatch):
    monkeypatch.chdir(run.parent)
    batches_in = run_page("joining.md")["batches_in"]

    def make():
        sampler = DistributedSampler(range(40), *seat())
        sampler.set_epoch(1)
        return StatefulDataLoader(range(40), 4, sampler=sampler, num_workers=workers, snapshot_every_n_steps=2)

    first, resumed = make(), make()
    list(itertools.islice(first, 3))
    resumed.load_state_dict(state := first.state_dict())
    with ledger.record(make(), run) as loader:
        loader.start_at(1, batches_in(state), 13)
        assert indices(take(loader)) == [batch.tolist() for batch in resumed] == oracle([1], 40)[3:]
