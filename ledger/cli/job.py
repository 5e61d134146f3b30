"""Running a command as if nothing stood between it and whoever has started us."""

import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

_NAMES = "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGWINCH"
_PASSED_ON = [getattr(signal, name) for name in _NAMES]
_REPORT_SECONDS = 0.25


def _start_witness(command: Sequence[str]) -> subprocess.Popen[bytes]:
    # With the job's words, so that `pkill -f train.py` finds it too.
    script, numbers = Path(__file__).with_name("witness.py"), ",".join(str(int(number)) for number in _PASSED_ON)
    arguments = [sys.executable, "-I", "-S", str(script), numbers, *command]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # until it has its handlers
    try:
        witness = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    assert witness.stdin is not None
    assert witness.stdout is not None
    os.set_blocking(witness.stdin.fileno(), False)
    witness.stdout.readline()
    return witness


def _tell(witness: subprocess.Popen[bytes], line: object) -> bool:
    """Returns False if it has been killed, or has long stopped reading."""
    assert witness.stdin is not None
    try:
        return bool(witness.stdin.write(f"{line}\n".encode()))
    except BrokenPipeError:
        return False


def run_job(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns its exit status, or minus the signal that has ended it. Raises `OSError` if it cannot be started."""
    witness, early, jobs = _start_witness(command), list[int](), list[subprocess.Popen[bytes]]()

    def pass_on(number: int, _: object) -> None:
        if not jobs:
            early.append(number)
        elif not _tell(witness, number):
            jobs[0].send_signal(number)

    # One that is ignored, as under nohup, stays so for the job.
    handlers = {
        number: signal.signal(number, pass_on) for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        job = subprocess.Popen(command, env=environment, close_fds=False)
        _tell(witness, job.pid)
        jobs.append(job)
        for number in early:
            job.send_signal(number)
        while True:
            with suppress(subprocess.TimeoutExpired):
                return job.wait(_REPORT_SECONDS)
            _tell(witness, f"{time.monotonic():f}")
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with witness:
            witness.kill()
            witness.wait()


def end_like(status: int) -> NoReturn:
    """End as the job has: a shell tells a signal from an exit status."""
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the job's core is the one that matters
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
