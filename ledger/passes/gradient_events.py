"""Hearing the gradient work of this process: each backward pass, and each step of an optimizer.

The hooks are put in when a loader first needs them.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol, cast

import torch

from ledger.hooks import hook_gradient_work

# The public `torch.compiler.disable` imports the compiler at once, which takes seconds. Torch's optimizers use this.
_never_compiled: Callable[[Any], Any] = torch._disable_dynamo  # type: ignore[attr-defined]  # noqa: SLF001
operations: Callable[[], int] = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]  # noqa: SLF001
"""The number that autograd gives this thread's next operation."""


class Listener(Protocol):
    """What follows one loader. It is called on the thread that does the work."""

    def backward(self, losses: Any) -> None:
        """A backward pass is about to start from that tensor, or from those."""

    def step(self, optimizer: Any) -> None: ...


class _Hidden:
    """Work that calls no hook."""

    has_stepped = False
    """Whether a compiled optimizer has stepped. Compiled code can set a flag, and can do no more."""
    is_replayed = False
    """Whether the job has captured gradient work in a CUDA graph, which it then repeats out of sight."""


class _Thread(threading.local):
    """What one thread is doing."""

    is_in_backward = is_in_scaler = has_made_backward = False
    recomputed = 0
    """The operations that it has made inside backward passes, as activation checkpointing does."""


hidden, _thread = _Hidden(), _Thread()
_listeners: tuple[weakref.ref[Listener], ...] = ()
_lock = threading.Lock()


def own_operations() -> int:
    """How many operations this thread has made outside backward passes."""
    return operations() - _thread.recomputed


def listen(listener: Listener) -> None:
    """Tell it of all work from now on, for as long as it lives."""
    global _listeners
    with _lock:
        _install()
        _listeners = *(other for other in _listeners if other() not in (None, listener)), weakref.ref(listener)


def catch_up() -> None:
    """Tell of a compiled optimizer's step, if this thread is one that trains."""
    if hidden.has_stepped and _thread.has_made_backward:
        hidden.has_stepped = False
        _tell_step(hidden)


def _tell_backward(losses: Any) -> None:
    catch_up()
    _thread.has_made_backward = True
    if not is_captured():
        for reference in _listeners:
            if (listener := reference()) is not None:
                listener.backward(losses)


@_never_compiled
def _tell_step(optimizer: object) -> None:
    # An optimizer that steps within a backward pass, or for a scaler, does so as a part of that.
    if not (_thread.is_in_backward or _thread.is_in_scaler or is_captured()):
        for reference in _listeners:
            if (listener := reference()) is not None:
                listener.step(optimizer)


def is_captured() -> bool:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # type: ignore[no-untyped-call]
        hidden.is_replayed = True
    return hidden.is_replayed


def _after_step(optimizer: object) -> None:
    if torch.compiler.is_compiling():
        hidden.has_stepped = True
    else:
        _tell_step(optimizer)


@functools.cache
def _install() -> None:
    hook_gradient_work(_heard_backward, _heard_scaler_step, _after_step)


def _heard_backward(plain_backward: Callable[..., None]) -> Callable[..., None]:
    @_never_compiled
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        if _thread.is_in_backward:  # as for activation checkpointing
            return plain_backward(tensors, *args, **kwargs)
        _tell_backward(tensors)
        _thread.is_in_backward, before = True, operations()
        try:
            return plain_backward(tensors, *args, **kwargs)
        finally:
            _thread.is_in_backward = False
            _thread.recomputed += operations() - before

    return cast(Callable[..., None], backward)


def _heard_scaler_step(plain_step: Callable[..., Any]) -> Callable[..., Any]:
    """A scaler that skips a step does not call the optimizer."""

    @functools.wraps(plain_step)
    def step(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            hidden.has_stepped = True
            return plain_step(self, optimizer, *args, **kwargs)
        _thread.is_in_scaler = True
        try:
            result = plain_step(self, optimizer, *args, **kwargs)
        finally:
            _thread.is_in_scaler = False
        _tell_step(optimizer)
        return result

    return step


def _forget_listeners() -> None:
    """A forked child must leave its parent's loaders alone."""
    global _listeners, _lock
    _listeners, _lock = (), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_listeners)
