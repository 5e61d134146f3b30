"""Warnings about a `collate_fn` that sorts or counts, and about a dataset that seeds itself."""

import multiprocessing

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import ConcatDataset, DataLoader, get_worker_info

import ledger
from tests.helpers.loops import told

TEXTS = [(torch.arange(2 + number * 7 % 11) + number, number % 2) for number in range(24)]


def padded(samples):
    return pad_sequence([tokens for tokens, _ in samples], batch_first=True)


def sorted_in_place(samples):
    samples.sort(key=lambda sample: -len(sample[0]))
    return padded(samples)


def time_first(samples):
    tokens = sorted((tokens for tokens, _ in samples), key=len)
    return {"tokens": pad_sequence(tokens), "lengths": [len(one) for one in tokens]}


def with_lengths(samples):
    return padded(samples), torch.tensor([len(tokens) for tokens, _ in samples])


def mixed_up(samples):
    tokens, lengths = with_lengths(samples)
    return tokens, lengths, lengths.flip(0)


def heard(path, data, collate=None, value=0.0, workers=0):
    with told() as said, ledger.record(DataLoader(data, 4, collate_fn=collate, num_workers=workers), path) as loader:
        for _ in range(2):
            for _ in loader:
                loader.log(loss=value)
    return said


@pytest.mark.parametrize(("collate", "workers"), [(sorted_in_place, 0), (time_first, 1)])
def test_values_for_the_samples_of_a_sorted_batch_are_warned_of_once(tmp_path, collate, workers):
    [said] = heard(tmp_path / "each", TEXTS, collate, torch.ones(4), workers)
    assert "puts the samples in another order" in said
    assert heard(tmp_path / "mean", TEXTS, collate, torch.ones(())) == []


def test_a_mean_in_the_shape_of_a_last_batch_of_one_is_not(run):
    assert heard(run, TEXTS[:9], sorted_in_place, torch.ones(1)) == []


@pytest.mark.parametrize("collate", [padded, with_lengths, mixed_up, list])
def test_a_batch_in_its_samples_order_is_not(run, collate):
    assert heard(run, TEXTS, collate, torch.ones(4)) == []


class Augmented:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.rand(())


class SeedsEachWorker(Augmented):
    def __init__(self):
        self.is_ready = False

    def __getitem__(self, index):
        if not self.is_ready:
            torch.manual_seed(get_worker_info().id)
            self.is_ready = True
        return super().__getitem__(index)


class SeedsEachPair(Augmented):
    def __getitem__(self, index):
        torch.manual_seed(torch.randint(1000, ()))
        return super().__getitem__(index)


class OpensLate(Augmented):
    def __getitem__(self, index):
        self.is_open = True
        return super().__getitem__(index)


def test_a_dataset_that_seeds_itself_once_is_warned_of(tmp_path):
    [said] = heard(tmp_path / "once", ConcatDataset([SeedsEachWorker()]), workers=2)
    assert "SeedsEachWorker seems to seed the generators itself" in said
    assert heard(tmp_path / "pairs", SeedsEachPair()) == heard(tmp_path / "late", OpensLate()) == []


class Masks:
    def __init__(self):
        self.calls = multiprocessing.Value("i", 0)

    def __call__(self, samples):
        self.calls.value += 1
        return torch.rand(4, generator=torch.Generator().manual_seed(self.calls.value))


def test_a_collate_fn_that_counts_its_calls_is_warned_of(run):
    [said] = heard(run, Augmented(), Masks(), workers=1)
    assert "seems to count its calls in calls" in said


def in_pairs(samples):
    """As FastSpeech2's: it sorts a group, cuts it into batches, and drops what is left."""
    ordered = sorted(samples, key=lambda sample: len(sample[0]))
    return [with_lengths(ordered[at : at + 2]) for at in range(0, len(ordered) - 1, 2)]


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_list_of_batches_is_looked_into(run, drop_last):
    source = DataLoader(TEXTS * 2 + TEXTS[:5], 8, collate_fn=in_pairs, drop_last=drop_last)
    with told() as said, ledger.record(source, run) as loader:
        for _ in loader:
            loader.log(loss=torch.ones(len(loader.current.indices)))
    assert "in another order" in said[0]
    assert ["leave samples out" in message for message in said[1:]] == [True] * (not drop_last)
