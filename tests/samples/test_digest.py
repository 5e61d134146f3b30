"""The hash of a batch's content."""

import numpy as np
import torch

from ledger.samples.digest import digest_of
from tests.helpers.loops import Box, refusal


def test_a_digest_tells_contents_apart():
    ones = torch.ones(2, 3)
    batches = [
        *(ones, ones.T, ones.double(), ones.bfloat16(), ones * 2, ones[0, 0], ones[:0], ones.numpy(), [ones]),
        *({"a": ones}, {"b": ones}, ["ab", "c"], ["a", "bc"], [[1], 2], [[1, 2]], 1, 1.0, "1", None),
        *(Box(np.zeros(2), "cat"), Box(np.zeros(2), "dog"), np.array([{"a": 1}]), {1, 2}),
    ]
    assert len(set(map(digest_of, batches))) == len(batches)
    assert digest_of({"a": ones.T, "b": 1}) == digest_of({"b": 1, "a": torch.ones(3, 2).to_sparse()})
    assert "cannot hash the object" in refusal(digest_of, [object()])


class Annotated(torch.Tensor):
    """Like MONAI's `MetaTensor`, it takes fewer kinds of argument than torch's own."""

    def new_empty(self, size):
        return super().new_empty(size=size)


def test_a_subclass_of_tensor_is_hashed_by_its_values():
    values = torch.arange(6.0).view(2, 3).T
    assert digest_of(values.as_subclass(Annotated)) == digest_of(values) != digest_of(values + 1)
