"""The mark by which a checkpoint of a watched job is known again: a hash of parts of the file."""

import os
import zipfile
from typing import IO

from xxhash import xxh3_64

_TAIL, _BLOCKS, _BLOCK = 1 << 16, 256, 64


def mark_of(file: IO[bytes]) -> str:
    """Of its two ends, and of a larger file's checksums. One that has none is read here and there."""
    file.seek(0, os.SEEK_END)
    size = file.tell()
    file.seek(0)
    hasher = xxh3_64(file.read(_BLOCK))
    hasher.update(checksums := _checksums(file) if size > _TAIL else b"")
    for at in () if any(checksums) else range(0, size - _TAIL, size // _BLOCKS + 1):
        file.seek(at)
        hasher.update(file.read(_BLOCK))
    file.seek(max(0, size - _TAIL))
    hasher.update(file.read())
    return f"{size:x}-{hasher.hexdigest()}"


def _checksums(file: IO[bytes]) -> bytes:
    """`torch.save` writes a zip file, which ends in them. To read only that spares a remote file a second download."""
    try:
        with zipfile.ZipFile(file) as archive:
            return b"".join(part.CRC.to_bytes(4) for part in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError):
        return b""
