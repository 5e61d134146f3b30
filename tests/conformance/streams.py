"""The frameworks' jobs on a stream. The data keeps no state that a resume could use, and draws in its workers."""

import random
from dataclasses import dataclass

import datasets
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.conformance.job import BATCH_SIZE, SIZE, Job, Samples
from tests.helpers.streams import own_part


class Stream(IterableDataset):
    """Its order depends on the epoch that it is told, and on the passes that it has counted itself."""

    def __init__(self, shard=(0, 1), size=SIZE):
        self.samples, self.shard, self.size = Samples(), shard, size
        self.epoch = self.passes = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.passes += 1
        order = random.Random(100 * self.epoch + self.passes).sample(range(self.size), self.size)
        for index in own_part(order, self.shard):
            sample, in_worker = self.samples[index], torch.utils.data.get_worker_info() is not None
            yield sample | {"features": sample["features"] + (torch.rand(3) if in_worker else 0)}


class SizedStream(Stream):
    def __len__(self):
        return self.size // self.shard[1]


def shuffled_by_datasets(shard):
    rows = [{name: torch.as_tensor(value).tolist() for name, value in Samples()[at].items()} for at in range(SIZE - 1)]
    table = datasets.Dataset.from_list([row | {"id": f"row {row['index']}"} for row in rows])
    stream = table.to_iterable_dataset(num_shards=4)
    return stream.shuffle(seed=3, buffer_size=5, max_buffer_input_shards=1).with_format("torch")


@dataclass
class StreamJob(Job):
    kind: object = Stream

    def dataset(self, splits_itself=False):
        """One that splits itself gives every rank a whole number of steps."""
        return self.kind((self.rank, self.world_size), SIZE - 1) if splits_itself else self.kind((0, 1))

    def loader(self, splits_itself=False, **settings):
        data = self.dataset(splits_itself)
        return DataLoader(data, BATCH_SIZE, drop_last=self.drop_last, num_workers=self.workers, **settings)

    def shuffled_loader(self):
        return self.loader(generator=torch.Generator().manual_seed(1))

    def loader_to_distribute(self):
        return self.loader(splits_itself=True)
