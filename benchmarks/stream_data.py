"""The streams that the benchmarks read. In each, a sample's key is its number, which its content has too."""

import io
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

# With two workers, 10% and 90% of the stream are both in the middle of a shard.
SHARDS = 10
_TOKENS = 256
_ROW_GROUP = 1000


def write_shards(folder: Path, samples: int) -> None:
    """The same sequences of tokens as tar files and as Parquet files."""
    for shard, numbers in enumerate(np.array_split(np.arange(samples), SHARDS)):
        tokens = np.random.default_rng(shard).integers(50_000, size=(len(numbers), _TOKENS), dtype=np.int32)
        table = pa.table({"__key__": list(map(str, numbers)), "cls": numbers, "npy": list(tokens)})
        pq.write_table(table, folder / f"{shard}.parquet", row_group_size=_ROW_GROUP)
        with tarfile.open(folder / f"{shard}.tar", "w") as archive:
            for number, row in zip(numbers, tokens, strict=True):
                np.save(array := io.BytesIO(), row)
                for suffix, content in ("cls", b"%d" % number), ("npy", array.getvalue()):
                    member = tarfile.TarInfo(f"{number}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))


# These two import their libraries late, to keep them out of the other benchmarks' processes.


def from_tar(folder: Path) -> Any:
    import webdataset

    return webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=False).decode()


def from_parquet(folder: Path) -> Any:
    import datasets

    files = sorted(map(str, folder.glob("*.parquet")))
    return datasets.IterableDataset.from_parquet(files, cache_dir=str(folder / "cache")).with_format("torch")


class Counter(IterableDataset[dict[str, Any]]):
    """It costs next to nothing, and has a sound state. Ranks and workers take turns in each range."""

    def __init__(self, *ranges: range) -> None:
        self._ranges: Sequence[range] = ranges
        self._rank, self._ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self._given = self._start = 0

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._given, self._start = self._start, 0
        return self._samples(self._given)

    def _samples(self, start: int) -> Iterator[dict[str, Any]]:
        info = get_worker_info()
        for numbers in self._ranges:
            own = numbers[self._rank :: self._ranks][slice(info.id, None, info.num_workers) if info else slice(None)]
            for number in own[start:]:
                self._given += 1
                yield {"__key__": str(number), "cls": number}
            start = max(0, start - len(own))

    def state_dict(self) -> dict[str, int]:
        return {"given": self._given}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._start = state["given"]
