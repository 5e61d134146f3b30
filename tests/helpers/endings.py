"""Scripts that end without closing their loader. `python -m tests.helpers.endings FOLDER` runs each on two ranks.

A rank is forked and then leaves through the interpreter's own exit, which `tests.helpers.ranks` skips.
"""

import faulthandler
import os
import signal
import sys
from pathlib import Path

import pyarrow as pa
import torch.distributed as dist

from tests.helpers.fault_jobs import Job, note, steps, together, wait_until
from tests.helpers.troubles import helpers_of

ENDINGS = ["just ends", "destroys the group", "raises", "exits with 3", "rank 0 stopped"]
LAST_STEP = 16


def job_of(folder, ending):
    return Job(Path(folder, ending), nodes=(0, 1), workers=int(ending == "raises"))


def script(rank, job, ending):
    faulthandler.dump_traceback_later(90, exit=True)
    os.dup2(os.open(job.home / f"stderr-{rank}", os.O_WRONLY | os.O_CREAT), 2)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "2"}
    dist.init_process_group("gloo", store=dist.FileStore(str(job.home / "store"), 2), rank=rank, world_size=2)
    loader = job.record(rank)
    for current in steps(rank, job, loader):
        if current.step == LAST_STEP and ending == "raises":
            raise FloatingPointError("the loss is not finite")
        if current.step == LAST_STEP and ending == "exits with 3":
            sys.exit(3)
    if ending == "destroys the group":
        dist.destroy_process_group()
    elif ending == "rank 0 stopped" and rank == 0:
        together()
        for pid in *helpers_of(os.getpid()), os.getpid():
            os.kill(pid, signal.SIGSTOP)
    elif ending == "rank 0 stopped":
        together()
        wait_until((job.home / "stopped").exists)
        for batch in loader:
            note(job, loader, batch)
        loader.close(timeout=0.2)  # the gather's thread is left waiting for an answer


def main(folder):
    pa.array([0])  # pyarrow's lazy imports, once for all ranks
    for ending in ENDINGS:
        job, ranks = job_of(folder, ending), []
        job.home.mkdir()
        for rank in range(2):
            if (pid := os.fork()) == 0:
                return script(rank, job, ending)
            ranks.append(pid)
        if ending == "rank 0 stopped":
            os.waitpid(ranks[0], os.WUNTRACED)
            (job.home / "stopped").touch()
        for rank in 1, 0:
            (job.home / f"code-{rank}").write_text(str(os.waitstatus_to_exitcode(os.waitpid(ranks[rank], 0)[1])))
            if ending == "rank 0 stopped" and rank:
                for pid in *helpers_of(ranks[0]), ranks[0]:
                    os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
