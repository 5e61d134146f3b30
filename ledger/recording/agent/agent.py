"""An agent's life: it finds out whether it leads or forwards, does that, and ends with its node's processes."""

import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ledger.errors import LedgerError
from ledger.format.directory import Location
from ledger.format.loose import LooseProcess, ProcessFacts
from ledger.reading.scan.binding import Member
from ledger.recording.agent.endings import Endings
from ledger.recording.agent.forwarding import Line, Receiver
from ledger.recording.agent.lead import Lead
from ledger.recording.agent.starting import is_held
from ledger.recording.agent.survey import Survey
from ledger.recording.collector import trouble_of
from ledger.recording.lock import LOCK, WANTED
from ledger.recording.options import OPTIONS
from ledger.recording.trouble import Trouble, warn_of_new


class Agent:
    """Nothing is lost if it dies, since all that it has yet to do is in the folder. The job then starts another."""

    def __init__(self, location: Location, folder: Path, lock: FileLock) -> None:
        self._location, self._folder, self._lock = location, folder, lock
        self._locks_file = self._present_file()
        self._survey = Survey(folder)
        self._processes: list[LooseProcess] = []
        self._first_seen: dict[object, float] = {}
        self._lead: Lead | None = None
        self._receiver: Receiver | None = None
        self._line: Line | None = None
        self._told: set[str] = set()
        self._trouble = Trouble(
            f"Training goes on, and its batches wait in {folder}.", f"The batches reach {location} again."
        )

    def run(self) -> None:
        idle_since, endings = None, Endings()
        while self._has_its_folder():
            self._try(self._work)
            alive = [path for path, facts in self._processes if self._survey.is_local(facts) and not facts.has_ended]
            idle_since = None if alive else idle_since or time.monotonic()
            if idle_since and not self._waits_for_other_nodes(time.monotonic() - idle_since):
                self._try(self._finish)
                break
            # Another node's batches have already waited for a round on that node.
            endings.wait(alive, OPTIONS.send_seconds / (10 if not alive else 1 if self._is_alone else 2))
        self._stop_leading()
        if self._has_its_folder():
            with suppress(OSError):
                os.unlink(self._lock.lock_file)
                self._folder.rmdir()

    def _has_its_folder(self) -> bool:
        """If the run was removed under a live job, that has started another agent."""
        return self._locks_file is not None and self._present_file() == self._locks_file

    def _present_file(self) -> int | None:
        with suppress(OSError):
            return os.stat(self._lock.lock_file).st_ino
        return None

    def _try(self, work: Callable[[], None]) -> None:
        try:
            work()
            self._trouble.clear()
        except Exception as error:
            self._trouble.note(trouble_of(error, "Taking in the journals"))
        warn_of_new(self._lead.sealed.problems if self._lead else [], self._told)

    # The role.

    @property
    def _launch(self) -> list[ProcessFacts]:
        """The processes of this node's newest launch, with those of other nodes that are known here."""
        facts = [process.facts for process in self._processes]
        local = [some for some in facts if self._survey.is_local(some)] or facts
        return [some for some in facts if some.launch == local[-1].launch]

    @property
    def _leads(self) -> bool:
        if (first := self._rank_0) is not None:
            return self._survey.is_local(first) or first.has_ended
        return any(facts.is_on_one_node for facts in self._launch)

    @property
    def _rank_0(self) -> ProcessFacts | None:
        """If it writes to this disk."""
        return next((facts for facts in self._launch if not (facts.rank or facts.is_copy)), None)

    @property
    def _has_live_processes(self) -> bool:
        return not all(facts.has_ended for _, facts in self._processes)

    @property
    def _is_alone(self) -> bool:
        return all(facts.is_on_one_node for _, facts in self._processes)

    @property
    def _has_heard_all(self) -> bool:
        launch = self._launch
        return not launch or launch[0].is_on_one_node or len({facts.rank for facts in launch}) >= launch[0].world_size

    def _has_waited_for(self, what: object, times: int = 1) -> bool:
        since = self._first_seen.setdefault(what, time.monotonic())
        return time.monotonic() - since >= times * OPTIONS.last_moments_seconds / 2

    def _waits_for_other_nodes(self, idle_seconds: float) -> bool:
        patience = OPTIONS.last_moments_seconds / 2
        if not self._leads:
            return self._line is not None and bool(self._line.unsent) and idle_seconds < patience
        others = (facts for facts in self._launch if not facts.has_ended)
        is_any_alive = any(self._survey.silence_of(facts) < patience for facts in others)
        return is_any_alive or (not self._has_heard_all and idle_seconds < patience)

    def _work(self) -> None:
        self._processes = self._survey.processes(problems := list[str]())
        warn_of_new(problems, self._told)
        if self._leads:
            self._listen()
            if self._lead is not None or self._has_heard_all or self._has_waited_for(self._launch[0].launch):
                self._take()
        elif self._rank_0 is None:
            self._stop_leading()
            self._forward()

    # Leading.

    def _listen(self) -> None:
        address = self._rank_0.address if self._rank_0 else None
        needs_port = not self._has_heard_all or any(facts.is_copy for facts in self._launch)
        if address is not None and needs_port and not (self._receiver and self._receiver.port == address.port):
            self._close_receiver()
            self._receiver = Receiver(self._folder, address)

    def _close_receiver(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver.close()

    def _opened(self) -> Lead | None:
        """The run is opened only once there is something to write, since `record` may be given the same path."""
        if os.path.exists(self._folder / WANTED) and self._has_live_processes:
            self._stop_leading()
            return None
        is_free = not (isinstance(self._location, Path) and self._lead is None and is_held(self._location, LOCK))
        if self._lead is None and is_free and any(facts.journals for _, facts in self._processes):
            self._lead = Lead(self._location, self._receiver.known if self._receiver else ())
        return self._lead

    def _take(self) -> None:
        if (lead := self._opened()) is not None:
            lead.take(self._processes, self._is_overdue)
            if self._receiver is not None and isinstance(self._location, Path):
                self._receiver.offer(lead.knowledge())

    def _is_overdue(self, member: Member) -> bool:
        has_ended = all(facts.has_ended for _, facts in self._processes if facts.launch == member.process.launch)
        is_old = has_ended and member.process not in self._launch
        return is_old or self._has_waited_for((member.process.id, member.number))

    def _finish(self) -> None:
        if not self._leads:
            return
        self._close_receiver()
        self._processes = self._survey.processes([])
        if (lead := self._opened()) is not None:
            lead.finish(self._processes)
        for path, facts in self._processes:
            if facts.has_ended and not facts.journals:
                shutil.rmtree(path, ignore_errors=True)

    def _stop_leading(self) -> None:
        self._close_receiver()
        if (lead := self._lead) is not None:
            self._lead = None
            with suppress(LedgerError):
                lead.close()
            warn_of_new(lead.sealed.problems, self._told)

    # Forwarding.

    def _forward(self) -> None:
        if (address := next((facts.address for facts in self._launch if facts.address), None)) is not None:
            if self._line is None or self._line.address != address:
                self._line = Line(address, self._location)
            self._line.forward(self._processes)
            if self._line.endpoint is None and self._has_waited_for(address.token, times=6):
                raise LedgerError(
                    f"Cannot reach rank 0's node at {' or '.join(dict.fromkeys(address.hosts))}, port {address.port}. "
                    "There, set LEDGER_ADDR to an address that the other nodes reach, and LEDGER_PORT to a port that "
                    "the firewall admits."
                )
