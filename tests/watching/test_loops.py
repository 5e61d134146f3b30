"""Which batch a watched loop trains on, in which step, and under which loader's name."""

import copy
import gc
import itertools
import json
import math
import tempfile
import threading
import weakref
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler

import ledger
from tests.helpers import trained_loops
from tests.helpers.trainer_jobs import wait_for
from tests.helpers.watched_jobs import (
    Augmented,
    AugmentedStream,
    Net,
    Watch,
    assert_recorded,
    both_ways,
    learn,
    loader_of,
    trained,
    values_of,
)


def any_loop(rank, loop):
    return trained_loops.launch(rank, loop, None)[0]


@settings(max_examples=80)
@given(loop=trained_loops.loops().filter(lambda loop: not loop.is_stream))
def test_any_loop_is_recorded_by_what_its_model_was_fed(launch, loop):
    with tempfile.TemporaryDirectory() as folder:
        [had] = Watch(launch)(run := Path(folder), 1, any_loop, loop)
        rows = ledger.open(run).batches().to_pylist()
        assert [(row["step"], row["indices"], row["trained"]) for row in rows] == had
        assert [row["epoch"] for row in rows] == [at // loop.batches for at in range(len(had))]
        assert len(values_of(ledger.open(run), "time")) == len(had)
        assert ledger.open(run).verify() == []


def new_net():
    net = Net()
    return net, net.optimizer()


def built_for_each_epoch(rank):
    net, optimizer = new_net()
    for _ in range(3):
        for phase, size in ("train", 26), ("validation", 7):
            for batch in DataLoader(Augmented(size), 3, shuffle=phase == "train"):
                learn(net, optimizer, batch) if phase == "train" else None
    return net.fed


def test_a_loader_that_is_built_anew_for_each_epoch_stays_one(watch, run):
    assert_recorded(run, watch(run, 1, built_for_each_epoch))
    assert ledger.open(run).loaders == ["train", "Augmented-7"]
    for name in ledger.open(run).loaders:
        assert len(ledger.open(run, loader=name).attempts) == 1
        assert ledger.open(run, loader=name).coverage()["epoch"].to_pylist() == [0, 1, 2]


def growing(rank, is_built_first):
    (net, optimizer), loaders = new_net(), (loader_of(Augmented(size)) for size in (10, 20, 14))
    for loader in list(loaders) * 2 if is_built_first else loaders:
        for batch in loader:
            learn(net, optimizer, batch)
    return net.fed


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("is_built_first", [False, True])
def test_loaders_that_train_one_model_in_turn_make_one_history(watch, run, ranks, is_built_first):
    assert_recorded(run, watch(run, ranks, growing, is_built_first))
    epochs = ledger.open(run).coverage().to_pylist()
    assert [(row["epoch"], row["seen"]) for row in epochs] == list(enumerate([10, 20, 14] * (1 + is_built_first)))
    assert "Augmented of 20 in place of a Augmented of 10" in ledger.open(run).attempts[1].change


def folds(rank, starts):
    data, fed = Augmented(24), []
    for start in starts:
        net, optimizer = new_net()
        for batch in DataLoader(Subset(data, range(start, 24, 2)), 4, shuffle=True):
            learn(net, optimizer, batch)
        fed.append([(step, [index // 2 for index in indices]) for step, indices in net.fed])
    return fed


@pytest.mark.parametrize("starts", [(0, 1), (0, 0)], ids=["folds", "seeds"])
def test_a_new_model_begins_a_new_history(watch, run, starts):
    [fed] = watch(run, 1, folds, starts)
    for recorded in both_ways(run):
        assert [(attempt.parent, attempt.steps) for attempt in recorded.attempts] == [(None, range(3))] * 2
        assert [trained(ledger.open(run, attempt=0)), trained(recorded)] == fed


def split_by_samplers(rank):
    (net, optimizer), data = new_net(), Augmented(26)
    loader = DataLoader(data, 4, sampler=SubsetRandomSampler(range(20)))
    for _ in range(2):
        for batch in loader:
            learn(net, optimizer, batch)
        list(DataLoader(data, 4, sampler=SubsetRandomSampler(range(20, 26))))
    return net.fed


def test_two_samplers_over_one_dataset_are_two_loaders(watch, run):
    assert_recorded(run, watch(run, 1, split_by_samplers))
    assert ledger.open(run, loader="Augmented-26").seen().tolist() == [0] * 20 + [2] * 6


def side_by_side(rank, is_one_loader):
    (net, optimizer), first = new_net(), loader_of(Augmented(24), 8)
    for _ in range(2):
        for own, other in zip(first, first if is_one_loader else loader_of(Augmented(40), 8), strict=False):
            (net(*own) + net(*other)).backward()
            optimizer.step()
    return net.fed


def test_loaders_that_are_trained_on_side_by_side_have_a_name_each(watch, run):
    [fed] = watch(run, 1, side_by_side, False)
    assert_recorded(run, [fed[::2]])
    assert trained(ledger.open(run, loader="train-2")) == fed[1::2]


def with_second_batch_first(fed):
    return [entry for own, other in zip(fed[::2], fed[1::2], strict=True) for entry in (other, own)]


def test_two_iterators_over_one_loader(watch, run):
    [fed] = watch(run, 1, side_by_side, True)
    assert_recorded(run, [with_second_batch_first(fed)])


def with_looks(rank, how):
    (net, optimizer), loader = (
        new_net(),
        loader_of(Augmented(3000 if how == "statistics" else 24), 2 if how == "statistics" else 8),
    )
    if how == "statistics":
        list(loader)
    kept = iter(loader)
    next(kept)
    for _ in range(2):
        for batch in itertools.islice(loader, 4):
            if how == "a second batch":
                (net(*batch) + net(*next(iter(loader)))).backward()
                optimizer.step()
                continue
            if how == "a peek that is kept":
                next(kept := iter(loader))
            learn(net, optimizer, batch)
        if how == "statistics":
            list(loader)
    return net.fed


@pytest.mark.parametrize("how", ["statistics", "a second batch", "a peek that is kept", "none"])
def test_looks_at_the_data_are_no_steps_and_no_epochs(watch, run, how):
    [fed] = watch(run, 1, with_looks, how)
    assert_recorded(run, [with_second_batch_first(fed) if how == "a second batch" else fed])
    rows = ledger.open(run).batches().to_pylist()
    assert len(rows) == len(fed) == len(values_of(ledger.open(run), "wait"))
    assert sorted({row["epoch"] for row in rows}) == [0, 1]


def to_a_device(batches):
    """As Accelerate's loader on a GPU: the loop gets a copy of one batch, and only the next is still held."""
    batches = iter(batches)
    present = next(batches)
    for coming in batches:
        present = [part.clone() for part in present]
        yield present
        present = coming
    yield [part.clone() for part in present]


def leaving_no_trace(rank, accumulate):
    """As where a frozen encoder comes first, the graph has nothing of the batch."""
    (net, optimizer), loader = new_net(), loader_of(Augmented(48))
    for _ in range(2):
        batches = to_a_device(loader)
        while group := list(itertools.islice(batches, accumulate)):
            for x, y, index in group:
                net(x + torch.randn_like(x), y + 1, index).backward()
            optimizer.step()
    return net.fed


@pytest.mark.parametrize("accumulate", [1, 2, 4])
def test_a_prefetcher_whose_batches_leave_no_trace(watch, run, accumulate):
    assert_recorded(run, watch(run, 1, leaving_no_trace, accumulate))


def an_iterator_for_each_step(rank):
    (net, optimizer), loader = new_net(), loader_of()
    for _ in range(5):
        learn(net, optimizer, next(iter(loader)))
    return net.fed


def test_an_iterator_for_each_step(watch, run):
    assert_recorded(run, watch(run, 1, an_iterator_for_each_step))


def second_stage(rank):
    (net, optimizer), first, second = new_net(), loader_of(), loader_of(Augmented(12))
    for loader in first, second:
        for batch in loader:
            learn(net, optimizer, batch)
            list(second) if net.steps == 3 else None
    return net.fed


def test_a_loader_that_was_evaluated_on_and_is_trained_on_later(watch, run):
    assert_recorded(run, watch(run, 1, second_stage))
    assert ledger.open(run, loader="Augmented-12").seen().tolist() == [1] * 12


def on_rank_1_alone(rank):
    (net, optimizer), loader = new_net(), loader_of()
    for batch in itertools.islice(loader, 2 + 2 * rank):
        learn(net, optimizer, batch)
    if rank:
        list(DataLoader(Augmented(7), 4))
    return net.fed


def test_ranks_need_not_keep_step_or_use_the_same_loaders(watch, run):
    assert_recorded(run, watch(run, 2, on_rank_1_alone))
    alone = ledger.open(run, loader="Augmented-7")
    assert (alone.batches()["rank"].to_pylist(), alone.verify()) == ([1, 1], [])


def with_own_parts(rank):
    net, optimizer = new_net()
    for batch in DataLoader(Augmented(8 + 4 * rank), 4):
        learn(net, optimizer, batch)
    return net.fed


def test_ranks_with_datasets_of_their_own(watch, run):
    assert_recorded(run, watch(run, 2, with_own_parts))
    assert ledger.open(run).coverage().select(["seen", "repeated"]).to_pylist() == [{"seen": 20, "repeated": 0}]


def with_values(rank):
    (net, optimizer), norms = new_net(), []
    scaler, schedule = (
        torch.amp.GradScaler("cpu", 8.0, growth_interval=2),
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
    )
    for batch in loader_of():
        optimizer.zero_grad()
        scaler.scale(net(*batch)).backward()
        scaler.unscale_(optimizer)
        norms.append(torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0).item())
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    return net.losses, norms


def test_the_values_that_the_job_computes(watch, run):
    [(losses, norms)], recorded = watch(run, 1, with_values), ledger.open(run)
    assert (values_of(recorded, "loss"), values_of(recorded, "grad_norm")) == (losses, norms)
    assert values_of(recorded, "lr") == [0.01 * 0.5**step for step in range(9)]
    assert all(0 < wait < 60 for wait in values_of(recorded, "wait"))
    times = values_of(recorded, "time")
    assert (len(times), times) == (9, sorted(times))
    assert math.isclose(times[0], (run / "loose").stat().st_mtime, abs_tol=120)


def gan(rank):
    nets = [new_net(), new_net()]
    for batch in loader_of():
        for net, optimizer in nets:
            learn(net, optimizer, batch)
    return nets[0][0].fed, [net.losses for net, _ in nets]


def test_two_models_on_each_batch(watch, run):
    [(fed, losses)] = watch(run, 1, gan)
    assert_recorded(run, [fed])
    assert [values_of(ledger.open(run), name) for name in ("loss", "loss_2")] == losses


class Anything(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, item):
        return torch.zeros(1)


ITEMS = {
    "a list for each batch": ({"batch_size": None, "sampler": [[1, 2], [3]]}, [[1, 2], [3]], None),
    "a tensor for each batch": ({"batch_size": None, "sampler": [torch.tensor([4, 2])]}, [[4, 2]], None),
    "a slice for each batch": ({"batch_size": None, "sampler": [slice(2, 5)]}, [[2, 3, 4]], None),
    "an empty batch": ({"batch_sampler": [[], [1], [], [2]], "collate_fn": list}, [[], [1], [], [2]], None),
    "an index of pandas": ({"batch_sampler": [pd.Index([4, 2]), pd.Series([1])]}, [[4, 2], [1]], None),
    "no batches": ({"batch_size": None, "sampler": [7, 3]}, [[7], [3]], None),
    "indices that go round": ({"batch_size": 2, "sampler": [8, -1, 10, 13]}, [[8, 9], [0, 3]], None),
    "the ids of a table": ({"batch_size": 2, "sampler": [100, 110]}, [[0, 1]], [["100", "110"]]),
    "a size or an index": ({"batch_sampler": [[(8, 5)], [(4, 2)]]}, [[0], [1]], [["8,5"], ["4,2"]]),
    "sizes and indices": ({"batch_sampler": [[(8, 8, 5), (8, 8, 1)], [(4, 4, 2)]]}, [[5, 1], [2]], None),
    "names": ({"batch_size": 2, "sampler": ["a.png", "b.png"]}, [[0, 1]], [["a.png", "b.png"]]),
    "the samples themselves": ({"batch_size": 2, "sampler": ["a private text", "and another"]}, [[0, 1]], None),
}


def with_items(rank, name):
    list(DataLoader(Anything(), **ITEMS[name][0]))


@pytest.mark.parametrize("name", ITEMS)
def test_whatever_a_sampler_gives(watch, run, name):
    watch(run, 1, with_items, name)
    assert not any(b"private" in path.read_bytes() for path in run.rglob("*") if path.is_file())
    for recorded in both_ways(run):
        rows = recorded.batches().to_pydict()
        assert (rows["indices"], rows.get("keys")) == ITEMS[name][1:]
        assert recorded.verify() == []
        assert len(recorded.coverage()) == 1


class Files(Augmented):
    def __init__(self):
        super().__init__(6)
        self.samples = [(f"/data/{index}.png", 0) for index in range(6)]


def over_files(rank):
    net, optimizer = new_net()
    for batch in DataLoader(Files(), 3):
        learn(net, optimizer, batch)


def test_the_paths_of_a_folder_of_images_are_its_keys(watch, run):
    watch(run, 1, over_files)
    *_, recorded = both_ways(run)
    assert recorded.find("/data/4.png")["step"].to_pylist() == [1]


def over_stream(rank):
    return [batch["id"].tolist() for batch in DataLoader(AugmentedStream(), 5, num_workers=2)]


def test_a_field_can_give_the_keys(watch, run):
    [had] = watch(run, 1, over_stream, key_of="id")
    assert [list(map(int, keys)) for keys in ledger.open(run).batches()["keys"].to_pylist()] == had


class Failing(Augmented):
    def __getitem__(self, index):
        if index == 4:
            raise KeyError("the job's own")
        return super().__getitem__(index)


def passing_over_errors(rank, workers):
    (net, optimizer), batches = new_net(), iter(DataLoader(Failing(12), 3, num_workers=workers))
    while True:
        try:
            learn(net, optimizer, next(batches))
        except KeyError:
            continue
        except StopIteration:
            return net.fed


@pytest.mark.parametrize("workers", [0, 2])
def test_a_batch_that_fails_to_load_is_the_jobs_own_error(watch, run, workers):
    [fed] = watch(run, 1, passing_over_errors, workers)
    assert len(fed) == 3
    assert_recorded(run, [fed])


def on_threads(rank):
    def trial(size):
        nets[size], optimizer = new_net()
        for batch in DataLoader(Augmented(size), 2):
            meeting.wait(30)
            learn(nets[size], optimizer, batch)

    nets, meeting = {}, threading.Barrier(2)
    threads = [threading.Thread(target=trial, args=(size,)) for size in (19, 20)]
    [thread.start() for thread in threads]
    [thread.join(60) for thread in threads]
    return [net.fed for net in nets.values()]


def test_jobs_on_threads_keep_their_own_steps(watch, run):
    [fed] = watch(run, 1, on_threads)
    assert sorted(trained(ledger.open(run, loader=name)) for name in ("train", "train-2")) == sorted(fed)


class Closing(IterableDataset):
    def __init__(self, events):
        self.events = events

    def __iter__(self):
        try:
            yield from itertools.count()
        finally:
            self.events.append("closed")


def letting_go(rank):
    gc.disable()
    events, loader = [], DataLoader(Files(), 2, num_workers=1, persistent_workers=True)
    next(iter(DataLoader(Closing(events))))
    next(batches := iter(loader))
    alive = [weakref.ref(value) for value in (loader, loader.dataset, batches)]
    del loader, batches
    return events, [reference() for reference in alive]


def test_nothing_of_the_jobs_lives_longer(watch, run):
    assert watch(run, 1, letting_go) == [(["closed"], [None] * 3)]


def with_record(rank, path):
    net, optimizer = new_net()
    with ledger.record(loader_of(num_workers=1), path) as loader:
        for batch in loader:
            learn(net, optimizer, batch)
    sampler = ledger.LedgerSampler(torch.utils.data.SequentialSampler(range(9)), path.with_name("sampled"), 3)
    list(sampler.track(DataLoader(range(9), batch_sampler=sampler)))
    sampler.close()
    list(DataLoader(Augmented(7), 4))
    return net.fed


def test_a_loader_of_record_is_recorded_once(watch, run, tmp_path):
    [fed] = watch(run, 1, with_record, tmp_path / "own")
    assert trained(ledger.open(tmp_path / "own")) == fed
    assert ledger.open(run).loaders == ["Augmented-7"]


def recording_to(rank, path):
    list(DataLoader(Augmented(7), 4))
    net, optimizer = new_net()
    for batch in DataLoader(Augmented(9), 4):
        learn(net, optimizer, batch)
    wait_for((path / "attempts").exists, "the agent to take the run")
    with ledger.record(loader_of(), path) as loader:
        return [batch[2].tolist() for batch in loader]


def test_record_may_have_the_same_path(watch, run):
    [had] = watch(run, 1, recording_to, run, agent=True)
    assert ledger.open(run, loader="recorded").batches()["indices"].to_pylist() == had
    assert ledger.open(run, loader="Augmented-7").steps == range(2)
    assert ledger.open(run).verify() == []


def test_a_loader_is_chosen_by_its_name(watch, run, command):
    watch(run, 1, built_for_each_epoch)
    assert "Augmented-7 Augmented 7 SequentialSampler 1 0 to 8" in command("summary", run).lines
    assert command("step", run, 2, "--loader", "Augmented-7", "--json").json["batches"][0]["indices"] == [6]
    assert (
        "no loader named 'val'. Its loaders are train, Augmented-7."
        in command("step", run, 0, "--loader", "val", status=2).err
    )
    with pytest.raises(ledger.LedgerError, match="is of the loader train, not of Augmented-7"):
        ledger.open(run, attempt=0, loader="Augmented-7")


def test_no_batch_of_a_validation_counts_as_trained_on(watch, run, command):
    watch(run, 1, built_for_each_epoch)
    assert ledger.open(run, loader="Augmented-7").batches()["trained"].to_pylist() == [False] * 9
    assert command("step", run, 0, "--loader", "Augmented-7", "--json").json["batches"][0]["trained"] is False


class Wrapping(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()


def with_wrapped_optimizer(rank):
    net, inner = new_net()
    optimizer = Wrapping(inner)
    for batch in loader_of():
        learn(net, optimizer, batch)
    return net.fed


def test_an_optimizer_that_wraps_another_has_one_learning_rate(watch, run):
    assert_recorded(run, watch(run, 1, with_wrapped_optimizer))
    assert (values_of(ledger.open(run), "lr"), values_of(ledger.open(run), "lr_2")) == ([0.01] * 9, [])


def evaluating_with_gradients(rank, folder, is_first):
    (net, optimizer), validation = new_net(), DataLoader(Augmented(7), 3)
    for phase in ["attack", "train"] * 3 if is_first else ["train", "attack"] * 3:
        net.train(phase == "train")
        for batch in loader_of() if phase == "train" else validation:
            learn(net, optimizer, batch) if phase == "train" else net(*batch).backward()
        if net.steps:
            torch.save(net.state_dict(), folder / "last")
    return net.fed


@pytest.mark.parametrize("is_first", [False, True])
def test_backward_passes_without_a_step_are_no_training(watch, run, tmp_path, is_first):
    assert_recorded(run, watch(run, 1, evaluating_with_gradients, tmp_path, is_first))
    assert ledger.open(run).loaders == ["train", "Augmented-7"]
    assert ledger.open(run, loader="Augmented-7").steps == range(9)


def unchanging():
    return DataLoader([Augmented()[index] for index in range(12)], 4)


def as_in_ignite(rank):
    """It meets the end of a pass only as the next epoch begins, after an evaluation on the same loader."""
    (net, optimizer), loader = new_net(), unchanging()
    batches = iter(loader)
    for _ in range(3):
        for _ in range(3):
            learn(net, optimizer, next(batches, None) or next(batches := iter(loader)))
        evaluation = iter(loader)
        list(itertools.islice(evaluation, 3))
    return net.fed


def keeping_a_peek(rank):
    (net, optimizer), loader = new_net(), unchanging()
    next(peek := iter(loader))
    for _ in range(2):
        for batch in loader:
            learn(net, optimizer, batch)
    del peek
    return net.fed


@pytest.mark.parametrize("loop", [as_in_ignite, keeping_a_peek])
def test_a_look_at_the_very_batches_that_are_trained_on_next(watch, run, loop):
    assert_recorded(run, watch(run, 1, loop))


def probing_the_memory(rank):
    net, optimizer = new_net()
    net.eval()
    for batch in itertools.islice(DataLoader(Augmented(20), 4), 2):
        net(*batch).backward()
    net.train()
    for batch in loader_of():
        learn(net, optimizer, batch)
    return net.fed


def test_a_probe_without_a_step_is_not_the_training(watch, run):
    assert_recorded(run, watch(run, 1, probing_the_memory))
    assert ledger.open(run).loaders == ["train", "Augmented-20"]


def evaluating_on_two_sets(rank):
    net = Net()
    optimizer = net.optimizer()
    for _ in range(3):
        for batch in loader_of():
            learn(net, optimizer, batch)
        for size in 6, 10:
            list(DataLoader(Augmented(size), 4))


def test_loaders_that_one_line_builds_over_two_datasets_stay_apart(watch, run):
    watch(run, 1, evaluating_on_two_sets)
    seen = {name: ledger.open(run, loader=name).coverage()["seen"].to_pylist() for name in ledger.open(run).loaders}
    assert seen == {"train": [26] * 3, "Augmented-6": [6] * 3, "Augmented-10": [10] * 3}


def taking_a_steps_batches_at_once(rank, size):
    frozen, layer, losses = torch.nn.Embedding(48, 4).requires_grad_(False), torch.nn.Linear(4, 1), []
    optimizer, batches = torch.optim.SGD(layer.parameters(), 0.1), iter(DataLoader(torch.arange(48), 2))
    for _ in range(24 // size):
        for batch in [next(batches) for _ in range(size)]:
            (loss := layer(frozen(batch)).sum()).backward()
            losses.append(loss.item())
        optimizer.step()
    return losses


@pytest.mark.parametrize("size", [2, 6])
def test_each_batch_of_the_first_step_has_its_own_loss_though_no_graph_shows_it(watch, run, size):
    [losses] = watch(run, 1, taking_a_steps_batches_at_once, size)
    rows = [row for row in ledger.open(run).metrics().to_pylist() if row["name"].startswith("loss")]
    assert [(row["batch"], row["name"], row["value"]) for row in rows] == [
        (at, "loss", x) for at, x in enumerate(losses)
    ]


def with_two_loaders(rank, is_built_anew, has_generator):
    nets, fed, datasets = [Net(), torch.nn.Linear(4, 4)], [[], []], [Augmented(24), Augmented(24)]
    optimizers, loaders = [torch.optim.SGD(net.parameters(), 0.01) for net in nets], []
    for _ in range(3):
        if is_built_anew or not loaders:
            loaders = [DataLoader(copy.copy(data), 4, shuffle=True) for data in datasets]
        for batches in zip(*loaders, strict=True):
            if has_generator:
                nets[1](torch.randn(4, 4)).sum().backward()
                optimizers[1].step()
            sum(nets[0](*batch) for batch in batches).backward()
            optimizers[0].step()
            for own, batch in zip(fed, batches, strict=True):
                own.append((len(own), batch[2].tolist()))
    return fed


@pytest.mark.parametrize(("is_built_anew", "has_generator"), [(False, False), (True, False), (False, True)])
def test_two_loaders_that_one_line_builds_alike_are_both_recorded(watch, run, is_built_anew, has_generator):
    [fed] = watch(run, 1, with_two_loaders, is_built_anew, has_generator)
    assert sorted(trained(ledger.open(run, loader=name)) for name in ("train", "train-2")) == sorted(fed)


def in_two_phases(rank):
    net, batches = Net(), iter(loader_of())
    optimizer, batch = net.optimizer(), next(batches)
    while batch is not None:
        coming = next(batches, None)
        learn(net, optimizer, batch)
        batch = coming
    for batch in loader_of(Augmented(12)):
        learn(net, optimizer, batch)
    return net.losses


def test_the_next_loaders_values_do_not_go_to_one_that_has_read_ahead(watch, run):
    [losses] = watch(run, 1, in_two_phases)
    rows = [row for row in ledger.open(run).metrics().to_pylist() if row["name"].startswith("loss")]
    assert [(row["step"], row["value"]) for row in rows] == list(enumerate(losses))


def with_a_short_first_step(rank):
    net = Net()
    optimizer = net.optimizer()
    for at, batch in enumerate(loader_of()):
        net(*batch).backward()
        optimizer.step() if at % 2 == 0 else None


def test_the_accumulation_is_not_that_of_a_short_first_step(watch, run):
    watch(run, 1, with_a_short_first_step)
    assert ledger.open(run).attempts[0].accumulate == 2


def passing_over_the_last(rank):
    net = Net()
    optimizer = net.optimizer()
    for at, batch in enumerate(loader_of()):
        learn(net, optimizer, batch) if at < 8 else None


def test_a_last_batch_that_is_passed_over_makes_no_step(watch, run, command):
    watch(run, 1, passing_over_the_last)
    summary = command("summary", run, "--json").json
    assert summary["steps"] == summary["attempts"][0]["steps"] == {"start": 0, "stop": 8}
    assert ledger.open(run).batches()["trained"].to_pylist() == [True] * 8 + [False]


def with_three_datasets(rank, checkpoint):
    net = Net()
    optimizer = net.optimizer()
    for length in 12, 18, 24:
        for batch in DataLoader(Subset(Augmented(), range(length)), 3):
            learn(net, optimizer, batch)
    torch.save(net.state_dict(), checkpoint)


def test_an_answer_about_samples_says_that_it_leaves_out_another_datasets_steps(watch, run, command, tmp_path):
    watch(run, 1, with_three_datasets, tmp_path / "last.pt")
    gaps = json.loads(command("attest", run, "--checkpoint", tmp_path / "last.pt").out)["predicate"]["gaps"]
    assert [(gap["first_step"], gap["last_step"]) for gap in gaps] == [(0, 3), (4, 9)]
    opened = ledger.open(run)
    for ask in opened.seen, lambda: opened.find(3), lambda: opened.worst("loss"):
        with pytest.warns(ledger.LedgerWarning, match="leaves out steps before 10.*choose attempt 1"):
            ask()
    with pytest.warns(ledger.LedgerWarning, match="choose attempt 0"):
        assert ledger.open(run, attempt=1).find(3)["step"].to_pylist() == [5]
    assert ledger.open(run, attempt=0).find(3)["step"].to_pylist() == [1]
