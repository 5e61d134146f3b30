import os
import pickle
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import GradientAccumulationPlugin, find_executable_batch_size, set_seed
from torch.utils.data import DataLoader

import ledger
from ledger.integrations.accelerate import prepare
from tests.conformance.randomness import Shuffling
from tests.helpers import framework_oracle as oracle
from tests.helpers.framework_oracle import Fed, assert_recorded, assert_whole_epochs, before, flat, plain, since
from tests.helpers.loops import new_step_count_expected
from tests.helpers.ranks import run_ranks


def recorded(folder, accumulate=None, **settings):
    return ledger.record(plain(**settings), folder / "run", accumulate=accumulate, seed=5)


def train(loader, save_to=None, resume=None, after_batch=lambda fed: None, syncs=True, dropout=0.3):
    """The usual loop. It saves after each batch and each epoch, and returns what it was fed and its weights.

    It leaves an epoch where `after_batch` returns True.
    """
    plugin = GradientAccumulationPlugin(num_steps=2, sync_with_dataloader=syncs)
    accelerator = Accelerator(cpu=True, gradient_accumulation_plugin=plugin)
    set_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(dropout), torch.nn.Linear(4, 1))
    adam, fed = torch.optim.Adam(model.parameters(), 0.05), []
    model, optimizer, loader = accelerator.prepare(model, adam, prepare(accelerator, loader))
    with loader:
        if resume:
            accelerator.load_state(resume)
        for epoch in loader.epochs(3):
            for features, targets, indices in loader:
                step = int(next(iter(adam.state.values()), {"step": 0})["step"])
                with accelerator.accumulate(model):
                    loss = torch.nn.functional.mse_loss(model(features), targets)
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                loader.log(loss=loss)
                fed.append(Fed(step, indices.tolist(), loss.item()))
                if save_to:
                    accelerator.save_state(save_to / f"batch-{len(fed)}")
                if after_batch(fed) is True:
                    break
            if save_to:
                accelerator.save_state(save_to / f"epoch-{epoch}")
    accelerator.wait_for_everyone()
    return fed, flat(model)


def test_a_validation_loop_that_is_left_early_does_not_hide_the_epochs_end(tmp_path):
    validation = Accelerator(cpu=True, gradient_accumulation_steps=2).prepare(plain())
    fed, _ = train(recorded(tmp_path), after_batch=lambda _: next(iter(validation)))
    assert_recorded(tmp_path / "run", fed)
    assert_whole_epochs(tmp_path / "run", 3)


def test_load_state_resumes_exactly(tmp_path):
    fed, weights = train(recorded(tmp_path, num_workers=2), save_to=tmp_path)
    assert_whole_epochs(tmp_path / "run", 3)
    for name, step in ("batch-2", 1), ("batch-13", 7), ("epoch-0", 7), ("batch-19", 10), ("epoch-2", 21):
        assert train(recorded(tmp_path), resume=tmp_path / name) == (since(fed, step), weights)
        behind = ledger.open(tmp_path / "run", checkpoint=tmp_path / name)
        assert (behind.attempt, behind.steps) == (0, range(step))
        if step < 21:
            assert_recorded(tmp_path / "run", fed)


@pytest.mark.parametrize("batches", [1, 14, 18])
def test_a_state_saved_inside_a_step_repeats_that_step(tmp_path, batches):
    fed, _ = train(recorded(tmp_path), save_to=tmp_path)
    step = fed[batches].step
    resumed, _ = train(recorded(tmp_path), resume=tmp_path / f"batch-{batches}")
    assert [one[:2] for one in resumed] == [one[:2] for one in since(fed, step)]
    assert_recorded(tmp_path / "run", before(fed, step) + resumed)


def leave_at_fifth(fed):
    return [one.step for one in fed[-2:]] in ([1, 2], [2])


@pytest.mark.parametrize("settings", [{"syncs": False}, {"after_batch": leave_at_fifth}], ids=["no sync", "break"])
def test_a_step_that_spans_two_epochs_is_one_step_and_resumes_exactly(tmp_path, settings):
    settings, step = settings | {"dropout": 0}, 6 if "syncs" in settings else 2
    fed, weights = train(recorded(tmp_path), save_to=tmp_path, **settings)
    assert_recorded(tmp_path / "run", fed)
    assert ledger.open(tmp_path / "run").batches(step=step)["epoch"].to_pylist() == [0, 1]
    assert train(ledger.replay(plain(), tmp_path / "run"), **settings) == (fed, weights)
    for name, first in (f"batch-{2 * step + 2}", step + 1), ("epoch-0", step), (f"batch-{2 * step + 1}", step):
        assert train(recorded(tmp_path), resume=tmp_path / name, **settings) == (since(fed, first), weights)
        assert_recorded(tmp_path / "run", fed)


