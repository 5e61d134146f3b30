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


class Remote(io.BytesIO):
    """Each read at another place would be a request."""

    reads = 0

    def read(self, *size):
        self.reads += 1
        return super().read(*size)


def test_one_changed_tensor_among_thousands_shows_in_a_few_reads():
    files = [Remote() for _ in range(2)]
    for step, file in enumerate(files):
        torch.save([torch.full((64,), float(step * (at == 3))) for at in range(3000)], file)
    assert len(set(map(mark_of, files))) == 2
    assert files[0].reads < 10


def test_of_safetensors_whose_header_has_a_length_that_begins_like_a_zip_file():
    plain = int.from_bytes(save(weights(0), {"notes": ""})[:8], "little")
    notes = {"notes": "x" * (int.from_bytes(b"PK", "little") - plain)}
    files = [save(weights(step), notes) for step in range(3)]
    assert files[0].startswith(b"PK")
    assert len({mark_of(io.BytesIO(file)) for file in files}) == 3
