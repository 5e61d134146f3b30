"""Walking through the containers that samples and batches are made of."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any


def fields_of(value: Any) -> dict[Any, Any] | None:
    """What a mapping, named tuple, dataclass or sequence holds, by name or number. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        return dict(enumerate(value))
    return None
