"""Deciding to which attempt each loose journal belongs, and from where a new attempt goes on.

The agent writes these decisions down. A reader takes them too, for itself, so that it sees what no agent has got to.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from ledger.format.attempts import (
    Attempt,
    Change,
    KeyOf,
    LoggedSteps,
    Parent,
    Process,
    Streamed,
    attempt_numbers,
    sound_attempts,
)
from ledger.format.directory import RunDirectory
from ledger.format.loose import JournalFacts, ProcessFacts
from ledger.format.watched import TRAINED, Bound, Counts, LoaderFacts, Watched
from ledger.reading.scan.saves import SavedAt, resumed_from


class Binding(NamedTuple):
    """Where a loose journal's frames go."""

    attempt: int
    process: int
    shift: Counts


class Member(NamedTuple):
    """One loose journal, and the process that writes it."""

    process: ProcessFacts
    number: int

    @property
    def journal(self) -> JournalFacts:
        return self.process.journals[self.number]


class _Key(NamedTuple):
    """The journals of one attempt agree in this."""

    launch: str
    loader: str
    follows: int | None
    is_rollback: bool


class Binder:
    """Knows a run's attempts, and adds loose journals to them."""

    def __init__(self, directory: RunDirectory, saves: Callable[[], list[SavedAt]]) -> None:
        """`saves` has to cover the journals that are bound by the time that it is called."""
        self.attempts: dict[int, Attempt] = {}
        self.next_number = max(attempt_numbers(directory.storage), default=-1) + 1
        self.changes = 0
        self.bindings: dict[tuple[str, int], Binding] = {}
        """By a process's id and its journal's number."""
        self._run_id, self._saves = directory.run_id, saves
        for attempt in sound_attempts(directory).values():
            self._keep(attempt)

    def _keep(self, attempt: Attempt) -> Attempt:
        self.attempts[attempt.number], self.next_number = attempt, max(self.next_number, attempt.number + 1)
        self.changes += 1
        for at, bound in enumerate(attempt.watched.journals if attempt.watched else ()):
            self.bindings[bound.process, bound.number] = Binding(attempt.number, at, bound.shift)
        return attempt

    def bind_next(
        self, processes: Sequence[ProcessFacts], is_overdue: Callable[[Member], bool] | None = None
    ) -> Attempt | None:
        """Bind the oldest journals that are ready, and return their attempt. `processes` come oldest first.

        With `is_overdue`, a journal waits until it is settled, and a new attempt for the other ranks' journals.
        """
        for key, members in self._unbound(processes, waits=is_overdue is not None).items():
            ranks = {member.process.rank for member in members}
            if (attempt := self._open_to(key, ranks)) is not None:
                return self._keep(_joined(attempt, members))
            is_whole = len(ranks) >= (members[0].process.world_size if key.follows is None else self._size(key.follows))
            if is_whole or is_overdue is None or is_overdue(members[0]):
                return self._keep(self._new(key, members, is_whole))
        return None

    def _size(self, number: int) -> int:
        return len({bound.rank for bound in _watched(self.attempts[number]).journals})

    def _unbound(self, processes: Sequence[ProcessFacts], waits: bool) -> dict[_Key, list[Member]]:
        groups: dict[_Key, dict[int, Member]] = defaultdict(dict)
        for process in processes:
            for number, journal in enumerate(process.journals):
                earlier = self.bindings.get((process.id, journal.follows[0])) if journal.follows else None
                is_ready = (journal.is_settled or process.has_ended or not waits) and (earlier or not journal.follows)
                if is_ready and (process.id, number) not in self.bindings:
                    name = journal.loader if journal.is_settled else self._likely_name(journal, processes)
                    key = _Key(process.launch, name, earlier.attempt if earlier else None, journal.is_rollback)
                    groups[key].setdefault(process.rank, Member(process, number))
        return {key: [member for _, member in sorted(by_rank.items())] for key, by_rank in groups.items()}

    def _likely_name(self, journal: JournalFacts, processes: Sequence[ProcessFacts]) -> str:
        """The job has yet to make its first step. Another rank or an earlier launch may have trained on the loader."""
        trained = [other.facts for process in processes for other in process.journals if other.loader == TRAINED]
        trained += [
            _watched(attempt).journals[0].facts for attempt in self.attempts.values() if attempt.loader == TRAINED
        ]
        return TRAINED if journal.facts.shape in (facts.shape for facts in trained) else journal.loader

    def _open_to(self, key: _Key, ranks: set[int]) -> Attempt | None:
        """The attempt that those ranks' journals join, if others have begun it."""
        for attempt in reversed(self.attempts.values()):
            if (watched := attempt.watched) is None:
                continue
            if key == _Key(watched.launch, watched.loader, watched.follows, watched.is_rollback):
                return attempt if ranks.isdisjoint(bound.rank for bound in watched.journals) else None
        return None

    def _new(self, key: _Key, members: list[Member], is_whole: bool) -> Attempt:
        (process, number), journal = members[0], members[0].journal
        loaded = tuple(dict.fromkeys(checkpoint for member in members for checkpoint in member.journal.loaded))
        saved = None
        if loaded and (key.follows is None or (key.is_rollback and is_whole)):
            saved = resumed_from(self._saves(), self.attempts, key.loader, loaded, journal.weights)
        if saved and journal.needs_same_weights and (journal.weights is None or saved.save.weights != journal.weights):
            saved = None
        parent, first = None, Counts(epoch=journal.sampler_epoch or 0)
        if saved is not None:
            parent, first = saved.attempt, saved.going_on(journal.sampler_epoch)
        elif key.follows is not None and key.is_rollback:  # to no checkpoint of this run's, so the history goes on
            return _joined(self.attempts[key.follows], members, self.bindings)
        elif journal.follows is not None:
            earlier = self.bindings[process.id, journal.follows[0]]
            parent, first = earlier.attempt, journal.follows[1].plus(earlier.shift)
        counting = None if journal.logged_at is None else LoggedSteps(journal.logged_at - first.step)
        facts, change = journal.facts, None
        if parent is not None:
            change = _change(_watched(self.attempts[parent]).journals[0].facts, facts)
            counting = self.attempts[parent].logged_steps
        is_stream = facts.length is None
        attempt = Attempt(
            number=self.next_number,
            id=xxh3_64_hexdigest(f"{process.id}/{number}".encode()),
            started=datetime.fromtimestamp(process.started, UTC).isoformat(timespec="seconds"),
            parent=None if parent is None else Parent(self._run_id, parent, first.step, first.serial, 0),
            first_step=first.step,
            first_serial=first.serial,
            change=change,
            watched=Watched(key.loader, key.launch, process.command, first, loaded, key.follows, key.is_rollback),
            logged_steps=counting,
            world_size=process.world_size,
            batch_size=facts.batch_size or None,
            drop_last=facts.drop_last,
            accumulate=journal.accumulate,
            batches_per_epoch=None,
            sampler=facts.sampler,
            each_once=False,
            seed=0,
            seeding="off",
            digest=False,
            dataset_length=facts.length or 0,
            keys_fingerprint=facts.keys_fingerprint,
            subset=facts.subset,
            keys_given=False,
            keys_file=journal.keys_file,
            excluded=0,
            excluded_file=None,
            replay_of=None,
            processes=(),
            versions=process.versions,
            seeds_held=True,
            notes_loading=True,
            threads=process.threads,
            sampling=journal.sampling,
            stream=Streamed(is_dispatched=False) if is_stream else None,
            key_of=KeyOf(journal.key_field) if journal.key_field or journal.has_keys or is_stream else None,
        )
        return _joined(attempt, members)

    def with_news(self, processes: Sequence[ProcessFacts], whole: Iterable[str]) -> list[Attempt]:
        """The attempts that have changed by what is known now. `whole` are the processes of which all has arrived."""
        launches, whole, changed = defaultdict(list), set(whole), []
        for process in processes:
            launches[process.launch].append(process)
            whole -= {process.id} if process.has_stopped else set()
        for attempt in list(self.attempts.values()):
            if (old := attempt.watched) is None or not (present := launches.get(old.launch)):
                continue
            heard, own = {process.rank for process in present}, {bound.process for bound in old.journals}
            stopped = {process.rank for process in present if process.has_stopped}
            journals = (replace(bound, is_whole=bound.is_whole or bound.process in whole) for bound in old.journals)
            new = replace(
                old,
                journals=tuple(journals),
                stopped=tuple(sorted(stopped.union(old.stopped))),
                unheard=tuple(rank for rank in old.unheard if rank not in heard),
                has_ended=old.has_ended or any(process.has_exited and process.id in own for process in present),
            )
            if new != old:
                changed.append(self._keep(replace(attempt, watched=new)))
        return changed


