"""The hooks in torch's loader and its iterators, in the training process."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ledger import hooks
from ledger.watching import loaders
from ledger.watching.process import harmless, this, thread

if TYPE_CHECKING:
    from ledger.watching.passes import Pass

_PASS, _TAPPED = "_ledger_pass", "_ledger_tapped"
_NOT_SEEN = "A batch has come from a fetcher that is not torch's own, so its samples are not known."


def hook() -> None:
    hooks.hook_loaders(_made, _length, _iterated, _reset, _next_batch)
    if this.settings is not None and this.settings.replay is not None:
        hooks.hook_next_index(_next_index)


def _made(plain: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        plain(self, *args, **kwargs)
        _note_made(self)

    return __init__


_note_made, _note_length = harmless(loaders.note_made), harmless(loaders.note_length)


def _length(plain: Callable[[Any], int]) -> Callable[[Any], int]:
    def __len__(self: Any) -> int:
        _note_length(self, length := plain(self))
        return length

    return __len__


def _iterated(plain: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        plain(self, loader, *args, **kwargs)
        _tap(self, loader)

    return __init__


@harmless
def _tap(iterator: Any, loader: Any) -> None:
    """A loader that `record` reads, or that a worker's dataset has inside it, is left alone."""
    from torch.utils.data import get_worker_info

    if get_worker_info() is None and not loaders.is_the_ledgers(loader):
        from ledger.watching.tap import Tapped

        assert this.settings is not None
        if in_workers := iterator._num_workers > 0:
            hooks.hook_arrivals(iterator.__class__, _arrival)
        tapped = Tapped(iterator._collate_fn, in_workers, this.settings.key_of)
        vars(iterator)[_PASS] = this.started().open_pass(iterator, loader, tapped)
        iterator._collate_fn = vars(iterator)[_TAPPED] = tapped


def _reset(plain: Callable[..., None]) -> Callable[..., None]:
    def _reset(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        plain(self, loader, *args, **kwargs)
        _begin_again(self, loader)

    return _reset


@harmless
def _begin_again(iterator: Any, loader: Any) -> None:
    """The workers are about to get their first indices. Persistent ones keep their iterator from pass to pass."""
    if (earlier := vars(iterator).get(_PASS)) is not None and earlier.is_begun:
        earlier.iterator = None
        vars(iterator)[_PASS] = this.started().open_pass(iterator, loader, vars(iterator)[_TAPPED])
    elif earlier is not None:
        earlier.note_epoch()


def _arrival(plain: Callable[..., Any]) -> Callable[..., Any]:
    from ledger.watching.tap import Parcel

    def _process_data(self: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        if type(data) is Parcel:
            vars(self)[_TAPPED].note, data = data.note, data.batch
        return plain(self, data, *args, **kwargs)

    return _process_data


def _next_batch(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def __next__(self: Any) -> Any:
        pass_: Pass | None = self.__dict__.get(_PASS)
        if pass_ is not None and not pass_.given:
            _before_first(pass_)
        was_loading, thread.is_loading, began = thread.is_loading, True, time.perf_counter()
        try:
            batch = plain(self)
        except StopIteration:
            if pass_ is not None:
                _run_out(pass_)
            raise
        finally:
            thread.is_loading = was_loading
        if pass_ is not None:
            if pass_.round and pass_.has_made_round:
                pass_ = self.__dict__[_PASS] = pass_.next_round()
            _give(pass_, batch, time.perf_counter() - began)
        return batch

    return __next__


@harmless
def _before_first(pass_: "Pass") -> None:
    if not pass_.tapped.in_workers:
        pass_.note_epoch()


@harmless
def _give(pass_: "Pass", batch: Any, waited: float) -> None:
    note, pass_.tapped.note = pass_.tapped.note, None
    if note is None or isinstance(note, str):
        this.stand_aside(note or _NOT_SEEN)
    elif (watcher := this.watcher) is not None and (note.count or note.asked is not None):
        watcher.give(pass_, note, batch, waited)


@harmless
def _run_out(pass_: "Pass") -> None:
    if this.watcher is not None:
        this.watcher.run_out(pass_)


def _next_index(plain: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def _next_index(self: Any) -> Any:
        pass_: Pass | None = vars(self).get(_PASS)
        return plain(self) if pass_ is None or pass_.script is None else pass_.script.next_index(lambda: plain(self))

    return _next_index