@pytest.mark.parametrize(("ours", "theirs"), [(None, 3), (2, 3), (None, 1)])
def test_the_steps_are_the_optimizers_whoever_accumulates(tmp_path, ours, theirs):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=theirs)
    adam, steps = torch.optim.Adam([weight := torch.nn.Parameter(torch.ones(3))]), []
    optimizer = accelerator.prepare(adam)
    with prepare(accelerator, recorded(tmp_path, ours)) as loader:
        for number, batch in enumerate(loader, 1):
            steps.append(oracle.steps_taken(adam))
            with accelerator.accumulate():
                accelerator.backward((weight * batch[0]).sum())
                if theirs > 1 or number % 3 == 0:
                    optimizer.step()
    run = ledger.open(tmp_path / "run")
    assert run.batches()["step"].to_pylist() == steps == [number // 3 for number in range(13)]
    assert [attempt.accumulate for attempt in run.attempts] == [theirs]


def test_a_replay_from_the_start_and_from_a_checkpoint(tmp_path):
    fed, weights = train(recorded(tmp_path), save_to=tmp_path)
    assert train(ledger.replay(plain(), tmp_path / "run")) == (fed, weights)
    replay = ledger.replay(plain(), tmp_path / "run", start=10)
    assert train(replay, resume=tmp_path / "batch-19") == (since(fed, 10), weights)


def test_a_peek_forever_and_a_validation_pass_inside_a_step(tmp_path):
    accelerator, synced = Accelerator(cpu=True, gradient_accumulation_steps=2), []
    validation = prepare(accelerator, recorded(tmp_path / "validation"))
    with prepare(accelerator, recorded(tmp_path)) as loader, validation:
        first = next(iter(loader))
        for number, batch in zip(range(15), loader.forever(), strict=False):
            assert number or batch[2].tolist() == first[2].tolist()
            with accelerator.accumulate():
                synced.append(accelerator.sync_gradients)
            if number == 4:
                assert len(list(validation)) == len(validation) == 13
    assert synced == [False, True] * 6 + [True, False, True]
    assert ledger.open(tmp_path / "run").batches()["step"].to_pylist() == [sum(synced[:at]) for at in range(15)]
    assert not accelerator.gradient_state.in_dataloader


class Failing(list):
    def __getitem__(self, index):
        if index == 5:
            raise OSError("a bad file")
        return index


def test_loading_ahead_changes_neither_a_failure_nor_a_skip(tmp_path):
    with prepare(Accelerator(cpu=True), ledger.record(DataLoader(Failing(range(14)), 2), tmp_path)) as loader:
        with pytest.raises(ledger.LedgerError, match=r"indices \[4, 5\]"):
            list(loader)
        assert loader.step == 2
        fed = []
        for batch in loader:
            fed.append(batch.tolist())
            if len(fed) == 1:
                loader.skip(2)
    assert fed == [[0, 1], [6, 7], [8, 9], [10, 11], [12, 13]]


def test_a_sampler_without_a_length_ends_its_epoch_for_accumulate(tmp_path):
    class Unsized:
        def __iter__(self):
            return iter(range(8))

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    with prepare(accelerator, ledger.record(DataLoader(range(8), 2, sampler=Unsized()), tmp_path)) as loader:
        assert [accelerator.gradient_state.end_of_dataloader for _ in loader] == [False, False, False, True]


def seeded_apart(rank, folder):
    """Accelerate gives a sampler that has a generator rank 0's. For another, its ranks' parts would overlap."""

    def go(name, state=None, stop=None, records=True, **order):
        accelerator, fed = Accelerator(cpu=True), []
        torch.manual_seed(rank + 10 * bool(state))
        loader = DataLoader(range(37), 4, **order)
        loader = (
            prepare(accelerator, ledger.record(loader, folder / name, seeding="off", seed=0))
            if records
            else (accelerator.prepare(loader))
        )
        if state:
            loader.load_state_dict(state)
        for _ in range(loader.epoch if records else 0, 2):
            for batch in loader:
                fed.append(batch.tolist())
                if len(fed) == stop:
                    with loader:
                        return fed, loader.state_dict()
        getattr(loader, "close", int)()
        return fed, None

    theirs, _ = go("", records=False, shuffle=True)
    first, state = go("shuffle", stop=7, shuffle=True)
    assert first + go("shuffle", state, shuffle=True)[0] == theirs
    go("own", go("own", stop=7, sampler=Shuffling())[1], sampler=Shuffling())


def test_with_seeding_off_ranks_that_are_seeded_apart_share_one_order_and_resume(tmp_path, launch):
    launch(2, seeded_apart, tmp_path)
    for name in "shuffle", "own":
        assert_whole_epochs(tmp_path / name, 2, 37)


def test_a_dataset_hears_its_epoch(tmp_path):
    heard = []
    with prepare(Accelerator(cpu=True), recorded(tmp_path, accumulate=1)) as loader:
        loader.dataset.set_epoch = heard.append
        next(iter(loader))
        for _ in range(2):
            list(loader)
    assert heard == [0, 0, 1]


def test_batches_are_moved_to_the_device(tmp_path, monkeypatch):
    accelerator = Accelerator(cpu=True)
    monkeypatch.setattr(accelerator.state, "device", torch.device("meta"))
    with prepare(accelerator, recorded(tmp_path, accumulate=1)) as loader:
        assert all(part.is_meta for part in next(iter(loader)))


def test_what_cannot_be_exact_is_refused(tmp_path):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    with pytest.raises(ledger.LedgerError, match="not a DataLoader"):
        prepare(accelerator, plain())
    with recorded(tmp_path) as loader:
        with pytest.raises(ledger.LedgerError, match=r"accelerator\.prepare\(loader\)"):
            list(accelerator.prepare(loader))
        prepared = prepare(accelerator, loader)
        with pytest.raises(ledger.LedgerError, match="skip_first_batches"):
            accelerator.skip_first_batches(prepared, 2)
        with pytest.raises(ledger.LedgerError, match="nothing may read ahead"):
            prepared.track(prepared)
        batches = iter(prepared)
        next(batches)
        for _ in range(3):
            with accelerator.accumulate():
                pass
        with pytest.raises(ledger.LedgerError, match=r"3 times for one batch.*once for each batch"):
            next(batches)
        with pytest.raises(ledger.LedgerError, match="split_batches"):
            prepare(Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(True)), loader)
    fed, weights = train(recorded(tmp_path))  # the usual loop follows each of those remedies
    assert_recorded(tmp_path / "run", fed)
    with pytest.raises(ledger.LedgerError, match=r"gradient_accumulation_steps is 3.*Set it to 2"):
        prepare(Accelerator(cpu=True, gradient_accumulation_steps=3), ledger.replay(plain(), tmp_path / "run"))
    assert train(ledger.replay(plain(), tmp_path / "run")) == (fed, weights)


