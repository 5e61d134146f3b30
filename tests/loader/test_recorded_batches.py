"""What is recorded is what the loop received, and that is what torch's own loader gives."""

import copy
import pickle
import random
import subprocess
import sys
import threading

import numpy as np
import polars
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    get_worker_info,
)

import ledger
from ledger.recording.options import OPTIONS
from ledger.recording.waiting import polls
from tests.helpers.loops import (
    Noisy,
    Watched,
    as_rows,
    indices,
    launch,
    oracle,
    plain,
    recorded,
    refusal,
    samples,
    take,
    told,
)


def two_epochs(rank, path, options):
    with ledger.record(plain(**options), path) as loader:
        assert len(loader) == len(plain(**options))
        return take(loader) + take(loader)


@settings(max_examples=40)
@given(st.integers(1, 120), st.integers(1, 4), st.integers(1, 9), st.booleans(), st.booleans())
def test_real_ranks_record_the_plain_loaders_batches(
    crews, tmp_path_factory, size, world_size, batch_size, drop_samples, drop_last
):
    path = tmp_path_factory.mktemp("run")
    options = {"data": size, "batch_size": batch_size, "drop_samples": drop_samples, "drop_last": drop_last}
    for rank, batches in enumerate(crews(world_size, two_epochs, path, options)):
        assert [batch.content for batch in batches] == oracle(2, at=(world_size, rank), **options)
        assert indices(batches) == [batch.content for batch in batches]
        assert [batch.step for batch in batches] == list(range(len(batches)))
        assert recorded(path, rank) == as_rows(batches)
    assert ledger.open(path).verify() == []
    assert not list(path.rglob("*.journal"))


def test_prefetched_batches_are_not_recorded(run):
    with ledger.record(plain(num_workers=4), run) as loader:
        batches = iter(loader)
        assert loader.current is None
        assert next(batches).tolist() == loader.current.indices == oracle()[0]
        assert ledger.open(run).batches()["indices"].to_pylist() == oracle()[:1]


def test_padding_is_flagged(crews, run):
    ranks, _ = launch(crews, 2, run, loader={"data": 97})
    assert [[batch.padding for batch in batches] for batches in ranks] == [[0] * 13, [0] * 12 + [1]]
    assert samples(*ranks) == oracle(1, 97, 97)[0]


class Batched(list):
    def __getitems__(self, wanted):
        return [index * 10 for index in wanted]


def doubled(items):
    return torch.tensor(items) * 2


