"""A script that runs beside `ledger run` and the job, and passes on the signals that the job has not had.

A terminal or a scheduler signals all three processes, and the job must not get that twice: a second Ctrl-C breaks off
the checkpoint that the first has begun. So a signal is passed on only if it has not reached this process too.

The input is one number to a line: the job's process id, and then each signal that `ledger run` gets. If the input
ends, `ledger run` has had a `kill -9`, which is passed on as well.
"""

import os
import signal
import sys
import time

_SENDERS_DELAY = 0.1
"""A scheduler signals the processes one by one."""
_KEPT_SECONDS = 5.0
"""Two signals in quick succession may reach `ledger run` as one. The spare one must not hide a later signal."""


def _pass_on(numbers: list[int]) -> None:
    heard: dict[int, list[float]] = {number: [] for number in numbers}
    for number in numbers:
        signal.signal(number, lambda number, _: heard[number].append(time.monotonic()))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    print(flush=True)
    if not (job := int(sys.stdin.readline() or 0)):
        return
    for number in map(int, sys.stdin):
        times = heard[number]
        while times and times[0] < time.monotonic() - _KEPT_SECONDS:
            del times[0]
        if not times:
            time.sleep(_SENDERS_DELAY)
        if times:
            del times[0]
        else:
            os.kill(job, number)
    os.kill(job, signal.SIGKILL)


if __name__ == "__main__":
    try:
        _pass_on([int(number) for number in sys.argv[1].split(",")])
    except (ProcessLookupError, BrokenPipeError):  # the others have ended
        sys.exit()
