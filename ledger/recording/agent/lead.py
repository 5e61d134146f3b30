"""The leading agent's hold on the run: it writes the attempts, copies the frames, and seals them."""

import shutil
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from ledger.buckets.urls import Url
from ledger.format.attempts import Attempt, attempt_file, attempt_numbers, write_attempt
from ledger.format.directory import Location, RunDirectory
from ledger.format.fixed_view import settle_copy
from ledger.format.loose import LooseProcess
from ledger.format.segments import segments_in
from ledger.format.storage import LocalStorage
from ledger.format.watched import TRAINED
from ledger.reading.scan.binding import Binder, Member
from ledger.reading.scan.saves import SavedAt
from ledger.reading.scan.snapshot import Snapshot
from ledger.recording import nodes, spool
from ledger.recording.agent import knowledge
from ledger.recording.agent.copying import Copier
from ledger.recording.agent.knowledge import MOST_SAVES, Knowledge
from ledger.recording.early_check import EarlyCheck
from ledger.recording.lock import take_lock
from ledger.recording.recovery import take_earlier_spools
from ledger.recording.restoring import find_run
from ledger.recording.schedule import SealingSchedule
from ledger.recording.sealing import Sealed, Sealer, seal_leftovers
from ledger.recording.waiting import deadline_seconds


class Lead:
    """It has the run's lock, or its lease, until `close`."""

    def __init__(self, location: Location, known: Iterable[Knowledge] = ()) -> None:
        """`known` is what the other nodes have of the run."""
        self.sealed = Sealed()
        self._upload: spool.Upload | None = None
        self._unwritten: dict[int, Attempt] = {}
        self._knowledge: tuple[object, Knowledge] | None = None
        with ExitStack() as undo:
            self._directory = self._open(location, known, undo)
            self._undo = undo.pop_all()
        self._binder = Binder(self._directory, self._saves)
        self._copier = Copier(self._directory, self._binder)
        self._early_check = EarlyCheck(self._directory)
        self._schedule = SealingSchedule(1, isinstance(location, Url))

    def _open(self, location: Location, known: Iterable[Knowledge], undo: ExitStack) -> RunDirectory:
        if isinstance(location, Url):
            self._upload = upload = spool.Upload(location)
            undo.callback(self._close_upload, upload)
            undo.callback(take_lock(upload.spool).release)
            directory = upload.directory
        else:
            undo.callback(take_lock(location).release)
            settle_copy(location)
            for some in sorted(known, key=lambda some: -len(some.attempts)):
                knowledge.keep(location, some)
            found = find_run(location)
            directory = RunDirectory(location, found.run_id if found else uuid.uuid4().hex, LocalStorage(location))
        directory.mark()
        seal_leftovers(directory, (), self.sealed)
        self.sealed.problems += nodes.take_over(directory)
        if self._upload is not None:
            self._upload.publish(take_earlier_spools(directory, self.sealed))
        return directory

    def _close_upload(self, upload: spool.Upload) -> None:
        self.sealed.problems += filter(None, [upload.close(deadline_seconds())])

    def _saves(self) -> list[SavedAt]:
        return Snapshot(self._directory).saves(self._binder.attempts)

    def knowledge(self) -> Knowledge:
        """For the other nodes. It is the same object for as long as nothing has changed."""
        version = self._binder.changes, self._copier.saves_seen
        if self._knowledge is None or self._knowledge[0] != version:
            copies = list(map(nodes.copy_of, self._binder.attempts.values()))
            self._knowledge = version, Knowledge(self._directory.run_id, copies, self._saves()[-MOST_SAVES:])
        return self._knowledge[1]

    def take(self, processes: Sequence[LooseProcess], is_overdue: Callable[[Member], bool] | None) -> list[str]:
        """Bring the run up to date with those processes. Returns the ids of those of which it now has all."""
        binder, facts = self._binder, [process.facts for process in processes]
        newest = binder.attempts.get(binder.next_number - 1)
        is_lost = newest is not None and not self._directory.storage.exists(attempt_file(newest.number))
        changed = [newest] if newest and is_lost else []
        while True:
            self._write(changed, processes)
            whole = [process.facts.id for process in processes if self._copier.copy(process)]
            if (attempt := binder.bind_next(facts, is_overdue)) is None:
                break
            changed = [attempt]
        self._write(binder.with_news(facts, whole), processes)
        self._check_early({process.launch for process in facts if not process.has_ended})
        if self._schedule.is_due(written := self._copier.written, 0):
            with Sealer.locked(self._directory) as sealer:
                segments = segments_in(self._directory.gathered)
                sealer.seal(segments, self._copier.complete, self.sealed)
            self._copier.complete.clear()
            self._schedule.note_sealed(written, 0)
        return whole

    def _check_early(self, launches: set[str]) -> None:
        """`ledger run` audits a job as it ends, so only a live one needs this."""
        attempt = next((one for one in reversed(self._binder.attempts.values()) if one.loader == TRAINED), None)
        if attempt and attempt.watched and attempt.watched.launch in launches and len(attempt.watched.journals) > 1:
            self.sealed.problems += filter(None, [self._early_check.look(attempt.number, self._copier.written)])

    def _write(self, changed: Iterable[Attempt], processes: Sequence[LooseProcess]) -> None:
        """An attempt is written before any of its frames. What fails is tried again in the next round."""
        directory, storage = self._directory, self._directory.storage

        def bring(name: str | None) -> bool:
            """Returns False if that column is lost."""
            if name is None or storage.exists(name):
                return True
            copies = (LocalStorage(process.path).read(name) for process in processes)
            if (data := next(filter(None, copies), None)) is not None:
                storage.put(name, data)
            return data is not None

        self._unwritten |= {attempt.number: attempt for attempt in changed}
        known = set(attempt_numbers(storage)) if self._unwritten else set()
        for attempt in list(self._unwritten.values()):
            if not bring(attempt.keys_file):
                attempt = replace(attempt, keys_file=None)
            if (watched := attempt.watched) and watched.root and not bring(watched.root.picks_file):
                attempt = replace(attempt, watched=replace(watched, root=None))
            write_attempt(directory, attempt, is_new=attempt.number not in known)
            del self._unwritten[attempt.number]

    def finish(self, processes: Sequence[LooseProcess]) -> None:
        """Take all that there is, seal it, and remove the folders that are no longer needed.

        Another node keeps what it has sent until its process has ended, so a copy can go.
        """
        whole = self.take(processes, None)
        seal_leftovers(self._directory, (), self.sealed)
        for path, facts in processes:
            if facts.id in whole or facts.is_copy:
                shutil.rmtree(path, ignore_errors=True)

    def close(self) -> None:
        self._undo.close()
