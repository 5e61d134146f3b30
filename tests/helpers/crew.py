"""Real gloo ranks that stay up between tests, for tests that kill nothing."""

import multiprocessing
import traceback
from multiprocessing.connection import wait

from tests.helpers.ranks import Ranks

_DEADLINE = 120


def _serve(rank, pipes):
    while True:
        function, args, kwargs = pipes[rank].recv()
        try:
            pipes[rank].send((True, function(rank, *args, **kwargs)))
        except BaseException:
            pipes[rank].send((False, traceback.format_exc()))


class Crews:
    """`crews(2, function, *args)` gives the results of `function(rank, *args)` on two ranks."""

    def __init__(self):
        self._crews = {}

    def __call__(self, processes, function, /, *args, **kwargs):
        if processes not in self._crews:
            ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(processes)), strict=True)
            self._crews[processes] = ours, Ranks(processes, _serve, theirs, deadline=3600)
        pipes, results = self._crews[processes][0], {}
        try:
            for pipe in pipes:
                pipe.send((function, args, kwargs))
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = wait(waiting, _DEADLINE)
                assert ready, f"the ranks missed their deadline\n{self._crews[processes][1].stacks()}"
                for pipe in ready:
                    sound, results[pipe] = pipe.recv()
                    assert sound, f"rank {pipes.index(pipe)} raised:\n{results[pipe]}"
        except BaseException:
            self._dismiss(processes)  # the others may be stuck
            raise
        return [results[pipe] for pipe in pipes]

    def _dismiss(self, processes):
        with self._crews.pop(processes)[1] as ranks:
            ranks.kill()

    def close(self):
        for processes in list(self._crews):
            self._dismiss(processes)