def _watched(attempt: Attempt) -> Watched:
    assert attempt.watched is not None
    return attempt.watched


def _change(old: LoaderFacts, new: LoaderFacts) -> Change | None:
    if old.samples == new.samples:
        return None
    before, after = (f"{facts.dataset} of {facts.length:,}" if facts.length else facts.dataset for facts in (old, new))
    return Change(f"The job went on with other samples: a {after} in place of a {before}.", False, None, False)


def _joined(
    attempt: Attempt, members: list[Member], earlier: Mapping[tuple[str, int], Binding] | None = None
) -> Attempt:
    """The attempt with those journals. With `earlier`, each counts on from the journal that it follows."""
    watched, processes = _watched(attempt), list(attempt.processes)
    journals = list(watched.journals)
    for member in members:
        (process, number), journal = member, member.journal
        shift = watched.first.plus(journal.first, -1)
        if earlier is not None and journal.follows is not None:
            shift = earlier[process.id, journal.follows[0]].shift
        journals.append(Bound(process.id, number, process.rank, shift, journal.facts, replica=journal.replica))
        if earlier is None:
            processes.append(Process(process.rank, process.rank, process.host, process.device))
    unheard = watched.unheard
    if not watched.journals and (members[0].process.is_grouped or watched.loader == TRAINED):
        unheard = tuple(range(attempt.world_size))
    ranks = {bound.rank: bound.facts for bound in journals}
    root = watched.root or next((member.journal.root for member in members if not member.process.rank), None)
    unheard = tuple(rank for rank in unheard if rank not in ranks)
    watched = replace(watched, journals=tuple(journals), unheard=unheard, root=root)
    attempt = replace(attempt, watched=watched, processes=tuple(sorted(processes, key=lambda process: process.rank)))
    if attempt.stream or len({facts.samples for facts in ranks.values()}) == 1:
        files = (member.journal.keys_file for member in members)
        return replace(attempt, keys_file=attempt.keys_file or next(filter(None, files), None))
    # Each rank has a dataset of its own.
    parts = tuple((ranks[rank].length or 0) if rank in ranks else 0 for rank in range(attempt.world_size))
    return replace(attempt, parts=parts, dataset_length=max(parts), keys_file=None, keys_fingerprint=None, subset=None)