def on_two_ranks(rank, folder):
    oracle.as_launched(rank, 2)
    fed, weights = train(recorded(folder, num_workers=2), save_to=folder)
    for name, step in ("batch-11", 6), ("batch-7", 4), ("epoch-0", 4):
        assert train(recorded(folder, num_workers=1), resume=folder / name) == (since(fed, step), weights)
    assert train(ledger.replay(plain(), folder / "run")) == (fed, weights)
    with recorded(folder / "mistake") as loader, pytest.raises(ledger.LedgerError, match="taken apart"):
        list(Accelerator(cpu=True).prepare(loader))
    (folder / f"rank-{rank}").write_bytes(pickle.dumps((fed, weights)))

    def kill(fed):
        if len(fed) == 12:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    train(recorded(folder / "killed"), save_to=folder / "killed", after_batch=kill)


def test_two_ranks_resume_replay_and_go_on_as_one_after_a_kill(tmp_path):
    assert run_ranks(2, on_two_ranks, tmp_path, may_die=True, deadline=240) == [None, None]
    ranks = [pickle.loads((tmp_path / f"rank-{rank}").read_bytes()) for rank in range(2)]
    assert ranks[0][1] == ranks[1][1]
    for rank, (fed, _) in enumerate(ranks):
        assert_recorded(tmp_path / "run", fed, rank)
    with pytest.warns(ledger.LedgerWarning, match="An epoch had 4 steps, and now has 7"):
        shrunk, _ = train(recorded(tmp_path / "killed"), resume=tmp_path / "killed/batch-9")
    assert_recorded(tmp_path / "killed/run", before(ranks[0][0], 5) + shrunk)
    for folder in tmp_path, tmp_path / "killed":
        assert_whole_epochs(folder / "run", 3)


def test_the_docs_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        oracle.run_page("frameworks.md", "Accelerate")
    assert_whole_epochs("runs/accelerate", 2, 96)
    assert ledger.open("runs/accelerate").batches()["attempt"].to_pylist() == [0] * 40 + [1] * 8


