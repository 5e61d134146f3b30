"""Fresh ranks that need not import their framework: they are forked from a process that has done so, once."""

import gc
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

from tests.helpers.framework_oracle import as_launched
from tests.helpers.ranks import FORKS, Ranks

_DEADLINE = 120
_IMPORT_SECONDS = 120


def _rank(rank, init, world_size, grouped, function, args):
    if grouped:
        as_launched(rank, world_size)
        init()
    return function(rank, *args)


def _launch(world_size, grouped, function, args, may_die):
    """Unpickling `function` has imported its module here."""
    gc.freeze()  # or each rank's first collection copies the memory of all that is imported
    options = {"deadline": _DEADLINE, "join": False, "context": multiprocessing.get_context("fork")}
    with Ranks(world_size, _rank, world_size, grouped, function, args, **options) as ranks:
        results = ranks.results(may_die)
        assert not may_die or {process.exitcode for process in ranks.processes} == {-signal.SIGKILL}
        return results


class Launcher:
    """`launch(2, function, *args)` gives the results of `function(rank, *args)` on two new ranks.

    They are set up as by torchrun. A lone rank is a plain process, unless it is `grouped`. With `killed`, every rank
    must end by SIGKILL.
    """

    def __init__(self):
        self._pool = self._pid = None

    def __call__(self, world_size, function, /, *args, grouped=False, killed=False):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, FORKS)
            self._pid = self._pool.submit(os.getpid).result(_IMPORT_SECONDS)
        launched = self._pool.submit(_launch, world_size, grouped or world_size > 1, function, args, killed)
        try:
            return launched.result(_IMPORT_SECONDS + _DEADLINE)
        finally:
            if not launched.done():
                os.kill(self._pid, signal.SIGKILL)
                self.close()

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None
