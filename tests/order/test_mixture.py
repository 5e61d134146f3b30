import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader

from ledger import LedgerError, MixtureSampler
from ledger.order.mixture import Mixture, standing


def sampler(lengths, weights, **options):
    return MixtureSampler(ConcatDataset([range(length) for length in lengths]), weights, **options)


def first(count, *args, **options):
    return np.array(list(itertools.islice(sampler(*args, **options), count)))


def mixture(lengths, *schedule):
    return Mixture([f"s{number}" for number in range(len(lengths))], lengths, schedule, 0)


weights = st.lists(st.sampled_from([0.0, 1e-9, 0.001, 0.1, 0.25, 1.0, 1.0, 3.0, 7.5]), min_size=1, max_size=6).filter(
    any
)


@given(weights)
def test_the_order_is_the_sources_samples_sorted_by_time(weights):
    total = sum(map(Fraction, weights)) * 2**40
    intervals = {source: total // Fraction(weight) for source, weight in enumerate(weights) if weight}
    times = sorted((wait // 2 + turn * wait, source) for source, wait in intervals.items() for turn in range(300))
    mixed = mixture([50] * len(weights), (0, tuple(weights)))
    assert (mixed.at(np.arange(300)) // 50).tolist() == [source for _, source in times[:300]]


@given(weights, st.sampled_from([0, 12345, 9 * 10**9, 10**13]))
def test_every_stretch_keeps_to_the_weights_wherever_it_is_looked_up(weights, start):
    mixed = mixture([10**6] * len(weights), (0, tuple(weights)))
    indices = mixed.at(np.arange(start, start + 500))
    assert mixed.at(np.arange(start + 499, start, -7)).tolist() == indices[:0:-7].tolist()
    for source, weight in enumerate(weights):
        ahead = np.cumsum(indices // 10**6 == source) - np.arange(1, 501) * weight / sum(weights)
        assert np.ptp(ahead) <= 1 + len(weights) * weight / sum(weights)


@given(st.lists(st.tuples(st.integers(1, 40), st.tuples(*[st.sampled_from([0.0, 0.5, 1.0, 4.0])] * 3).filter(any))))
def test_each_source_gives_all_its_samples_before_any_again_whatever_the_weights_do(changes):
    starts = np.cumsum([0, *(length for length, _ in changes)]).tolist()
    mixed = mixture([1, 7, 12], *zip(starts, [(1.0, 1.0, 1.0), *(weights for _, weights in changes)], strict=True))
    indices = mixed.at(np.arange(600))
    assert standing(mixed.stage_at(600), 600).counts == tuple(np.bincount(mixed.sources_of(indices), minlength=3))
    assert mixed.times_before(np.array([0, 3, 19]), 600) == np.isin(indices, [0, 3, 19]).sum()
    for source, length in enumerate(mixed.lengths):
        own = indices[mixed.sources_of(indices) == source].tolist()
        assert all(len(set(round_ := own[at : at + length])) == len(round_) for at in range(0, len(own), length))


def test_a_source_is_shuffled_anew_for_each_round_and_evenly():
    rounds = first(6 * 6000, [6], {"only": 1}).reshape(-1, 6)
    assert len({*map(tuple, rounds.tolist())}) > 700  # of 720
    assert all(850 < count < 1150 for column in rounds.T for count in np.bincount(column))
    large = first(20_000, [10**9], {"only": 1})
    assert abs(np.corrcoef(large[:-1], large[1:])[0, 1]) < 0.03
    assert np.bincount(large // 10**8).min() > 1800


def test_a_tiny_weight_gets_its_share_also_across_many_short_stages():
    assert np.count_nonzero(first(300_000, [5, 5], {"large": 1, "tiny": 1e-5}) >= 5) == 3
    stages = [(start, {"large": 1 + start % 3 / 1000, "tiny": 0.001}) for start in range(0, 10_000, 100)]
    assert np.count_nonzero(first(10_000, [5, 5], stages) >= 5) == 10
    assert first(10, [5, 5], {"large": 1e300, "tiny": 1e-300}).max() < 5


def test_the_order_is_part_of_the_format():
    lengths, weights = [10, 5000, 10**10], [(0, {"a": 1, "b": 2.5, "c": 0.3}), (7, {"a": 0, "b": 1, "c": 1})]
    assert first(12, lengths, weights, seed=3).tolist() == [
        1188,
        7,
        4594,
        4099,
        2048,
        5,
        6221787618,
        3223,
        2249011829,
        382,
        2016336075,
        1208,
    ]
    assert sampler(lengths, weights, seed=3).mixture.at(np.array([9 * 10**9, 9 * 10**9 + 1])).tolist() == [
        7696056576,
        3421,
    ]


def test_it_splits_and_pads_like_a_distributed_sampler_and_each_epoch_goes_on():
    whole, options = first(50, [9, 30], {"a": 1, "b": 2}).tolist(), {"num_samples": 25, "num_replicas": 3}
    for epoch, rank in itertools.product(range(2), range(3)):
        (own := sampler([9, 30], {"a": 1, "b": 2}, rank=rank, **options)).set_epoch(epoch)
        order = whole[25 * epoch :][:25]
        assert (list(own), len(own)) == ((order + order[:2])[rank::3], 9)


def test_it_works_in_a_plain_loader_without_an_end():
    data = ConcatDataset([range(3), range(100, 110)])
    loader = DataLoader(data, 4, sampler=MixtureSampler(data, {"few": 1, "many": 3}))
    assert [int((batch < 100).sum()) for batch in itertools.islice(loader, 50)] == [1] * 50
    with pytest.raises(TypeError, match="never ends"):
        len(loader)


@pytest.mark.parametrize(
    ("lengths", "weights", "words"),
    [
        ([3, 3], {"a": -1, "b": 2}, "weight of 'a' is -1"),
        ([3, 3], {"a": 1, "b": math.nan}, "weight of 'b' is nan"),
        ([3, 3], {"a": 1, "b": math.inf}, "weight of 'b' is inf"),
        ([3, 3], {"a": 1, "b": "2"}, "weight of 'b' is '2'"),
        ([3, 3], {"a": 0, "b": 0}, "All weights are 0"),
        ([3, 3], [(0, {"a": 1, "b": 0}), (5, {"a": 0, "b": 0})], "All weights from sample 5 are 0"),
        ([3, 0], {"a": 1, "b": 1}, "'b' has no samples"),
        ([3, 3], {"a": 1}, "1 name.* 2 part"),
        ([3, 3], [1, 2], "must be a dict"),
        ([3, 3], [(4, {"a": 1, "b": 1})], "begin from sample 0"),
        ([3, 3], [(0, {"a": 1, "b": 1}), (0, {"a": 1, "b": 2})], "later than the last"),
        ([3, 3], [(0, {"a": 1, "b": 1}), (9, {"a": 1, "c": 1})], "differ from the first in the name 'b'"),
    ],
)
def test_bad_weights_are_refused(lengths, weights, words):
    with pytest.raises(LedgerError, match=words):
        sampler(lengths, weights)


def test_only_a_concat_dataset_is_mixed():
    with pytest.raises(LedgerError, match="needs a ConcatDataset"):
        MixtureSampler(range(5), {"a": 1})
