"""Hearing `set_epoch` on the user's own sampler, and calling it without being heard."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from ledger.order.wrapping import layers


class Listener(Protocol):
    """A loader that wants to know when the user sets the sampler's epoch."""

    def set_epoch(self, epoch: int) -> None: ...


class _Quiet(threading.local):
    """Whether this thread's calls of `set_epoch` are the ledger's own, and not the user's."""

    on = False


_quiet = _Quiet()


@contextmanager
def _quietly() -> Iterator[None]:
    before, _quiet.on = _quiet.on, True
    try:
        yield
    finally:
        _quiet.on = before


class _Hook:
    """Stands in for one sampler's `set_epoch`. Watching its `epoch` would miss a call with the same number.

    Samplers that release 0.1.0 touched pickle this class by its module and name, so both stay.
    """

    def __init__(self, sampler: Any, unheard: int | None = None) -> None:
        self.sampler, self.unheard = sampler, unheard
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()

    def __call__(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        if not _quiet.on:
            for listener in list(self.listeners):
                listener.set_epoch(epoch)
            self.unheard = None if self.listeners else epoch
        with _quietly():
            return type(self.sampler).set_epoch(self.sampler, epoch, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (self.sampler, self.unheard)


def _with_epochs(sampler: Any) -> list[Any]:
    """The sampler and the one inside a batch sampler, outermost first, as far as they have `set_epoch`."""
    return [one for one in layers(sampler) if hasattr(type(one), "set_epoch")]


def listen(sampler: Any, listener: Listener) -> int | None:
    """Pass the user's calls on to `listener`. Returns an epoch that they set before, if any."""
    earlier = None
    for one in _with_epochs(sampler):
        hook = one.set_epoch
        if not isinstance(hook, _Hook) or hook.sampler is not one:
            epoch = getattr(one, "epoch", None)
            hook = _Hook(one, epoch if type(epoch) is int and epoch > 0 else None)
            with suppress(AttributeError):  # a sampler with slots cannot be heard
                one.set_epoch = hook
        hook.listeners.add(listener)
        earlier, hook.unheard = earlier or hook.unheard, None
    return earlier


def stop_listening(sampler: Any, listener: Listener) -> None:
    for one in _with_epochs(sampler):
        if isinstance(one.set_epoch, _Hook):
            one.set_epoch.listeners.discard(listener)


def tell_epoch(sampler: Any, epoch: int) -> None:
    with _quietly():
        for one in _with_epochs(sampler)[:1]:
            type(one).set_epoch(one, epoch)
