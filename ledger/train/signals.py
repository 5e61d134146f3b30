"""Stopping on request, at a step that all ranks agree on."""

import multiprocessing
import os
import signal
from types import FrameType
from typing import Self

import torch
import torch.distributed as dist

SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopRequest:
    """While it is entered, SIGTERM and SIGINT are noted instead of obeyed."""

    def __init__(self) -> None:
        self._signal = 0
        self._training = multiprocessing.RawValue("b", True)

    def __enter__(self) -> Self:
        for number in SIGNALS:
            signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        self._training.value = False
        for number in SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    def has_come(self) -> bool:
        """Whether this rank has had a signal."""
        return bool(self._signal)

    def agreed(self) -> int:
        """The signal that any rank has had, or 0. Every rank calls this at the same step."""
        number = torch.tensor(self._signal)
        dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)

    def shield_worker(self, worker: int) -> None:
        """A `worker_init_fn`. Workers get the signal too, and the death of one would fail its rank."""
        for number in SIGNALS:
            signal.signal(number, self._in_worker)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._signal = number

    def _in_worker(self, number: int, frame: FrameType | None) -> None:
        # An exiting rank sends its workers SIGTERM and waits for them, so they cannot ignore it for good.
        if not self._training.value:
            os._exit(0)
