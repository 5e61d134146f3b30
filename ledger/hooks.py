"""Every place where the ledger puts code into a class or a module of somebody else's, or reads the call stack.

| hook | why |
| --- | --- |
| `torch.autograd.backward`, `GradScaler.step` and torch's own hook for optimizers | to hear gradient work |
| `saved_tensors_hooks`, in older versions of torch | to know whether a graph can be read without running them |
| `set_epoch`, on the class of a sampler or a dataset, while a loader listens | to hear the job choose an epoch |
| `map` and `select_columns` of `datasets`, while TRL prepares its data | to follow each row into its pack |
| `skip_first_batches`, while a `LedgerTrainer` trains on Transformers before 5.25 | the loader has resumed already |
| the call stack | to warn at the user's line, and to know a signal's handler, a prefetcher and a loader built again |

A watched job has these too. Torch has no public way to hear of the private ones among them.

| hook | why |
| --- | --- |
| `DataLoader`, its iterators and their fetchers | to see each batch, and what it was loaded from |
| `GradScaler.scale`, the norm of the gradients, and torch's hook before an optimizer's step | for the values |
| saving and loading, in `torch`, `torch.distributed.checkpoint` and safetensors | to tie a relaunch to its parent |
| `init_process_group` | to learn the rank |

No hook changes what the job computes. This module imports torch only when it is asked for the first of them.
"""

import functools
import itertools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol

_PACKAGE = os.path.dirname(__file__) + os.sep

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Takes a function of torch's, and gives the one that stands in for it."""


class _StepHook:
    """dill can take torch's list of hooks into a checkpoint, which must then load where the ledger is not installed."""

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __call__(self, optimizer: Any, *_: object) -> None:
        self.function(optimizer)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (None, "__init__")  # it takes any arguments, and does nothing


def hook_gradient_work(wrap_backward: Wrap, wrap_scaler_step: Wrap, after_step: Callable[..., None]) -> None:
    """For good: to take a hook out of torch's list while another thread is in a step would raise there."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    _wrap(torch.autograd, "backward", wrap_backward)  # `Tensor.backward` calls it
    torch.amp.GradScaler.step = wrap_scaler_step(torch.amp.GradScaler.step)  # type: ignore[method-assign]
    register_optimizer_step_post_hook(_StepHook(after_step))
    if not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):  # noqa: SLF001
        _wrap(torch.autograd.graph.saved_tensors_hooks, "__enter__", _noting_use)


saving_hooks_used = False


def _noting_use(plain: Callable[..., Any]) -> Callable[..., Any]:
    def enter(self: Any) -> Any:
        global saving_hooks_used
        saving_hooks_used = True
        return plain(self)

    return enter


def _wrap(owner: Any, name: str, wrap: Wrap, *also: Any) -> None:
    """`also` are the modules that have imported the function."""
    from torch.jit._builtins import _find_builtin, _register_builtin

    plain = getattr(owner, name)
    wrapped = functools.wraps(plain)(wrap(plain))
    if (operator := _find_builtin(plain)) is not None:  # type: ignore[no-untyped-call]
        _register_builtin(wrapped, operator)  # TorchScript knows it by its id
    for place in owner, *(module for module in also if getattr(module, name, None) is plain):
        setattr(place, name, wrapped)


def hook_loaders(made: Wrap, length: Wrap, iterated: Wrap, reset: Wrap, next_batch: Wrap) -> None:
    from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

    _wrap(_BaseDataLoaderIter, "__next__", next_batch)
    _wrap(_BaseDataLoaderIter, "_reset", reset)
    _wrap(_BaseDataLoaderIter, "__init__", iterated)
    _wrap(DataLoader, "__len__", length)
    _wrap(DataLoader, "__init__", made)


@functools.cache
def hook_fetchers(fetch: Wrap, open_stream: Wrap) -> None:
    from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher

    _wrap(_MapDatasetFetcher, "fetch", fetch)
    _wrap(_IterableDatasetFetcher, "fetch", fetch)
    _wrap(_IterableDatasetFetcher, "__init__", open_stream)


def reseed_worker(base_seed: int) -> tuple[int, Any]:
    """Tell a worker that torch has started it with that seed. Returns what torch gives its generators, and numpy's."""
    from torch.utils.data._utils.worker import _generate_state, get_worker_info

    info: Any = get_worker_info()
    object.__setattr__(info, "seed", base_seed + info.id)
    return info.seed, _generate_state(base_seed, info.id)  # type: ignore[no-untyped-call]


@functools.cache
def hook_arrivals(iterator_class: type, arrival: Wrap) -> None:
    """The method by which a kind of iterator takes each batch from its workers, before it does anything with it."""
    _wrap(iterator_class, "_process_data", arrival)


def hook_next_index(next_index: Wrap) -> None:
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    _wrap(_BaseDataLoaderIter, "_next_index", next_index)


def hook_values(scale: Wrap, norm: Wrap, before_step: Callable[..., None]) -> None:
    import torch
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    _wrap(torch.amp.GradScaler, "scale", scale)
    _wrap(torch.nn.utils.clip_grad, "_get_total_norm", norm)  # `clip_grad_norm_` calls it
    _wrap(torch.nn.utils, "get_total_norm", norm)
    register_optimizer_step_pre_hook(_StepHook(before_step))


def hook_process_group(init: Wrap) -> None:
    import torch.distributed as dist

    if dist.is_available():
        _wrap(dist.distributed_c10d, "init_process_group", init, dist, sys.modules.get("torch.distributed.device_mesh"))


def hook_torch_files(save: Wrap, load: Wrap) -> None:
    import torch

    _wrap(torch.serialization, "save", save, torch)
    _wrap(torch.serialization, "load", load, torch)


