"""Putting the hooks into torch, once it is imported."""

import atexit
import functools
from collections.abc import Callable
from typing import Any

from ledger import hooks
from ledger.samples import noting
from ledger.watching import settings
from ledger.watching.boot.sitecustomize import after_import
from ledger.watching.process import harmless, this


def install() -> None:
    """Watch as the environment says."""
    if this.settings is None:
        this.settings = settings.inherited()
    _start()


@harmless
def _start() -> None:
    assert this.settings is not None
    this.settings.leave_sign(settings.TORCH)
    _hook()
    _note_group()


@functools.cache
def _hook() -> None:
    from ledger.watching import checkpoints, iterators, noted, values  # they rely on torch being as expected

    atexit.register(this.stop)  # early, so that it comes after the job's own
    iterators.hook()
    values.hook()
    noting.outside_loaders.append(noted.hear)
    hooks.hook_process_group(_init_process_group)
    hooks.hook_torch_files(checkpoints.torch_save, checkpoints.torch_load)
    after_import("torch.distributed.checkpoint", _hook_distributed_checkpoints)
    after_import("safetensors", _hook_safetensors)


@harmless
def _hook_distributed_checkpoints(package: Any) -> None:
    from ledger.watching import checkpoints

    hooks.hook_distributed_checkpoints(
        package, checkpoints.folder_save, checkpoints.async_save, checkpoints.folder_load
    )


@harmless
def _hook_safetensors(package: Any) -> None:
    from ledger.watching import checkpoints

    hooks.hook_safetensors_files(package, checkpoints.safetensors_save, checkpoints.safetensors_open)
    hooks.hook_safetensors_bytes(package, checkpoints.safetensors_to_bytes, checkpoints.safetensors_from_bytes)


def _init_process_group(plain: Callable[..., Any]) -> Callable[..., Any]:
    def init_process_group(*args: Any, **kwargs: Any) -> Any:
        result = plain(*args, **kwargs)
        _note_group()
        return result

    return init_process_group


@harmless
def _note_group() -> None:
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        this.started().note_group()
