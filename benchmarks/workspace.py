"""The folder that the benchmarks write in, with the large runs that several of them read."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.processes import alone
from benchmarks.recordings import Recording, record_epochs
from benchmarks.sizes import Sizes
from benchmarks.stream_data import write_shards

T = TypeVar("T")


@dataclass
class Workspace:
    path: Path
    sizes: Sizes
    _made: dict[Any, Any] = field(default_factory=dict)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.path))

    def once(self, make: Callable[[Path, int], T], size: int) -> T:
        """What `make` gives for a new folder, the first time that a benchmark asks for that size."""
        if (make, size) not in self._made:
            self._made[make, size] = make(self.folder(), size)
        return self._made[make, size]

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
