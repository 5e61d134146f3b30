"""One checkpoint file on a disk: what it holds, and loading it with checks."""

import zipfile
from pathlib import Path
from typing import Any, TypedDict, cast

import torch

from ledger import LedgerError
from ledger.buckets.urls import Url


class Checkpoint(TypedDict):
    """What one checkpoint file holds."""

    step: int
    """The next step to train."""
    model: dict[str, Any]
    optimizer: dict[str, Any]
    data: dict[str, Any]
    """The loader's state."""
    settings: dict[str, Any]


def load_file(path: Path, step: int, origin: Path | Url) -> Checkpoint:
    """The checkpoint of `step` at `path`. Errors name `origin`, since `path` may be only a download of that."""
    try:
        # torch.save writes checksums, but torch.load does not look at them.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is not None:
                raise ValueError("a checksum does not match")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if not Checkpoint.__required_keys__ <= checkpoint.keys() or checkpoint["step"] != step:
            raise ValueError(f"it is not this trainer's checkpoint of step {step}")
    except Exception as error:
        raise LedgerError(
            f"Cannot load {origin}: {error}. Restore it, or remove it to use the checkpoint before it."
        ) from error
    return cast(Checkpoint, checkpoint)
