"""`MixtureSampler` under `record`. The oracle is the plain loader, or what each source gives when it is alone."""

import itertools
import warnings

import pytest
from torch.utils.data import ConcatDataset, DataLoader

import ledger
from ledger import LedgerError, LedgerWarning, MixtureSampler

LENGTHS = {"web": 40, "code": 13, "math": 5, "books": 21}
THREE = {"web": 3, "code": 1, "math": 0.5}


def plain(weights, batch_size=4, lengths=LENGTHS, **options):
    names = weights if isinstance(weights, dict) else weights[0][1]
    data = ConcatDataset([[f"{name} {number}" for number in range(lengths[name])] for name in names])
    return DataLoader(data, batch_size, sampler=MixtureSampler(data, weights, **options), collate_fn=list)


def train(path, make, steps, state=None, **options):
    with warnings.catch_warnings(record=True) as told, ledger.record(make, path, **options) as loader:
        warnings.simplefilter("always", LedgerWarning)
        if state is not None:
            loader.load_state_dict(state)
        batches = list(itertools.islice(loader.forever(), steps))
        return batches, loader.state_dict(), [str(warning.message) for warning in told]


def assert_each_source_goes_on(batches):
    samples = [sample for batch in batches for sample in batch]
    for name in LENGTHS:
        own = [sample for sample in samples if sample.startswith(name)]
        assert own == [sample for (sample,) in itertools.islice(plain({name: 1}, 1), len(own))]


def plain_epochs(loader, epochs):
    for epoch in range(epochs):
        loader.sampler.set_epoch(epoch)
        yield from loader


@pytest.mark.parametrize("num_samples", [None, 30])
@pytest.mark.parametrize("stop", [0, 3, 8, 19])
def test_a_resume_gives_the_plain_loaders_batches(run, num_samples, stop):
    weights = [(0, THREE), (21, {"web": 0, "code": 1, "math": 1}), (70, THREE)]
    before, state, _ = train(run, plain(weights, num_samples=num_samples), stop)
    after, _, told = train(run, plain(weights, num_samples=num_samples), 30 - stop, state)
    assert before + after == list(itertools.islice(plain_epochs(plain(weights, num_samples=num_samples), 9), 30))
    assert not told
    assert list(ledger.replay(plain(weights, num_samples=num_samples), run).forever()) == before + after
    assert not ledger.open(run).verify()
    assert not len(ledger.open(run).audit())


@pytest.mark.parametrize("sizes", [[None] * 5, [20] * 5, [20, 100, 8, None, 36], [None, 12, None, 12, 400]])
def test_weights_change_and_sources_come_and_go(run, sizes):
    mixes = (
        THREE,
        {"math": 2, "web": 1},
        {"books": 1, "web": 1, "math": 0},
        THREE | {"books": 9},
        {"code": 1, "math": 1},
    )
    batches, state = [], None
    for weights, size, steps in zip(mixes, sizes, (7, 5, 0, 11, 9), strict=True):
        some, state, told = train(run, plain(weights, num_samples=size), steps, state, resume="adapt")
        assert len(told) == bool(batches)
        more, state, told = train(run, plain(weights, num_samples=size), 3, state)
        assert not told
        samples = [sample.split()[0] for batch in some + more for sample in batch]
        for name, weight in weights.items():
            assert abs(samples.count(name) - len(samples) * weight / sum(weights.values())) < 2
        batches += some + more
    assert_each_source_goes_on(batches)
    assert not ledger.open(run).verify()
    assert not len(ledger.open(run).audit())


def test_a_resume_after_a_change_is_that_of_the_unbroken_job(run, tmp_path):
    other = {"web": 1, "code": 1.7, "math": 0.3}
    found = []
    for path, stops in (run, [20]), (tmp_path / "broken", [0, 3, 1, 16]):
        batches, state, _ = train(path, plain(THREE), 5)
        for steps in stops:
            some, state, _ = train(path, plain(other), steps, state, resume="adapt")
            batches += some
        found.append(batches)
    assert found[0] == found[1]


@pytest.mark.parametrize("steps", [3, 5])
def test_another_mixture_is_refused_unless_it_is_meant(run, steps):
    _, state, _ = train(run, plain(THREE, num_samples=20), steps)
    with pytest.raises(LedgerError, match=r"'web' had the weight 3, and now has 2.*resume=\"adapt\""):
        train(run, plain(THREE | {"web": 2}, num_samples=20), 1, state)
    with pytest.raises(LedgerError, match=r"'math' is gone; 'books' is new"):
        train(run, plain({"web": 3, "code": 1, "books": 1}, num_samples=20), 1, state)


def test_a_source_of_another_length_is_refused_and_the_seed_holds(run):
    before, state, _ = train(run, plain(THREE), 6)
    with pytest.raises(LedgerError, match=r"'code' had 13 samples, and now has 14.*a source of their own"):
        train(run, plain(THREE, lengths=LENGTHS | {"code": 14}), 1, state, resume="adapt")
    after, _, (told,) = train(run, plain(THREE, seed=9), 20, state, resume="adapt")
    assert "the seed 0, which holds" in told
    assert_each_source_goes_on(before + after)


def test_a_rollback_goes_back_before_a_change(run):
    _, early, _ = train(run, plain(THREE), 3)
    with ledger.record(plain(THREE | {"web": 1}), run, resume="adapt") as loader:
        twice = []
        for _ in range(2):
            with pytest.warns(LedgerWarning, match="goes on where it was"):
                loader.load_state_dict(early)
            twice.append(list(itertools.islice(loader, 6)))
    assert twice[0] == twice[1]


def test_excluded_samples_are_passed_over(run):
    with ledger.record(plain(THREE, num_samples=90), run, exclude=[1, 41, 55]) as loader:
        for epoch in loader.epochs(3):
            (whole := plain(THREE, num_samples=90)).sampler.set_epoch(epoch)
            kept = [sample for batch in whole for sample in batch if sample not in ("web 1", "code 1", "math 2")]
            assert len(loader) == -(-len(kept) // 4)
            assert [sample for batch in loader for sample in batch] == kept
    with pytest.raises(LedgerError, match="all of 'math'"):
        ledger.record(plain(THREE), run, exclude=range(53, 58))


def on_rank(rank, path, weights, steps, state):
    return train(path, plain(weights, 3), steps, state, resume="adapt")[:2]


def test_the_ranks_change_with_the_weights(crews, run):
    samples, state = [], None
    for ranks, weights in (2, THREE), (3, {"code": 1, "books": 1}), (1, THREE), (2, THREE):
        results = crews(ranks, on_rank, run, weights, 5, state)
        state = results[-1][1]
        rounds = zip(*(batches for batches, _ in results), strict=True)
        samples += [[sample for places in zip(*step, strict=True) for sample in places] for step in rounds]
    assert_each_source_goes_on(samples)
    assert not len(ledger.open(run).audit())
