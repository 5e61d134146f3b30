"""A hash of a batch's content that is the same in every process. Released runs depend on its encoding."""

import datetime
import enum
import numbers
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from ledger.errors import LedgerError
from ledger.samples.fields import fields_of

_DEEPEST = 64


def digest_of(batch: Any) -> int:
    hasher = xxh3_64()
    for piece in _pieces(batch, 0):
        data = piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece
        hasher.update(len(data).to_bytes(8, "little"))
        hasher.update(data)
    return hasher.intdigest() >> 1


def _pieces(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor) and value.is_nested:
        value = list(value.unbind())
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
        yield f"{value.dtype}{list(value.shape)}"
        # Into a plain tensor, since a subclass such as MONAI's gives torch's methods meanings of its own.
        plain = torch.empty(dense.shape, dtype=dense.dtype, device="cpu")
        plain.copy_(dense)
        yield plain.view(-1).view(torch.uint8).numpy().data
    elif isinstance(value, np.ndarray | np.generic):
        yield f"{value.dtype.str}{list(value.shape)}"
        yield from _pieces(value.tolist(), depth + 1) if value.dtype.hasobject else [value.tobytes()]
    elif value is None or isinstance(value, str | bytes | numbers.Number | enum.Enum | datetime.date):
        yield ascii(value)
    elif isinstance(value, type):  # a graph batch holds the classes of its parts
        yield value.__qualname__
    elif isinstance(value, os.PathLike | torch.dtype | torch.device):
        yield str(value)
    elif isinstance(value, set | frozenset):
        yield str(sorted(map(digest_of, value)))
    elif (fields := fields_of(value)) is None and hasattr(value, "tobytes"):  # such as an image
        yield value.tobytes()
    else:
        fields = getattr(value, "__dict__", None) if fields is None else fields
        if fields is None or depth > _DEEPEST:
            raise LedgerError(
                f"digest=True cannot hash the {type(value).__name__} in this batch. Let collate_fn return "
                "tensors, arrays, numbers and text in containers, or leave digest off."
            )
        yield f"{len(fields)} fields"
        for name in sorted(fields, key=ascii):
            yield ascii(name)
            yield from _pieces(fields[name], depth + 1)
