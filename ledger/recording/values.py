"""What `log` is given, as float64 bytes, without waiting for a GPU."""

import struct
from typing import Any, NamedTuple

import numpy as np
import torch

from ledger.errors import LedgerError

_NUMBER = struct.Struct("<d")
_LONGEST_NAME = 1024


class Value(NamedTuple):
    """One logged number, or one for each sample."""

    name: bytes
    per_sample: bool
    data: bytes | torch.Tensor
    """A tensor is a copy that is still on its way from the device, until `event` has happened."""
    event: Any = None

    @property
    def size(self) -> int:
        """How many numbers it has. That is 0 if it is one for each sample of a batch that has none left."""
        return len(self.data) // _NUMBER.size if isinstance(self.data, bytes) else self.data.numel()

    def ready(self) -> bool:
        return self.event is None or bool(self.event.query())

    def to_bytes(self) -> bytes:
        if isinstance(self.data, bytes):
            return self.data
        return _float64(self.data)


def _float64(tensor: torch.Tensor) -> bytes:
    # For a batch's worth of values this is quicker than going through numpy, and it knows bfloat16.
    numbers = (tensor if tensor.ndim == 1 else tensor.reshape(-1)).tolist()
    return struct.pack(f"<{len(numbers)}d", *numbers)


def capture(name: str, value: Any, samples: int, dropped: tuple[int, ...] = ()) -> Value:
    """The value as it is now: the loop may change a tensor in place afterwards."""
    if dropped and samples > 1 and _length(value) == samples:
        # `collate_fn` has put something in their place after all. Those values are not the samples' own.
        kept = [value[at] for at in range(samples) if at not in dropped]
        value = torch.stack(kept) if kept and isinstance(value, torch.Tensor) else kept
    samples -= len(dropped)
    text = name.encode(errors="backslashreplace")
    if not 0 < len(text) <= _LONGEST_NAME:
        raise LedgerError(f"The name of a logged value must have 1 to {_LONGEST_NAME} bytes, not {len(text)}.")
    if type(value) is float:
        return Value(text, False, _NUMBER.pack(value))
    if not isinstance(value, torch.Tensor):
        array = _numbers(name, value)
        return Value(text, _per_sample(name, array.shape, array.size, samples), array.astype("<f8").tobytes())
    per_sample = _per_sample(name, value.shape, value.numel(), samples)
    if value.is_complex() or value.is_meta or value.layout != torch.strided or hasattr(value, "to_local"):
        raise LedgerError(f"log({name}=...) needs a plain tensor of real numbers. For a DTensor, use to_local().")
    if value.is_cpu:
        return Value(text, per_sample, _float64(value))
    if value.device.type != _accelerator_type():
        # Torch has no events for such a device, as for XLA's, so this has to wait for it.
        return Value(text, per_sample, _float64(value.detach().cpu()))
    copy = value.detach().to("cpu", non_blocking=True)
    event = torch.Event(value.device)
    event.record(torch.accelerator.current_stream(value.device))
    return Value(text, per_sample, copy, event)


def _accelerator_type() -> str | None:
    try:
        return getattr(torch.accelerator.current_accelerator(), "type", None)
    except RuntimeError:  # how torch 2.6 says that there is none
        return None


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except TypeError:  # a number
        return None


def _numbers(name: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        array = np.asarray(None)
    if array.dtype.kind not in "biuf":
        raise LedgerError(f"log({name}=...) needs numbers or a tensor, not {value!r:.60}.")
    return array


def _per_sample(name: str, shape: tuple[int, ...], size: int, samples: int) -> bool:
    if shape and shape[0] == size == samples:
        return True
    if size != 1:
        raise LedgerError(
            f"log({name}=...) has the shape {tuple(shape)}, and the batch has {samples} samples. "
            "Log a scalar, or one value per sample."
        )
    return False