def retried(folder, resume):
    accelerator, fed = Accelerator(cpu=True), []

    @find_executable_batch_size(starting_batch_size=6)
    def attempt(batch_size):
        accelerator.free_memory()
        loader = prepare(accelerator, recorded(folder, accumulate=1, batch_size=batch_size))
        if resume:
            accelerator.load_state(folder / "checkpoint")
        for batch in loader:
            if batch_size > 4:
                raise RuntimeError("CUDA out of memory.")
            fed.append(batch[2].tolist())
            if len(fed) == 3 and not resume:
                accelerator.save_state(folder / "checkpoint")
                break
        loader.close()

    attempt()
    return fed


def test_a_restart_after_find_executable_batch_size(tmp_path):
    fed = retried(tmp_path, resume=False)
    with new_step_count_expected():
        fed += retried(tmp_path, resume=True)
    assert ledger.open(tmp_path / "run").batches()["indices"].to_pylist() == fed
    assert_whole_epochs(tmp_path / "run", 1)


def beside_plain_accelerate(rank, folder):
    oracle.as_launched(rank, 2)
    own = torch.randperm(oracle.SIZE, generator=torch.Generator().manual_seed(0)).tolist()
    for name, order in ("seedable", {"shuffle": True}), ("own", {"sampler": own}):
        accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, data_seed=9)
        )
        set_seed(0)
        theirs = accelerator.prepare(DataLoader(range(oracle.SIZE), 4, **order))
        batches = [(batch.tolist(), torch.rand(()).item()) for _ in range(3) for batch in theirs]
        accelerator.free_memory()
        accelerator.save_state(folder / "plain")
        accelerator.wait_for_everyone()

        loader = ledger.record(DataLoader(range(oracle.SIZE), 4, **order), folder / name, shard=True)
        next(iter(loader))  # a look at the data, before Accelerate has a say
        with prepare(accelerator, loader) as ours:
            set_seed(0)
            assert [(batch.tolist(), torch.rand(()).item()) for _ in range(3) for batch in ours] == batches
        assert ledger.open(folder / name).batches(rank=rank)["indices"].to_pylist() == [one for one, _ in batches]

        accelerator = Accelerator(cpu=True, dataloader_config=accelerator.dataloader_config)
        accelerator.load_state(folder / "plain")
        loader = ledger.record(DataLoader(range(oracle.SIZE), 4, **order), folder / f"joined {name}")
        with prepare(accelerator, loader) as ours:
            ours.start_at(1, 2, 6)
            assert [batch.tolist() for _ in range(2) for batch in ours] == [one for one, _ in batches[6:]]


def with_data_of_its_own(rank, folder):
    oracle.as_launched(rank, 2)

    def own():
        return ledger.record(plain(), folder / f"rank {rank}", seed=rank, local=True)

    fed, weights = train(own(), save_to=folder)
    assert train(own(), resume=folder / "batch-19") == (since(fed, 10), weights)
    assert_recorded(folder / f"rank {rank}", fed)
    if rank:
        (path := folder / "batch-19/ledger_0_rank_1.json").unlink()
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        with prepare(accelerator, own()), pytest.raises(ledger.LedgerError, match="create that file empty"):
            accelerator.load_state(folder / "batch-19")
        path.touch()
    with warnings.catch_warnings(action="ignore"):  # of the other seed, and the other run
        resumed = [one[:2] for one in train(own(), resume=folder / "batch-19")[0]]
    firsts = [[one[:2] for one in since(fed, 10)]]
    dist.broadcast_object_list(firsts)
    assert resumed == firsts[0]


def test_ranks_with_data_of_their_own_each_resume_from_their_own_state(tmp_path):
    run_ranks(2, with_data_of_its_own, tmp_path, deadline=240)


def with_the_pages_schedule(rank, folder):
    oracle.as_launched(rank, 2)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    with prepare(accelerator, recorded(folder)) as loader:
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(()))], 1.0)
        total = 2 * -(-len(loader) // 2) * accelerator.num_processes  # two epochs, of two batches to a step
        _, scheduler = accelerator.prepare(
            optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: at / total)
        )
        for _ in range(2):
            for _ in loader:
                with accelerator.accumulate():
                    scheduler.step()
        return scheduler.get_last_lr()


def test_the_pages_schedule_ends_with_the_run(tmp_path):
    assert run_ranks(2, with_the_pages_schedule, tmp_path) == [[1.0], [1.0]]


def test_two_ranks_have_plain_accelerates_batches_and_draws_and_join_its_job(tmp_path):
    run_ranks(2, beside_plain_accelerate, tmp_path, deadline=240)
    assert_whole_epochs(tmp_path / "seedable", 3)
    assert ledger.open(tmp_path / "joined own").coverage()["missed"].to_pylist() == [0, 0]
