"""A dataset that costs nothing, for the benchmarks that are about the order and the files."""

from typing import Any

from torch.utils.data import DataLoader, Dataset, DistributedSampler

BATCH_SIZE = 256


class Numbers(Dataset[int]):
    """Sample i is the number i."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitems__(self, indices: list[int]) -> list[int]:
        return indices


def numbers_loader(
    length: int,
    sampler: type[DistributedSampler[int]] = DistributedSampler,
    loader: type[DataLoader[Any]] = DataLoader,
    world_size: int = 1,
    rank: int = 0,
    batch_size: int = BATCH_SIZE,
) -> DataLoader[int]:
    """Its batches are lists of their own indices."""
    data = Numbers(length)
    return loader(data, batch_size, sampler=sampler(data, world_size, rank), collate_fn=list)