@pytest.mark.parametrize(
    "options",
    [
        {"data": Subset(list(range(100, 200)), range(5, 50, 2))},
        {"data": ConcatDataset([list(range(10)), list(range(50, 70))])},
        {"data": Batched(range(30))},
        {"data": 30, "collate_fn": doubled},
        {"data": 30, "num_workers": 2, "persistent_workers": True, "prefetch_factor": 3},
        {"data": 30, "num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True},
        {"data": 30, "batch_size": None, "collate_fn": torch.tensor},
    ],
    ids=["subset", "concat", "getitems", "collate", "persistent", "spawn", "unbatched"],
)
def test_the_loaders_settings_are_kept(run, options):
    expected = oracle(2, **{key: value for key, value in options.items() if key != "multiprocessing_context"})
    source = plain(**options)
    with ledger.record(source, run) as loader:
        assert [batch.content for batch in take(loader) + take(loader)] == expected
        assert isinstance(loader, DataLoader)
        assert isinstance(loader.sampler, DistributedSampler)
        assert loader.dataset is source.dataset
        assert (loader.batch_size, len(loader.sampler)) == (source.batch_size, len(source.sampler))


def test_a_dataset_that_takes_whole_lists(run):
    data = TensorDataset(torch.arange(30))
    source = DataLoader(data, None, sampler=BatchSampler(DistributedSampler(data, 1, 0), 4, False))
    with ledger.record(source, run) as loader:
        assert [batch.tolist() for (batch,) in loader] == oracle(1, 30)


class Opened(list):
    offset = 0

    def __getitem__(self, index):
        return index + self.offset


def open_in_worker(_):
    dataset = get_worker_info().dataset
    assert type(dataset) is Opened
    dataset.offset = 1000


def test_a_worker_sees_the_users_dataset(run):
    with ledger.record(plain(Opened(range(8)), num_workers=1, worker_init_fn=open_in_worker), run) as loader:
        assert [batch.content for batch in take(loader)] == (np.array(oracle(1, 8)) + 1000).tolist()


def shuffled(shuffle):
    return DataLoader(list(range(97)), 4, shuffle=shuffle)


def test_a_plain_loader_is_split_with_the_runs_seed(crews, tmp_path):
    ranks, _ = launch(crews, 2, tmp_path / "a", 26, make=shuffled, loader={"shuffle": True}, seed=5, shard=True)
    assert [indices(batches) for batches in ranks] == [oracle(2, 97, at=(2, rank), seed=5) for rank in (0, 1)]
    ranks, _ = launch(crews, 2, tmp_path / "b", make=shuffled, loader={"shuffle": False}, shard=True)
    assert samples(*ranks) == list(range(97))


def with_own_global_seed(rank, path):
    torch.manual_seed(40 + rank)
    with ledger.record(shuffled(True), path, shard=True) as loader:
        return indices(take(loader))


def test_the_seed_defaults_to_that_of_rank_0(crews, run):
    assert crews(2, with_own_global_seed, run) == [oracle(1, 97, at=(2, rank), seed=40) for rank in (0, 1)]


def train_and_validate(rank, folder):
    with ledger.record(plain(), folder / "train") as train, ledger.record(plain(20, seed=1), folder / "val") as val:
        return [(take(train), take(val)) for _ in range(2)]


def test_two_loaders_make_two_runs(crews, tmp_path):
    for rank, (first, second) in enumerate(crews(2, train_and_validate, tmp_path)):
        assert indices(first[1] + second[1]) == oracle(2, 20, at=(2, rank), seed=1)
        assert recorded(tmp_path / "train", rank) == as_rows(first[0] + second[0])
        assert recorded(tmp_path / "val", rank) == as_rows(first[1] + second[1])


def test_accumulation_numbers_the_steps(run):
    with ledger.record(plain(20), run, accumulate=2) as loader:
        steps = [(batch.step, batch.ends_step) for batch in take(loader, 7)]
    assert steps == [(0, False), (0, True), (1, False), (1, True), (2, True), (3, False), (3, True)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("error", [OSError, KeyError, StopIteration])
def test_a_batch_that_fails_is_named_and_not_recorded(run, workers, error):
    expected = oracle()
    step = next(at for at, batch in enumerate(expected) if 40 in batch)
    with ledger.record(plain(Watched(broken=[40], error=error), num_workers=workers), run) as loader:
        batches = iter(loader)
        received = [next(batches).tolist() for _ in range(step)]
        with pytest.raises(RuntimeError if error is StopIteration else error) as caught:
            next(batches)
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), ledger.LedgerError)
        assert f"step {step} " in str(caught.value)
        assert str(expected[step]) in str(caught.value)
        state = loader.state_dict()
        received += [batch.tolist() for batch in batches]
    assert received == expected[:step] + expected[step + 1 :]
    assert [(row[1], row[4]) for row in recorded(run)] == [one for one in enumerate(expected) if one[0] != step]
    assert ledger.open(run).verify() == []
    assert [batch.tolist() for batch in ledger.replay(plain(), run)] == received
    with ledger.record(plain(), run) as loader:
        loader.load_state_dict(state)
        assert indices(take(loader)) == expected[step:]


def test_an_interrupt_while_loading_loses_no_batch(run):
    data = Watched(broken=[40], error=KeyboardInterrupt)
    with ledger.record(plain(data), run) as loader:
        batches, received = iter(loader), []
        with pytest.raises(KeyboardInterrupt):
            received.extend(batch.tolist() for batch in batches)
        data.broken = ()
        assert received + [batch.tolist() for batch in batches] == oracle()


def global_draws():
    return torch.rand(()).item(), random.random(), np.random.randn()


@pytest.mark.parametrize(("seeding", "workers"), [("batch", 0), ("sample", 0), ("batch", 1)])
def test_the_callers_generators_are_left_alone(run, seeding, workers):
    def draws(batches):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return [global_draws() for _ in batches()]

    def recorded_batches():
        with ledger.record(plain(Noisy(20), num_workers=workers), run, seeding=seeding) as loader:
            yield from loader

    assert draws(recorded_batches) == draws(lambda: range(5))


@pytest.mark.parametrize("seeding", ["batch", "sample"])
def test_no_two_samples_get_the_same_noise(crews, run, seeding):
    ranks, _ = launch(crews, 2, run, 12, loader={"data": Noisy(48), "num_workers": 1}, seeding=seeding)
    noise = [round(value, 7) for batches in ranks for batch in batches for row in batch.content for value in row[1:]]
    assert len(set(noise)) == len(noise) == 96 * 3
    model_seeds = {batch.seed for batches in ranks for batch in batches}
    assert len(model_seeds) == 24
    assert max(model_seeds) < 2**32


def test_loading_on_another_thread_leaves_the_models_draws_alone(run):
    received, before = [], torch.get_rng_state()
    with told() as said, ledger.record(plain(), run) as loader:
        batches = iter(loader)
        received.append(next(batches).tolist())
        thread = threading.Thread(target=lambda: received.extend(batch.tolist() for batch in batches))
        thread.start()
        thread.join(60)
    assert torch.equal(torch.get_rng_state(), before)
    assert received == oracle()
    assert ["loads on a thread" in message for message in said] == [True]