def hook_distributed_checkpoints(package: Any, save: Wrap, async_save: Wrap, load: Wrap) -> None:
    """The public functions, also the deprecated ones, all come to the private two."""
    _wrap(package.state_dict_saver, "_save_state_dict", save)
    _wrap(package.state_dict_saver, "async_save", async_save, package)
    _wrap(package.state_dict_loader, "_load_state_dict", load)


def hook_safetensors_bytes(package: Any, save: Wrap, load: Wrap) -> None:
    _wrap(package, "serialize", save, sys.modules.get("safetensors.torch"))
    _wrap(package, "deserialize", load, sys.modules.get("safetensors.torch"))


def hook_safetensors_files(package: Any, save: Wrap, load: Wrap) -> None:
    for_torch, plain = sys.modules.get("safetensors.torch"), package.safe_open
    _wrap(package, "serialize_file", save, for_torch)

    class StandsIn(type):
        """`safe_open` is a class that cannot be derived from, and it has to stay a class for annotations."""

        __call__ = staticmethod(load(plain))
        __instancecheck__ = staticmethod(lambda value: isinstance(value, plain))

    for module in filter(None, (package, for_torch)):
        vars(module)["safe_open"] = StandsIn(
            plain.__name__, (), {"__doc__": plain.__doc__, "__module__": package.__name__}
        )


def calling_lines() -> list[tuple[str, int]]:
    """The file and the line of each call that has led to the caller."""
    lines, frame = [], sys._getframe(1).f_back
    while frame is not None:
        lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return lines


def is_signal_handler(frame: FrameType, interrupted: FrameType | None) -> bool:
    """Python calls a handler with the signal's number and the frame that it has interrupted."""
    arguments = (part for value in frame.f_locals.values() for part in (value if type(value) is tuple else [value]))
    return interrupted is not None and any(argument is interrupted for argument in arguments)


def is_in_signal_handler() -> bool:
    """Whether the job's code that has called this package now runs for a signal."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    jobs = itertools.takewhile(lambda frame: not _is_ours(frame), itertools.dropwhile(_is_ours, frames))
    return any(is_signal_handler(frame, frame.f_back) for frame in jobs)


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PACKAGE)


def users_line() -> tuple[int, str]:
    """For the caller: the `stacklevel` of the first line outside this package, and the name of its module."""
    level, frame = 2, sys._getframe(2)
    while frame.f_back is not None and _is_ours(frame):
        level, frame = level + 1, frame.f_back
    return level, frame.f_globals.get("__name__", "")


class EpochListener(Protocol):
    """What wants to know when the user sets an object's epoch. It must keep that object alive."""

    def set_epoch(self, epoch: int) -> None: ...

    def withholds_calls(self) -> bool:
        """Whether a call that is made just now is to have no effect at all."""


class _Tap:
    """Stands in for one class's `set_epoch`. For an object that nobody listens to, it is that method.

    Nothing is put on the object itself, so its copies and pickles are as they would be. Watching its `epoch` would
    miss a call with the same number.
    """

    def __init__(self, kind: type, own: Any) -> None:
        """`own` is the method if the class defines it, and None if it inherits it."""
        self.kind, self.own = kind, own
        self.listeners: dict[int, weakref.WeakSet[EpochListener]] = {}
        """By the id of the object."""

    def __get__(self, instance: Any, owner: type) -> Any:
        if self.own is None:
            method = super(self.kind, owner if instance is None else instance).set_epoch  # type: ignore[arg-type]
        else:
            method = self.own.__get__(instance, owner)
        listeners = self.listeners.get(id(instance))
        return _heard(method, listeners) if listeners else method

    def __reduce__(self) -> tuple[Any, ...]:  # cloudpickle takes a script's classes along, member by member
        return _Tap, (self.kind, self.own)


def _heard(method: Callable[..., Any], listeners: "weakref.WeakSet[EpochListener]") -> Callable[..., Any]:
    @functools.wraps(method)
    def set_epoch(*args: Any, **kwargs: Any) -> Any:
        if any(listener.withholds_calls() for listener in listeners):
            return None
        if args or kwargs:
            epoch = args[0] if args else kwargs.get("epoch", next(iter(kwargs.values())))
            for listener in list(listeners):
                listener.set_epoch(epoch)
        return method(*args, **kwargs)

    return set_epoch


def listen_to_epoch(owner: Any, listener: EpochListener) -> None:
    """Pass the calls of `owner.set_epoch` on to `listener`, before they take effect."""
    kind = type(owner)
    tap = vars(kind).get("set_epoch")
    if not isinstance(tap, _Tap):
        kind.set_epoch = tap = _Tap(kind, tap)
    tap.listeners.setdefault(id(owner), weakref.WeakSet()).add(listener)


def epoch_listeners_of(owner: Any) -> list[EpochListener]:
    tap = vars(type(owner)).get("set_epoch")
    return list(tap.listeners.get(id(owner), ())) if isinstance(tap, _Tap) else []


def stop_listening_to_epoch(owner: Any, listener: EpochListener) -> None:
    kind = type(owner)
    if isinstance(tap := vars(kind).get("set_epoch"), _Tap):
        tap.listeners.get(id(owner), weakref.WeakSet()).discard(listener)
        tap.listeners = {key: left for key, left in tap.listeners.items() if left}
        if not tap.listeners:
            delattr(kind, "set_epoch") if tap.own is None else setattr(kind, "set_epoch", tap.own)


@contextmanager
def instead_of_datasets_method(
    kind: type, name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]
) -> Iterator[None]:
    """For a class of Hugging Face's `datasets`, while a trainer of TRL's prepares its data."""
    plain = getattr(kind, name)
    setattr(kind, name, wrap(plain))
    try:
        yield
    finally:
        setattr(kind, name, plain)
