"""Starting a Python process of our own beside a job, whose workers may be forked at any moment."""

import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

# It takes this very package. The job's other folders come last, so that no file of the user's hides a library's.
_PROGRAM = (
    "import sys; sys.path.insert(0, sys.argv[1]); import ledger; sys.path[:] = sys.path[1:] + sys.argv[2:]; "
    "from ledger.children import hide_pandas; hide_pandas(); from {module} import main; main()"
)
# A worker that is forked while a process is being started would inherit its pipes, and hold them open for good.
_no_forks = threading.RLock()
_started: "weakref.WeakSet[subprocess.Popen[bytes]]" = weakref.WeakSet()


class _WithoutPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def hide_pandas() -> None:
    """For a process of our own. pyarrow imports pandas if it can, which takes 0.2 s and 50 MB."""
    sys.meta_path.insert(0, _WithoutPandas())


def start_child(module: str) -> "subprocess.Popen[bytes]":
    """Run that module's `main`. Its standard input closes when this process ends, however that happens."""
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1") | {"PYTHONPATH": ""}
    folders = [str(Path(__file__).parents[1]), *(os.path.abspath(folder) for folder in sys.path)]
    with _no_forks:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM.format(module=module), *folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=environment,
            start_new_session=True,  # Ctrl-C is for the job, which needs this process to close its loader
        )
        _started.add(process)
    return process


def close_input(process: "subprocess.Popen[bytes] | None") -> None:
    if process is not None and process.stdin is not None:
        process.stdin.close()


def _leave_to_parent() -> None:
    """A forked worker must not keep them alive."""
    _no_forks.release()
    for process in _started:
        close_input(process)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_no_forks.acquire, after_in_parent=_no_forks.release, after_in_child=_leave_to_parent)
