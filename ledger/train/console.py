"""Writing the trainer's lines. Each is one write, so that the lines of several ranks do not mix."""

import sys

import torch.distributed as dist


def say(text: str, every_rank: bool = False) -> None:
    if every_rank or dist.get_rank() == 0:
        sys.stdout.write(text + "\n")
        sys.stdout.flush()


def warn(text: str) -> None:
    sys.stderr.write(f"warning: {text}\n")
