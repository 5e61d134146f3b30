"""The benchmarks by name, in the order of the table."""

from collections.abc import Callable, Iterator

from benchmarks import (
    adapt,
    command,
    disk,
    find,
    first_batch,
    gather,
    growth,
    histories,
    huge_dataset,
    index,
    journals,
    keys,
    loop,
    shuffle,
    step,
    stream_loop,
    stream_memory,
    stream_resume,
    training,
    witness,
    worst,
)
from benchmarks.figures import Figure
from benchmarks.workspace import Workspace

BENCHMARKS: dict[str, Callable[[Workspace], Iterator[Figure]]] = {
    "loop": loop.usual,
    "worst-case": loop.worst_case,
    "witness": witness.figures,
    "training": training.figures,
    "first-batch": first_batch.usual,
    "first-batch-large": first_batch.large,
    "adapt": adapt.figures,
    "shuffle": shuffle.figures,
    "disk": disk.figures,
    "step": step.figures,
    "find": find.figures,
    "index": index.usual,
    "index-large": index.large,
    "worst": worst.speed,
    "wrong-labels": worst.wrong_labels,
    "command": command.figures,
    "gather": gather.figures,
    "writer": growth.writer,
    "readers": growth.readers,
    "histories": histories.figures,
    "huge-dataset": huge_dataset.figures,
    "journals": journals.figures,
    "keys": keys.figures,
    "stream-loop": stream_loop.figures,
    "stream-resume": stream_resume.figures,
    "stream-memory": stream_memory.recording,
    "stream-adapt": stream_memory.leaving_out,
}
