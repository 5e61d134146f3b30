"""A script that runs beside `ledger run` and the job, and passes on the signals that the job has not had.

A terminal or a scheduler signals all three processes, and the job must not get that twice: a second Ctrl-C breaks off
the checkpoint that the first has begun. So a signal is passed on only if it has not reached this process too.

The input's first line is the job's process id. Each other is the number of a signal that `ledger run` has had, or
else a time by which it has told of all. If the input ends, it has had a `kill -9`, which is passed on as well.
"""

import bisect
import os
import signal
import sys
import time

_SENDERS_DELAY = 0.1
"""A scheduler signals the processes one by one."""


def _pass_on(numbers: list[int]) -> None:
    heard: dict[int, list[float]] = {number: [] for number in numbers}
    for number in numbers:
        signal.signal(number, lambda number, _: heard[number].append(time.monotonic()))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    print(flush=True)
    if not (job := int(sys.stdin.readline() or 0)):
        return
    for line in sys.stdin:
        if "." in line:  # what `ledger run` has not had by then must not hide a later signal
            for times in heard.values():
                del times[: bisect.bisect(times, float(line) - 5 * _SENDERS_DELAY)]
            continue
        times = heard[number := int(line)]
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
