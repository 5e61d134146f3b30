"""The folder that the benchmarks write in."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.sizes import Sizes


@dataclass
class Workspace:
    path: Path
    sizes: Sizes

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.path))
