"""The mark by which a checkpoint of a watched job is known again: a hash of parts of the file."""

import os
from typing import IO

from xxhash import xxh3_64

_TAIL, _BLOCKS, _BLOCK = 1 << 16, 256, 64


def mark_of(file: IO[bytes]) -> str:
    """It reads the end, where `torch.save` puts checksums unless told not to, and the rest here and there."""
    file.seek(0, os.SEEK_END)
    size = file.tell()
    file.seek(0)
    hasher = xxh3_64(file.read(_BLOCK))
    for at in range(0, size - _TAIL, size // _BLOCKS + 1):
        file.seek(at)
        hasher.update(file.read(_BLOCK))
    file.seek(max(0, size - _TAIL))
    hasher.update(file.read())
    return f"{size:x}-{hasher.hexdigest()}"
