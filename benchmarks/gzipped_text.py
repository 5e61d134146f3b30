"""The record that people write by hand: a gzipped line for each batch, with its step and then its indices."""

import gzip
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import ledger

_STEPS_AT_ONCE = 4096


def write_text(run_path: Path, path: Path) -> None:
    """Lines such as `17: 5 90 23 `, at gzip's default level."""
    run = ledger.open(run_path)

    def pieces() -> Iterator[pa.Table]:
        for start in run.steps[::_STEPS_AT_ONCE]:
            yield run.batches(step=range(start, start + _STEPS_AT_ONCE)).select(["step", "indices"])

    def compressed(rows: pa.Table) -> bytes:
        indices = pc.binary_join(rows["indices"].cast(pa.list_(pa.string())), " ")
        lines = pc.binary_join_element_wise(rows["step"].cast(pa.string()), ": ", indices, " \n", "")
        return gzip.compress("".join(lines.to_pylist()).encode(), 6)

    with path.open("wb") as file, ThreadPoolExecutor() as pool:
        file.writelines(pool.map(compressed, pieces()))


def scan_text(path: Path, index: int) -> list[int]:
    """The steps with that index. It searches the bytes, and parses only the lines that match."""
    needle, steps = b" %d " % index, []
    with gzip.open(path) as file:
        while text := file.read(1 << 20) + file.readline():
            at = -1
            while (at := text.find(needle, at + 1)) >= 0:
                line = text.rfind(b"\n", 0, at) + 1
                steps.append(int(text[line : text.index(b":", line)]))
    return steps
