"""The thread that gathers journals on rank 0, so that training does not wait for the network or for sealing."""

import threading
from abc import ABC, abstractmethod

from ledger.errors import LedgerError


class Background(ABC):
    """Calls `run_once` on a thread until it is stopped. It is the `Collector` on rank 0, and a `Sender` elsewhere.

    An exception does not end the thread. It is kept in `error`, and the work is tried again a second later.
    """

    def __init__(self) -> None:
        self.error: LedgerError | None = None
        """For the training thread to raise."""
        self._wake = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="ledger-gather", daemon=True)

    @abstractmethod
    def run_once(self) -> float:
        """Do what is due, and return the seconds until the next call."""

    @abstractmethod
    def flush(self, seconds: float) -> bool:
        """Wait until rank 0's disk has all that this process has journaled."""

    @abstractmethod
    def finish(self, seconds: float) -> str | None:
        """End the gather. Returns what was left undone at the deadline, if anything."""

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._wake.set()

    def stop(self, seconds: float | None) -> None:
        # A thread that is still inside a store call when the interpreter ends can abort the process.
        self._stopped = True
        self._wake.set()
        if self._thread.ident is not None:
            self._thread.join(seconds)

    def _run(self) -> None:
        while not self._stopped:
            try:
                pause = self.run_once()
            except LedgerError as error:
                self.error, pause = error, 1.0
            except Exception as error:
                self.error, pause = LedgerError(f"The gather to rank 0 failed: {error!r}"), 1.0
                self.error.__cause__ = error
            self._wake.wait(0 if self._stopped else pause)
            self._wake.clear()
