"""`ledger.bisect`, on real training with planted causes, and its search on its own."""

import copy
import hashlib
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import ledger
from ledger import LedgerError
from ledger.bisecting.search import search


def assert_found_in_few_trials(count, guilty, at_spike):
    trials = []
    assert search(count, lambda without: trials.append(without) or guilty in without, at_spike) == ("samples", [guilty])
    assert len(trials) <= math.log2(count) + 6


@given(st.integers(1, 5000), st.integers(0, 5000), st.integers(0, 5000), st.integers(1, 100))
def test_one_guilty_suspect_takes_few_trials(count, guilty, first, every):
    assert_found_in_few_trials(count, guilty % count, range(first % count, count, every))


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 9, 16, 17, 18, 33, 34, 35, 66])
def test_each_of_few_suspects_takes_few_trials(count):
    for guilty, at_spike in itertools.product(range(count), range(count + 1)):
        assert_found_in_few_trials(count, guilty, range(at_spike))


def test_samples_that_suffer_from_an_earlier_one_are_not_named():
    victims = {0, 1, 2}
    assert search(300, lambda without: 200 in without or victims.issubset(without), range(8)) == ("samples", [200])


@given(st.sets(st.integers(0, 299), min_size=1, max_size=8))
def test_the_fewest_suspects_are_found(guilty):
    assert search(300, guilty.issubset) == ("samples", sorted(guilty))
    assert search(300, guilty.issubset, range(0, 300, 7)) == ("samples", sorted(guilty))
    assert search(300, lambda without: not guilty.isdisjoint(without))[1] in ([min(guilty)], [])


def test_the_data_is_not_the_cause():
    assert search(300, lambda without: False) == ("state", [])
    assert search(300, bool) == search(300, bool, range(8)) == ("state", [])  # any change moves the spike
    assert search(300, lambda without: True) == ("not reproduced", [])


START, SIZE = 20, 512


def data(bad):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(SIZE, 4, generator=generator)
    targets = inputs.sum(1) + 0.3 * torch.randn(SIZE, generator=generator)
    targets[bad] += 400
    return TensorDataset(inputs, targets, torch.arange(SIZE))


class Rows(IterableDataset):
    def __init__(self, bad):
        self.rows = data(bad)

    def __iter__(self):
        return (self.rows[index] for index in range(SIZE))


def plain(bad, kind="indices"):
    if kind == "stream":
        return DataLoader(Rows(bad), 8)
    size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    return DataLoader(rows := data(bad), 8 // size, sampler=DistributedSampler(rows, size, rank, shuffle=False))


def train(model, loader, rate=lambda step: 0.1, fault=None):
    """Returns the last step's loss, and the weights before step START."""
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    losses, saved = {}, None
    for inputs, targets, _ in loader.forever():
        step = loader.current.step
        saved = copy.deepcopy(model.state_dict()) if step == START else saved
        if step == fault:
            model.weight.data += 5
        each = (wrapped(inputs)[:, 0] - targets).square()
        loader.log(loss=each)
        losses.setdefault(step, []).append(each.mean().item())
        (each.mean() / (8 // len(each) if not dist.is_initialized() else 1)).backward()
        if loader.current.ends_step:
            torch.optim.SGD(model.parameters(), lr=rate(step)).step()
            model.zero_grad()
        if step == 45:
            break
    return sum(losses[step]) / len(losses[step]), saved


def record(path, loader, options=None, **how):
    torch.manual_seed(0)
    with ledger.record(loader, path, accumulate=1, **(options or {})) as recorded:
        return train(torch.nn.Linear(4, 1), recorded, **how)[1]


def bisect(path, loader, saved, step, options=None, **how):
    def trial(batches):
        (model := torch.nn.Linear(4, 1)).load_state_dict(saved)
        return train(model, batches, **how)[0]

    return ledger.bisect(trial, loader, path, start=START, step=step, **(options or {}))


def content_of(run):
    return {path: hashlib.md5(path.read_bytes()).digest() for path in run.rglob("*") if path.is_file()}


@pytest.mark.parametrize(("bad", "step"), [([243], 30), ([243], 35), ([241, 250, 262], 34)])
def test_the_guilty_samples_are_named_and_nothing_is_written(run, tmp_path, bad, step, capsys):
    saved = record(run, plain(bad))
    before, found = content_of(run), bisect(run, plain(bad), saved, step)
    assert (found.verdict, sorted(found.samples)) == ("samples", bad)
    assert content_of(run) == before
    assert capsys.readouterr().err.count("ledger: trial") == found.trials
    (tmp_path / "bad.txt").write_text(f"{found}\n")
    assert ledger.read_indices(tmp_path / "bad.txt") == found.samples


@pytest.mark.parametrize("kind", ["indices", "stream"])
def test_a_sample_is_named_by_its_recorded_key(run, tmp_path, kind):
    options = {"key_of": lambda sample: f"row {int(sample[2])}, é"}
    found = bisect(run, plain([243], kind), record(run, plain([243], kind), options), 33, options)
    (tmp_path / "bad.txt").write_text(f"{found}\n")
    assert ledger.read_indices(tmp_path / "bad.txt") == found.samples == ["row 243, é"]


@pytest.mark.parametrize("kind", ["indices", "stream"])
def test_a_learning_rate_that_is_too_high_is_the_state(run, kind):
    how, options = {"rate": lambda step: 0.1 if step < 26 else 2.0}, {"key_of": lambda sample: int(sample[2])}
    found = bisect(run, plain([], kind), record(run, plain([], kind), options, **how), 33, options, **how)
    assert (found.verdict, found.samples) == ("state", [])


def test_a_fault_that_does_not_repeat(run):
    found = bisect(run, plain([]), record(run, plain([]), fault=30), 30)
    assert (found.verdict, found.samples, found.trials) == ("not reproduced", [], 1)


def record_on_rank(rank, path):
    return record(path, plain([243]))


def bisect_on_rank(rank, path, saved):
    return bisect(path, plain([243]), saved, 33)


def test_on_several_ranks(crews, run):
    saved, _ = crews(2, record_on_rank, run)
    assert [found.samples for found in crews(2, bisect_on_rank, run, saved)] == [[243]] * 2
    assert bisect(run, plain([243]), saved, 33).samples == [243]


def test_bad_arguments(run):
    record(run, plain([243]))
    for options, words in [
        ({"start": 31, "step": 30}, "start <= step"),
        ({"start": 20, "step": 99}, "has steps 0 to 45"),
        ({"start": 3, "step": 12}, "no spike"),
        ({"start": 20, "step": 30, "name": "other"}, "no logged value named"),
        ({"start": 20, "step": 30}, "must return the loss"),
    ]:
        with pytest.raises(LedgerError, match=words):
            ledger.bisect(lambda batches: None, plain([243]), run, **options)


def test_a_suspect_in_the_guilty_ones_pack_does_not_stand_for_the_innocent():
    assert search(40, lambda without: not {0, 39}.isdisjoint(without), packs=[{0, 39}]) == ("samples", [0])


def test_with_a_threshold_nothing_needs_to_be_logged(run):
    def trial(batches):
        return max(targets.max() for _, targets, _ in batches.forever())

    with ledger.record(plain([243]), run) as loader:
        list(loader)
    assert ledger.bisect(trial, plain([243]), run, start=START, step=33, threshold=100).samples == [243]
