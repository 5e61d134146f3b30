"""Writing the trainer's lines. Each is one write, so that the lines of several ranks do not mix."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import torch.distributed as dist


def say(text: str, every_rank: bool = False) -> None:
    if every_rank or dist.get_rank() == 0:
        sys.stdout.write(text + "\n")
        sys.stdout.flush()


@contextmanager
def output_reserved() -> Iterator[TextIO]:
    """Yields standard output. Whatever else prints, such as gloo or a dataset, goes to standard error."""
    sys.stdout.flush()
    with open(os.dup(1), "w", encoding="utf-8") as reserved:
        os.dup2(2, 1)
        try:
            yield reserved
        finally:
            sys.stdout.flush()
            os.dup2(reserved.fileno(), 1)


def warn(text: str) -> None:
    sys.stderr.write(f"warning: {text}\n")
