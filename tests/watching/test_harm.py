"""What a job can do without the ledger, it can do under it."""

import gc
import signal
import sys
import weakref
from collections.abc import Mapping

import dill
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import ledger
from tests.helpers.watched_jobs import Augmented, Net, learn, loader_of, seed_all, trained


def resizing(rank):
    return [tuple(batch.resize_(8, 3).shape) for batch in DataLoader(torch.rand(6, 3), 4)]


def saves_and_goes_back(values: torch.Tensor):
    torch.save(values, "values.pt")
    torch.autograd.backward([values.sum()])


def scripting(rank):
    list(loader_of())
    return torch.jit.script(saves_and_goes_back).code


class Collating(Net):
    def collate(self, samples):
        return default_collate(samples)


def dropping_a_model(rank):
    net = Collating()
    optimizer, reference = net.optimizer(), weakref.ref(net)
    for batch in loader_of(collate_fn=net.collate):
        learn(net, optimizer, batch)
    del net, optimizer
    gc.collect()
    return reference() is None


class AugmentsAsItIsRead(Mapping):
    def __init__(self, samples):
        self.fields = dict(zip(("x", "y", "id"), default_collate(samples), strict=True))

    def __getitem__(self, name):
        return self.fields[name] + torch.rand(1) * (name == "x")

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return 3


def with_lazy_batches(rank):
    seed_all(0)
    net = Net()
    optimizer = net.optimizer()
    for batch in loader_of(collate_fn=AugmentsAsItIsRead):
        learn(net, optimizer, dict(batch))
    return net.outcome()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("job", [resizing, scripting, dropping_a_model, with_lazy_batches])
def test_the_job_gives_what_it_gives_plain(watch, run, job):
    if job is scripting and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    assert watch(run, 1, job) == watch(None, 1, job)
    assert ledger.open(run).steps


PLACES = [
    "samples.small_digest._add",
    "samples.noted_generators.GeneratorNotes.after",
    "watching.rows.encode_batch",
    "watching.timeline.Timeline.backward",
    "recording.journal.os.write",
]


def out_of_time(rank, place):
    def time_is_up(*_):
        raise TimeoutError

    def get_signal(*_):
        patch.undo()
        signal.raise_signal(signal.SIGUSR1)

    net, patch = Net(), pytest.MonkeyPatch()
    optimizer, loader = net.optimizer(), loader_of()
    signal.signal(signal.SIGUSR1, time_is_up)
    with pytest.raises(TimeoutError):  # noqa: PT012
        for batch in loader:
            if net.steps == 4:
                patch.setattr(f"ledger.{place}", get_signal)
            learn(net, optimizer, batch)
    return net.fed[: net.steps]


@pytest.mark.parametrize("place", PLACES)
def test_what_a_signals_handler_raises_within_a_hook_reaches_the_job(watch, run, place):
    [fed] = watch(run, 1, out_of_time, place)
    assert trained(ledger.open(run))[: len(fed)] == fed


class Texts(Augmented):
    def __init__(self, pattern):
        super().__init__(6)
        self.samples = [(pattern.format(index), 0) for index in range(6)]


def over_texts(rank, pattern):
    list(DataLoader(Texts(pattern), 3))


@pytest.mark.parametrize("pattern", ["A private note {} on example.com", "https://user:private@example.invalid/{}.jpg"])
def test_what_only_looks_like_a_path_is_not_copied(watch, run, pattern):
    watch(run, 1, over_texts, pattern, agent=True)
    assert "keys" not in ledger.open(run).batches().column_names
    assert not list(run.rglob("keys/*"))


def pickling_the_optimizer(rank):
    net = Net()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for batch in loader_of():
        learn(net, optimizer, batch)
    hooks = sys.modules["torch.optim.optimizer"]
    pickled = dill.dumps([hooks._global_optimizer_pre_hooks, hooks._global_optimizer_post_hooks], recurse=True)
    assert b"ledger" not in dill.dumps(dict(vars(torch.optim.Optimizer))["zero_grad"], recurse=True)
    return pickled, [hook(optimizer, (), {}) for some in dill.loads(pickled) for hook in some.values()]


def test_a_pickle_that_takes_the_hooks_of_optimizers_along_does_not_need_the_ledger(watch, run):
    [(pickled, results)] = watch(run, 1, pickling_the_optimizer)
    assert b"ledger" not in pickled
    assert results == [None, None]
