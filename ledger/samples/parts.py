"""Looking through torch's `Subset` and `ConcatDataset` at the datasets that load the samples."""

import bisect
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def parts_of(dataset: Any) -> list[Any]:
    """Each of them once. For any other dataset, that is itself."""
    if type(dataset) is Subset:
        return parts_of(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return list({id(part): part for inner in dataset.datasets for part in parts_of(inner)}.values())
    return [dataset]


def part_with(dataset: Any, index: int) -> Any:
    """The one that loads that sample."""
    while type(dataset) in (Subset, ConcatDataset):
        if type(dataset) is Subset:
            dataset, index = dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset)
        else:
            at = bisect.bisect_right(dataset.cumulative_sizes, index)
            dataset, index = dataset.datasets[at], index - (dataset.cumulative_sizes[at - 1] if at else 0)
    return dataset
