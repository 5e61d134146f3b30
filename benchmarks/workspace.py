"""The folder that the benchmarks write in, with the large runs that several of them read."""

import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmarks.processes import alone
from benchmarks.recordings import Recording, record_epochs
from benchmarks.sizes import Sizes
from benchmarks.stream_data import write_shards


@dataclass
class Workspace:
    path: Path
    sizes: Sizes

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.path))

    @cached_property
    def shards(self) -> Path:
        write_shards(folder := self.folder(), self.sizes.stream_samples)
        return folder

    @cached_property
    def short_run(self) -> Recording:
        return alone(record_epochs, self.folder(), self.sizes.samples, 1)

    @cached_property
    def long_run(self) -> Recording:
        return alone(record_epochs, self.folder(), self.sizes.samples, 10)
