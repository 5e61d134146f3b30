"""A snapshot's view of the loose journals, which an agent has yet to take into the run."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ledger.format import frame_scan, loose
from ledger.format.attempts import Attempt
from ledger.format.loose import LooseProcess
from ledger.format.segments import HEADER_SIZE, Segment, read_segment
from ledger.reading.scan.binding import Binder
from ledger.reading.scan.scratch import Scratch


class LooseRows:
    """It copies their bytes at once, since they leave the folder as soon as they are in the run."""

    def __init__(self, folder: Path, problems: list[str]) -> None:
        self._problems, scratch = problems, Scratch()
        self._waiting: list[tuple[str, Segment, Path, Callable[[], bytes]]] = []
        for process in loose.processes_in(folder, problems):
            for segment, path in process.segments():
                if data := read_segment(path, HEADER_SIZE)[1]:
                    self._waiting.append((process.facts.id, segment, path, scratch.keep(data)))
        # A process describes a journal before it writes to it.
        self.processes: list[LooseProcess] = loose.processes_in(folder, [])

    def bind(
        self, binder: Binder, known_to: Callable[[Segment], int], add: Callable[[Segment, frame_scan.Scanned], None]
    ) -> dict[int, Attempt]:
        """Give `add` the frames that follow what is `known_to` the caller. Returns the attempts with all journals."""
        facts, stored = [process.facts for process in self.processes], dict(binder.attempts)
        self._give(binder, known_to, add)
        while binder.bind_next(facts) is not None:
            self._give(binder, known_to, add)
        binder.with_news(facts, (process.id for process in facts if process.has_exited and not process.is_copy))
        return {number: _with_files_of(stored.get(number), attempt) for number, attempt in binder.attempts.items()}

    def _give(
        self, binder: Binder, known_to: Callable[[Segment], int], add: Callable[[Segment, frame_scan.Scanned], None]
    ) -> None:
        waiting, self._waiting = self._waiting, []
        for process, own, path, read in waiting:
            if (binding := binder.bindings.get((process, own.attempt))) is None:
                self._waiting.append((process, own, path, read))
                continue
            segment = Segment(binding.attempt, binding.process, own.start)
            start = max(known_to(segment), segment.start + HEADER_SIZE)
            data, is_damaged = loose.shifted(read()[start - own.start - HEADER_SIZE :], binding.shift)
            if is_damaged:
                self._problems.append(f"{path} is damaged from byte {start + len(data) - own.start} on.")
            add(segment, frame_scan.scan(data, start))


def _with_files_of(stored: Attempt | None, attempt: Attempt) -> Attempt:
    """A new attempt's keys and subsets are not in the run yet."""
    if attempt.watched is None:
        return attempt
    root = stored.watched.root if stored and stored.watched else None
    keys_file = (attempt.keys_file and stored and stored.keys_file) or None
    return replace(attempt, keys_file=keys_file, watched=replace(attempt.watched, root=root))
