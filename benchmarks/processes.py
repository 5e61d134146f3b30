"""Calls in processes of their own, forked from a server that has only made the imports."""

import gc
import multiprocessing
import os
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_CONTEXT = multiprocessing.get_context("forkserver")
# pyarrow imports these on first use where pandas is installed. Like every import, they are made beforehand.
_LATE_IMPORTS = "pandas", "pyarrow.vendored.version"
_CONTEXT.set_forkserver_preload(["benchmarks.catalog", "ledger.loader.api", "ledger.reading.run", *_LATE_IMPORTS])


def together(*calls: Callable[[], Any], context: Any = _CONTEXT) -> list[Any]:
    """The results of calls that run side by side. If one fails, the others are ended."""
    processes, pipes = [], []
    try:
        for call in calls:
            receiving, sending = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(call, sending))
            process.start()
            sending.close()
            processes.append(process)
            pipes.append(receiving)
        results: dict[Any, Any] = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = wait(waiting)
            results |= {pipe: pipe.recv() for pipe in waiting if pipe in ready}
        for process in processes:
            process.join(10)
        return [results[pipe] for pipe in pipes]
    except EOFError:
        raise SystemExit("A benchmark's process failed or was killed. Its error, if it had one, is above.") from None
    finally:
        for process in processes:
            process.kill()
            process.join()


def alone(function: Callable[..., T], *args: Any) -> T:
    result: T = together(partial(function, *args))[0]
    return result


def forked(function: Callable[..., T], *args: Any) -> T:
    """Like `alone`, with all that this process has imported."""
    result: T = together(partial(function, *args), context=multiprocessing.get_context("fork"))[0]
    return result


def on_ranks(world_size: int, function: Callable[..., T], *args: Any) -> list[T]:
    """The results of `function(*args)` on each rank of a gloo job."""
    with tempfile.TemporaryDirectory() as folder:
        call = partial(function, *args)
        return together(*(partial(_as_rank, f"{folder}/store", rank, world_size, call) for rank in range(world_size)))


def _serve(call: Callable[[], Any], pipe: Connection) -> None:
    gc.freeze()  # or the first collection would copy every page that the imports filled
    torch.set_num_threads(1)  # as under torchrun
    multiprocessing.set_start_method("fork", force=True)  # for a loader's workers
    warnings.filterwarnings("ignore", "'set_vital' is deprecated|This DataLoader will create")
    pipe.send(call())


def _as_rank(store: str, rank: int, world_size: int, call: Callable[[], T]) -> T:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(world_size)}
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world_size)
    result = call()
    dist.barrier()
    dist.destroy_process_group()
    return result
