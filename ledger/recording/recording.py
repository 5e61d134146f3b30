"""Starting and ending a recording. This is the loader's way into the package."""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa

from ledger.buckets.urls import Url
from ledger.errors import LedgerError, disk, warn
from ledger.format.attempts import Attempt, KeyOf, Parent, Process, attempt_file, attempt_id_in, attempt_numbers
from ledger.format.columns import write_column
from ledger.format.directory import Location, RunDirectory
from ledger.format.fixed_view import settle_copy
from ledger.format.states import Origin
from ledger.format.writers import Writer
from ledger.order.batches import Shard
from ledger.reading.scan.history import History
from ledger.reading.scan.snapshot import Snapshot
from ledger.recording import nodes, spool, startup
from ledger.recording.collector import directory_at
from ledger.recording.coordinator import Coordinator
from ledger.recording.drift import Progress
from ledger.recording.journal import Journal
from ledger.recording.leader import Leader
from ledger.recording.lock import take_lock_for_job, try_lock
from ledger.recording.recovery import take_earlier_spools
from ledger.recording.restoring import Restorer, find_run
from ledger.recording.sealing import seal_leftovers
from ledger.recording.sender import Sender
from ledger.recording.trouble import warn_from_thread
from ledger.recording.uploader import Holding

_FAILING_SECONDS, _FLUSH_SECONDS, _RESUME_SECONDS = 3.0, 10.0, 120.0


@dataclass
class StartupInfo:
    """What a loader tells `Recording` about itself, to be compared among the processes and written to the attempt."""

    shard: Shard
    settings: dict[str, Any]
    """What must be the same on every process."""
    facts: dict[str, Any]
    """The fields of `Attempt` that the loader knows."""
    seed: int | None
    default_seed: int
    batches: int | None = None
    """Those of an epoch, if they are known."""
    part: Any = None
    """What the other processes are to learn of this one, if anything."""
    with_parts: "Callable[[list[Any]], StartupInfo] | None" = None
    """Takes the `part` of each process, and gives what holds in place of this."""
    trial: bool = False
    """Whether the other ranks' shards are left out on purpose."""
    columns: dict[str, pa.Array] = field(default_factory=dict)


