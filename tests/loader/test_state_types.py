"""A sampler's or a stream's own state comes back with the types that it had."""

from collections import Counter, OrderedDict, defaultdict

import pytest
from torch.utils.data import DataLoader

import ledger
from ledger import plain_data


class Counting:
    def __init__(self, seen):
        self.seen, self.given = seen, 0

    def __len__(self):
        return 12

    def __iter__(self):
        while self.given < len(self):
            self.seen[self.given] += 1
            self.given += 1
            yield self.given - 1
        self.given = 0

    def state_dict(self):
        return {"seen": self.seen, "given": self.given}

    def load_state_dict(self, state):
        self.seen, self.given = state["seen"], state["given"]


@pytest.mark.parametrize("make", [Counter, lambda: defaultdict(int)])
def test_a_sampler_that_counts_in_a_mapping_with_defaults_resumes(run, make):
    with ledger.record(DataLoader(range(12), 2, sampler=Counting(make())), run) as loader:
        batches = iter(loader)
        next(batches), next(batches)
        state = loader.state_dict()
    with ledger.record(DataLoader(range(12), 2, sampler=(sampler := Counting(make()))), run) as loader:
        loader.load_state_dict(state)
        assert [index for batch in loader for index in batch.tolist()] == list(range(4, 12))
    assert sampler.seen == dict.fromkeys(range(12), 1)


@pytest.mark.parametrize(
    "mapping", [{1: 2}, OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), defaultdict(Counter)]
)
def test_the_standard_mappings_keep_their_class(mapping):
    assert repr(plain_data.from_json(plain_data.to_json(mapping))) == repr(mapping)


@pytest.mark.parametrize("mapping", [defaultdict(lambda: 1, a=2), type("Counter", (dict,), {})(a=2)])
def test_any_other_comes_back_as_a_dict(mapping):
    assert repr(plain_data.from_json(plain_data.to_json(mapping))) == "{'a': 2}"
