"""The benchmarks by name, in the order of the table."""

from collections.abc import Callable, Iterator

from benchmarks import first_batch, loop
from benchmarks.figures import Figure
from benchmarks.workspace import Workspace

BENCHMARKS: dict[str, Callable[[Workspace], Iterator[Figure]]] = {
    "loop": loop.usual,
    "worst-case": loop.worst_case,
    "first-batch": first_batch.usual,
    "first-batch-large": first_batch.large,
}