class Recording:
    """One process's part in recording to one directory, from start-up to `close`.

    All processes of the job create one together. Rank 0 checks that they agree, takes the lock, seals what a dead job
    left and writes the new attempt. Each process then has a `journal` to append to, and a `gather` thread.
    """

    facts: Attempt
    """On rank 0: the attempt that is being recorded."""

    def __init__(self, location: Location, alone: bool, info: Callable[[], StartupInfo]) -> None:
        """Start up. What fails on one process, `info` included, is raised on all."""
        self.progress = Progress()
        self.coordinator = Coordinator(alone)
        self._location = location
        self._upload: spool.Upload | None = None
        self._lock: Any = None
        self._restorer: Restorer | None = None
        self._has_raised_drift = False
        self._gather: Sender | None = None
        try:
            self._path = self._take_lease(location) if isinstance(location, Url) else location
            self._start(info)
        except BaseException:
            self._release()
            if self._upload is not None:
                self._upload.close(_FAILING_SECONDS)
            raise

    def _take_lease(self, url: Url) -> Path:
        """Returns this node's spool. Only rank 0 reaches the bucket."""

        def take(urls: list[str]) -> Holding:
            startup.require_same("URL", urls)
            self._upload = spool.Upload(url)
            return self._upload.holding

        run_id, writer = self.coordinator.gather_and_decide("start-up", lambda: str(url), take)
        return Holding(run_id, Writer(*writer)).spool_in(spool.spool_root(), url)

    def _directory_of(self, run_id: str) -> RunDirectory:
        return directory_at(self._path, run_id, self._location if isinstance(self._location, Url) else None)

    def _compare_settings(self, make_info: Callable[[], StartupInfo], occasion: str) -> tuple[int, int]:
        """Take on this process's shard. Returns the seed, and the process that knows most of the run."""

        def describe() -> dict[str, Any]:
            self._info = info = make_info()
            settings = {**info.settings, "seed": info.seed}
            return startup.describe_process(self._path, info.shard, settings) | {"part": info.part}

        def check_and_choose_seed(offers: list[dict[str, Any]]) -> tuple[int, list[int], int, list[Any]]:
            startup.check_settings(offers)
            if not self._info.trial:
                startup.check_shards(offers)
            self._offers, seed = offers, self._info.seed
            ranks, parts = [offer["rank"] for offer in offers], [offer["part"] for offer in offers if offer["part"]]
            return self._info.default_seed if seed is None else seed, ranks, startup.best_informed(offers), parts

        seed, ranks, best, parts = self.coordinator.gather_and_decide(occasion, describe, check_and_choose_seed)
        if parts and self._info.with_parts is not None:
            self._info = self._info.with_parts(parts)
        self.shard = self._info.shard
        self.owns_shard = ranks.index(self.shard.rank) == self.coordinator.process
        return seed, best

    def _start(self, make_info: Callable[[], StartupInfo]) -> None:
        def offer() -> tuple[int | None, list[dict[str, Any]]]:
            directory = find_run(self._path) if process == best != 0 else None
            return self._info.batches, nodes.copies_after(directory, -1) if directory else []

        gather_and_decide, process = self.coordinator.gather_and_decide, self.coordinator.process
        self.seed, best = self._compare_settings(make_info, "start-up")
        found = gather_and_decide("start-up", offer, lambda offers: self._open_run(offers, best))
        self.directory = self._directory_of(found["run_id"])
        self.attempt: int = found["attempt"]
        self.attempt_id: str = found["attempt_id"]
        self.had_history: bool = found["had_history"]
        self.batches_per_epoch: int | None = found["batches_per_epoch"]
        self.journal = Journal(self.directory, process, self.attempt, self.attempt_id)
        gather_and_decide("start-up", lambda: self._prepare_gather(found["copies"]), lambda _: None)
        for problem in found["problems"] if process == 0 else ():
            warn(problem)
        self.gather.start()

    def restate(self, make_info: Callable[[], StartupInfo], occasion: str) -> None:
        """On every process: the dataset has changed, or how it is dealt out. The next `write_branch` says so."""

        def note(lengths: list[int | None]) -> int | None:
            self.facts = replace(
                self.facts, **self._shape(lengths), **self._write_columns(self.directory), **self._info.facts
            )
            return self.facts.batches_per_epoch

        self._compare_settings(make_info, occasion)
        self.batches_per_epoch = self.coordinator.gather_and_decide("start-up", lambda: self._info.batches, note)

    def _write_columns(self, directory: RunDirectory) -> dict[str, Any]:
        files = {name: write_column(directory, name, values) for name, values in self._info.columns.items()}
        excluded = files.pop("excluded_key" if self._info.facts.get("stream") else "index", None)
        return {
            "keys_file": files.get("key"),
            "excluded_file": excluded,
            "excluded_keys_file": files.get("excluded_key"),
        }

    def _shape(self, lengths: list[int | None]) -> dict[str, Any]:
        """On rank 0: returns the attempt's fields for its shape."""
        startup.require_same("number of batches", lengths)
        processes = tuple(
            Process(offer["rank"], at, offer["host"], offer["device"]) for at, offer in enumerate(self._offers)
        )
        return {
            "world_size": self._info.shard.world_size,
            "batches_per_epoch": lengths[0],
            "processes": processes,
        }

    def _open_run(self, offers: list[Any], best: int) -> dict[str, Any]:
        """On rank 0: the last checks, and only then the first writes."""
        info, path = self._info, self._path
        shape = self._shape([batches for batches, _ in offers])
        self._lock = take_lock_for_job(path)
        settle_copy(path)
        found = self._upload.holding if self._upload else find_run(path)
        directory = self._directory_of(found.run_id if found else self._offers[best]["run_id"] or uuid.uuid4().hex)
        directory.mark()
        nodes.keep_copies(directory, offers[best][1])
        sealed = seal_leftovers(directory)
        taken = take_earlier_spools(directory, sealed) if self._upload else []
        problems = list(sealed.problems)
        snapshot = Snapshot(directory)
        files = self._write_columns(directory)
        problems += nodes.take_over(directory)
        facts: dict[str, Any] = {
            "first_step": 0,
            "first_serial": 0,
            "parent": None,
            "replay_of": None,
            **shape,
            "seed": self.seed,
            **files,
            **info.facts,
        }
        number = max(snapshot.numbers, default=-1) + 1
        self.facts = Attempt(number=number, versions=startup.versions(), **_new_identity(), **facts)
        self._restorer = Restorer(directory, self._lock)
        self._restorer.write(self.facts, info.columns)
        had_history = _has_history(snapshot)
        if self._upload is not None:
            self._upload.publish(taken)
        return {
            "run_id": directory.run_id,
            "attempt": number,
            "attempt_id": self.facts.id,
            "had_history": had_history,
            "batches_per_epoch": self.facts.batches_per_epoch,
            "problems": problems,
            "copies": nodes.copies_after(directory, min(offer["attempt"] for offer in self._offers))
            if offers[1:]
            else [],
        }

    def _prepare_gather(self, copies: list[dict[str, Any]]) -> None:
        coordinator = self.coordinator
        if (helper := coordinator.helper) is not None:
            assert self._restorer is not None
            self.journal.restore_run = self._restorer.restore
            checks = self.shard.world_size > 1 and not self.facts.each_once
            self._gather = Leader(helper, coordinator.size, self.directory, self.journal, self.progress, checks)
            return
        # A free lock means that this is not rank 0's directory. Who gets it sends what a dead job left there.
        with disk("write to", self._path):
            self.directory.make_folder(self._path)
        self._lock = try_lock(self._path)
        if self._lock is not None:
            self.directory.mark()
            nodes.keep_copies(self.directory, copies)
            if self.directory.named is not None:
                spool.take_journals(self.directory)
            self.journal.adopt_leftovers()
        self._gather = Sender(coordinator.endpoint, coordinator.process, coordinator.size, self.journal, self.progress)

    @property
    def gather(self) -> Sender:
        if self._gather is None:
            raise LedgerError(f"The loader that recorded to {self._location} is closed. Call ledger.record again.")
        return self._gather

    def raise_drift(self) -> None:
        """Raise if there is proof that the ranks have drifted apart. Nothing else in the gather is ever raised."""
        if (error := self.gather.drift) is not None:
            self._has_raised_drift = True
            raise LedgerError(str(error))

    def ask(self, occasion: str, offer: Callable[[], Any], decide: Callable[[Any], Any], for_each: bool = False) -> Any:
        """Every process makes an offer, and gets what rank 0 decides."""
        return self.coordinator.gather_and_decide(occasion, offer, decide, for_each)

    def flush(self) -> None:
        """Wait a little for rank 0 to have this process's journal."""
        self.gather.flush(min(_FLUSH_SECONDS, self.coordinator.seconds / 2))

    def flush_soon(self, chore: Callable[[], bool] | None = None) -> None:
        if self._gather is not None:
            self._gather.chore = chore or self._gather.chore
            self._gather.wake()

    def knows(self, origin: Origin) -> bool:
        """On rank 0: whether that attempt is this run's, and not one of a copy that went its own way.

        A damaged file does not say, and is taken to be. The history is then whole again once the file is restored.
        """
        self.journal.restore_run()
        if origin.run_id != self.directory.run_id or origin.attempt not in attempt_numbers(self.directory.storage):
            return False
        written = self.directory.storage.read(attempt_file(origin.attempt))
        return attempt_id_in(written or b"") in (origin.attempt_id, None)

    def write_branch(self, used: bool, parent: Parent | None, **facts: Any) -> dict[str, Any]:
        """On rank 0: a state was loaded. An attempt that has delivered nothing yet just takes on that parent."""
        attempt = replace(self.facts, parent=parent, **facts)
        if used:
            attempt = replace(attempt, number=attempt.number + 1, **_new_identity())
        assert self._restorer is not None
        self._restorer.write(attempt, self._info.columns)
        self.facts = attempt
        if self._upload is not None:
            # Only this file ties the coming steps to the earlier ones. A launch can wait for it; a rollback must not.
            seconds = min(_FAILING_SECONDS if used else _RESUME_SECONDS, self.coordinator.seconds / 2)
            self._upload.flush(seconds, is_patient=not used)
        return nodes.copy_of(attempt)

    def note_keys(self) -> None:
        """A batch has keys. If those are from `ledger.note`, the attempt does not say so yet."""
        if self._restorer is not None and self.facts.key_of is None:
            self.facts = replace(self.facts, key_of=KeyOf(None))
            with suppress(LedgerError):  # a full disk must not stop the job
                self._restorer.write(self.facts, self._info.columns)

    def enter(self, described: dict[str, Any]) -> None:
        """On every process: record to the attempt that `write_branch` returned on rank 0."""
        attempt, attempt_id = described["number"], described["id"]
        if self.coordinator.process and self._lock is not None:
            with suppress(LedgerError):  # the journal says so, if the disk has failed
                nodes.keep_copies(self.directory, [described])
        if attempt != self.attempt:
            self.journal.begin(attempt, attempt_id)
        self.attempt, self.attempt_id = attempt, attempt_id

    def forget_loader(self) -> None:
        """Let go of all that leads to the user's objects."""
        vars(self).pop("_info", None)

    def wait_for_other_ranks(self, cancelled: threading.Event) -> None:
        """Until they have closed, since rank 0's helper takes their journals."""
        if isinstance(leader := self._gather, Leader):
            leader.wait_for_others(cancelled)

    def close(self, seconds: float, quietly: bool = False, patient: bool = True) -> None:
        """Finish the gather and any upload. Without `patient`, the job may be failing, and the other ranks stuck."""
        if self._gather is None:
            return
        gather, end = self._gather, time.monotonic() + seconds
        try:
            if self._is_given_up() and isinstance(gather, Leader):
                self.journal.discard()
                gather.seals_at_end = False
            self.journal.close()
            undone = gather.finish(seconds, patient and not quietly)
        finally:
            self._release()
            left = max(_FAILING_SECONDS, end - time.monotonic())
            if self._upload is not None and (unsent := self._upload.close(left)):
                (warn_from_thread if quietly else warn)(unsent)
        if undone and not (quietly and self.coordinator.process == 0):
            warn(
                f"{undone} Nothing is lost: the journal is in {self.directory.journal} on that node, and the "
                "next attempt gathers it. So does `ledger recover RUN JOURNAL_DIR`, given a copy."
            )
        if gather.is_uneven and not self._has_raised_drift:  # a short job ends before it hears of that
            if not quietly:
                raise LedgerError(str(gather.drift))
            warn_from_thread(str(gather.drift))

    def _is_given_up(self) -> bool:
        with suppress(LedgerError):  # sealing then says what is wrong with the disk
            return self._restorer is not None and self._restorer.is_given_up()
        return False

    def _release(self) -> None:
        self._gather = None
        self.forget_loader()
        self.coordinator.close()
        if (lock := self._restorer.lock if self._restorer else self._lock) is not None:
            lock.release()
        self._lock = self._restorer = None


def refuse_together(error: LedgerError) -> None:
    """Come to start-up with an error, so that the ranks whose arguments were sound raise it too."""

    def offer() -> None:
        raise error

    with closing(Coordinator(alone=False)) as coordinator:
        coordinator.gather_and_decide("start-up", offer, lambda _: None)


def _new_identity() -> dict[str, Any]:
    return {"id": uuid.uuid4().hex[:16], "started": datetime.now(UTC).isoformat(timespec="seconds")}


def _has_history(snapshot: Snapshot) -> bool:
    history = History(snapshot)
    try:
        return any(
            not (snapshot.attempt(number).watched or history.is_lone_peek(number)) for number in snapshot.with_batches
        )
    except LedgerError:  # a damaged file must not keep training from resuming
        return True
