"""A watched job that loads a checkpoint goes on from the step at which that was saved, however it keeps its files."""

import gzip
import io
import itertools
import json
import mmap
import os
import pickle
import shutil
import signal
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, DataLoaderConfiguration
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, SequentialSampler, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

import ledger
from tests.helpers.watched_jobs import Augmented, Net, assert_recorded, both_ways, learn, loader_of, set_epoch, trained

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def save_by_renaming(state, path):
    torch.save(state, f"{path}.tmp")
    os.replace(f"{path}.tmp", path)


def save_through_buffer(state, path):
    torch.save(state, buffer := io.BytesIO())
    path.write_bytes(buffer.getvalue())


def save_to_open_file(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


def save_with_gzip(state, path):
    with gzip.open(path, "wb") as file:
        torch.save(state, file)


def load_folder(path):
    dcp.load(state := Net().state_dict(), checkpoint_id=path)
    return state


def load_from_map(path):
    with open(path, "rb") as file:
        return torch.load(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


WAYS = {
    "torch.save": (lambda state, path: torch.save(state, path), lambda path: torch.load(path)),
    "a renamed file": (save_by_renaming, lambda path: torch.load(path, mmap=True)),
    "a buffer": (save_through_buffer, lambda path: torch.load(io.BytesIO(path.read_bytes()))),
    "an open file": (save_to_open_file, lambda path: torch.load(path)),
    "a memory map": (lambda state, path: torch.save(state, path), load_from_map),
    "an object": (
        lambda state, path: torch.save({"trainer": SimpleNamespace(state=state)}, path),
        lambda path: torch.load(path, weights_only=False)["trainer"].state,
    ),
    "safetensors as bytes": (
        lambda state, path: path.write_bytes(safetensors.torch.save(state)),
        lambda path: safetensors.torch.load(path.read_bytes()),
    ),
    "gzip": (save_with_gzip, lambda path: torch.load(gzip.GzipFile(path))),
    "safetensors": (lambda *args: safetensors.torch.save_file(*args), lambda path: safetensors.torch.load_file(path)),
    "a folder": (lambda state, path: dcp.save(state, checkpoint_id=path), load_folder),
    "a folder, in the background": (
        lambda state, path: dcp.async_save(state, checkpoint_id=path).result(),
        load_folder,
    ),
}


def by_epochs(rank, folder, way="torch.save", start=0, stop=3, also=(), dies=False):
    """Rank 0 alone saves and loads a file, after each epoch."""
    (save, load), net, loader = WAYS[way], Net(), loader_of()
    is_its_turn = not rank or "folder" in way
    for other in also:
        load(folder / other)
    if start and is_its_turn:
        net.load_state_dict(load(folder / str(start)))
    model, optimizer = DistributedDataParallel(net) if dist.is_initialized() else net, net.optimizer()
    net.steps = start * len(loader)
    for epoch in range(start, stop):
        set_epoch(loader, epoch)
        for batch in loader:
            learn(model, optimizer, batch)
        if is_its_turn:
            save(net.state_dict(), folder / str(epoch + 1))
    if dies:
        (folder / "fed").write_bytes(pickle.dumps(net.fed))
        os.kill(os.getpid(), signal.SIGKILL)
    return net.fed


def joined(first, second):
    return [[entry for entry in old if entry[0] < new[0][0]] + new for old, new in zip(first, second, strict=True)]


def parents(path):
    return [(attempt.parent, attempt.steps.start) for attempt in ledger.open(path).attempts]


@pytest.mark.parametrize(("way", "ranks"), [*((way, 1) for way in WAYS), ("torch.save", 2), ("a folder", 2)])
def test_a_relaunch_goes_on_from_its_checkpoint(watch, run, tmp_path, way, ranks):
    first = watch(run, ranks, by_epochs, tmp_path, way)
    second = watch(run, ranks, by_epochs, tmp_path, way, 2, 4)
    assert_recorded(run, joined(first, second))
    epochs = ledger.open(run).coverage().to_pylist()
    assert [(row["epoch"], row["seen"], row["finished"]) for row in epochs] == [(at, 26, True) for at in range(4)]
    assert trained(ledger.open(run, attempt=0)) == first[0]
    if way != "gzip":
        assert trained(ledger.open(run, checkpoint=tmp_path / "1")) == first[0][: len(first[0]) // 3]
        assert trained(ledger.open(run, checkpoint=tmp_path / "3")) == joined(first, second)[0][: len(first[0])]


def saving_the_best_again(rank, folder):
    net, loader = Net(), loader_of()
    optimizer = net.optimizer()
    for epoch in range(3):
        for batch in loader:
            learn(net, optimizer, batch)
        torch.save(net.state_dict(), folder / f"epoch-{epoch}")
    net.load_state_dict(torch.load(folder / "epoch-0"))
    torch.save(dict(net.state_dict()), folder / "1")
    torch.save(Net().state_dict(), folder / "average")
    return net.fed


def test_the_best_weights_that_are_saved_again_at_the_end_keep_their_place(watch, run, tmp_path):
    first = watch(run, 1, saving_the_best_again, tmp_path)
    assert trained(ledger.open(run, checkpoint=tmp_path / "1")) == first[0][:9]
    assert trained(ledger.open(run, checkpoint=tmp_path / "average")) == first[0]
    assert_recorded(run, joined(first, watch(run, 1, by_epochs, tmp_path, "torch.save", 1)))


def test_a_relaunch_on_fewer_ranks(watch, run, tmp_path):
    watch(run, 2, by_epochs, tmp_path)
    [fed] = watch(run, 1, by_epochs, tmp_path, "torch.save", 1)
    for recorded in both_ways(run):
        assert trained(recorded)[5:] == [(5 + at, indices) for at, (_, indices) in enumerate(fed)]
        assert recorded.coverage()["seen"].to_pylist() == [26] * 3


def test_a_checkpoint_is_known_after_it_was_moved(watch, run, tmp_path):
    first = watch(run, 1, by_epochs, tmp_path)
    (moved := tmp_path / "moved").mkdir()
    shutil.copy(tmp_path / "1", moved)
    assert_recorded(run, joined(first, watch(run, 1, by_epochs, moved, "torch.save", 1)))


def test_a_checkpoint_of_a_job_that_was_killed_at_once(watch, run, tmp_path):
    watch(run, 1, by_epochs, tmp_path, "torch.save", 0, 2, (), True, killed=True)
    first = [pickle.loads((tmp_path / "fed").read_bytes())]
    assert_recorded(run, joined(first, watch(run, 1, by_epochs, tmp_path, "torch.save", 2)))


@pytest.mark.parametrize(("start", "other"), [(1, "3"), (3, "1")])
def test_of_two_checkpoints_it_goes_on_from_that_whose_weights_it_has(watch, run, tmp_path, start, other):
    first = watch(run, 1, by_epochs, tmp_path)
    assert_recorded(run, joined(first, watch(run, 1, by_epochs, tmp_path, "torch.save", start, 4, [other])))


def test_a_launch_from_other_weights_begins_anew_and_destroys_nothing(watch, run, tmp_path):
    [first] = watch(run, 1, by_epochs, tmp_path)
    torch.save(Net().state_dict(), tmp_path / "pretrained")
    second = watch(run, 1, by_epochs, tmp_path, "torch.save", 0, 1, ["pretrained"])
    assert_recorded(run, second)
    assert parents(run) == [(None, 0), (None, 0)]
    assert trained(ledger.open(run, attempt=0)) == first


def within_an_epoch(rank, folder, how, resumes):
    net, loader = Net(), loader_of(kind=StatefulDataLoader) if how == "state" else loader_of()
    optimizer, done = net.optimizer(), 0
    if resumes:
        state = torch.load(folder / "13")
        net.load_state_dict(state["model"])
        net.steps, done = 13, 4
        if how == "state":
            loader.load_state_dict(state["data"])
    for epoch in range(resumes, 3):
        if how == "continue":
            torch.manual_seed(epoch)
        for at, batch in enumerate(loader):
            if how == "continue" and epoch == 1 and at < done:
                continue
            learn(net, optimizer, batch)
            if net.steps == 13:
                torch.save({"model": net.state_dict(), "data": how == "state" and loader.state_dict()}, folder / "13")
    return net.fed


@pytest.mark.parametrize("how", ["state", "continue", "the epoch anew"])
def test_a_resume_within_an_epoch(watch, run, tmp_path, how):
    first, second = (watch(run, 1, within_an_epoch, tmp_path, how, resumes) for resumes in (False, True))
    for recorded in both_ways(run):
        assert [trained(recorded)] == joined(first, second)
        assert recorded.batches()["trained"].to_pylist() == [True] * (13 + len(second[0]))
        repeated = 12 * (how == "the epoch anew")
        assert recorded.coverage().select(["seen", "repeated"]).to_pylist() == [
            {"seen": 26, "repeated": count} for count in (0, repeated, 0)
        ]


def loading_on_the_way(rank, folder, what):
    net, loader = Net(), loader_of()
    optimizer = net.optimizer()
    for epoch in range(3):
        for batch in loader:
            learn(net, optimizer, batch)
        torch.save(net.state_dict(), folder / str(epoch))
        if epoch == 1 and what == "a rollback":
            net.load_state_dict(torch.load(folder / "0"))
            net.steps = 9
        elif epoch == 1:
            Net().load_state_dict(torch.load(folder / "0"))
    return net.fed


def test_a_rollback_within_the_job_is_a_new_attempt(watch, run, tmp_path):
    [fed] = watch(run, 1, loading_on_the_way, tmp_path, "a rollback")
    assert_recorded(run, [fed[:9] + fed[18:]])
    assert trained(ledger.open(run, attempt=0)) == fed[:18]


def test_to_load_a_teacher_is_no_rollback(watch, run, tmp_path):
    assert_recorded(run, watch(run, 1, loading_on_the_way, tmp_path, "a teacher"))
    assert len(ledger.open(run).attempts) == 1


def test_a_failing_save_or_load_is_the_jobs_own_error(watch, run, tmp_path):
    with pytest.raises(AssertionError, match="FileNotFoundError"):
        watch(run, 1, by_epochs, tmp_path, "torch.save", 1)
    with pytest.raises(AssertionError, match="does not exist"):
        watch(run, 1, by_epochs, tmp_path / "missing")
    assert ledger.open(run).steps == range(9)


def test_a_replay_that_is_resumed_goes_on_at_its_checkpoint(watch, run, tmp_path):
    first = watch(run, 1, by_epochs, tmp_path)
    again = watch(tmp_path / "again", 1, by_epochs, tmp_path, "torch.save", 1, replay=run)
    assert again == [first[0][9:]]


def accumulating_across_epochs(rank, folder, start):
    """Each step has two batches, and each epoch nine."""
    net, loader = Net(), loader_of()
    optimizer, works = net.optimizer(), itertools.count(1)
    if start:
        net.load_state_dict(torch.load(folder / "1"))
        net.steps = 4
    for epoch in range(start, start + 2):
        for batch in loader:
            net(*batch).backward()
            if next(works) % 2 == 0:
                optimizer.step()
                optimizer.zero_grad()
        torch.save(net.state_dict(), folder / str(epoch + 1))
    return net.fed


def test_a_checkpoint_within_a_step_lacks_the_batches_of_that_step(watch, run, tmp_path):
    first, second = (watch(run, 1, accumulating_across_epochs, tmp_path, start) for start in (0, 1))
    assert_recorded(run, joined(first, second))
    epochs = ledger.open(run).coverage().to_pylist()
    assert [(row["epoch"], row["seen"]) for row in epochs] == [(0, 24), (1, 26), (2, 26)]


def finding_a_learning_rate(rank, folder):
    net, loader = Net(), loader_of()
    torch.save(net.state_dict(), folder / "start")
    optimizer = net.optimizer()
    for _ in range(2):
        for batch in loader:
            learn(net, optimizer, batch)
        if len(net.fed) == 9:
            net.load_state_dict(torch.load(folder / "start"))
            net.steps = 0
    return net.fed


def test_a_rollback_to_what_was_saved_before_the_first_batch(watch, run, tmp_path):
    [fed] = watch(run, 1, finding_a_learning_rate, tmp_path)
    assert_recorded(run, [fed[9:]])


class Preempted(Augmented):
    def __getitem__(self, index):
        if index == 10:
            signal.raise_signal(signal.SIGUSR1)
        return super().__getitem__(index)


def saving_on_a_signal(rank, folder, resumes):
    net = Net()
    optimizer = net.optimizer()
    signal.signal(signal.SIGUSR1, lambda *_: torch.save(net.state_dict(), folder / "last"))
    if resumes:
        net.load_state_dict(torch.load(folder / "last"))
        net.steps = 3
    for batch in DataLoader(Augmented() if resumes else Preempted(), 3):
        learn(net, optimizer, batch)
    return net.fed


def test_a_checkpoint_that_a_signal_saves_while_a_batch_is_loading(watch, run, tmp_path):
    first, second = (watch(run, 1, saving_on_a_signal, tmp_path, resumes) for resumes in (False, True))
    assert_recorded(run, joined(first, second))


def skipping_with_noise(rank, folder, start, length, is_accelerated):
    """As in diffusers: nothing of a batch is left to see in the graph."""
    net, loader = Net(), DataLoader(Augmented(3 * length), 3)
    optimizer, batches = net.optimizer(), Accelerator(cpu=True).prepare(loader) if is_accelerated else loader
    if start:
        net.load_state_dict(torch.load(folder / str(start)))
        net.steps = start
    for epoch in range(2):
        for at, (x, y, id) in enumerate(batches):
            if epoch or at >= start:
                learn(net, optimizer, (x + torch.randn_like(x), y + torch.randn_like(y), id))
                torch.save(net.state_dict(), folder / str(net.steps))
    return net.fed


@pytest.mark.parametrize(("start", "length"), [(2, 6), (5, 6), (11, 12)])
@pytest.mark.parametrize("is_accelerated", [False, True])
def test_a_resume_that_passes_over_batches_which_no_graph_shows(watch, run, tmp_path, start, length, is_accelerated):
    first, second = (watch(run, 1, skipping_with_noise, tmp_path, at, length, is_accelerated) for at in (0, start))
    assert_recorded(run, joined(first, second))
    assert ledger.open(run).coverage()["repeated"].to_pylist() == [0, 0]


class CountingOn(SequentialSampler):
    """As Accelerate's seedable sampler does, it goes to the next epoch as it runs out."""

    epoch = first = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        yield from range(self.first, len(self))
        self.epoch, self.first = self.epoch + 1, 0


def with_one_batch_left(rank, folder, workers, resumes):
    net, sampler = Net(), CountingOn(data := Augmented())
    optimizer, loader = net.optimizer(), DataLoader(data, 3, sampler=sampler, num_workers=workers)
    if resumes:
        net.load_state_dict(torch.load(folder / "8"))
        net.steps, sampler.first = 8, 24
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in loader:
            learn(net, optimizer, batch)
            torch.save(net.state_dict(), folder / str(net.steps))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sampler_that_has_counted_on_by_the_first_batch(watch, run, tmp_path, workers):
    for resumes in False, True:
        watch(run, 1, with_one_batch_left, tmp_path, workers, resumes)
    assert ledger.open(run).batches()["epoch"].to_pylist() == [0] * 9 + [1] * 9


def with_seedable_sampler(rank, samples, overshoots):
    settings = DataLoaderConfiguration(use_seedable_sampler=True)
    net, accelerator = Net(), Accelerator(cpu=True, dataloader_config=settings)
    loader = accelerator.prepare(DataLoader(Subset(Augmented(), range(samples)), 3, shuffle=True, num_workers=1))
    optimizer = net.optimizer()
    if overshoots:
        assert next(iter(accelerator.skip_first_batches(loader, 5)), None) is None
    for epoch in range(2):
        loader.set_epoch(epoch)
        for batch in loader:
            learn(net, optimizer, batch)


@pytest.mark.parametrize(("ranks", "samples", "overshoots"), [(1, 8, False), (2, 17, False), (2, 17, True)])
def test_a_sampler_that_counts_on_as_it_gives_its_last_batch(watch, run, ranks, samples, overshoots):
    watch(run, ranks, with_seedable_sampler, samples, overshoots)
    assert ledger.open(run).batches()["epoch"].to_pylist() == [0] * 3 * ranks + [1] * 3 * ranks


def one_model_after_another(rank, folder, starts_from_best):
    data, fed = Augmented(), []
    for trial in range(3):
        net = Net()
        if starts_from_best and trial:
            net.load_state_dict(torch.load(folder / "0"))
        optimizer = net.optimizer()
        for batch in loader_of(data):
            learn(net, optimizer, batch)
        torch.save(net.state_dict(), folder / str(trial))
        net.load_state_dict(torch.load(folder / str(trial))) if not trial else None
        fed.append([indices for _, indices in net.fed])
    return fed


@pytest.mark.parametrize("starts_from_best", [False, True])
def test_a_new_model_goes_on_from_a_checkpoint_only_if_it_has_its_weights(watch, run, tmp_path, starts_from_best):
    [fed] = watch(run, 1, one_model_after_another, tmp_path, starts_from_best)
    for trial in range(3):
        had = [indices for _, indices in trained(ledger.open(run, checkpoint=tmp_path / str(trial)))]
        assert had == fed[0] * (starts_from_best and trial > 0) + fed[trial]


def saving_a_folder(rank, folder):
    net = Net()
    optimizer = net.optimizer()
    for batch in loader_of():
        learn(net, optimizer, batch)
    folder.mkdir()
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    safetensors.torch.save_file(net.state_dict(), folder / "model.safetensors")
    (folder / "config.json").write_text("{}")


def test_a_folder_with_other_weights_is_refused(watch, run, tmp_path, command):
    watch(run, 1, saving_a_folder, folder := tmp_path / "saved")
    predicate = json.loads(command("attest", run, "--checkpoint", folder).out)["predicate"]
    assert (predicate["step"], predicate["tiedFiles"]) == (9, ["model.safetensors", "optimizer.pt"])
    safetensors.torch.save_file(Net().state_dict(), folder / "model.safetensors")
    assert "model.safetensors has changed since" in command("attest", run, "--checkpoint", folder, status=2).err
