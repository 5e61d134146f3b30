"""Checkpoints with other weights have other marks, also if their ends are alike."""

import io

import pytest
import torch
from safetensors.torch import save

from ledger.format.file_marks import mark_of


def weights(step):
    return {"body": torch.full((1 << 16,), float(step)), "frozen_head": torch.ones(1 << 16)}


@pytest.mark.parametrize("has_checksums", [True, False])
def test_of_torch(has_checksums, request):
    request.addfinalizer(lambda: torch.serialization.set_crc32_options(True))
    torch.serialization.set_crc32_options(has_checksums)
    files = [io.BytesIO() for _ in range(3)]
    for step, file in enumerate(files):
        torch.save(weights(step), file)
    assert len(set(map(mark_of, files))) == 3


def test_of_safetensors_whose_header_has_a_length_that_begins_like_a_zip_file():
    plain = int.from_bytes(save(weights(0), {"notes": ""})[:8], "little")
    notes = {"notes": "x" * (int.from_bytes(b"PK", "little") - plain)}
    files = [save(weights(step), notes) for step in range(3)]
    assert files[0].startswith(b"PK")
    assert len({mark_of(io.BytesIO(file)) for file in files}) == 3
