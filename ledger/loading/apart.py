"""Running the user's dataset in another process, so that nothing in the job shows that it was read."""

import gc
import os
import pickle
import select
import signal
import stat
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from ledger.loading.worker import WorkerStart, as_it_is
from ledger.randomness.devices import CPU, new_generator, start_loading

T = TypeVar("T")

_DESCRIPTORS = "/proc/self/fd"


@dataclass
class _OneCall(Dataset[T], Generic[T]):
    function: Callable[[], T]

    def __getitem__(self, index: int) -> T:
        return self.function()


def in_worker(function: Callable[[], T], loader: DataLoader[Any], seconds: float) -> T:
    """Call it in a worker that is started as those of that loader are."""
    worker = DataLoader(
        _OneCall(function),
        batch_size=None,
        sampler=[0],
        collate_fn=as_it_is,
        num_workers=1,
        timeout=seconds,
        worker_init_fn=WorkerStart(loader.dataset, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context,
        generator=new_generator(),
    )
    [result] = start_loading(worker)
    return result


def in_fork(function: Callable[[], T], seconds: float) -> T:
    """Call it in a copy of this process. It is for a dataset that was not written to be forked."""
    reading, writing = os.pipe()
    with open(reading, "rb") as answers:
        with open(writing, "wb") as answer, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of the job's threads; the deadline covers their locks
            if not (child := os.fork()):
                try:
                    answer.write(_outcome(function, writing))
                    answer.flush()
                finally:
                    os._exit(0)
        try:
            waiting = select.poll()
            waiting.register(answers, select.POLLIN)
            if not waiting.poll(seconds * 1000):
                raise TimeoutError(f"loading took more than {seconds:g} s")
            data = answers.read1(1 << 16)
        finally:
            with suppress(ProcessLookupError, ChildProcessError):  # the job may reap its children itself
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
    result, failure = pickle.loads(data) if data else (None, "the process that loaded them has died")
    if failure is not None:
        raise ChildProcessError(failure)
    return result  # type: ignore[return-value]


def _outcome(function: Callable[[], Any], kept: int) -> bytes:
    try:
        gc.disable()  # what the job has let go of is the job's to finalize
        signal.set_wakeup_fd(-1)
        for number in signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP:
            signal.signal(number, signal.SIG_DFL)  # the job's handlers may save a checkpoint
        _share_no_files(kept)
        torch.set_num_threads(1)
        with CPU:  # a fork cannot use the job's GPU
            return pickle.dumps((function(), None))
    except BaseException as error:
        return pickle.dumps((None, f"{type(error).__name__}: {str(error)[:300]}"))


def _share_no_files(kept: int) -> None:
    """A fork shares each open file's position with the job, and each connection. So files are opened anew for reading,
    and all else leads nowhere."""
    from fcntl import F_GETFL, fcntl  # `record` has to import where there is none

    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir(_DESCRIPTORS))) - {kept, nowhere}:
        try:
            mode = os.fstat(number).st_mode
        except OSError:  # it was the listing's own
            continue
        if stat.S_ISREG(mode) and number > 2 and fcntl(number, F_GETFL) & os.O_ACCMODE != os.O_WRONLY:
            with suppress(OSError):
                own = os.open(f"{_DESCRIPTORS}/{number}", os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number)
                os.close(own)
                continue
        if not stat.S_ISDIR(mode):
            os.dup2(nowhere, number)