def test_finished_files_open_in_plain_pyarrow_and_polars(crews, run):
    ranks, _ = launch(crews, 2, run)
    (file,) = (run / "batches").iterdir()
    table = pa.ipc.open_file(file).read_all()
    assert table.schema.field("indices").type == pa.list_(pa.int64())
    assert table["indices"].to_pylist() == [batch.indices for step in zip(*ranks, strict=True) for batch in step]
    assert polars.scan_ipc(run / "batches/*.arrow").collect()["step"].to_list() == table["step"].to_pylist()


def test_a_file_is_finished_at_an_epochs_end(run, monkeypatch):
    monkeypatch.setattr(OPTIONS, "tiny_epoch_seconds", 0)
    with ledger.record(plain(), run) as loader:
        batches = take(loader)
        assert any(list(run.glob("batches/*.arrow")) for _ in polls(60))
        batches += take(loader)
    assert len(list(run.glob("batches/*.arrow"))) == 2
    assert recorded(run) == as_rows(batches)


def test_a_run_can_share_its_directory_and_be_moved(run, tmp_path, monkeypatch):
    run.mkdir()
    (run / "notes.txt").write_text("mine")
    monkeypatch.chdir(tmp_path)
    with ledger.record(plain(), "run") as loader:
        monkeypatch.chdir(run)
        batches, state = take(loader, 5), loader.state_dict()
    moved = run.rename(tmp_path / "moved")
    with ledger.record(plain(), moved) as loader:
        loader.load_state_dict(state)
        batches += take(loader)
    assert recorded(moved) == as_rows(batches)
    assert (moved / "notes.txt").read_text() == "mine"


def test_a_notebook_cell_can_be_run_again(run):
    first = ledger.record(plain(), run)
    take(first)
    assert "seeding" in refusal(ledger.record, first, run, seeding="on")
    assert len(take(first, 2)) == 2
    with ledger.record(first, run) as second:
        assert "closed" in refusal(next, iter(first))
        with pytest.warns(ledger.LedgerWarning, match="loaded no state"):
            assert indices(take(second) + take(second)) == oracle(2)


def test_a_loader_can_be_pickled_until_it_starts(run):
    with ledger.record(plain(), run) as loader, pickle.loads(pickle.dumps(loader)) as clone:
        clone._fetcher.users.plain.sampler.set_epoch(2)
        assert indices(take(clone)) == oracle([2])
        assert "state_dict" in refusal(copy.deepcopy, clone)


def test_a_loader_that_was_taken_apart_says_so(run):
    with ledger.record(plain(), run) as loader:
        for rebuilt in {"batch_sampler": loader.batch_sampler}, {"sampler": loader.sampler, "batch_size": 4}:
            assert "taken apart" in refusal(lambda options=rebuilt: list(DataLoader(loader.dataset, **options)))
        assert "taken apart" in refusal(type(loader), loader.dataset, batch_size=4)


class Endless(IterableDataset):
    def __iter__(self):
        yield 0


@pytest.mark.parametrize(
    ("loader", "options", "cause"),
    [
        (DataLoader(Endless()), {"shard": True}, "does not apply to a stream"),
        (plain(num_workers=1, in_order=False), {}, "in_order"),
        (plain(), {"index_of": 0}, "must be a function"),
        (torch.utils.data.Subset([1, 2], [0]), {}, "not a Subset"),
        (DataLoader([1], sampler=iter([0])), {}, "cannot be run again"),
        (plain(), {"accumulate": 0}, "accumulate"),
        (plain(), {"accumulate": 1.5}, "1.5"),
        (plain(), {"seed": "1"}, "seed"),
        (plain(), {"shard": "yes"}, "shard"),
        (plain(), {"group": "dp"}, "process group"),
        (plain(), {"keys": ["a"]}, "1 names"),
        (plain(), {"exclude": [96]}, "0 to 95"),
        (plain(), {"exclude": [True]}, "True"),
        (plain(), {"exclude": [torch.tensor([1, 2])]}, "tensor([1, 2])"),
        (plain(), {"exclude": "12"}, "list of indices"),
        (plain(), {"exclude": range(96)}, "all 96"),
        (plain(at=(2, 0)), {"local": True}, "rank 0 of 2"),
        (plain(at=(2, 0)), {"shard": True}, "splits itself"),
    ],
)
def test_bad_arguments_are_refused_and_nothing_is_written(run, loader, options, cause):
    assert cause in refusal(ledger.record, loader, run, **options)
    assert not run.exists()


def test_bad_paths_are_refused(run):
    run.write_text("a file")
    assert "not a directory" in refusal(ledger.record, plain(), run)
    assert "None" in refusal(ledger.record, plain(), None)
    run.unlink()
    run.mkdir()
    (run / "ledger.json").write_text('{"version": 99}')
    assert "Upgrade" in refusal(ledger.record, plain(), run)
    assert [path.name for path in run.iterdir()] == ["ledger.json"]


def test_reading_does_not_import_torch(run):
    with ledger.record(plain(), run) as loader:
        take(loader)
    script = "import sys, ledger; print(len(ledger.open(sys.argv[1]).find(42)), 'torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script, run], capture_output=True, text=True, timeout=120)
    assert result.stdout == "1 False\n"
