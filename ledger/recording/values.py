"""What `log` is given, as float64 bytes, without waiting for a GPU."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from ledger.errors import CannotLog
from ledger.format import frames

_NUMBER = struct.Struct("<d")
_LONGEST_NAME = 1024


class Value(NamedTuple):
    """One logged number, or one for each sample."""

    name: bytes
    per_sample: bool
    data: bytes | torch.Tensor
    """A tensor is a copy that is still on its way from the device, until `event` has happened."""
    event: Any = None
    convert: Callable[[np.ndarray], Any] | None = None
    """What is done to the numbers once they have arrived."""
    total: Any = None
    """With one for each sample: a `Value` for the whole batch, if that is not their mean."""

    @property
    def flags(self) -> int:
        return frames.PER_SAMPLE * self.per_sample | frames.HAS_TOTAL * (self.total is not None)

    @property
    def size(self) -> int:
        """How many numbers it has. That is 0 if it is one for each sample of a batch that has none left."""
        return len(self.data) // _NUMBER.size if isinstance(self.data, bytes) else self.data.numel()

    def ready(self) -> bool:
        return (self.event is None or bool(self.event.query())) and (self.total is None or self.total.ready())

    def to_bytes(self) -> bytes:
        data = self.data if isinstance(self.data, bytes) else _float64(self.data)
        if self.convert is not None:
            with np.errstate(all="ignore"):
                data = np.asarray(self.convert(np.frombuffer(data, "<f8")), "<f8").tobytes()
        return data if self.total is None else self.total.to_bytes() + data


class _Split(NamedTuple):
    """A dimension of a DTensor's mesh along which the processes hold different things."""

    placement: Any
    at: int
    processes: int


def _float64(tensor: torch.Tensor) -> bytes:
    # For a batch's worth of values this is quicker than going through numpy, and it knows bfloat16.
    numbers = (tensor if tensor.ndim == 1 else tensor.reshape(-1)).tolist()
    return struct.pack(f"<{len(numbers)}d", *numbers)


def capture(name: str, value: Any, samples: int, dropped: tuple[int, ...] = ()) -> Value:
    """The value as it is now: the loop may change a tensor in place afterwards."""
    if type(value) is not torch.Tensor and isinstance(value, torch.Tensor):
        if hasattr(value, "placements"):  # importing DTensor takes most of a second
            name, value = _own_part(name, value.detach(), {samples, samples - len(dropped)})
            if value is None:
                return Value(b"", False, b"")
        value = _plain(name, value)
    if dropped and samples > 1 and _length(value) == samples:
        # `collate_fn` has put something in their place after all. Those values are not the samples' own.
        kept = [value[at] for at in range(samples) if at not in dropped]
        value = torch.stack(kept) if kept and isinstance(value, torch.Tensor) else kept
    samples -= len(dropped)
    text = name.encode(errors="backslashreplace")
    if not 0 < len(text) <= _LONGEST_NAME:
        raise CannotLog(f"The name of a logged value must have 1 to {_LONGEST_NAME} bytes, not {len(text)}.")
    if type(value) is float:
        return Value(text, False, _NUMBER.pack(value))
    if not isinstance(value, torch.Tensor):
        array = _numbers(name, value)
        return Value(text, _per_sample(name, array.shape, array.size, samples), array.astype("<f8").tobytes())
    per_sample = _per_sample(name, value.shape, value.numel(), samples)
    if value.is_complex() or value.is_meta or value.layout != torch.strided:
        raise CannotLog(f"log({name}=...) needs a dense tensor of real numbers.")
    if value.is_cpu:
        return Value(text, per_sample, _float64(value))
    if value.device.type != _accelerator_type():
        # Torch has no events for such a device, as for XLA's, so this has to wait for it.
        return Value(text, per_sample, _float64(value.detach().cpu()))
    (copy,), event = sent_to_cpu([value])
    return Value(text, per_sample, copy, event)


def sent_to_cpu(tensors: list[Any]) -> tuple[list[Any], Any]:
    """Copies that are whole once the event has happened. That is None for tensors on the CPU. None stays None."""
    copies = [None if tensor is None else tensor.detach().to("cpu", non_blocking=True) for tensor in tensors]
    if tensors[0].is_cpu:
        return copies, None
    event = torch.Event(tensors[0].device)
    event.record(torch.accelerator.current_stream(tensors[0].device))
    return copies, event


def is_quick_to_capture(value: Any) -> bool:
    """Whether `capture` takes it without waiting for its device."""
    return not isinstance(value, torch.Tensor) or value.is_cpu or value.device.type == _accelerator_type()


def _plain(name: str, value: torch.Tensor) -> torch.Tensor:
    """A subclass may have no storage of its own, or give torch's methods other meanings. Any can be copied from."""
    plain = torch.empty(value.shape, dtype=value.dtype, device=value.device)
    try:
        plain.copy_(value.detach())
    except (RuntimeError, TypeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
        raise CannotLog(
            f"log({name}=...) cannot copy this {type(value).__name__} to a plain tensor: {cause}"
        ) from error
    return plain


def _own_part(name: str, value: Any, batch_sizes: set[int]) -> tuple[str, torch.Tensor | None]:
    """What this process holds of a DTensor, if anything, and the name under which that is true.

    The other processes may not be logging, so nothing is sent to them. What is only a part of the batch's value gets a
    name of its own, since processes that share a batch would otherwise overwrite each other's.
    """
    mesh, local = value.device_mesh, value.to_local()
    if (coordinates := mesh.get_coordinate()) is None or not local.numel():
        return name, None
    splits = [
        _Split(placement, at, count)
        for placement, at, count in zip(value.placements, coordinates, mesh.shape, strict=True)
        if count > 1 and not placement.is_replicate()
    ]
    # Data parallelism shards the values of all ranks' batches, and this process then holds those of its own.
    is_own_batch = local.numel() in batch_sizes and value.numel() not in batch_sizes
    if local.numel() != value.numel() and not is_own_batch:
        start = _first_row(name, value, splits)
        local = torch.nn.functional.pad(local.reshape(-1), (start, value.numel() - start - local.numel()))
        local = local.reshape(value.shape)
    else:
        splits = [split for split in splits if split.placement.is_partial()]
    if not splits:
        return name, local
    part = np.ravel_multi_index([split.at for split in splits], [split.processes for split in splits])
    return f"{name}.part{part}", local


def _first_row(name: str, value: Any, splits: list[_Split]) -> int:
    """Where this process's rows begin. Each dimension of the mesh cuts them as `torch.chunk` does."""
    start, rows = 0, value.shape[0]
    for placement, at, count in splits:
        if hasattr(placement, "split_factor"):
            raise CannotLog(f"log({name}=...) cannot tell the samples of a strided shard. Log its full_tensor().")
        if placement.is_shard(0):
            chunk = -(-rows // count)
            start, rows = start + at * chunk, min(chunk, rows - at * chunk)
    return start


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
        raise CannotLog(f"log({name}=...) needs numbers or a tensor, not {value!r:.60}.")
    return array


def _per_sample(name: str, shape: tuple[int, ...], size: int, samples: int) -> bool:
    if shape and shape[0] == size == samples:
        return True
    if size != 1:
        raise CannotLog(
            f"log({name}=...) has the shape {tuple(shape)}, and the batch has {samples} samples. "
            "Log a scalar, or one value per sample."
        )
    return False
