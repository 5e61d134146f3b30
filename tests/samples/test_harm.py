"""What the ledger reads of a job's datasets and samples, for its own ends, neither stops the job nor hides a signal."""

import signal
import weakref

import datasets  # noqa: F401  # the ledger looks for its datasets only once it is imported
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import ledger
from ledger.samples.noted_generators import GeneratorNotes


class Indexed(Dataset):
    def __init__(self, make=int, held=None):
        self.make, self.held = make, held

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.make(index)


class Streamed(Indexed, IterableDataset):
    def __iter__(self):
        return map(self.make, range(len(self)))


class Record:
    """It looks up the attributes that it lacks, and so raises a `KeyError` for them."""

    def __init__(self, number):
        self.fields = {"number": number}

    def __getattr__(self, name):
        return self.fields[name]


class WithEmptySlot:
    __slots__ = ("opened",)

    def __getattr__(self, name):
        raise KeyError(name)


class Comparable:
    def __init__(self, number):
        self.number = number

    def __key__(self):
        return (self.number,)


def nested():
    return torch.nested.nested_tensor([torch.ones(2), torch.ones(3)])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("kind", [Indexed, Streamed])
@pytest.mark.parametrize("held", [WithEmptySlot, nested, lambda: weakref.proxy(Indexed())])
def test_a_dataset_may_hold_what_cannot_be_asked_about_itself(run, kind, held):
    with ledger.record(DataLoader(kind(held=held()), 4), run) as loader:
        for _ in range(2):
            assert torch.cat(list(loader)).tolist() == list(range(24))


@pytest.mark.parametrize("kind", [Record, Comparable])
def test_looking_for_a_key_that_nobody_has_asked_for_stops_nothing(run, kind):
    def collate(samples):
        return torch.tensor([sample.number for sample in samples])

    with ledger.record(DataLoader(Streamed(kind), 4, collate_fn=collate), run) as loader:
        assert torch.cat(list(loader)).tolist() == list(range(24))


@pytest.mark.parametrize("kind", [Indexed, Streamed])
@pytest.mark.parametrize("held", [WithEmptySlot, lambda: weakref.proxy(Indexed())])
def test_a_batch_may_hold_what_cannot_be_asked_about_itself(run, kind, held):
    weight = torch.ones((), requires_grad=True)
    with ledger.record(DataLoader(kind(), 4, collate_fn=lambda some: (torch.tensor(some), held())), run) as loader:
        for numbers, _ in loader:
            (weight * numbers).sum().backward()
    assert weight.grad == sum(range(24))
    assert ledger.open(run).batches()["indices"].to_pylist() == torch.arange(24).reshape(6, 4).tolist()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_batch_may_be_a_nested_tensor(run):
    with ledger.record([nested(), nested()], run) as loader:
        assert [batch.size(0) for batch in loader] == [2, 2]


class WithState(Streamed):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("place", "kind"),
    [
        ("loading.worker.digest_of", Indexed),
        ("stream.iterating.worker.digest_of", Streamed),
        ("stream.iterating.reader.digest_of", Streamed),
        ("stream.dataset_state.snapshots.as_text", WithState),
    ],
)
def test_what_a_signals_handler_raises_reaches_the_job(run, monkeypatch, request, place, kind):
    def time_is_up(*_):
        raise TimeoutError

    def get_signal(*_):
        monkeypatch.setattr(f"ledger.{place}", lambda _: 0)
        signal.raise_signal(signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, time_is_up)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, earlier))
    monkeypatch.setattr(f"ledger.{place}", get_signal)
    plain = DataLoader(kind(), 4, collate_fn=torch.tensor)
    with ledger.record(plain, run, digest=kind is Indexed) as loader, pytest.raises(TimeoutError):
        list(loader)


def seeding(index):
    return torch.manual_seed(index).initial_seed()


def is_noted(dataset, collate=list):
    """Whether torch's generator is, for the first batch of a new pass."""
    notes = GeneratorNotes(dataset, collate, is_in_worker=False)
    notes.before([0])
    collate([dataset[0]])
    return any(place.path == 0 for place in notes.after()[0])


def test_a_dataset_that_seeds_is_known_for_it_only_as_long_as_it_lives():
    torch.manual_seed(1)
    dataset = Indexed(seeding)
    assert is_noted(dataset)
    assert is_noted(dataset), "although this batch leaves the generator where it was"
    address = id(dataset)
    del dataset
    later = [Indexed() for _ in range(10_000)]
    if not (heirs := [other for other in later if id(other) == address]):
        pytest.skip("no other dataset has come to its address")
    assert not is_noted(heirs[0])


def test_a_list_whose_collate_fn_seeds_is_known_for_it_only_with_that_function():
    def collate(samples):
        return seeding(samples[0])

    torch.manual_seed(1)
    dataset = [0]
    assert is_noted(dataset, collate)
    assert is_noted(dataset, collate)
    assert not is_noted(dataset)
